// The open questions of all threads.
import { useState } from "preact/hooks";
import { count } from "./format";
import { Answer } from "./forms/Answer";
import { usePages } from "./loading";
import { Age, Empty, Loading, Pager, Problem } from "./parts";
import { threadLink } from "./route";
import type { Asking } from "./shapes";

export function Inbox({ onAnswered }: { onAnswered(): void }) {
  const page = usePages<{ questions: Asking[] }>("inbox");
  const [limit, setLimit] = useState(50); // One thread can ask thousands.
  const questions = page.data?.questions;
  return (
    <main class="page slim">
      <header>
        <h1>Inbox</h1>
      </header>
      <Problem error={page.error} />
      {!questions && !page.error && <Loading />}
      {questions?.length === 0 && (
        <Empty title="Nothing is waiting for you">When a thread asks a question, it appears here.</Empty>
      )}
      {questions?.slice(0, limit).map(({ thread_id, asked_at, question }) => (
        <Answer
          key={`${thread_id}/${question.id}`}
          thread={thread_id}
          question={question}
          onAnswered={() => (page.refresh(), onAnswered())}
        >
          <a href={threadLink(thread_id)}>{thread_id}</a>
          <Age at={asked_at} />
        </Answer>
      ))}
      {questions && questions.length > limit && (
        <button onClick={() => setLimit(limit + 50)}>Show {count(questions.length - limit, "more question")}</button>
      )}
      <Pager {...page} />
    </main>
  );
}
