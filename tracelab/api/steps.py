"""The turns of a training loop, as a Trace hands them out."""

from __future__ import annotations

from itertools import pairwise

from tracelab.api.handles import Handle, Op
from tracelab.capture.training.steps import losses_of, number_in
from tracelab.display.text.encoding import for_stdout
from tracelab.records import (
    EventKind,
    EventRecord,
    SourceRange,
    StepRecord,
    UpdateRecord,
    source_of,
)


class Update(Handle[EventRecord]):
    """One step of an optimizer, or one change of the weights that the code made by hand."""

    __slots__ = ()

    @property
    def optimizer(self) -> str | None:
        """The name of its class, such as "Adam". None for an update by hand."""
        return self._update.optimizer

    @property
    def learning_rate(self) -> float | None:
        """That of the first group of parameters. None for an update by hand."""
        return next(iter(self._update.learning_rates), None)

    @property
    def learning_rates(self) -> list[float]:
        """One for each group of parameters."""
        return list(self._update.learning_rates)

    @property
    def moved(self) -> list[str]:
        """The names of the tensors that it changed."""
        moved = (each.value for each in self._update.parameters if each.moved)
        return [(value and value.name) or "a tensor that the run did not use" for value in moved]

    @property
    def skipped(self) -> bool:
        """Whether a GradScaler left it out, because a gradient was not finite."""
        return self._update.skipped

    @property
    def source(self) -> SourceRange | None:
        """The expression that made the update."""
        return source_of(self._record.stack)

    @property
    def _update(self) -> UpdateRecord:
        assert self._record.update is not None
        return self._record.update

    def __repr__(self) -> str:
        return for_stdout(f"<Update {self._record.name}: {self._record.summary}>")


class Step(Handle[StepRecord]):
    """One turn of a training loop: its forward and backward passes, and its updates."""

    __slots__ = ()

    @property
    def ops(self) -> list[Op]:
        """Its ops in run order, with those of the loader and the optimizer."""
        ops = self._owner.run.ops
        return [Op._of(self._owner, ops[index]) for index in self._record.ops]

    @property
    def updates(self) -> list[Update]:
        """Its changes of the weights, in run order."""
        return [Update._of(self._owner, event) for event in self._events if event.update]

    @property
    def losses(self) -> list[float | None]:
        """The number that each backward() started from, without a GradScaler's factor.

        None stands for one that is no scalar, or that was not kept.
        """
        passes = (event for event in self._events if event.kind == EventKind.BACKWARD)
        return [number_in(loss) for event in passes for loss in losses_of(self._owner.run, event)]

    @property
    def loss(self) -> float | None:
        """The loss behind its last update: the sum, where several passes accumulate.

        For an optimizer with a closure it is the first loss, which is also what `step` returns.
        """
        losses: list[float | None] = []
        is_used = is_in_closure = False
        for event in self._events:
            if event.kind == EventKind.BACKWARD and not is_in_closure:
                is_used = is_used or self._starts_afresh(event)
                losses, is_used = ([] if is_used else losses) + self._weighted(event), False
            elif event.kind == EventKind.UPDATE:
                is_used, is_in_closure = True, event.update is None
        known = [loss for loss in losses if loss is not None]
        return sum(known) if known and len(known) == len(losses) else None

    def _starts_afresh(self, backward: EventRecord) -> bool:
        """Whether the gradients of the pass before were cleared, as those of an attack are."""
        run = self._owner.run
        for before, own in pairwise(run.gradients.passes):
            if own.event == backward.index:
                old, new = (
                    {run.first_version(run.values[leaf]) for leaf in each.fed_by}
                    for each in (before, own)
                )
                return not own.accumulated and not old.isdisjoint(new)
        return False

    def _weighted(self, backward: EventRecord) -> list[float | None]:
        """`loss.backward(minus_one)` minimises -loss."""
        run = self._owner.run
        numbers = [number_in(loss) for loss in losses_of(run, backward)]
        own = next((each for each in run.gradients.passes if each.event == backward.index), None)
        first = run.grad(backward.values[0], own) if own and len(numbers) == 1 else None
        weight = number_in(first) if first else None
        return [n if n is None or weight is None else n * weight for n in numbers]

    @property
    def _events(self) -> list[EventRecord]:
        span = self._record.events
        return self._owner.run.events[span.start : span.stop]

    def __repr__(self) -> str:
        loss = "" if (number := self.loss) is None else f"loss {number:.4g}, "
        names = ", ".join(update._record.name for update in self.updates) or "no update"
        return for_stdout(f"<Step {loss}{len(self._record.ops):,} ops, {names}>")
