// Draws a thread's diagram.
import type { ElkExtendedEdge, ElkNode } from "elkjs/lib/elk-api";
import { useEffect, useMemo, useRef, useState } from "preact/hooks";
import { count } from "../format";
import { Loading, Mark, Problem } from "../parts";
import type { Call, Workflow } from "../shapes";
import { type Box, countOf, diagramOf, foremost, type Link, linesOf, tallyOf } from "./diagram";
import { clipped, HEAD, INDENT, laidOut, LINE, planOf } from "./layout";

interface Choice {
  current?: Box;
  choose(call: number): void;
}

export function Graph({
  workflow,
  calls,
  chosen,
  choose,
}: {
  workflow?: Workflow;
  calls: Call[];
  chosen?: number;
  choose(call: number): void;
}) {
  const { root, boxes } = useMemo(() => diagramOf(workflow, calls), [workflow, calls]);
  const plan = useMemo(() => JSON.stringify(planOf(root)), [root]);
  const [placed, setPlaced] = useState<ElkNode>();
  const [error, setError] = useState<string>();
  const [zoom, setZoom] = useState<number>();
  const picture = useRef<SVGSVGElement>(null);
  useEffect(() => {
    const asked = JSON.parse(plan) as ElkNode;
    if (asked.children) laidOut(asked).then(setPlaced, (error) => setError(`The graph cannot be drawn. ${error}`));
    else setPlaced(asked);
  }, [plan]);
  const width = (placed?.width ?? 0) + 4,
    height = (placed?.height ?? 0) + 4;
  const zoomBy = (factor: number) =>
    picture.current && setZoom(Math.min(3, (picture.current.clientWidth / width) * factor));
  const choice = { current: boxes.get(chosen ?? 0), choose };
  return (
    <section class="pane graph" aria-label="Graph">
      <header>
        <h2>Graph</h2>
        <button class="quiet end" aria-label="Zoom out" onClick={() => zoomBy(0.8)}>
          −
        </button>
        <button class="quiet" onClick={() => setZoom(undefined)}>
          Fit
        </button>
        <button class="quiet" aria-label="Zoom in" onClick={() => zoomBy(1.25)}>
          +
        </button>
      </header>
      <div class="canvas">
        {error ? (
          <Problem error={error} />
        ) : !placed ? (
          <Loading />
        ) : (
          <svg
            ref={picture}
            viewBox={`-2 -2 ${width} ${height}`}
            style={{ width: zoom ? `${width * zoom}px` : `clamp(${width * 0.6}px, 100%, ${width}px)` }}
          >
            {["arrow", "arrow-taken"].map((id) => (
              <marker
                id={id}
                viewBox="0 0 8 8"
                refX="7"
                refY="4"
                markerWidth="7"
                markerHeight="7"
                markerUnits="userSpaceOnUse"
                orient="auto"
              >
                <path d="M0 0l8 4-8 4z" />
              </marker>
            ))}
            {placed.children ? (
              <Inside box={root} at={placed} {...choice} />
            ) : (
              <Node box={root} at={placed} {...choice} />
            )}
          </svg>
        )}
      </div>
    </section>
  );
}

/** The layout may be a moment older than the diagram, so what it has not placed yet is left out. */
function Inside({ box, at, ...choice }: { box: Box; at: ElkNode } & Choice) {
  const own = (id: string) => id.slice(at.id.length + 1);
  return (
    <>
      {at.edges?.map((edge) => {
        const link = box.links.get(own(edge.id));
        return link && <Edge key={edge.id} link={link} at={edge} />;
      })}
      {at.children?.map((child) => {
        const node = box.nodes.get(own(child.id));
        return node && <Node key={child.id} box={node} at={child} {...choice} />;
      })}
    </>
  );
}

function Node({ box, at, ...choice }: { box: Box; at: ElkNode } & Choice) {
  const { x = 0, y = 0, width = 0, height = 0 } = at;
  if (box.kind === "terminal")
    return (
      <circle class={`terminal ${box.name}`} cx={x + 6} cy={y + 6} r="5">
        <title>{box.name}</title>
      </circle>
    );
  const lines = at.children ? [] : linesOf(box);
  return (
    <g class={`box ${box.kind} ${foremost(box)?.status ?? "idle"}`} transform={`translate(${x} ${y})`}>
      <rect class="frame" width={width} height={height} rx={box.kind === "join" ? 17 : 8} />
      {lines.length > 0 && <path class="rule" d={`M0 ${HEAD}H${width}`} />}
      <Line box={box} y={0} width={width} height={HEAD} indent={0} {...choice} />
      {lines.map((line, index) => (
        <Line
          box={line.box}
          y={HEAD + 4 + index * LINE}
          width={width}
          height={LINE}
          indent={line.depth * INDENT}
          {...choice}
        />
      ))}
      <Inside box={box} at={at} {...choice} />
    </g>
  );
}

function Line({
  box,
  y,
  width,
  height,
  indent,
  current,
  choose,
}: { box: Box; y: number; width: number; height: number; indent: number } & Choice) {
  const call = foremost(box),
    { all, alike } = tallyOf(box);
  const label = `${box.name}: ${call ? `${count(all, "call")}, ${alike < all ? `${alike.toLocaleString("en")} ` : ""}${call.status}` : "not run"}`;
  return (
    <g
      class={box.kind === "called" ? "line called" : "line"}
      transform={`translate(0 ${y})`}
      role={call ? "button" : "img"}
      tabindex={call && 0}
      aria-label={label}
      aria-current={box === current}
      onClick={() => call && choose(call.id)}
      onKeyDown={(event) =>
        call && (event.key === "Enter" || event.key === " ") && (event.preventDefault(), choose(call.id))
      }
    >
      <title>{[label, box.description].filter(Boolean).join("\n")}</title>
      <rect width={width} height={height} rx="8" />
      <g transform={`translate(${10 + indent} ${height / 2 - 7})`}>
        {call ? <Mark status={call.status} /> : <circle class="unrun" cx="7" cy="7" r="3.5" />}
      </g>
      <text x={30 + indent} y={height / 2}>
        {clipped(box.name)}
      </text>
      <text class="times" x={width - 10} y={height / 2}>
        {all > 1 ? countOf(box) : box.kind === "agent" || box.kind === "tool" || box.kind === "join" ? box.kind : ""}
      </text>
    </g>
  );
}

function Edge({ link, at }: { link: Link; at: ElkExtendedEdge }) {
  const points = at.sections?.flatMap((part) => [part.startPoint, ...(part.bendPoints ?? []), part.endPoint]) ?? [];
  return (
    <g
      class={`edge${link.isTaken ? " taken" : ""}${link.isGoto ? " goto" : ""}`}
      role="img"
      aria-label={`${link.source} to ${link.target}${link.isGoto ? " by goto" : ""}, ${link.isTaken ? "taken" : "not taken"}`}
    >
      <polyline
        points={points.map(({ x, y }) => `${x},${y}`).join(" ")}
        marker-end={`url(#${link.isTaken ? "arrow-taken" : "arrow"})`}
      />
      {at.labels?.map(({ x = 0, y = 0, text }) => (
        <text x={x + 3} y={y + 7}>
          {text}
        </text>
      ))}
    </g>
  );
}
