// What is different between two values, line by line.
import { diffArrays } from "diff";
import { isNested, toJson } from "../json";

/** Each line starts with its place, so that it can be read without the unchanged lines around it. */
function linesOf(value: unknown, place: string): string[] {
  if (isNested(value) && Object.keys(value).length)
    return Object.entries(value).flatMap(([key, item]) => linesOf(item, place ? `${place}.${key}` : key));
  const lines = typeof value === "string" && value.includes("\n") ? value.split("\n") : [toJson(value)];
  return lines.map((line) => `${place}: ${line}`);
}

export function Difference({ before, after }: { before: unknown; after: unknown }) {
  const changes = diffArrays(linesOf(before, ""), linesOf(after, ""), { maxEditLength: 1000 });
  if (!changes) return <p class="hint">Too much is different to list it.</p>;
  const lines = changes.flatMap(({ added, removed, value }) =>
    added || removed ? value.map((line) => (added ? <ins>{line}</ins> : <del>{line}</del>)) : [],
  );
  return lines.length ? <>{lines}</> : <p class="hint">The message and the payload are the same.</p>;
}
