// Every request to the server. URLs are relative, so that the app can be mounted under a prefix.
import { parseJson } from "./json";
import type { StreamEvent } from "./shapes";

const KEY = `ratoon-token:${location.pathname}`;
export const REFUSED = "ratoon-refused";
export const hasToken = () => sessionStorage.getItem(KEY) !== null;
export const keepToken = (token: string) => sessionStorage.setItem(KEY, token);

export const threadUrl = (id: string) => `threads/${encodeURIComponent(id)}`;

export function query(values: Record<string, string | number | undefined>): string {
  const given = Object.entries(values).flatMap(([key, value]) => (value ? [[key, String(value)]] : []));
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

async function send(path: string, init: RequestInit): Promise<Response> {
  const headers = { ...init.headers, Authorization: `Bearer ${sessionStorage.getItem(KEY)}` };
  const response = await fetch(`api/${path}`, { ...init, headers }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.status === 401) dispatchEvent(new Event(REFUSED));
  if (response.ok) return response;
  const problem = await response.json().catch(() => null);
  throw new Error(problem?.detail ?? `The server answered with the status ${response.status}.`);
}

export async function api<T>(path: string, method = "GET", body?: unknown): Promise<T> {
  const init =
    body === undefined ? {} : { body: JSON.stringify(body), headers: { "Content-Type": "application/json" } };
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
          if (data) hear(JSON.parse(data[1]));
          last = /^id: (\d+)$/m.exec(block)?.[1] ?? last;
        }
      }
    } catch {
      // The view's own requests report a server that is away. This only has to come back.
    }
    await new Promise((wake) => setTimeout(wake, 1000));
  }
}
