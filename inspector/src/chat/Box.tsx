// The box for the next message. While a turn is unfinished, the message waits behind it or takes its place.
import type { ComponentChildren } from "preact";
import { useRef, useState } from "preact/hooks";
import { api, Refusal } from "../api";
import { randomId, requestId, Start } from "../forms/Start";
import { toJson } from "../json";
import { useAction } from "../loading";
import { Problem } from "../parts";
import type { Schema, Workflow } from "../shapes";
import { useDraft } from "../storage";

const takes = (schema: Schema | null, type: string): boolean =>
  !schema || [schema.type].flat().includes(type) || (schema.anyOf ?? []).some((each) => takes(each, type));

const attachment = (file: File) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () =>
      resolve({ name: file.name, media_type: file.type || undefined, data: String(reader.result).split(",").at(-1) });
    reader.onerror = () => reject(new Error(`The file ${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });

export function Box(props: {
  thread: string;
  workflow: Workflow;
  isBusy: boolean;
  onSent(): void;
  children?: ComponentChildren;
}) {
  const { thread, workflow, isBusy } = props;
  // The attempt lasts until the server is heard to accept, so that sending again after a lost response is a repeat.
  const [draft, setDraft] = useDraft(toJson(["say", thread]), () => ({ text: "", attempt: randomId() }));
  const [files, setFiles] = useState<File[]>([]);
  const [sent, setSent] = useState(0);
  const chooser = useRef<HTMLInputElement>(null);
  const { busy, error, run } = useAction();
  if (!takes(workflow.input_schema, "string"))
    return isBusy ? (
      <div class="buttons">{props.children}</div>
    ) : (
      <Start key={sent} workflow={workflow} thread={thread} onStarted={() => (setSent(sent + 1), props.onSent())} />
    );

  const takesFiles = takes(workflow.input_schema, "array");
  const cannotSend = busy || !(draft.text.trim() || files.length);
  const send = (if_busy: "queue" | "interrupt") =>
    cannotSend ||
    run(async () => {
      const said = { input: draft.text, attachments: await Promise.all(files.map(attachment)) };
      const request_id = requestId(draft.attempt, said);
      try {
        await api("threads", "POST", {
          ...said,
          thread_id: thread,
          request_id,
          if_busy,
          expect: "existing",
          will_listen: true,
        });
      } catch (error) {
        if (error instanceof Refusal && error.status === 404)
          throw new Error("This thread has been deleted, so nothing was sent.");
        throw error;
      }
      setDraft({ text: "", attempt: randomId() });
      setFiles([]);
      props.onSent();
    });
  return (
    <form class="box card" onSubmit={(event) => (event.preventDefault(), send("queue"))}>
      <textarea
        aria-label="Message"
        placeholder="Message"
        value={draft.text}
        readOnly={busy}
        onInput={(event) => setDraft({ ...draft, text: event.currentTarget.value })}
        onKeyDown={(event) => {
          if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
          event.preventDefault();
          send("queue");
        }}
      />
      {files.length > 0 && (
        <div class="buttons">
          {files.map((file) => (
            <button
              type="button"
              class="file"
              aria-label={`Remove ${file.name}`}
              disabled={busy}
              onClick={() => setFiles(files.filter((each) => each !== file))}
            >
              {file.name} ×
            </button>
          ))}
        </div>
      )}
      <Problem error={error} />
      <div class="buttons">
        {takesFiles && (
          <>
            <input
              ref={chooser}
              type="file"
              multiple
              hidden
              onChange={({ currentTarget: input }) => (setFiles([...files, ...input.files!]), (input.value = ""))}
            />
            <button type="button" class="quiet" disabled={busy} onClick={() => chooser.current!.click()}>
              Attach
            </button>
          </>
        )}
        <span class="end" />
        {props.children}
        {isBusy && (
          <button
            type="button"
            title="End this turn, and send the message"
            disabled={cannotSend}
            onClick={() => send("interrupt")}
          >
            Interrupt
          </button>
        )}
        <button class="primary" disabled={cannotSend}>
          {isBusy ? "Queue" : "Send"}
        </button>
      </div>
    </form>
  );
}
