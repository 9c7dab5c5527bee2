// The form that starts a thread, or a thread's next turn.
import { sha256 } from "@noble/hashes/sha2.js";
import { bytesToHex, randomBytes, utf8ToBytes } from "@noble/hashes/utils.js";
import { useState } from "preact/hooks";
import { api, Refusal } from "../api";
import { toJson } from "../json";
import { Dialog } from "../parts";
import { threadLink } from "../route";
import type { Workflow } from "../shapes";
import { useMe } from "../signIn";
import { forgetDrafts, useDraft } from "../storage";
import { Form, useFields, useStateFields } from "./Form";

export function StartDialog({ workflows, onClose }: { workflows: Workflow[]; onClose(): void }) {
  const [chosen, choose] = useDraft("workflow", () => "");
  const workflow = workflows.find((each) => each.name === chosen) ?? workflows[0];
  return (
    <Dialog title={workflows.length > 1 ? "New thread" : `New thread of ${workflow.name}`} onClose={onClose}>
      {workflows.length > 1 && (
        <div class="field">
          <label for="workflow">Workflow</label>
          <select id="workflow" value={workflow.name} onInput={(event) => choose(event.currentTarget.value)}>
            {workflows.map((each) => (
              <option value={each.name}>{each.name}</option>
            ))}
          </select>
        </div>
      )}
      {workflow.description && <p class="hint">{workflow.description}</p>}
      <Start key={workflow.name} workflow={workflow} />
    </Dialog>
  );
}

const hex = (bytes: Uint8Array) => bytesToHex(bytes).slice(0, 32);
export const randomId = () => hex(randomBytes());
export const requestId = (attempt: string, body: unknown) => hex(sha256(utf8ToBytes(attempt + toJson(body))));

export function Start({ workflow, thread, onStarted }: { workflow: Workflow; thread?: string; onStarted?(): void }) {
  const key = toJson(["start", workflow.name, thread]);
  const input = useFields(workflow.input_schema, {
    label: "Input",
    required: workflow.needs_input,
    draft: `${key}input`,
  });
  const state = useStateFields(workflow.state_schema, `${key}state`);
  const isAdmin = useMe().is_admin;
  const [isStateSet] = useState(state.isFilled); // A draft must not be sent from out of sight.
  const [id, setId] = useDraft(`${key}id`, () => "");
  // It lasts until the server is heard to accept, so that pressing again after a lost response is a repeat.
  const [attempt, setAttempt] = useDraft(`${key}attempt`, randomId);
  async function start() {
    const body = { workflow: workflow.name, input: input.read(), state: isAdmin ? state.read() : undefined };
    const thread_id = thread ?? (id || attempt);
    const request_id = requestId(attempt, body);
    setAttempt(attempt);
    try {
      await api("threads", "POST", {
        ...body,
        thread_id,
        request_id,
        will_listen: true,
        expect: thread ? "existing" : "new",
      });
    } catch (error) {
      if (!(error instanceof Refusal)) throw error;
      if (thread && error.status === 404) throw new Error("This thread has been deleted, so nothing was started.");
      if (error.kind !== "ThreadExists") throw error;
      if (id) throw new Error(`There already is a thread ${id}. Choose another id, or open it to start its next turn.`);
      setAttempt(randomId());
      throw new Error(`Your earlier try did start the thread ${attempt}. Press Start again if you want a second one.`);
    }
    forgetDrafts(key);
    location.hash = threadLink(thread_id);
    onStarted?.();
  }
  return (
    <Form submit={thread ? "Start the next turn" : "Start"} action={start}>
      {input.controls}
      {!thread && <IdField id={id} setId={setId} />}
      {isAdmin && (
        <details open={isStateSet}>
          <summary>Set state</summary>
          {state.controls}
        </details>
      )}
    </Form>
  );
}

export const IdField = ({ id, setId }: { id: string; setId(id: string): void }) => (
  <div class="field">
    <label for="thread-id">
      Thread id<small aria-hidden="true"> optional</small>
    </label>
    <input
      id="thread-id"
      value={id}
      placeholder="A random one"
      autocomplete="off"
      onInput={(event) => setId(event.currentTarget.value)}
    />
  </div>
);
