"""Where the weights of each attention are, whether it is fused or written out."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from typing import NamedTuple

from tracelab.errors import fault_note
from tracelab.facts.cache import per_revision
from tracelab.facts.dataflow import Dataflow
from tracelab.facts.sequences.fused import weights_shape
from tracelab.facts.sequences.softmaxes import Weighing, may_normalise, weighings_of
from tracelab.ops import Tag, data_inputs, has_tag
from tracelab.records import OpRecord, Run

_CHOICES = ("features", "channels", "classes")


class Attentions(NamedTuple):
    """Each attention goes by the index of its fused op, or of the op that normalises its scores."""

    ops: list[int]
    # For heads that are computed one by one and then joined: all of them, for each of them.
    heads: dict[int, tuple[int, ...]]

    def within(self, ops: range, most: int) -> list[tuple[int, ...]]:
        """Those among some ops, each with its heads. Empty if there are more than `most`."""
        found: dict[tuple[int, ...], None] = {}
        for place in range(bisect_left(self.ops, ops.start), bisect_left(self.ops, ops.stop)):
            heads = self.heads.get(op := self.ops[place], (op,))
            found[heads if heads[0] in ops and heads[-1] in ops else (op,)] = None
            if len(found) > most:
                return []
        return list(found)


def is_fused(op: OpRecord) -> bool:
    return has_tag(op, Tag.ATTENTION, Tag.FUSED)


def shape_of_weights(op: OpRecord) -> list[int]:
    return weights_shape(op) or [size or 0 for size in op.outputs[0].shape]


@per_revision
def attentions_of(run: Run) -> Attentions:
    """It never raises. If the records cannot be followed, there is none."""
    try:
        return _find(run)
    except Exception as error:
        if run.findings is None:  # The ops of a loaded run can have any arguments at all.
            fault_note(error, "No attention weights are offered.")
        return Attentions([], {})


def _find(run: Run) -> Attentions:
    flow = Dataflow(run)
    # Most products are layers. To leave them out spares asking what each of their inputs is.
    flow.contractions = [
        each
        for each in (flow.contractions if may_normalise(flow) else ())
        if "parameter" not in (each.first.value.role, each.second.value.role)
    ]
    # For each attention, the op that applies its weights.
    applied = {op: op for op in flow.tagged(Tag.ATTENTION, Tag.FUSED) if weights_shape(op)}
    applied |= {each.softmax: each.op for each in weighings_of(flow) if _attends(flow, each)}
    ops = sorted(applied, key=lambda op: op.index)
    joined = defaultdict(list)
    for op in ops:
        result = applied[op].outputs[0]
        if not flow.axes.holding(result, "heads") and len(shape_of_weights(op)) <= 3:
            for taker in flow.consumers(result, through=(Tag.KEEPS_NUMBERS, Tag.DROPOUT)):
                if has_tag(taker, Tag.JOINS):
                    joined[taker].append(op)
    groups = (tuple(op.index for op in each) for each in joined.values() if _are_heads(run, each))
    return Attentions([op.index for op in ops], {op: group for group in groups for op in group})


def _attends(flow: Dataflow, weighing: Weighing) -> bool:
    """A router or a classifier also weighs vectors, but along the outputs of a layer."""
    roles = flow.axes.roles(weighing.weights.value)
    keys = [roles[dim] for dim in weighing.weights.summed]
    is_choice = any(role in _CHOICES and roles.count(role) == 1 for role in keys)
    return not is_choice and None not in weighing.softmax.outputs[0].shape


def _are_heads(run: Run, ops: list[OpRecord]) -> bool:
    """The steps of a decoder are joined too, but each of those feeds the next."""
    if len({tuple(shape_of_weights(op)) for op in ops}) > 1:
        return False
    heads, fed = set(ops), set(ops[0].outputs)
    for op in run.ops[ops[0].index + 1 : ops[-1].index + 1]:
        is_fed = not fed.isdisjoint(data_inputs(op))
        if is_fed and op in heads:
            return False
        if is_fed or op in heads:
            fed.update(op.outputs)
    return True
