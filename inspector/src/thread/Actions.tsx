// What can be done to a thread. What cannot be undone asks first.
import { useState } from "preact/hooks";
import { api, threadUrl } from "../api";
import { Form } from "../forms/Form";
import { useAction } from "../loading";
import { Dialog, Problem } from "../parts";
import type { Outline, RunResult } from "../shapes";
import { useMe } from "../signIn";
import { isOver } from "./live";

export function Actions(props: {
  result: RunResult;
  outline: Outline;
  isBusy: boolean;
  canRun: boolean;
  onDone(): void;
}) {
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
        {!props.isBusy && <button onClick={() => ask({ to: "delete", turn })}>Delete</button>}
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
              Open questions are withdrawn, and async calls are stopped. A sync call that has begun cannot be stopped:
              it runs to its end, and its result is dropped.
            </p>
            <p>Finished calls that have an undo are undone. The turn cannot be resumed.</p>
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
