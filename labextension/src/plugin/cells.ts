/** Connects an explorer to the cells of its notebook. */
import { EditorView } from "@codemirror/view";
import type { Cell, ICodeCellModel } from "@jupyterlab/cells";
import type { NotebookPanel } from "@jupyterlab/notebook";
import type { Range } from "../graph/sources";
import type { Annotation, Host } from "../host";
import type { File } from "../schema";
import * as editor from "./editor";

export const preferences = { annotateCells: true, followCursor: true };

/** One mark shows at a time, and each cell shows the annotations of its newest trace. */
let marked: { host: NotebookHost; cell: Cell } | undefined;
const annotated = new Map<Cell, { host: NotebookHost; list: Annotation[] }>();

const textOf = (file: File) => Object.values(file.lines).join("\n").trimEnd();
const isAsItRan = (cell: Cell, file: File) =>
  cell.model.sharedModel.getSource().replaceAll("\r\n", "\n").trimEnd() === textOf(file);

/** A cell that is out of sight has no editor yet. This waits for it, and forces nothing. */
function withEditor(cell: Cell, action: (view: EditorView) => void): void {
  void cell.ready.then(() => {
    const view = (cell.editor as { editor?: EditorView } | null)?.editor;
    if (view && !cell.isDisposed) action(view);
  });
}

function drawAnnotations(cell: Cell): void {
  withEditor(cell, (view) => {
    const list = preferences.annotateCells ? (annotated.get(cell)?.list ?? []) : [];
    editor.annotate(
      view,
      list.filter(({ range }) => isAsItRan(cell, range.file)),
    );
  });
}

export function redrawAnnotations(): void {
  for (const cell of annotated.keys()) drawAnnotations(cell);
}

export class NotebookHost implements Host {
  constructor(private readonly notebook: () => NotebookPanel | undefined) {}

  /** A cell that ran before tracelab was loaded has no id on record. */
  private find(file: File): Cell | undefined {
    const cells =
      this.notebook()?.content.widgets.filter((cell) => cell.model.type === "code") ?? [];
    const hasCount = (cell: Cell) =>
      (cell.model as ICodeCellModel).executionCount === file.execution_count;
    const same = cells.filter((cell) => isAsItRan(cell, file));
    const byId = cells.find((cell) => cell.model.id === file.cell_id);
    return (
      byId ?? same.find(hasCount) ?? same[0] ?? (file.cell_id ? undefined : cells.find(hasCount))
    );
  }

  status(file: File) {
    const cell = this.find(file);
    return !cell ? "missing" : isAsItRan(cell, file) ? "same" : "edited";
  }

  mark(range: Range | undefined): void {
    if (marked && (range || marked.host === this)) {
      withEditor(marked.cell, (view) => editor.mark(view, undefined));
      marked = undefined;
    }
    const cell = range && this.find(range.file);
    if (!cell) return;
    marked = { host: this, cell };
    withEditor(cell, (view) => isAsItRan(cell, range.file) && editor.mark(view, range));
  }

  goTo(range: Range): void {
    const [notebook, cell] = [this.notebook()?.content, this.find(range.file)];
    if (!notebook || !cell) return;
    document
      .querySelector<HTMLElement>(".tl-explorer:popover-open")
      ?.dispatchEvent(new KeyboardEvent("keydown", { key: "Escape" }));
    cell.inputHidden = false;
    notebook.activeCellIndex = notebook.widgets.indexOf(cell);
    this.mark(range);
    const showLine = (view: EditorView) => {
      const [from] = editor.offsetsOf(view.state.doc, range);
      view.dispatch({ effects: EditorView.scrollIntoView(from, { y: "center" }) });
    };
    notebook.scrollToItem(notebook.activeCellIndex, "start").then(
      () => withEditor(cell, showLine),
      () => undefined, // A newer scroll took over.
    );
  }

  annotate(annotations: Annotation[]): void {
    const changed = new Set<Cell>();
    for (const [cell, { host }] of annotated)
      if (host === this && annotated.delete(cell)) changed.add(cell);
    for (const file of new Set(annotations.map(({ range }) => range.file))) {
      const cell = this.find(file);
      if (!cell) continue;
      // A cell and the code of a magic in it are two files.
      const earlier = annotated.get(cell)?.host === this ? (annotated.get(cell)?.list ?? []) : [];
      const own = annotations.filter(({ range }) => range.file === file);
      annotated.set(cell, { host: this, list: [...earlier, ...own] });
      changed.add(cell);
    }
    changed.forEach(drawAnnotations);
  }

  watch(
    files: File[],
    onCursor: (file: File, line: number, col: number) => void,
    onEdit: () => void,
  ) {
    const stops: (() => void)[] = [];
    let isWatching = true;
    for (const file of files) {
      const cell = this.find(file);
      if (!cell) continue;
      const listener = {
        onEdit,
        onCursor: (line: number, col: number) =>
          preferences.followCursor && isAsItRan(cell, file) && onCursor(file, line, col),
      };
      withEditor(cell, (view) => isWatching && stops.push(editor.listen(view, listener)));
    }
    return () => {
      isWatching = false;
      stops.forEach((stop) => stop());
    };
  }
}
