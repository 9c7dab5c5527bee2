// The list of threads, a page at a time. A page keeps the end that it had when it was first seen. So as threads
// arrive the first page grows, and no row slips onto the next, to be seen twice or never.
import { useLayoutEffect } from "preact/hooks";
import { api, query } from "./api";
import { useAction, useLoader } from "./loading";
import { navigate, type Route } from "./route";
import type { ThreadSummary } from "./shapes";

const SIZE = 50;
const LARGEST = 500; // The most that the API gives. A page that outgrows it gets a new end.

interface End {
  cursor: string;
  last: ThreadSummary;
}
/** What the history's entry remembers. */
interface Trail {
  page: number;
  ends: End[];
}
type Filters = Parameters<typeof query>[0];

type Listed = { threads: ThreadSummary[]; next: string | null };
const isLast = (thread: ThreadSummary, { last }: End) =>
  thread.thread_id === last.thread_id && thread.created_at === last.created_at;

/** Ends that cut a page which has outgrown its limit into several, so that going back to it passes no row. */
async function endsWithin(filters: Filters, end: End): Promise<End[]> {
  const ends: End[] = [];
  for (let before = filters.before; ; before = ends.at(-1)!.cursor) {
    const { threads, next } = await api<Listed>(`threads${query({ ...filters, before, limit: LARGEST - SIZE })}`);
    if (!next || threads.some((each) => isLast(each, end) || each.created_at < end.last.created_at)) return ends;
    ends.push({ cursor: next, last: threads.at(-1)! });
  }
}

async function loadPage(filters: Filters, end?: End): Promise<{ threads: ThreadSummary[]; end?: End }> {
  for (let limit = end ? 2 * SIZE : SIZE; ; limit = LARGEST) {
    const path = `threads${query({ ...filters, limit })}`;
    const { threads, next } = await api<Listed>(path);
    if (end) {
      const through = threads.findIndex((each) => isLast(each, end));
      // The last row may have been deleted, or may no longer match.
      const cut = through >= 0 ? through + 1 : threads.findIndex((each) => each.created_at < end.last.created_at);
      if (cut > 0 && (next || cut < threads.length)) return { threads: threads.slice(0, cut), end };
      if (next && cut && limit < LARGEST) continue;
    }
    return { threads, end: next ? { cursor: next, last: threads.at(-1)! } : undefined };
  }
}

export function useThreadPages(filters: Filters, route: Route) {
  const { page, ends } = (route.remembered ?? { page: 0, ends: [] }) as Trail;
  const asked = { ...filters, before: ends[page - 1]?.cursor };
  const { data, error } = useLoader(
    ["threads", query(asked)],
    () => loadPage(asked, ends[page]),
    () => 1500,
  );
  const remember = (how: "push" | "replace", trail: Trail) => navigate(how, location.hash || "#/", trail);
  useLayoutEffect(() => {
    if (data && data.end?.cursor !== ends[page]?.cursor)
      remember("replace", { page, ends: [...ends.slice(0, page), ...(data.end ? [data.end] : [])] });
  }, [data, route]);
  const goingBack = useAction();
  async function newer() {
    const from = history.state;
    const added = await endsWithin({ ...filters, before: ends[page - 2]?.cursor }, ends[page - 1]);
    if (history.state !== from) return; // Its reader has gone elsewhere meanwhile.
    remember("push", {
      page: page - 1 + added.length,
      ends: [...ends.slice(0, page - 1), ...added, ...ends.slice(page - 1)],
    });
  }
  return {
    threads: data?.threads,
    error: error ?? goingBack.error,
    older: data?.end && (() => remember("push", { page: page + 1, ends })),
    newer: page ? () => goingBack.run(newer) : undefined,
  };
}
