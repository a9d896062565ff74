"""Gradients that stop altogether on their way back."""

from __future__ import annotations

from tracelab.checks.depth import first_and_last_passes
from tracelab.checks.registry import check
from tracelab.checks.report import Findings, range_text, report, sized
from tracelab.facts.dataflow import Dataflow
from tracelab.ops import Tag, has_tag, is_op
from tracelab.records import FindingRecord, NodeRecord, PassRecord, ValueRecord
from tracelab.tensors.snapshots import quick_norms


@check("dead", rank=660)
def dead(flow: Dataflow) -> Findings:
    for backward in first_and_last_passes(flow.run):
        grads = {flow.run.values[leaf]: backward.grads[leaf] for leaf in backward.fed_by}
        norms = dict(zip(grads, quick_norms(list(grads.values())), strict=True))
        starved = {leaf for leaf, norm in norms.items() if norm == 0 and _is_all_zero(grads[leaf])}
        if not starved:
            continue
        blocked = _blocking_nodes(backward)
        found = [f for node in blocked if (f := _dead_activation(flow, node, starved))]
        weights = {leaf for leaf in grads if leaf.role == "parameter" and len(leaf.shape) > 1}
        if not found and blocked and starved >= (weights or set(grads)):
            found = _nothing_learns(flow, backward, blocked[0], starved >= set(grads))
        yield from found


def _blocking_nodes(backward: PassRecord) -> list[NodeRecord]:
    """The nodes that got a gradient and sent only zeros to their first input, in backward order."""
    ends = [
        (node, got, sent)
        for node in backward.nodes
        if (got := next(filter(None, node.incoming), None))
        and (sent := next((each for each in node.outgoing if each and each is not got), None))
    ]
    norms = quick_norms([sent for _, _, sent in ends])
    return [
        node
        for (node, got, sent), norm in zip(ends, norms, strict=True)
        if norm == 0 and _is_all_zero(sent) and got.stats and got.stats.norm
    ]


def _dead_activation(
    flow: Dataflow, node: NodeRecord, starved: set[ValueRecord]
) -> FindingRecord | None:
    run, op = flow.run, flow.run.ops[node.op]
    # A hinge loss that is met, or a clamp on one number, is flat by design.
    if not has_tag(op, Tag.SATURATES) or (op.call is None and run.calls) or op.inputs[0].numel == 1:
        return None
    behind = flow.upstream(op.inputs[:1])
    if behind.isdisjoint(starved):
        return None
    # With no bias, a dead layer starves the next, which is the first that backward meets.
    earlier = (each for each in flow.tagged(Tag.SATURATES) if each.outputs[0] in behind)
    op = next((each for each in earlier if _is_all_zero(each.outputs[0])), op)
    span = range_text(op.inputs[0])
    evidence = (
        f"Its input, {sized(run, op.inputs[0])}, {f'runs from {span}' if span else 'lies'} where "
        "its slope is 0."
    )
    fix = "Check the bias and scale of the layer before it, or use an activation such as GELU."
    if has_tag(op, Tag.DISCRETE):
        evidence = "Its slope is 0 everywhere."
        fix = "Pass the gradient straight through, as in x + (x.round() - x).detach()."
    return report(run, "dead", op, f"{op.name} passes no gradient at all.", evidence, fix)


def _nothing_learns(
    flow: Dataflow, backward: PassRecord, node: NodeRecord, is_every_leaf: bool
) -> list[FindingRecord]:
    run, op = flow.run, flow.run.ops[node.op]
    zero = next((value for value in op.inputs if _is_all_zero(value)), None)
    losses = backward.losses or run.outputs
    is_met = (
        any(map(_is_all_zero, losses))
        and not has_tag(op, Tag.DISCRETE)
        and not (zero and is_op(op, "mul"))
    )
    if is_met or (backward.kind == "probe" and not is_every_leaf and not zero):
        return []  # A loss of exactly 0 has nothing left to teach.
    headline = (
        f"Every {'gradient' if is_every_leaf else 'weight matrix gets a gradient that'} is zero."
    )
    evidence, fix = f"The gradient is still there after {op.name}, and gone before it.", ""
    if zero and zero.role == "parameter":
        evidence += f" {zero.name} is all zero, and so is what it multiplies."
        fix = "Start the weights from random numbers. Layers that all start at 0 stay there."
    elif zero:
        evidence += f" Its operand {sized(run, zero)} is all zero."
        fix = "Check why that operand is zero."
    elif has_tag(op, Tag.SATURATES):
        evidence += f" Its input runs from {range_text(op.inputs[0])}, where its slope is 0."
        fix = "Use a differentiable stand-in for it in the loss."
    return [report(run, "dead", op, headline, evidence, fix)]


def _is_all_zero(value: ValueRecord) -> bool:
    return value.stats is not None and value.stats.zeros == value.numel > 0
