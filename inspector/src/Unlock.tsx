// What somebody sees whom the server does not know.
import { useState } from "preact/hooks";
import { Refusal, whoIs } from "./api";
import { Form } from "./forms/Form";
import { keepToken, keptToken } from "./token";

export function Unlock({ refusal, onUnlocked }: { refusal: Refusal; onUnlocked(): void }) {
  const [token, setToken] = useState("");
  const isByToken = refusal.message.startsWith("Send the server's token");
  const [wantsToken, setWantsToken] = useState(isByToken);
  async function unlock() {
    const me = await whoIs(token.trim()).catch((error) => {
      if (!(error instanceof Refusal)) throw error;
    });
    if (me?.id !== null) throw new Error("That is not this server's token.");
    keepToken(token.trim());
    onUnlocked();
  }
  return (
    <main class="card unlock">
      <h1 class="brand">
        <img src="assets/icon.svg" alt="" />
        ratoon
      </h1>
      {keptToken() !== null && (
        <p class="note">The server does not accept this browser's token. A restart may have made a new one.</p>
      )}
      {!isByToken && (
        <>
          <p>
            {refusal.message.startsWith("Sign in, or")
              ? "Sign in to the app, and then come back here."
              : refusal.message}
          </p>
          <button class="link" hidden={wantsToken} onClick={() => setWantsToken(true)}>
            Use the server's token
          </button>
        </>
      )}
      {wantsToken && (
        <>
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
        </>
      )}
    </main>
  );
}
