// All that is recorded of one call.
import type { ComponentChildren } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import { threadUrl } from "../api";
import { count, duration, isBuiltIn, moment } from "../format";
import { useLoad } from "../loading";
import { Badge, Copy, Loading, Problem, Section } from "../parts";
import type { Call, FullCall, KnownState, Workflow } from "../shapes";
import { Value } from "../values/Value";
import { Attempts } from "./Attempts";
import { Exchange } from "./Exchange";
import { ForkDialog } from "./Fork";
import { parentPath, type Streams } from "./live";
import { Stream } from "./Overview";

interface Props {
  thread: string;
  id: number;
  listed?: Call;
  calls: Call[];
  streams: Streams;
  workflow?: Workflow;
  link: string;
  choose(call?: number): void;
  questions(path: string): ComponentChildren;
}

export function CallPanel({ thread, id, listed, calls, streams, workflow, link, choose, questions }: Props) {
  const { data: call, error, refresh } = useLoad<FullCall>(`${threadUrl(thread)}/calls/${id}`);
  const [isForking, setForking] = useState(false);
  const version = `${listed?.status} ${listed?.attempts}`;
  const first = useRef(version);
  useEffect(() => {
    if (call || version !== first.current) refresh();
  }, [version]);
  const speaker = call?.name === "model_request" ? parentPath(call.path) : (call?.path ?? "");
  // A request's input is only its number, which tells it from a user's node of that name.
  const isRequest =
    listed?.name === "model_request" &&
    !!listed.parent &&
    listed.via === null &&
    !call?.is_veiled &&
    isNumbered(call?.input);
  const agent = isRequest ? listed.parent : id;
  const below = calls.filter((each) => each.parent === agent),
    undo = calls.find((each) => each.is_undo && each.parent === id);
  const said = call?.status === "running" && streams.get(speaker);
  return (
    <>
      <header>
        <h2>{call?.name ?? listed?.name}</h2>
        {call && <Badge status={call.status} />}
        <button class="quiet end" aria-label="Back to the overview" onClick={() => choose()}>
          ×
        </button>
      </header>
      <div class="body">
        <Problem error={error} />
        {!call ? (
          !error && <Loading />
        ) : (
          <>
            {!listed && id < (calls[0]?.id ?? 0) && <p class="note">This call belongs to an earlier turn.</p>}
            <Facts call={call} />
            {undo && (
              <p class="note">
                {call.status === "undone" ? "It was undone by " : "Its undo has not finished: "}
                <button class="link" onClick={() => choose(undo.id)}>
                  {undo.name}
                </button>
              </p>
            )}
            <div class="buttons">
              {workflow && !isBuiltIn(call.name) && !call.is_undo && (
                <button onClick={() => setForking(true)}>Fork from here</button>
              )}
              <Copy label="Copy link" text={() => new URL(link, location.href).href} />
            </div>
            {questions(isBuiltIn(call.name) ? parentPath(call.path) : call.path)}
            <Attempts call={call} />
            {said && <Stream path={speaker} text={said} />}
            <Values call={call} isRequest={isRequest} />
            {(isRequest || below.some((each) => each.name === "model_request")) && (
              <Exchange
                agent={`${threadUrl(thread)}/calls/${agent}`}
                only={isRequest ? id : undefined}
                version={below.map((each) => each.status).join()}
                choose={choose}
              />
            )}
            {call.state && <StateThen state={call.state} isOpen={call.arguments === null && call.input === null} />}
            {isForking && (
              <ForkDialog
                thread={thread}
                call={call}
                schema={call.path.split("/").length <= 2 ? workflow!.state_schema : null}
                onClose={() => setForking(false)}
              />
            )}
          </>
        )}
      </div>
    </>
  );
}

const isNumbered = (input: unknown) => [input].flat().every((each) => typeof each === "number");

function StateThen({ state, isOpen }: { state: KnownState; isOpen: boolean }) {
  const unknown = Object.entries(state.unknown),
    hasValues = Object.keys(state.values).length > 0;
  if (!hasValues && !unknown.length) return null;
  return (
    <details class="state-then" open={isOpen}>
      <summary>State when it began</summary>
      {hasValues && <Value value={state.values} />}
      {unknown.map(([key, why]) => (
        <p class="hint">
          <code>{key}</code> is not known. {why}
        </p>
      ))}
      {state.caveat && <p class="hint">{state.caveat}</p>}
    </details>
  );
}

function Facts({ call }: { call: FullCall }) {
  const facts = {
    Path: <code>{call.path}</code>,
    Branch: call.branch && <code>{call.branch}</code>,
    Undoes: call.is_undo && <code>{parentPath(call.path)}</code>,
    Started: moment(call.attempt_log[0]?.started_at ?? call.started_at),
    [call.question || call.until ? "Waited" : "Took"]: call.seconds !== null && duration(call.seconds),
    Answered: call.answered_at && `${moment(call.answered_at)} by ${call.answered_by}`,
    Route: call.routes.join(", "),
    Goto: call.goto && (call.goto.join(", ") || "END"),
    "Goto in the parent": call.goto_parent && (call.goto_parent.join(", ") || "END"),
    Deadline: call.until && moment(call.until),
    Usage:
      call.usage &&
      `${count(call.usage.input_tokens, "token")} in, ${call.usage.output_tokens.toLocaleString("en")} out` +
        (call.usage.cost ? `, $${call.usage.cost.toLocaleString("en", { maximumFractionDigits: 6 })}` : ""),
  };
  return (
    <dl>
      {Object.entries(facts).map(
        ([name, fact]) =>
          !!fact && (
            <>
              <dt>{name}</dt>
              <dd>{fact}</dd>
            </>
          ),
      )}
    </dl>
  );
}

function Values({ call, isRequest }: { call: FullCall; isRequest: boolean }) {
  const { question } = call;
  const hasArguments = Object.keys(call.arguments ?? {}).length > 0,
    hasValues = !isRequest && !call.is_veiled;
  return (
    <>
      {call.is_veiled && <p class="note">Its values are hidden, since they may hold what after_tool takes out.</p>}
      {question
        ? call.status !== "paused" && (
            <Section title="Question">
              <Value value={{ message: question.message, payload: question.payload }} />
            </Section>
          )
        : hasValues &&
          (call.input !== null || !hasArguments) && (
            <Section title="Input">
              <Value value={call.input} />
            </Section>
          )}
      {hasArguments && (
        <Section title="Arguments from state">
          <Value value={call.arguments} />
        </Section>
      )}
      {hasValues && (call.status === "completed" || call.status === "undone") && (
        <Section title={question ? "Answer" : call.attempt_log.at(-1)?.is_on_error ? "Output of on_error" : "Output"}>
          <Value value={call.output} />
        </Section>
      )}
      {call.writes.length > 0 && (
        <Section title="State changes">
          {call.writes.map(({ key, value, adds }) => (
            <>
              <p class="meta">
                <code>
                  {key} {adds ? "+=" : "="}
                </code>
              </p>
              <Value value={value} />
            </>
          ))}
        </Section>
      )}
    </>
  );
}
