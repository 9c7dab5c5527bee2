// A thread, kept current. Events only say when to load again, so the server alone decides what a status is.
import { useEffect, useRef, useState } from "preact/hooks";
import { api, follow, query, threadUrl } from "../api";
import { useLoad, useLoader } from "../loading";
import type { Outline, RunResult, Status, ThreadProgress } from "../shapes";

export const isOver = (status: Status) => status === "completed" || status === "cancelled";

/** What models have said so far in the replies that are under way, by the path of their agent. */
export type Streams = Map<string, string>;

export function useThread(id: string, turn: number | undefined) {
  // A pause has no event of its own, and a finished thread no stream, so the small summary is polled for changes.
  // The rest is loaded after it, or a change between the two would go unnoticed.
  const url = threadUrl(id);
  const seen = useRef<ThreadProgress>(undefined);
  const summary = useLoader(
    [url, "summary"],
    () => api<ThreadProgress>(`${url}/summary${query({ after: seen.current?.seq })}`),
    (data) => (data?.status === "running" ? 1000 : 2000),
  );
  const outline = useLoad<Outline>(summary.data ? `${url}/calls${query({ turn })}` : null, (data) =>
    data?.status === "running" ? 1000 : Infinity,
  );
  // A result is asked for by its turn, and the two are shown only as a pair, so that no two turns are ever mixed.
  const number = outline.data?.turn;
  const result = useLoad<RunResult>(number ? `${url}${query({ turn: number })}` : null);
  const pair = useRef<{ result: RunResult; outline: Outline }>(undefined);
  if (result.data && outline.data) pair.current = { result: result.data, outline: outline.data };
  const streams = useRef<Streams>(new Map()).current;
  const [, redraw] = useState(0);
  const refresh = summary.refresh;
  const isLive = !!outline.data && !isOver(outline.data.status);

  useEffect(() => {
    if (seen.current) (result.refresh(), outline.refresh());
    seen.current = summary.data;
  }, [summary.data]); // The cache keeps the same object for as long as nothing in it changes.

  useEffect(() => {
    if (!isLive) return;
    const stop = new AbortController();
    let frame = 0;
    void follow(id, outline.data!.seq, stop.signal, ({ kind, path, name, data }) => {
      if (kind === "thinking") return; // It is not stored, so there is nothing new to load.
      if (kind === "token") {
        streams.set(path, (streams.get(path) ?? "") + data);
        frame ||= requestAnimationFrame((time) => ((frame = 0), redraw(time)));
        return;
      }
      if (name === "model_request" && kind !== "output") streams.delete(parentPath(path));
      if (kind === "void") redraw(performance.now());
      if (kind === "output" || kind === "failed" || kind === "void") streams.delete(path);
      outline.refresh();
      if (kind === "question" || kind === "result") summary.refresh();
    });
    return () => (stop.abort(), streams.clear());
  }, [isLive, number]);
  return {
    ...pair.current,
    summary: summary.data,
    error: summary.error ?? result.error ?? outline.error,
    streams,
    refresh,
  };
}

export const parentPath = (path: string) => path.slice(0, path.lastIndexOf("/"));
