// The frame around the views: the token, the navigation and the theme.
import { QueryClientProvider } from "@tanstack/preact-query";
import { render } from "preact";
import { useEffect, useLayoutEffect, useState } from "preact/hooks";
import { checkToken, hasToken, keepToken, REFUSED } from "./api";
import { Form } from "./forms/Form";
import { Inbox, useInbox } from "./Inbox";
import { cache, useLoad } from "./loading";
import { Loading, Problem } from "./parts";
import { type Route, useRoute } from "./route";
import type { Workflow } from "./shapes";
import { forgetDrafts, stored } from "./storage";
import { Thread } from "./thread/Thread";
import { Threads } from "./Threads";

function App() {
  const route = useRoute();
  const [refused, setRefused] = useState<string | null>(null);
  const [, redraw] = useState({});
  useLayoutEffect(() => {
    addEventListener(REFUSED, () => setRefused(stored("token")));
    addEventListener("storage", () => redraw({})); // Another tab may have a new token, or have signed out.
  }, []);
  const signOut = () => (keepToken(null), forgetDrafts(""), redraw({}));
  if (hasToken() && stored("token") !== refused) return <Views key={stored("token")} route={route} signOut={signOut} />;
  return <Unlock wasRefused={hasToken()} onUnlocked={() => (setRefused(null), redraw({}))} />;
}

function Views({ route, signOut }: { route: Route; signOut(): void }) {
  const { view, thread, params } = route;
  const workflows = useLoad<Workflow[]>("workflows", () => 30_000);
  const inbox = useInbox({}, 4000);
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
          <span>ratoon</span>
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
        <button class="quiet" aria-label="Sign out" title="Sign out, and forget the drafts" onClick={signOut}>
          <svg width="16" height="16" aria-hidden="true">
            <path d="M6 2H2v12h4m4-9l3 3-3 3m3-3H6" fill="none" stroke="currentColor" stroke-width="1.5" />
          </svg>
        </button>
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
        <Inbox route={route} workflows={workflows.data} onAnswered={inbox.refresh} />
      ) : (
        <Threads workflows={workflows.data} route={route} />
      )}
    </>
  );
}

function Unlock({ wasRefused, onUnlocked }: { wasRefused: boolean; onUnlocked(): void }) {
  const [token, setToken] = useState("");
  async function unlock() {
    await checkToken(token.trim());
    keepToken(token.trim());
    onUnlocked();
  }
  return (
    <main class="card unlock">
      <h1 class="brand">
        <img src="assets/icon.svg" alt="" />
        ratoon
      </h1>
      {wasRefused && (
        <p class="note">The server does not accept this browser's token. A restart may have made a new one.</p>
      )}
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

render(
  <QueryClientProvider client={cache}>
    <App />
  </QueryClientProvider>,
  document.getElementById("app")!,
);
