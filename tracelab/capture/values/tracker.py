"""Knows which Value each live tensor is, through views and in-place writes."""

from __future__ import annotations

import sys

import torch
from torch import Tensor, is_grad_enabled, nn

from tracelab.capture.backward import views
from tracelab.capture.backward.graph import OUTSIDE, Edge, GraphNotes
from tracelab.capture.forward.stacks import Stacks
from tracelab.capture.values.entries import Alias, Entry, TrackedStorage, Unlinked
from tracelab.capture.values.exposure import Exposure
from tracelab.capture.values.transfers import Transfers
from tracelab.capture.values.write_log import LoggedWrite
from tracelab.capture.writer import Writer
from tracelab.compat import hooks
from tracelab.compat import torch_internals as internals
from tracelab.compat.references import is_held_by_python
from tracelab.compat.torch_internals import base_of, is_view, storage_address, version_of
from tracelab.ops import Tag, data_inputs, has_tag
from tracelab.records import OpRecord, Role, ValueRecord
from tracelab.tensors.layouts import (
    NO_VERSION,
    NOWHERE,
    Layout,
    address_of,
    blocks_of,
    layout_of,
    shape_of,
    version_or_none,
)
from tracelab.tensors.references import MARK, TensorReference, reference_to
from tracelab.tensors.snapshots import Snapshot
from tracelab.tensors.store import BORROW_ABOVE, PRIVATE, Sharing, Store

_PLAIN_TYPES = (Tensor, nn.Parameter)


class Tracker:
    """Maps live tensors to Values. A Value never changes: a write makes a new version.

    It holds tensors weakly, apart from those that came from outside. A write is logged once, on the
    storage, and each other view of that storage catches up when it is next used.
    """

    def __init__(self, writer: Writer, store: Store, notes: GraphNotes, stacks: Stacks) -> None:
        self.writer = writer
        self.run = writer.run
        self.store, store.logged = store, writer.log.values
        self.notes = notes
        self.stacks = stacks
        self.entries: dict[int, Entry] = {}  # By the `id` of the tensor.
        self.storages: dict[int | None, TrackedStorage] = {}  # By address. Read `storage_at`.
        self.unlinked: dict[int, Unlinked] = {}  # By the `id` of the tensor.
        self.unlinked_at: dict[int | None, int] = {}  # The keys of those, by address.
        self.externals: dict[int, Tensor] = {}  # By value: what a replay reads again.
        self.wrappers: dict[int | None, Tensor] = {}  # Results inside torch.func, by address.
        self.aliases: list[Alias] = []  # Those that were made inside the open module calls.
        self.has_offloaded_weights = False  # Set by `add_offloaded`.
        self.transfers = Transfers(store)
        self.early_nodes = views.EarlyNodes()
        self.exposure = Exposure(store, self.entries)
        # By address: the storages of the subclasses and sparse tensors whose elements lie there.
        self._containers: dict[int | None, list[TrackedStorage]] = {}
        # Equal shapes share one object, since the garbage collector visits each.
        self.shapes: dict[torch.Size, tuple[int | None, ...]] = {}
        self._view_edges: dict[int, Edge] = {}  # By value.
        # After `x.data = y`, x lives in y's storage but shares a version counter with its old one.
        self._same_counter: dict[TrackedStorage, set[TrackedStorage]] = {}

    def find(self, tensor: Tensor) -> Entry | None:
        """The entry of a tensor as it was last seen."""
        entry = self.entries.get(id(tensor))
        return entry if entry is not None and entry() is tensor else self._link(tensor)

    def storage_at(self, address: int | None) -> TrackedStorage | None:
        """The storage that was last seen at this address. It may have been freed since."""
        fresh = self.unlinked.get(self.unlinked_at.pop(address, 0))
        if fresh and fresh.address == address and (tensor := fresh()) is not None:
            self._link(tensor)
        return self.storages.get(address)

    def forget(self, tensor: Tensor) -> None:
        """When it is next met, it is a new value from outside."""
        self.entries.pop(id(tensor), None)
        self.unlinked.pop(id(tensor), None)

    def current(self, tensor: Tensor) -> Entry | None:
        """The entry of a tensor as it is now, or None if the trace has not met the tensor."""
        if (entry := self.find(tensor)) is None:
            return None
        if self.transfers.running:
            self.transfers.poll(tensor)
        if entry.writes_seen != len(entry.storage.writes):
            entry = self._catch_up(tensor, entry)
        if entry.version != NO_VERSION and entry.version != version_of(tensor):
            op = self.add_unseen_op("unseen write", [entry.value], "unknown")
        elif entry.storage.open_to and self.exposure.has_changed(tensor, entry):
            op = self.add_unseen_op("unseen write", [entry.value], entry.storage.open_to)
            op.grad_enabled = False
        else:
            return entry
        self.log_write(tensor, entry, op)
        return self.add_version(tensor, entry, op)

    def add(
        self, tensor: Tensor, producer: int | None, storage: TrackedStorage | None = None
    ) -> Entry:
        """Make a new Value of a tensor as it is now."""
        try:
            address: int | None = storage_address(tensor)
        except RuntimeError:
            if internals.is_wrapped(tensor):
                return self._add_wrapped(tensor, producer)
            address = None
        viewing = is_view(tensor)
        if storage is None:
            if self.storage_at(address):
                storage = self._shared_storage(tensor, address, viewing, producer)
            storage = self.storages[address] = storage or TrackedStorage(len(self.run.values))
        requires_grad = tensor.requires_grad
        if type(tensor) in _PLAIN_TYPES and not tensor.is_nested:
            size = tensor.size()
            shape = self.shapes.setdefault(size, size)
            storage.host_address = address if address and tensor.is_cpu else 0
        else:
            shape = shape_of(tensor)
        is_subclass = type(tensor) not in _PLAIN_TYPES
        if address is None or (is_subclass and internals.is_wrapper(tensor)):
            self._note_container(tensor, storage)
        entry = Entry(tensor, MARK)
        entry.value = value = self.writer.add_value(
            shape, tensor.dtype, tensor.device, requires_grad, producer, storage.number
        )
        if is_subclass:
            value.shard = internals.shard_text(tensor)
        storage.tensors.append(id(tensor))
        entry.storage = storage
        entry.writes_seen = len(storage.writes)
        entry.version = version = NO_VERSION if tensor.is_inference() else version_of(tensor)
        entry.edge = self.put_on_edge(tensor, value, producer, viewing) if requires_grad else None
        if self.transfers.running and self.transfers.postpone(tensor, entry):
            pass
        elif has_tag(self.run.producer(value), Tag.UNINITIALISED):  # C++ code may fill it unseen.
            value.contents = self.store.hold_alias(tensor, storage, version)
        else:
            value.contents = self.store.hold(tensor, storage, version)
            if storage.open_to:
                self.exposure.remember(tensor, entry)
                self.store.preserve(storage)
        self.entries[id(tensor)] = entry  # This is last, so Ctrl-C leaves no partial entry.
        return entry

    def add_outside(self, tensor: Tensor, role: Role, name: str) -> Entry:
        """Make a Value of a tensor that no recorded op made."""
        address = address_of(tensor)
        storage = self.storage_at(address) if address is not None else None
        if storage is None or storage.sharing is PRIVATE:
            is_large_weight = role != "input" and tensor.numel() > BORROW_ABOVE
            is_borrowed = is_large_weight and self.store.keep != "all"
            sharing = Sharing.BORROWED if is_borrowed else Sharing.EXPOSED
            storage = self.storages[address] = TrackedStorage(len(self.run.values), sharing)
        with internals.no_transforms():
            entry = self.add(tensor, None, storage)
        is_dense = address is not None and not internals.is_wrapper(tensor)
        if is_dense and tensor.is_cpu and not tensor.untyped_storage().resizable():
            self.exposure.open(storage, "numpy")  # torch fixes the size of what an array shares.
        entry.value.role, entry.value.name = role, name
        self.externals[entry.value.index] = tensor
        self.store.outside.update((address,) if is_dense and address else blocks_of(tensor))
        return entry

    def add_offloaded(self, tensor: Tensor, on_host: Tensor, role: Role, name: str) -> ValueRecord:
        """A Value for a weight that is on its device for one call. Only the host's copy is held."""
        storage = TrackedStorage(len(self.run.values), Sharing.BORROWED)
        entry = Entry(tensor, MARK)
        entry.value = value = self.writer.add_value(
            tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad, None, storage.number
        )
        value.role, value.name, self.has_offloaded_weights = role, name, True
        if (on_host.shape, on_host.dtype) == (tensor.shape, tensor.dtype):
            value.contents = self.store.hold(on_host, storage, version_or_none(on_host))
        entry.storage, entry.writes_seen, entry.version = storage, 0, version_or_none(tensor)
        entry.edge = self.put_on_edge(tensor, value, None) if tensor.requires_grad else None
        self.entries[id(tensor)] = entry
        return value

    def add_alias(self, entry: Entry, producer: int) -> ValueRecord:
        """A Value for a tensor that an op returned untouched, so the graph runs through the op."""
        old = entry.value
        entry.value = value = self.writer.add_value(
            old.shape, old.dtype, old.device, old.requires_grad, producer, old.storage
        )
        value.contents, value.same_as, value.shard = old.contents, old.original, old.shard
        return value

    def add_returned_input(self, entry: Entry, op: OpRecord) -> ValueRecord:
        if op.call is not None:
            self.aliases.append(Alias(entry, entry.value))
        if entry.edge:
            entry.edge.returned_by += (op.index,)
        return self.add_alias(entry, op.index)

    def add_stand_in(self, tensor: Tensor, original: Entry) -> Entry:
        """Track another tensor object as the same value, with the autograd edge that it has."""
        entry = Entry(tensor, MARK)
        entry.value, entry.storage = original.value, original.storage
        entry.writes_seen, entry.version = original.writes_seen, version_or_none(tensor)
        entry.edge = self.notes.edge_of(tensor, len(self.run.ops)) if tensor.requires_grad else None
        self.entries[id(tensor)] = entry
        return entry

    def add_flag_change(self, tensor: Tensor, entry: Entry, producer: int) -> ValueRecord:
        """After `requires_grad_`: the same value, which now may get a gradient."""
        value = self.add_alias(entry, producer)
        value.requires_grad = tensor.requires_grad
        if tensor.requires_grad and not entry.edge and not internals.is_wrapped(tensor):
            entry.edge = self.put_on_edge(tensor, value.original, None)
        return value

    def add_version(self, tensor: Tensor, entry: Entry, op: OpRecord) -> Entry:
        """A Value for a tensor that `op` has written to. The write must be logged already."""
        storage: TrackedStorage | None = entry.storage
        address = address_of(tensor)
        if address is not None and self.storage_at(address) is not storage:
            storage = self.storage_at(address)  # `x.data = y` has moved it.
        if entry.edge and is_view(tensor) and not self._has_new_base(tensor, entry):
            views.note_same_history(self.notes, tensor, entry.edge, has_new_base=False)
        new = self.add(tensor, op.index, storage)
        if new.storage is not entry.storage:
            group = self._same_counter.get(entry.storage, {entry.storage})
            group |= self._same_counter.get(new.storage, {new.storage})
            self._same_counter.update(dict.fromkeys(group, group))
        old = entry.value.original
        new.value.earlier = entry.value.index
        if old.role != "result":
            new.value.role, new.value.name = old.role, old.name
        op.outputs.append(new.value)
        return new

    def add_unseen_op(self, name: str, inputs: list[ValueRecord], opaque: str | None) -> OpRecord:
        """An op for work that was noticed only afterwards."""
        stack = self.stacks.read(sys._getframe())
        op = self.writer.add_op(name, self.stacks.scopes[-1].call, stack, inputs)
        op.qualified, op.opaque, op.grad_enabled = f"tracelab.{name}", opaque, is_grad_enabled()
        return op

    def put_on_edge(
        self, tensor: Tensor, value: ValueRecord, producer: int | None, viewing: bool = False
    ) -> Edge | None:
        """Note that the gradient of `value` is what arrives at this tensor's edge."""
        edge = self.notes.edge_of(tensor, OUTSIDE if producer is None else producer)
        if edge:
            if self.early_nodes and producer is not None:
                self.early_nodes.use(data_inputs(self.run.ops[producer]))
            edge.values.append(value.index)
            if producer is None and hooks.has_hooks(tensor):
                edge.is_exposed = True
            if viewing:
                self._view_edges[value.index] = edge
                self.early_nodes.note(tensor, value)
                if len(edge.values) == 1:
                    edge.layout, edge.parent = layout_of(tensor), self._parent_view(value)
        return edge

    def before_write(self, entry: Entry) -> None:
        """Copy the snapshots that a write to this tensor would change."""
        for storage in self._same_counter.get(entry.storage, (entry.storage,)):
            self.store.preserve(storage)
        if (self._containers or self.transfers.running) and (tensor := entry()) is not None:
            self.transfers.before_write(tensor)
            for storage, _ in self._sharers(tensor, entry):
                self.store.preserve(storage)

    def log_write(self, tensor: Tensor, entry: Entry, op: OpRecord) -> None:
        base = None
        if is_seen_by_autograd(op) and tensor.requires_grad:
            base = id(base_of(tensor) if is_view(tensor) else tensor)
        layout = NOWHERE if has_tag(op, Tag.REBINDS) else layout_of(tensor)
        entry.storage.log(LoggedWrite(op.index, layout, base))
        entry.storage.stream = None  # From now on it is the stream of this write.
        op.writes += (entry.storage.number,)
        for other in self._same_counter.get(entry.storage, ()):
            if other is not entry.storage:  # Its version changes, but none of its elements.
                other.log(LoggedWrite(op.index, NOWHERE, None))
        for other, part in self._sharers(tensor, entry) if self._containers else ():
            other.log(LoggedWrite(op.index, part, None))

    def add_past_write(self, name: str, written: list[Tensor], opaque: str | None) -> None:
        """One op for writes that nothing announced, so what was not copied before them is lost."""
        if found := [(tensor, entry) for tensor in written if (entry := self.find(tensor))]:
            op = self.add_unseen_op(name, [entry.value for _, entry in found], opaque)
            op.grad_enabled = False
            for tensor, entry in found:
                for snapshot in entry.storage.snapshots:
                    snapshot.give_up_if_unsealed()
                self.log_write(tensor, entry, op)
            for tensor, entry in found:
                self.add_version(tensor, entry, op)

    def expose(self, entry: Entry) -> None:
        """From now on another library can write to this memory."""
        self.exposure.open(entry.storage, "numpy")
        if entry.storage.sharing is PRIVATE:
            entry.storage.sharing = Sharing.EXPOSED

    @internals.unobserved
    def note_pointer(self, tensor: Tensor) -> None:
        """The code has the address of a tensor's memory, as it needs to launch a Triton kernel."""
        if entry := self.find(tensor):
            self.exposure.open(entry.storage, "unknown")
        elif (address := address_of(tensor)) and (storage := self.storage_at(address)):
            self.exposure.open(storage, "unknown")  # It is an alias that no recorded op made.

    def note_node_read(self, tensor: Tensor) -> None:
        """The code has asked for a tensor's `grad_fn`, or has printed it."""
        if entry := self.find(tensor):
            self.early_nodes.use([entry.value])

    def note_unrecorded_exposure(self, tensor: Tensor) -> None:
        """Handle one of `EXPOSING_CALLS` inside a custom Function, which may write unseen."""
        newest = self.run.ops[-1] if self.run.ops else None
        if newest and newest.opaque == "function" and not newest.outputs:
            with self.writer:
                self.note_pointer(tensor)

    def protect_from_backward(self, results: list[Tensor]) -> None:
        """Copy a custom Function's results, since its backward may write to those that it saved."""
        for tensor in results:
            if (entry := self.find(tensor)) and entry.edge and entry.storage.sharing is PRIVATE:
                self.store.preserve(entry.storage)

    def keep_again(self, tensor: Tensor, entry: Entry) -> None:
        """Keep the tensor of a value that so far was held for its statistics only."""
        snapshot = entry.value.contents
        if isinstance(snapshot, Snapshot) and snapshot.reason:
            entry.value.contents = self.store.hold(tensor, entry.storage, entry.version)

    @internals.unobserved
    def protect_reachable(self) -> set[int]:
        """Copy what the user's code still holds, since no write after the trace is announced.

        Returns the numbers of those storages.
        """
        self.transfers.end()
        held = set()
        for fresh in list(self.unlinked.values()):
            if is_held_by_python(fresh):
                self._link(fresh())
        for entry in self.entries.values():
            if entry.storage.sharing is PRIVATE and is_held_by_python(entry):
                held.add(entry.storage.number)
                self.before_write(entry)
        self.store.protect_shared()
        return held

    def written_unseen_by_autograd(self) -> list[TensorReference]:
        """The live tensors that an op changed behind autograd's back, such as batch statistics."""
        return [
            reference_to(tensor)
            for entry in self.entries.values()
            if (
                entry.storage in self._same_counter
                or any(w.base is None for w in entry.storage.writes)
            )
            and (tensor := entry()) is not None
        ]

    def _link(self, tensor: Tensor | None) -> Entry | None:
        """Make the entry that a result of the fast path would have had from the start."""
        fresh = self.unlinked.get(id(tensor))
        if fresh is None or tensor is None or fresh() is not tensor:
            return None
        entry = Entry(tensor, MARK)
        entry.value, entry.version = self.run.values[fresh.index], fresh.version
        entry.storage = self.storages[fresh.address] = TrackedStorage(fresh.index)
        entry.storage.host_address = fresh.address
        entry.storage.tensors.append(id(tensor))
        entry.writes_seen, entry.edge = 0, None
        if entry.value.requires_grad:
            with internals.no_torch_function():
                node = tensor.grad_fn
            if node is not None and (note := self.notes.find(node)):
                entry.edge = note.edge(0)
        self.entries[id(tensor)] = entry
        del self.unlinked[id(tensor)]
        return entry

    @internals.unobserved
    def _note_container(self, tensor: Tensor, storage: TrackedStorage) -> None:
        self.transfers.note_subclass(tensor)
        for part in internals.plain_parts(tensor):
            containers = self._containers.setdefault(address_of(part), [])
            containers += [] if storage in containers[-1:] else [storage]

    @internals.unobserved
    def _sharers(self, tensor: Tensor, entry: Entry) -> list[tuple[TrackedStorage, Layout | None]]:
        """The other storages that a write to a tensor reaches, and where, if that is known.

        A DTensor shares its elements with its local tensor, and a sparse tensor with its values.
        """
        found: dict[TrackedStorage, Layout | None] = {}
        for part in internals.plain_parts(tensor):
            address = address_of(part)
            found |= dict.fromkeys(self._containers.get(address, ()))
            if storage := self.storage_at(address):
                found[storage] = layout_of(part)
        found.pop(entry.storage, None)
        return list(found.items())

    def _parent_view(self, value: ValueRecord) -> Edge | None:
        """The edge of the view that a new view was taken from. A write's result has none."""
        op = self.run.producer(value)
        for given in op.inputs if op and not op.writes else ():
            if given.storage == value.storage:
                return self._view_edges.get(given.original.index)
        return None

    def _shared_storage(
        self, tensor: Tensor, address: int | None, viewing: bool, producer: int | None
    ) -> TrackedStorage | None:
        """The storage that a result lives in. An address alone may be that of a dead tensor."""
        storage = self.storages.get(address)
        if storage is None or address is None or producer is None:
            return None
        if viewing and (base := self.find(base_of(tensor))) is not None:
            if address_of(base_of(tensor)) == address:
                return base.storage
        op = self.run.ops[producer]
        is_shared = any(value.storage == storage.number for value in op.inputs + op.outputs[-1:])
        return storage if is_shared else None

    def _add_wrapped(self, tensor: Tensor, producer: int | None) -> Entry:
        """Inside torch.func a tensor stands for a batch or a tangent, so only its shape is kept."""
        inner, index = internals.unwrapped(tensor), len(self.run.values)
        entry = Entry(tensor, MARK)
        entry.value = self.writer.add_value(
            tensor.shape, tensor.dtype, tensor.device, inner.requires_grad, producer, index
        )
        entry.storage, entry.edge = TrackedStorage(index), None
        entry.writes_seen, entry.version = 0, NO_VERSION
        self.entries[id(tensor)] = entry
        if producer is not None:
            self.wrappers[address_of(inner)] = tensor
            if inner.grad_fn is not None:
                self.notes.edge_of(inner, producer)
        return entry

    def _catch_up(self, tensor: Tensor, entry: Entry) -> Entry:
        """Bring a tensor up to date with the writes made through other views of its memory."""
        log = entry.storage.writes
        missed = log.overlapping(layout_of(tensor), entry.writes_seen)
        writers = [self.run.ops[write.op] for write in missed]
        if not writers:
            if entry.edge and is_view(tensor):
                has_new_base = self._has_new_base(tensor, entry)
                views.note_same_history(self.notes, tensor, entry.edge, has_new_base)
                self.early_nodes.note(tensor, entry.value)
            elif tensor.requires_grad:
                entry.edge = self.notes.edge_of(tensor, log[-1].op)
            entry.writes_seen, entry.version = len(entry.storage.writes), version_or_none(tensor)
            return entry
        # The last write makes the new version, out of the old one and what the others wrote.
        last = writers[-1]
        carried = [entry.value, *(op.outputs[0] for op in writers if op is not last)]
        known = set(last.inputs)
        last.inputs += [value for value in carried if value not in known]
        return self.add_version(tensor, entry, last)

    def _has_new_base(self, view: Tensor, entry: Entry) -> bool:
        """Whether a write that this entry has not seen gave the view's base a new node."""
        return entry.storage.writes.has_write_to(id(base_of(view)), entry.writes_seen)


def is_seen_by_autograd(write: OpRecord) -> bool:
    is_hidden = has_tag(write, Tag.REBINDS) or write.opaque == "collective"
    return write.grad_enabled and not is_hidden
