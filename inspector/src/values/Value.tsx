// Any value from a thread, made easy to read. What is deep or long is drawn only when it is asked for.
import { createContext } from "preact";
import { useContext, useState } from "preact/hooks";
import { count } from "../format";
import { isNested, isRecord, toJson, toText } from "../json";
import { Copy } from "../parts";
import { looksLikeMarkdown, Markdown } from "./Markdown";
import { isInlineImage, isStoredFile, isStoredImage, Picture, StoredPicture } from "./Picture";

const MOST_COLUMNS = 8;
const IsLiteral = createContext(false);

/** With `literal`, text is shown character for character, as what a tool will run with must be. */
export const Value = ({ value, literal = false }: { value: unknown; literal?: boolean }) => (
  <div class="value">
    <IsLiteral.Provider value={literal}>
      <Part value={value} depth={0} />
    </IsLiteral.Provider>
    <Copy label="Copy" text={() => toText(value, 2)} />
  </div>
);

function Part({ value, depth }: { value: unknown; depth: number }) {
  if (typeof value === "string" && value)
    return isInlineImage(value) ? <Picture src={value} name="" /> : <Text text={value} />;
  if (isStoredFile(value) && isStoredImage(value)) return <StoredPicture file={value} />;
  const columns = depth < 3 && columnsOf(value);
  if (columns) return <Table rows={value as Record<string, unknown>[]} columns={columns} />;
  if (isNested(value) && Object.keys(value).length) return <Entries value={value} depth={depth} />;
  return <code class="literal">{toJson(value)}</code>;
}

function Text({ text }: { text: string }) {
  const [limit, setLimit] = useState(1500);
  const [showsSource, showSource] = useState(false);
  const shown = text.slice(0, limit);
  const isMarkdown = !useContext(IsLiteral) && looksLikeMarkdown(shown);
  return (
    <div class="text">
      {isMarkdown && !showsSource ? <Markdown text={shown} /> : shown}
      {text.length > limit && (
        <button class="link" onClick={() => setLimit(limit * 10)}>
          … {count(text.length - limit, "more character")}
        </button>
      )}
      {isMarkdown && (
        <button class="link source" onClick={() => showSource(!showsSource)}>
          {showsSource ? "Show it formatted" : "Show the source"}
        </button>
      )}
    </div>
  );
}

/** For a list of small objects that mostly have the same keys. */
function columnsOf(value: unknown): string[] | undefined {
  if (!Array.isArray(value) || value.length < 2 || !value.every(isRecord) || value.some(isStoredImage)) return;
  const columns = [...new Set(value.flatMap(Object.keys))];
  const isDense = value.every((row) => Object.keys(row).length * 2 > columns.length);
  return isDense && columns.length <= MOST_COLUMNS ? columns : undefined;
}

function Table({ rows, columns }: { rows: Record<string, unknown>[]; columns: string[] }) {
  const [limit, setLimit] = useState(20);
  return (
    <div class="tabular">
      <table>
        <thead>
          <tr>
            {columns.map((column) => (
              <th>{column}</th>
            ))}
          </tr>
        </thead>
        <tbody>
          {rows.slice(0, limit).map((row) => (
            <tr>
              {columns.map((column) => (
                <td>{Object.hasOwn(row, column) && <Part value={row[column]} depth={2} />}</td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
      {rows.length > limit && (
        <button class="link" onClick={() => setLimit(limit * 5)}>
          Show {count(rows.length - limit, "more row")}
        </button>
      )}
    </div>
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
