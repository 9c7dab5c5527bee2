// The address after the #, which says all that a link needs: the view, the thread, the turn and the call.
import { useEffect, useState } from "preact/hooks";
import { keepToken, query, threadUrl } from "./api";

export const threadLink = (id: string, place: { turn?: number; call?: number } = {}) =>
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
  return { view, thread: view === "threads" && id ? decoded(id) : undefined, params: new URLSearchParams(search) };
}

export function useRoute() {
  const [route, setRoute] = useState(current);
  useEffect(() => {
    const changed = () => setRoute(current());
    addEventListener("hashchange", changed);
    return () => removeEventListener("hashchange", changed);
  }, []);
  return route;
}
