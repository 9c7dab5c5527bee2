// Forms that are made from a JSON Schema.
import type { ComponentChildren } from "preact";
import { useMemo } from "preact/hooks";
import { toJson } from "../json";
import { useAction } from "../loading";
import { Problem } from "../parts";
import type { Schema } from "../shapes";
import { useDraft } from "../storage";
import { Controls } from "./Controls";
import { draftOf, firstDraft, parsed, textOf, typed, valueOf } from "./drafts";
import { Fields } from "./schema";

const TEXT: Schema = { type: "string" };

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

interface Asked {
  label: string;
  required: boolean;
  /** The key under which the browser keeps the draft. */
  draft?: string;
  /** What the form starts with, in place of the schema's defaults. */
  value?: unknown;
  /** The schema that this one is a part of. */
  root?: Schema;
}

/** The controls for one value, and a way to read it. Without a schema it is text. Any value can be typed as JSON. */
export function useFields(given: Schema | null, { label, required, draft: key, value, root }: Asked) {
  const schema = given ?? TEXT;
  const described = toJson(root ?? schema);
  const fields = useMemo(() => new Fields(root ?? schema), [described]);
  const field = fields.of(schema);
  const hasSecret = described.includes('"format":"password"');
  const [{ draft, asJson }, change] = useDraft<{ draft: unknown; asJson?: boolean }>(
    hasSecret ? undefined : key,
    () => ({
      draft: value === undefined ? firstDraft(fields, field, required) : draftOf(value),
    }),
  );
  const { error, run } = useAction();
  async function toggle() {
    const text = textOf(draft);
    if (!asJson) change({ draft: text ? typed(text) : draft, asJson: true });
    else change({ draft: text.trim() ? draftOf(parsed(text, label)) : firstDraft(fields, field, required) });
  }
  const controls = (
    <div class="fields">
      <Controls
        {...{ fields, schema, label, required, draft }}
        asJson={!!asJson}
        change={(draft) => change({ draft, asJson })}
      />
      {field.kind !== "json" && (
        <button type="button" class="link switch" onClick={() => run(toggle)}>
          {asJson ? "Use the form" : "Edit as JSON"}
        </button>
      )}
      {asJson && <Problem error={error} />}
    </div>
  );
  return { controls, isFilled: !["", "{}"].includes(textOf(draft)), read: () => valueOf(fields, schema, draft, label) };
}

/** Changes to state. A key is sent only once it is filled in, since its default would overwrite what the thread has. */
export function useStateFields(schema: Schema | null, draft?: string, label = "State") {
  const keys = Object.entries(schema?.properties ?? {}).map(([key, { default: _, ...each }]) => [key, each]);
  const changes = { type: "object", properties: Object.fromEntries(keys) };
  return useFields(changes, {
    label,
    required: false,
    draft,
    value: keys.length ? {} : undefined,
    root: schema ?? undefined,
  });
}
