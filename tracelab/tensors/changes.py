"""Measures how far an update moves a tensor, without a copy of a large one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tracelab.compat.torch_internals import is_wrapper, plain_parts, stored_elements, unobserved
from tracelab.tensors.raw import RAW_DTYPES, as_integers
from tracelab.tensors.snapshots import is_freed
from tracelab.tensors.stats import has_nonzero, rough_norms

_SAMPLE_SIZE = 4096


class WeightChange(NamedTuple):
    """How far an update moved one tensor."""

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
        # A quantised weight's stored numbers show whether it moved, and not how far.
        self.is_encoded = (elements := _elements(parameter)).dtype != parameter.dtype
        self.has_numbers = _can_be_read(elements)
        self.positions = None if is_whole else _positions(parameter)
        self.before = self.read().clone()

    def read(self) -> Tensor:
        elements = _elements(self.parameter)
        if not _can_be_read(elements):  # No change can be measured, or ruled out.
            return torch.tensor(math.nan, device="cpu")
        picked = elements if self.positions is None else _pick(elements, self.positions)
        return picked.float() if self.is_encoded else picked


@unobserved
def changes_since(baselines: Sequence[Baseline]) -> list[WeightChange]:
    differences = [each.read() - each.before for each in baselines]
    norms = rough_norms([*differences, *(each.before for each in baselines)])
    changes = []
    for baseline, difference, moved_by, size in zip(
        baselines, differences, norms, norms[len(baselines) :], strict=False
    ):
        # The square of a tiny change can round to 0.
        moved = moved_by != 0 or has_nonzero(difference)
        is_half = difference.element_size() == 2 and difference.numel()
        share = int(difference.count_nonzero()) / difference.numel() if is_half else None
        relative = moved_by / size if 0 < size < math.inf and not baseline.is_encoded else None
        scale = math.sqrt(baseline.parameter.numel() / max(difference.numel(), 1))
        changes.append(WeightChange(moved, relative, share, scale * moved_by, scale * size))
    return changes


def _can_be_read(elements: Tensor) -> bool:
    return not (is_freed(elements) or elements.is_meta)


def _positions(parameter: Tensor) -> Tensor | None:
    """None for all. An embedding's gradient is zero in most rows, so a sample could miss it."""
    own, grad = _elements(parameter), parameter.grad
    count = own.numel()
    if count <= _SAMPLE_SIZE or own.is_meta:
        return None
    positions = torch.arange(0, count, count // _SAMPLE_SIZE | 1, device=own.device)
    if grad is None:
        return positions
    if grad.is_sparse:
        grad = grad.coalesce()
        entry, place = divmod(_peak(grad.values()), math.prod(grad.values().shape[1:]))
        index = grad.indices()[:, entry].tolist() if len(grad.values()) else []
        busy = place + sum(at * math.prod(grad.shape[dim + 1 :]) for dim, at in enumerate(index))
    elif (elements := _elements(grad)).numel() != count or _pick(elements, positions).any():
        return positions
    else:
        busy = _peak(elements)
    return torch.cat([positions, positions.new_tensor([busy])])


def _elements(tensor: Tensor) -> Tensor:
    """A plain tensor. For a subclass, such as a quantised weight, the largest that it holds."""
    elements = stored_elements(tensor.detach())
    if is_wrapper(elements):
        unknown = torch.tensor(math.nan, device="cpu")
        elements = max(plain_parts(elements), key=Tensor.numel, default=unknown)
    return as_integers(elements) if elements.dtype in RAW_DTYPES else elements


def _pick(tensor: Tensor, positions: Tensor) -> Tensor:
    """What `take` does, which MPS lacks."""
    return tensor.reshape(-1).index_select(0, positions)


def _peak(tensor: Tensor) -> int:
    return int(tensor.abs().argmax()) if tensor.numel() else 0
