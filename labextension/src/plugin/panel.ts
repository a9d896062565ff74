/** The side panel. It shows the trace of one cell, and follows that cell when it runs again. */
import type { JupyterFrontEnd } from "@jupyterlab/application";
import type { ICodeCellModel } from "@jupyterlab/cells";
import type { NotebookPanel } from "@jupyterlab/notebook";
import { Panel, Widget } from "@lumino/widgets";
import { MIME, type Snapshot } from "../kernel/transport";
import { NotebookHost } from "./host";
import { ExplorerWidget } from "./renderer";

export class SidePanel extends Panel {
  private readonly explorer = new ExplorerWidget(true);
  private readonly heading = document.createElement("span");

  /** `place` says which of the cell's traces to show. */
  constructor(
    app: JupyterFrontEnd,
    private readonly notebook: NotebookPanel,
    private readonly cellId: string,
    private readonly place: number,
  ) {
    super();
    this.id = "tracelab-side-panel";
    Object.assign(this.title, { label: "tracelab", caption: "tracelab explorer" });
    this.node.style.cssText =
      "display:flex;flex-direction:column;min-width:460px;background:var(--jp-layout-color0)";
    this.explorer.node.style.cssText = "flex:1;min-height:0";
    this.addWidget(this.makeHeader());
    this.addWidget(this.explorer);
    // The output in the cell annotates the notebook, so the panel ranks below every output.
    this.explorer.setHost(new NotebookHost(app, notebook, () => -1));
    // Lumino drops these connections when the panel is disposed.
    notebook.disposed.connect(this.dispose, this);
    notebook.context.pathChanged.connect(this.follow, this);
    notebook.model?.contentChanged.connect(this.follow, this);
    this.follow();
  }

  private makeHeader(): Widget {
    const header = new Widget();
    header.node.style.cssText =
      "display:flex;justify-content:space-between;align-items:center;gap:8px;padding:4px 10px;" +
      "color:var(--jp-ui-font-color1);font-size:var(--jp-ui-font-size1)";
    const close = Object.assign(document.createElement("button"), {
      className: "jp-mod-styled",
      textContent: "Close panel",
      onclick: () => this.dispose(),
    });
    close.style.cssText = "height:22px;line-height:1;cursor:pointer";
    this.heading.setAttribute("role", "status");
    header.node.append(this.heading, close);
    return header;
  }

  private follow(): void {
    const cell = [...(this.notebook.model?.cells ?? [])].find(({ id }) => id === this.cellId);
    const outputs = (cell as ICodeCellModel | undefined)?.outputs;
    const snapshots = Array.from({ length: outputs?.length ?? 0 }, (_, at) => outputs?.get(at))
      .map((output) => output?.data[MIME] as Snapshot | undefined)
      .filter((snapshot) => snapshot !== undefined);
    const snapshot = snapshots[this.place] ?? snapshots.at(-1);
    const state = snapshot ? "" : cell ? ": the cell shows no trace now" : ": the cell is gone";
    this.heading.textContent = `${this.notebook.context.path}${state}`;
    if (!snapshot) this.explorer.clear();
    else if (
      snapshot.payload !== this.explorer.snapshot.payload ||
      snapshot.key !== this.explorer.snapshot.key
    )
      void this.explorer.draw(snapshot);
  }
}
