// A draft is a value in the making: JSON data in which numbers, and parts typed as JSON, are still the text as typed.
// It holds all that will be sent and nothing else. Defaults are put in at the start, where they can be seen.
import { isInteger, isNumber, isSafeNumber, LosslessNumber, parse } from "lossless-json";
import { isNested, isRecord, toJson } from "../json";
import type { Schema } from "../shapes";
import { type Field, type Fields, FORMATS, labelOf } from "./schema";

const TYPED = "\0"; // Starts a string that stands for the JSON after it.
const MASK = "**********";

export const typed = (text: string) => TYPED + text;
export const isTyped = (draft: unknown): draft is string => typeof draft === "string" && draft.startsWith(TYPED);
export const BLANK = typed("");

function mapParts(value: unknown, change: (part: unknown, key: string | number) => unknown): unknown {
  if (Array.isArray(value)) return value.map(change);
  return isRecord(value)
    ? Object.fromEntries(Object.entries(value).map(([key, part]) => [key, change(part, key)]))
    : value;
}

export const draftOf = (value: unknown): unknown =>
  typeof value === "number" || value instanceof LosslessNumber || isTyped(value)
    ? typed(toJson(value))
    : mapParts(value, draftOf);

/** A secret's default is shown as a mask, which must not be sent in its place. */
export const hasDefault = (schema: Schema) => "default" in schema && !toJson(schema.default).includes(MASK);

export function firstDraft(fields: Fields, field: Field, required: boolean, depth = 0): unknown {
  if (hasDefault(field.schema)) return draftOf(field.schema.default);
  if (!required) return undefined;
  return field.nullable ? null : emptyDraft(fields, field, depth);
}

export function emptyDraft(fields: Fields, { kind, schema, choices }: Field, depth = 0): unknown {
  if (kind === "text") return "";
  if (kind === "list") return [];
  if (choices.length === 1) return draftOf(choices[0]);
  if (kind !== "object" || depth > 8) return BLANK; // A schema may contain itself.
  return mapParts(schema.properties, (part, key) =>
    firstDraft(fields, fields.of(part as Schema), !!schema.required?.includes(key as string), depth + 1),
  );
}

/** As JSON to go on editing. What cannot be read yet is carried over as a string. */
export function textOf(draft: unknown): string {
  const lenient = (part: unknown): unknown => {
    if (!isTyped(part)) return mapParts(part, lenient);
    try {
      return parse(part.slice(1));
    } catch {
      return part.slice(1) || undefined;
    }
  };
  return isTyped(draft) ? draft.slice(1) : toJson(lenient(draft), 2);
}

export function parsed(text: string, label: string): unknown {
  try {
    return parse(text);
  } catch (error) {
    throw new Error(`${label} is not valid JSON. Text needs double quotes. ${(error as Error).message}`);
  }
}

/** The value to send. It refuses what the server would read as another value, and leaves other checks to the server. */
export function valueOf(fields: Fields, given: Schema | boolean | undefined, draft: unknown, label: string): unknown {
  const { kind, schema } = fields.of(given);
  let value = draft;
  if (isTyped(draft)) {
    const text = draft.slice(1).trim();
    if (!text) throw new Error(`${label} needs a value.`);
    value = kind === "number" && text !== "null" ? numberOf(text, label) : parsed(text, label);
  }
  if (kind === "formatted" && value != null && !FORMATS[schema.format!].shape.test(String(value)))
    throw new Error(`${label} must be written like ${FORMATS[schema.format!].example}.`);
  if (value instanceof LosslessNumber) {
    // The server reads a JSON number as a float, which has no trailing zeros and about 16 digits.
    const digits = value.value;
    if (kind === "decimal") return String(Number(digits)) === digits ? value : digits;
    if (!isSafeNumber(digits) && (!isInteger(digits) || schema.type === "number"))
      throw new Error(`${label} would be rounded to ${Number(digits)}. Write it with fewer digits.`);
  }
  return mapParts(isTyped(draft) && isNested(value) ? draftOf(value) : value, (part, key) => {
    const inner = partSchema(fields, schema, value, key);
    const name = typeof key === "number" ? `${label} ${key + 1}` : labelOf(inner, key);
    return valueOf(fields, inner, part, name);
  });
}

function numberOf(text: string, label: string): LosslessNumber {
  const digits = text.replace(/^(?:\+|(-))?0*(?=\d)/, "$1").replace(/(?<=^-?)\./, "0.");
  if (!isNumber(digits)) throw new Error(`${label} must be a number such as 1500 or 1.5, without commas or spaces.`);
  return new LosslessNumber(digits);
}

export const hasOnlyKeysOf = (schema: Schema, value: object) =>
  Object.keys(value).every((key) => Object.hasOwn(schema.properties ?? {}, key));

function partSchema(fields: Fields, schema: Schema, whole: unknown, key: string | number) {
  const fits = (each: Schema) =>
    Array.isArray(whole) ? each.type === "array" : each.additionalProperties || hasOnlyKeysOf(each, whole as object);
  const chosen = schema.anyOf?.map((each) => fields.of(each).schema).find(fits) ?? schema;
  if (typeof key === "number") return chosen.prefixItems?.[key] ?? chosen.items;
  return chosen.properties?.[key] ?? chosen.additionalProperties;
}
