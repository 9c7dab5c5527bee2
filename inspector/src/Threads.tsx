// The live list of threads. Its filters are in the address, so that Back returns to them.
import { useEffect, useState } from "preact/hooks";
import { query } from "./api";
import { count } from "./format";
import { StartDialog } from "./forms/Start";
import { usePages } from "./loading";
import { Age, Badge, Empty, Loading, Pager, Problem } from "./parts";
import { threadLink } from "./route";
import { STATUSES, type ThreadSummary, type Workflow } from "./shapes";

export function Threads({ workflows, params }: { workflows: Workflow[]; params: URLSearchParams }) {
  const status = params.get("status") ?? "",
    search = params.get("search") ?? "";
  const [typed, setTyped] = useState(search);
  const [isStarting, setStarting] = useState(false);
  const page = usePages<{ threads: ThreadSummary[] }>("threads", { status, search });
  useEffect(() => setTyped(search), [search]);
  useEffect(() => {
    if (typed === search) return;
    const timer = setTimeout(() => location.replace(`#/${query({ status, search: typed })}`), 200);
    return () => clearTimeout(timer);
  }, [typed, status]);
  const threads = page.data?.threads;
  return (
    <main class="page">
      <header>
        <h1>Threads</h1>
        <button class="primary" onClick={() => setStarting(true)}>
          New thread
        </button>
      </header>
      <div class="filters">
        <nav class="segments" aria-label="Status">
          {["", ...STATUSES].map((each) => (
            <a href={`#/${query({ status: each, search })}`} aria-current={each === status}>
              {each || "all"}
            </a>
          ))}
        </nav>
        <input
          type="search"
          aria-label="Search by thread id"
          placeholder="Search by id  ( / )"
          value={typed}
          onInput={(event) => setTyped(event.currentTarget.value)}
        />
      </div>
      <Problem error={page.error} />
      {!threads ? (
        !page.error && <Loading />
      ) : threads.length ? (
        <Table threads={threads} />
      ) : status || search ? (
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
  <table class="card">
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
