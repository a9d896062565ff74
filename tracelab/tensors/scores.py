"""Reads a classifier's scores a few rows at a time, since a language model's are huge."""

from __future__ import annotations

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from tracelab.records import Args, Kwargs

_CHUNK = 2**22  # Elements.


def before_reduction(loss: Callable[..., Tensor], args: Args, kwargs: Kwargs) -> Tensor:
    """One of torch's losses, with `reduction="none"`."""
    kwargs = {key: item for key, item in kwargs.items() if key not in ("size_average", "reduce")}
    with warnings.catch_warnings(action="ignore"):  # The real call has shown them already.
        return loss(*args, **kwargs | {"reduction": "none"})


def row_losses(loss: Callable[..., Tensor], args: Args, kwargs: Kwargs) -> Tensor:
    """As `before_reduction`, for a loss whose first two arguments are scores and labels."""
    scores, labels, *others = args
    if scores.dim() < 2:
        return before_reduction(loss, args, kwargs)
    chunks = zip(scores.split(rows := _rows_at_once(scores)), labels.split(rows), strict=True)
    return torch.cat([before_reduction(loss, (*pair, *others), kwargs) for pair in chunks])


def best_classes(scores: Tensor, dim: int) -> Tensor:
    """The argmax along the classes."""
    if dim == 0:
        return scores.argmax(0)
    return torch.cat([chunk.max(dim).indices for chunk in scores.split(_rows_at_once(scores))])


def _rows_at_once(scores: Tensor) -> int:
    return max(_CHUNK * len(scores) // max(scores.numel(), 1), 1)
