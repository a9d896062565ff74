/** The findings: a line for each above the graph, and the chosen one in full. */
import type { Finding } from "../../document/document";
import { framesOf, rangeOf, shortName, textOf, type Range } from "../../document/ranges";
import { lookup } from "../../document/document";
import { clip, plural } from "../../format";
import { targetAt } from "../../graph/sources";
import { pathTo, targetOf } from "../../graph/tree";
import { useStore } from "../../state/context";
import { Source } from "../source/Source";
import { Example } from "./Example";

const SIGNS = { error: "✖", warning: "▲", note: "ℹ" };
const MOST_HEADLINES = 3;

export function Sign({ severity }: Pick<Finding, "severity">) {
  return (
    <span class="tl-sign" role="img" aria-label={severity}>
      {SIGNS[severity]}
    </span>
  );
}

/** "1 error and 2 warnings", or "" if there are none. */
export function countAlarms(findings: Finding[]): string {
  return (["error", "warning"] as const)
    .flatMap((severity) => {
      const count = findings.filter((finding) => finding.severity === severity).length;
      return count ? plural(count, severity) : [];
    })
    .join(" and ");
}

export function Findings() {
  const store = useStore();
  const { doc, finding: current } = store.state;
  const first = doc.diff?.first ?? null;
  return (
    <div class="tl-findings" data-panel="findings" role="group" aria-label="Findings">
      {doc.diff && (
        <button
          class={`tl-finding tl-${first === null ? "note" : "warning"}`}
          title={doc.diff.verdict}
          onClick={() =>
            first !== null && store.reveal({ kind: "op", index: first }, { panel: "verdict" })
          }
        >
          <b>diff</b> <span>{doc.diff.verdict}</span>
        </button>
      )}
      {doc.findings.map((finding) => (
        <button
          class={`tl-finding tl-${finding.severity}`}
          data-finding={finding.kind}
          aria-pressed={finding === current}
          onClick={() => store.showFinding(finding, "selection")}
        >
          <b>
            <Sign severity={finding.severity} /> {finding.kind}
          </b>{" "}
          <span>
            {finding.headline}{" "}
            <span class="tl-quiet">
              {finding.evidence} {finding.fix}
            </span>
          </span>
        </button>
      ))}
      {doc.more_findings > 0 && <p class="tl-quiet">and {doc.more_findings} more in t.findings</p>}
    </div>
  );
}

/** The headlines of the first few errors and warnings among these. A click shows one in full. */
export function Headlines({ findings }: { findings: Finding[] }) {
  const store = useStore();
  const serious = findings.filter(({ severity }) => severity !== "note");
  return (
    <>
      {serious.slice(0, MOST_HEADLINES).map((finding) => (
        <p class={`tl-headline tl-${finding.severity}`}>
          <Sign severity={finding.severity} />{" "}
          <button class="tl-link" onClick={() => store.showFinding(finding, store.state.panel)}>
            {finding.headline}
          </button>
        </p>
      ))}
    </>
  );
}

/** It reads: the headline, the marked expression, the evidence, related places, the fix. */
export function FindingCard({ finding }: { finding: Finding }) {
  const store = useStore();
  const { doc } = store.state;
  const range = rangeOf(doc, finding.site);
  const record =
    lookup(doc.ops, finding.op) ??
    lookup(doc.calls, finding.call) ??
    lookup(doc.events, finding.event);
  const isOther = (frame: Range) => frame.file !== range?.file || frame.line !== range.line;
  const frames = [...(range ? [range] : []), ...framesOf(doc, record?.stack).filter(isOther)];
  const blamed = targetOf(finding);
  const isInRepeat = blamed && pathTo(doc, blamed).path.some((id) => doc.nodes[id]?.times);

  /** Selects what ran there. Code that left no node is shown in its cell. */
  function visit(place: Range) {
    const near = store.node?.ops.start;
    const target = targetAt(doc, place.file, place.endLine, place.endCol, near);
    if (target) void store.reveal(target);
    else void store.host?.goTo(place);
  }

  return (
    <section class={`tl-finding-card tl-${finding.severity}`} data-panel="finding">
      <p>
        <Sign severity={finding.severity} /> <b>{finding.headline}</b>
      </p>
      {frames.length > 0 && (
        <Source
          key={finding.site}
          places={frames.map((frame) => ({ label: frame.function, range: frame }))}
        />
      )}
      {finding.evidence && <p>{finding.evidence}</p>}
      {finding.places.map(({ site, label }) => {
        const place = rangeOf(doc, site);
        return (
          place && (
            <p class="tl-place">
              <button class="tl-link" data-place onClick={() => visit(place)}>
                {shortName(place)} <code>{clip(textOf(place), 40)}</code>
              </button>{" "}
              {label}
            </p>
          )
        );
      })}
      {finding.fix && (
        <p>
          <b>Fix:</b> {finding.fix}
        </p>
      )}
      <Example kind={finding.kind} />
      {isInRepeat && (
        <p class="tl-quiet tl-small">Only one iteration is marked, even if it recurs.</p>
      )}
    </section>
  );
}
