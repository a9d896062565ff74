"""What a comparison of two runs comes to, whichever way their ops were paired."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tracelab.differ.alignment import align
from tracelab.differ.gaps import UNMEASURED, Gap
from tracelab.ops import is_op
from tracelab.records import EventKind, EventRecord, OpRecord, Run, Stack, ValueRecord, source_of
from tracelab.source.texts import is_installed

EventPair = tuple[EventRecord | None, EventRecord | None]
RESULTS_DIFFER = "the results differ"  # The message where the op itself shows no cause.


class Comparison(NamedTuple):
    """An op of each run. One is None where the other has no partner."""

    a: OpRecord | None
    b: OpRecord | None
    reason: str | None  # None where the two agree.
    message: str
    gap: Gap = UNMEASURED
    events: EventPair | None = None  # Set where the message is about the events that hold the ops.
    is_named: bool = False  # The message names a cause that was recorded, such as a learning rate.


class ChangedPredictions(NamedTuple):
    """In how many rows of one output the two runs have their largest score in another place."""

    name: str
    axis: int
    has_classes: bool  # If not, nothing tells what the output is, and its last axis was taken.
    rows: int
    changed: int
    tied: int  # Of the changed rows, those in which one run scores both places alike.
    nan: int  # Rows that hold NaN in either run. One counts as changed if only one run has NaN.


@dataclass
class Outcome:
    """The evidence on two runs. The API, the text and the view all take the answer from `changes`.

    Whatever the pairing of ops has missed, unequal outputs are a change of the forward pass.
    """

    forward: list[Comparison]
    backward: list[Comparison]  # In the order of the backward pass.
    returned: Comparison  # Of the two outputs that differ most, with the ops that made them.
    cause: Comparison | None = None  # The change to blame, where that need not be the earliest.
    last_agreement: Comparison | None = None  # The last pair before the parting that agrees.
    # Between two precisions: the ops that add more error than round-off explains, worst first.
    ranking: list[Comparison] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # What the answer does not cover.
    is_partial: bool = False  # Some outputs, their parts or their layouts were left out.
    lacks_tensors: bool = False  # By values: some were dropped, so the parting is a guess.
    # By structure: nearly all ops have a partner, and those before the outputs have its shapes.
    is_same_code: bool = False
    # The outputs that were compared whole, each with its name.
    output_pairs: Sequence[tuple[ValueRecord, ValueRecord, tuple[str, str]]] = ()
    predictions: ChangedPredictions | None = None

    @property
    def outputs(self) -> Gap:
        return self.returned.gap

    @property
    def changes(self) -> list[Comparison]:
        """Where the runs part, and then each other pair that differs, in order."""
        found = [self.cause] if self.cause else []
        found += [c for c in self.forward if c.reason and c is not self.cause]
        # Other numbers in an output only follow from an earlier change, if there is one.
        is_own_change = self.outputs.basis == "nesting" or not found
        if self.returned.reason and self.returned is not self.cause and is_own_change:
            found.append(self.returned)
        found += [c for c in self.backward if c.reason and c is not self.cause]
        # An event is one change, however many of its ops differ.
        firsts = {c.events: c for c in reversed(found) if c.events}
        return [c for c in found if not c.events or firsts[c.events] is c]

    @property
    def parting(self) -> Comparison | None:
        """None only if no difference was found."""
        return next(iter(self.changes), None)


class Counterparts:
    """For a comparison that lacks the op of one run: the op that this run has in its place."""

    def __init__(self, a: Run, b: Run, outcome: Outcome) -> None:
        self._runs = a, b
        self._following: dict[OpRecord, int] = {}  # The index of the other run's next op.
        next_a = next_b = 0
        is_needed = any(c.reason == "op" and not (c.a and c.b) for c in outcome.forward)
        for p, q in align(a, b) if is_needed else ():
            next_a, next_b = p.index + 1 if p else next_a, q.index + 1 if q else next_b
            if p and not q:
                self._following[p] = next_b
            elif q and not p:
                self._following[q] = next_a

    def of(self, comparison: Comparison) -> tuple[OpRecord | None, OpRecord | None]:
        """An op of each run that has any. For what the runs return, that is the last."""
        p, q = comparison.a, comparison.b
        return p or self._stand_in(0, q), q or self._stand_in(1, p)

    def _stand_in(self, side: int, extra: OpRecord | None) -> OpRecord | None:
        ops = self._runs[side].ops
        at = self._following.get(extra, len(ops)) if extra else len(ops)
        return ops[min(at, len(ops) - 1)] if ops else None


def other_function(a: OpRecord | None, b: OpRecord | None) -> Comparison:
    """The comparison for an op that was replaced, inserted or removed."""
    first, second = (op.name if op else "nothing" for op in (a, b))
    return Comparison(a, b, "op", f"the first runs {first}, and the second {second}")


def event_place(event: EventRecord) -> tuple[str, Stack]:
    """A name for an event, and the user's own code that led to it, as into a library's trainer."""
    stack = event.stack
    while stack and (source := source_of(stack)) and is_installed(source.file):
        stack = stack[2]
    name = "DataLoader" if event.kind == EventKind.FETCH else event.name
    return name, stack if source_of(stack) else event.stack


def reads_gradient(op: OpRecord | None) -> bool:
    """Whether its result comes out of a backward pass, so that the cause of a change lies there."""
    return is_op(op, "grad", "autograd.grad")


def results_of(run: Run) -> Sequence[ValueRecord]:
    """What a run is judged by. A block of code may return nothing but its losses."""
    return run.losses if run.losses and not run.signature else run.outputs
