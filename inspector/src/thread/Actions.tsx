// What can be done to a thread. What cannot be undone asks first.
import { useState } from "preact/hooks";
import { api, threadUrl } from "../api";
import { Form, useStateFields } from "../forms/Form";
import { IdField, randomId } from "../forms/Start";
import { useAction } from "../loading";
import { Dialog, Problem } from "../parts";
import { threadLink } from "../route";
import type { Outline, RunResult } from "../shapes";
import { useMe } from "../signIn";
import { isOver } from "./live";

export function Actions(props: { result: RunResult; outline: Outline; canRun: boolean; onDone(): void }) {
  const { result, outline, canRun, onDone } = props;
  // The turn is the one that was on screen when the dialog opened, whatever has happened behind it since.
  const [asking, ask] = useState<{ to: "cancel" | "delete"; turn: number } | null>(null);
  const { turn } = outline,
    isLatest = turn === outline.turns;
  const { busy, error, run } = useAction();
  const { status } = result,
    url = threadUrl(result.thread_id);
  const close = () => ask(null);
  // The thread of a queued call is its caller's to steer.
  if (!useMe().is_admin && /^call-[0-9a-f]{32}$/.test(result.thread_id)) return null;
  const canResume = status === "failed" || (status === "paused" && !result.questions.length && !result.wake_at);
  return (
    <>
      <div class="buttons end">
        {isLatest && canRun && canResume && (
          <button
            class="primary"
            disabled={busy}
            onClick={() => run(() => api(`${url}/resume`, "POST", { turn }).then(onDone))}
          >
            {status === "failed" ? "Retry" : "Resume"}
          </button>
        )}
        {isLatest && !isOver(outline.status) && <button onClick={() => ask({ to: "cancel", turn })}>Cancel</button>}
        {status !== "running" && <button onClick={() => ask({ to: "delete", turn })}>Delete</button>}
      </div>
      <Problem error={error} />
      {asking?.to === "cancel" && (
        <Dialog title={`Cancel turn ${asking.turn}?`} onClose={close}>
          <Form
            danger
            submit="Cancel the turn"
            action={() => api(`${url}/cancel`, "POST", { turn: asking.turn }).then(onDone).then(close)}
          >
            <p>
              Running calls stop and open questions are withdrawn. The turn cannot be resumed, but it can be forked.
            </p>
          </Form>
        </Dialog>
      )}
      {asking?.to === "delete" && (
        <Dialog title="Delete this thread?" onClose={close}>
          <Form danger submit="Delete the thread" action={() => api(url, "DELETE").then(() => location.replace("#/"))}>
            <p>All of its turns, results and answers are removed for good.</p>
          </Form>
        </Dialog>
      )}
    </>
  );
}

export function ForkDialog({ thread, at, onClose }: { thread: string; at: string; onClose(): void }) {
  const state = useStateFields(null); // A call in a subgraph has another schema than the workflow's.
  const [id, setId] = useState("");
  const [usualId] = useState(randomId); // Pressing again after a lost response must not make a second fork.
  const [resume, setResume] = useState(true);
  async function fork() {
    const body = { at, new_thread_id: id || usualId, state: state.read(), resume };
    location.hash = threadLink((await api<RunResult>(`${threadUrl(thread)}/fork`, "POST", body)).thread_id);
  }
  return (
    <Dialog title="Fork from here" onClose={onClose}>
      <Form submit="Fork" action={fork}>
        <p>
          The new thread keeps what finished before <code>{at}</code>, and runs that call and the rest again.
        </p>
        <IdField id={id} setId={setId} />
        {state.controls}
        <label class="buttons">
          <input type="checkbox" checked={resume} onInput={() => setResume(!resume)} />
          Run it at once
        </label>
      </Form>
    </Dialog>
  );
}
