"""Measures how far an update moves a tensor, without a copy of a large one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tracelab.compat.torch_internals import stored_elements, unobserved
from tracelab.tensors.snapshots import is_freed
from tracelab.tensors.stats import has_nonzero, rough_norms

_SAMPLE_SIZE = 4096


class Change(NamedTuple):
    moved: bool
    relative: float | None  # The norm of the change over the norm before. None if that was 0.
    share: float | None  # In half precision: the share of the elements that changed.
    moved_by: float  # The norm of the change. From a sample, it is scaled up to the whole tensor.
    size: float  # The norm before, likewise.


class Baseline:
    """Some elements of a parameter, from before an update, with one that has a gradient."""

    @unobserved
    def __init__(self, parameter: Tensor, is_whole: bool = False) -> None:
        self.parameter = parameter
        self.positions = None if is_whole else _positions(parameter)
        self.before = self.read().clone()

    def read(self) -> Tensor:
        elements = stored_elements(self.parameter.detach())
        if is_freed(elements):  # No change can be measured, and none can be ruled out.
            return elements.new_full((), math.nan)
        return elements if self.positions is None else elements.take(self.positions)


@unobserved
def changes_since(baselines: Sequence[Baseline]) -> list[Change]:
    differences = [each.read() - each.before for each in baselines]
    norms = rough_norms([*differences, *(each.before for each in baselines)])
    changes = []
    for baseline, difference, moved_by, size in zip(
        baselines, differences, norms, norms[len(baselines) :], strict=False
    ):
        # The square of a tiny change can round to 0.
        moved = moved_by != 0 or has_nonzero(difference)
        is_half = difference.element_size() == 2 and difference.numel() and not difference.is_meta
        share = int(difference.count_nonzero()) / difference.numel() if is_half else None
        relative = moved_by / size if 0 < size < math.inf else None
        scale = math.sqrt(baseline.parameter.numel() / max(difference.numel(), 1))
        changes.append(Change(moved, relative, share, scale * moved_by, scale * size))
    return changes


def _positions(parameter: Tensor) -> Tensor | None:
    """None for all. An embedding's gradient is zero in most rows, so a sample could miss it."""
    count, grad = stored_elements(parameter).numel(), parameter.grad
    if count <= _SAMPLE_SIZE or parameter.is_meta:
        return None
    positions = torch.arange(0, count, count // _SAMPLE_SIZE | 1, device=parameter.device)
    if grad is None:
        return positions
    if grad.is_sparse:
        grad = grad.coalesce()
        entry, place = divmod(_peak(grad.values()), math.prod(grad.values().shape[1:]))
        index = grad.indices()[:, entry].tolist() if len(grad.values()) else []
        busy = place + sum(at * math.prod(grad.shape[dim + 1 :]) for dim, at in enumerate(index))
    elif (elements := stored_elements(grad)).take(positions).any():
        return positions
    else:
        busy = _peak(elements)
    return torch.cat([positions, positions.new_tensor([busy])])


def _peak(tensor: Tensor) -> int:
    return int(tensor.abs().argmax()) if tensor.numel() else 0
