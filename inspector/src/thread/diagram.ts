// The declared graph, with what the calls add to it: the path taken, gotos, and the children that code called.
import { isBuiltIn } from "../format";
import type { Call, GraphNode } from "../shapes";

export interface Link {
  source: string;
  target: string;
  label: string;
  /** Null for an edge without one, and for a goto. */
  route: unknown;
  isGoto: boolean;
  isTaken: boolean;
}
export interface Box {
  name: string;
  kind: string;
  description: string | null;
  calls: Call[];
  /** A workflow's own graph. */
  nodes: Map<string, Box>;
  links: Map<string, Link>;
  /** Dynamic children, one box for all of a name. */
  called: Map<string, Box>;
}

function entry<T>(map: Map<string, T>, key: string, make: () => T): T {
  if (!map.has(key)) map.set(key, make());
  return map.get(key)!;
}

const boxOf = (name: string, kind: string, description: string | null = null): Box => ({
  name,
  kind,
  description,
  calls: [],
  nodes: new Map(),
  links: new Map(),
  called: new Map(),
});

const nodeIn = (box: Box, name: string) =>
  entry(box.nodes, name, () => boxOf(name, name === "START" || name === "END" ? "terminal" : "node"));

function linkIn(box: Box, source: string, target: string, isGoto: boolean, route: unknown = null): Link {
  nodeIn(box, source);
  nodeIn(box, target);
  const label = isGoto ? "goto" : `${route ?? ""}`;
  const key = JSON.stringify([source, target, isGoto, typeof route, label]);
  return entry(box.links, key, () => ({ source, target, isGoto, isTaken: false, route, label }));
}

function declared({ name, kind, description, graph }: GraphNode): Box {
  const box = boxOf(name, kind, description);
  if (graph) nodeIn(box, "START");
  for (const node of graph?.nodes ?? []) box.nodes.set(node.name, declared(node));
  for (const { source, target, route } of graph?.edges ?? []) linkIn(box, source, target, false, route);
  return box;
}

/** Without the workflow, as for another app's thread, it shows what has run. */
export function diagramOf(workflow: GraphNode | undefined, calls: Call[]): { root: Box; boxes: Map<number, Box> } {
  const root = workflow ? declared(workflow) : boxOf(calls[0]?.name ?? "", "node");
  const boxes = new Map<number, Box>(),
    byId = new Map(calls.map((call) => [call.id, call]));
  for (const call of calls) {
    const above = boxes.get(call.parent ?? 0);
    if (isBuiltIn(call.name) || (call.parent && !above)) continue;
    let box = root;
    if (above && call.via && above.kind !== "called") {
      box = nodeIn(above, call.name);
      for (const id of call.via.length ? call.via : [0]) {
        const from = byId.get(id);
        if (id && !from) continue; // The step that led here was pruned.
        const edges = edgesTaken(above, from, call.name);
        // Without one it was a goto, or an edge that the code of that time had.
        if (!edges.length) edges.push(linkIn(above, from?.name ?? "START", call.name, !!from?.goto));
        for (const edge of edges) edge.isTaken = true;
      }
    } else if (above) {
      const isRecursion = above.kind === "called" && above.name === call.name;
      box = isRecursion ? above : entry(above.called, call.name, () => boxOf(call.name, "called"));
    }
    box.calls.push(call);
    boxes.set(call.id, box);
  }
  for (const call of calls) {
    const graph = call.via && (call.status === "completed" || call.status === "undone") && boxes.get(call.parent!);
    // No call starts at END, so only the step's own result tells whether it went there.
    for (const edge of graph ? edgesTaken(graph, call, "END") : []) edge.isTaken = true;
  }
  return { root, boxes };
}

/** The edges to a node that a step's routes chose. Without a step, those from START. */
function edgesTaken(graph: Box, from: Call | undefined, target: string): Link[] {
  if (from?.goto || from?.leaves) return [];
  const out = [...graph.links.values()].filter((link) => link.source === (from?.name ?? "START") && !link.isGoto);
  const matched = from?.routes.filter((route) => out.some((link) => link.route === route)) ?? [];
  const chosen = [null, ...(matched.length ? matched : ["default"])];
  return out.filter((link) => link.target === target && chosen.includes(link.route));
}

/** How many calls a box stands for, and how many of them have the status that it shows. */
export function tallyOf(box: Box): { all: number; alike: number } {
  const status = foremost(box)?.status;
  return { all: box.calls.length, alike: box.calls.filter((call) => call.status === status).length };
}

export function countOf(box: Box): string {
  const { all, alike } = tallyOf(box);
  const [some, total] = [alike, all].map((n) => n.toLocaleString("en"));
  return all < 2 ? "" : alike < all ? `${some} of ${total}` : `×${total}`;
}

/** The call that stands for a box: one that needs attention, or else the latest. */
export const foremost = ({ calls }: Box): Call | undefined =>
  calls.findLast((call) => call.status === "running") ??
  calls.findLast((call) => call.status === "paused") ??
  calls.findLast((call) => call.status === "failed") ??
  calls.at(-1);

/** A box's dynamic children as indented lines. Deeper ones are left to the timeline. */
export const linesOf = (box: Box, depth = 0): { box: Box; depth: number }[] =>
  depth > 3 ? [] : [...box.called.values()].flatMap((each) => [{ box: each, depth }, ...linesOf(each, depth + 1)]);
