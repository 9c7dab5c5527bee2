// Images in a thread's values. The API describes a file by its digest, and gives its bytes only when asked.
import { sha256 } from "@noble/hashes/sha2.js";
import { bytesToHex, utf8ToBytes } from "@noble/hashes/utils.js";
import { createContext } from "preact";
import { useContext, useState } from "preact/hooks";
import { api } from "../api";
import { count } from "../format";
import { isNested, isRecord } from "../json";
import { cache, useAction, useLoader } from "../loading";
import { Problem } from "../parts";

/** The path in the API that the values below came from, and which takes `?files=true`. */
export const FileSource = createContext<string | null>(null);

type StoredFile = { media_type: string; identifier?: string; size: number; digest: string };

export const isInlineImage = (text: string) => /^data:image\/[\w.+-]+;base64,[\w+/=]+$/.test(text);
export const isStoredFile = (value: unknown): value is StoredFile =>
  isRecord(value) && value.kind === "binary" && "digest" in value;
export const isStoredImage = (value: unknown) => isStoredFile(value) && /^image\//.test(String(value.media_type));

/** Its frame has its height before the image arrives, so that nothing below it moves. */
export function Picture({ src, name }: { src?: string; name: string }) {
  const [isLarge, setLarge] = useState(false);
  return (
    <button type="button" class="picture" aria-pressed={isLarge} onClick={() => setLarge(!isLarge)}>
      {src ? <img src={src} alt={name || "An image"} /> : name}
    </button>
  );
}

async function base64Of(file: StoredFile, source: string) {
  const queryFn = () =>
    api(`${source}${source?.includes("?") ? "&" : "?"}files=true`).then((whole) => new Map(filesIn(whole)));
  return (await cache.fetchQuery({ queryKey: ["files", source], queryFn })).get(file.digest) ?? null;
}

/** It is saved, and never opened in the page's origin, whatever type it claims. */
export function Download({ file }: { file: StoredFile }) {
  const source = useContext(FileSource);
  const { busy, error, run } = useAction();
  const download = file.identifier ?? "file";
  async function save() {
    const data = await base64Of(file, source!);
    if (data === null) throw new Error("The thread no longer has this file.");
    Object.assign(document.createElement("a"), {
      href: `data:application/octet-stream;base64,${data}`,
      download,
    }).click();
  }
  return (
    <>
      <button type="button" class="file" disabled={busy} onClick={() => run(save)}>
        {download} <small>{count(file.size, "byte")}</small>
      </button>
      <Problem error={error} />
    </>
  );
}

export function StoredPicture({ file }: { file: StoredFile }) {
  const source = useContext(FileSource);
  const { data } = useLoader(["file", file.digest], source ? () => base64Of(file, source) : null);
  const name = file.identifier ?? file.media_type;
  return (
    <figure>
      <Picture src={data ? `data:${file.media_type};base64,${data}` : undefined} name={name} />
      <figcaption class="hint">
        {name}, {count(file.size, "byte")}
      </figcaption>
    </figure>
  );
}

/** The digest and the base64 of each. The browser's own SHA-256 is missing on plain HTTP. */
function filesIn(value: unknown): [string, string][] {
  if (!isRecord(value) || value.kind !== "binary" || typeof value.data !== "string")
    return isNested(value) ? Object.values(value).flatMap(filesIn) : [];
  const digest = bytesToHex(sha256(utf8ToBytes(value.data))).slice(0, 16);
  return [[digest, value.data.replaceAll("-", "+").replaceAll("_", "/")]];
}
