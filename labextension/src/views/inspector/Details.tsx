/** One node. What a reader most likely wants of it comes first, and needs no scrolling. */
import { useState } from "preact/hooks";
import { lengthOf, lookup, type Doc, type Node, type Op } from "../../document/document";
import { numel, plural } from "../../format";
import { METRICS, type MetricName } from "../../graph/metrics";
import { placesOf } from "../../graph/sources";
import { callOf, covers, eventOf, moduleOf, nameOf, opOf, targetOf } from "../../graph/tree";
import { useStore } from "../../state/context";
import { Facts } from "../Facts";
import { TermsOf } from "../reading/Loss";
import { Source } from "../source/Source";
import { Comparison } from "../verdict/Comparison";
import { FindingCard, Headlines } from "../verdict/Findings";
import { WhatIf, WhatIfButton } from "../whatif/WhatIf";
import { Attentions } from "./Attentions";
import { EventFacts } from "./EventFacts";
import { AutogradNodes, Gradients } from "./Gradients";
import { LocalRule } from "./LocalRule";
import { rowsOf } from "./rows";
import { Values } from "./Values";

const SMALL_RUN = 60;
const OPAQUE: Record<string, string> = {
  function: "A custom autograd.Function. Its gradient comes from its own backward.",
  script: "A TorchScript call as a whole. The ops before it are read from its graph.",
  inlined: "Read from a TorchScript graph. It has no values, and in a branch it may not have run.",
  compiled: "torch.cond and its like run through the compiler, so each is one node.",
  collective: "It exchanges data with other ranks. What arrives from them is a new value.",
  numpy: "Data passes through NumPy, where tracelab cannot follow it. The edges are a guess.",
  thread: "This ran on another thread, which tracelab does not record.",
  "torch.func": "The border of a torch.func transform. Inside, tracelab records shapes only.",
  unknown: "Work that tracelab could not see, such as a C++ extension or another thread.",
};

export function Details({ node }: { node: Node }) {
  const store = useStore();
  const { doc, finding, showStatistics } = store.state;
  const [op, call, event] = [opOf(doc, node), callOf(doc, node), eventOf(doc, node)];
  const rows = rowsOf(doc, node);
  const places = placesOf(doc, node);
  const [isAsking, setAsking] = useState(false);
  const edited = event ? undefined : (rows.outputs[0]?.id ?? undefined);
  const isLive = store.kernel?.isLive;
  const scalar = event?.kind === "backward" ? rows.inputs[0]?.id : edited;
  const value = lookup(doc.values, scalar);
  const isScalar = value && numel(value) === 1 && value.dtype.includes("float");
  // In a small run, or on a walk through the backward pass, the rule is what a learner has come for.
  const isRuleFirst = doc.totals.ops <= SMALL_RUN || store.state.turn !== undefined;
  const rule = op?.rule && <LocalRule rule={op.rule} mayBroadcast={mayBroadcast(doc, op)} />;
  const inside = doc.findings.filter((each) => {
    const target = targetOf(each);
    return target && covers(node, target);
  });
  return (
    <>
      <h3>{nameOf(doc, node)}</h3>
      <p class="tl-quiet tl-subtitle">{factsOf(doc, node).join(" · ")}</p>
      {op?.error && !finding && <p class="tl-remark tl-error">{op.error}</p>}
      {!finding && <Headlines findings={inside.slice(0, 1)} />}
      {finding ? (
        <FindingCard finding={finding} />
      ) : doc.diff && lengthOf(node.ops) ? (
        <Comparison />
      ) : (
        (op || call || event || places.length > 0) && <Source places={places} />
      )}
      {op?.is_edit && <p class="tl-remark">A rerun has edited this value.</p>}
      <Attentions attentions={node.attentions} />
      {isRuleFirst && rule}
      {event && <EventFacts event={event} />}
      <section data-panel="forward">
        <Values
          title={node.kind === "input" ? "input" : event?.kind === "fetch" ? "batch" : "output"}
          rows={rows.outputs}
          unlisted={op?.more_outputs}
          most={2}
        />
      </section>
      {isLive && isScalar && <TermsOf value={scalar ?? 0} />}
      {!event && <Gradients rows={rows} />}
      <button
        class="tl-link tl-unfold"
        aria-expanded={showStatistics}
        onClick={() => store.set({ showStatistics: !showStatistics })}
      >
        Statistics
      </button>{" "}
      {isLive && edited !== undefined && (
        <>
          <button
            class="tl-link"
            title="The ops that lead to this value, in a few lines"
            onClick={() => store.set({ pane: { shows: "formulas", value: edited } })}
          >
            Formulas
          </button>{" "}
        </>
      )}
      {edited !== undefined && (
        <WhatIfButton isOpen={isAsking} onClick={() => setAsking(!isAsking)} />
      )}
      {isAsking && edited !== undefined && (
        <WhatIf subject={{ value: edited, call: rows.outputs[0]?.call ?? null, attention: [] }} />
      )}
      {!isRuleFirst && rule}
      {op?.opaque && <p class="tl-remark">{OPAQUE[op.opaque]}</p>}
      <section data-panel="inputs">
        <Values title="inputs" rows={rows.inputs} unlisted={op?.more_inputs} />
        <Values title="parameters" rows={rows.parameters} />
        {op && <code class="tl-signature">{`${op.name}(${op.arguments})`}</code>}
      </section>
      {op && <AutogradNodes op={op} />}
      {call && <Facts facts={call.metadata} name="metadata" />}
    </>
  );
}

function mayBroadcast(doc: Doc, op: Op): boolean {
  const operands = op.inputs.flatMap((id) => lookup(doc.values, id) ?? []);
  // The integers that go into a loss are classes, and no operand of its arithmetic.
  const isScalar = op.outputs.every((id) => !lookup(doc.values, id)?.shape.length);
  const compared = operands.filter(({ dtype }) => !isScalar || dtype.includes("float"));
  return new Set(compared.map(({ shape }) => shape.join())).size > 1;
}

function factsOf(doc: Doc, node: Node): string[] {
  const [op, call, module] = [opOf(doc, node), callOf(doc, node), moduleOf(doc, node)];
  const around = lookup(doc.modules, lookup(doc.calls, op?.call)?.module);
  const figure = (name: MetricName, before = "", after = "") => {
    const number = METRICS[name].of(doc, node);
    return number && before + METRICS[name].format(number) + after;
  };
  return [
    module?.path ? module.type : around?.path,
    eventOf(doc, node)?.summary,
    call && call.of > 1 && `call ${call.nth + 1} of ${call.of}`,
    call && (call.training ? "train" : "eval"),
    op ? `op ${node.ref}` : lengthOf(node.ops) > 0 && plural(lengthOf(node.ops), "op"),
    figure("time"),
    figure("backward", "backward "),
    figure("memory", "holds "),
    figure("flops", "", " FLOPs"),
  ].filter((fact): fact is string => Boolean(fact));
}
