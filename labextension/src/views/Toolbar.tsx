import { useEffect, useMemo, useState } from "preact/hooks";
import { formatCount, plural } from "../format";
import { METRICS, metricsFor, type MetricName } from "../graph/metrics";
import { search } from "../graph/search";
import { exportPicture } from "./export";
import { useStore } from "./state";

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
        onChange={({ currentTarget }) =>
          store.set({ metric: (currentTarget.value || undefined) as MetricName })
        }
      >
        <option value="">Colour by…</option>
        {metricsFor(doc).map((name) => (
          <option value={name}>{METRICS[name].label}</option>
        ))}
      </select>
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
          const svg = currentTarget
            .closest(".tl-explorer")
            ?.querySelector<SVGSVGElement>(".tl-picture");
          if (svg)
            exportPicture(svg, currentTarget.value).catch((error: Error) =>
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
      <button aria-pressed={isFullSize} onClick={() => onFullSize(!isFullSize)}>
        Full size
      </button>
    </div>
  );
}

function Search() {
  const store = useStore();
  const { doc } = store.state;
  const [query, setQuery] = useState("");
  const [isOpen, setOpen] = useState(false);
  const [active, setActive] = useState(0);
  const list = useMemo(() => `tl-hits-${Math.random().toString(36).slice(2)}`, []);
  const hits = useMemo(() => search(doc, query), [doc, query]);

  useEffect(() => {
    if (doc.complete || !store.kernel || !query.trim()) return;
    const pause = setTimeout(() => void store.fetch({ type: "search", text: query }), 250);
    return () => clearTimeout(pause);
  }, [query]);

  function choose(at: number) {
    const hit = hits[at];
    if (hit) store.show(hit.id, { pane: "graph" });
    setOpen(false);
  }

  function onKeyDown(event: KeyboardEvent) {
    const by = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (by) setActive((active + by + hits.length) % hits.length || 0);
    else if (event.key === "Enter") choose(active);
    if (by || event.key === "Escape") setOpen(Boolean(by));
    if (by || event.key === "Enter") event.preventDefault();
  }

  const isShown = isOpen && Boolean(query.trim());
  const first = Math.max(0, active - 9);
  return (
    <div class="tl-search">
      <input
        type="search"
        role="combobox"
        aria-label="Search by name, class, op, shape or source"
        aria-expanded={isShown}
        aria-controls={list}
        aria-activedescendant={isShown && hits[active] ? `${list}-${active}` : undefined}
        placeholder="Search"
        value={query}
        onInput={({ currentTarget }) => {
          setQuery(currentTarget.value);
          setActive(0);
          setOpen(true);
        }}
        onKeyDown={onKeyDown}
        onBlur={() => setOpen(false)}
      />
      <div
        id={list}
        role="listbox"
        aria-label="Matches"
        hidden={!isShown}
        onMouseDown={(event) => event.preventDefault()}
      >
        {hits.slice(first, first + 10).map((hit, at) => (
          <div
            id={`${list}-${first + at}`}
            role="option"
            aria-selected={first + at === active}
            onClick={() => choose(first + at)}
          >
            <b>{hit.name}</b> <span class="tl-quiet">{hit.detail}</span>
          </div>
        ))}
        {!hits.length && (
          <div role="option" aria-disabled="true" aria-selected="false">
            No match
          </div>
        )}
      </div>
    </div>
  );
}
