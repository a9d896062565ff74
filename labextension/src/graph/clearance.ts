/** Finds room for the text that Graphviz does not place: the titles of frames, and edge labels. */
import type { Box, Point, Size } from "./dot";

const SAMPLES = 12; // Points on each piece of a spline.
const CLEAR = 5; // Pixels between an edge and a title.

/** An edge as a chain of short straight lines. `curve` ends in the arrow's tip. */
export function polylineOf(curve: Point[]): Point[] {
  const points: Point[] = [];
  for (let at = 0; at + 4 < curve.length; at += 3) {
    const controls = curve.slice(at, at + 4);
    for (let sample = 0; sample <= SAMPLES; sample++) {
      const [t, u] = [sample / SAMPLES, 1 - sample / SAMPLES];
      const weights = [u ** 3, 3 * u * u * t, 3 * u * t * t, t ** 3];
      const along = (axis: 0 | 1) =>
        controls.reduce((sum, point, place) => sum + point[axis] * (weights[place] ?? 0), 0);
      points.push([along(0), along(1)]);
    }
  }
  return [...points, ...curve.slice(-1)];
}

export interface Gap {
  x: number;
  width: number;
}

/** The stretches of a horizontal band that no edge crosses, from left to right. */
export function gapsIn(band: Box, polylines: Point[][]): Gap[] {
  const [top, bottom] = [band.y, band.y + band.height];
  const crossings: { left: number; right: number }[] = [];
  for (const points of polylines) {
    points.forEach(([x1, y1], at) => {
      const [x0, y0] = points[at - 1] ?? [x1, y1];
      if (Math.max(y0, y1) < top || Math.min(y0, y1) > bottom) return;
      const xAt = (y: number, x: number) =>
        y1 === y0 ? x : x0 + ((x1 - x0) * (Math.min(Math.max(y, top), bottom) - y0)) / (y1 - y0);
      const ends = [xAt(y0, x0), xAt(y1, x1)];
      crossings.push({ left: Math.min(...ends) - CLEAR, right: Math.max(...ends) + CLEAR });
    });
  }
  const gaps: Gap[] = [];
  const end = band.x + band.width;
  let free = band.x;
  for (const { left, right } of crossings.sort((a, b) => a.left - b.left)) {
    if (left > free && free < end) gaps.push({ x: free, width: Math.min(left, end) - free });
    free = Math.max(free, right);
  }
  return free < end ? [...gaps, { x: free, width: end - free }] : gaps;
}

const overlap = (a: Box, b: Box) =>
  a.x < b.x + b.width && b.x < a.x + a.width && a.y < b.y + b.height && b.y < a.y + a.height;

/** The free spots beside the start of an edge, the right one first. */
export function spotsBeside(
  polyline: Point[],
  size: Size,
  taken: Box[],
  polylines: Point[][],
): Box[] {
  const [start] = polyline;
  if (!start) return [];
  const y = start[1] + 1;
  const xs = polyline.filter((point) => point[1] <= y + size.height).map(([x]) => x);
  const sides = [Math.max(...xs) + CLEAR + 1, Math.min(...xs) - CLEAR - 1 - size.width];
  // A label with another edge between it and its own would be read as the other's.
  const others = polylines.filter((each) => each !== polyline);
  const isNearest = (box: Box) => {
    const left = Math.min(box.x, ...xs);
    const reach = { ...box, x: left, width: Math.max(box.x + box.width, ...xs) - left };
    return (gapsIn(reach, others)[0]?.width ?? 0) >= reach.width - 1;
  };
  return sides
    .map((x) => ({ x, y, ...size }))
    .filter((box) => !taken.some((other) => overlap(box, other)) && isNearest(box));
}
