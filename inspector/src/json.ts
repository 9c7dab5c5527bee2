// JSON that keeps numbers exact, such as another system's ids beyond 2^53, in what is shown and in what is sent.
import { isSafeNumber, LosslessNumber, parse, stringify } from "lossless-json";

/** What the server sent. Only a number that JavaScript would round becomes a `LosslessNumber`. */
export function parseJson(text: string): unknown {
  if (!/(?<![.\d])\d{16}/.test(text)) return JSON.parse(text); // It is far quicker on a long list of calls.
  return parse(text, null, (digits) => (isSafeNumber(digits) ? Number(digits) : new LosslessNumber(digits)));
}

export const toJson = (value: unknown, indent?: number) => stringify(value, null, indent) ?? "";
export const toText = (value: unknown, indent?: number) => (typeof value === "string" ? value : toJson(value, indent));

export const isNested = (value: unknown): value is object =>
  typeof value === "object" && value !== null && !(value instanceof LosslessNumber);
export const isRecord = (value: unknown): value is Record<string, unknown> => isNested(value) && !Array.isArray(value);
