// A question, with the means to answer it, and then with what became of it. Only its reader changes its height.
import type { ComponentChildren } from "preact";
import { useEffect, useState } from "preact/hooks";
import { api, Refusal, threadUrl } from "../api";
import { moment } from "../format";
import { isRecord, toJson, toText } from "../json";
import { cache, useLoader } from "../loading";
import { Mark } from "../parts";
import type { Question, QuestionStatus } from "../shapes";
import { useMe } from "../signIn";
import { forgetDrafts, stored } from "../storage";
import { Difference } from "../values/Difference";
import { FileSource } from "../values/Picture";
import { Value } from "../values/Value";
import { isConfirmation, isYesOrNo, Reply } from "./Reply";

type Fate = QuestionStatus | { status: "deleted"; previous?: null };

export function Card(props: {
  thread: string;
  question: Question;
  /** Whether the latest list of open questions has it. If not, the card finds out why. */
  isListed: boolean;
  /** Whether its node has asked anew since. An answer that was taken can then turn out not to count. */
  isAskedAnew: boolean;
  onAnswered(): void;
  children?: ComponentChildren;
}) {
  const { thread, question, isListed, isAskedAnew } = props;
  const url = `${threadUrl(thread)}/questions/${encodeURIComponent(question.id)}`;
  const draft = toJson(["answer", thread, question.id]);
  const me = useMe();
  const [sent, setSent] = useState<"accepted" | "refused">();
  const load = () =>
    api<Fate>(url).catch((error): Fate => {
      if (error instanceof Refusal && error.status === 404) return { status: "deleted" };
      throw error;
    });
  const { data: fate, refresh } = useLoader([url], !isListed || question.changed || sent ? load : null, (fate) =>
    isListed === (fate?.status === "open") ? Infinity : 2000,
  );
  const isClosed = !!fate && fate.status !== "open";
  useEffect(() => void (isListed || refresh()), [isListed, isAskedAnew]);
  useEffect(() => void (isClosed && forgetDrafts(draft)), [isClosed]);

  async function answer(value: unknown) {
    const body = {
      answers: { [question.id]: value ?? null },
      by: (me.id === null && stored("name")?.trim()) || undefined,
    };
    try {
      await api(`${threadUrl(thread)}/answers`, "POST", body);
      setSent("accepted");
    } catch (error) {
      const now = await load();
      if (now.status === "open") throw error;
      setSent(error instanceof Refusal ? "refused" : "accepted");
      cache.setQueryData([url], now);
    }
    refresh();
    props.onAnswered();
  }
  return (
    <article class="card question">
      <p class="meta">
        {props.children}
        <code>{question.path}</code>
      </p>
      <h2>{question.message ?? "Input is needed"}</h2>
      {question.changed && (
        <>
          <p class="note">Asked anew: {question.changed}</p>
          <section class="value difference" aria-label="What changed" tabIndex={0}>
            {fate?.previous && <Difference before={compared(fate.previous)} after={compared(question)} />}
          </section>
        </>
      )}
      {question.payload !== null && (
        <FileSource.Provider value={url}>
          <Value value={question.payload} literal={isConfirmation(question)} />
        </FileSource.Provider>
      )}
      {question.deadline && <p class="hint">Open until {moment(question.deadline)}</p>}
      <div class="reply">
        <fieldset class={isClosed ? "closed" : undefined} disabled={isClosed || sent === "accepted"}>
          <Reply question={question} draft={draft} answer={answer} />
        </fieldset>
        {isClosed && <Outcome fate={fate} wasTooLate={sent === "refused"} />}
      </div>
    </article>
  );
}

const compared = ({ message, payload }: Question) => ({ message, payload });

export function Outcome({ fate, wasTooLate }: { fate: Fate; wasTooLate?: boolean }) {
  const said = (
    <>
      <Mark status={fate.status === "answered" ? "completed" : "cancelled"} />{" "}
      {wasTooLate && <b>Your answer came too late. </b>}
      {inWords(fate)}
    </>
  );
  const answer =
    fate.status === "answered" && fate.answer !== null && !(isYesOrNo(fate.question) && !isRecord(fate.answer)) && fate;
  return (
    <div class="outcome" role="status">
      {answer ? (
        <details>
          <summary>
            {said} <code>{toText(answer.answer).slice(0, 200)}</code>
          </summary>
          <Value value={answer.answer} literal />
        </details>
      ) : (
        <p>{said}</p>
      )}
    </div>
  );
}

function inWords(fate: Fate): string {
  if (fate.status === "deleted") return "Its thread was deleted.";
  const at = fate.status === "expired" ? fate.question.deadline : fate.at;
  const when = at ? ` on ${moment(at)}` : "";
  if (fate.status === "expired") return `Expired${when}, with no answer.`;
  if (fate.status === "cancelled") return `Cancelled${when}. It needs no answer.`;
  if (fate.status === "replaced") return `No answer to this counts. It was asked anew${when}.`;
  const approved = isRecord(fate.answer) ? fate.answer.approved : fate.answer;
  const verb = !isYesOrNo(fate.question) ? "Answered" : approved ? "Approved" : "Rejected";
  return `${verb}${fate.by ? ` by ${fate.by}` : ""}${when}.`;
}

/** In place of a card, for somebody who lacks the question's role. */
export const ForOthers = ({ question }: { question: Question }) => (
  <p class="note">Waiting for an answer from {question.to}.</p>
);
