// One thread: its graph, its timeline, and beside them the chosen call or else the overview.
import { useEffect } from "preact/hooks";
import { threadUrl } from "../api";
import { count } from "../format";
import { Badge, Empty, Loading, Problem } from "../parts";
import { threadLink } from "../route";
import type { Workflow } from "../shapes";
import { useMe } from "../signIn";
import { FileSource } from "../values/Picture";
import { ViewSwitch } from "../ViewSwitch";
import { Actions } from "./Actions";
import { CallPanel } from "./CallPanel";
import { Graph } from "./Graph";
import { useThread } from "./live";
import { Overview, Questions } from "./Overview";
import { Timeline } from "./Timeline";

export function Thread(props: {
  id: string;
  turn?: number;
  call?: number;
  workflows: Workflow[];
  onQuestions(): void;
  /** Whether the thread's own link leads to its chat, and so not to here. */
  opensAsChat: boolean;
}) {
  const { id, turn, call } = props;
  const { result, outline, summary, error, streams, refresh } = useThread(id, turn);
  const mayFork = useMe().is_admin;
  useEffect(() => void props.onQuestions(), [result?.questions.length]);
  if (!result || !outline)
    return (
      <main class="page">
        {error ? (
          <Empty title="This thread cannot be shown">
            {error} <a href="#/">See all threads</a>
          </Empty>
        ) : (
          <Loading />
        )}
      </main>
    );

  const workflow = props.workflows.find((each) => each.name === outline.workflow);
  const chosen = outline.calls.find((each) => each.id === call);
  const tokens = outline.calls.reduce((sum, each) => sum + each.tokens, 0);
  const isLatest = outline.turn === outline.turns;
  const origin = outline.forked_from;
  const view = props.opensAsChat ? "calls" : undefined;
  // Replacing keeps arrow keys out of the history.
  const link = (call?: number) => threadLink(id, { view, turn, call });
  const choose = (call?: number) => location.replace(link(call));
  const showTurn = (turn: number) =>
    (location.hash = threadLink(id, { view, turn: turn < outline.turns ? turn : undefined }));
  return (
    <main
      class="thread"
      onKeyDown={(event) =>
        event.key === "Escape" && !(event.target as Element).closest("dialog, input, textarea") && choose()
      }
    >
      <header>
        <h1 title={id}>{id}</h1>
        <Badge status={result.status} />
        <p class="meta">
          <span>{outline.workflow}</span>
          <span>{count(outline.calls.length, "call")}</span>
          {tokens > 0 && <span>{count(tokens, "token")}</span>}
          {origin && (
            <span>
              Forked from{" "}
              <a href={threadLink(origin.thread_id, { view: "calls", turn: origin.turn })}>{origin.thread_id}</a> at{" "}
              <code title={origin.path}>{origin.path.split("/").at(-1)}</code>
            </span>
          )}
        </p>
        {(props.opensAsChat || outline.calls.some((each) => each.name === "model_request")) && (
          <ViewSwitch id={id} shown="calls" />
        )}
        {outline.turns > 1 && (
          <nav class="buttons" aria-label="Turns">
            <button
              class="quiet"
              aria-label="Earlier turn"
              disabled={outline.turn === 1}
              onClick={() => showTurn(outline.turn - 1)}
            >
              ‹
            </button>
            Turn {outline.turn} of {outline.turns}
            <button
              class="quiet"
              aria-label="Later turn"
              disabled={isLatest}
              onClick={() => showTurn(outline.turn + 1)}
            >
              ›
            </button>
          </nav>
        )}
        <Actions
          result={result}
          outline={outline}
          isBusy={summary?.status === "running"}
          canRun={!!workflow}
          onDone={refresh}
        />
      </header>
      <div class="panes">
        <Graph workflow={workflow} calls={outline.calls} chosen={call} choose={choose} />
        <Timeline calls={outline.calls} chosen={call} choose={choose} />
        <aside class="pane" aria-label="Details">
          <FileSource.Provider
            value={call ? `${threadUrl(id)}/calls/${call}` : `${threadUrl(id)}?turn=${outline.turn}`}
          >
            {call ? (
              <CallPanel
                key={call}
                thread={id}
                id={call}
                listed={chosen}
                calls={outline.calls}
                streams={streams}
                workflow={mayFork ? workflow : undefined}
                choose={choose}
                link={threadLink(id, { turn: chosen && outline.turn, call })}
                questions={(path) => <Questions result={result} under={path} onAnswered={refresh} />}
              />
            ) : (
              <Overview
                result={result}
                outline={outline}
                needs={summary?.waits_for ?? null}
                streams={streams}
                workflow={workflow}
                choose={choose}
                onChanged={refresh}
              />
            )}
          </FileSource.Provider>
        </aside>
      </div>
      <Problem error={error} />
    </main>
  );
}
