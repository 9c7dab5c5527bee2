// The form that starts a thread, or a thread's next turn.
import { useState } from "preact/hooks";
import { api } from "../api";
import { Dialog } from "../parts";
import { threadLink } from "../route";
import type { RunResult, Workflow } from "../shapes";
import { Form, useFields, useStateFields } from "./Form";

export function StartDialog({ workflows, onClose }: { workflows: Workflow[]; onClose(): void }) {
  const [chosen, choose] = useState(0);
  const workflow = workflows[chosen];
  return (
    <Dialog title={workflows.length > 1 ? "New thread" : `New thread of ${workflow.name}`} onClose={onClose}>
      {workflows.length > 1 && (
        <div class="field">
          <label for="workflow">Workflow</label>
          <select id="workflow" value={chosen} onInput={(event) => choose(Number(event.currentTarget.value))}>
            {workflows.map((each, index) => (
              <option value={index}>{each.name}</option>
            ))}
          </select>
        </div>
      )}
      {workflow.description && <p class="hint">{workflow.description}</p>}
      <Start key={workflow.name} workflow={workflow} />
    </Dialog>
  );
}

export function Start({ workflow, thread, onStarted }: { workflow: Workflow; thread?: string; onStarted?(): void }) {
  const input = useFields(workflow.input_schema, "Input", workflow.needs_input);
  const state = useStateFields(workflow.state_schema);
  const [id, setId] = useState("");
  async function start() {
    const body = {
      workflow: workflow.name,
      thread_id: thread ?? (id || null),
      input: input.read(),
      state: state.read(),
    };
    location.hash = threadLink((await api<RunResult>("threads", "POST", body)).thread_id);
    input.clear();
    onStarted?.();
  }
  return (
    <Form submit={thread ? "Start the next turn" : "Start"} action={start}>
      {input.controls}
      {!thread && <IdField id={id} setId={setId} />}
      <details>
        <summary>Set state</summary>
        {state.controls}
      </details>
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
