// The controls for a draft. RJSF lays out its objects and lists, and `Control` stands in for each of their parts.
// RJSF's own Form and inputs are left out, since they fill in defaults again at each change and round numbers.
import ArrayField from "@rjsf/core/lib/components/fields/ArrayField.js";
import ObjectField from "@rjsf/core/lib/components/fields/ObjectField.js";
import {
  type ArrayFieldItemTemplateProps,
  type ArrayFieldTemplateProps,
  type FieldPathList,
  type FieldProps,
  type ObjectFieldTemplateProps,
  setByPath,
} from "@rjsf/utils";
import { isNumber } from "lossless-json";
import type { ComponentChildren, FunctionComponent } from "preact";
import { useErrorBoundary, useId, useMemo } from "preact/hooks";
import { isRecord, toJson, toText } from "../json";
import type { Schema } from "../shapes";
import { BLANK, draftOf, emptyDraft, firstDraft, hasDefault, hasOnlyKeysOf, isTyped, textOf, typed } from "./drafts";
import { type Field, type Fields, FORMATS, type Kind, labelOf } from "./schema";

export function Controls(props: {
  fields: Fields;
  schema: Schema;
  label: string;
  required: boolean;
  asJson: boolean;
  draft: unknown;
  change(draft: unknown): void;
}) {
  const { fields, draft } = props;
  const registry = useMemo(() => registryOf(fields), [fields]);
  function change(part: unknown, path: FieldPathList) {
    if (!path.length) return props.change(part);
    const changed = structuredClone(draft);
    setByPath(changed, path, part);
    props.change(changed);
  }
  const place = { registry, fieldPathId: { $id: "root", path: [] }, formData: draft, onChange: change };
  return <Control {...(place as unknown as FieldProps)} {...props} name={props.label} schema={props.schema as never} />;
}

/** Only what those two fields of RJSF use, which keeps its many widgets out of the bundle. */
const registryOf = (fields: Fields) => ({
  schemaUtils: fields.utils,
  rootSchema: fields.utils.getRootSchema(),
  formContext: { fields },
  globalFormOptions: { idPrefix: "root", idSeparator: "/" },
  fields: { SchemaField: Control },
  templates: { ObjectFieldTemplate, ArrayFieldTemplate, ArrayFieldItemTemplate },
});

/** A part that its control could not show in full, as after an edit as JSON, stays JSON. */
function kindFor({ kind, schema, nullable, choices }: Field, draft: unknown): Kind {
  if (draft === undefined || (draft === null && nullable)) return kind;
  const isText = typeof draft === "string" && !isTyped(draft);
  const fits = {
    text: isText,
    formatted: isText || draft === BLANK,
    decimal: isText || draft === BLANK || (isTyped(draft) && isNumber(draft.slice(1))),
    number: isTyped(draft),
    choice: draft === BLANK || indexIn(choices, draft) >= 0,
    list: Array.isArray(draft),
    object: isRecord(draft) && hasOnlyKeysOf(schema, draft),
    json: true,
  };
  return fits[kind] ? kind : "json";
}

const indexIn = (choices: unknown[], draft: unknown) =>
  choices.findIndex((choice) => toJson(draftOf(choice)) === toJson(draft));

function Control(props: FieldProps) {
  const { formData: draft, fieldPathId, registry } = props;
  const id = useId();
  const [cannotBeLaidOut] = useErrorBoundary(); // A schema that RJSF refuses must not take the page with it.
  const fields: Fields = registry.formContext.fields;
  const field = fields.of(props.schema as Schema);
  const { schema, nullable } = field;
  const kind = props.asJson || cannotBeLaidOut ? "json" : kindFor(field, draft);
  const key = fieldPathId.path.at(-1);
  const isItem = typeof key === "number";
  const label = isItem
    ? String(props.title).replace(/-(\d+)$/, " $1")
    : key === undefined
      ? props.name
      : labelOf(schema, key);
  const set = (part: unknown) => props.onChange(part, fieldPathId.path);

  // A field with a default is never left out by emptying it, or the default would come back unseen.
  const mayBeLeftOut = !props.required && !isItem && !hasDefault(schema);
  const cleared = mayBeLeftOut ? undefined : nullable && !props.asJson ? null : BLANK;
  const isUnset = draft === undefined || (draft === null && nullable);
  const unset =
    draft === null ? "None" : hasDefault(schema) ? `Left out. Its default is ${toJson(schema.default)}` : "Left out";
  const title = (
    <>
      {label}
      {!props.required && !isItem && <small aria-hidden="true"> optional</small>}
    </>
  );
  const hint = schema.description && <p class="hint">{schema.description}</p>;
  const offer = (text: string, part: unknown) => (
    <button type="button" class="link" aria-description={label} onClick={() => set(part)}>
      {text}
    </button>
  );
  const offers = (
    <>
      {mayBeLeftOut && draft !== undefined && (key !== undefined || kind === "text") && offer("Leave out", undefined)}
      {nullable && draft !== null && !props.asJson && offer("Set to none", null)}
    </>
  );

  if (kind === "object" || kind === "list") {
    const Parts = (kind === "list" ? ArrayField : ObjectField) as FunctionComponent<any>;
    const layout =
      kind === "list" ? { type: "array", items: schema.items } : { type: "object", properties: schema.properties };
    const add = () => set([...draft, firstDraft(fields, fields.of(schema.items), true)]);
    return (
      <fieldset class={kind === "object" ? "group" : undefined}>
        <legend class={isItem ? "unseen" : undefined}>{title}</legend>
        {hint}
        {!isUnset && <Parts {...props} schema={{ ...layout, title: label, required: schema.required }} />}
        <Offers>
          {isUnset && <span class="hint">{unset}</span>}
          {isUnset && offer("Fill in", emptyDraft(fields, field))}
          {!isUnset && kind === "list" && (
            <button type="button" class="link" onClick={add}>
              Add an item
            </button>
          )}
          {offers}
        </Offers>
      </fieldset>
    );
  }

  const text = isUnset ? "" : kind === "json" ? textOf(draft) : isTyped(draft) ? draft.slice(1) : String(draft);
  const example = kind === "formatted" ? FORMATS[schema.format!].example : kind === "json" ? "JSON" : undefined;
  const common = {
    id,
    value: text,
    placeholder: isUnset ? unset : example,
    onInput({ currentTarget: { value } }: { currentTarget: { value: string } }) {
      if (kind === "text") set(value);
      // `float | str` has the schema of a Decimal, and would keep digits in a string as text.
      else if (kind === "decimal" && isNumber(value)) set(typed(value));
      else set(!value ? cleared : kind === "number" || kind === "json" ? typed(value) : value);
    },
  };
  return (
    <div class="field">
      <label for={id} class={isItem ? "unseen" : undefined}>
        {title}
      </label>
      {kind === "choice" ? (
        <select
          id={id}
          value={indexIn(field.choices, draft)}
          onInput={({ currentTarget: { value } }) => set(value === "-1" ? cleared : draftOf(field.choices[+value]))}
        >
          <option value={-1}>{isUnset ? unset : "Choose…"}</option>
          {field.choices.map((choice, index) => (
            <option value={index}>{toText(choice)}</option>
          ))}
        </select>
      ) : kind === "json" ? (
        <textarea {...common} class="code" rows={3} spellcheck={false} />
      ) : kind === "text" && schema.format !== "password" ? (
        <textarea {...common} rows={Math.min(text.split("\n").length, 10)} />
      ) : kind === "text" ? (
        <input {...common} type="password" autocomplete="off" />
      ) : (
        // A browser's number input drops the keys that it dislikes, and so makes 15 of 1,5.
        <input {...common} autocomplete="off" />
      )}
      {hint}
      <Offers>{offers}</Offers>
    </div>
  );
}

const Offers = ({ children }: { children: ComponentChildren }) => <div class="offers">{children}</div>;

const ObjectFieldTemplate = ({ properties }: ObjectFieldTemplateProps) => <>{properties.map((each) => each.content)}</>;
const ArrayFieldTemplate = ({ items }: ArrayFieldTemplateProps) => <>{items}</>;
const ArrayFieldItemTemplate = ({ children, index, buttonsProps }: ArrayFieldItemTemplateProps) => (
  <div class="item">
    {children}
    <button type="button" class="quiet" aria-label={`Remove item ${index + 1}`} onClick={buttonsProps.onRemoveItem}>
      ×
    </button>
  </div>
);
