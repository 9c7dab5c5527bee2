// The open questions of all threads.
import { useRef, useState } from "preact/hooks";
import { Answer } from "./forms/Answer";
import { usePages } from "./loading";
import { Age, Empty, Loading, Pager, Problem } from "./parts";
import { threadLink } from "./route";
import type { Asking, Unreadable } from "./shapes";

export function Inbox({ onAnswered }: { onAnswered(): void }) {
  const page = usePages<{ questions: Asking[]; unreadable: Unreadable[] }>("inbox");
  const open = page.data?.questions;
  return (
    <main class="page slim">
      <header>
        <h1>Inbox</h1>
      </header>
      <Problem error={page.error} />
      {page.data?.unreadable.map(({ thread_id, error }) => (
        <Problem key={thread_id} error={`The questions of the thread ${thread_id} cannot be read: ${error}`} />
      ))}
      {open ? (
        <Cards key={page.number} open={open} onAnswered={() => (page.refresh(), onAnswered())} />
      ) : (
        !page.error && <Loading />
      )}
      {open?.length === 0 && !page.data?.unreadable.length && (
        <Empty title="Nothing is waiting for you">When a thread asks a question, it appears here.</Empty>
      )}
      <Pager {...page} />
    </main>
  );
}

/** New cards go last and answered ones stay, so that no other Approve button slides under the pointer. */
function Cards({ open, onAnswered }: { open: Asking[]; onAnswered(): void }) {
  const { cards, touched } = useRef({ cards: new Map<string, Asking>(), touched: new Set<string>() }).current;
  const [limit, setLimit] = useState(50); // One thread can ask thousands.
  const listed = new Map(open.map((each) => [`${each.thread_id}/${each.question.id}`, each]));
  for (const key of cards.keys()) if (!listed.has(key) && !touched.has(key)) cards.delete(key);
  for (const [key, each] of listed) cards.set(key, each);
  return (
    <>
      {[...cards].slice(0, limit).map(([key, { thread_id, asked_at, question }]) => (
        <div key={key} onFocusIn={() => touched.add(key)} onPointerDown={() => touched.add(key)}>
          <Answer thread={thread_id} question={question} onAnswered={onAnswered}>
            <a href={threadLink(thread_id)}>{thread_id}</a>
            <Age at={asked_at} />
          </Answer>
        </div>
      ))}
      {cards.size > limit && <button onClick={() => setLimit(limit + 50)}>Show more questions</button>}
    </>
  );
}
