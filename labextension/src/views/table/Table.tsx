/** Every module call, with the figures that can colour the graph. */
import { useEffect, useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { lookup } from "../../document/document";
import { plural } from "../../format";
import { METRICS, metricsFor, type MetricName } from "../../graph/metrics";
import { ancestry, callOf, moduleOf, nameOf } from "../../graph/tree";
import { useStore } from "../../state/context";
import { scrollTo } from "../scrolling";
import { Shape } from "../Shape";

const PAGE = 500; // Rows that are drawn at a time.
const FIRST_PAGE = { start: 0, end: PAGE };
const BATCH = 2000; // Calls that the kernel is asked for at a time.
type Column = MetricName | "module" | "class";

export function Table() {
  const store = useStore();
  const { doc, selected, metric } = store.state;
  const calls = useMemo(
    () => Object.entries(doc.nodes).filter(([, node]) => node.kind === "call"),
    [doc],
  );
  // The figure that colours the graph comes first.
  const metrics = metricsFor(doc)
    .filter((name) => calls.some(([, node]) => METRICS[name].of(doc, node) !== undefined))
    .sort((a, b) => Number(b === metric) - Number(a === metric));
  const [filter, setFilter] = useState("");
  const [sort, setSort] = useState<{ by: Column; sign: number }>({ by: "module", sign: 1 });
  const rows = useMemo(() => {
    const words = filter.toLowerCase().split(/\s+/);
    const matching = calls.filter(([, node]) => {
      const text = `${nameOf(doc, node)} ${moduleOf(doc, node)?.type}`.toLowerCase();
      return words.every((word) => text.includes(word));
    });
    const keyed = matching.map(([id, node]) => {
      const figure =
        sort.by === "module" ? node.ref : sort.by === "class" ? 0 : METRICS[sort.by].of(doc, node);
      return {
        id,
        node,
        type: moduleOf(doc, node)?.type ?? "",
        key: Number.isNaN(figure) ? Infinity : (figure ?? -1),
      };
    });
    return keyed.sort((a, b) => sort.sign * (a.key - b.key || a.type.localeCompare(b.type)));
  }, [doc, sort, filter]);
  const [drawn, setDrawn] = useState(FIRST_PAGE);
  const [asked, setAsked] = useState(BATCH);
  const missing = doc.totals.calls - calls.length;
  useEffect(() => {
    if (missing && store.kernel?.isLive)
      void store.fetch({ type: "calls", start: asked - BATCH, end: asked });
  }, [asked]);
  // An op has no row, so the module that ran it stands for it.
  const here = selected && ancestry(doc, selected).findLast((id) => doc.nodes[id]?.kind === "call");
  const shown = rows.slice(drawn.start, drawn.end);
  const cover = useRef<HTMLDivElement>(null);
  const place = rows.findIndex(({ id }) => id === here);
  const isDrawn = place < 0 || (drawn.start <= place && place < drawn.end);
  const followed = useRef("");
  useLayoutEffect(() => {
    // Only a new selection or new rows move the table, so that it stays where the user has put it.
    const state = `${here} ${calls.length}`;
    if (followed.current === state) return;
    const start = Math.max(Math.min(place - PAGE / 2, rows.length - PAGE), 0);
    if (!isDrawn) return setDrawn({ start, end: start + PAGE });
    followed.current = state;
    scrollTo(cover.current, cover.current?.querySelector(".tl-here"));
  });

  function fromTheTop() {
    setDrawn(FIRST_PAGE);
    cover.current?.scrollTo(0, 0);
  }

  return (
    <div
      ref={cover}
      class="tl-cover tl-modules"
      style={{ "--figures": Math.max(metrics.length, 1) }}
      data-panel="table"
      tabIndex={0}
      role="group"
      aria-label="Modules"
    >
      <div class="tl-controls">
        <input
          type="text"
          aria-label="Filter by name or class"
          placeholder="Filter by name or class"
          value={filter}
          onInput={({ currentTarget }) => {
            setFilter(currentTarget.value);
            fromTheTop();
          }}
        />
        <span class="tl-quiet" role="status">
          {filter.trim() &&
            `${rows.length.toLocaleString("en")} of ${plural(calls.length, "call")}`}
        </span>
      </div>
      {missing > 0 && (
        <p class="tl-remark tl-warning" role="status">
          This table has {calls.length.toLocaleString("en")} of{" "}
          {doc.totals.calls.toLocaleString("en")} module calls, and sorts and filters only those.{" "}
          {!store.kernel?.isLive
            ? "The rest are not in the saved summary."
            : asked < doc.totals.calls && (
                <button onClick={() => setAsked(asked + BATCH)}>Load more</button>
              )}
        </p>
      )}
      {drawn.start > 0 && (
        <p>
          <button onClick={() => setDrawn({ ...drawn, start: Math.max(drawn.start - PAGE, 0) })}>
            Show earlier
          </button>
        </p>
      )}
      <table class="tl-table">
        <thead>
          <tr>
            {(["module", "class", ...metrics] as const).map((by) => (
              <th
                aria-sort={
                  sort.by === by ? (sort.sign > 0 ? "ascending" : "descending") : undefined
                }
              >
                <button
                  class="tl-link"
                  onClick={() => {
                    setSort({ by, sign: sort.by === by ? -sort.sign : by in METRICS ? -1 : 1 });
                    fromTheTop();
                  }}
                >
                  {by === "module" || by === "class" ? by : METRICS[by].label}
                  {sort.by === by && (sort.sign > 0 ? " ↑" : " ↓")}
                </button>
              </th>
            ))}
            <th>output</th>
          </tr>
        </thead>
        <tbody>
          {shown.map(({ id, node, type }) => {
            const { nth = 0, of: count = 1 } = callOf(doc, node) ?? {};
            const output = lookup(doc.values, node.outputs[0]);
            return (
              <tr key={id} class={id === here ? "tl-here" : ""} aria-selected={id === here}>
                <td>
                  <button class="tl-link" title={nameOf(doc, node)} onClick={() => store.show(id)}>
                    {nameOf(doc, node)
                      .split(/(?<=\.)/)
                      .flatMap((part) => [part, <wbr />])}
                    {count > 1 && ` (${nth + 1} of ${count})`}
                  </button>
                </td>
                <td title={type}>{type}</td>
                {metrics.map((name) => {
                  const figure = METRICS[name].of(doc, node);
                  return (
                    <td class="tl-figure">
                      {figure === undefined ? "" : METRICS[name].format(figure)}
                    </td>
                  );
                })}
                <td>{output && <Shape value={output} form="short" />}</td>
              </tr>
            );
          })}
        </tbody>
      </table>
      {shown.length < rows.length && (
        <p>
          <button
            disabled={drawn.end >= rows.length}
            onClick={() => setDrawn({ ...drawn, end: drawn.end + PAGE })}
          >
            Show more
          </button>{" "}
          <span class="tl-quiet">
            {shown.length.toLocaleString("en")} of {rows.length.toLocaleString("en")} rows
          </span>
        </p>
      )}
      {!doc.totals.calls && <p class="tl-quiet">No module ran in this trace.</p>}
    </div>
  );
}
