// A thread as a conversation, with the box for the next message under it.
import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { api, threadUrl } from "../api";
import { count } from "../format";
import { useAction } from "../loading";
import { Badge, Loading, Problem } from "../parts";
import type { Workflow } from "../shapes";
import { isOver } from "../thread/live";
import { FileSource } from "../values/Picture";
import { ViewSwitch } from "../ViewSwitch";
import { Box } from "./Box";
import { useConversation } from "./live";
import { Said, Turn } from "./Turn";

const TURNS = 20;

export function Chat({ id, workflow, onQuestions }: { id: string; workflow?: Workflow; onQuestions(): void }) {
  const { conversation, error, lengthened, refresh } = useConversation(id);
  const latest = conversation?.turns.at(-1);
  const open = latest?.items.filter((item) => item.kind === "question" && item.asked.status === "open").length;
  useEffect(() => void onQuestions(), [open]);
  // Turns leave the top only by their reader's wish, or all below them would move.
  const first = useRef<number>(undefined);
  const [, redraw] = useState({});
  const { scroller, toEnd } = useFollowedEnd(!!conversation);
  const action = useAction();
  if (!conversation || !latest) return <main class="page">{error ? <Problem error={error} /> : <Loading />}</main>;

  const hidden = (first.current ??= Math.max(0, conversation.turns.length - TURNS));
  const isBusy = !isOver(latest.status);
  const post = (to: string) => () =>
    action.run(() => api(`${threadUrl(id)}/${to}`, "POST", { turn: latest.number }).then(refresh));
  return (
    <main class="thread chat">
      <header>
        <h1 title={id}>{id}</h1>
        <Badge status={latest.status} />
        <ViewSwitch id={id} shown="chat" />
      </header>
      <FileSource.Provider value={`${threadUrl(id)}/chat`}>
        <div
          class="transcript"
          ref={scroller}
          role="log"
          aria-label="Conversation"
          aria-busy={latest.status === "running"}
          tabIndex={0}
        >
          <div>
            {hidden > 0 && (
              <button class="link" onClick={() => ((first.current = Math.max(0, hidden - TURNS)), redraw({}))}>
                Show more of {count(hidden, "earlier turn")}
              </button>
            )}
            {conversation.turns.slice(hidden).map((turn) => (
              <Turn
                key={turn.started_at}
                thread={id}
                turn={turn}
                lengthened={turn === latest ? lengthened : undefined}
                onAnswered={refresh}
              />
            ))}
            {conversation.queued.length > 0 && (
              <section class="turn queued" aria-label="Queued">
                <p class="meta">Queued until this turn has ended</p>
                {conversation.queued.map((input) => (
                  <Said input={input} />
                ))}
              </section>
            )}
          </div>
        </div>
      </FileSource.Provider>
      <footer>
        <Problem error={error ?? action.error} />
        {workflow && (
          <Box
            thread={id}
            workflow={workflow}
            isBusy={isBusy || conversation.queued.length > 0}
            onSent={() => (refresh(), toEnd())}
          >
            {latest.status === "failed" && (
              <button type="button" disabled={action.busy} onClick={post("resume")}>
                Retry
              </button>
            )}
            {isBusy && (
              <button type="button" disabled={action.busy} onClick={post("cancel")}>
                Stop
              </button>
            )}
          </Box>
        )}
      </footer>
    </main>
  );
}

/** Keeps the end in view as the conversation grows, unless its reader has scrolled up or has a question to answer. */
function useFollowedEnd(isShown: boolean) {
  const scroller = useRef<HTMLDivElement>(null);
  const toEnd = () => void scroller.current?.scrollTo(0, scroller.current.scrollHeight);
  useLayoutEffect(() => {
    const box = scroller.current;
    if (!box) return;
    let height = 0,
      wasAsking = false;
    const observer = new ResizeObserver(() => {
      if (!wasAsking && box.scrollTop + box.clientHeight > height - 60) toEnd();
      if (!wasAsking) height = box.scrollHeight; // So it catches up once the question is closed.
      wasAsking = !!box.querySelector(".reply > fieldset:enabled");
    });
    observer.observe(box.firstElementChild!);
    return () => observer.disconnect();
  }, [isShown]);
  return { scroller, toEnd };
}
