// The list of threads, a page at a time. A page keeps the end that it had when it was first seen. So as threads
// arrive the first page grows, and no row slips onto the next, to be seen twice or never.
import { useLayoutEffect } from "preact/hooks";
import { api, query } from "./api";
import { useLoader } from "./loading";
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

async function loadPage(filters: Filters, end?: End): Promise<{ threads: ThreadSummary[]; end?: End }> {
  for (let limit = end ? 2 * SIZE : SIZE; ; limit = LARGEST) {
    const path = `threads${query({ ...filters, limit })}`;
    const { threads, next } = await api<{ threads: ThreadSummary[]; next: string | null }>(path);
    if (end) {
      const through = threads.findIndex(
        (each) => each.thread_id === end.last.thread_id && each.created_at === end.last.created_at,
      );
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
  return {
    threads: data?.threads,
    error,
    older: data?.end && (() => remember("push", { page: page + 1, ends })),
    newer: page ? () => remember("push", { page: page - 1, ends }) : undefined,
  };
}
