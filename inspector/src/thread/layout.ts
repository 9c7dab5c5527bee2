// Where the boxes and links of a diagram go. elkjs is large, so it is loaded when the first graph is drawn.
import type { ElkNode } from "elkjs/lib/elk-api";
import { type Box, linesOf } from "./diagram";

export const HEAD = 34,
  LINE = 22,
  INDENT = 10;
const LAYER = "elk.layered.layering.layerConstraint";
export const clipped = (text: string) => (text.length > 30 ? `${text.slice(0, 29)}…` : text);

const pen = document.createElement("canvas").getContext("2d")!;
function widthOf(text: string, size: number): number {
  pen.font = `550 ${size}px Inter, sans-serif`;
  return Math.ceil(pen.measureText(clipped(text)).width);
}

/** For a count such as "1 of 5,000", beyond what every box has. */
const roomFor = ({ calls }: Box) => (calls.length < 2 ? 0 : 16 * String(calls.length).length - 8);

/** What elkjs is given. It holds no status, and of a count only its digits, so it changes only when the picture has to. */
export function planOf(box: Box, id = "root"): ElkNode {
  if (box.kind === "terminal")
    return {
      id,
      width: 12,
      height: 12,
      layoutOptions: { [LAYER]: box.name === "START" ? "FIRST" : "LAST" },
    };
  const title = widthOf(box.name, 13) + 76 + roomFor(box);
  if (!box.nodes.size) {
    const lines = linesOf(box);
    const width = Math.max(
      title,
      ...lines.map((line) => widthOf(line.box.name, 12) + line.depth * INDENT + 96 + roomFor(line.box)),
    );
    return { id, width, height: HEAD + (lines.length && lines.length * LINE + 8) };
  }
  const linked = new Set([...box.links.values()].flatMap(({ source, target }) => [source, target]));
  const idOf = (name: string) => `${id}/${name}`;
  return {
    id,
    layoutOptions: {
      "elk.algorithm": "layered",
      "elk.separateConnectedComponents": "false",
      "elk.direction": "DOWN",
      "elk.padding": `[top=${id === "root" ? 4 : HEAD + 6},left=14,bottom=14,right=14]`,
      "elk.spacing.nodeNode": "20",
      "elk.layered.spacing.nodeNodeBetweenLayers": "24",
      "elk.layered.cycleBreaking.strategy": "DEPTH_FIRST",
      "elk.layered.nodePlacement.bk.fixedAlignment": "BALANCED",
      "elk.nodeSize.constraints": "MINIMUM_SIZE",
      "elk.nodeSize.minimum": `(${title},${HEAD})`,
    },
    children: [...box.nodes.values()].map((each) => {
      const plan = planOf(each, idOf(each.name));
      // A node that only a goto can reach waits at the bottom until one does.
      return linked.has(each.name) ? plan : { ...plan, layoutOptions: { ...plan.layoutOptions, [LAYER]: "LAST" } };
    }),
    edges: [...box.links].map(([key, { source, target, label }]) => ({
      id: idOf(key),
      sources: [idOf(source)],
      targets: [idOf(target)],
      labels: label ? [{ text: clipped(label), width: widthOf(label, 11) + 6, height: 14 }] : [],
    })),
  };
}

let engine: Promise<{ layout(graph: ElkNode): Promise<ElkNode> }> | undefined;

export async function laidOut(plan: ElkNode): Promise<ElkNode> {
  engine ??= import("elkjs/lib/elk.bundled.js").then(({ default: Elk }) => new Elk());
  return (await engine).layout(plan);
}
