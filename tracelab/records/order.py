"""The order in which things ran, one level of module calls at a time."""

from __future__ import annotations

from collections import defaultdict
from typing import TypeAlias

from tracelab.records.forward import CallRecord, OpRecord
from tracelab.records.run import Run
from tracelab.records.training import EventRecord

Action: TypeAlias = OpRecord | CallRecord | EventRecord


class RunOrder:
    """An index over a run that has ended."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._calls: dict[int | None, list[CallRecord]] = defaultdict(list)
        self._events: dict[int | None, list[EventRecord]] = defaultdict(list)
        for call in run.calls:
            self._calls[call.parent].append(call)
        for event in run.events:
            self._events[event.call].append(event)

    def inside(self, call: CallRecord | None) -> list[Action]:
        """The ops, calls and events that a call made itself. None stands for the top level."""
        ops, key = self.run.ops, call and call.index
        at, end = (call.start, call.end) if call else (0, len(ops))
        actions: list[Action] = []
        nested: list[CallRecord | EventRecord] = [*self._events[key], *self._calls[key]]
        for inner in sorted(nested, key=place_among_calls):
            actions += ops[at : inner.start]
            actions.append(inner)
            at = inner.end
        return [*actions, *ops[at:end]]


def first_op_of(action: Action) -> int:
    return action.index if isinstance(action, OpRecord) else action.start


def place_among_calls(action: CallRecord | EventRecord) -> float:
    return action.index if isinstance(action, CallRecord) else action.calls_before - 0.5
