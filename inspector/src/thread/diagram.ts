// The declared graph, with what the calls add to it: the path taken, gotos, and the children that code called.
import { isBuiltIn } from "../format";
import type { Call, GraphNode } from "../shapes";

export interface Link {
  source: string;
  target: string;
  label: string;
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
const keyOf = (source: string, target: string, isGoto: boolean) => JSON.stringify([source, target, isGoto]);

function linkIn(box: Box, source: string, target: string, isGoto: boolean): Link {
  nodeIn(box, source);
  nodeIn(box, target);
  return entry(box.links, keyOf(source, target, isGoto), () => ({
    source,
    target,
    isGoto,
    isTaken: false,
    label: isGoto ? "goto" : "",
  }));
}

function declared({ name, kind, description, graph }: GraphNode): Box {
  const box = boxOf(name, kind, description);
  if (graph) nodeIn(box, "START");
  for (const node of graph?.nodes ?? []) box.nodes.set(node.name, declared(node));
  for (const { source, target, route } of graph?.edges ?? []) {
    const link = linkIn(box, source, target, false);
    if (route !== null) link.label += `${link.label && ", "}${route}`;
  }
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
      for (const from of call.via.length ? call.via.map((id) => byId.get(id)) : [undefined]) {
        const source = from?.name ?? "START";
        // A subgraph that was left by goto_parent has no edge to where it went on.
        const isGoto = !!from?.goto || (above.kind === "workflow" && !above.links.has(keyOf(source, call.name, false)));
        linkIn(above, source, call.name, isGoto).isTaken = true;
      }
    } else if (above) {
      const isRecursion = above.kind === "called" && above.name === call.name;
      box = isRecursion ? above : entry(above.called, call.name, () => boxOf(call.name, "called"));
    }
    box.calls.push(call);
    boxes.set(call.id, box);
  }
  const followed = new Set(calls.flatMap((call) => call.via ?? []));
  for (const call of calls) {
    const ending =
      call.via &&
      call.status === "completed" &&
      !followed.has(call.id) &&
      boxes.get(call.parent!)?.links.get(keyOf(call.name, "END", false));
    if (ending) ending.isTaken = true;
  }
  return { root, boxes };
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
