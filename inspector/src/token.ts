// The server's token. It lasts as long as a tab of the inspector, and open tabs hand it to a new one.
// In localStorage it would wait for any later page of this origin, such as the next program on the same port.
import { PREFIX } from "./storage";

export const TOKEN_CHANGED = "ratoon-token-changed";
const KEY = `${PREFIX}token`;
const tabs = new BroadcastChannel(KEY);

type Message = { kind: "ask" } | { kind: "offer" | "change"; token: string | null };
const tell = (message: Message) => tabs.postMessage(message);

export const keptToken = () => sessionStorage.getItem(KEY);

const keepHere = (token: string | null) =>
  token === null ? sessionStorage.removeItem(KEY) : sessionStorage.setItem(KEY, token);

export function keepToken(token: string | null) {
  keepHere(token);
  tell({ kind: "change", token });
}

tabs.onmessage = ({ data }: MessageEvent<Message>) => {
  const token = keptToken();
  if (data.kind === "ask") {
    if (token !== null) tell({ kind: "offer", token });
  } else if (data.kind === "change" || token === null) {
    keepHere(data.token);
    dispatchEvent(new Event(TOKEN_CHANGED));
  }
};

/** Call it once a token in the address has been kept. */
export const askOtherTabs = () => void (keptToken() === null && tell({ kind: "ask" }));
