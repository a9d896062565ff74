"""Gradients that fade or swell on their way back through the layers."""

from __future__ import annotations

import math
import statistics
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from tracelab.checks.registry import check
from tracelab.checks.report import Findings, first_and_last, report
from tracelab.facts.dataflow import Dataflow
from tracelab.facts.describe import path_text
from tracelab.records import FindingRecord, OpRecord, PassRecord, Run, ValueRecord
from tracelab.tensors.snapshots import quick_norms

# Healthy pretrained models span up to 3,000 times, and not steadily.
_SPAN = 1e4
_FEWEST_LAYERS = 4
_STEADINESS = 0.9  # The correlation of depth with the logarithm of the norm.
_LARGEST_JUMP = 0.6  # The share of the whole change that one layer may cause.


class _WeightUse(NamedTuple):
    """An op that uses a weight, at the end of the longest chain of such ops."""

    op: OpRecord
    grad: ValueRecord  # Of its output.
    depth: int
    before: _WeightUse | None


def first_and_last_passes(run: Run) -> list[PassRecord]:
    """How the training began and how it ended. The steps between would say the same again."""
    return first_and_last(
        run.gradients.passes, lambda p: p.event is None or run.events[p.event].stack
    )


@check("exploding", rank=670)
@check("vanishing", rank=680)
def vanishing_or_exploding(flow: Dataflow) -> Findings:
    run = flow.run
    weights = {v: ops for v, ops in flow.parameter_uses.items() if len(v.shape) > 1}
    if not flow.parameter_uses:  # Plain tensors as weights.
        plain = (v for v in run.inputs if v.requires_grad and len(v.shape) > 1)
        weights = {v: ops for v in plain if (ops := flow.consumers(v))}
    for backward in first_and_last_passes(run):
        ran = {node.op for node in backward.nodes}
        uses = [own for ops in weights.values() if (own := [op for op in ops if op.index in ran])]
        if finding := _trend(run, _deepest_chain(run, backward, {ops[-1] for ops in uses})):
            yield finding
        elif any(len(ops) >= _FEWEST_LAYERS for ops in uses):
            every_use = {op for ops in uses for op in ops}
            if finding := _trend(run, _deepest_chain(run, backward, every_use)):
                # A recurrent model is meant to forget, but not to blow up.
                yield replace(finding, severity="note") if finding.kind == "vanishing" else finding


def _trend(run: Run, chain: list[_WeightUse]) -> FindingRecord | None:
    found = zip(chain, quick_norms([layer.grad for layer in chain]), strict=True)
    norms = {layer.op: norm for layer, norm in found if norm and math.isfinite(norm)}
    ops, logs = list(norms), [math.log(norm) for norm in norms.values()]
    if len(logs) < _FEWEST_LAYERS:
        return None
    first, last = sorted([logs.index(min(logs)), logs.index(max(logs))])
    span = logs[first : last + 1]
    change = abs(span[-1] - span[0])
    if len(span) < _FEWEST_LAYERS or change < math.log(_SPAN):
        return None
    # A gate or another side branch can lie far below the main path, to which the gradient returns.
    outside = [(log, logs[first]) for log in logs[:first]] + [
        (log, logs[last]) for log in logs[last:]
    ]
    if any(abs(log - end) > change / 2 for log, end in outside):
        return None
    is_steady = abs(statistics.correlation(range(len(span)), span)) >= _STEADINESS
    if not is_steady or max(abs(b - a) for a, b in pairwise(span)) > _LARGEST_JUMP * change:
        return None
    early, late = ops[first], ops[last]
    kind, verb = ("vanishing", "shrinks") if norms[early] < norms[late] else ("exploding", "grows")
    factor = math.exp(change / (len(span) - 1))
    finding = report(
        run,
        kind,
        early,
        f"The gradient {verb} steadily, about {factor:.2g} times a layer over {len(span)} layers.",
        f"Its norm is {norms[late]:.3g} at {_name(run, late)} and {norms[early]:.3g} at "
        f"{_name(run, early)}.",
        "Scale the weights to suit the activation (nn.init.kaiming_normal_), or add residuals.",
    )
    return replace(finding, related_ops=tuple(op.index for op in ops[first + 1 : last + 1]))


def _deepest_chain(run: Run, backward: PassRecord, uses: set[OpRecord]) -> list[_WeightUse]:
    """The longest path through these ops, from the input to the output."""
    if len(uses) < _FEWEST_LAYERS:
        return []
    deepest: dict[int | None, _WeightUse] = {}  # By op: the deepest layer that leads to it.
    for op in run.ops[min(op.index for op in uses) : max(op.index for op in uses) + 1]:
        feeding = (deepest[value.producer] for value in op.inputs if value.producer in deepest)
        layer = max(feeding, key=lambda each: each.depth, default=None)
        if op in uses and op.outputs and (grad := run.grad(op.outputs[0], backward)):
            layer = _WeightUse(op, grad, layer.depth + 1 if layer else 1, layer)
        if layer:
            deepest[op.index] = layer
    chain = []
    end = max(deepest.values(), key=lambda each: each.depth, default=None)
    while end:
        chain.append(end)
        end = end.before
    return chain[::-1]


def _name(run: Run, op: OpRecord) -> str:
    return path_text(run.path_of(op) or "") or f"{op.name} (op {op.index})"
