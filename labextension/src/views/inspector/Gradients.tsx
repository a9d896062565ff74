/** The backward pass in the inspector. */
import type { Doc, Op } from "../../document/document";
import { useStore } from "../../state/context";
import type { Rows } from "./rows";
import { Values } from "./Values";

export function Gradients({ rows }: { rows: Rows }) {
  const { doc } = useStore().state;
  return (
    <section data-panel="gradients">
      <Values title="grad_output" rows={rows.gradOutputs} most={2} areGradients />
      <Values title="grad_input" rows={rows.gradInputs} most={3} areGradients />
      <Values title="over all uses of each input" rows={rows.wholeGrads} most={3} areGradients />
      <Values title="parameter gradients" rows={rows.parameterGrads} most={4} areGradients />
      <p class="tl-quiet tl-small">{originOf(doc, rows.parameterGrads.length > 0)}</p>
    </section>
  );
}

function originOf({ passes }: Doc, hasParameters: boolean): string {
  const newest = passes.at(-1);
  if (!newest)
    return "There are no gradients. Call backward() on a loss, or t.backward() for a trial pass.";
  return newest.kind === "backward"
    ? `From your own backward pass.${hasParameters ? " A parameter's is what it added to .grad." : ""}`
    : `From a trial backward pass that started at ${newest.seed}. Your own backward() replaces these numbers.`;
}

/** How autograd computed the op's gradients. One op can be several nodes, with values of their own. */
export function AutogradNodes({ op }: { op: Op }) {
  const rows = (ids: (number | null)[], word: string) =>
    ids.flatMap((id, at) =>
      id === null ? [] : { id, name: ids.length > 1 ? `${word} ${at}` : word },
    );
  if (!op.autograd.length) return null;
  return (
    <details data-panel="autograd">
      <summary>
        Autograd nodes:{" "}
        {op.autograd
          .map(({ name }) => name)
          .slice(0, 4)
          .join(", ")}
      </summary>
      {op.autograd.map(({ name, incoming, outgoing }) => (
        <Values
          title={name}
          rows={[...rows(incoming, "received"), ...rows(outgoing, "sent")]}
          areGradients
          hasExpression={false}
        />
      ))}
    </details>
  );
}
