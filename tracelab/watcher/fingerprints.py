"""Reads, at every step, the few numbers that tell why two runs part.

They are read from what the tape holds anyway, and each costs the same however large the model is.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor, nn

from tracelab.capture.training.updates import group_settings
from tracelab.compat.torch_internals import unobserved
from tracelab.records import StepNumbers
from tracelab.tensors.layouts import is_plain
from tracelab.tensors.raw import PLAIN_DTYPES, is_in_host_memory, to_bytes
from tracelab.tensors.snapshots import is_freed
from tracelab.tensors.stats import total_norm
from tracelab.watcher.entries import CodeEntry, ExternalTensor, TapeEntry, arguments_of
from tracelab.watcher.weights import WatchedWeights

_WEIGHT_ELEMENTS = 32
_MOST_TENSORS = 4
_WHOLE_BYTES, _SAMPLED_BYTES = 2**16, 2**14


class Fingerprint:
    """Collects the last fields of one step's `StepNumbers`. What cannot be read stays None."""

    def __init__(self) -> None:
        self._found: dict[str, float] = {}  # By field.
        self._waiting: list[tuple[str, bytes | Tensor]] = []  # To read a device now would stall it.
        self._state = 0, 0.0  # That of the optimizer that is about to step.
        self.clip = math.inf  # The limit of the gradients that the next update takes.

    @unobserved
    def add_data(self, behind: Sequence[TapeEntry]) -> None:
        """Call it before the pass frees the data. It reads only the first few tensors."""
        self.clip = math.inf
        calls = [entry for entry in behind if isinstance(entry, CodeEntry)]
        ops = (entry for entry in reversed(behind) if not isinstance(entry, CodeEntry))
        for name, entries in (("inputs", calls), ("targets", ops)):
            for tensor in islice(_data_of(entries), _MOST_TENSORS):
                self._waiting.append((name, _contents_of(tensor)))
        for owner, access, before in (calls[0].random or ()) if calls else ():
            self._mix("random", then := _bytes_of(before[0]))
            has_drawn = self._found.get("draws") or then != _bytes_of(access.read(owner)[0])
            self._found["draws"] = float(has_drawn)

    @unobserved
    def read(self, weights: WatchedWeights, is_sampled: bool) -> None:
        """Call it when the gradients have just been read, so that no device is busy."""
        for name, contents in self._waiting:
            self._mix(name, _bytes_of(contents))
        self._waiting = []
        if "weights" not in self._found and (matrix := weights.last_matrix) is not None:
            if _is_readable(data := matrix.detach()):
                row = data[(0,) * (data.dim() - 1)] if data.dim() else data[None]
                self._found["weights"] = sum(map(abs, row[:_WEIGHT_ELEMENTS].tolist()))
                if is_sampled:
                    held = (t.detach() for t in weights.tensors if type(t) is nn.Parameter)
                    self._found["all_weights"] = total_norm([*filter(_is_readable, held)])

    @unobserved
    def note_state(self, optimizer: torch.optim.Optimizer) -> None:
        """Before an update. A count that lies on a device is not worth the wait."""
        first = next(iter(optimizer.state.values()), None)
        count = first.get("step") if isinstance(first, dict) else None
        if type(count) is Tensor and count.is_cpu and count.numel() == 1:
            count = count.item()
        self._state = len(optimizer.state), count if isinstance(count, int | float) else 0

    def add_update(self, rates: Sequence[float]) -> None:
        numbers = zip(("states", "updates", "rates"), (*self._state, sum(rates)), strict=True)
        for name, number in numbers:
            self._found[name] = self._found.get(name, 0) + number
        self._found["clip"] = self.clip

    def added_to(self, numbers: StepNumbers) -> StepNumbers:
        return numbers._replace(**self._found)  # type: ignore[arg-type]

    def _mix(self, name: str, contents: bytes) -> None:
        self._found[name] = zlib.crc32(contents, int(self._found.get(name, 0)))


def settings_of(optimizer: torch.optim.Optimizer) -> dict[str, str]:
    """Its class, and each plain setting with the values that the groups have for it."""
    found: dict[str, dict[str, None]] = {"class": {type(optimizer).__name__: None}}
    for group in group_settings(optimizer):
        for name, text in group.items():
            found.setdefault(name, {})[text] = None
    return {name: " and ".join(texts) for name, texts in found.items()}


def _data_of(entries: Iterable[TapeEntry]) -> Iterator[Tensor]:
    """What these entries took that is no weight, and that no gradient goes on from."""
    for place in (place for entry in entries for place in arguments_of(entry)):
        if not (place.entry and place.entry.has_graph):
            tensor = place.tensor if isinstance(place, ExternalTensor) else place.reference()
            if type(tensor) is Tensor and _is_readable(tensor):
                yield tensor


def _contents_of(tensor: Tensor) -> bytes | Tensor:
    """Its elements in order: as bytes, or on a device as a small copy."""
    if is_in_host_memory(tensor, _WHOLE_BYTES) and tensor.is_contiguous():
        return to_bytes(tensor)[0]
    return _thinned(tensor.detach()).clone(memory_format=torch.contiguous_format)


def _thinned(tensor: Tensor) -> Tensor:
    """Of a large tensor, evenly spaced elements. The batch's axis is thinned last."""
    if tensor.nbytes <= _WHOLE_BYTES:
        return tensor
    sizes, size = list(tensor.shape), tensor.nbytes
    strides = [1] * len(sizes)
    while size > _SAMPLED_BYTES:
        dim = max(range(len(sizes)), key=lambda at: (at > 0 and sizes[at] > 1, sizes[at]))
        strides[dim], sizes[dim], size = 2 * strides[dim], (sizes[dim] + 1) // 2, size // 2
    return tensor[tuple(slice(None, None, stride) for stride in strides)]


def _is_readable(tensor: Tensor) -> bool:
    if tensor.dtype not in PLAIN_DTYPES or not is_plain(tensor) or tensor.is_meta:
        return False
    return tensor.numel() > 0 and not is_freed(tensor)


def _bytes_of(contents: bytes | Tensor) -> bytes:
    return contents if isinstance(contents, bytes) else to_bytes(contents.cpu())[0]
