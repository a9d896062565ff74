"""The figures of a whole run that the explorer's first panel shows."""

from __future__ import annotations

import math

from tracelab.facts.modules import parameter_count
from tracelab.facts.steps import steps_of
from tracelab.records import PassRecord, Run
from tracelab.storage.schema.common import Real
from tracelab.storage.schema.view import DepthPoint, Totals
from tracelab.storage.view.numbers import rounded
from tracelab.tensors.snapshots import prepare_stats

MOST_POINTS = 300


def totals_of(run: Run) -> Totals:
    frozen = 0
    for module in run.modules:
        fixed = (v.numel for name, v in module.parameters.items() if name not in module.trainable)
        frozen += sum(fixed) if module.trainable else module.parameter_count
    frozen += sum(v.numel for v in run.inputs if v.role == "parameter" and not v.requires_grad)
    parameters = parameter_count(run)
    return Totals(
        len(run.ops), len(run.calls), parameters, min(frozen, parameters), len(steps_of(run))
    )


def losses_of(run: Run) -> list[Real]:
    """The scalars that the user's backward passes started from. The last is always among them."""
    losses = [value for value in run.losses if value.numel == 1]
    losses = losses[:: -(len(losses) // MOST_POINTS + 1)][::-1]
    prepare_stats(losses)
    return [
        "nan" if stats.nan else "inf" if stats.mean is None else rounded(stats.mean)
        for loss in losses
        if (stats := loss.stats)
    ]


def gradient_flow(run: Run) -> list[DepthPoint]:
    """The gradient's norm at each innermost module, or if there are no modules, at each op.

    It covers one step, so that a loop does not read as a deeper model.
    """
    if not run.gradients.passes:
        return []
    passes, parents = _passes_of_one_step(run), {call.parent for call in run.calls}
    found = [
        (DepthPoint("call", call.index, call.module.path or call.module.type, 0), grad)
        for call in run.calls
        if call.index not in parents and run.gradients.pass_of_call(call.index) in passes
        if (grad := run.boundary_grad(call, "out", 0))
    ]
    if len(found) < 2:
        found = [
            (DepthPoint("op", op.index, op.name, 0), grad)
            for op in run.ops[:: len(run.ops) // (4 * MOST_POINTS) + 1]
            if op.outputs and run.gradients.pass_of_op(op.index) in passes
            if (grad := run.grad_output(op, op.outputs[0]))
        ]
    found = found[:: len(found) // MOST_POINTS + 1]
    prepare_stats(grad for _, grad in found)
    points = []
    for point, grad in found:
        if (stats := grad.stats) and math.isfinite(stats.norm):
            point.number = "nan" if stats.nan + stats.inf else rounded(stats.norm)
            points.append(point)
    return points


def _passes_of_one_step(run: Run) -> set[PassRecord]:
    """In a loop that is only the first pass, because the first picture shows the first step."""
    passes = run.gradients.passes
    return {passes[0]} if sum(each.position is not None for each in passes) > 1 else set(passes)
