// The live list of threads. Its filters are in the address, so that Back returns to them.
import { useState } from "preact/hooks";
import { query } from "./api";
import { Filters, filtersOf, linkWith } from "./Filters";
import { count } from "./format";
import { StartDialog } from "./forms/Start";
import { useThreadPages } from "./paging";
import { Age, Badge, Empty, Loading, Pager, Problem } from "./parts";
import { type Route, threadLink } from "./route";
import { STATUSES, type ThreadSummary, type Workflow } from "./shapes";

export function Threads({ workflows, route }: { workflows: Workflow[]; route: Route }) {
  const filters = filtersOf(route.params);
  const [isStarting, setStarting] = useState(false);
  const { threads, ...page } = useThreadPages(filters, route);
  return (
    <main class="page">
      <header>
        <h1>Threads</h1>
        <button class="primary" onClick={() => setStarting(true)}>
          New thread
        </button>
      </header>
      <nav class="segments" aria-label="Status">
        {["", ...STATUSES].map((status) => (
          <a href={linkWith(route.params, { status })} aria-current={status === filters.status}>
            {status || "all"}
          </a>
        ))}
      </nav>
      <Filters params={route.params} workflows={workflows} of="threads" />
      <Problem error={page.error} />
      {!threads ? (
        !page.error && <Loading />
      ) : threads.length ? (
        <Table threads={threads} />
      ) : page.newer ? (
        <Empty title="No older threads" />
      ) : query(filters) ? (
        <Empty title="No thread matches">
          <a href="#/">Clear the filters</a>
        </Empty>
      ) : (
        <Empty title="No threads yet">Start one with New thread, or from your own code on the same store.</Empty>
      )}
      <Pager {...page} />
      {isStarting && <StartDialog workflows={workflows} onClose={() => setStarting(false)} />}
    </main>
  );
}

const Table = ({ threads }: { threads: ThreadSummary[] }) => (
  <table class="card threads">
    <thead>
      <tr>
        <th class="id">Thread</th>
        <th class="wide">Workflow</th>
        <th class="status">Status</th>
        <th class="wide number">Tokens</th>
        <th class="wide number">Started</th>
        <th class="number">Updated</th>
      </tr>
    </thead>
    <tbody>
      {threads.map((thread) => (
        <tr key={thread.thread_id}>
          <td>
            <a href={threadLink(thread.thread_id)} title={thread.thread_id}>
              {thread.thread_id}
            </a>
            <Tags {...thread} />
            {thread.waits_for && <small class="waits">Waits for {thread.waits_for}</small>}
          </td>
          <td class="wide">{thread.workflow}</td>
          <td>
            <Badge status={thread.status} />
            {thread.questions > 0 && <small class="wide">{count(thread.questions, "question")}</small>}
          </td>
          <td class="wide number">{thread.tokens ? thread.tokens.toLocaleString("en") : "–"}</td>
          <td class="wide number">
            <Age at={thread.created_at} />
          </td>
          <td class="number">
            <Age at={thread.updated_at} />
          </td>
        </tr>
      ))}
    </tbody>
  </table>
);

function Tags({ user, labels }: ThreadSummary) {
  const tags = [user ?? [], Object.entries(labels).map((label) => label.join("="))].flat();
  return tags.length ? <small class="waits">{tags.join(" · ")}</small> : null;
}
