"""In-place writes: saves what they would destroy, and gives the result a new Value."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from tracelab.capture.backward import views
from tracelab.capture.values.entries import Entry
from tracelab.capture.values.origins import Origins
from tracelab.capture.values.tracker import Tracker, is_seen_by_autograd
from tracelab.compat.torch_internals import is_view, unobserved, version_of
from tracelab.ops import OpInfo
from tracelab.ops.functions import written_by
from tracelab.records import Args, Kwargs, OpRecord
from tracelab.tensors.checksums import are_equal, checksum
from tracelab.tensors.devices import wait_for
from tracelab.tensors.layouts import NO_VERSION
from tracelab.tensors.store import PRIVATE, Sharing


class Write(NamedTuple):
    """A write that an op is about to make, or may make."""

    tensor: Tensor
    entry: Entry
    is_sure: bool  # Otherwise the version counter or the checksum tells, afterwards.
    checksum: Tensor | None = None


def find_writes(origins: Origins, info: OpInfo, args: Args, kwargs: Kwargs) -> list[Write]:
    sure = written_by(info, args, kwargs)
    writes = {id(tensor): Write(tensor, origins.entry(tensor), True) for tensor in sure}
    for tensor in info.touched(args, kwargs) if info.touched else ():
        if id(tensor) not in writes:
            writes[id(tensor)] = _possible_write(origins, tensor)
    return list(writes.values())


def _possible_write(origins: Origins, tensor: Tensor) -> Write:
    entry = origins.entry(tensor)
    # A large weight has its seal. To read it twice more at each call would cost too much.
    if entry.value.contents is None or entry.storage.sharing is Sharing.BORROWED:
        return Write(tensor, entry, False)
    if origins.tracker.transfers.is_filling(tensor):  # A collective is changing it anyway.
        return Write(tensor, entry, False)
    wait_for(entry.storage.stream, tensor.device)
    return Write(tensor, entry, False, checksum(tensor))


def those_made(writes: list[Write]) -> list[Write]:
    """The writes that the op has made, now that it has run."""
    compared = [w for w in writes if w.checksum is not None]
    pairs = [(w.checksum, checksum(w.tensor)) for w in compared if w.checksum is not None]
    same = are_equal(pairs) if pairs else []
    changed = {id(w.tensor) for w, is_same in zip(compared, same, strict=True) if not is_same}
    return [
        write
        for write in writes
        if write.is_sure
        or id(write.tensor) in changed
        or (write.entry.version != NO_VERSION and write.entry.version != version_of(write.tensor))
    ]


def before_writes(tracker: Tracker, writes: list[Write], op: OpRecord) -> None:
    for tensor, entry, is_sure, _ in writes:
        # This op may or may not write. Copying a large weight just in case costs too much.
        if is_sure or entry.storage.sharing is PRIVATE:
            tracker.before_write(entry)
        if entry.edge and _goes_through_view(tensor, op):
            views.note_hidden_base(tracker.notes, tensor, entry.edge)


def after_writes(tracker: Tracker, writes: list[Write], op: OpRecord) -> None:
    for tensor, entry, *_ in writes:
        tracker.log_write(tensor, entry, op)
    for tensor, entry, *_ in writes:
        if _goes_through_view(tensor, op):
            views.note_write_through(tracker.notes, tensor, entry.edge, op.index)
        tracker.add_version(tensor, entry, op)


@unobserved
def after_failed_writes(tracker: Tracker, writes: list[Write], op: OpRecord) -> None:
    """An op on the CPU may write some elements and then raise. Its version counter stays."""
    for tensor, entry, *_ in writes:
        before = entry.value.tensor if tensor.is_cpu else None
        if before is not None and not are_equal([(checksum(before), checksum(tensor))])[0]:
            partial = tracker.add_unseen_op(f"partial {op.name}", list(op.inputs), "unknown")
            partial.grad_enabled = False
            tracker.log_write(tensor, entry, partial)
            tracker.add_version(tensor, entry, partial)


def _goes_through_view(tensor: Tensor, op: OpRecord) -> bool:
    is_tracked = is_seen_by_autograd(op) and tensor.requires_grad
    return is_tracked and is_view(tensor) and not tensor.is_nested
