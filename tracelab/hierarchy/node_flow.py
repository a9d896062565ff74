"""Which tensors enter and leave each node of the hierarchy."""

from __future__ import annotations

from bisect import bisect_right
from functools import cached_property

from tracelab.hierarchy.detours import Detours
from tracelab.hierarchy.nodes import Node
from tracelab.records import EventKind, EventRecord, Run, ValueRecord

_MOST_READS = 32
_SMALL_RUN = 40  # In a run of no more ops, the first picture hides none.
# What these events make is data. What the others make is the model's or the optimizer's state.
_MAKE_DATA = (EventKind.FETCH, EventKind.SCALE)


class NodeFlow:
    """Gives the tensors that each node reads and makes, without weights and optimizer state."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.ops = list(run.ops)  # Each is read many times, and a list is quicker than the log.
        self.detours = Detours(run, self.ops)
        self._busy_events = [event for event in run.events if event.end > event.start]
        self._event_starts = [event.start for event in self._busy_events]
        self._fetched = {v for e in run.events if e.kind == EventKind.FETCH for v in e.values}
        self.inputs = self._inputs_to_show()
        self._sources = {*self.inputs, *self._fetched}
        self._reads: dict[Node, list[ValueRecord]] = {}

    def reads(self, node: Node) -> list[ValueRecord]:
        """The tensors that a node takes from outside itself."""
        if (known := self._reads.get(node)) is not None:
            return known
        outside = []
        for value in dict.fromkeys(self._used_by(node)):
            if value in self._sources if value.producer is None else self._is_data(value, node):
                outside.append(value)
        if len(outside) > _MOST_READS:
            del outside[_MOST_READS // 2 : -_MOST_READS // 2]
        if node.kind != "op":
            self._reads[node] = outside
        return outside

    def outputs(self, node: Node) -> list[ValueRecord]:
        run = self.run
        if node.kind in ("input", "output"):
            return [run.values[node.ref or 0]]
        if node.kind == "call":
            return run.calls[node.calls.start].outputs
        if node.kind == "event" and run.events[node.events.start].kind == EventKind.FETCH:
            return run.events[node.events.start].values
        if not node.ops:
            return []
        event = self._event_around(node.ops[-1]) if node.events else None
        if event and event.index in node.events and event.kind not in _MAKE_DATA:
            return []
        return self.ops[node.ops[-1]].outputs

    def is_idle(self, node: Node) -> bool:
        """Whether it is bookkeeping that feeds nothing, such as a check of a mask."""
        if node.kind not in ("op", "group") or node.calls or node.events:
            return False
        # Most nodes end in an op that autograd follows, and then the run need not be walked.
        if any(value.requires_grad for value in self.ops[node.ops[-1]].outputs):
            return False
        return self._idle_ops.issuperset(node.ops)

    def _used_by(self, node: Node) -> list[ValueRecord]:
        run = self.run
        if node.kind == "op" and (op := self.ops[node.ops.start]).opaque == "script":
            return [value for value in op.inputs if value.role == "inlined"] or op.inputs
        if node.kind == "root":
            return []
        if node.kind == "output":
            return [run.values[node.ref or 0]]
        if node.kind == "call" and not node.ops:
            call = run.calls[node.calls.start]
            return [self.detours.as_read(value, call) for value in call.inputs]
        if node.kind == "event":
            event = run.events[node.events.start]
            if event.kind not in _MAKE_DATA:
                return event.values if event.kind == EventKind.BACKWARD else []
        start, as_read = node.ops.start, self.detours.as_read
        return [
            as_read(value, op) if value.same_as and (value.producer or 0) < start else value
            for op in self.ops[start : node.ops.stop]
            for value in op.inputs
        ]

    def _is_data(self, value: ValueRecord, reader: Node) -> bool:
        if value.producer is None or value.producer >= reader.ops.start:
            return False
        event = self._event_around(value.producer) if self._busy_events else None
        if event is None or event.kind in _MAKE_DATA:
            return True
        return bool(reader.ops) and reader.ops.stop <= event.end  # The reader is inside the event.

    def _event_around(self, op: int) -> EventRecord | None:
        place = bisect_right(self._event_starts, op) - 1
        event = self._busy_events[place] if place >= 0 else None
        return event if event and op < event.end else None

    def _inputs_to_show(self) -> list[ValueRecord]:
        """A batch is drawn as its fetch. A data set and an optimizer's state are not drawn."""
        run = self.run
        if not run.events:
            return list(run.inputs)
        by_events: set[ValueRecord] = set()
        by_others = {value for call in run.calls for value in call.inputs}
        for op in self.ops:
            (by_events if self._event_around(op.index) else by_others).update(op.inputs)
        hidden = self._fetched | (by_events - by_others)
        return [value for value in run.inputs if value not in hidden]

    @cached_property
    def _idle_ops(self) -> set[int]:
        run = self.run
        if len(run.ops) <= _SMALL_RUN or not run.calls or run.failures or run.truncated:
            return set()
        needed = {*run.outputs, *(value for call in run.calls for value in call.outputs)}
        needed.update(value for call in run.calls for value in call.inputs)
        idle = set()
        for op in reversed(self.ops):
            is_needed = any(value.requires_grad or value in needed for value in op.outputs)
            is_plain = op.call is not None and not op.writes and not op.opaque
            if is_needed or not is_plain or self._event_around(op.index):
                needed.update(op.inputs)
            else:
                idle.add(op.index)
        return idle
