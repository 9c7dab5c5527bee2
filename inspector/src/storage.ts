// What the browser keeps for all tabs and across restarts: the approver's name and drafts.
import { useState } from "preact/hooks";

export const PREFIX = `ratoon:${location.pathname}:`; // One site may mount several apps.
const DRAFTS = "draft:";
const DRAFT_LIFETIME = 14 * 86_400_000;

let draftsOfUser = DRAFTS;

/** Several people may sign in to the app in one browser, and none of them may be shown another's draft. */
export const keepDraftsFor = (user: string | null) => (draftsOfUser = `${DRAFTS}${JSON.stringify(user)}:`);

export const stored = (key: string) => localStorage.getItem(PREFIX + key);

export function store(key: string, text: string | null) {
  localStorage.removeItem(PREFIX + key); // If the new text does not fit, the old must not come back in its place.
  try {
    if (text !== null) localStorage.setItem(PREFIX + key, text);
  } catch {
    // The storage is full. The page goes on with what it has in memory.
  }
}

/** State that outlasts the page under `key`, or without one does not. A component keeps one key for life. */
export function useDraft<T>(key: string | undefined, initial: () => T) {
  const [draft, setDraft] = useState<T>(
    () => JSON.parse((key && stored(draftsOfUser + key)) || "{}").draft ?? initial(),
  );
  function change(draft: T) {
    if (key) store(draftsOfUser + key, JSON.stringify({ at: Date.now(), draft }));
    setDraft(draft);
  }
  return [draft, change] as const;
}

/** Forgets the drafts whose keys start so, or only those of them that were last changed before a time. */
export function forgetDrafts(start: string, before = Infinity) {
  for (const [key, text] of Object.entries(localStorage))
    if (key.startsWith(PREFIX + draftsOfUser + start) && JSON.parse(text).at < before) localStorage.removeItem(key);
}

forgetDrafts("", Date.now() - DRAFT_LIFETIME);
