/** Draws a cell's output from its snapshot, and goes live whenever its widget exists. */
import type { JupyterFrontEnd } from "@jupyterlab/application";
import type { CodeCell } from "@jupyterlab/cells";
import { NotebookPanel } from "@jupyterlab/notebook";
import type { IRenderMime } from "@jupyterlab/rendermime";
import { Widget } from "@lumino/widgets";
import type { Mounted } from "../contract";
import type { Host } from "../host";
import { MIME, follow, newerForms, registry, type Snapshot } from "../kernel/transport";
import { NotebookHost } from "./host";

export const loadExplorer = () => import("../mount");

/** An explorer that follows the live widget of its snapshot. Another key starts it afresh. */
export class ExplorerWidget extends Widget {
  snapshot: Snapshot = {};
  private explorer?: Mounted;
  private stopFollowing?: () => void;
  private host?: Host;

  constructor(private readonly fill = false) {
    super();
  }

  setHost(host: Host): void {
    this.host = host;
    this.explorer?.update({ host });
  }

  async draw(snapshot: Snapshot): Promise<void> {
    if (snapshot.key !== this.snapshot.key) this.clear();
    this.snapshot = snapshot;
    const { mount } = await loadExplorer();
    if (this.isDisposed || this.snapshot !== snapshot) return;
    const payload = String(snapshot.payload);
    this.explorer ??= mount(this.node, { payload, host: this.host, fill: this.fill });
    this.stopFollowing?.();
    this.stopFollowing = follow(snapshot, this.explorer);
  }

  clear(): void {
    this.stopFollowing?.();
    this.explorer?.dispose();
    this.explorer = this.stopFollowing = undefined;
    this.snapshot = {};
  }

  dispose(): void {
    this.clear();
    super.dispose();
  }
}

/** The outputs that exist now, oldest first. */
export const outputs = new Set<OutputWidget>();

export class OutputWidget extends ExplorerWidget implements IRenderMime.IRenderer {
  notebook?: NotebookPanel;
  cell?: CodeCell;
  private model?: IRenderMime.IMimeModel;

  constructor(private readonly app: JupyterFrontEnd) {
    super();
    outputs.add(this);
  }

  async renderModel(model: IRenderMime.IMimeModel): Promise<void> {
    this.model = model;
    await this.draw(Object(model.data[MIME]));
    this.findNotebook();
  }

  /** When a notebook opens, its outputs are drawn before they have their place in it. */
  protected onAfterAttach(): void {
    this.findNotebook();
  }

  private findNotebook(): void {
    const around: Widget[] = [];
    for (let widget = this.parent; widget; widget = widget.parent) around.push(widget);
    const notebook = around.find((widget) => widget instanceof NotebookPanel);
    if (!notebook || this.notebook) return;
    this.notebook = notebook;
    this.cell = notebook.content.widgets.find((cell) => around.includes(cell)) as CodeCell;
    // A cell that is still running has no count yet, and is the newest.
    const count = () => this.cell?.model?.executionCount ?? Number.MAX_SAFE_INTEGER;
    this.setHost(new NotebookHost(this.app, notebook, count));
  }

  /** A reloaded page no longer gets the kernel's updates to an output, but its widget does. */
  renewSnapshot(): void {
    const forms = this.model && newerForms(Object(this.model.data[MIME]));
    if (forms) this.model?.setData({ data: { ...this.model.data, ...forms } });
  }

  /** A restart closes no comm, so the widget would wait for ever. */
  disconnect(): void {
    registry.connections.get(String(this.snapshot.key))?.close();
  }

  dispose(): void {
    outputs.delete(this);
    super.dispose();
  }
}
