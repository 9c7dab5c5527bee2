// Any value from a thread, always as text. What is deep or long is drawn only when it is asked for.
import { useState } from "preact/hooks";
import { count } from "./format";
import { isNested } from "./json";
import { Copy } from "./parts";

export const Value = ({ value }: { value: unknown }) => (
  <div class="value">
    <Part value={value} depth={0} />
    <Copy label="Copy" text={() => (typeof value === "string" ? value : JSON.stringify(value, null, 2))} />
  </div>
);

function Part({ value, depth }: { value: unknown; depth: number }) {
  if (typeof value === "string" && value) return <Text text={value} />;
  if (isNested(value) && Object.keys(value).length) return <Entries value={value} depth={depth} />;
  return <code class="literal">{JSON.stringify(value)}</code>;
}

function Text({ text }: { text: string }) {
  const [limit, setLimit] = useState(1500);
  return (
    <span class="text">
      {text.slice(0, limit)}
      {text.length > limit && (
        <button class="link" onClick={() => setLimit(limit * 10)}>
          … {count(text.length - limit, "more character")}
        </button>
      )}
    </span>
  );
}

function Entries({ value, depth }: { value: object; depth: number }) {
  const entries = Object.entries(value);
  const [limit, setLimit] = useState(depth > 2 || (depth && entries.length > 12) ? 0 : 20);
  const left = entries.length - limit;
  return (
    <div class="entries">
      {entries.slice(0, limit).map(([key, item]) => (
        <div key={key} class={isNested(item) && !Array.isArray(value) ? "entry nested" : "entry"}>
          <code class="key">{key}</code>
          <Part value={item} depth={depth + 1} />
        </div>
      ))}
      {left > 0 && (
        <button class="link" onClick={() => setLimit(limit * 4 + 20)}>
          Show {count(left, limit ? "more item" : "item")}
        </button>
      )}
    </div>
  );
}
