// What to ask for, given a JSON Schema.
import { createSchemaUtils, type RJSFSchema, type ValidatorType } from "@rjsf/utils";
import { isRecord } from "../json";
import type { Schema } from "../shapes";

export type Kind = "text" | "formatted" | "decimal" | "number" | "choice" | "list" | "object" | "json";
export interface Field {
  kind: Kind;
  /** With references followed, and without the alternative of null. */
  schema: Schema;
  nullable: boolean;
  choices: unknown[];
}

/** The server would read bare digits as a number of seconds, so these are checked here. */
export const FORMATS: Record<string, { shape: RegExp; example: string }> = {
  "date-time": { shape: /^\d{4}-\d\d-\d\d([T ]\d\d:\d\d|$)/i, example: "2027-02-28T09:30:00Z" },
  date: { shape: /^\d{4}-\d\d-\d\d$/, example: "2027-02-28" },
  time: { shape: /^\d\d:\d\d/, example: "09:30" },
  duration: { shape: /^[+-]?P|:/, example: "PT1H30M" },
};

// The server does the validating. RJSF asks only to choose between branches, and such a value is typed as JSON.
const NO_BRANCH_FITS = { isValid: () => false } as unknown as ValidatorType;

/** A schema's parts as fields. References are looked up in `root`. */
export class Fields {
  readonly utils;

  constructor(root: Schema) {
    this.utils = createSchemaUtils(NO_BRANCH_FITS, withoutClassNames(root) as RJSFSchema);
  }

  of(given: Schema | boolean | undefined): Field {
    const { anyOf, oneOf, ...own } = this.resolved(given);
    const all = anyOf ?? oneOf ?? (Array.isArray(own.type) ? own.type.map((type) => ({ type })) : []);
    const others: Schema[] = all.filter((each) => each.type !== "null");
    const nullable = others.length < all.length;
    if (others.length === 1) {
      const { type, ...outer } = own;
      return { ...this.of({ ...(anyOf || oneOf ? own : outer), ...this.resolved(others[0]), ...said(own) }), nullable };
    }
    const schema = others.length ? { ...own, anyOf: others } : own;
    const choices =
      schema.enum ?? ("const" in schema ? [schema.const] : schema.type === "boolean" ? [true, false] : []);
    return { kind: choices.length ? "choice" : kindOf(schema), schema, nullable, choices };
  }

  private resolved(given: Schema | boolean | undefined): Schema {
    if (!isRecord(given)) return {};
    try {
      return "$ref" in given || "allOf" in given ? (this.utils.retrieveSchema(given) as Schema) : given;
    } catch {
      return said(given); // A reference that only the server can follow.
    }
  }
}

/** A field of a model's type has no title of its own, and would be labelled with the class's name. */
function withoutClassNames(schema: unknown, key?: string): unknown {
  if (!isRecord(schema)) return schema;
  const untitled = (part: unknown) => (key === "$defs" && isRecord(part) ? { ...part, title: undefined } : part);
  return Object.fromEntries(
    Object.entries(schema).map(([name, part]) => [name, withoutClassNames(untitled(part), name)]),
  );
}

export const labelOf = (schema: Schema | boolean | undefined, key: string) =>
  (schema as Schema | undefined)?.title ?? key.replaceAll("_", " ").replace(/^./, (first) => first.toUpperCase());

/** What a field says of itself, which comes before what its type says. */
const said = (schema: Schema): Schema =>
  Object.fromEntries(Object.entries(schema).filter(([key]) => ["title", "description", "default"].includes(key)));

function kindOf(schema: Schema): Kind {
  const { type, anyOf, format = "", properties = {} } = schema;
  if (String(anyOf?.map((each) => each.type)) === "number,string") return "decimal"; // As pydantic describes one.
  if (anyOf || "if" in schema) return "json";
  if (type === "string") return Object.hasOwn(FORMATS, format) ? "formatted" : "text";
  if (type === "integer" || type === "number") return "number";
  if (type === "array" && isRecord(schema.items) && !schema.prefixItems) return "list";
  return Object.keys(properties).length ? "object" : "json";
}
