"""NaN and inf: followed back from where they first do harm to where they began.

Once a step has gone wrong every later one does too, so only the first is reported.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tracelab.checks.failures.domains import (
    Cause,
    backward_cause,
    forward_cause,
    is_spoiled,
)
from tracelab.checks.registry import check
from tracelab.checks.report import Findings, range_text, report
from tracelab.facts.dataflow import Dataflow
from tracelab.facts.describe import count_text, is_float, role_and_name, shape_text, value_text
from tracelab.facts.endings import errors_of
from tracelab.facts.loop.training import is_scaled
from tracelab.ops import Tag, data_inputs, has_tag, operand
from tracelab.records import (
    EventKind,
    Failure,
    FindingRecord,
    NodeRecord,
    OpRecord,
    PassRecord,
    Run,
    Stats,
    ValueRecord,
    leaves,
)
from tracelab.tensors.snapshots import non_finite

# These are meant to meet a mask's inf. Any other op that does is not at fault for what follows.
_SOFTMAXES = Tag.PROBABILITIES, Tag.LOG_PROBABILITIES, Tag.ATTENTION
_TAKES_MASKS = Tag.ELEMENTWISE, Tag.REDUCTION, *_SOFTMAXES


class NonFiniteSource(NamedTuple):
    """An autograd node that sent NaN or inf towards a leaf, and was not handed that by another."""

    node: NodeRecord
    leaf: ValueRecord


@check(
    "non-finite",
    rank=20,
    explains=["labels-ignored", "dead", "update-too-small"],
    example="""
     scores = 1000 * model(x)
    -weights = scores.exp() / scores.exp().sum(1, keepdim=True)
    +weights = scores.softmax(1)
    """,
)
@check(
    "non-finite-gradient",
    rank=40,
    example="""
     h = model(x)
     squared = (h[:, None] - h[None]).square().sum(-1)
    -squared.sqrt().mean().backward()
    +(squared + 1e-12).sqrt().mean().backward()
    """,
)
def first_non_finite(flow: Dataflow) -> Findings:
    run = flow.run
    non_finite(run.losses)  # This computes the statistics of every step's loss in one batch.
    for backward in run.gradients.passes:
        ends = backward.losses if backward.position is not None else run.outputs
        found = _in_forward(flow, ends) or _in_backward(flow, backward)
        yield from found
        if any(finding.severity == "error" for finding in found):
            return
    refused = [found for failure in errors_of(run) for found in behind_exception(flow, failure)]
    yield from _in_forward(flow, [*run.losses, *run.outputs]) or refused or _before_a_choice(flow)


def behind_exception(flow: Dataflow, failure: Failure) -> list[FindingRecord]:
    """Where the NaN began that an op refused, or that code tested just before it raised."""
    if failure.during != "forward" or failure.is_out_of_memory or flow.run.failed_devices:
        return []
    last = flow.run.ops[-1 if failure.op is None else failure.op] if flow.run.ops else None
    if last is None or (failure.op is None and not has_tag(last, Tag.READS_OUT)):
        return []
    # A test makes booleans of the numbers, and reduces those to one.
    tested = flow.upstream(
        data_inputs(last), lambda op, made: data_inputs(op) * (not is_float(made))
    )
    spoiled = [v for v in non_finite(sorted(tested, key=lambda v: v.index)) if _stats(v).nan]
    end = (
        "the last value that was read before the exception"
        if failure.op is None
        else f"{last.name}, which raised"
    )
    return _in_forward(flow, spoiled, end)


def has_infinite_argument(op: OpRecord) -> bool:
    return any(map(math.isinf, leaves([op.args, op.kwargs], float)))


def non_finite_sources(run: Run, backward: PassRecord) -> list[NonFiniteSource]:
    """Where the NaN and inf in the leaves' gradients began."""

    def spoiled(indices: list[int]) -> NodeRecord | None:
        nodes = (backward.nodes[index] for index in indices)
        return next((node for node in nodes if non_finite(filter(None, node.outgoing))), None)

    leaf_of = {backward.grads[leaf]: leaf for leaf in backward.fed_by}
    visited, sources = set(), []
    for grad in non_finite(leaf_of):
        node = spoiled(backward.fed_by[leaf_of[grad]])
        while node and node not in visited:
            visited.add(node)
            if non_finite(filter(None, node.incoming)) and (earlier := spoiled(node.after)):
                node = earlier
            else:
                sources.append(NonFiniteSource(node, run.values[leaf_of[grad]]))
    return sources


def carriers_and_masks(
    flow: Dataflow, harmed: Sequence[ValueRecord]
) -> tuple[dict[ValueRecord, list[ValueRecord]], set[ValueRecord]]:
    """The operands that brought NaN or inf to each value, and the values that only a mask marks."""
    carriers: dict[ValueRecord, list[ValueRecord]] = {}

    def bad_inputs(op: OpRecord, value: ValueRecord) -> list[ValueRecord]:
        # What a write left in place comes last: it may be the garbage of `torch.empty`.
        bad = non_finite(data_inputs(op))
        carriers[value] = sorted(bad, key=lambda each: each.index == value.earlier)
        return carriers[value]

    masks: set[ValueRecord] = set()
    for value in sorted(flow.upstream(harmed, bad_inputs), key=lambda value: value.index):
        if _is_mask(flow, value, carriers.get(value, []), masks):
            masks.add(value)
    return carriers, masks


def _before_a_choice(flow: Dataflow) -> list[FindingRecord]:
    """An index that is picked among NaN scores looks like any other, as a generated token does."""
    choices = {
        scores: op
        for op in flow.tagged(Tag.DISCRETE, Tag.REDUCTION)
        if not all(map(is_float, op.outputs))
        if has_tag(op, Tag.DISCRETE) or len(op.outputs) > 1  # As `max` gives values and indices.
        for scores in filter(is_float, data_inputs(op))
    }
    spoiled = [scores for scores in non_finite(choices) if _stats(scores).nan]
    # NaN in plain data often stands for a missing value, and is sorted to the end on purpose.
    computed = flow.downstream(flow.parameter_uses) if spoiled else set()
    for scores in filter(computed.__contains__, spoiled):
        return _in_forward(flow, [scores], f"the scores that {choices[scores].name} picks from")
    return []


def _in_forward(
    flow: Dataflow, ends: Sequence[ValueRecord], other_end: str = "the output"
) -> list[FindingRecord]:
    harmed = non_finite(dict.fromkeys(ends))
    carriers, masks = carriers_and_masks(flow, harmed)
    found: dict[ValueRecord, FindingRecord] = {}
    for end in harmed:
        if end in masks and end.numel > 1:
            continue  # Masked logits are meant to hold -inf.
        value, reached = end, "the loss" if end in flow.run.losses else other_end
        while op := flow.producer(value):
            sources = [v for v in carriers.get(value, []) if v not in masks]
            if not sources and (value in masks or not has_tag(op, *_TAKES_MASKS)):
                sources = carriers.get(value, [])
            if not sources:
                break
            value = next((v for v in sources if _stats(value).nan and _stats(v).nan), sources[0])
            if has_tag(op, Tag.LOSS) and value is operand(op, "target"):
                reached = "the loss through its target"
        found.setdefault(value, _blame(flow, value, reached))
    return list(found.values())


def _is_mask(
    flow: Dataflow, value: ValueRecord, sources: list[ValueRecord], masks: set[ValueRecord]
) -> bool:
    """Whether every inf in a value was put there on purpose."""
    stats, op = _stats(value), flow.producer(value)
    if stats.nan:
        return False
    if sources:
        return masks.issuperset(sources) and not has_tag(op, Tag.MATRIX_PRODUCT, Tag.CONVOLUTION)
    if op is None:
        return value.role != "parameter" and stats.inf + stats.zeros == value.numel
    return has_infinite_argument(op)


def _blame(flow: Dataflow, value: ValueRecord, reached: str) -> FindingRecord:
    run, op = flow.run, flow.producer(value)
    event, harm = flow.event_of(op), f"and they reach {reached}."
    blamed = event if event and event.kind != EventKind.SCALE else None
    if op and not blamed:
        was_given = has_infinite_argument(op) and not _stats(value).nan
        cause = Cause("One of its arguments is inf.") if was_given else forward_cause(flow, op)
        headline = f"{op.name} makes {_counts(value)}, {harm}"
        evidence = f"{cause.text} {_operands(run, op)}".strip()
        return report(op, headline, evidence, cause.fix, severity="error")
    if blamed and blamed.kind == EventKind.UPDATE:
        headline = f"{blamed.name} leaves {_counts(value)} in {value.name}, {harm}"
        fix = (
            "Its gradient was finite. Check the learning rate, and that eps fits the "
            "weight's dtype."
        )
    else:
        name = "batch" if blamed and blamed.kind == EventKind.FETCH else role_and_name(value)
        headline = f"The {name} {shape_text(value.shape)} already holds {_counts(value)}, {harm}"
        fix = "It was spoiled earlier. tracelab.watch finds the step."
        if value.role in ("input", "result"):
            fix = "Check the data."
    consumer = blamed or next(iter(flow.consumers(value)), None)
    return report(consumer, headline, fix=fix, severity="error")


def _in_backward(flow: Dataflow, backward: PassRecord) -> list[FindingRecord]:
    run, found = flow.run, []
    for source in non_finite_sources(run, backward):
        op, kind = run.ops[source.node.op], "non-finite-gradient"
        reach = f"They reach the gradient of {source.leaf.name or value_text(run, source.leaf)}."
        cause = backward_cause(flow, source.node)
        if arrived := non_finite(filter(None, source.node.incoming)):
            headline = (
                f"The gradient already holds {_counts(arrived[0])} when it reaches this trace."
            )
            evidence = f"They come from code after {op.name} that was not traced. {reach}"
            fix = "Trace the loss and backward() too, to see where they begin."
        elif is_scaled(run, backward) and not cause.text:
            headline = "The scaled gradients overflow in this step."
            evidence = (
                "A GradScaler then skips the update and lowers its scale, as it does in its "
                "first steps."
            )
            event = run.events[backward.event or 0]
            return [report(event, headline, evidence, kind=kind, severity="note")]
        else:
            made = _counts(non_finite(filter(None, source.node.outgoing))[0])
            headline = f"The forward pass is finite, but the backward of {op.name} makes {made}."
            if any(map(is_spoiled, [*data_inputs(op), *op.outputs])):
                headline = f"The backward of {op.name} makes {made}."
            evidence = " ".join(filter(None, [cause.text, _operands(run, op), reach]))
            fix = cause.fix
        found.append(report(op, headline, evidence, fix, kind=kind, severity="error"))
    return found


def _stats(value: ValueRecord) -> Stats:
    assert value.stats is not None
    return value.stats


def _counts(value: ValueRecord) -> str:
    counts = _counted(NaN=_stats(value).nan, inf=_stats(value).inf)
    return f"{' and '.join(counts)} among {count_text(value.numel, 'value')}"


def _counted(**counts: int) -> list[str]:
    return [f"{count:,} {name}" for name, count in counts.items() if count]


def _operands(run: Run, op: OpRecord) -> str:
    parts = []
    for value in data_inputs(op)[:3]:
        if stats := value.stats:
            facts = ", ".join(
                filter(None, [range_text(value), *_counted(zero=stats.zeros, inf=stats.inf)])
            )
            parts.append(f"{value_text(run, value)} ({facts or 'empty'})")
    return f"It got {' and '.join(parts)}." if parts else ""
