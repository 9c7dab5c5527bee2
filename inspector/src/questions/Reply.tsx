// The controls that answer a question: two buttons, a tool's confirmation, or a form.
import type { ComponentChildren } from "preact";
import { Form, useFields } from "../forms/Form";
import { useAction } from "../loading";
import { Problem } from "../parts";
import type { Question } from "../shapes";
import { useDraft } from "../storage";

interface Props {
  question: Question;
  /** What the keys of its drafts start with. */
  draft: string;
  answer(value: unknown): Promise<void>;
}

export const isConfirmation = ({ schema }: Question) =>
  String(schema?.type) === "boolean,object" && !!schema?.properties?.approved;
export const isYesOrNo = (question: Question) => question.schema?.type === "boolean" || isConfirmation(question);

export function Reply(props: Props) {
  if (isConfirmation(props.question)) return <Confirmation {...props} />;
  return isYesOrNo(props.question) ? <YesOrNo answer={props.answer} /> : <Answer {...props} />;
}

function Answer({ question, draft, answer }: Props) {
  const fields = useFields(question.schema, { label: "Answer", required: true, draft });
  return (
    <Form submit="Send answer" action={() => answer(fields.read())}>
      {fields.controls}
    </Form>
  );
}

function YesOrNo({ answer, children }: { answer(approved: boolean): Promise<void>; children?: ComponentChildren }) {
  const { busy, error, run } = useAction();
  return (
    <>
      <div class="buttons">
        <button class="primary" disabled={busy} onClick={() => run(() => answer(true))}>
          Approve
        </button>
        <button disabled={busy} onClick={() => run(() => answer(false))}>
          Reject
        </button>
        {children}
      </div>
      <Problem error={error} />
    </>
  );
}

function Confirmation({ question, draft, answer }: Props) {
  const root = question.schema!;
  const [isEditing, setEditing] = useDraft(`${draft}editing`, () => false);
  const [reason, setReason] = useDraft(`${draft}reason`, () => "");
  const edited = useFields(root.properties!.arguments ?? {}, {
    label: "Arguments",
    required: true,
    draft: `${draft}arguments`,
    value: question.payload,
    root,
  });
  const decision = (approved: boolean) =>
    !isEditing ? approved : approved ? { approved, arguments: edited.read() } : reason ? { approved, reason } : false;
  return (
    <>
      {isEditing && (
        <>
          {edited.controls}
          <label class="field">
            Reason, if you reject it
            <input value={reason} onInput={(event) => setReason(event.currentTarget.value)} />
          </label>
        </>
      )}
      <YesOrNo answer={(approved) => answer(decision(approved))}>
        <button class="link end" onClick={() => setEditing(!isEditing)}>
          {isEditing ? "Do not edit" : "Edit or give a reason"}
        </button>
      </YesOrNo>
    </>
  );
}
