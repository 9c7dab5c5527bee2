// JSON that keeps integers beyond 2^53 exact, such as another system's ids, in what is shown and in what is sent.

declare global {
  interface JSON {
    rawJSON?(text: string): unknown;
    isRawJSON?(value: unknown): boolean;
  }
}

export function parseJson(text: string): unknown {
  if (!/\d{16}/.test(text)) return JSON.parse(text); // A reviver is slow on a long list of calls.
  return JSON.parse(text, (_, value: unknown, context?: { source: string }) =>
    context && JSON.rawJSON && Number.isInteger(value) && !Number.isSafeInteger(value)
      ? JSON.rawJSON(context.source)
      : value,
  );
}

export const isNested = (value: unknown): value is object =>
  typeof value === "object" && value !== null && !JSON.isRawJSON?.(value);
