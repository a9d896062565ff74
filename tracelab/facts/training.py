"""Reduces the events of a training loop to its steps, and to the life of each gradient.

It is fed event by event. `usage.py` feeds it a finished trace, and a watch feeds it as the loop
runs. So the checks of a loop read the same facts from both.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tracelab.facts.counter import StepCounter
from tracelab.records import EventRecord


class Use(NamedTuple):
    """An update has read one gradient. A watch keeps no records, so it gives None for each."""

    step: int
    update: Any  # Its EventRecord.
    weight: Any  # In a trace, the first version of the weight.
    passes: list[Any]  # The PassRecords whose gradients had added up since it was last read.
    is_stale: bool  # An update had read a part of this gradient already,
    earlier: EventRecord | None  # and this is that update, if it was recorded.


class Remade(NamedTuple):
    """Optimizers in a row that each took their first step on the same weights."""

    step: int  # Of the first.
    update: EventRecord | None
    optimizers: int


@dataclass(slots=True)
class _Gradient:
    """One `.grad`, since it was last empty."""

    passes: list[Any] = field(default_factory=list)  # Those that no update has read.
    is_read: bool = False
    read_by: EventRecord | None = None


class StepLoss:
    """`value` is the loss behind the newest update: the sum, where several passes accumulate."""

    def __init__(self) -> None:
        self.value: float | None = None
        self.is_spent = True  # The gradients of those passes were read or cleared.
        self.is_repeat = False  # An optimizer has called its closure again. The first loss counts.

    def add(self, loss: float | None) -> None:
        if self.is_repeat:
            return
        if self.is_spent:
            self.value, self.is_spent = loss, False
        else:
            self.value = None if loss is None or self.value is None else self.value + loss


class Training:
    """The state of a loop after the events so far. A weight is any key for one or more tensors."""

    def __init__(self) -> None:
        self.counter = StepCounter()
        self.passes = self.updates = 0
        self.groups: set[Any] = set()
        self.is_scaled = False  # The gradients still carry a GradScaler's factor.
        self.stale: list[Use] = []  # Those of the first update that read a gradient once more.
        self.remade: dict[object, Remade] = {}  # By line and group.
        self._gradients: dict[Hashable, _Gradient] = {}

    def unread(self) -> dict[Hashable, list[Any]]:
        """For each weight, the passes that wait in its gradient."""
        return {weight: each.passes for weight, each in self._gradients.items() if each.passes}

    def assume_read(self, weight: Hashable) -> None:
        """An update has read this gradient before the first event."""
        self._gradients.setdefault(weight, _Gradient(is_read=True))

    def clear(self, weight: Hashable) -> list[Any]:
        """A gradient was found empty. Returns the passes that were lost with it."""
        return self._gradients.pop(weight, _Gradient()).passes

    def fill(self, backward: Any, weights: Iterable[Hashable], is_scaled: bool = False) -> None:
        self.passes += 1
        self.is_scaled = is_scaled
        for weight in weights:
            self._gradients.setdefault(weight, _Gradient()).passes.append(backward)

    def forget_updates(self) -> None:
        """What counted as updates so far were none."""
        self.updates, self.groups, self.stale, self._gradients = 0, set(), [], {}
        self.counter.forget_updates()

    def update(
        self,
        event: EventRecord | None,
        group: Hashable,
        weights: Iterable[Hashable],
        has_new_state: bool,
    ) -> list[Use]:
        """It reads the gradients of `weights`. `has_new_state`: its optimizer has never stepped
        before, and remembers something between steps."""
        self.updates += 1
        self.groups.add(group)
        self.counter.add_update(group)
        step, line, uses = self.counter.number, (event and event.stack, group), []
        before = self.remade.pop(line, None) or Remade(step, event, 0)
        if has_new_state:
            self.remade[line] = before._replace(optimizers=before.optimizers + 1)
        for weight in weights:
            if (old := self._gradients.get(weight)) and old.passes:
                uses.append(Use(step, event, weight, old.passes, old.is_read, old.read_by))
                self._gradients[weight] = _Gradient([], True, event)
        self.stale = self.stale or [use for use in uses if use.is_stale]
        return uses
