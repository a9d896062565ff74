/** One number of each module at each sampled step, as lines and as a heatmap. */
import { useMemo, useState } from "preact/hooks";
import type { WatchDoc } from "../../document/document";
import { formatNumber, plural } from "../../format";
import { Line } from "../plots/Line";
import { Key, Plot, Ramp } from "../plots/Plot";
import { Cells } from "../plots/Cells";
import { UNIT, entryTicks, rounded, scaleOf, ticksOf } from "../plots/scale";
import { isBad, stepToOpen } from "./bands";

const METRICS: Record<string, string> = {
  grad_output: "grad_output norm",
  grad_input: "grad_input norm",
  update_ratio: "update-to-weight ratio",
  std: "activation std",
  mean: "activation mean",
  zeros: "fraction of zero activations",
};
const MOST_MODULES = 200;

interface Props {
  doc: WatchDoc;
  onOpen(step: number): void;
}

export function Modules({ doc, onOpen }: Props) {
  // Inside compiled code only the weights can be seen.
  const metrics = Object.keys(METRICS).filter((name) =>
    doc.series.some((row) => row.metrics[name]?.some((number) => number !== null)),
  );
  const [chosen, setMetric] = useState<string>();
  const metric = chosen ?? metrics[0] ?? "";
  const [cursor, setCursor] = useState({ row: 0, column: Infinity });
  const all = doc.series
    .map(({ path, metrics }) => ({ path: path || "(model)", numbers: metrics[metric] ?? [] }))
    .filter(({ numbers }) => numbers.some((number) => number !== null));
  const firstBad = all.findIndex(({ numbers }) => numbers.some(isBad));
  const stride = Math.ceil(all.length / MOST_MODULES);
  const lines = all.filter((_, at) => at % stride === 0 || at === firstBad);
  const rows = lines.map(({ numbers }) => numbers);
  const scale =
    scaleOf(rows.flat(), metric !== "mean" && metric !== "zeros") ??
    scaleOf(rows.flat(), false) ??
    UNIT;
  const cells = useMemo(() => <Cells rows={rows} scale={scale} />, [doc, metric]);
  const row = Math.min(cursor.row, lines.length - 1);
  const column = Math.min(cursor.column, doc.steps.length - 1);
  const line = lines[row];
  if (!line) return null;

  const stepAt = (row: number, column: number) =>
    stepToOpen(doc.steps, rows[row] ?? [], column, doc.failure_step);

  function pointAt(event: MouseEvent, hasRows: boolean): number {
    const { left, top, width, height } = (event.currentTarget as Element).getBoundingClientRect();
    const within = (share: number, count: number) =>
      Math.min(Math.max(Math.floor(share * count), 0), count - 1);
    const at = within((event.clientX - left) / width, doc.steps.length);
    const up = hasRows ? within((event.clientY - top) / height, lines.length) : row;
    setCursor({ row: up, column: at });
    return stepAt(up, at);
  }

  function onKeyDown(event: KeyboardEvent) {
    const down = { ArrowUp: -1, ArrowDown: 1 }[event.key] ?? 0;
    const right = { ArrowLeft: -1, ArrowRight: 1 }[event.key] ?? 0;
    if (down || right)
      setCursor({ row: Math.max(row + down, 0), column: Math.max(column + right, 0) });
    else if (event.key === "Enter") onOpen(stepAt(row, column));
    else return;
    event.preventDefault();
  }

  const chart = (name: string, hasRows: boolean) => ({
    "data-chart": name,
    tabindex: 0,
    role: "button" as const,
    "aria-label": `${METRICS[metric]} as ${name}. Arrows move, and Enter opens the step.`,
    viewBox: `0 0 ${doc.steps.length} ${hasRows ? lines.length : 1}`,
    preserveAspectRatio: "none",
    onPointerMove: (event: MouseEvent) => pointAt(event, hasRows),
    onClick: (event: MouseEvent) => onOpen(pointAt(event, hasRows)),
    onKeyDown,
  });
  const axis = rounded(scale);
  const stepTicks = entryTicks(doc.steps.map(String), 5);
  const failure = doc.failure_step;
  const samplesBefore = doc.steps.filter((step) => step <= (failure ?? 0)).length;
  // A sample stands in the middle of its column, and the failure between two of them.
  const [before = 0, after = before + doc.every] = doc.steps.slice(Math.max(samplesBefore - 1, 0));
  const across = Math.min(
    Math.max(samplesBefore, 1) - 0.5 + ((failure ?? 0) - before) / (after - before),
    doc.steps.length,
  );
  const failureLine = (height: number) =>
    failure !== null && <path class="tl-failure-line" d={`M${Math.max(across, 0)} 0V${height}`} />;
  const failureKey = failure !== null && <Key mark="failure">step {failure} failed</Key>;
  return (
    <>
      <div class="tl-controls tl-wrap">
        <select
          aria-label="Metric"
          value={metric}
          onChange={({ currentTarget }) => setMetric(currentTarget.value)}
        >
          {metrics.map((name) => (
            <option value={name}>{METRICS[name]}</option>
          ))}
        </select>
        <span class="tl-quiet">
          {plural(doc.steps.length, "sample")}, every {plural(doc.every, "step")}, up to step{" "}
          {doc.steps.at(-1)}
          {lines.length < all.length && `, ${lines.length} of ${all.length} modules`}
        </span>
        <code data-readout aria-live="polite">
          module {line.path} at step {doc.steps[column]}: {formatNumber(line.numbers[column])}
        </code>
      </div>
      <div class="tl-charts">
        <Plot
          up={ticksOf(axis)}
          across={stepTicks}
          upTitle={`${METRICS[metric]}${scale.isLog ? ", log scale" : ""}`}
          acrossTitle="sampled step"
          legend={
            <>
              <Key mark="chosen">{line.path}</Key>
              {lines.length > 1 && <Key mark="line">other modules, fainter toward the input</Key>}
            </>
          }
        >
          <svg {...chart("lines", false)}>
            {rows.map((numbers, at) => (
              <Line
                class={at === row ? "tl-here" : ""}
                opacity={at === row ? 1 : 0.25 + (0.6 * at) / lines.length}
                points={numbers.map((number, x) => ({
                  x: x + 0.5,
                  y: Number.isFinite(number) ? axis.position(number ?? 0) : undefined,
                }))}
              />
            ))}
            <path class="tl-rule-line" d={`M${column + 0.5} 0V1`} />
            {failureLine(1)}
          </svg>
        </Plot>
        <Plot
          up={entryTicks(lines.map(({ path }) => path).reverse(), 8)}
          across={stepTicks}
          upTitle="module"
          acrossTitle="sampled step"
          legend={
            <>
              {scale !== UNIT && <Ramp scale={scale} format={(n) => formatNumber(n, 2)} />}
              {firstBad >= 0 && <Key mark="not-finite">the tensor holds NaN or inf</Key>}
              {failureKey}
            </>
          }
        >
          <svg {...chart("a heatmap", true)} shape-rendering="crispEdges">
            {cells}
            {failureLine(lines.length)}
            <rect class="tl-window" x={column} y={row} width={1} height={1} />
          </svg>
        </Plot>
      </div>
    </>
  );
}
