/** One output's iframe. It is as high as its content, and has a widget manager of its own. */
import { createWidgetManager } from "./manager.js";

const WIDGET = "application/vnd.jupyter.widget-view+json";
const inbox = new EventTarget();

function commOf(id) {
  return {
    send: async (data) => parent.postMessage({ comm: id, data }),
    close() {},
    get messages() {
      const listen = (stream) =>
        inbox.addEventListener(id, ({ detail }) =>
          detail.isEnd ? stream.close() : stream.enqueue(detail),
        );
      return new ReadableStream({ start: listen });
    },
  };
}

async function getModelState(id) {
  parent.postMessage({ stateOf: id });
  const state = await new Promise((resolve) =>
    inbox.addEventListener(`state ${id}`, ({ detail }) => resolve(detail.state), { once: true }),
  );
  return (
    state && {
      modelName: state._model_name,
      modelModule: state._model_module,
      modelModuleVersion: state._model_module_version,
      state,
      comm: commOf(id),
    }
  );
}

addEventListener("message", ({ data }) => {
  const { output, theme, comm, stateOf } = data;
  if (!output) inbox.dispatchEvent(new CustomEvent(comm ?? `state ${stateOf}`, { detail: data }));
  else {
    document.documentElement.setAttribute("theme", theme);
    if (!output[WIDGET]) document.body.innerHTML = output["text/html"];
    else void createWidgetManager({ getModelState }).render(output[WIDGET].model_id, document.body);
  }
});

new ResizeObserver(() => parent.postMessage({ height: document.body.offsetHeight })).observe(
  document.body,
);
