// The address after the #, which says all that a link needs: the view, the thread, the turn and the call.
import { useLayoutEffect, useState } from "preact/hooks";
import { query, threadUrl } from "./api";
import { keepToken } from "./token";

export const threadLink = (id: string, place: { view?: "chat" | "calls"; turn?: number; call?: number } = {}) =>
  `#/${threadUrl(id)}${query(place)}`;

function decoded(text: string): string {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

function current() {
  const given = /^#token=(.*)/.exec(location.hash);
  if (given) {
    keepToken(decoded(given[1]));
    history.replaceState(null, "", "#/");
  }
  const [path, search] = location.hash.split("?");
  const [, view, id] = path.split("/");
  const thread = view === "threads" && id ? decoded(id) : undefined;
  return { view, thread, params: new URLSearchParams(search), remembered: history.state as unknown };
}

/** Unlike a change of `location`, it takes effect at once, and can leave the list's page with the entry for Back. */
export function navigate(how: "push" | "replace", hash: string, remembered: unknown = null) {
  history[`${how}State`](remembered, "", hash);
  dispatchEvent(new Event("popstate"));
}

export type Route = ReturnType<typeof current>;

export function useRoute(): Route {
  const [route, setRoute] = useState(current);
  useLayoutEffect(() => {
    const changed = () => setRoute(current());
    addEventListener("popstate", changed);
    return () => removeEventListener("popstate", changed);
  }, []);
  return route;
}
