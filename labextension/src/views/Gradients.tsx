/** The backward pass in the inspector. */
import { formatNumber } from "../format";
import { callOf, opOf } from "../graph/tree";
import { lookup, type Doc, type Node, type NumberArray, type Op, type Value } from "../schema";
import { useStore } from "./state";
import { Values, type Row } from "./Values";

const SHARED =
  "The same tensor fills several positions here, and autograd does not split its gradient, so each shows the whole.";
const RETURNED =
  "The module returns this tensor as it is, so this is the whole gradient that later code sends to it.";

function whyMissing(doc: Doc, value: Value | undefined, isInput: boolean): string {
  if (!value) return "";
  if (!/float|complex/.test(value.dtype) || value.role === "number")
    return `A value of type ${value.dtype} has no gradient.`;
  if (!value.requires_grad) {
    if (value.role === "parameter") return "It is frozen: requires_grad is False.";
    if (value.producer === null)
      return "It does not require grad. To see its gradient, call requires_grad_() on it first.";
    if (doc.ops[value.producer]?.grad_enabled === false)
      return "It was made with gradients disabled, as under no_grad.";
    return "It does not require grad: it was detached, or nothing before it requires grad.";
  }
  if (!doc.gradients) return "No backward pass has run.";
  return isInput
    ? "No gradient came to it through this module."
    : "No gradient reached it: the backward pass did not come this way.";
}

interface Props {
  node: Node;
  inputs: Row[];
  outputs: Row[];
  parameters: Row[];
}

export function Gradients({ node, inputs, outputs, parameters }: Props) {
  const { doc } = useStore().state;
  const call = callOf(doc, node);
  const identity = ({ id }: Row) => lookup(doc.values, id)?.same_as ?? id;
  const grads = (rows: Row[], ports?: (number | null)[]) =>
    rows.map((row, at): Row => {
      const value = lookup(doc.values, row.id);
      const id = ports ? ports[at] : value?.grad;
      const isInput = Boolean(ports) && rows === inputs;
      const isShared =
        ports && rows.filter((other) => identity(other) === identity(row)).length > 1;
      const isReturned = isInput && outputs.some((other) => identity(other) === identity(row));
      const remark =
        typeof id !== "number"
          ? whyMissing(doc, value, isInput)
          : isShared
            ? SHARED
            : isReturned
              ? RETURNED
              : undefined;
      return { name: row.name, id, remark };
    });
  const { gradients } = doc;
  return (
    <section data-panel="gradients">
      <h4>Backward</h4>
      <p class={gradients?.kind === "probe" ? "tl-remark" : "tl-quiet"}>
        {!gradients &&
          "There are no gradients. Call backward() on a loss, or t.backward() for a probe."}
        {gradients?.kind === "backward" && "From your own backward pass."}
        {gradients?.kind === "probe" &&
          `From a probe that started at ${gradients.seed}. Your own backward() replaces these numbers.`}
      </p>
      <Values
        title={call ? "grad_output" : "Gradient of the result"}
        rows={grads(outputs, call?.grad_outputs)}
      />
      <Values
        title={call ? "grad_input" : "Gradients of the inputs, over all their uses"}
        rows={grads(inputs, call?.grad_inputs)}
      />
      <Values title="Parameter gradients" rows={grads(parameters)} />
      {opOf(doc, node)?.steps.length ? <StepLinks steps={opOf(doc, node)?.steps ?? []} /> : null}
    </section>
  );
}

function StepLinks({ steps }: { steps: number[] }) {
  const store = useStore();
  const { doc } = store.state;
  return (
    <div class="tl-stack" role="group" aria-label="Autograd nodes">
      {steps.slice(0, 12).map((step) => (
        <button aria-pressed={store.state.step === step} onClick={() => store.set({ step })}>
          {doc.steps[step]?.node}
        </button>
      ))}
    </div>
  );
}

export function BackwardStep({ index }: { index: number }) {
  const { doc } = useStore().state;
  const step = doc.steps[index];
  if (!step) return null;
  const op = doc.ops[step.op];
  const rows = (ids: (number | null)[], word: string) =>
    ids.flatMap((id, at) =>
      id === null ? [] : { id, name: ids.length > 1 ? `${word} ${at}` : word },
    );
  return (
    <section data-panel="step">
      <h4>
        {step.node} <span class="tl-quiet">the backward of {op?.name}</span>
      </h4>
      {op?.rule && <LocalRule rule={op.rule} />}
      <Values title="Gradient in" rows={rows(step.incoming, "in")} />
      <Values title="Gradient out" rows={rows(step.outgoing, "out")} />
    </section>
  );
}

export function LocalRule({ rule }: { rule: NonNullable<Op["rule"]> }) {
  const { numbers = {}, results = {} } = rule;
  const names = Object.entries(rule.names).filter(([letter, name]) => name && name !== letter);
  const arrays = Object.entries(numbers).filter(([, array]) => array.shape.length);
  const withNumbers = (formula: string) =>
    formula.replace(/(?<![.\w])[a-zA-Z]\b/g, (letter) => {
      const number = numbers[letter]?.data[0];
      if (number === undefined || numbers[letter]?.shape.length) return letter;
      return number < 0 ? `(${formatNumber(number)})` : formatNumber(number);
    });
  return (
    <div class="tl-rule" data-panel="rule">
      <h5>Local rule</h5>
      <div>
        y = {rule.forward}
        <span class="tl-quiet">
          {names.map(([letter, name]) => `, ${letter} is ${name}`)}, g = ∂L/∂y
        </span>
      </div>
      {arrays.map(([letter, array]) => (
        <div>
          {letter} = <Matrix array={array} />
        </div>
      ))}
      {Object.entries(rule.backward).map(([letter, formula]) => (
        <div>
          <b>
            ∂L/∂{letter} = {formula}
          </b>
          {withNumbers(formula) !== formula && formula !== "g" && ` = ${withNumbers(formula)}`}
          {results[letter] && (
            <>
              {" "}
              = <Matrix array={results[letter]} />
            </>
          )}
        </div>
      ))}
      {!rule.results || arrays.length ? (
        <p class="tl-quiet">
          Each is summed over the dimensions along which its operand was broadcast.
        </p>
      ) : null}
    </div>
  );
}

function Matrix({ array: { shape, data } }: { array: NumberArray }) {
  if (!shape.length) return <>{formatNumber(data[0])}</>;
  return (
    <span
      class="tl-matrix"
      style={{ gridTemplateColumns: `repeat(${Math.min(shape.at(-1) ?? 1, 64)}, auto)` }}
    >
      {data.map((number) => (
        <span>{formatNumber(number, 3)} </span>
      ))}
    </span>
  );
}
