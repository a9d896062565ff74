/** The widget's own code. It is sent with every output, so it only finds the explorer. */
import { gunzip } from "./packing";
import { connect, follow, registry, type ExplorerModule, type WidgetModel } from "./transport";

async function importBundle(model: WidgetModel): Promise<ExplorerModule> {
  const bundle = await model.widget_manager.get_model(String(model.get("bundle")));
  const code = await gunzip(bundle.get("code") as DataView<ArrayBuffer>);
  return import(URL.createObjectURL(new Blob([code], { type: "text/javascript" })));
}

function showPicture(element: HTMLElement, svg: string): void {
  const image = element.appendChild(document.createElement("img"));
  image.alt = "The graph of the trace. Run the cell in Jupyter to explore it.";
  image.src = `data:image/svg+xml,${encodeURIComponent(svg)}`;
}

export default {
  initialize({ model }: { model: WidgetModel }) {
    return connect(model).close;
  },

  async render({ model, el }: { model: WidgetModel; el: HTMLElement }) {
    if (!registry.explorers.has(VERSION)) {
      if (!model.get("bundle")) return showPicture(el, String(model.get("picture")));
      const loading = importBundle(model);
      registry.explorers.set(VERSION, () => loading);
      loading.catch(() => registry.explorers.delete(VERSION));
    }
    const module = await registry.explorers.get(VERSION)?.();
    if (!module) return;
    const explorer = module.mount(el, { payload: String(model.get("payload")) });
    const stop = follow(String(model.get("key")), explorer);
    return () => {
      stop();
      explorer.dispose();
    };
  },
};
