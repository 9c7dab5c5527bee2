// A call's error or, if it was tried more than once, each attempt.
import { useState } from "preact/hooks";
import { count, duration, moment, now } from "../format";
import { Problem, Section } from "../parts";
import type { CallError, FullCall } from "../shapes";

export function Attempts({ call }: { call: FullCall }) {
  const [limit, setLimit] = useState(10);
  const log = call.attempt_log,
    skipped = Math.max(0, log.length - limit),
    error = call.status === "failed" && call.error;
  return (
    <>
      {error && (
        <Section title="Error">
          <Problem error={textOf(error)} />
          <Origin error={error} path={call.path} />
        </Section>
      )}
      {log.length > 1 && (
        <Section title="Attempts">
          {skipped > 0 && (
            <button class="link" onClick={() => setLimit(limit * 5)}>
              Show {count(skipped, "earlier attempt")}
            </button>
          )}
          <ol class="attempts" start={skipped + 1}>
            {log.slice(skipped).map(({ started_at, seconds, error, is_on_error }, index) => (
              <li key={skipped + index}>
                <p class="meta">
                  {is_on_error && <code>on_error</code>}
                  <span>{moment(started_at)}</span>
                  {(error || call.ended_at) && <span>{duration(seconds)}</span>}
                  <span>{error ? "failed" : started_at > now() ? "still to come" : call.status}</span>
                </p>
                {error && (
                  <details>
                    <summary>{textOf(error)}</summary>
                    <Origin error={error} path={call.path} />
                  </details>
                )}
              </li>
            ))}
          </ol>
        </Section>
      )}
    </>
  );
}

const textOf = ({ error_type, message }: CallError) => (message ? `${error_type}: ${message}` : error_type);

const Origin = ({ error, path }: { error: CallError; path: string }) => (
  <>
    {error.path !== path && (
      <p class="hint">
        Raised at <code>{error.path}</code>
      </p>
    )}
    {error.traceback && <pre class="value">{error.traceback}</pre>}
  </>
);
