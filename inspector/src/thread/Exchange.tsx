// An agent's requests to its model, each with the reply and what became of the tool calls in that.
import { useEffect, useRef, useState } from "preact/hooks";
import { count } from "../format";
import { useLoad } from "../loading";
import { Badge, Problem, Section } from "../parts";
import type { Round, ToolUse } from "../shapes";
import { FileSource } from "../values/Picture";
import { Value } from "../values/Value";

/** `version` changes when there is more to load. With `only`, it shows the one request that has that id. */
export function Exchange(props: { agent: string; version: string; only?: number; choose(call: number): void }) {
  const url = `${props.agent}/exchange`;
  const { data, error, refresh } = useLoad<Round[]>(url);
  const [limit, setLimit] = useState(5);
  const first = useRef(props.version);
  useEffect(() => void (props.version !== first.current && refresh()), [props.version]);
  const rounds = data?.filter(({ call }) => !props.only || call === props.only) ?? [];
  return (
    <FileSource.Provider value={url}>
      <Problem error={error} />
      {rounds.slice(0, limit).map((round) => (
        <Request key={round.call} round={round} isAlone={!!props.only} choose={props.choose} />
      ))}
      {rounds.length > limit && (
        <button class="link" onClick={() => setLimit(limit * 3)}>
          Show {count(rounds.length - limit, "more request")}
        </button>
      )}
    </FileSource.Provider>
  );
}

function Request({ round, isAlone, choose }: { round: Round; isAlone: boolean; choose(call: number): void }) {
  const { sent, input, reply } = round;
  return (
    <>
      {(input !== null || !!sent?.length) && (
        <Section title="Prompt">
          {(sent ?? [input]).map((text) => (
            <Value value={text} />
          ))}
          {!sent && <p class="hint">This is the agent's input. Its instruction is recorded only with a reply.</p>}
        </Section>
      )}
      {reply ? (
        <Section title={reply.model_name ? `Reply from ${reply.model_name}` : "Reply"}>
          {reply.parts.map((part) => (
            <>
              {part.part_kind !== "text" && (
                <p class="meta">{part.tool_name ? `Calls ${part.tool_name}` : part.part_kind}</p>
              )}
              <Value value={part.content ?? part.args ?? null} />
            </>
          ))}
        </Section>
      ) : (
        round.status !== "running" &&
        !isAlone && (
          <Section title="No reply">
            <Problem error={round.error} />
            <button class="link" onClick={() => choose(round.call)}>
              Show the request ({round.status})
            </button>
          </Section>
        )
      )}
      {round.tools.map((tool) => (
        <Tool key={tool.call} tool={tool} choose={choose} />
      ))}
      {Object.entries(round.not_run).map(([name, times]) => (
        <Section title={`Refused: ${name}`}>
          <p>
            {count(times, "call")} did not run. An agent refuses a tool that it lacks and arguments that do not fit, and
            tells the model so. Those words are not recorded.
          </p>
        </Section>
      ))}
    </>
  );
}

const Tool = ({ tool, choose }: { tool: ToolUse; choose(call: number): void }) => (
  <Section title={tool.by_hook && tool.error !== null ? `Refused: ${tool.name}` : `Result of ${tool.name}`}>
    <p class="meta">
      {tool.by_hook ? <span>From before_tool. The tool did not run.</span> : <Badge status={tool.status} />}
      <button class="link" onClick={() => choose(tool.call)}>
        Show the call
      </button>
    </p>
    {tool.error !== null ? (
      <Problem error={tool.error} />
    ) : (
      (tool.status === "completed" || tool.status === "undone") && <Value value={tool.result} />
    )}
  </Section>
);
