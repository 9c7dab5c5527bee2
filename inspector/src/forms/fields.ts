// What to ask for, given a JSON Schema, and how what was typed becomes a value. The server does the validating.
import { parseJson } from "../json";
import type { Schema } from "../shapes";

export type Field = { label: string; required: boolean; nullable: boolean; schema: Schema } & (
  | { kind: "text" | "number" | "json" }
  | { kind: "choice"; choices: unknown[] }
  | { kind: "list"; item: Field }
  | { kind: "object"; fields: [string, Field][] }
);
/** What is typed so far, by the place of its control. A list's own entry holds its rows' ids. */
export type Draft = Record<string, string | undefined>;

export const placeIn = (place: string, key: string) => `${place}/${encodeURIComponent(key)}`;
export const rowsOf = (draft: Draft, place: string) => (draft[place] ?? "0").split(" ").filter(Boolean);

export function fieldOf(given: Schema, label: string, required: boolean, root = given, depth = 0): Field {
  const others = given.anyOf?.filter((each) => each.type !== "null");
  const nullable = others?.length !== given.anyOf?.length;
  const chosen = others?.length === 1 ? { ...others[0], ...given } : given;
  const schema = { ...root.$defs?.[chosen.$ref?.replace("#/$defs/", "") ?? ""], ...chosen };
  const base = { label, required, nullable, schema };
  const choices = schema.enum ?? ("const" in schema ? [schema.const] : schema.type === "boolean" && [true, false]);
  if (choices) return { ...base, kind: "choice", choices };
  if (schema.type === "string") return { ...base, kind: "text" };
  if (schema.type === "integer" || schema.type === "number") return { ...base, kind: "number" };
  if (depth > 3) return { ...base, kind: "json" }; // A schema may contain itself.
  if (schema.type === "array" && schema.items)
    return { ...base, kind: "list", item: fieldOf(schema.items, label, true, root, depth + 1) };
  if (!schema.properties) return { ...base, kind: "json" };
  const fields = Object.entries(schema.properties).map(([key, each]): [string, Field] => [
    key,
    fieldOf(each, each.title ?? key, schema.required?.includes(key) ?? false, root, depth + 1),
  ]);
  return { ...base, kind: "object", fields };
}

/** Undefined for what is left blank, so that its default applies, or the server says that it is missing. */
export function valueOf(field: Field, draft: Draft, place = ""): unknown {
  const blank = (empty?: unknown) => (!field.required ? undefined : field.nullable ? null : empty);
  if (field.kind === "object") {
    const entries = field.fields.map(([key, each]) => [key, valueOf(each, draft, placeIn(place, key))]);
    const value = Object.fromEntries(entries);
    return isFilled(draft, place) ? value : blank(value);
  }
  if (field.kind === "list") {
    const filled = rowsOf(draft, place)
      .map((row) => placeIn(place, row))
      .filter((row) => isFilled(draft, row));
    return filled.length ? filled.map((row) => valueOf(field.item, draft, row)) : blank([]);
  }
  const typed = draft[place];
  if (!typed) return blank(field.kind === "text" ? "" : undefined);
  if (field.kind === "text") return typed;
  if (field.kind === "choice") return field.choices[Number(typed)];
  try {
    return parseJson(typed);
  } catch (error) {
    if (field.kind === "number") return Number(typed); // Such as .5, which JSON lacks.
    throw new Error(`${field.label} is not valid JSON. Text needs double quotes. ${(error as Error).message}`);
  }
}

const isFilled = (draft: Draft, place: string) =>
  Object.entries(draft).some(([key, typed]) => typed && `${key}/`.startsWith(`${place}/`));
