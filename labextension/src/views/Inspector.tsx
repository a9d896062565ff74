/** Everything about the selected node: its source, its tensors, and its gradients. */
import { useEffect, useRef } from "preact/hooks";
import { formatNumber, plural } from "../format";
import { METRICS, normOf } from "../graph/metrics";
import { placesOf, rangeOf } from "../graph/sources";
import { callOf, moduleOf, nameOf, opOf } from "../graph/tree";
import { lookup, type Call, type Node } from "../schema";
import { BackwardStep, Gradients, LocalRule } from "./Gradients";
import { Source } from "./Source";
import { useStore } from "./state";
import { Values, type Row } from "./Values";

const OPAQUE: Record<string, string> = {
  function: "A custom autograd.Function. Its gradient comes from its own backward.",
  script: "A TorchScript call as a whole. The ops before it are read from its graph.",
  inlined: "Read from a TorchScript graph. It has no values, and in a branch it may not have run.",
  compiled: "torch.cond and its like run through the compiler, so each is one node.",
  numpy: "Data passes through NumPy, where tracelab cannot follow it. The edges are a guess.",
  thread: "This ran on another thread, which tracelab does not record.",
  "torch.func": "The border of a torch.func transform. Inside, tracelab records shapes only.",
  unknown: "Work that tracelab could not see, such as a C++ extension or another thread.",
};

export function Inspector() {
  const store = useStore();
  const { doc, selected, finding, step } = store.state;
  const element = useRef<HTMLDivElement>(null);
  const range = rangeOf(doc, finding?.site);
  useEffect(() => element.current?.scrollTo(0, 0), [step === undefined]);
  return (
    <div
      ref={element}
      class="tl-inspector"
      data-panel="inspector"
      role="group"
      aria-label="Inspector"
      tabIndex={0}
    >
      {store.node ? (
        <Details key={selected} node={store.node} />
      ) : (
        <>
          {range && <Source key={finding?.site} places={[{ label: range.function, range }]} />}
          <h4>This run</h4>
          <Facts facts={doc.metadata} />
          <p class="tl-quiet">Click a node to see its source, its tensors and its gradients.</p>
          <p class="tl-quiet">
            Keys: arrows move and open, <kbd>/</kbd> searches, and <kbd>s</kbd>, <kbd>n</kbd> and{" "}
            <kbd>r</kbd> step into, over and out (back, with Shift).
          </p>
          {!store.kernel && (
            <p class="tl-remark">This is a snapshot. Tensor contents need a re-run.</p>
          )}
        </>
      )}
    </div>
  );
}

function Details({ node }: { node: Node }) {
  const store = useStore();
  const { doc, light, step } = store.state;
  const [op, call, module] = [opOf(doc, node), callOf(doc, node), moduleOf(doc, node)];
  const rows = (ids: (number | null)[], fallback: string, names: string[] = []): Row[] =>
    ids.map((id, at) => {
      const own = lookup(doc.values, id)?.name;
      return { id, name: names[at] ?? own ?? (ids.length > 1 ? `${fallback} ${at}` : fallback) };
    });
  const isTerminal = node.kind === "input" || node.kind === "output";
  const given = op?.inputs ?? call?.inputs ?? (isTerminal ? [] : node.reads);
  const inputs = rows(given, "input", call?.input_names);
  const outputs = rows(op?.outputs ?? call?.outputs ?? node.outputs, "output");
  const parameters = call?.parameters.map(([name, id]) => ({ name, id })) ?? [];
  const facts = [
    module?.path
      ? module.type
      : op && lookup(doc.modules, lookup(doc.calls, op.call)?.module)?.path,
    call && `call ${call.nth[0] + 1} of ${call.nth[1]}`,
    call && (call.training ? "train" : "eval"),
    op ? `op ${node.ref}` : !isTerminal && node.cost && plural(node.ops[1] - node.ops[0], "op"),
    ...(["time", "flops"] as const).map((name) => {
      const figure = METRICS[name].of(doc, node);
      return figure && METRICS[name].format(figure) + (name === "flops" ? " FLOPs" : "");
    }),
  ];
  return (
    <>
      <div class="tl-subject">
        <h3>{nameOf(doc, node)}</h3>
        {(["upstream", "downstream"] as const).map((direction) => (
          <button
            aria-pressed={light === direction}
            title={`Light up what is ${direction}`}
            onClick={() => store.set({ light: light === direction ? undefined : direction })}
          >
            {direction === "upstream" ? "Upstream" : "Downstream"}
          </button>
        ))}
      </div>
      <p class="tl-quiet">{facts.filter(Boolean).join(" · ")}</p>
      {call && doc.gradients && <Norms call={call} />}
      {op?.error && <p class="tl-remark tl-error">{op.error}</p>}
      {op?.opaque && <p class="tl-remark">{OPAQUE[op.opaque]}</p>}
      {(op || call) && <Source places={placesOf(doc, node)} />}
      {step !== undefined && <BackwardStep index={step} />}
      {call && <Facts facts={call.metadata} />}
      <section data-panel="forward">
        <h4>Forward</h4>
        {op && <code class="tl-signature">{`${op.name}(${op.arguments})`}</code>}
        <Values title="Inputs" rows={inputs} total={op?.counts?.[0]} />
        <Values title={isTerminal ? "" : "Outputs"} rows={outputs} total={op?.counts?.[1]} />
        <Values title="Parameters" rows={parameters} />
      </section>
      <Gradients node={node} inputs={inputs} outputs={outputs} parameters={parameters} />
      {op?.rule && step === undefined && <LocalRule rule={op.rule} />}
    </>
  );
}

/** The two numbers that most clicks are for. Their details are a scroll away. */
function Norms({ call }: { call: Call }) {
  const { doc } = useStore().state;
  const norm = (ids: (number | null)[]) =>
    formatNumber(normOf(ids.map((id) => lookup(doc.values, id))));
  function scrollToGradients({ currentTarget }: { currentTarget: Element }) {
    const inspector = currentTarget.closest(".tl-inspector");
    const top = (element?: Element | null) => element?.getBoundingClientRect().top ?? 0;
    inspector?.scrollBy(0, top(inspector.querySelector("[data-panel=gradients]")) - top(inspector));
  }
  return (
    <button class="tl-link" title="Scroll to the gradients" onClick={scrollToGradients}>
      ‖grad_output‖ {norm(call.grad_outputs)} · ‖grad_input‖ {norm(call.grad_inputs)}
      {doc.gradients?.kind === "probe" && " (probe)"}
    </button>
  );
}

function Facts({ facts }: { facts: Record<string, unknown> }) {
  const entries = Object.entries(facts).filter(([, value]) => value !== null);
  return entries.length ? (
    <dl class="tl-facts" data-panel="metadata">
      {entries.map(([key, value]) => (
        <>
          <dt>{key}</dt>
          <dd>{typeof value === "string" ? value : JSON.stringify(value)}</dd>
        </>
      ))}
    </dl>
  ) : null;
}
