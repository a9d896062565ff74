/**
 * Stands in for Colab's page. It holds the kernel and the state of each widget. Each output gets an
 * iframe, which reaches those only through messages, and an update gives it a new one.
 */
import { put_buffers } from "@jupyter-widgets/base";
import { connect } from "../connect.js";

const kernel = connect(JUPYTER, false);
const states = new Map();
const frames = new Map();

const copyOf = (view) => view.buffer.slice(view.byteOffset, view.byteOffset + view.byteLength);

function show(id, output) {
  const frame = document.createElement("iframe");
  frame.style.cssText = "display:block;width:100%;height:0;border:0";
  frame.src = "output.html";
  const theme = document.documentElement.getAttribute("theme");
  frame.onload = () => frame.contentWindow.postMessage({ output, theme });
  if (frames.has(id)) frames.get(id).replaceWith(frame);
  else document.body.append(frame);
  frames.set(id, frame);
}

kernel.iopubMessage.connect((_, { header: { msg_type: type }, content, buffers = [] }) => {
  const { comm_id: id, data } = content;
  if (type.endsWith("display_data")) show(content.transient?.display_id ?? Symbol(), data);
  if (!type.startsWith("comm_")) return;
  if (type === "comm_close") states.delete(id);
  else if (data.state) {
    const state = structuredClone(data.state);
    put_buffers(state, data.buffer_paths, buffers);
    states.set(id, { ...states.get(id), ...state });
  }
  const message = { comm: id, data, buffers: buffers.map(copyOf), isEnd: type === "comm_close" };
  for (const frame of frames.values()) frame.contentWindow.postMessage(message);
});

addEventListener("message", ({ source, data: { height, stateOf, comm, data } }) => {
  if (height !== undefined) source.frameElement.style.height = `${height}px`;
  if (stateOf) source.postMessage({ stateOf, state: states.get(stateOf) });
  if (comm) {
    const header = { msg_id: crypto.randomUUID(), msg_type: "comm_msg", session: kernel.clientId };
    const rest = { channel: "shell", parent_header: {}, metadata: {} };
    kernel.sendShellMessage({ header, content: { comm_id: comm, data }, ...rest });
  }
});

window.run = async (code) => {
  window.reply = undefined;
  window.reply = (await kernel.requestExecute({ code, allow_stdin: true }).done).content;
};
