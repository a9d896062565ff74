/** Shift+Enter puts the next cell in the middle of the screen, and so hides an explorer's verdict. */
import type { Cell, CodeCell } from "@jupyterlab/cells";
import { NotebookActions } from "@jupyterlab/notebook";
import { outputs } from "./renderer";

const DRAWN = 200; // Pixels. Until it is drawn, an explorer is one line high.
const topOf = (element: HTMLElement) => element.getBoundingClientRect().top;

/** Scrolls to an explorer that ends a cell's output, unless the user has gone on meanwhile. */
export function landOnExplorers(): void {
  let awaited: Cell | undefined;
  NotebookActions.executionScheduled.connect((_, { cell }) => (awaited = cell));
  for (const type of ["wheel", "pointerdown", "keydown"])
    document.addEventListener(type, () => (awaited = undefined), { capture: true, passive: true });

  NotebookActions.executed.connect((_, { notebook, cell }) => {
    const last = cell.model.type === "code" ? (cell as CodeCell).outputArea.widgets.at(-1) : null;
    const output = [...outputs].find(({ node }) => last?.node.contains(node));
    if (!output) return;
    const observer = new ResizeObserver(() => {
      if (output.node.offsetHeight < DRAWN) return;
      observer.disconnect();
      const isNext = notebook.activeCellIndex === notebook.widgets.indexOf(cell) + 1;
      const block = topOf(output.node) < topOf(notebook.node) ? "start" : "nearest";
      if (cell === awaited && isNext) output.node.scrollIntoView({ block });
    });
    observer.observe(output.node);
  });
}
