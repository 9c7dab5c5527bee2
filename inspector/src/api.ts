// Every request to the server. URLs are relative, so that the app can be mounted under a prefix.
import { parseJson, toJson } from "./json";
import type { Me, StreamEvent } from "./shapes";
import { keptToken } from "./token";

export const REFUSED = "ratoon-refused";

export const threadUrl = (id: string) => `threads/${encodeURIComponent(id)}`;

export function query(values: Record<string, string | string[] | number | undefined>): string {
  const given = Object.entries(values).flatMap(([key, value]) =>
    [value].flat().flatMap((each) => (each ? [[key, String(each)]] : [])),
  );
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

/** The server's no. After any other error, nobody knows whether the request was carried out. */
export class Refusal extends Error {
  constructor(
    readonly status: number,
    readonly kind: string | undefined,
    message: string,
  ) {
    super(message);
  }
}

async function send(path: string, init: RequestInit, token = keptToken()): Promise<Response> {
  const headers = new Headers(init.headers);
  // Without a token the app's own sign-in may need this header. Headers are ASCII.
  if (token !== null) headers.set("Authorization", `Bearer ${token.replace(/[^ -~]/g, "?")}`);
  const response = await fetch(`api/${path}`, { ...init, headers }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  const { status } = response;
  if (status === 401 && path !== "me") dispatchEvent(new Event(REFUSED));
  const problem = await response.json().catch(() => null);
  const message = problem?.detail ?? `The server answered with the status ${status}.`;
  throw status < 500 ? new Refusal(status, problem?.error, message) : new Error(message);
}

export const whoIs = async (token: string | null) => (await (await send("me", {}, token)).json()) as Me;

export async function api<T>(path: string, method = "GET", body?: unknown): Promise<T> {
  const init = body === undefined ? {} : { body: toJson(body), headers: { "Content-Type": "application/json" } };
  return parseJson((await (await send(path, { method, ...init })).text()) || "null") as T;
}

/** Follows a thread's events until `signal` aborts. It uses fetch, since an EventSource cannot send the token. */
export async function follow(thread: string, after: number, signal: AbortSignal, hear: (event: StreamEvent) => void) {
  let last = String(after);
  while (!signal.aborted) {
    try {
      const response = await send(`${threadUrl(thread)}/events?follow=true`, {
        signal,
        headers: { "Last-Event-ID": last },
      });
      const reader = response.body!.pipeThrough(new TextDecoderStream()).getReader();
      let rest = "";
      for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
        const blocks = (rest + chunk.value).split("\n\n");
        rest = blocks.pop()!;
        for (const block of blocks) {
          const data = /^data: (.*)$/m.exec(block);
          if (data) hear(parseJson(data[1]) as StreamEvent);
          last = /^id: (\d+)$/m.exec(block)?.[1] ?? last;
        }
      }
    } catch {
      // The view's own requests report a server that is away. This only has to come back.
    }
    await new Promise((wake) => setTimeout(wake, 1000));
  }
}
