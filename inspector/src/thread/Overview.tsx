// Where a thread stands, and what it needs next.
import { useState } from "preact/hooks";
import { count, moment } from "../format";
import { Start } from "../forms/Start";
import { Problem, Section } from "../parts";
import { ForOthers } from "../questions/Card";
import { Cards } from "../questions/Cards";
import { threadLink } from "../route";
import type { Call, Outline, Question, RunResult, Workflow } from "../shapes";
import { useMe } from "../signIn";
import { Value } from "../values/Value";
import { isOver, type Streams } from "./live";
import { labelOf } from "./rows";
import { Choices, Waits } from "./Stoppage";

const MOST = 10;

export function Overview(props: {
  result: RunResult;
  outline: Outline;
  needs: string | null;
  streams: Streams;
  workflow?: Workflow;
  choose(call: number): void;
  onChanged(): void;
}) {
  const { result, outline, workflow } = props;
  const [started, setStarted] = useState(0); // A turn that is started here begins with no cards and an empty form.
  const failed = outline.failed_call,
    isLatest = outline.turn === outline.turns;
  return (
    <>
      <header>
        <h2>Overview</h2>
      </header>
      <div class="body" key={started}>
        <Questions result={result} under="" onAnswered={props.onChanged} />
        {!isLatest && (
          <p class="hint">
            This is an earlier turn. Go to{" "}
            <a href={threadLink(result.thread_id, { view: workflow?.chats ? "calls" : undefined })}>the latest turn</a>.
          </p>
        )}
        {result.error && (
          <Section title="Error">
            <Problem error={result.error} />
            {failed !== null && (
              <button class="link" onClick={() => props.choose(failed)}>
                Show the call that failed
              </button>
            )}
          </Section>
        )}
        <Waits waits={outline.waits} needs={isLatest ? props.needs : null} choose={props.choose} />
        {workflow && <Choices thread={result.thread_id} outline={outline} onDone={props.onChanged} />}
        {result.wake_at && !outline.waits.length && <p class="note">It wakes at {moment(result.wake_at)}.</p>}
        {[...props.streams].slice(0, MOST).map(([path, text]) => (
          <Stream key={path} path={path} text={text} />
        ))}
        <Running calls={outline.calls} choose={props.choose} />
        {result.status === "completed" && (
          <Section title="Output">
            <Value value={result.output} />
          </Section>
        )}
        {Object.keys(result.state).length > 0 && (
          <Section title="State">
            <Value value={result.state} />
          </Section>
        )}
        {workflow && isLatest && isOver(result.status) && (
          <Section title="Next turn">
            <Start
              workflow={workflow}
              thread={result.thread_id}
              onStarted={() => (setStarted(started + 1), props.onChanged())}
            />
          </Section>
        )}
        <p class="hint">Choose a call in the graph or the timeline to see what it did.</p>
      </div>
    </>
  );
}

function Running({ calls, choose }: { calls: Call[]; choose(call: number): void }) {
  const running = calls.filter((call) => call.status === "running");
  const waiting = new Set(running.map((call) => call.parent));
  const working = running.filter((call) => !waiting.has(call.id));
  if (!working.length) return null;
  return (
    <Section title={`${count(working.length, "call")} at work`}>
      {working.slice(0, MOST).map((call) => (
        <button key={call.id} class="link" onClick={() => choose(call.id)}>
          {labelOf(call)}
        </button>
      ))}
    </Section>
  );
}

export function Questions({ result, under, onAnswered }: { result: RunResult; under: string; onAnswered(): void }) {
  const questions = result.questions.filter(({ path }) => !under || `${path}/`.startsWith(`${under}/`));
  const me = useMe();
  const isYours = ({ to }: Question) => me.is_admin || to === null || me.roles.includes(to);
  const open = questions.filter(isYours).map((question) => ({ thread: result.thread_id, question }));
  const others = new Map(questions.filter((each) => !isYours(each)).map((each) => [each.to, each]));
  return (
    <>
      <Cards open={open} most={MOST} onAnswered={onAnswered} />
      {[...others.values()].map((question) => (
        <ForOthers question={question} />
      ))}
    </>
  );
}

export const Stream = ({ path, text }: { path: string; text: string }) => (
  <Section title="Streaming">
    <p class="meta">
      <code>{path}</code>
    </p>
    <div class="value text stream">{text}</div>
  </Section>
);
