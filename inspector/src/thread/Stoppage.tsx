// Why a turn does not go on by itself, and the ways to make it.
import { api, threadUrl } from "../api";
import { count, moment } from "../format";
import { useAction } from "../loading";
import { Problem, Section } from "../parts";
import { threadLink } from "../route";
import type { Choice, Outline, Wait } from "../shapes";

const MOST = 10;
const CHOICES: Record<Choice, { label: string; effect: string; body: object }> = {
  reuse: {
    label: "Use what was recorded",
    effect: "The call that differs takes the earlier call's result, and does not run.",
    body: { on_divergence: "reuse" },
  },
  rerun: {
    label: "Run it anew",
    effect: "The call runs as new work, and the records in its way are given up. What they did is not undone.",
    body: { on_divergence: "rerun" },
  },
  failed: {
    label: "Retry the caught failures",
    effect: "The failed calls that a node had caught run again. What followed them is kept.",
    body: { retry: "failed" },
  },
};

export function Choices({ thread, outline, onDone }: { thread: string; outline: Outline; onDone(): void }) {
  const { busy, error, run } = useAction();
  const resume = (body: object) => api(`${threadUrl(thread)}/resume`, "POST", { turn: outline.turn, ...body });
  if (!outline.choices.length) return null;
  return (
    <Section title="Ways to go on">
      <p class="hint">With the same code, a plain retry gets no further.</p>
      {outline.choices.map((choice) => (
        <div key={choice} class="choice-of-resume">
          <button disabled={busy} onClick={() => run(() => resume(CHOICES[choice].body).then(onDone))}>
            {CHOICES[choice].label}
          </button>
          <p class="hint">{CHOICES[choice].effect}</p>
        </div>
      ))}
      <Problem error={error} />
    </Section>
  );
}

/** `needs` is what the server says that the thread cannot go on without. */
export function Waits({ waits, needs, choose }: { waits: Wait[]; needs: string | null; choose(call: number): void }) {
  if (!waits.length && !needs) return null;
  return (
    <Section title="Waiting">
      {needs && <p class="note">It waits for {needs}</p>}
      {waits.slice(0, MOST).map((wait) => (
        <p key={wait.call} class="note">
          <button class="link" title={wait.path} onClick={() => choose(wait.call)}>
            {wait.path.split("/").at(-1)}
          </button>{" "}
          <Reason {...wait} />.
        </p>
      ))}
      {waits.length > MOST && <p class="hint">And {count(waits.length - MOST, "other call")}.</p>}
    </Section>
  );
}

function Reason({ kind, topic, until }: Wait) {
  const deadline = until === null ? "" : ` until ${moment(until)}`;
  if (kind === "sleep") return <>sleeps{deadline}</>;
  if (kind === "retry") return <>has failed, and is tried again at {moment(until!)}</>;
  if (kind === "queue")
    return (
      <>
        waits for <a href={threadLink(topic!)}>its call on another queue</a>
      </>
    );
  return (
    <>
      waits for a message on <code>{topic}</code>
      {deadline}
    </>
  );
}
