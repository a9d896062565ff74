"""The contents that a tensor had at one moment, and questions about many of them at once."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import final

import torch
from torch import Tensor

from tracelab.compat import torch_internals as internals
from tracelab.compat.threads import on_one_thread
from tracelab.compat.torch_internals import unobserved, version_of
from tracelab.records import Stats, ValueRecord
from tracelab.tensors.devices import Stream, wait_for
from tracelab.tensors.layouts import NO_VERSION
from tracelab.tensors.raw import Strides, from_bytes
from tracelab.tensors.seals import Seal, are_intact
from tracelab.tensors.stats import SMALL, rough_norms, summarise, summarise_packed

_CHANGED = "It was changed in place after it was recorded."


class Snapshot:
    """The contents of one value. It never gives numbers other than those that were recorded.

    It starts as a detached alias of the model's tensor, which costs no copy. The `Store` gives it
    a copy before a write that it hears of, and a seal where a write could go unheard. If the
    version counter has moved or the seal is broken, the snapshot gives up the tensor.
    """

    __slots__ = (
        *("data", "version", "seal", "stream", "has_moved", "is_borrowed"),
        *("reason", "summary", "rough_norm", "is_given"),
    )

    def __init__(self, data: Tensor | None, version: int, reason: str | None) -> None:
        self.data = data
        self.version = version
        self.seal: Seal | None = None
        self.stream: Stream | None = None  # On an accelerator: the one that wrote `data`.
        self.has_moved = False  # If set, `data` is a private copy on the host.
        self.is_borrowed = False  # It is the memory of a large weight, or of its `.grad`.
        self.reason = reason  # Why users get no tensor. `data` may still serve for statistics.
        self.summary: Stats | None = None
        self.rough_norm: float | None = None
        self.is_given = False  # It came from outside, or a model or a loss was called with it.

    def is_needed(self) -> bool:
        """Whether it is given, or holds ids, labels or a mask. The rest follows from those."""
        return self.is_given or (self.data is not None and not self.data.is_floating_point())

    def current(self) -> Tensor | None:
        """The tensor, if it still holds what was recorded."""
        return self.unverified() if self.seal is None else verified([self]).get(self)

    def unverified(self) -> Tensor | None:
        """`current`, without a look at the seal. A copy of the result must keep the seal."""
        data = self.data
        if data is None:
            return None
        with internals.no_torch_function():
            if (self.version != NO_VERSION and version_of(data) != self.version) or is_freed(data):
                self.give_up(_CHANGED)
            elif self.stream is not None:
                wait_for(self.stream, data.device)
        return self.data

    def give_up(self, reason: str) -> None:
        self.data, self.seal, self.reason = None, None, reason

    def give_up_if_unsealed(self) -> None:
        """The memory that it was taken from has been written to. Only a seal would show that."""
        if self.data is not None and self.seal is None and not self.has_moved:
            self.give_up(_CHANGED)

    def stats(self) -> Stats | None:
        if self.summary is None:
            summarise_all([self])
        return self.summary

    def tensor(self) -> Tensor | None:
        return None if self.reason else self.current()

    def absence(self) -> str | None:
        if self.reason is None:
            self.current()
        return self.reason

    def was_overwritten(self) -> bool:
        return self.current() is None and self.reason == _CHANGED

    def is_deferred(self) -> bool:
        return self.summary is None and self.is_borrowed and self.data is not None


@final
class SmallCopy(Snapshot):
    """A snapshot that has its own copy from the start. That stays bytes until `data` is read."""

    __slots__ = ("_contents", "_dtype", "_shape", "_strides", "nbytes")

    def __init__(
        self, contents: bytes, strides: Strides, shape: tuple[int, ...], dtype: torch.dtype
    ) -> None:
        super().__init__(None, NO_VERSION, None)
        del self.data
        self._contents, self._strides, self._shape, self._dtype = contents, strides, shape, dtype
        self.nbytes = len(contents)

    def __getattr__(self, name: str) -> Tensor | None:
        """Python calls this only while `data` is not set."""
        if name != "data":
            raise AttributeError(name)
        if contents := self._contents:  # Else another thread has just set it.
            self.data = from_bytes(contents, self._strides, self._shape, self._dtype)
            self._contents = b""
        return self.data

    def is_needed(self) -> bool:
        return self.is_given or not self._dtype.is_floating_point

    def packed(self) -> bytes:
        """The elements in order, for as long as they are only bytes. Otherwise it is empty."""
        return self._contents if self._strides is None else b""

    def absence(self) -> str | None:
        return self.reason if self._contents else super().absence()

    def give_up(self, reason: str) -> None:
        super().give_up(reason)
        self._contents = b""


def verified(snapshots: Iterable[Snapshot]) -> dict[Snapshot, Tensor]:
    """Those that still hold what was recorded, with their tensors. Seals are read in one batch."""
    found = {each: data for each in snapshots if (data := each.unverified()) is not None}
    sealed = {each: (data, each.seal) for each, data in found.items() if each.seal is not None}
    if sealed:
        for snapshot, is_intact in zip(sealed, are_intact(list(sealed.values())), strict=True):
            if not is_intact:
                snapshot.give_up(_CHANGED)
                del found[snapshot]
    return found


@on_one_thread
def summarise_all(snapshots: Iterable[Snapshot]) -> None:
    """Compute the statistics that are still missing, in one batch."""
    others = []
    alike: dict[tuple[int, torch.dtype], dict[Snapshot, bytes]] = defaultdict(dict)
    for each in snapshots:
        if each.summary is None:
            if type(each) is SmallCopy and 0 < len(packed := each.packed()) <= SMALL:
                alike[len(packed), each._dtype][each] = packed  # It is summarised as bytes.
            else:
                others.append(each)
    for (_, dtype), group in alike.items():
        for each, stats in zip(group, summarise_packed(list(group.values()), dtype), strict=True):
            each.summary = stats
    waiting = verified(others)
    for snapshot, summary in zip(waiting, summarise(list(waiting.values())), strict=True):
        snapshot.summary = summary


def prepare_stats(values: Iterable[ValueRecord]) -> None:
    """Compute the statistics of many values in one batch."""
    summarise_all([value.contents for value in values if isinstance(value.contents, Snapshot)])


def quick_norms(values: Sequence[ValueRecord]) -> list[float | None]:
    """Norms that are good enough to judge by. Only doubtful ones cost the full statistics."""
    rough = _finite_rough_norms(values)
    return [rough.get(value) or ((stats := value.stats) and stats.norm) for value in values]


def non_finite(values: Iterable[ValueRecord]) -> list[ValueRecord]:
    """The values that hold NaN or inf."""
    values = list(values)
    clean = _finite_rough_norms(values)
    return [v for v in values if v not in clean and (stats := v.stats) and stats.nan + stats.inf]


def _finite_rough_norms(values: Sequence[ValueRecord]) -> dict[ValueRecord, float]:
    """The finite norms of values with no statistics yet. One that may have underflowed is 0."""
    snapshots = {
        value: value.contents
        for value in values
        if isinstance(value.contents, Snapshot) and value.contents.summary is None
    }
    waiting = verified(each for each in snapshots.values() if each.rough_norm is None)
    for snapshot, fresh in zip(waiting, rough_norms(list(waiting.values())), strict=True):
        snapshot.rough_norm = fresh
    return {
        value: norm if norm > 1e-12 else 0.0
        for value, snapshot in snapshots.items()
        if (norm := snapshot.rough_norm) is not None and math.isfinite(norm)
    }


def storage_bytes(tensor: Tensor) -> int:
    """The memory that holding this tensor keeps alive."""
    try:
        return tensor.untyped_storage().nbytes()
    except RuntimeError:  # Sparse tensors have no storage.
        return _sparse_bytes(tensor)


@unobserved
def _sparse_bytes(tensor: Tensor) -> int:
    return 1 + internals.stored_elements(tensor).nbytes * (1 + 2 * tensor.dim())


def is_freed(tensor: Tensor) -> bool:
    """Whether its storage was resized to 0, as FSDP does. To read it would crash the process."""
    is_plain = type(tensor) is Tensor and not tensor.is_nested
    return is_plain and storage_bytes(tensor) == 0 < tensor.numel()
