"""Gradient × activation: to first order, how much each value adds to one chosen element."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tracelab.capture.session import Session
from tracelab.records import ValueRecord
from tracelab.rerun.control import seen_ops
from tracelab.rerun.edits import Addresses
from tracelab.rerun.what_if import rerun


def attribute(session: Session, value: ValueRecord, index: Sequence[int]) -> dict[int, float]:
    """By the index of a value. It takes a rerun, so the trace's own gradients stay as they are."""
    caught: list[Tensor] = []
    edit = Addresses(session.conditions).edit(value, caught.append)
    done = rerun(session, [edit], lambda: caught[0][tuple(index)])
    if done.note:
        raise ValueError("The weights have changed since the trace. Trace again.")
    again = done.session.run
    if not again.gradients.passes:
        raise ValueError(
            "That element has no gradient. It must depend on something that requires grad."
        )
    pairs = list(zip(session.run.inputs, again.inputs, strict=False))
    repeated = (op for op in seen_ops(again) if op.index != done.first_edit)
    for old, new in zip(seen_ops(session.run), repeated, strict=False):
        if old.name == new.name:
            pairs += zip(old.outputs, new.outputs, strict=False)
    scores = {}
    for old_value, new_value in pairs:
        grad = again.grad(new_value, again.gradients.passes[-1])
        activation, slope = new_value.tensor, grad and grad.tensor
        if activation is not None and slope is not None and activation.layout == torch.strided:
            # A masked score is -inf, and has a gradient of 0.
            products = (activation.cpu() * slope.cpu()).masked_fill(slope.cpu() == 0, 0)
            scores[old_value.index] = float(products.real.sum(dtype=torch.float64))
    return scores
