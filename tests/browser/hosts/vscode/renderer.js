/** Draws widgets with VS Code's own widget manager, the way that its Jupyter extension calls it. */
import { activate as offerManager } from "@vscode/jupyter-ipywidgets8/dist/ipywidgets.js";
import { connect } from "../connect.js";

async function startManager() {
  window.eval(REQUIREJS);
  offerManager();
  window.vscIPyWidgets8.load();
  new Function("define", ANYWIDGET)((...parts) => window.define("anywidget", ...parts));
  const ignore = () => {};
  const scripts = {
    widgetsRegisteredInRequireJs: new Set(["anywidget"]),
    successHandler: ignore,
    errorHandler: console.error,
  };
  const kernel = connect(JUPYTER, true);
  const manager = new window.vscIPyWidgets.WidgetManager(kernel, undefined, scripts, ignore);
  await kernel.info;
  return manager;
}

export async function activate() {
  const manager = await startManager();
  const shown = new Map();
  return {
    async renderOutputItem(item, element) {
      const id = item.json().model_id;
      if (shown.get(item.id)?.id === id && shown.get(item.id).element === element) return;
      // Once the kernel has answered, this connection has had all that the kernel sent before.
      const { content } = await manager.kernel.requestCommInfo({});
      if (!(id in content.comms))
        throw Object.assign(new Error(), { name: "vscode.fallbackToNextRenderer" });
      shown.get(item.id)?.widget?.dispose();
      shown.set(item.id, { id, element });
      // The Jupyter extension puts each widget on white, in any theme.
      const node = document.createElement("div");
      element.replaceChildren(node);
      for (const each of [element, node]) each.classList.add("cell-output-ipywidget-background");
      const view = await manager.create_view(await manager.get_model(id), { el: node });
      shown.get(item.id).widget = await manager.display_view(undefined, view, { node });
    },
    disposeOutputItem(id) {
      shown.get(id)?.widget?.dispose();
      shown.delete(id);
    },
  };
}

document.head.append(
  Object.assign(document.createElement("style"), {
    textContent: ".cell-output-ipywidget-background { background: white !important }",
  }),
);
