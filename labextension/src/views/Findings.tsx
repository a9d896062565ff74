import { rangeOf, textOf } from "../graph/sources";
import { clip } from "../format";
import { useStore } from "./state";

const SIGNS = { error: "✖", warning: "▲", note: "ℹ" };

export function Findings() {
  const store = useStore();
  const { doc, finding: current } = store.state;
  const first = doc.diff?.first ?? null;
  return (
    <div class="tl-findings" data-panel="findings" role="group" aria-label="Findings">
      {doc.diff && (
        <button
          class={`tl-finding tl-${first === null ? "note" : "warning"}`}
          onClick={() => first !== null && store.reveal({ op: first })}
        >
          <b>diff</b> <span>{doc.diff.verdict}</span>
        </button>
      )}
      {doc.findings.map((finding) => {
        const range = rangeOf(doc, finding.site);
        return (
          <button
            class={`tl-finding tl-${finding.severity}`}
            data-finding={finding.kind}
            aria-pressed={finding === current}
            onClick={() => store.showFinding(finding)}
          >
            <b>
              <span class="tl-sign" role="img" aria-label={finding.severity}>
                {SIGNS[finding.severity]}
              </span>{" "}
              {finding.kind}
            </b>
            <span>
              {range && <code>{clip(textOf(range), 60)}</code>} {finding.message}{" "}
              {finding.fix && <span class="tl-quiet">{finding.fix}</span>}
            </span>
          </button>
        );
      })}
    </div>
  );
}
