/** A window of a tensor as heatmaps side by side, with the number under the cursor. */
import type { RefObject } from "preact";
import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { formatNumber } from "../../format";
import { Heatmap } from "./Heatmap";
import { MOST_LABELS, fittedLayout, roomyLayout, type Size } from "./layout";
import { isInside, type Axes, type Box } from "./slices";

const PADDING = 6;

export interface Window extends Box {
  data: Float64Array;
  axes: Axes;
}

/** The shortest text that reads back as the very same number. */
function exactly(number: number, isSingle: boolean): string {
  if (!Number.isFinite(number)) return formatNumber(number);
  for (let digits = 1; isSingle && !Number.isInteger(number) && digits < 10; digits++) {
    if (Math.fround(Number(number.toPrecision(digits))) === number)
      return number.toPrecision(digits);
  }
  return String(number);
}

interface PanelProps {
  window: Window;
  limit: number;
  /** Gives each panel a limit of its own. */
  ownLimit?: (data: Float64Array) => number;
  isSingle: boolean;
  isMasked: boolean;
  /** Whether all panels must be in sight. */
  isFitted: boolean;
  cursor?: number[];
  picked?: number[];
  /** What each dimension is called. */
  names: string[];
  /** For each dimension, the names of its entries, if it has any. */
  labels: (string[] | undefined)[];
  onCursor(index: number[]): void;
  onPick(index: number[]): void;
  /** Asks to see one panel alone. */
  onEnlarge(place: number): void;
}

export function Panels({ window, limit, ownLimit, cursor, picked, labels, ...props }: PanelProps) {
  const { data, starts, counts, axes } = window;
  const dims = [axes.panels, axes.rows, axes.columns];
  const [panels = 1, rows = 1, columns = 1] = dims.map((dim) => counts[dim ?? -1]);
  const element = useRef<HTMLDivElement>(null);
  const area = useArea(element);
  const parts = useMemo(
    () =>
      Array.from({ length: panels }, (_, at) => {
        const part = data.subarray(at * rows * columns, (at + 1) * rows * columns);
        return { data: part, limit: ownLimit?.(part) ?? limit };
      }),
    [data, limit, ownLimit],
  );
  useLayoutEffect(() => bringIntoSight(element.current), [picked, data]);

  const indexAt = (offsets: number[]) =>
    starts.map((start, dim) => start + (offsets[dims.indexOf(dim)] ?? 0));
  /** An element's row and column, if it lies in this panel. */
  function cellIn(panel: number, index?: number[]): [number, number] | undefined {
    if (!index || !isInside(index, window)) return undefined;
    const [at, row = 0, column = 0] = dims.map(
      (dim = -1) => (index[dim] ?? 0) - (starts[dim] ?? 0),
    );
    return at === panel ? [row, column] : undefined;
  }
  const under = parts.flatMap((part, at) => {
    const cell = cellIn(at, cursor);
    return (cell && part.data[cell[0] * columns + cell[1]]) ?? [];
  })[0];
  const shownLabels = (dim = -1) =>
    labels[dim]?.slice(starts[dim], (starts[dim] ?? 0) + (counts[dim] ?? 1));
  // Where there are too many, only the readout has them.
  const [rowLabels, columnLabels] = [axes.rows, axes.columns].map((dim = -1) =>
    (counts[dim] ?? 0) <= MOST_LABELS ? shownLabels(dim) : undefined,
  );
  const longest = (words: string[] = []) => Math.max(0, ...words.map((word) => word.length));
  const sides = { rowLabel: longest(rowLabels), columnLabel: longest(columnLabels) };
  const grid = { panels, rows, columns, ...sides };
  const layout = props.isFitted ? fittedLayout(grid, area) : roomyLayout(grid);
  const { across, hasLabels } = layout;
  const words = cursor?.flatMap((at, dim) => labels[dim]?.[at] ?? []) ?? [];
  return (
    <>
      <code class="tl-readout" aria-live="polite" data-readout>
        {under === undefined
          ? "Point at a cell, or use the arrow keys, for its exact value."
          : `[${cursor?.join(", ")}] = ${exactly(under, props.isSingle)}`}
        {under !== undefined &&
          words.length > 0 &&
          `   ${words.map((word) => JSON.stringify(word)).join(" → ")}`}
      </code>
      <div
        ref={element}
        class={across ? "tl-panels tl-fitted" : "tl-panels"}
        style={{ "--across": across, "--width": `${columns * (layout.cell?.width ?? 0)}px` }}
      >
        {parts.map((part, at) => {
          const place = (starts[axes.panels ?? -1] ?? 0) + at;
          const name = `${props.names[axes.panels ?? -1]} = ${place}`;
          const isNarrow = across && columns * (layout.cell?.width ?? 0) < 7 * name.length;
          return (
            <figure>
              <Heatmap
                {...part}
                columns={columns}
                layout={layout}
                isMasked={props.isMasked}
                cursor={cellIn(at, cursor)}
                picked={cellIn(at, picked)}
                rowLabels={hasLabels && !(across && at % across) ? rowLabels : undefined}
                columnLabels={hasLabels && at < (across ?? panels) ? columnLabels : undefined}
                onCursor={(...cell) => props.onCursor(indexAt([at, ...cell]))}
                onPick={(...cell) => props.onPick(indexAt([at, ...cell]))}
              />
              {axes.panels !== undefined && (
                <figcaption>
                  <button
                    class="tl-link"
                    title={`Show ${name} alone`}
                    onClick={() => props.onEnlarge(place)}
                  >
                    {isNarrow ? place : name}
                  </button>
                  {labels[axes.panels] && ` ${shownLabels(axes.panels)?.[at]}`}
                  {ownLimit && ` ±${formatNumber(part.limit, 3)}`}
                </figcaption>
              )}
            </figure>
          );
        })}
      </div>
    </>
  );
}

/** The room inside an element's padding, whether or not it has scroll bars. */
function useArea(element: RefObject<HTMLElement>): Size {
  const [area, setArea] = useState({ width: 0, height: 0 });
  useLayoutEffect(() => {
    const panels = element.current;
    if (!panels) return;
    const measure = () =>
      setArea({ width: panels.offsetWidth - PADDING, height: panels.offsetHeight - PADDING });
    const observer = new ResizeObserver(measure);
    observer.observe(panels);
    measure();
    return () => observer.disconnect();
  }, []);
  return area;
}

/** Scrolls to the picked cell if it is out of sight. `scrollIntoView` would move the notebook too. */
function bringIntoSight(panels: HTMLElement | null): void {
  const cell = panels?.querySelector(".tl-picked")?.getBoundingClientRect();
  if (!panels || !cell) return;
  const box = panels.getBoundingClientRect();
  if (cell.bottom < box.top || cell.top > box.top + panels.clientHeight)
    panels.scrollTop += cell.top - box.top - panels.clientHeight / 2;
  if (cell.right < box.left || cell.left > box.left + panels.clientWidth)
    panels.scrollLeft += cell.left - box.left - panels.clientWidth / 2;
}
