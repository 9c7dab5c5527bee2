// The open questions of all threads.
import { useState } from "preact/hooks";
import { api, query } from "./api";
import { Filters, filtersOf } from "./Filters";
import { toJson } from "./json";
import { useLoader } from "./loading";
import { Age, Empty, Loading, Problem } from "./parts";
import { Cards } from "./questions/Cards";
import { navigate, type Route, threadLink } from "./route";
import type { Asking, Unreadable, Workflow } from "./shapes";
import { useMe } from "./signIn";
import { store, stored } from "./storage";

interface Page {
  questions: Asking[];
  unreadable: Unreadable[];
  next: string | null;
}
const CHARACTERS_A_MILLISECOND = 50;

/** The first pages as one. It holds the payloads, so the larger it is, the less often it is loaded. */
function useInbox(filters: Parameters<typeof query>[0], pages: number) {
  async function load() {
    const all: Page = { questions: [], unreadable: [], next: null };
    for (let page = 0; page < pages && (!page || all.next); page++) {
      const found = await api<Page>(`inbox${query({ ...filters, before: all.next ?? undefined })}`);
      all.questions.push(...found.questions);
      all.unreadable.push(...found.unreadable);
      all.next = found.next;
    }
    return { ...all, pages, size: toJson(all).length };
  }
  return useLoader(["inbox", query(filters)], load, (all) =>
    Math.max(1500, (all?.size ?? 0) / CHARACTERS_A_MILLISECOND),
  );
}

export function Inbox({ route, workflows, onAnswered }: { route: Route; workflows: Workflow[]; onAnswered(): void }) {
  const { workflow, user, label } = filtersOf(route.params);
  const filtered = query({ workflow, user, label });
  const pages = typeof route.remembered === "number" ? route.remembered : 1;
  const { data, error, refresh } = useInbox({ workflow, user, label }, pages);
  const me = useMe();
  const [name, setName] = useState(stored("name") ?? "");
  const open = data?.questions.map(({ thread_id, asked_at, question, user, has_thread }) => ({
    thread: thread_id,
    question,
    heading: (
      <>
        {has_thread ? <a href={threadLink(thread_id)}>{thread_id}</a> : <span>{thread_id}</span>}
        {user !== null && user !== me.id && (
          <span>
            For <b>{user}</b>
          </span>
        )}
        <Age at={asked_at} />
      </>
    ),
  }));
  // Whatever comes and goes by itself is below the cards, where it cannot move them.
  return (
    <main class="page slim">
      <header>
        <h1>Inbox</h1>
        {me.id === null && (
          <input
            aria-label="Your name"
            placeholder="Your name, for the record"
            value={name}
            onInput={({ currentTarget: { value } }) => (setName(value), store("name", value))}
          />
        )}
      </header>
      <Filters params={route.params} workflows={workflows} of="inbox" />
      {open ? (
        <Cards key={filtered} open={open} most={50} onAnswered={() => (refresh(), onAnswered())} />
      ) : (
        !error && <Loading />
      )}
      {data?.next && (
        <button
          disabled={data.pages < pages}
          onClick={() => (navigate("replace", location.hash, pages + 1), refresh())}
        >
          Show older questions
        </button>
      )}
      {open?.length === 0 && !data?.unreadable.length && !data?.next && (
        <Empty title={filtered ? "No open question matches" : "Nothing is waiting for you"}>
          When a thread asks a question, it appears here.
        </Empty>
      )}
      {data?.unreadable.map(({ thread_id, error }) => (
        <Problem key={thread_id} error={`The questions of the thread ${thread_id} cannot be read: ${error}`} />
      ))}
      <Problem error={error} />
    </main>
  );
}
