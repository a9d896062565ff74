/** The entry point: draws a document into an element. */
import { Component, render, type ComponentChildren } from "preact";
import { useEffect, useMemo, useState } from "preact/hooks";
import type { Mounted, Options } from "./contract";
import type { Doc, WatchDoc } from "./document/document";
import { unpack } from "./document/packing";
import { parseDocument } from "./document/parse";
import { checkLayout, warmUp } from "./graph/layout";
import { Kernel } from "./kernel/kernel";
import styles from "./styles";
import { Explorer } from "./views/Explorer";
import { Watch } from "./views/watch/Watch";

export { checkLayout, warmUp };

/** marimo puts each widget in a shadow root, which the page's styles do not reach. */
function addStyles(element: HTMLElement): void {
  const root = element.getRootNode();
  const home = root instanceof ShadowRoot ? root : document.head;
  const id = `tracelab-styles-${VERSION}`;
  if (!home.querySelector(`style[id="${id}"]`))
    home.append(Object.assign(document.createElement("style"), { id, textContent: styles }));
}

/** VS Code and Colab draw outputs in iframes. A whole Jupyter may be in one too, as in a window. */
const isFramed = () => self !== top && !document.getElementById("jupyter-config-data");

export function mount(element: HTMLElement, first: Options): Mounted {
  addStyles(element);
  warmUp();
  let options = first;
  const draw = () => render(<Root {...options} />, element);
  draw();
  return {
    update(changes) {
      const keys = Object.keys(changes) as (keyof Options)[];
      if (keys.every((key) => options[key] === changes[key])) return;
      options = { ...options, ...changes };
      draw();
    },
    dispose: () => render(null, element),
  };
}

function Root({ payload, channel, host, fill }: Options) {
  const kernel = useMemo(() => channel && new Kernel(channel), [channel]);
  const [doc, setDoc] = useState<Doc | WatchDoc | Error>();
  useEffect(() => {
    let isCurrent = true;
    (typeof payload === "string" ? unpack(payload) : Promise.resolve(payload))
      .then(parseDocument)
      .catch((error: Error) => error)
      .then((result) => isCurrent && setDoc(result));
    return () => void (isCurrent = false);
  }, [payload]);
  return (
    <div
      data-tracelab
      class={fill ? "tl tl-fill" : isFramed() ? "tl tl-framed" : "tl"}
      data-lm-suppress-shortcuts="true"
      onKeyDown={keepKey}
    >
      {doc instanceof Error ? (
        <Damaged error={doc} />
      ) : (
        <Boundary>
          {doc?.format === "tracelab" && <Explorer source={doc} kernel={kernel} host={host} />}
          {doc?.format === "tracelab-watch" && <Watch doc={doc} channel={channel} host={host} />}
        </Boundary>
      )}
    </div>
  );
}

/** JupyterLab would insert a cell on "b". Its shortcuts match `:focus` before they see the attribute. */
function keepKey(event: KeyboardEvent): void {
  const runsCell = event.key === "Enter" && event.shiftKey;
  if (!event.ctrlKey && !event.metaKey && !runsCell) event.stopPropagation();
}

function Damaged({ error }: { error: Error }) {
  return (
    <p class="tl-damaged" role="alert">
      tracelab cannot show this saved trace, which is damaged or too new: {error.message}. Run the
      code again to replace it.
    </p>
  );
}

class Boundary extends Component<{ children: ComponentChildren }, { error?: Error }> {
  static getDerivedStateFromError = (error: Error) => ({ error });

  render() {
    return this.state.error ? <Damaged error={this.state.error} /> : this.props.children;
  }
}
