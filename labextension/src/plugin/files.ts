/** Opens a source file in JupyterLab's editor, at a traced expression. */
import type { JupyterFrontEnd } from "@jupyterlab/application";
import { PageConfig, PathExt } from "@jupyterlab/coreutils";
import type { EditorView } from "@codemirror/view";
import type { IDocumentWidget } from "@jupyterlab/docregistry";
import type { Widget } from "@lumino/widgets";
import type { Range } from "../document/ranges";
import { relocated } from "./relocation";
import { offsetsOf } from "./editor";

type EditorWidget = IDocumentWidget<Widget & { editor?: { editor?: EditorView } }>;

const HOME = /^(\/root|\/home\/[^/]+|\/Users\/[^/]+|[A-Za-z]:\/Users\/[^/]+)(?=\/)/;

/** The server's path for a file of the kernel, or undefined if it lies outside the server's root. */
export function serverPathOf(name: string, notebookPath: string): string | undefined {
  const path = name.replaceAll("\\", "/");
  if (path.startsWith("<")) return undefined;
  const root = `${PageConfig.getOption("serverRoot").replaceAll("\\", "/").replace(/\/$/, "")}/`;
  const found = /^(\/|[A-Za-z]:)/.test(path)
    ? [path, path.replace(HOME, "~")].find((each) => each.startsWith(root))?.slice(root.length)
    : PathExt.join(PathExt.dirname(notebookPath), path);
  // The server serves no hidden folder, such as `.venv`.
  return found?.split("/").some((part) => part.startsWith(".")) ? undefined : found;
}

/** It selects the expression where that stands now, or else nothing. */
export async function openFile(app: JupyterFrontEnd, path: string, range: Range): Promise<void> {
  const opened = await app.commands.execute("docmanager:open", { path, factory: "Editor" });
  const widget = opened as EditorWidget | undefined;
  await widget?.context.ready;
  await widget?.revealed;
  const view = widget?.content.editor?.editor;
  if (!view) return;
  const now = relocated(range, view.state.doc.toJSON());
  const [anchor, head] = offsetsOf(view.state.doc, now ?? { ...range, col: 0 });
  view.dispatch({ selection: { anchor, head: now ? head : anchor }, scrollIntoView: true });
  view.focus();
  if (!now) {
    const message = `${PathExt.basename(path)} was edited, and the line that ran was not found.`;
    await app.commands.execute("apputils:notify", { message, options: { autoClose: 6000 } });
  }
}
