/** Draws a cell's output from its snapshot, and goes live whenever its widget exists. */
import { NotebookPanel } from "@jupyterlab/notebook";
import type { IRenderMime } from "@jupyterlab/rendermime";
import { Widget } from "@lumino/widgets";
import type { Mounted } from "../mount";
import { follow, registry } from "../transport";
import { NotebookHost } from "./cells";

export const MIME = "application/vnd.tracelab+json";
export const loadExplorer = () => import("../mount");

/** The outputs that exist now, oldest first. */
export const outputs = new Set<ExplorerWidget>();

export class ExplorerWidget extends Widget implements IRenderMime.IRenderer {
  data: { key?: unknown; payload?: unknown } = {};
  private explorer?: Mounted;
  private stopFollowing?: () => void;

  /** With `owner`, it stands in a panel of its own and takes all of it. */
  constructor(private readonly owner?: NotebookPanel) {
    super();
    if (!owner) outputs.add(this);
  }

  get notebook(): NotebookPanel | undefined {
    let widget = this.parent;
    while (widget && !(widget instanceof NotebookPanel)) widget = widget.parent;
    return this.owner ?? widget ?? undefined;
  }

  renderModel(model: IRenderMime.IMimeModel): Promise<void> {
    return this.draw(Object(model.data[MIME]));
  }

  async draw(data: ExplorerWidget["data"]): Promise<void> {
    this.data = data;
    const { mount } = await loadExplorer();
    if (this.isDisposed) return;
    const payload = String(data.payload);
    const host = new NotebookHost(() => this.notebook);
    if (this.explorer) this.explorer.update({ payload });
    else this.explorer = mount(this.node, { payload, host, fill: Boolean(this.owner) });
    this.stopFollowing?.();
    this.stopFollowing = follow(String(data.key), this.explorer);
  }

  /** A restart closes no comm, so the widget would wait for ever. */
  disconnect(): void {
    registry.connections.get(String(this.data.key))?.close();
  }

  dispose(): void {
    outputs.delete(this);
    this.stopFollowing?.();
    this.explorer?.dispose();
    super.dispose();
  }
}
