/** A diff's answer, and how one op compares with its partner in the second run. */
import { inSpan } from "../../document/document";
import { framesOf, rangeOf, shortName, type Range } from "../../document/ranges";
import type { DiffEntry, DiffSummary, OutputChange } from "../../document/schema";
import { formatNumber } from "../../format";
import { useStore } from "../../state/context";
import { Excerpt } from "../source/Excerpt";

const RUNS = ["First run", "Second run"];

/** Whether the outputs agree, the last point of agreement, and the two expressions after it. */
export function Answer({ diff }: { diff: DiffSummary }) {
  const { doc } = useStore().state;
  // An older output has only the comparisons of its ops.
  if (!diff.outputs) return <Comparison />;
  const isSound = !diff.outputs_differ && !diff.parting && !diff.notes.length;
  return (
    <div data-panel="diff">
      <h3 class={isSound ? "tl-healthy" : ""}>{diff.outputs}</h3>
      {diff.output_changes && <OutputChanges changes={diff.output_changes} />}
      {diff.agreement && <Entry {...diff.agreement} />}
      {diff.parting && <p class="tl-remark tl-warning">{withCode(diff.parting)}</p>}
      <Sides sides={diff.sides.map(({ title, site }) => ({ title, range: rangeOf(doc, site) }))} />
      {diff.notes.map((note) => (
        <p class="tl-remark">{note}</p>
      ))}
    </div>
  );
}

/** What comes after the plot. */
export function OtherDifferences({ diff }: { diff: DiffSummary }) {
  const count = diff.structure.length + diff.more_structure;
  return (
    <>
      {diff.ranking.length > 0 && (
        <section data-panel="ranking">
          <h4>Most error beyond round-off</h4>
          {diff.ranking.map((entry) => (
            <Entry {...entry} />
          ))}
        </section>
      )}
      {count > 0 && (
        <details data-panel="structure">
          <summary>Differences of structure: {count}</summary>
          {diff.structure.map((entry) => (
            <Entry {...entry} />
          ))}
          {diff.more_structure > 0 && <p class="tl-quiet">and {diff.more_structure} more</p>}
        </details>
      )}
    </>
  );
}

function OutputChanges({ changes }: { changes: OutputChange[] }) {
  return (
    <table class="tl-table tl-changes" data-panel="outputs">
      <tr>
        <th>output</th>
        <th>before</th>
        <th>after</th>
      </tr>
      {changes.map(({ label, before, after }) => (
        <tr>
          <td>
            <code>{label}</code>
          </td>
          <td>{formatNumber(before)}</td>
          <td>{formatNumber(after)}</td>
        </tr>
      ))}
    </table>
  );
}

/** The kernel's sentences also go to terminals, so they quote source between backticks. */
function withCode(sentence: string) {
  return sentence.split(/`([^`]+)`/).map((part, at) => (at % 2 ? <code>{part}</code> : part));
}

function Entry({ text, op }: DiffEntry) {
  const store = useStore();
  if (op === null) return <p>{withCode(text)}</p>;
  return (
    <p class="tl-headline">
      <button class="tl-link" onClick={() => store.reveal({ kind: "op", index: op })}>
        {withCode(text)}
      </button>
    </p>
  );
}

/** The two runs' sources, at the selection's first change. */
export function Comparison() {
  const { node, state } = useStore();
  const ops = Object.entries(state.doc.ops).flatMap(([key, op]) =>
    inSpan(node?.ops ?? null, Number(key)) ? op : [],
  );
  const inside = ops.filter(({ diff }) => diff);
  const op = inside.find(({ diff }) => diff?.reason ?? diff?.extra) ?? inside.at(-1);
  if (!op?.diff || state.doc.diff?.output_changes) {
    const isEdited = Boolean(state.doc.diff?.output_changes);
    const isKnown = !isEdited || (node?.error ?? null) !== null;
    const change = node?.error
      ? `changes this by a relative ${formatNumber(node.error, 3)}`
      : "leaves this as it was";
    const remark = isEdited
      ? `The edit ${change}.`
      : "No op of the second run was paired with this.";
    const range = framesOf(state.doc, ops.at(-1)?.stack)[0];
    return (
      <div data-panel="diff">
        {range && <Excerpt range={range} />}
        {node && isKnown && !ops.at(-1)?.is_edit && <p class="tl-remark">{remark}</p>}
      </div>
    );
  }
  const { reason, message, basis, site, other, error, grad_error, extra } = op.diff;
  const extraRange = rangeOf(state.doc, extra?.site);
  const same =
    basis === "tensors"
      ? "The same within round-off, comparing tensors."
      : `Their ${basis} agree. Their elements were not compared.`;
  return (
    <div data-panel="diff">
      <Sides
        sides={[
          { title: op.name, range: framesOf(state.doc, op.stack)[0] },
          { title: other ?? "no op here", range: rangeOf(state.doc, site) },
        ]}
      />
      <p class={reason ? "tl-remark tl-warning" : "tl-remark"}>
        {reason ? `Here ${message}.` : same}
        {!reason && Boolean(error) && ` The relative error is ${formatNumber(error, 3)}.`}
        {grad_error !== null && ` The gradients' relative error is ${formatNumber(grad_error, 3)}.`}
      </p>
      {extra && <p class="tl-remark tl-warning">Only the second runs {extra.title} before this.</p>}
      {extraRange && <Excerpt range={extraRange} />}
    </div>
  );
}

function Sides({ sides }: { sides: { title: string; range?: Range }[] }) {
  return (
    <div class="tl-comparison">
      {sides.map(({ title, range }, at) => (
        <div>
          <h4>
            {RUNS[at]}: {title} <span class="tl-quiet">{range && shortName(range)}</span>
          </h4>
          {range && <Excerpt range={range} />}
        </div>
      ))}
    </div>
  );
}
