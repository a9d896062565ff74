/** A training run: each module's numbers over the steps, and any sampled step's graph. */
import { useMemo, useState } from "preact/hooks";
import { formatNumber, plural } from "../format";
import { scaleOf, type Scale } from "../graph/metrics";
import type { Options } from "../mount";
import { unpack } from "../packing";
import { parseDocument, type Doc, type WatchDoc } from "../schema";
import { heat } from "./Drawing";
import { Explorer } from "./Explorer";

const METRICS: Record<string, string> = {
  grad_output: "grad_output norm",
  grad_input: "grad_input norm",
  update_ratio: "update-to-weight ratio",
  std: "activation std",
  mean: "activation mean",
  zeros: "share of zero activations",
};
const MOST_MODULES = 200;

interface Line {
  path: string;
  numbers: (number | null)[];
}

export function Watch({ doc, kernel, host }: { doc: WatchDoc } & Omit<Options, "payload">) {
  const [metric, setMetric] = useState("grad_output");
  const [cursor, setCursor] = useState<[number, number]>([0, 0]);
  const [opened, setOpened] = useState<{ step: number; graph: Doc }>();
  const [message, setMessage] = useState("");
  const all = doc.series
    .map(([path, row]) => ({ path: path || "(model)", numbers: row[metric] ?? [] }))
    .filter(({ numbers }) => numbers.some((n) => n !== null));
  const lines = all.filter((_, at) => at % Math.ceil(all.length / MOST_MODULES) === 0);
  const isLog = metric !== "mean" && metric !== "zeros";
  const scale = scaleOf(
    lines.flatMap(({ numbers }) => numbers),
    isLog,
  );
  const [row, column] = [
    Math.min(cursor[0], lines.length - 1),
    Math.min(cursor[1], doc.steps.length - 1),
  ];
  const stepKernel = useMemo(
    () =>
      kernel &&
      opened && { request: (request: object) => kernel.request({ ...request, at: opened.step }) },
    [kernel, opened],
  );

  async function open(wanted: number, isFailure = false) {
    const saved = new Map(doc.graphs);
    const kept = doc.graph_steps ?? [...saved.keys()];
    const step = isFailure
      ? wanted
      : (kept.toSorted((a, b) => Math.abs(a - wanted) - Math.abs(b - wanted))[0] ?? wanted);
    try {
      let json = isFailure ? doc.failure : saved.get(step);
      if (!json) {
        if (!kernel)
          throw new Error(
            "A step's graph needs the kernel. Run the cell again, or load a saved history.",
          );
        setMessage("Waiting for the kernel, which answers when the running cell ends…");
        json = await unpack(
          ((await kernel.request({ type: "graph", at: step })).result as { payload: string })
            .payload,
        );
      }
      setOpened({ step, graph: parseDocument(json) as Doc });
      setMessage(step === wanted ? "" : `The nearest step that kept its graph is ${step}.`);
    } catch (error) {
      setMessage((error as Error).message);
    }
  }

  function pointAt(event: MouseEvent, hasRows: boolean): number {
    const { left, top, width, height } = (event.currentTarget as Element).getBoundingClientRect();
    const within = (share: number, count: number) =>
      Math.min(Math.max(Math.floor(share * count), 0), count - 1);
    const at = within((event.clientX - left) / width, doc.steps.length);
    setCursor([hasRows ? within((event.clientY - top) / height, lines.length) : row, at]);
    return doc.steps[at] ?? 0;
  }

  function onKeyDown(event: KeyboardEvent) {
    const by = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[
      event.key
    ];
    if (by) setCursor([Math.max(row + (by[0] ?? 0), 0), Math.max(column + (by[1] ?? 0), 0)]);
    else if (event.key === "Enter") void open(doc.steps[column] ?? 0);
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
    onClick: (event: MouseEvent) => open(pointAt(event, hasRows)),
    onKeyDown,
  });
  const cells = useMemo(() => scale && <Cells lines={lines} scale={scale} />, [doc, metric]);
  const failure = doc.failure_step;
  return (
    <>
      <div class="tl-watch" data-panel="watch">
        <div class="tl-toolbar">
          <div class="tl-heading">
            <code>watch</code>
            <span class="tl-quiet">
              {plural(doc.steps.length, "sample")}, every {plural(doc.every, "step")}
            </span>
          </div>
          <select
            aria-label="Metric"
            value={metric}
            onChange={({ currentTarget }) => setMetric(currentTarget.value)}
          >
            {Object.entries(METRICS).map(([key, label]) => (
              <option value={key}>{label}</option>
            ))}
          </select>
        </div>
        {failure !== null && (
          <button class="tl-finding tl-error" onClick={() => open(failure, true)}>
            <b>✖ non-finite</b>{" "}
            <span>
              Step {failure} is the first whose loss or gradients are not finite. Open its trace.
            </span>
          </button>
        )}
        {scale ? (
          <div class="tl-charts">
            <Chart
              top={formatNumber(scale.high, 2)}
              bottom={formatNumber(scale.low, 2)}
              steps={doc.steps}
              caption={isLog ? "one line a module, log scale" : "one line a module"}
            >
              <svg {...chart("lines", false)}>
                {lines.map(({ numbers }, at) => (
                  <path
                    class={at === row ? "tl-here" : ""}
                    style={{ opacity: at === row ? 1 : 0.25 + (0.6 * at) / lines.length }}
                    d={pathOf(numbers, scale)}
                  />
                ))}
                <path class="tl-rule-line" d={`M${column + 0.5} 0V1`} />
              </svg>
            </Chart>
            <Chart
              top={lines[0]?.path}
              bottom={lines.at(-1)?.path}
              steps={doc.steps}
              caption="depth by step, stronger is larger"
            >
              <svg {...chart("a heatmap", true)} shape-rendering="crispEdges">
                {cells}
                <rect class="tl-window" x={column} y={row} width={1} height={1} />
              </svg>
            </Chart>
          </div>
        ) : (
          <p class="tl-quiet">There are no numbers yet.</p>
        )}
        <p role="status">
          {lines[row] && (
            <code data-readout>
              {lines[row].path} at step {doc.steps[column]}:{" "}
              {formatNumber(lines[row].numbers[column])}
            </code>
          )}{" "}
          <span class="tl-quiet">{message || "A click opens that step's graph."}</span>
        </p>
      </div>
      {opened && (
        <Explorer key={opened.step} source={opened.graph} kernel={stepKernel} host={host} />
      )}
    </>
  );
}

function pathOf(numbers: Line["numbers"], scale: Scale): string {
  const isDrawn = (at: number) => Number.isFinite(numbers[at]);
  return numbers
    .map((number, at) =>
      isDrawn(at)
        ? `${isDrawn(at - 1) ? "L" : "M"}${at + 0.5} ${0.98 - 0.96 * scale.position(number ?? 0)}h0`
        : "",
    )
    .join("");
}

/** One path for each shade, since a cell each would be tens of thousands of elements. */
function Cells({ lines, scale }: { lines: Line[]; scale: Scale }) {
  const shades = new Map<string, string>();
  lines.forEach(({ numbers }, row) =>
    numbers.forEach((number, column) => {
      if (number === null) return;
      const fill = Number.isFinite(number) ? heat(1.6 * scale.position(number)) : "var(--tl-text)";
      shades.set(fill, `${shades.get(fill) ?? ""}M${column} ${row}h1v1h-1z`);
    }),
  );
  return (
    <g>
      {[...shades].map(([fill, d]) => (
        <path style={{ fill, stroke: "none" }} d={d} />
      ))}
    </g>
  );
}

function Chart(props: {
  top?: string;
  bottom?: string;
  steps: number[];
  caption: string;
  children: preact.ComponentChildren;
}) {
  return (
    <div class="tl-chart">
      <div class="tl-axis">
        <span title={props.top}>{props.top}</span>
        <span title={props.bottom}>{props.bottom}</span>
      </div>
      {props.children}
      <div class="tl-axis tl-across">
        <span>step {props.steps[0]}</span>
        <span>{props.caption}</span>
        <span>{props.steps.at(-1)}</span>
      </div>
    </div>
  );
}
