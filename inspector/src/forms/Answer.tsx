// An open question, with the means to answer it.
import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";
import { api, threadUrl } from "../api";
import { moment } from "../format";
import { useAction } from "../loading";
import { Mark, Problem } from "../parts";
import type { Question } from "../shapes";
import { Value } from "../Value";
import { Form, useFields } from "./Form";

// The second is the type of a tool's confirmation, which also takes edited arguments.
const YES_OR_NO = ["boolean", "boolean,object"];

export function Answer(props: {
  thread: string;
  question: Question;
  onAnswered(): void;
  children?: ComponentChildren;
}) {
  const { question } = props;
  const fields = useFields(question.schema, "Answer", true);
  const { busy, error, run } = useAction();
  const [isAnswered, setAnswered] = useState(false);
  async function answer(value: unknown) {
    await api(`${threadUrl(props.thread)}/answers`, "POST", { answers: { [question.id]: value ?? null } });
    setAnswered(true);
    props.onAnswered();
  }
  return (
    <article class="card question">
      <p class="meta">
        {props.children}
        <code>{question.path}</code>
      </p>
      <h2>{question.message ?? "Input is needed"}</h2>
      {question.changed && <p class="note">Asked anew: {question.changed}</p>}
      {question.payload !== null && <Value value={question.payload} />}
      {question.deadline && <p class="hint">Open until {moment(question.deadline)}</p>}
      {isAnswered ? (
        <p class="buttons" role="status">
          <Mark status="completed" /> Answered
        </p>
      ) : YES_OR_NO.includes(String(question.schema?.type)) ? (
        <div class="buttons">
          <button class="primary" disabled={busy} onClick={() => run(() => answer(true))}>
            Approve
          </button>
          <button disabled={busy} onClick={() => run(() => answer(false))}>
            Reject
          </button>
        </div>
      ) : (
        <Form submit="Send answer" action={() => answer(fields.read())}>
          {fields.controls}
        </Form>
      )}
      <Problem error={error} />
    </article>
  );
}
