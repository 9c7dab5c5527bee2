// A thread, kept current. Events only say when to load again, so the server alone decides what a status is.
import { useEffect, useRef, useState } from "preact/hooks";
import { follow, query, threadUrl } from "../api";
import { useLoad } from "../loading";
import type { Outline, RunResult, Status } from "../shapes";

export const isOver = (status: Status) => status === "completed" || status === "cancelled";

/** What models have said so far in the replies that are under way, by the path of their agent. */
export type Streams = Map<string, string>;

export function useThread(id: string, turn: number | undefined) {
  // A pause has no event of its own, and a finished thread no stream, so the result is polled too.
  const result = useLoad<RunResult>(threadUrl(id), (data) => (data?.status === "running" ? 1000 : 4000));
  const outline = useLoad<Outline>(`${threadUrl(id)}/calls${query({ turn })}`, (data) =>
    data && isOver(data.status) ? 30_000 : data?.status === "running" ? 1000 : 8000,
  );
  const streams = useRef<Streams>(new Map()).current;
  const [, redraw] = useState(0);
  const refresh = () => (result.refresh(), outline.refresh());
  const isLive = !!outline.data && !isOver(outline.data.status);

  useEffect(() => {
    if (outline.data && result.data) refresh();
  }, [result.data?.status, outline.data?.status]);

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
      if (kind === "output" || kind === "failed") streams.delete(path);
      outline.refresh();
      if (kind === "question" || kind === "result") result.refresh();
    });
    return () => (stop.abort(), streams.clear());
  }, [isLive]);
  return { result: result.data, outline: outline.data, error: result.error ?? outline.error, streams, refresh };
}

export const parentPath = (path: string) => path.slice(0, path.lastIndexOf("/"));
