/** Tensors in the inspector: shape, dtype, statistics and histogram. */
import { useEffect } from "preact/hooks";
import { formatData, formatNumber, formatShape, numel } from "../format";
import { lookup, type Value } from "../schema";
import { useStore } from "./state";

export interface Row {
  name: string;
  id: number | null | undefined;
  /** Why there is no tensor, or what to know about it. */
  remark?: string;
}

export function Values({
  title,
  rows,
  total = rows.length,
}: {
  title: string;
  rows: Row[];
  total?: number;
}) {
  const store = useStore();
  const { doc } = store.state;
  const unscanned = rows.filter(({ id }) => lookup(doc.values, id)?.deferred).map(({ id }) => id);
  useEffect(() => {
    if (unscanned.length && store.kernel) void store.fetch({ type: "stats", values: unscanned });
  }, [unscanned.join()]);
  if (!rows.length) return null;
  return (
    <div class="tl-values">
      {title && <h5>{title}</h5>}
      {rows.map((row) => (
        <Card {...row} value={lookup(doc.values, row.id)} />
      ))}
      {total > rows.length && <p class="tl-quiet">and {total - rows.length} more</p>}
    </div>
  );
}

function Card({ name, id, remark, value }: Row & { value?: Value }) {
  const store = useStore();
  const { stats, data } = value ?? {};
  const isScalar = data?.length === 1;
  const needsKernel = store.kernel ? undefined : "Tensor contents need a re-run.";
  const absence = value?.absence ?? needsKernel;
  return (
    <div class="tl-card" data-value={name}>
      <div class="tl-cardhead">
        <b>{name}</b>
        <span class="tl-quiet">
          {value
            ? `${formatShape(value)} ${value.dtype}${value.device === "cpu" ? "" : ` ${value.device}`}`
            : "None"}
        </span>
        {value && !absence && typeof id === "number" && (
          <button
            class="tl-link"
            aria-label={`View ${name}`}
            onClick={() => store.set({ pane: { tensor: id, name } })}
          >
            View
          </button>
        )}
      </div>
      {data && data.length <= 8 && <code class="tl-data">{formatData(data)}</code>}
      {value && stats && !isScalar && (
        <div class="tl-stats">
          <div>
            {(["norm", "mean", "std", "min", "max"] as const).map((key) => (
              <span data-stat={key}>
                <i>{key}</i> {formatNumber(stats[key])}{" "}
              </span>
            ))}
            {stats.zeros > 0 && (
              <span data-stat="zeros">
                <i>zeros</i> {stats.zeros.toLocaleString("en")}
              </span>
            )}
          </div>
          <Histogram value={value} />
        </div>
      )}
      {stats && stats.nan + stats.inf > 0 && (
        <p class="tl-remark tl-error">
          {stats.nan.toLocaleString("en")} NaN and {stats.inf.toLocaleString("en")} inf. The
          statistics leave them out.
        </p>
      )}
      {value?.deferred && (
        <p class="tl-quiet">
          {store.kernel
            ? "Reading…"
            : "A large parameter is read only when asked for, which needs a kernel."}
        </p>
      )}
      {value && absence && !isScalar && !value.deferred && <p class="tl-quiet">{absence}</p>}
      {remark && <p class="tl-quiet">{remark}</p>}
    </div>
  );
}

function Histogram({ value }: { value: Value }) {
  const { histogram = [], stats } = value;
  const tallest = Math.max(...histogram);
  if (!stats || !(tallest > 0)) return null;
  const counted = histogram.reduce((sum, count) => sum + count, 0);
  const sample =
    counted < numel(value) - stats.nan - stats.inf ? `, from a sample of ${counted}` : "";
  const title = `Histogram from ${formatNumber(stats.min)} to ${formatNumber(stats.max)}${sample}`;
  const bars = histogram.map((count, at) =>
    count ? `M${at} 20v${-Math.max((20 * count) / tallest, 0.8)}h.9V20z` : "",
  );
  return (
    <svg
      class="tl-histogram"
      role="img"
      aria-label={title}
      viewBox={`0 0 ${histogram.length} 20`}
      preserveAspectRatio="none"
    >
      <title>{title}</title>
      <path d={bars.join("")} />
    </svg>
  );
}
