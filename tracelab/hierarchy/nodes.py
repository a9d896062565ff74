"""A node of the hierarchy: a stretch of a run that the explorer draws as one box."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from tracelab.records import Action

RecordKind: TypeAlias = Literal["op", "call", "event"]
NodeKind: TypeAlias = Literal[
    "root", "input", "output", "op", "call", "event", "repeat", "iteration", "group"
]
NOTHING = range(0)


@dataclass(eq=False, slots=True)
class Node:
    """One box of a picture. It covers a range of the run's ops, of its calls and of its events."""

    id: str
    kind: NodeKind
    label: str
    ops: range
    calls: range = NOTHING
    events: range = NOTHING
    ref: int | None = None  # Its op, call, event or value. For an iteration, its number.
    items: Sequence[Item] = ()  # What the children of a group, repeat or iteration are made from.
    cuts: Sequence[int] = ()  # Iteration n of a repeat is items[cuts[n]:cuts[n + 1]].
    stays_closed: bool = False  # The first picture never opens it.

    @property
    def times(self) -> int:
        """How many iterations a repeat has. It is 0 for any other node."""
        return max(len(self.cuts) - 1, 0)

    def span(self, kind: RecordKind) -> range:
        return self.ops if kind == "op" else self.calls if kind == "call" else self.events


Item: TypeAlias = Action | Node


def covering(spans: Sequence[range]) -> range:
    """From the first to the last of some spans that are in order. Empty ones do not count."""
    filled = [span for span in spans if span]
    return range(filled[0].start, filled[-1].stop) if filled else NOTHING
