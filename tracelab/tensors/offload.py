"""Moves kept tensors from an accelerator to the host, so that a model that just fits still fits."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from tracelab.compat.torch_internals import unobserved
from tracelab.tensors.layouts import NO_VERSION
from tracelab.tensors.snapshots import Snapshot, storage_bytes, verified

_SHARE = 25  # tracelab holds at most one part in this many of what the run itself holds.
_FEWEST_BYTES = 2**16
_SHARE_OF_FREE = 16


class _FlatStorage(NamedTuple):
    """A whole storage as one row, and the snapshots that are views of it."""

    row: Tensor
    snapshots: list[Snapshot]


class Offloader:
    """Collects the snapshots on one device, and moves them in batches, with one transfer each.

    A snapshot is an alias of the model's tensor, and so keeps memory alive that eager code would
    free. How much room there is cannot be known, so the batch is a small share of what the run is
    seen to need, or of what the device says is free.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._waiting: dict[object, list[Snapshot]] = defaultdict(list)  # By storage.
        self._waiting_bytes = 0
        self._weight_bytes = self._activation_bytes = self._most_bytes = 0
        self._least = max(_FEWEST_BYTES, _free_bytes(device) // _SHARE_OF_FREE)

    @property
    def batch_bytes(self) -> int:
        return max(self._least, self._most_bytes // _SHARE)

    def count_in_use(self, nbytes: int, is_weight: bool) -> None:
        """The run holds this much more: for good, or until its next backward pass."""
        self._weight_bytes += nbytes * is_weight
        self._activation_bytes += nbytes * (not is_weight)
        self._most_bytes = max(self._most_bytes, self._weight_bytes + self._activation_bytes)

    def start_pass(self) -> None:
        self._activation_bytes = 0

    def add(self, snapshot: Snapshot, storage: object, nbytes: int) -> None:
        self._waiting_bytes += 0 if storage in self._waiting else nbytes
        self._waiting[storage].append(snapshot)
        if self._waiting_bytes > self.batch_bytes:
            self.flush()

    @unobserved
    def flush(self) -> None:
        groups, self._waiting, self._waiting_bytes = self._waiting, defaultdict(list), 0
        verified(snapshot for group in groups.values() for snapshot in group)
        small: dict[torch.dtype, list[_FlatStorage]] = defaultdict(list)
        for block in (block for group in groups.values() for block in self._blocks(group)):
            if block.row.nbytes > self.batch_bytes // 2:  # Packing would double its size.
                _point_at(block.row.cpu(), block.snapshots)
            else:
                small[block.row.dtype].append(block)
        for blocks in small.values():
            packed = torch.cat([block.row for block in blocks]).cpu()
            for block, row in zip(blocks, packed.split([len(b.row) for b in blocks]), strict=True):
                _point_at(row.clone(), block.snapshots)

    def _blocks(self, snapshots: list[Snapshot]) -> Iterable[_FlatStorage]:
        """A snapshot that is no plain view of its storage moves by itself, here and now."""
        blocks: dict[object, _FlatStorage] = {}
        for snapshot in snapshots:
            data = snapshot.data
            if data is None or data.device != self.device or type(data) is not Tensor:
                continue
            is_odd = data.layout != torch.strided or data.is_nested or data.is_quantized
            if is_odd or data.is_conj() or data.is_neg() or data.nbytes * 4 < storage_bytes(data):
                _settle(snapshot, data.cpu())
                continue
            key = data.untyped_storage().data_ptr(), data.dtype
            if key not in blocks:
                blocks[key] = _FlatStorage(
                    data.as_strided([storage_bytes(data) // data.element_size()], [1], 0), []
                )
            blocks[key].snapshots.append(snapshot)
        return blocks.values()


def move_to_host(snapshot: Snapshot) -> None:
    if (data := snapshot.current()) is not None:
        _settle(snapshot, data.cpu())


def _point_at(row: Tensor, snapshots: list[Snapshot]) -> None:
    for snapshot in snapshots:
        if (data := snapshot.data) is not None:
            _settle(snapshot, row.as_strided(data.shape, data.stride(), data.storage_offset()))


def _settle(snapshot: Snapshot, on_host: Tensor) -> None:
    snapshot.data, snapshot.version, snapshot.seal = on_host, NO_VERSION, None
    snapshot.stream, snapshot.has_moved, snapshot.is_borrowed = None, True, False


def _free_bytes(device: torch.device) -> int:
    ask = getattr(torch.get_device_module(device), "mem_get_info", None)
    return int(ask(device)[0]) if ask else 0


@unobserved
def has_failed(device: torch.device) -> bool:
    """Whether a device has had an error after which nothing can be read from it."""
    try:
        torch.zeros(1, device=device).cpu()
    except RuntimeError as error:
        return not isinstance(error, torch.OutOfMemoryError)
    return False
