// Builds the inspector into the Python package. The result is committed, so that users need no Node.js.
import { build } from "esbuild";
import { copyFileSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";

const out = "../src/ratoon/server/static";
rmSync(out, { recursive: true, force: true });
const { metafile } = await build({
  entryPoints: { inspector: "src/main.tsx", style: "src/styles/index.css", icon: "src/icon.svg" },
  outdir: `${out}/assets`,
  bundle: true,
  splitting: true,
  minify: true,
  metafile: true,
  alias: { react: "preact/compat" },
  format: "esm",
  target: "es2022",
  chunkNames: "[name]",
  assetNames: "[name]",
  loader: { ".woff2": "file", ".svg": "copy" },
  banner: { js: "/* The licences of what is bundled here are in NOTICES.txt. */" },
});
copyFileSync("src/index.html", `${out}/index.html`);

const read = (path) => readFileSync(path, "utf8");
const bundled = Object.values(metafile.outputs)
  .flatMap(({ inputs }) => Object.keys(inputs).filter((path) => inputs[path].bytesInOutput))
  .flatMap((path) => /^.*node_modules\/(@[^/]+\/)?[^/]+/.exec(path)?.[0] ?? []);
const notices = [...new Set(bundled)].sort().map((folder) => {
  const { name, version, license, repository } = JSON.parse(read(`${folder}/package.json`));
  const text = read(`${folder}/${readdirSync(folder).find((file) => /^licen[cs]e/i.test(file))}`);
  return `${name} ${version} (${license})\nSource: ${repository.url ?? repository}\n\n${text.trim()}\n`;
});
const parts = ["The inspector bundles these packages, each under its own licence.\n", ...notices];
writeFileSync(`${out}/assets/NOTICES.txt`, parts.join(`\n${"=".repeat(80)}\n`));
