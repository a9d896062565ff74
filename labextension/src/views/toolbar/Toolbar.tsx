import { formatCount, plural } from "../../format";
import { METRICS, metricsFor, type MetricName } from "../../graph/metrics";
import { useStore } from "../../state/context";
import { exportPicture } from "../graph/export";
import { Search } from "./Search";

interface Props {
  isFullSize: boolean;
  onFullSize(isFullSize: boolean): void;
}

export function Toolbar({ isFullSize, onFullSize }: Props) {
  const store = useStore();
  const { doc, metric, pane } = store.state;
  const facts = [plural(doc.totals.ops, "op")];
  if (doc.totals.parameters) facts.push(`${formatCount(doc.totals.parameters)} parameters`);
  for (const severity of ["error", "warning"]) {
    const count = doc.findings.filter((finding) => finding.severity === severity).length;
    if (count) facts.push(plural(count, severity));
  }

  /** Gradient × activation needs an element, which the user picks in the output's viewer. */
  function colourBy(name: MetricName | undefined) {
    if (name !== "attribution" || doc.attribution) return store.set({ metric: name });
    const value = Object.values(doc.nodes).find(({ kind }) => kind === "output")?.outputs[0];
    const notice = "Click an element of a tensor, and then “Colour by gradient × activation”.";
    store.set({
      notice,
      ...(value !== undefined && { pane: { value, title: "output", hasExpression: true } }),
    });
  }

  return (
    <div class="tl-toolbar">
      <div class="tl-heading">
        <code title={doc.title}>{doc.title}</code>
        <span class="tl-quiet">{facts.join(" · ")}</span>
        {!store.kernel && (
          <span
            class="tl-tag"
            title="No kernel holds this trace, so tensor contents need a re-run."
          >
            {doc.complete ? "snapshot" : "snapshot, in part"}
          </span>
        )}
      </div>
      <Search />
      <select
        aria-label="Colour by"
        value={metric ?? ""}
        onChange={({ currentTarget }) => colourBy((currentTarget.value || undefined) as MetricName)}
      >
        <option value="">Colour by…</option>
        {metricsFor(doc).map((name) => (
          <option value={name}>{METRICS[name].label}</option>
        ))}
      </select>
      {doc.profile && (
        <button onClick={() => store.set({ pane: pane === "profile" ? "graph" : "profile" })}>
          {pane === "profile" ? "Graph" : "Profile"}
        </button>
      )}
      <button
        aria-pressed={pane === "table"}
        onClick={() => store.set({ pane: pane === "table" ? "graph" : "table" })}
      >
        Table
      </button>
      <select
        aria-label="Export"
        value=""
        onChange={({ currentTarget }) => {
          const graph = currentTarget.closest(".tl-explorer")?.querySelector(".tl-graph");
          if (graph)
            exportPicture(graph, currentTarget.value).catch((error: Error) =>
              store.set({ notice: error.message }),
            );
          currentTarget.value = "";
        }}
      >
        <option value="" hidden>
          Export
        </option>
        <option value="svg">SVG</option>
        <option value="png">PNG</option>
      </select>
      <button data-full-size aria-pressed={isFullSize} onClick={() => onFullSize(!isFullSize)}>
        Full size
      </button>
    </div>
  );
}
