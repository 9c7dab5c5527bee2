// The frame around the views: the token, the navigation and the theme.
import { render } from "preact";
import { useEffect, useState } from "preact/hooks";
import { api, hasToken, keepToken, REFUSED } from "./api";
import { Form } from "./forms/Form";
import { Inbox } from "./Inbox";
import { useLoad } from "./loading";
import { Loading, Problem } from "./parts";
import { useRoute } from "./route";
import type { Asking, Workflow } from "./shapes";
import { Thread } from "./thread/Thread";
import { Threads } from "./Threads";

function App() {
  const route = useRoute();
  const [isLocked, setLocked] = useState(!hasToken());
  useEffect(() => addEventListener(REFUSED, () => setLocked(true)), []);
  useEffect(() => setLocked(!hasToken()), [route]); // A new link may have brought a new token.
  return isLocked ? <Unlock onUnlocked={() => setLocked(false)} /> : <Views {...route} />;
}

function Views({ view, thread, params }: ReturnType<typeof useRoute>) {
  const workflows = useLoad<Workflow[]>("workflows", () => 30_000);
  const inbox = useLoad<{ questions: Asking[]; next: string | null }>("inbox", () => 4000);
  const waiting = inbox.data?.questions.length;
  const number = (name: string) => Number(params.get(name)) || undefined;
  useEffect(() => {
    document.title = `${thread ?? (view === "inbox" ? "Inbox" : "Threads")} · ratoon`;
    inbox.refresh();
  }, [view, thread]);
  return (
    <>
      <header class="top">
        <a class="brand" href="#/">
          <img src="assets/icon.svg" alt="" />
          ratoon
        </a>
        <nav aria-label="Views">
          <a href="#/" aria-current={view !== "inbox"}>
            Threads
          </a>
          <a href="#/inbox" aria-current={view === "inbox"}>
            Inbox
            {!!waiting && (
              <span class="tally">
                {waiting}
                {inbox.data?.next && "+"}
              </span>
            )}
          </a>
        </nav>
        <button class="quiet" aria-label="Switch between light and dark" title="Light or dark" onClick={switchTheme}>
          <svg width="16" height="16" aria-hidden="true">
            <circle cx="8" cy="8" r="6.5" fill="none" stroke="currentColor" stroke-width="1.5" />
            <path d="M8 2a6 6 0 0 1 0 12z" fill="currentColor" />
          </svg>
        </button>
      </header>
      {!workflows.data ? (
        <main class="page">{workflows.error ? <Problem error={workflows.error} /> : <Loading />}</main>
      ) : thread ? (
        <Thread
          key={thread}
          id={thread}
          turn={number("turn")}
          call={number("call")}
          workflows={workflows.data}
          onQuestions={inbox.refresh}
        />
      ) : view === "inbox" ? (
        <Inbox onAnswered={inbox.refresh} />
      ) : (
        <Threads workflows={workflows.data} params={params} />
      )}
    </>
  );
}

function Unlock({ onUnlocked }: { onUnlocked(): void }) {
  const [token, setToken] = useState("");
  async function unlock() {
    keepToken(token.trim());
    await api("workflows").catch((error: Error) => {
      throw new Error(`That did not work. ${error.message}`);
    });
    onUnlocked();
  }
  return (
    <main class="card unlock">
      <h1 class="brand">
        <img src="assets/icon.svg" alt="" />
        ratoon
      </h1>
      <p class="hint">
        Open the link that <code>ratoon serve</code> printed, or enter the server's token.
      </p>
      <Form submit="Open the inspector" action={unlock}>
        <label class="field">
          Token
          <input
            type="password"
            autocomplete="off"
            required
            pattern="[ -~]+"
            autofocus
            value={token}
            onInput={(event) => setToken(event.currentTarget.value)}
          />
        </label>
      </Form>
    </main>
  );
}

const look = document.documentElement.style;
look.colorScheme = localStorage.getItem("ratoon-theme") ?? "";

/** A choice that is the system's own is forgotten, so that the page follows the system again. */
function switchTheme() {
  look.colorScheme = look.colorScheme ? "" : matchMedia("(prefers-color-scheme: dark)").matches ? "light" : "dark";
  localStorage.setItem("ratoon-theme", look.colorScheme);
}

addEventListener("keydown", (event) => {
  if (event.key !== "/" || (event.target as Element).closest("input, textarea, select")) return;
  event.preventDefault();
  document.querySelector<HTMLElement>("input[type=search]")?.focus();
});

render(<App />, document.getElementById("app")!);
