/** Which part of a tensor the viewer shows. */

export interface Axes {
  rows?: number;
  columns?: number;
  /** The dimension whose entries stand side by side: images, channels or heads. */
  panels?: number;
}

const MOST_SIDE = 256;
const MOST_PANELS = 16;
const MOST_CELLS = 2 ** 18;

export function defaultAxes(shape: number[]): Axes {
  const rank = shape.length;
  const leading = shape.slice(0, -2).flatMap((size, dim) => (size > 1 ? dim : []));
  const isImageBatch = rank === 4 && (shape[1] === 1 || shape[1] === 3) && shape[0] !== 1;
  return {
    rows: rank > 1 ? rank - 2 : undefined,
    columns: rank > 0 ? rank - 1 : undefined,
    panels: isImageBatch ? 0 : leading.at(-1),
  };
}

/** Gives a dimension a role. If it had another, the two roles swap. */
export function assign(axes: Axes, role: keyof Axes, dim: number | undefined): Axes {
  const other = (Object.keys(axes) as (keyof Axes)[]).find(
    (key) => dim !== undefined && axes[key] === dim,
  );
  return { ...axes, ...(other && { [other]: axes[role] }), [role]: dim };
}

/** How many entries of each dimension fit in one window. */
export function windowCounts(shape: number[], { rows, columns, panels }: Axes): number[] {
  const counts = shape.map((size, dim) =>
    dim === rows || dim === columns ? Math.min(size, MOST_SIDE) : 1,
  );
  const cells = counts.reduce((product, count) => product * count, 1);
  if (panels !== undefined)
    counts[panels] = Math.min(shape[panels] ?? 1, MOST_PANELS, Math.floor(MOST_CELLS / cells));
  return counts;
}

/** The start of a window that holds an element. */
export function windowAround(index: number[], shape: number[], counts: number[]): number[] {
  return index.map((at, dim) => {
    const count = counts[dim] ?? 1;
    return Math.max(Math.min(at - (count >> 1), (shape[dim] ?? 0) - count), 0);
  });
}

/**
 * For each dimension, the labels if it runs over the positions. Only its size tells, and a batch or
 * the heads may have that size too. So of several, those count where positions usually are.
 */
export function labelsOf(shape: number[], labels: string[]): (string[] | undefined)[] {
  const fitting = shape.flatMap((size, dim) => (size === labels.length ? dim : []));
  const usual = fitting.filter((dim) => dim >= shape.length - 2);
  const dims = usual.length ? usual : fitting.slice(-1);
  return shape.map((_, dim) => (dims.includes(dim) ? labels : undefined));
}

/** The parts that an edit can be limited to: the window, and those around a clicked element. */
export function regionsOf(
  shape: number[],
  { starts, counts, axes }: { starts: number[]; counts: number[]; axes: Axes },
  picked?: number[],
) {
  const around = (name: string, ...whole: (number | undefined)[]) => ({
    name: `the clicked ${name}`,
    starts: shape.map((_, dim) => (whole.includes(dim) ? 0 : (picked?.[dim] ?? 0))),
    counts: shape.map((size, dim) => (whole.includes(dim) ? size : 1)),
  });
  const isPart = counts.some((count, dim) => count !== shape[dim]);
  return [
    ...(isPart ? [{ name: "the slice in view", starts, counts }] : []),
    ...(picked && axes.panels !== undefined ? [around("panel", axes.rows, axes.columns)] : []),
    ...(picked && axes.rows !== undefined
      ? [around("row", axes.columns), around("column", axes.rows)]
      : []),
    ...(picked ? [around("element")] : []),
  ];
}
