// All that is recorded of one call.
import type { ComponentChildren } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import { threadUrl } from "../api";
import { count, duration, isBuiltIn, moment } from "../format";
import { useLoad } from "../loading";
import { Badge, Copy, Loading, Problem, Section } from "../parts";
import type { Call, FullCall, Workflow } from "../shapes";
import { Value } from "../values/Value";
import { ForkDialog } from "./Actions";
import { Exchange, isExchange, Prompts } from "./Exchange";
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
            <Facts call={call} />
            <div class="buttons">
              {workflow && !isBuiltIn(call.name) && <button onClick={() => setForking(true)}>Fork from here</button>}
              <Copy label="Copy link" text={() => new URL(link, location.href).href} />
            </div>
            {questions(isBuiltIn(call.name) ? parentPath(call.path) : call.path)}
            {call.error && (
              <Section title={call.status === "failed" ? "Error" : "The last attempt's error"}>
                <Problem error={`${call.error.error_type}: ${call.error.message}`} />
                {call.error.path !== call.path && (
                  <p class="hint">
                    Raised at <code>{call.error.path}</code>
                  </p>
                )}
                {call.error.traceback && <pre class="value">{call.error.traceback}</pre>}
              </Section>
            )}
            {said && <Stream path={speaker} text={said} />}
            <Values call={call} />
            <Prompts
              thread={thread}
              requests={calls.filter(
                (each) => each.parent === id && each.name === "model_request" && each.status === "completed",
              )}
            />
            {isForking && <ForkDialog thread={thread} at={call.path} onClose={() => setForking(false)} />}
          </>
        )}
      </div>
    </>
  );
}

function Facts({ call }: { call: FullCall }) {
  const facts = {
    Path: <code>{call.path}</code>,
    Branch: call.branch && <code>{call.branch}</code>,
    Started: moment(call.started_at),
    Took: call.ended_at && duration(call.ended_at - call.started_at),
    Deadline: call.until && moment(call.until),
    Attempts: call.attempts,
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

function Values({ call }: { call: FullCall }) {
  if (isExchange(call.output)) return <Exchange {...call.output} />;
  const { question } = call;
  return (
    <>
      {question ? (
        call.status !== "paused" && (
          <Section title="Question">
            <Value value={{ message: question.message, payload: question.payload }} />
          </Section>
        )
      ) : (
        <Section title="Input">
          <Value value={call.input} />
        </Section>
      )}
      {call.status === "completed" && (
        <Section title={question ? "Answer" : "Output"}>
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
