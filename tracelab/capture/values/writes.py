"""In-place writes: saves what they would destroy, and gives the result a new Value."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from tracelab.capture.backward import views
from tracelab.capture.observers import Args, Kwargs
from tracelab.capture.values.origins import Origins
from tracelab.capture.values.tracker import Entry, Tracker, is_seen_by_autograd
from tracelab.compat.torch_internals import is_view, version_of
from tracelab.ops import OpInfo
from tracelab.ops.catalogue import entry_of
from tracelab.ops.writes import written_by_keyword
from tracelab.records import OpRecord
from tracelab.tensors.snapshots import NO_VERSION
from tracelab.tensors.store import PRIVATE


class Write(NamedTuple):
    """A write that an op is about to make, or may make."""

    tensor: Tensor
    entry: Entry
    is_sure: bool  # Otherwise the version counter tells, afterwards.

    def has_happened(self) -> bool:
        version = self.entry.version
        return self.is_sure or (version != NO_VERSION and version != version_of(self.tensor))


def find_writes(origins: Origins, info: OpInfo, args: Args, kwargs: Kwargs) -> list[Write]:
    sure = info.written(args, kwargs) if info.written else []
    if kwargs and not sure:
        sure = written_by_keyword(entry_of(info.qualified), args, kwargs)
    maybe = info.touched(args, kwargs) if info.touched else []
    writes = {id(tensor): Write(tensor, origins.entry(tensor), False) for tensor in maybe}
    writes |= {id(tensor): Write(tensor, origins.entry(tensor), True) for tensor in sure}
    return list(writes.values())


def before_writes(tracker: Tracker, writes: list[Write], op: OpRecord) -> None:
    is_writer = any(write.is_sure for write in writes)
    for tensor, entry, _ in writes:
        # This op may or may not write. Copying a large weight just in case costs too much.
        if is_writer or entry.storage.sharing is PRIVATE:
            tracker.before_write(entry)
        if tracker.before_outside_write and entry.storage.sharing is not PRIVATE:
            tracker.before_outside_write(tensor)
        if entry.edge and _goes_through_view(tensor, op):
            views.note_hidden_base(tracker.notes, tensor, entry.edge)


def after_writes(tracker: Tracker, writes: list[Write], op: OpRecord) -> None:
    for tensor, entry, _ in writes:
        tracker.log_write(tensor, entry, op)
    for tensor, entry, _ in writes:
        if _goes_through_view(tensor, op):
            views.note_write_through(tracker.notes, tensor, entry.edge, op.index)
        tracker.add_version(tensor, entry, op)


def _goes_through_view(tensor: Tensor, op: OpRecord) -> bool:
    is_tracked = is_seen_by_autograd(op) and tensor.requires_grad
    return is_tracked and is_view(tensor) and not tensor.is_nested
