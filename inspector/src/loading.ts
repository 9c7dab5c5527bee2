// Requests as state that a view can show: what is loaded and kept fresh, and what a button sets off.
import { useEffect, useRef, useState } from "preact/hooks";
import { api, query } from "./api";

export interface Loaded<T> {
  data?: T;
  error?: string;
  refresh(): void;
}

/**
 * Loads `path`, and again on `refresh()` and `every` so many milliseconds while the tab is visible.
 * Loads never overlap, and a slow one earns a longer rest, so that watching a huge thread does not starve it.
 */
export function useLoad<T>(path: string, every: (data?: T) => number = () => Infinity): Loaded<T> {
  const [state, setState] = useState<{ path: string; data?: T; error?: string }>({ path });
  const isWanted = useRef(false);
  useEffect(() => {
    let data: T | undefined,
      timer: number | undefined,
      due = 0,
      isOver = false;
    async function tick() {
      const began = performance.now();
      if (!due || (!document.hidden && (isWanted.current || began >= due))) {
        let error: string | undefined;
        isWanted.current = false;
        try {
          data = await api<T>(path);
        } catch (caught) {
          error = (caught as Error).message;
        }
        if (isOver) return;
        setState({ path, data, error });
        due = performance.now() + (error ? 5000 : every(data));
      }
      timer = setTimeout(tick, Math.min(150 + 2 * (performance.now() - began), 5000));
    }
    timer = setTimeout(tick, 50); // A held arrow key passes many calls, and none of them needs loading.
    return () => {
      isOver = true;
      clearTimeout(timer);
    };
  }, [path]);
  return { ...(state.path === path ? state : {}), refresh: () => (isWanted.current = true) };
}

/** A live list, a page at a time. Other filters start again from the first page. */
export function usePages<T>(path: string, filters: Record<string, string> = {}) {
  const key = query(filters);
  const [trail, setTrail] = useState({ key, cursors: [] as string[] });
  const cursors = trail.key === key ? trail.cursors : [];
  const page = useLoad<T & { next: string | null }>(path + query({ ...filters, before: cursors.at(-1) }), () => 1500);
  const next = page.data?.next;
  return {
    ...page,
    number: cursors.length + 1,
    older: next ? () => setTrail({ key, cursors: [...cursors, next] }) : undefined,
    newer: cursors.length ? () => setTrail({ key, cursors: cursors.slice(0, -1) }) : undefined,
  };
}

export function useAction() {
  const [state, setState] = useState<{ busy: boolean; error?: string }>({ busy: false });
  async function run(action: () => Promise<unknown>) {
    setState({ busy: true });
    try {
      await action();
      setState({ busy: false });
    } catch (error) {
      setState({ busy: false, error: (error as Error).message });
    }
  }
  return { ...state, run };
}
