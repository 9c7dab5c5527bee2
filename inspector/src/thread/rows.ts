// The call tree as the rows of a timeline, and where on a row a moment lies.
import { isBuiltIn, now } from "../format";
import type { Call } from "../shapes";

export interface Row {
  call: Call;
  depth: number;
  isParent: boolean;
}

export const labelOf = (call: Call) => `${call.name}@${call.run_id}`;
/** When it ran, up to now if it still does. */
export const spansOf = (call: Call) =>
  call.spans.map(([from, to]) => ({ from: Math.min(from, to ?? now()), to: to ?? now() }));
export const secondsOf = (call: Call) => spansOf(call).reduce((sum, { from, to }) => sum + to - from, 0);

/** Depth first. A filter keeps the calls whose label or status has its text, and those above them. */
export function rowsOf(calls: Call[], closed: Set<number>, filter: string): Row[] {
  const children = new Map<number | null, Call[]>();
  for (const call of calls.toReversed()) {
    if (!children.has(call.id) && !`${labelOf(call)} ${call.status}`.toLowerCase().includes(filter.toLowerCase()))
      continue;
    if (!children.get(call.parent)?.push(call)) children.set(call.parent, [call]);
  }
  const rows: Row[] = [];
  function add(parent: number | null, depth: number) {
    for (const call of children.get(parent)?.reverse() ?? []) {
      rows.push({ call, depth, isParent: children.has(call.id) });
      if (!closed.has(call.id)) add(call.id, depth + 1);
    }
  }
  add(null, 0);
  return rows;
}

/** From a moment to a fraction of the width. Waits are cut short, or a week's pause would squash all of the work. */
export function scaleOf(calls: Call[]): (moment: number) => number {
  const parents = new Set(calls.map((call) => call.parent));
  const spans: { from: number; to: number; at: number }[] = [];
  const all = calls.flatMap((call) => {
    const works = !parents.has(call.id) && !isBuiltIn(call.name) && call.status !== "paused";
    return spansOf(call).map((span) => ({ ...span, works }));
  });
  for (const { from, to: end, works } of all.sort((a, b) => a.from - b.from)) {
    const to = works ? end : from,
      last = spans.at(-1);
    if (last && from <= last.to) last.to = Math.max(last.to, to);
    else spans.push({ from, to, at: 0 });
  }
  const longestWait = Math.max(0.02, spans.reduce((sum, { from, to }) => sum + to - from, 0) / 8);
  const end = all.reduce((latest, { to }) => Math.max(latest, to), 0);
  const place = ({ from, to, at }: (typeof spans)[number], moment: number) =>
    at + Math.min(moment - from, to - from + longestWait);
  spans.forEach((span, index) => (span.at = index && place(spans[index - 1], span.from)));
  const position = (moment: number) => {
    const span = spans.findLast(({ from }) => from <= moment);
    return span ? place(span, moment) : 0;
  };
  const total = position(end) || 1;
  return (moment) => Math.min(1, position(moment) / total);
}
