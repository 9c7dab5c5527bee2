// Numbers and times as people read them.

export const now = () => Date.now() / 1000;
export const count = (n: number, noun: string) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
export const moment = (at: number | string) => new Date(typeof at === "number" ? at * 1000 : at).toLocaleString();
/** Built-in calls have names that start with $. */
export const isBuiltIn = (name: string) => name.startsWith("$");

export function duration(seconds: number): string {
  if (seconds < 0.001) return "<1 ms";
  if (seconds < 1) return `${Math.floor(seconds * 1000)} ms`;
  if (seconds < 60) return `${seconds.toFixed(1)} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.floor(seconds / 3600)} h` : `${Math.floor(seconds / 86400)} days`;
}

export const ago = (at: number) => (now() - at < 60 ? "just now" : `${duration(now() - at)} ago`);
