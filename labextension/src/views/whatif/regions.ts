/** The parts of a tensor that an edit can be limited to. */
import type { Axes, Box } from "../tensor/slices";

export interface Region extends Box {
  name: string;
}

export const WHOLE: Region = { name: "the whole tensor", starts: [], counts: [] };
const BY_ROLE = {
  heads: "this head, in every sample",
  channels: "this channel, in every sample",
  sequence: "this position, in every sample",
  batch: "this sample",
};

/** The window, those around a picked element, and the whole. The first is the likeliest. */
export function regionsOf(
  shape: number[],
  roles: (string | null)[],
  { starts, counts, axes }: Box & { axes: Axes },
  picked?: number[],
): Region[] {
  const isPart = counts.some((count, dim) => count !== shape[dim]);
  const inView = isPart ? [{ name: "the slice in view", starts, counts }] : [];
  if (!picked) return [WHOLE, ...inView];
  const region = (name: string, isWhole: (dim: number) => boolean) => ({
    name,
    starts: shape.map((_, dim) => (isWhole(dim) ? 0 : (picked[dim] ?? 0))),
    counts: shape.map((size, dim) => (isWhole(dim) ? size : 1)),
  });
  const around = (name: string, ...whole: (number | undefined)[]) =>
    region(`the clicked ${name}`, (dim) => whole.includes(dim));
  // Where two axes have one role, as queries and keys do, the role names neither.
  const along = (role: keyof typeof BY_ROLE) =>
    roles.filter((each) => each === role).length === 1
      ? [region(BY_ROLE[role], (dim) => roles[dim] !== role)]
      : [];
  return [
    ...along("heads"),
    ...(axes.panels === undefined ? [] : [around("panel", axes.rows, axes.columns)]),
    ...(axes.rows === undefined ? [] : [around("row", axes.columns), around("column", axes.rows)]),
    around("element"),
    ...(["channels", "sequence", "batch"] as const).flatMap(along),
    ...inView,
    WHOLE,
  ];
}

/** For heads that are tensors of their own: the regions that lie within one, by its own index. */
export function withinOneHead(regions: Region[], heads: number, head?: number): Region[] {
  return regions
    .filter(({ starts, counts }) => counts[heads] === 1 && starts[heads] === head)
    .map(({ name, starts, counts }) => ({
      name,
      starts: starts.toSpliced(heads, 1),
      counts: counts.toSpliced(heads, 1),
    }));
}
