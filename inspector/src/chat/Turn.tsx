// One turn of a chat: the user's message, all that came of it, and what it cost.
import { useMemo, useRef, useState } from "preact/hooks";
import { count } from "../format";
import { isRecord, toJson } from "../json";
import { Mark, Problem, Section } from "../parts";
import { Card, ForOthers, Outcome } from "../questions/Card";
import { threadLink } from "../route";
import type { ChatItem, ChatTurn, Usage } from "../shapes";
import { Link, Markdown } from "../values/Markdown";
import { Download, isStoredFile, isStoredImage, StoredPicture } from "../values/Picture";
import { Value } from "../values/Value";
import type { Reply } from "./live";

type Of<Kind> = Extract<ChatItem, { kind: Kind }>;
const MOST_ITEMS = 200;

export function Turn(props: { thread: string; turn: ChatTurn; lengthened?(reply: Reply): Reply; onAnswered(): void }) {
  const { thread, turn } = props;
  const [limit, setLimit] = useState(MOST_ITEMS);
  function shown(item: ChatItem) {
    const key = `${item.kind} ${item.seq}`;
    switch (item.kind) {
      case "reply":
        return <Answer key={key} {...(props.lengthened?.(item) ?? item)} />;
      case "tool":
        return <Tool key={key} {...item} thread={thread} turn={turn.number} />;
      case "refusal":
        return (
          <p key={`${key} ${item.name}`} class="handoff">
            Refused: {count(item.times, "call")} of {item.name} did not run. {item.reason}
          </p>
        );
      case "handoff":
        return (
          <p key={key} class="handoff">
            {item.by} handed over to {item.to}
          </p>
        );
      case "question":
        return <Asked key={key} {...item} thread={thread} onAnswered={props.onAnswered} />;
      case "message":
        return (
          <div key={key} class="answer">
            <h3>{item.by}</h3>
            {typeof item.value === "string" ? <Markdown text={item.value} /> : <Value value={item.value} />}
          </div>
        );
    }
  }
  return (
    <section class="turn" aria-label={`Turn ${turn.number}`}>
      <Said input={turn.input} />
      {turn.items.slice(0, limit).map(shown)}
      {turn.items.length > limit && (
        <button class="link" onClick={() => setLimit(limit * 2)}>
          Show more of {count(turn.items.length - limit, "further step")}
        </button>
      )}
      <Problem error={turn.error} />
      <p class="meta">
        {turn.status === "cancelled" && <span>Stopped</span>}
        {turn.usage.requests > 0 && <span>{spent(turn.usage)}</span>}
        <a href={threadLink(thread, { turn: turn.number })}>Calls of turn {turn.number}</a>
      </p>
    </section>
  );
}

function spent({ cost, input_tokens, output_tokens }: Usage) {
  const digits = cost && cost < 1 ? { maximumSignificantDigits: 2 } : {};
  const price = cost?.toLocaleString("en", { style: "currency", currency: "USD", ...digits }) ?? "price unknown";
  return `${count(input_tokens + output_tokens, "token")} · ${price}`;
}

const isLinkedFile = (part: unknown): part is { url: string } =>
  isRecord(part) && /-url$/.test(String(part.kind)) && typeof part.url === "string";

/** An input: text, files, a list of those, or any other value. */
export function Said({ input }: { input: unknown }) {
  if (input === null) return null;
  const isMessage = [input]
    .flat()
    .every((part) => typeof part === "string" || isStoredFile(part) || isLinkedFile(part));
  const shown = (part: unknown) =>
    isStoredFile(part) ? (
      isStoredImage(part) ? (
        <StoredPicture file={part} />
      ) : (
        <Download file={part} />
      )
    ) : isLinkedFile(part) ? (
      <Link href={part.url}>{part.url}</Link>
    ) : (
      <p>{part as string}</p>
    );
  return <div class="said">{isMessage ? [input].flat().map(shown) : <Value value={input} />}</div>;
}

function Answer({ by, text, thinking, status }: Reply) {
  const formatted = useMemo(() => <Markdown text={text} />, [text]); // Each token draws the whole chat again.
  return (
    <div class="answer">
      <h3>
        {by} {status === "running" && <Mark status="running" />}
      </h3>
      {thinking && (
        <details class="thinking" open={status === "running" && !text}>
          <summary>Thinking</summary>
          <p>{thinking}</p>
        </details>
      )}
      {text && formatted}
      {status !== "running" && status !== "completed" && <p class="hint">This reply was cut off.</p>}
    </div>
  );
}

/** It is one line high until it is opened, so its result moves no card below it. */
function Tool(tool: Of<"tool"> & { thread: string; turn: number }) {
  const [isOpen, setOpen] = useState(false);
  return (
    <details class="tool card" onToggle={(event) => setOpen(event.currentTarget.open)}>
      <summary>
        <Mark status={tool.status} />
        <b>{tool.name}</b>
        <span class="unseen">{tool.status}</span>
        <code>
          {toJson(tool.arguments).slice(0, 100)}
          {tool.status === "completed" && ` → ${toJson(tool.result).slice(0, 100)}`}
        </code>
      </summary>
      {isOpen && (
        <div class="body">
          <Section title="Arguments">
            <Value value={tool.arguments} literal />
          </Section>
          {tool.status === "completed" && (
            <Section title="Result">
              <Value value={tool.result} />
            </Section>
          )}
          <Problem error={tool.error} />
          <a class="hint" href={threadLink(tool.thread, { turn: tool.turn, call: tool.seq })}>
            Show the call
          </a>
        </div>
      )}
    </details>
  );
}

/** One that was seen open stays a card, so that nothing slides into the place of its buttons. */
function Asked({ asked, is_yours, thread, onAnswered }: Of<"question"> & { thread: string; onAnswered(): void }) {
  const { question, status } = asked;
  const wasOpen = useRef(status === "open").current;
  if (wasOpen && is_yours)
    return (
      <Card
        thread={thread}
        question={question}
        isListed={status === "open"}
        isAskedAnew={status === "replaced"}
        onAnswered={onAnswered}
      />
    );
  if (status === "open") return <ForOthers question={question} />;
  return (
    <div class="settled">
      <p class="hint">{question.message ?? (is_yours ? "Input was needed" : `A question for ${question.to}`)}</p>
      <Outcome fate={asked} />
    </div>
  );
}
