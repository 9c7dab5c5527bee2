// Forms that are made from a JSON Schema.
import type { ComponentChildren } from "preact";
import { useId, useState } from "preact/hooks";
import { useAction } from "../loading";
import { Problem } from "../parts";
import type { Schema } from "../shapes";
import { type Draft, type Field, fieldOf, placeIn, rowsOf, valueOf } from "./fields";

export function Form(props: {
  submit: string;
  danger?: boolean;
  action(): Promise<unknown>;
  children?: ComponentChildren;
}) {
  const { busy, error, run } = useAction();
  return (
    <form
      onSubmit={(event) => {
        event.preventDefault();
        if (!busy) void run(props.action);
      }}
      onKeyDown={(event) =>
        event.key === "Enter" && (event.ctrlKey || event.metaKey) && event.currentTarget.requestSubmit()
      }
    >
      {props.children}
      <Problem error={error} />
      <div class="buttons">
        <button class={props.danger ? "danger" : "primary"} disabled={busy}>
          {props.submit}
        </button>
      </div>
    </form>
  );
}

/** The controls for one value, and a way to read it. Without a schema it is text. Any value can be typed as JSON. */
export function useFields(schema: Schema | null, label: string, required: boolean) {
  const [draft, setDraft] = useState<Draft>({});
  const [json, setJson] = useState<Draft | null>(null);
  const made = fieldOf(schema ?? { type: "string" }, label, required);
  const field: Field = json ? { ...made, kind: "json" } : made;
  const toggle = () => {
    try {
      setJson(json ? null : { "": JSON.stringify(valueOf(made, draft), null, 2) });
    } catch {
      setJson({}); // A part that is not valid JSON yet cannot be carried over.
    }
  };
  const controls = (
    <div class="fields">
      <Control field={field} place="" draft={json ?? draft} change={json ? setJson : setDraft} />
      {made.kind !== "json" && (
        <button type="button" class="link switch" onClick={toggle}>
          {json ? "Use the form" : "Edit as JSON"}
        </button>
      )}
    </div>
  );
  return { controls, read: () => valueOf(field, json ?? draft), clear: () => (setDraft({}), setJson(null)) };
}

function Control(props: { field: Field; place: string; draft: Draft; change(draft: Draft): void; bare?: boolean }) {
  const { field, place, draft, change } = props;
  const id = useId();
  const set = (typed: string) => change({ ...draft, [place]: typed });
  const title = (
    <>
      {field.label}
      {!field.required && <small aria-hidden="true"> optional</small>}
    </>
  );
  const hint = field.schema.description && <p class="hint">{field.schema.description}</p>;
  if (field.kind === "object")
    return (
      <fieldset class="group">
        <legend class={props.bare ? "unseen" : ""}>{title}</legend>
        {hint}
        {field.fields.map(([key, each]) => (
          <Control key={key} field={each} place={placeIn(place, key)} draft={draft} change={change} />
        ))}
      </fieldset>
    );
  if (field.kind === "list") {
    const rows = rowsOf(draft, place);
    return (
      <fieldset>
        <legend>{title}</legend>
        {rows.map((row, index) => (
          <div class="item" key={row}>
            <Control
              {...props}
              bare
              field={{ ...field.item, label: `${field.label} ${index + 1}` }}
              place={placeIn(place, row)}
            />
            <button
              type="button"
              class="quiet"
              aria-label={`Remove item ${index + 1}`}
              onClick={() => set(rows.filter((each) => each !== row).join(" "))}
            >
              ×
            </button>
          </div>
        ))}
        <button type="button" class="link" onClick={() => set([...rows, Date.now()].join(" "))}>
          Add an item
        </button>
        {hint}
      </fieldset>
    );
  }
  const usual = field.schema.default == null ? undefined : shown(field.schema.default);
  const common = {
    id,
    value: draft[place] ?? "",
    onInput: (event: Event) => set((event.target as HTMLInputElement).value),
  };
  return (
    <div class="field">
      <label for={id} class={props.bare ? "unseen" : ""}>
        {title}
      </label>
      {field.kind === "choice" ? (
        <select {...common}>
          <option value="">{usual ? `Default: ${usual}` : "Choose…"}</option>
          {field.choices.map((choice, index) => (
            <option value={index}>{shown(choice)}</option>
          ))}
        </select>
      ) : field.kind === "number" ? (
        <input {...common} type="number" step="any" placeholder={usual} />
      ) : field.kind === "json" ? (
        <textarea {...common} class="code" rows={3} spellcheck={false} placeholder={usual ?? "JSON"} />
      ) : (
        <textarea {...common} rows={1} placeholder={usual ?? field.schema.format} />
      )}
      {hint}
    </div>
  );
}

const shown = (value: unknown) => (typeof value === "string" ? value : JSON.stringify(value));

export const useStateFields = (schema: Schema | null) =>
  useFields(schema ? { ...schema, description: undefined, required: [] } : {}, "State", false);
