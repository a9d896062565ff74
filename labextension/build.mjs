// Builds the explorer for the widget and the HTML export, and the plugin's entry point.
import { build } from "esbuild";
import { copyFileSync, readFileSync, readdirSync, rmSync, writeFileSync } from "node:fs";

const STATIC = "../tracelab/static";
const { version } = JSON.parse(readFileSync("package.json", "utf8"));
const common = { bundle: true, minify: true, target: "es2022", metafile: true, format: "esm" };
for (const folder of [STATIC, "lib"]) rmSync(folder, { recursive: true, force: true });

const worker = await build({
  ...common,
  entryPoints: ["src/graph/worker.ts"],
  format: "iife",
  write: false,
  logOverride: { "empty-import-meta": "silent" },
});

// The worker travels inside the bundle as text, so that one file works anywhere, also offline.
const workerAsText = {
  name: "worker-as-text",
  setup(builder) {
    builder.onResolve({ filter: /^worker:code$/ }, () => ({ path: "code", namespace: "worker" }));
    builder.onLoad({ filter: /./, namespace: "worker" }, () => ({
      contents: worker.outputFiles[0].text,
      loader: "text",
    }));
  },
};
const browser = {
  ...common,
  plugins: [workerAsText],
  loader: { ".css": "text", ".md": "text" },
  define: { VERSION: JSON.stringify(version) },
};

const explorer = await build({
  ...browser,
  entryPoints: { explorer: "src/mount.tsx", loader: "src/loader.ts" },
  outdir: STATIC,
});
const plugin = await build({
  ...browser,
  entryPoints: ["src/plugin/index.ts"],
  outdir: "lib",
  splitting: true,
  external: ["@jupyterlab/*", "@lumino/*", "@codemirror/*"],
});
copyFileSync("src/page.html", `${STATIC}/page.html`);

const inputs = [worker, explorer, plugin].flatMap(({ metafile }) => Object.keys(metafile.inputs));
const packages = new Set(
  inputs.flatMap((path) => /node_modules\/(@[^/]+\/)?[^/]+/.exec(path)?.[0] ?? []),
);
const licences = [...packages].sort().map((folder) => {
  const { name, version, license } = JSON.parse(readFileSync(`${folder}/package.json`, "utf8"));
  const file = readdirSync(folder).find((entry) => /^licen[cs]e/i.test(entry));
  return `${name} ${version} (${license})\n\n${file ? readFileSync(`${folder}/${file}`, "utf8") : ""}`;
});
licences.push(readFileSync("graphviz-notice.txt", "utf8"));
writeFileSync(`${STATIC}/THIRD-PARTY-LICENCES.txt`, licences.join(`\n${"-".repeat(72)}\n`));
