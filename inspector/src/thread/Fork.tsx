// Forks a thread at a call. It shows the state there, and sends only the keys that somebody has opened to change.
import { useRef, useState } from "preact/hooks";
import { api, threadUrl } from "../api";
import { Form, useFields, useStateFields } from "../forms/Form";
import { IdField, randomId } from "../forms/Start";
import { toJson } from "../json";
import { Dialog } from "../parts";
import { threadLink } from "../route";
import type { FullCall, RunResult, Schema } from "../shapes";
import { Value } from "../values/Value";

type Readers = Map<string, () => unknown>;

/** `schema` is the state's, if the call is known to have the workflow's own. */
export function ForkDialog(props: { thread: string; call: FullCall; schema: Schema | null; onClose(): void }) {
  const { path, state } = props.call;
  const { values = {}, unknown = {}, summed = [] } = state ?? {};
  const keys = [...new Set([...Object.keys(values), ...Object.keys(unknown), ...summed])];
  const readers = useRef<Readers>(new Map()).current;
  const others = useStateFields(null, undefined, "Other keys");
  const [id, setId] = useState("");
  const [usualId] = useState(randomId); // Pressing again after a lost response must not make a second fork.
  const [resume, setResume] = useState(true);
  function changes() {
    const typed = others.read() ?? {};
    if (typeof typed !== "object" || Array.isArray(typed)) throw new Error('Other keys: write {"key": value}.');
    const twice = keys.find((key) => Object.hasOwn(typed, key));
    if (twice) throw new Error(`Other keys: ${twice} has its own field above.`);
    const read = [...readers].map(([key, read]) => [key, read()] as const);
    const isKept = (key: string, value: unknown) =>
      value === undefined || (!summed.includes(key) && key in values && toJson(value) === toJson(values[key]));
    return { ...typed, ...Object.fromEntries(read.filter(([key, value]) => !isKept(key, value))) };
  }
  async function fork() {
    const body = { at: path, new_thread_id: id || usualId, state: changes(), resume };
    location.hash = threadLink((await api<RunResult>(`${threadUrl(props.thread)}/fork`, "POST", body)).thread_id);
  }
  return (
    <Dialog title="Fork from here" onClose={props.onClose}>
      <Form submit="Fork" action={fork}>
        <p>
          The new thread keeps what finished before <code>{path}</code>, and runs that call and the rest again.
        </p>
        <IdField id={id} setId={setId} />
        <h3>State at this call</h3>
        {!state && <p class="hint">The records do not give it.</p>}
        {state && !keys.length && <p class="hint">It is empty.</p>}
        {state?.caveat && <p class="hint">{state.caveat}</p>}
        {keys.map((key) => (
          <Key
            key={key}
            name={key}
            value={values[key]}
            why={unknown[key]}
            adds={summed.includes(key)}
            root={props.schema}
            readers={readers}
          />
        ))}
        {others.controls}
        <label class="buttons">
          <input type="checkbox" checked={resume} onInput={() => setResume(!resume)} />
          Run it at once
        </label>
      </Form>
    </Dialog>
  );
}

interface KeyProps {
  name: string;
  value: unknown;
  why?: string;
  adds: boolean;
  root: Schema | null;
  readers: Readers;
}

function Key(props: KeyProps) {
  const { name, value, why, adds, readers } = props;
  const [isOpen, setOpen] = useState(false);
  if (!isOpen) readers.delete(name);
  return (
    <section class="section" aria-label={name}>
      <p class="meta">
        <code>{name}</code>
        <button type="button" class="link" onClick={() => setOpen(!isOpen)}>
          {isOpen ? "Leave it" : adds ? "Add to it" : "Change"}
        </button>
      </p>
      {(adds || !isOpen) &&
        (value === undefined ? <p class="hint">{why ? `Not known. ${why}` : "Not set."}</p> : <Value value={value} />)}
      {isOpen && <Change {...props} />}
    </section>
  );
}

function Change({ name, value, adds, root, readers }: KeyProps) {
  const { default: _, title: __, ...schema } = root?.properties?.[name] ?? {};
  const fields = useFields(schema, {
    label: `${adds ? "Add to" : "New"} ${name}`,
    required: true,
    value: adds ? undefined : value,
    root: root ?? undefined,
  });
  readers.set(name, fields.read);
  return (
    <>
      {adds && <p class="hint">This key has a reducer, so give only what is new.</p>}
      {fields.controls}
    </>
  );
}
