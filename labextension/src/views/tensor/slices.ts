/** Which part of a tensor the viewer shows. */
import { plural } from "../../format";

export interface Axes {
  rows?: number;
  columns?: number;
  /** The dimension whose entries stand side by side: images, channels or heads. */
  panels?: number;
}

/** For each dimension, where a part begins and how many entries it has. */
export interface Box {
  starts: number[];
  counts: number[];
}

const MOST_SIDE = 256;
const MOST_PANELS = 16;
const MOST_HEADS = 128;
const MOST_CELLS = 2 ** 18;

// What a reader wants along a heatmap's sides, most wanted first. "" is an axis without a role.
const SIDES = [
  "height width",
  "sequence",
  "features classes",
  "",
  "heads channels",
  "depth",
  "batch",
];

function rankOf(size: number, role: string | null | undefined): number {
  const parts = (role ?? "").split("*");
  const rank = SIDES.findIndex((roles) => roles.split(" ").some((each) => parts.includes(each)));
  return size > 1 && rank >= 0 ? rank : SIDES.length;
}

/**
 * The first view: queries × keys, height × width, or sequence × features, with heads or channels side
 * by side. Among equals, the innermost make the sides and the outermost the panels. Rows and
 * columns keep the tensor's own order.
 */
export function defaultAxes(shape: number[], roles: (string | null)[] = []): Axes {
  const ranked = shape
    .map((size, dim) => ({ dim, size, rank: rankOf(size, roles[dim]) }))
    .sort((a, b) => a.rank - b.rank || b.dim - a.dim);
  const [columns, rows] = ranked
    .slice(0, 2)
    .map(({ dim }) => dim)
    .sort((a, b) => b - a);
  const others = ranked.slice(2).filter(({ size }) => size > 1);
  return { rows, columns, panels: others.findLast(({ rank }) => rank === others[0]?.rank)?.dim };
}

/** Gives a dimension a role. If it had another, the two roles swap. */
export function assign(axes: Axes, role: keyof Axes, dim: number | undefined): Axes {
  const other = (Object.keys(axes) as (keyof Axes)[]).find(
    (key) => dim !== undefined && axes[key] === dim,
  );
  return { ...axes, ...(other && { [other]: axes[role] }), [role]: dim };
}

/** The first view of attention weights: the heads side by side, each as queries × keys. */
export function attentionAxes(shape: number[], roles: (string | null)[]): Axes {
  const panels = roles.includes("heads") ? roles.indexOf("heads") : shape.length - 3;
  if (panels < 0) return defaultAxes(shape, roles);
  const [columns, rows] = [...shape.keys()].filter((dim) => dim !== panels).reverse();
  return { rows, columns, panels };
}

/** How many entries of each dimension fit in one window. To hold all heads, each gets smaller. */
export function windowCounts(shape: number[], axes: Axes, hasAllPanels = false): number[] {
  const panels = Math.min(shape[axes.panels ?? -1] ?? 1, hasAllPanels ? MOST_HEADS : MOST_PANELS);
  const side = Math.min(MOST_SIDE, hasAllPanels ? Math.sqrt(MOST_CELLS / panels) : Infinity);
  const counts = shape.map((size, dim) =>
    dim === axes.rows || dim === axes.columns ? Math.min(size, Math.floor(side)) : 1,
  );
  const cells = counts.reduce((product, count) => product * count, 1);
  if (axes.panels !== undefined)
    counts[axes.panels] = Math.min(panels, Math.floor(MOST_CELLS / cells));
  return counts;
}

export const isInside = (index: number[], { starts, counts }: Box) =>
  index.every(
    (at, dim) => at >= (starts[dim] ?? 0) && at < (starts[dim] ?? 0) + (counts[dim] ?? 1),
  );

/** The start of a window that holds an element. */
export function windowAround(index: number[], shape: number[], counts: number[]): number[] {
  return index.map((at, dim) => {
    const count = counts[dim] ?? 1;
    return Math.max(Math.min(at - (count >> 1), (shape[dim] ?? 0) - count), 0);
  });
}

/** Reads `1, -2` or `[1, -2]` as Python does. Throws an error that says what is wrong. */
export function parseIndex(text: string, shape: number[]): number[] {
  const parts = text.split(/[\s,[\]()]+/).filter(Boolean);
  if (parts.length !== shape.length || !parts.every((part) => /^-?\d+$/.test(part))) {
    const last = shape.map((size) => size - 1).join(", ");
    throw new Error(`Type ${plural(shape.length, "whole number")}, such as ${last}.`);
  }
  return shape.map((size, dim) => {
    const at = Number(parts[dim]);
    if (at < -size || at >= size)
      throw new Error(`${parts[dim]} is out of range for dim ${dim}, of size ${size}.`);
    return (at + size) % size;
  });
}
