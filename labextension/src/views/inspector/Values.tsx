/** Tensors in the inspector: a line for each, with statistics and a histogram that unfold. */
import { useEffect, useState } from "preact/hooks";
import { axesOf, hasNames } from "../../document/axes";
import { lookup, type Value } from "../../document/document";
import { formatData, formatNumber, numel } from "../../format";
import { nameOf } from "../../graph/tree";
import { useStore } from "../../state/context";
import { Shape } from "../Shape";
import type { Row } from "./rows";

interface Props {
  title: string;
  rows: Row[];
  /** How many more there are than the document has. */
  unlisted?: number;
  /** How many rows show before the user asks for the rest. */
  most?: number;
  areGradients?: boolean;
  hasExpression?: boolean;
}

export function Values({ rows, unlisted = 0, most = 8, ...list }: Props) {
  const store = useStore();
  const { doc } = store.state;
  const [showsAll, setShowsAll] = useState(false);
  const unscanned = rows.flatMap(({ id }) => (lookup(doc.values, id)?.deferred ? Number(id) : []));
  useEffect(() => {
    if (unscanned.length && store.kernel) void store.fetch({ type: "stats", values: unscanned });
  }, [unscanned.join()]);
  if (!rows.length) return null;
  // Where not all rows fit, those with a tensor say more than those without.
  const hasTensor = ({ id }: Row) => Number(typeof id === "number");
  const chosen = new Set(rows.toSorted((a, b) => hasTensor(b) - hasTensor(a)).slice(0, most));
  const shown = showsAll ? rows : rows.filter((row) => chosen.has(row));
  return (
    <div class="tl-values">
      <h4>
        {list.title}
        {shown.length < rows.length && (
          <button class="tl-link tl-at-end" onClick={() => setShowsAll(true)}>
            all {rows.length}
          </button>
        )}
      </h4>
      {shown.map((row) => (
        <Card row={row} {...list} />
      ))}
      {unlisted > 0 && <p class="tl-quiet">and {unlisted} more</p>}
    </div>
  );
}

type CardProps = { row: Row } & Pick<Props, "title" | "areGradients" | "hasExpression">;

function Card({ row, title, areGradients, hasExpression = true }: CardProps) {
  const { name, id, call, remark } = row;
  const store = useStore();
  const { doc, showStatistics } = store.state;
  const value = lookup(doc.values, id);
  if (!value || typeof id !== "number") {
    return (
      <p class="tl-card" data-value={name}>
        <b>{name}</b> None. <span class="tl-quiet tl-small">{remark}</span>
      </p>
    );
  }
  const { stats } = value;
  const data = value.data ?? soleNumber(value);
  const isScalar = data?.length === 1;
  // With its names, a shape needs a line of its own.
  const isNamed = hasNames(axesOf(doc, value));
  const shape = <Shape value={value} form="long" />;
  const absence = value.absence ?? (store.kernel ? undefined : "Tensor contents need a re-run.");
  const what = areGradients ? `gradient of ${name}` : name;
  const heading = `${store.node ? nameOf(doc, store.node) : ""}: ${what}`;
  const pane = {
    value: id,
    call,
    title: areGradients ? `${heading} (${title})` : heading,
    hasExpression,
  };
  return (
    <div class="tl-card" data-value={name}>
      <div class="tl-cardhead">
        <b title={name}>{name}</b>
        <span class="tl-quiet">
          {!isNamed && shape} {value.dtype} {value.device === "cpu" ? "" : value.device}
        </span>
        {isScalar ? (
          <code class="tl-data">{formatData(data)}</code>
        ) : (
          stats && <Statistic name="norm" number={stats.norm} />
        )}
        {!absence && (
          <button class="tl-link" aria-label={`View ${what}`} onClick={() => store.set({ pane })}>
            View
          </button>
        )}
      </div>
      {isNamed && <p class="tl-quiet tl-small tl-named-shape">{shape}</p>}
      {data && !isScalar && data.length <= 8 && <code class="tl-data">{formatData(data)}</code>}
      {stats && value.is_masked && (
        <p class="tl-quiet tl-small" data-masked>
          A mask has put inf in {stats.inf.toLocaleString("en")} of{" "}
          {numel(value).toLocaleString("en")}. The statistics leave them out.
        </p>
      )}
      {stats && stats.nan + stats.inf > 0 && !value.is_masked && (
        <p class="tl-remark tl-error">
          {stats.nan.toLocaleString("en")} NaN and {stats.inf.toLocaleString("en")} inf. The
          statistics leave them out.
        </p>
      )}
      <div hidden={!showStatistics}>
        {stats && !isScalar && (
          <div class="tl-stats">
            <div>
              {(["mean", "std", "min", "max"] as const).map((key) => (
                <Statistic name={key} number={stats[key]} />
              ))}
              {stats.zeros > 0 && <Statistic name="zeros" number={stats.zeros} />}
            </div>
            <Histogram value={value} />
          </div>
        )}
        {absence && !isScalar && !value.deferred && <p class="tl-quiet tl-small">{absence}</p>}
      </div>
      {value.deferred && (
        <p class="tl-quiet tl-small">
          {store.kernel
            ? "Reading…"
            : "A large parameter is read only when asked for, which needs a kernel."}
        </p>
      )}
      {remark && <p class="tl-quiet tl-small">{remark}</p>}
    </div>
  );
}

/** A long run sends no elements, but the mean of one real number is that number. */
function soleNumber(value: Value): number[] | undefined {
  const mean = numel(value) === 1 && !value.dtype.includes("complex") ? value.stats?.mean : null;
  return typeof mean === "number" ? [mean] : undefined;
}

function Statistic({ name, number }: { name: string; number: number | null }) {
  return (
    <span data-stat={name}>
      <i>{name}</i> {formatNumber(number)}{" "}
    </span>
  );
}

function Histogram({ value }: { value: Value }) {
  const { histogram, stats } = value;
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
