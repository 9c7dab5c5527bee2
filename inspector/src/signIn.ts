// Who is looking: somebody with the server's token, or a user whom the app has signed in.
import { createContext } from "preact";
import { useContext, useLayoutEffect, useState } from "preact/hooks";
import { Refusal, REFUSED, whoIs } from "./api";
import type { Me } from "./shapes";
import { forgetDrafts, keepDraftsFor } from "./storage";
import { askOtherTabs, keepToken, keptToken, TOKEN_CHANGED } from "./token";

export const SignedIn = createContext<Me>(null!);
export const useMe = () => useContext(SignedIn);

export function useSignIn() {
  const [found, setFound] = useState<{ me?: Me; refusal?: Refusal; error?: string }>({});
  const [asked, ask] = useState({});
  const recheck = () => ask({});
  const token = keptToken();
  useLayoutEffect(() => {
    addEventListener(REFUSED, recheck);
    addEventListener("focus", recheck); // In another tab, somebody else may have signed in to the app.
    addEventListener(TOKEN_CHANGED, recheck);
    askOtherTabs();
  }, []);
  useLayoutEffect(() => {
    let isLatest = true;
    whoIs(token).then(
      (me) => isLatest && (keepDraftsFor(me.id), setFound({ me })),
      (error: Error) => {
        if (!isLatest) return;
        if (error instanceof Refusal) return setFound({ refusal: error });
        setFound((before) => ({ ...before, error: error.message }));
        setTimeout(() => isLatest && recheck(), 3000);
      },
    );
    return () => void (isLatest = false);
  }, [token, asked]);
  return { ...found, recheck, signOut: () => (keepToken(null), forgetDrafts(""), setFound({}), recheck()) };
}
