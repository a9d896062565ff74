/** What the user has opened and folded, and the picture that comes of it. */
import type { Node } from "../document/document";

export interface View {
  open: ReadonlySet<string>;
  /** For each repeat, the iteration that it shows. */
  iterations: ReadonlyMap<string, number>;
  /** Of these, neighbours share one box, and one that is open goes without its frame. */
  folded: ReadonlySet<string>;
  /** Each box has a row of its own, which trades height for width. */
  isColumn: boolean;
  /** A box prints a tensor that has no more elements than this. */
  mostNumbers: number;
  hideMinor: boolean;
  showIdle: boolean;
}

export interface Item {
  id: string;
  node: Node;
  parent: Item | undefined;
  isFrame: boolean;
  /** For the stand-in of a repeat's hidden iterations: the one that a click goes to. */
  ghost?: { repeat: string; iteration: number };
  /** For a fold: what it stands for. */
  members?: Item[];
  /** Edges too long to draw, as the names of what they carry. */
  stubs: string[];
}

export interface Edge {
  from: Item;
  to: Item;
  /** Null for an edge that only says what ran next. */
  value: number | null;
  /** What else goes between the same two boxes. */
  others?: number[];
  isStub: boolean;
  /** Whether it passes a row of boxes on its way. */
  isLong?: boolean;
}

export interface Picture {
  items: Item[];
  edges: Edge[];
  /** Whether an open node has bookkeeping in it that feeds nothing. */
  hasIdle: boolean;
  isColumn: boolean;
  /** The length of its longest chain of boxes. */
  rows: number;
}
