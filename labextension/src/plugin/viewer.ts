/** Opens a .tracelab file in the explorer. It needs no kernel. */
import {
  ABCWidgetFactory,
  Base64ModelFactory,
  DocumentWidget,
  type DocumentRegistry,
} from "@jupyterlab/docregistry";
import { ServerConnection, type Contents } from "@jupyterlab/services";
import { Widget } from "@lumino/widgets";
import { Unzip, UnzipInflate } from "fflate";
import { loadExplorer } from "./renderer";

const MOST_BYTES = 400 * 2 ** 20;

/** Keeps JupyterLab from downloading the whole file, tensors and all. */
export class NoContentFactory extends Base64ModelFactory {
  get name(): string {
    return "tracelab";
  }

  get fileFormat(): Contents.FileFormat {
    return null;
  }
}

/** Reads the archive only as far as the end of its manifest. */
async function readManifest(body: ReadableStream<Uint8Array>): Promise<unknown> {
  const decoder = new TextDecoder();
  let [text, isDone] = ["", false];
  const archive = new Unzip((member) => {
    if (member.name !== "trace.json") return;
    member.ondata = (error, chunk, isLast) => {
      if (error) throw error;
      text += decoder.decode(chunk, { stream: !isLast });
      isDone = isLast;
    };
    member.start();
  });
  archive.register(UnzipInflate);
  const reader = body.getReader();
  try {
    while (!isDone) {
      const { value, done } = await reader.read();
      if (done) throw new Error("it is cut short, or is not a trace file");
      archive.push(value);
      if (text.length > MOST_BYTES) throw new Error("its graph is larger than 400 MB");
    }
  } finally {
    void reader.cancel();
  }
  return JSON.parse(text);
}

export class ViewerFactory extends ABCWidgetFactory<DocumentWidget> {
  constructor(private readonly contents: Contents.IManager) {
    super({
      name: "tracelab",
      modelName: "tracelab",
      fileTypes: ["tracelab"],
      defaultFor: ["tracelab"],
      readOnly: true,
    });
  }

  protected createNewWidget(context: DocumentRegistry.Context): DocumentWidget {
    const content = new Widget();
    this.fill(content, context.path).catch((error: Error) => {
      content.node.setAttribute("role", "alert");
      content.node.style.padding = "1em";
      content.node.textContent = `tracelab cannot open ${context.path}: ${error.message}.`;
    });
    return new DocumentWidget({ content, context });
  }

  private async fill(content: Widget, path: string): Promise<void> {
    const url = await this.contents.getDownloadUrl(path);
    const response = await ServerConnection.makeRequest(url, {}, this.contents.serverSettings);
    if (!response.ok || !response.body) throw new Error(`the server answered ${response.status}`);
    const [payload, { mount }] = await Promise.all([readManifest(response.body), loadExplorer()]);
    const explorer = mount(content.node, { payload, fill: true });
    content.disposed.connect(explorer.dispose);
  }
}
