// What was sent to a model and what it replied, as a conversation.
import { useState } from "preact/hooks";
import { threadUrl } from "../api";
import { count } from "../format";
import { isNested } from "../json";
import { useLoad } from "../loading";
import { Problem, Section } from "../parts";
import type { Call, FullCall } from "../shapes";
import { Value } from "../values/Value";

interface Recorded {
  sent: string[];
  reply: { model_name?: string; parts: { part_kind: string; content?: unknown; tool_name?: string; args?: unknown }[] };
}

export function isExchange(output: unknown): output is Recorded {
  const { sent, reply } = (output ?? {}) as Partial<Recorded>;
  return Array.isArray(sent) && Array.isArray(reply?.parts) && reply.parts.every(isNested);
}

export const Exchange = ({ sent, reply }: Recorded) => (
  <>
    {sent.length > 0 && (
      <Section title="Prompt">
        {sent.map((text) => (
          <Value value={text} />
        ))}
      </Section>
    )}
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
  </>
);

/** An agent's requests. Each is a call of its own to load, so a long run shows the first few. */
export function Prompts({ thread, requests }: { thread: string; requests: Call[] }) {
  const [limit, setLimit] = useState(3);
  return (
    <>
      {requests.slice(0, limit).map(({ id }) => (
        <Request key={id} url={`${threadUrl(thread)}/calls/${id}`} />
      ))}
      {requests.length > limit && (
        <button class="link" onClick={() => setLimit(limit + 5)}>
          Show {count(requests.length - limit, "more request")}
        </button>
      )}
    </>
  );
}

function Request({ url }: { url: string }) {
  const { data, error } = useLoad<FullCall>(url);
  return data && isExchange(data.output) ? <Exchange {...data.output} /> : <Problem error={error} />;
}
