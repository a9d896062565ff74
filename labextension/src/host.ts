/** What the explorer asks of the notebook around it. Without the extension there is none. */
import type { Range } from "./graph/sources";
import type { File } from "./schema";

export interface Annotation {
  range: Range;
  kind: "shape" | "error" | "warning";
  text: string;
}

export interface Host {
  status(file: File): "same" | "edited" | "missing";
  /** Marks a range in its cell, and scrolls nothing. */
  mark(range: Range | undefined): void;
  goTo(range: Range): void;
  annotate(annotations: Annotation[]): void;
  /** Reports the cursor in these cells, and edits to them, until the returned function is called. */
  watch(
    files: File[],
    onCursor: (file: File, line: number, col: number) => void,
    onEdit: () => void,
  ): () => void;
}
