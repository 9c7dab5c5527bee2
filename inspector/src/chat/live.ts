// A conversation, kept current. The server says what it holds, and tokens only lengthen the replies that are under way.
import { useEffect, useRef, useState } from "preact/hooks";
import { api, follow, query, threadUrl } from "../api";
import { useLoader } from "../loading";
import type { ChatItem, Conversation, StreamEvent, ThreadProgress } from "../shapes";
import { isOver, parentPath } from "../thread/live";

export type Reply = Extract<ChatItem, { kind: "reply" }>;

/** What an agent has streamed. A piece has the seq of the record before it. */
interface Heard {
  pieces: StreamEvent[];
  /** What the server had noted of a reply up to this seq is void. */
  voidUntil: number;
}

export function useConversation(id: string) {
  const url = threadUrl(id);
  const known = useRef<Conversation>(undefined);
  const seen = useRef<ThreadProgress>(undefined);
  const summary = useLoader(
    [url, "progress"],
    () => api<ThreadProgress>(`${url}/summary${query({ after: seen.current?.seq })}`),
    (data) => (data?.status === "running" ? 500 : 2000),
  );
  async function load() {
    const before = known.current?.turns;
    const latest = before && (await api<Conversation>(`${url}/chat?latest=true`));
    const isSameTurn = latest && latest.turns[0].started_at === before.at(-1)!.started_at;
    return (known.current = isSameTurn
      ? { ...latest, turns: [...before.slice(0, -1), ...latest.turns] }
      : await api<Conversation>(`${url}/chat`));
  }
  // It is loaded after the summary, or a change between the two would go unnoticed.
  const { data, error, refresh } = useLoader([url, "chat"], summary.data ? load : null);
  useEffect(() => {
    if (seen.current) refresh();
    seen.current = summary.data;
  }, [summary.data]);

  const heard = useRef(new Map<string, Heard>()).current;
  const [, redraw] = useState(0);
  const turn = data?.turns.at(-1);
  const isLive = !!turn && !isOver(turn.status);
  useEffect(() => {
    if (!isLive) return;
    const stop = new AbortController();
    let frame = 0;
    void follow(id, data!.seq, stop.signal, (event) => {
      const { kind, path, name, seq } = event;
      if (kind === "token" || kind === "thinking") {
        if (!heard.has(path)) heard.set(path, { pieces: [], voidUntil: 0 });
        heard.get(path)!.pieces.push(event);
      } else {
        if (kind === "void") heard.set(path, { pieces: [], voidUntil: seq });
        // After a crash the request is made again, by a process that knows nothing of what was streamed.
        if (kind === "resumed" && name === "model_request") heard.set(parentPath(path), { pieces: [], voidUntil: seq });
        refresh();
      }
      frame ||= requestAnimationFrame((time) => ((frame = 0), redraw(time)));
    });
    return () => (stop.abort(), heard.clear());
  }, [isLive, turn?.started_at]);

  /** The server's note of an unfinished reply has all the text before it, so a reader who comes late misses none. */
  function lengthened(reply: Reply): Reply {
    const own = heard.get(reply.path);
    if (reply.status !== "running" || !own) return reply;
    const next = own.pieces.filter((each) => each.seq >= reply.seq);
    const since = (kind: string, seq: number) =>
      next.flatMap((each) => (each.kind === kind && each.seq >= seq ? [each.data] : [])).join("");
    const isNoted = reply.noted_at! > own.voidUntil;
    const text = isNoted ? reply.text + since("token", reply.noted_at!) : since("token", 0);
    return { ...reply, text, thinking: since("thinking", 0) };
  }
  return {
    conversation: data,
    error: summary.error ?? error,
    lengthened,
    refresh: () => (refresh(), summary.refresh()),
  };
}
