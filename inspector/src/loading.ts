// Requests as state that a view can show: what is loaded and kept fresh, and what a button sets off.
import { QueryClient, type QueryKey, useQuery } from "@tanstack/preact-query";
import { useMemo, useState } from "preact/hooks";
import { api } from "./api";

export const cache = new QueryClient({
  defaultOptions: {
    queries: {
      gcTime: 0, // A view that is opened again must not offer buttons for how things stood before.
      retry: false,
      networkMode: "always", // A server on this machine is there while the browser is offline.
      refetchOnWindowFocus: false,
      refetchOnReconnect: false,
    },
  },
});

export interface Loaded<T> {
  data?: T;
  error?: string;
  refresh(): void;
}
type Every<T> = (data?: T) => number;

const sleep = (milliseconds: number) => new Promise((wake) => setTimeout(wake, milliseconds));

/** Loads `path`, unless it is null, and again on `refresh()` and `every` so many milliseconds while the tab is visible. */
export const useLoad = <T>(path: string | null, every?: Every<T>) =>
  useLoader([path], path === null ? null : () => api<T>(path), every);

/** The same for what takes several requests. */
export function useLoader<T>(key: QueryKey, load: (() => Promise<T>) | null, every?: Every<T>): Loaded<T> {
  const { data, error } = useQuery({
    queryKey: key,
    enabled: !!load,
    async queryFn({ signal }) {
      await sleep(30); // A held arrow key passes many calls, and typing many searches. None of them needs loading.
      signal.throwIfAborted();
      return load!();
    },
    refetchInterval: ({ state }) => (state.error ? 3000 : (every?.(state.data) ?? false)),
  });
  const refresh = useMemo(() => refresher(key), [JSON.stringify(key)]);
  return { data, error: error?.message, refresh };
}

/** Serves any number of wishes with one load that starts after them. A slow load earns a longer rest. */
function refresher(queryKey: QueryKey) {
  let isWanted = false,
    isAtWork = false;
  return async () => {
    isWanted = true;
    if (isAtWork) return;
    for (isAtWork = true; isWanted;) {
      const began = performance.now();
      isWanted = cache.isFetching({ queryKey, exact: true }) > 0; // That load may have missed the change.
      await cache.refetchQueries({ queryKey, exact: true }, { cancelRefetch: false });
      await sleep(Math.min(100 + 2 * (performance.now() - began), 5000));
    }
    isAtWork = false;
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
