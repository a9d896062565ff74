/** The widget's own code. It is sent with every output, so it only finds the explorer. */
import type { ExplorerModule } from "./contract";
import { gunzip } from "./document/packing";
import { drawFallback } from "./fallback";
import { MIME, connect, follow, registry, type Forms, type WidgetModel } from "./kernel/transport";

const PATIENCE_MS = 2000;
const NOT_LOADED =
  "The interactive explorer has not loaded in this notebook, so this is a static view.";
const NOT_SENT = "This is a static view: run the cell in Jupyter to explore it.";

const lineOf = (model: WidgetModel) => model.widget_manager.get_model(String(model.get("line")));

async function importBundle(model: WidgetModel, id: string): Promise<ExplorerModule> {
  const bundle = await model.widget_manager.get_model(id);
  const code = await gunzip(bundle.get("code") as DataView<ArrayBuffer>);
  const url = URL.createObjectURL(new Blob([code], { type: "text/javascript" }));
  const module: ExplorerModule = await import(url);
  await module.checkLayout();
  registry.explorers.set(VERSION, async () => module);
  return module;
}

/** The explorer from the extension, from an earlier output, or from the kernel. It may never come. */
async function findExplorer(model: WidgetModel): Promise<ExplorerModule> {
  const id = String(model.get("bundle"));
  // An import in progress has a key of its own, so one that hangs holds up no other kernel.
  const key = `${VERSION} ${id}`;
  const known = registry.explorers.get(VERSION) ?? registry.explorers.get(key);
  if (known) return known();
  if (!id) throw new Error("A batch run sends no explorer");
  const loading = importBundle(model, id);
  registry.explorers.set(key, () => loading);
  loading.catch(() => registry.explorers.delete(key));
  return loading;
}

/** Shows the explorer, or the fallback for as long as there is none. Returns what ends that. */
async function render({ model, el }: { model: WidgetModel; el: HTMLElement }): Promise<() => void> {
  const line = await lineOf(model);
  const forms = () => line.get("forms") as Forms;
  let state: "waiting" | "fallback" | "explorer" | "removed" = "waiting";
  let disposeExplorer = () => {};

  function showFallback(): void {
    if (state === "explorer" || state === "removed") return;
    state = "fallback";
    const sentence = model.get("bundle") ? NOT_LOADED : NOT_SENT;
    el.replaceChildren(drawFallback(forms()["text/html"], sentence));
  }

  function showExplorer(module: ExplorerModule): void {
    if (state === "removed") return;
    el.replaceChildren();
    const snapshot = forms()[MIME];
    const explorer = module.mount(el, { payload: snapshot.payload });
    const stopFollowing = follow(snapshot, explorer);
    state = "explorer";
    disposeExplorer = () => {
      stopFollowing();
      explorer.dispose();
    };
  }

  const renewFallback = () => state === "fallback" && showFallback();
  setTimeout(showFallback, PATIENCE_MS);
  line.on("change:forms", renewFallback);
  findExplorer(model)
    .then(showExplorer)
    .catch((error: Error) => {
      console.warn("tracelab shows a static view.", error);
      showFallback();
    });
  return () => {
    state = "removed";
    line.off("change:forms", renewFallback);
    disposeExplorer();
  };
}

export default {
  initialize: async ({ model }: { model: WidgetModel }) => connect(await lineOf(model)).close,
  render,
};
