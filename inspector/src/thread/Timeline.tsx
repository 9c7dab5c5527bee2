// The call tree along time. Only the rows in view are in the page, however many calls there are.
import { useEffect, useMemo, useRef, useState } from "preact/hooks";
import { duration, isBuiltIn } from "../format";
import { Empty, Mark } from "../parts";
import type { Call } from "../shapes";
import { labelOf, rowsOf, scaleOf, secondsOf, spansOf } from "./rows";

const HEIGHT = 28,
  MOST_BARS = 200;

export function Timeline({ calls, chosen, choose }: { calls: Call[]; chosen?: number; choose(call: number): void }) {
  const [closed, setClosed] = useState(new Set<number>());
  const [filter, setFilter] = useState("");
  const [top, setTop] = useState(0);
  const view = useRef<HTMLDivElement>(null);
  const rows = useMemo(() => rowsOf(calls, closed, filter), [calls, closed, filter]);
  const scale = useMemo(() => scaleOf(calls), [calls]);
  const index = rows.findIndex((row) => row.call.id === chosen);
  const first = Math.max(0, Math.min(Math.floor(top / HEIGHT), rows.length) - 8);
  const toggle = (id: number) =>
    setClosed(new Set(closed.has(id) ? [...closed].filter((each) => each !== id) : [...closed, id]));

  useEffect(() => {
    const box = view.current!,
      y = index * HEIGHT;
    if (index >= 0) box.scrollTop = Math.min(y, Math.max(box.scrollTop, y + HEIGHT - box.clientHeight));
  }, [chosen, index >= 0]);

  function onKeyDown(event: KeyboardEvent) {
    const row = rows[index],
      page = Math.floor(view.current!.clientHeight / HEIGHT);
    const moves: Record<string, number> = {
      ArrowDown: 1,
      ArrowUp: -1,
      PageDown: page,
      PageUp: -page,
      Home: -Infinity,
      End: Infinity,
    };
    if (event.key in moves && rows.length)
      choose(rows[Math.max(0, Math.min(rows.length - 1, index + moves[event.key]))].call.id);
    else if (row?.isParent && event.key === (closed.has(row.call.id) ? "ArrowRight" : "ArrowLeft")) toggle(row.call.id);
    else if (event.key === "ArrowLeft" && row?.call.parent) choose(row.call.parent);
    else return;
    event.preventDefault();
  }

  return (
    <section class="pane timeline">
      <header>
        <h2>Timeline</h2>
        <input
          class="end"
          type="search"
          aria-label="Filter the calls"
          placeholder="Name or status  ( / )"
          value={filter}
          onInput={(event) => setFilter(event.currentTarget.value)}
        />
      </header>
      {!rows.length && <Empty title={filter ? "No call matches" : "No call has started"} />}
      <div
        ref={view}
        class="rows"
        role="tree"
        aria-label="Calls"
        tabIndex={0}
        aria-activedescendant={index < 0 ? undefined : `call-${chosen}`}
        onScroll={(event) => setTop(event.currentTarget.scrollTop)}
        onKeyDown={onKeyDown}
      >
        <div style={{ height: `${rows.length * HEIGHT}px`, paddingTop: `${first * HEIGHT}px` }}>
          {rows
            .slice(first, first + Math.ceil(Math.max(innerHeight, screen.height) / HEIGHT) + 16)
            .map(({ call, depth, isParent }) => {
              const tries = call.attempts - Number(call.fell_back);
              return (
                <div
                  key={call.id}
                  id={`call-${call.id}`}
                  class={`row ${call.status}`}
                  role="treeitem"
                  aria-level={depth + 1}
                  aria-label={`${labelOf(call)}, ${call.status}`}
                  aria-selected={call.id === chosen}
                  aria-expanded={isParent ? !closed.has(call.id) : undefined}
                  onClick={() => choose(call.id)}
                >
                  <span class="name" style={{ paddingLeft: `${Math.min(depth, 10) * 12}px` }} title={labelOf(call)}>
                    <span class="twist" onClick={(event) => isParent && (event.stopPropagation(), toggle(call.id))} />
                    <Mark status={call.status} />
                    <span class="label">
                      {isBuiltIn(call.name) ? <i>{call.name.slice(1)}</i> : call.name}
                      {call.run_id !== 1 && !call.is_undo && <small>@{call.run_id}</small>}
                    </span>
                    {tries > 1 && <span class="tally">{tries} tries</span>}
                    {call.fell_back && <span class="tally">on_error</span>}
                    {call.is_undo && <span class="tally">undo</span>}
                  </span>
                  <span class="track">
                    {spansOf(call)
                      .slice(-MOST_BARS)
                      .map(({ from, to }) => (
                        <span
                          class={isParent ? "bar above" : "bar"}
                          style={{ left: `${scale(from) * 100}%`, width: `${(scale(to) - scale(from)) * 100}%` }}
                        />
                      ))}
                  </span>
                  <small>{call.status !== "interrupted" && call.spans.length > 0 && duration(secondsOf(call))}</small>
                </div>
              );
            })}
        </div>
      </div>
    </section>
  );
}
