/** A matrix as colours, with its numbers in the cells when it is small. */
import { useLayoutEffect, useRef } from "preact/hooks";
import { formatNumber } from "../../format";
import { channelsOf, diverging } from "./colours";
import type { Layout, Size } from "./layout";

type Cell = [row: number, column: number];

interface Props {
  data: Float64Array;
  columns: number;
  layout: Layout;
  /** The magnitude that gets the strongest colour. */
  limit: number;
  /** Whether its inf are those of a mask. */
  isMasked: boolean;
  cursor?: Cell;
  picked?: Cell;
  rowLabels?: string[];
  columnLabels?: string[];
  onCursor(row: number, column: number): void;
  /** A click, or Enter. */
  onPick(row: number, column: number): void;
}

export function Heatmap(props: Props) {
  const { data, columns, layout, cursor, rowLabels, columnLabels, onCursor, onPick } = props;
  const rows = data.length / columns;

  function onKeyDown(event: KeyboardEvent) {
    const by = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[
      event.key
    ];
    if (event.key === "Enter" && cursor) onPick(...cursor);
    if (!by) return;
    const [row = 0, column = 0] = cursor?.map((at, axis) => at + (by[axis] ?? 0)) ?? [];
    onCursor(Math.min(Math.max(row, 0), rows - 1), Math.min(Math.max(column, 0), columns - 1));
    event.preventDefault();
  }

  const heatmap = (
    <div
      class="tl-heatmap"
      tabIndex={0}
      role="group"
      aria-label={`${rows} by ${columns} values`}
      onKeyDown={onKeyDown}
    >
      {layout.cell && !layout.hasNumbers ? (
        <Painted {...props} cell={layout.cell} />
      ) : (
        <Numbered {...props} />
      )}
    </div>
  );
  if (!rowLabels && !columnLabels) return heatmap;
  return (
    <div class="tl-labelled">
      <span />
      <Labels labels={columnLabels} direction="columns" />
      <Labels labels={rowLabels} direction="rows" />
      {heatmap}
    </div>
  );
}

function Labels({ labels = [], direction }: { labels?: string[]; direction: string }) {
  return (
    <div class={`tl-labels tl-labels-${direction}`} data-labels={direction}>
      {labels.map((label) => (
        <span title={label}>{label}</span>
      ))}
    </div>
  );
}

function Numbered({ data, columns, layout: { cell }, limit, isMasked, ...pointing }: Props) {
  return (
    <div
      class={cell ? "tl-cells tl-tight" : "tl-cells"}
      style={{
        gridTemplateColumns: `repeat(${columns}, ${cell ? `${cell.width}px` : "1fr"})`,
        gridAutoRows: cell && `${cell.height}px`,
      }}
    >
      {Array.from(data, (number, at) => {
        const [row, column] = [Math.floor(at / columns), at % columns];
        const marks = MARKS.filter((mark) => pointing[mark]?.join() === [row, column].join());
        return (
          <span
            class={marks.map((mark) => `tl-${mark}`).join(" ")}
            style={{
              background: diverging(number, limit, isMasked),
              color: Number.isNaN(number) ? "white" : "black",
            }}
            onPointerEnter={() => pointing.onCursor(row, column)}
            onClick={() => pointing.onPick(row, column)}
          >
            {formatNumber(number, cell ? 2 : 3)}
          </span>
        );
      })}
    </div>
  );
}

const MARKS = ["cursor", "picked"] as const;

function Painted({ data, columns, cell, limit, isMasked, ...pointing }: Props & { cell: Size }) {
  const canvas = useRef<HTMLCanvasElement>(null);
  const pointed = useRef<Cell>();
  const rows = data.length / columns;
  const [width, height] = [Math.ceil(cell.width), Math.ceil(cell.height)];

  // A click's coordinates are rounded, and the pointer's are not. So a click takes this cell.
  function point({ clientX, clientY, currentTarget }: PointerEvent) {
    const box = (currentTarget as Element).getBoundingClientRect();
    const among = (count: number, share: number) =>
      Math.min(Math.max(Math.floor(share * count), 0), count - 1);
    pointed.current = [
      among(rows, (clientY - box.top) / box.height),
      among(columns, (clientX - box.left) / box.width),
    ];
    pointing.onCursor(...pointed.current);
  }

  useLayoutEffect(() => {
    const paint = canvas.current?.getContext("2d");
    if (!paint) return;
    const image = new ImageData(columns, rows);
    const odd: number[] = [];
    image.data.fill(255);
    data.forEach((number, at) => {
      image.data.set(channelsOf(number, limit, isMasked), 4 * at);
      if (!isMasked && !Number.isFinite(number)) odd.push(at);
    });
    paint.putImageData(image, 0, 0);
    paint.imageSmoothingEnabled = false;
    paint.drawImage(paint.canvas, 0, 0, columns, rows, 0, 0, columns * width, rows * height);
    // One NaN among thousands of pixels would be missed, so the first few get a larger sign.
    for (const at of odd.slice(0, 200)) {
      const [number, row, column] = [data[at], Math.floor(at / columns), at % columns];
      const [left, top] = [(column + 0.5) * width - 3, (row + 0.5) * height - 3];
      paint.strokeStyle = Number.isNaN(number) && width > 6 ? "white" : "black";
      if (Number.isNaN(number)) paint.stroke(new Path2D(`M${left} ${top}l6 6m0 -6l-6 6`));
      else if (width > 6) paint.strokeRect(left, top, 6, 6);
    }
  }, [data.buffer, data.byteOffset, columns, width, height, limit]);
  return (
    <>
      <canvas
        ref={canvas}
        width={columns * width}
        height={rows * height}
        style={{ width: columns * cell.width, height: rows * cell.height }}
        onPointerMove={point}
        onPointerDown={point}
        onClick={() => pointed.current && pointing.onPick(...pointed.current)}
      />
      {MARKS.map((mark) => {
        const at = pointing[mark];
        const place = at && { top: at[0] * cell.height, left: at[1] * cell.width, ...cell };
        return place && <span class={`tl-${mark}`} style={place} />;
      })}
    </>
  );
}
