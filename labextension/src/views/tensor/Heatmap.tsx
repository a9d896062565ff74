/** A matrix as colours, with its numbers in the cells when it is small. */
import { useLayoutEffect, useRef } from "preact/hooks";
import { formatNumber } from "../../format";
import { diverging } from "./colours";

const MOST_ROWS = 16;
const MOST_COLUMNS = 10;
const MOST_LABELS = 48;
const LABEL_PIXELS = 12;

interface Props {
  data: Float64Array;
  columns: number;
  /** The longest side, in pixels. */
  room: number;
  /** The magnitude that gets the strongest colour. */
  limit: number;
  cursor?: [number, number];
  rowLabels?: string[];
  columnLabels?: string[];
  onCursor(row: number, column: number): void;
  /** A click, or Enter. */
  onPick(row: number, column: number): void;
}

export function Heatmap(props: Props) {
  const { data, columns, limit, cursor, rowLabels, columnLabels, onCursor, onPick } = props;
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
      {rows > MOST_ROWS || columns > MOST_COLUMNS ? (
        <Painted {...props} />
      ) : (
        <div class="tl-cells" style={{ gridTemplateColumns: `repeat(${columns}, 1fr)` }}>
          {Array.from(data, (number, at) => {
            const [row, column] = [Math.floor(at / columns), at % columns];
            return (
              <span
                class={cursor?.[0] === row && cursor[1] === column ? "tl-cursor" : ""}
                style={{
                  background: diverging(number, limit),
                  color: Number.isNaN(number) ? "white" : "black",
                }}
                onPointerEnter={() => onCursor(row, column)}
                onClick={() => onPick(row, column)}
              >
                {formatNumber(number, 3)}
              </span>
            );
          })}
        </div>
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

/** The names along one side. Where there are too many, only the cursor's readout has them. */
function Labels({ labels = [], direction }: { labels?: string[]; direction: string }) {
  return (
    <div class={`tl-labels tl-labels-${direction}`} data-labels={direction}>
      {labels.length <= MOST_LABELS && labels.map((label) => <span title={label}>{label}</span>)}
    </div>
  );
}

const roomFor = (labels?: string[]) => (labels && labels.length <= MOST_LABELS ? LABEL_PIXELS : 0);

function Painted({ data, columns, room, limit, cursor, onCursor, onPick, ...labels }: Props) {
  const canvas = useRef<HTMLCanvasElement>(null);
  const rows = data.length / columns;
  const side = Math.max(Math.min(Math.floor(room / Math.max(rows, columns)), 28), 1);
  const [width, height] = [
    Math.max(side, Math.floor(24 / columns), 2 * Number(rows < 64), roomFor(labels.columnLabels)),
    Math.max(side, Math.min(Math.floor(128 / rows), 16), roomFor(labels.rowLabels)),
  ];
  const cellAt = ({ offsetX, offsetY }: MouseEvent): [number, number] => [
    Math.min(Math.floor(offsetY / height), rows - 1),
    Math.min(Math.floor(offsetX / width), columns - 1),
  ];
  useLayoutEffect(() => {
    const paint = canvas.current?.getContext("2d");
    if (!paint) return;
    const cells = Array.from(data, (number, at) => ({
      number,
      x: (at % columns) * width,
      y: Math.floor(at / columns) * height,
    }));
    for (const { number, x, y } of cells) {
      paint.fillStyle = diverging(number, limit);
      paint.fillRect(x, y, width, height);
    }
    // One NaN among thousands of pixels would be missed, so the first few get a larger sign.
    for (const { number, x, y } of cells
      .filter(({ number }) => !Number.isFinite(number))
      .slice(0, 200)) {
      const [left, top] = [x + width / 2 - 3, y + height / 2 - 3];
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
        onPointerMove={(event) => onCursor(...cellAt(event))}
        onClick={(event) => onPick(...cellAt(event))}
      />
      {cursor && (
        <span
          class="tl-cursor"
          style={{
            position: "absolute",
            top: cursor[0] * height,
            left: cursor[1] * width,
            width,
            height,
          }}
        />
      )}
    </>
  );
}
