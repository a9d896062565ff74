"""The contents that a tensor had at one moment, and questions about many of them at once."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from tracelab.compat import torch_internals as internals
from tracelab.compat.torch_internals import unobserved, version_of
from tracelab.records import Stats, ValueRecord
from tracelab.tensors.raw import RAW_DTYPES, as_integers
from tracelab.tensors.stats import rough_norms, summarise

NO_VERSION = -1  # Of a tensor that has no version counter, or of a copy that nobody else holds.
_CHANGED = "It was changed in place after it was recorded."
_SAMPLE_SIZE = 61


class Snapshot:
    """The contents of one value. It never gives numbers other than those that were recorded.

    It starts as a detached alias of the model's tensor, which costs no copy. The `Store` gives it
    a copy before a write that it hears of. After any other write the snapshot finds that the
    version counter or its sample has changed, and gives up the tensor.
    """

    __slots__ = ("data", "has_moved", "reason", "rough_norm", "sample", "summary", "version")

    def __init__(self, data: Tensor, version: int, reason: str | None) -> None:
        self.data: Tensor | None = data
        self.version = version
        self.has_moved = False  # To the host, where nobody else can write to it.
        self.reason = reason  # Why users get no tensor. `data` may still serve for statistics.
        self.summary: Stats | None = None
        self.sample: Tensor | None = None  # Set where a write may leave the version as it is.
        self.rough_norm: float | None = None

    def current(self) -> Tensor | None:
        """The tensor, if it still holds what was recorded."""
        data = self.data
        if data is None:
            return None
        with internals.no_torch_function():
            changed = self.version != NO_VERSION and version_of(data) != self.version
            changed = changed or is_freed(data)
            if not changed and self.sample is not None:
                changed = not torch.equal(sample_of(data), self.sample)
        if changed:
            self.data, self.reason = None, _CHANGED
        return self.data

    def stats(self) -> Stats | None:
        if self.summary is None:
            summarise_all([self])
        return self.summary

    def tensor(self) -> Tensor | None:
        return None if self.reason else self.current()

    def absence(self) -> str | None:
        self.current()
        return self.reason

    def is_deferred(self) -> bool:
        return self.summary is None and self.sample is not None and self.data is not None


@unobserved
def has_other_contents(tensor: Tensor, value: ValueRecord) -> bool:
    """Whether a tensor differs from the copy that was kept of it. False if there is none."""
    kept = value.contents.data if isinstance(value.contents, Snapshot) else None
    if (
        kept is None
        or (kept.shape, kept.device) != (tensor.shape, tensor.device)
        or torch.equal(kept, tensor)
    ):
        return False
    return not bool(((kept == tensor) | (kept.isnan() & tensor.isnan())).all())


def summarise_all(snapshots: Iterable[Snapshot]) -> None:
    """Compute the statistics that are still missing, in one batch."""
    waiting = {
        s: data for s in snapshots if s.summary is None and (data := s.current()) is not None
    }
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
    waiting = {
        snapshot: data
        for snapshot in snapshots.values()
        if snapshot.rough_norm is None and (data := snapshot.current()) is not None
    }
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
    """FSDP shrinks storages under their tensors. To read one would crash the process."""
    is_plain = type(tensor) is Tensor and not tensor.is_nested
    return is_plain and storage_bytes(tensor) == 0 < tensor.numel()


def sample_of(tensor: Tensor) -> Tensor:
    """The bits of some elements, to notice a write through `.data`, which bumps no version."""
    if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_quantized:
        return torch.empty(0)
    with internals.no_transforms():
        tensor = as_integers(tensor) if tensor.dtype in RAW_DTYPES else tensor
        if tensor.is_contiguous():
            picked = tensor.view(-1)[:: tensor.numel() // _SAMPLE_SIZE | 1]
        else:
            picked = tensor[tuple(slice(None, None, size // 4 + 1) for size in tensor.shape)]
        return picked.clone(memory_format=torch.contiguous_format).view(torch.uint8)
