/** A line through points, in a drawing whose y runs from 0 at the top to 1. */

export interface Point {
  x: number;
  /** From 0 at the bottom to 1. A point without it leaves a gap. */
  y?: number;
}

interface Props {
  points: Point[];
  class?: string;
  opacity?: number;
}

/** A point between two gaps gets a dot, since no line would show it. */
export function Line({ points, class: name = "", opacity = 1 }: Props) {
  const isDrawn = (at: number) => points[at]?.y !== undefined;
  let [line, dots] = ["", ""];
  points.forEach(({ x, y }, at) => {
    if (y === undefined) return;
    if (isDrawn(at - 1) || isDrawn(at + 1)) line += `${isDrawn(at - 1) ? "L" : "M"}${x} ${1 - y}`;
    else dots += `M${x} ${1 - y}h0`;
  });
  return (
    <g class={`tl-line ${name}`} style={{ opacity }}>
      <path d={line} />
      {dots && <path class="tl-dots" d={dots} />}
    </g>
  );
}
