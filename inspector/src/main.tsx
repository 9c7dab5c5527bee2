// The frame around the views: the token, the navigation and the theme.
import { QueryClientProvider } from "@tanstack/preact-query";
import { render } from "preact";
import { useEffect } from "preact/hooks";
import { Inbox } from "./Inbox";
import { cache, useLoad } from "./loading";
import { Loading, Problem } from "./parts";
import { type Route, useRoute } from "./route";
import type { Workflow } from "./shapes";
import { SignedIn, useMe, useSignIn } from "./signIn";
import { ThreadPage } from "./ThreadPage";
import { Threads } from "./Threads";
import { Unlock } from "./Unlock";

function App() {
  const route = useRoute();
  const { me, refusal, error, signOut, recheck } = useSignIn();
  if (refusal) return <Unlock refusal={refusal} onUnlocked={recheck} />;
  if (!me) return <main class="page">{error ? <Problem error={error} /> : <Loading />}</main>;
  return (
    <SignedIn.Provider value={me}>
      <Views key={me.id} route={route} signOut={signOut} />
    </SignedIn.Provider>
  );
}

function Views({ route, signOut }: { route: Route; signOut(): void }) {
  const { view, thread, params } = route;
  const workflows = useLoad<Workflow[]>("workflows", () => 30_000);
  const inbox = useLoad<{ count: number; has_more: boolean }>("inbox/count", () => 4000);
  const waiting = inbox.data?.count;
  const me = useMe();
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
                {inbox.data?.has_more && "+"}
              </span>
            )}
          </a>
        </nav>
        {me.id !== null ? (
          <small class="me" title={me.id}>
            {me.id}
          </small>
        ) : (
          <button class="quiet" aria-label="Sign out" title="Sign out, and forget the drafts" onClick={signOut}>
            <svg width="16" height="16" aria-hidden="true">
              <path d="M6 2H2v12h4m4-9l3 3-3 3m3-3H6" fill="none" stroke="currentColor" stroke-width="1.5" />
            </svg>
          </button>
        )}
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
        <ThreadPage key={thread} id={thread} params={params} workflows={workflows.data} onQuestions={inbox.refresh} />
      ) : view === "inbox" ? (
        <Inbox route={route} workflows={workflows.data} onAnswered={inbox.refresh} />
      ) : (
        <Threads workflows={workflows.data} route={route} />
      )}
    </>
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
