/** A widget manager with the interface that Colab asks for. It fetches each model on first use. */
import * as base from "@jupyter-widgets/base";
import { ManagerBase } from "@jupyter-widgets/base-manager";
import variables from "@jupyter-widgets/controls/css/labvariables.css";

const modules = { "@jupyter-widgets/base": base };
new Function("define", ANYWIDGET)((_, make) => (modules.anywidget = make(base)));
// Colab's manager defines the variables of JupyterLab's light theme, in either of its own themes.
document.head.append(Object.assign(document.createElement("style"), { textContent: variables }));

const classicComm = (id, comm) => ({
  comm_id: id,
  send: (data) => (void comm.send(data), ""),
  close: () => comm.close(),
  async on_msg(receive) {
    // Buffers come as arrays of bytes, where JupyterLab gives a DataView.
    for await (const { data, buffers } of comm.messages)
      receive({ content: { data }, buffers: buffers.map((each) => new Uint8Array(each)) });
  },
  async on_close(closed) {
    await comm.messages.pipeTo(new WritableStream());
    closed();
  },
});

export function createWidgetManager(environment) {
  const known = {};

  async function fetchModel(id) {
    const found = await environment.getModelState(id);
    if (!found) throw new Error(`There is no widget ${id}.`);
    const options = {
      model_id: id,
      model_name: found.modelName,
      model_module: found.modelModule,
      model_module_version: found.modelModuleVersion,
      comm: classicComm(id, found.comm),
    };
    return manager.new_model(options, found.state);
  }

  const manager = Object.assign(new ManagerBase(), {
    loadClass: async (name, module) => modules[module][name],
    get_model: (id) => (known[id] ??= fetchModel(id)),
    async render(id, container) {
      container.append((await manager.create_view(await manager.get_model(id))).el);
    },
  });
  return manager;
}
