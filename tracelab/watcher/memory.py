"""Signs that memory grows with each step."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import psutil
import torch

from tracelab.compat import torch_internals as internals
from tracelab.compat.linux import process_size
from tracelab.records import KeptGraphs
from tracelab.source.ranges import listing_of
from tracelab.tensors.references import TensorReference, reference_to
from tracelab.watcher.entries import CodePosition
from tracelab.watcher.tape import Tape

_MOST_RETAINED = 1_000


def memory_in_use(devices: Iterable[torch.device]) -> int | None:
    """The bytes of this process, and of its tensors on these devices. None if neither is known."""
    size = process_size()
    counts = [size.resident if size else psutil.Process().memory_info().rss]
    for device in devices:
        backend = torch.get_device_module(device)
        if hasattr(backend, "memory_allocated"):
            counts.append(backend.memory_allocated(device))
    return sum(filter(None, counts)) or None


class _RetainedResult(NamedTuple):
    """A result that was alive when its step ended."""

    tensor: TensorReference
    step: int
    position: CodePosition


class RetainedResults:
    """The results with a graph that outlive their step, as in `losses.append(loss)`."""

    def __init__(self) -> None:
        self._alive: list[_RetainedResult] = []

    def add(self, tape: Tape, step: int) -> None:
        if len(self._alive) % 16 == 0 or len(self._alive) >= _MOST_RETAINED:
            self._alive = [each for each in self._alive if each.tensor() is not None]
        if len(self._alive) < _MOST_RETAINED:
            for tensor, position in tape.live_results()[-8:]:
                self._alive.append(_RetainedResult(reference_to(tensor), step, position))

    @internals.unobserved
    def kept_graphs(self) -> KeptGraphs | None:
        self._alive = [e for e in self._alive if getattr(e.tensor(), "requires_grad", False)]
        if not self._alive:
            return None
        first = self._alive[0]
        code, namespace, offset = first.position
        source = listing_of(code, namespace).locate(offset)
        return KeptGraphs(len({each.step for each in self._alive}), first.step, source)
