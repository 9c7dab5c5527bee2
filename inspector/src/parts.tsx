// The small pieces that every view is made of.
import type { ComponentChildren } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { ago, moment } from "./format";
import type { Status } from "./shapes";

type Titled = { title: string; children?: ComponentChildren };

const MARKS: Record<Status, string> = {
  completed: "M3 7.5l2.7 2.7L11 4.3",
  failed: "M3.5 3.5l7 7m0-7l-7 7",
  paused: "M5 3.5v7m4-7v7",
  running: "M7 2.5A4.5 4.5 0 1 1 2.5 7",
  cancelled: "M3.5 7h7",
  interrupted: "M7 3v4.5m0 3v.1",
  undone: "M5 2.5L2.5 5 5 7.5M2.5 5h5.8a3.2 3.2 0 0 1 0 6.4H6",
};

/** A status has a shape as well as a colour. */
export const Mark = ({ status }: { status: Status }) => (
  <svg class={`mark ${status}`} width="14" height="14" viewBox="0 0 14 14" aria-hidden="true">
    <path d={MARKS[status]} />
  </svg>
);
export const Badge = ({ status }: { status: Status }) => (
  <span class={`badge ${status}`}>
    <Mark status={status} />
    {status}
  </span>
);
export const Age = ({ at }: { at: number }) => <time title={moment(at)}>{ago(at)}</time>;
export const Problem = ({ error }: { error?: string | null }) =>
  error ? (
    <p class="problem" role="alert">
      {error}
    </p>
  ) : null;
export const Loading = () => (
  <p class="loading" role="status">
    <Mark status="running" /> Loading…
  </p>
);
export const Empty = ({ title, children }: Titled) => (
  <div class="empty">
    <h2>{title}</h2>
    <p>{children}</p>
  </div>
);
export const Section = ({ title, children }: Titled) => (
  <section class="section" aria-label={title}>
    <h3>{title}</h3>
    {children}
  </section>
);

export const Pager = ({ older, newer }: { older?: () => void; newer?: () => void }) =>
  older || newer ? (
    <nav class="buttons pager" aria-label="Pages">
      <button disabled={!newer} onClick={newer}>
        Newer
      </button>
      <button disabled={!older} onClick={older}>
        Older
      </button>
    </nav>
  ) : null;

export function Copy({ label, text }: { label: string; text: () => string }) {
  const [said, say] = useState("");
  const copy = () =>
    navigator.clipboard.writeText(text()).then(
      () => say("Copied"),
      () => say("Not allowed"),
    );
  // Browsers offer the clipboard only on HTTPS and loopback.
  return isSecureContext ? (
    <button type="button" class="quiet copy" onClick={copy} onBlur={() => say("")}>
      {said || label}
    </button>
  ) : null;
}

export function Dialog({ title, onClose, children }: Titled & { onClose(): void }) {
  const dialog = useRef<HTMLDialogElement>(null);
  useLayoutEffect(() => dialog.current!.showModal(), []);
  return (
    <dialog ref={dialog} onClose={onClose} aria-label={title}>
      <h2>{title}</h2>
      {children}
      <button class="quiet close" aria-label="Close" onClick={() => dialog.current!.close()}>
        ×
      </button>
    </dialog>
  );
}
