"""Puts everything as it was when a trace began, for one more run of its code."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from tracelab.capture.forward.recorder import is_traced_by_user
from tracelab.capture.patching.undo import Undo
from tracelab.capture.repeat.conditions import entered, exactly
from tracelab.capture.repeat.recipe import AWAITS, Recipe
from tracelab.capture.repeat.results import replace_tensors
from tracelab.capture.session import Session
from tracelab.capture.state.barrier import Refusal, WriteBarrier
from tracelab.capture.state.keeper import State
from tracelab.capture.state.parts import VARIABLE, Part, Variable
from tracelab.compat import torch_internals as internals
from tracelab.facts.describe import op_text
from tracelab.ops import data_inputs
from tracelab.records import EventKind, OpRecord, Run, ValueRecord
from tracelab.rerun.editor import CodeEditor
from tracelab.rerun.edits import Addresses, Edit
from tracelab.tensors.layouts import address_of, is_plain

_LASTING = {
    EventKind.UPDATE: "updates the weights",
    EventKind.LOAD: "loads weights",
    EventKind.SCHEDULE: "steps a scheduler",
    EventKind.RESCALE: "updates a GradScaler",
}


def why_not_again(session: Session) -> str | None:
    """Why the code cannot run again, as a message for the user."""
    run, recipe = session.run, session.recipe
    if recipe is None:
        return (
            "The code of a `with tracelab.record()` block cannot run again. "
            "Put it in a function for tracelab.trace, or in a %%trace cell."
        )
    if recipe.statements and recipe.statements.awaits:
        return AWAITS
    if run.truncated:
        return "The recording stopped early, so there is no telling what the code changes."
    if reason := lasting_change(run):
        return f"The code cannot safely run again: it {reason}. Trace it without the update."
    if recipe.changes and recipe.changes.advanced:
        return (
            f"The code cannot safely run again: it draws from {recipe.changes.advanced}, which "
            "nothing can rewind. Take the item first, and trace the code that uses it."
        )
    return None


class Rewinder:
    """Rewinds the state for the runs of one `rerun` or `sweep`. Use `prepared` around each run.

    Inside, all that the traced run changed is as it was before that run, and so are its inputs and
    its modes. The weights are as they are now. Afterwards all is as it was when this was made.
    """

    def __init__(self, session: Session) -> None:
        if reason := why_not_again(session):
            raise RuntimeError(reason)
        if is_traced_by_user():
            raise RuntimeError("A trace is running, and a rerun cannot be a part of it.")
        assert session.recipe is not None and session.recipe.changes is not None
        self.session, self.conditions = session, session.conditions
        self.recipe: Recipe = session.recipe
        self._changes = session.recipe.changes
        self.addresses = Addresses(session.conditions)
        run, modules = session.run, self.conditions.modules
        externals = {run.values[index]: t for index, t in self.conditions.externals.items()}
        held = [*modules.values(), *externals.values(), *self._changes.objects()]
        self._present = State([*self.recipe.roots(), *held])
        written = {storage for op in run.ops for storage in op.writes}
        self._written = [tensor for value, tensor in externals.items() if value.storage in written]
        self._numbers = [
            (tensor, value)
            for value, tensor in externals.items()
            if value.role == "input" or value.storage in written
            if value.role != "parameter" or _is_as_left(run, value, tensor)
        ]
        is_training = {call.module.path: call.training for call in reversed(run.calls)}
        self._flags = [
            Part(Variable(vars(modules[path]), "training"), VARIABLE, (flag,))
            for path, flag in is_training.items()
            if "training" in vars(modules.get(path, object))
        ]

    @contextmanager
    def prepared(self) -> Iterator[None]:
        barrier, conditions = WriteBarrier(self._present), self.conditions
        self._files = barrier.files
        try:
            with Undo() as undo:
                barrier.start(undo)
                self._present.rewind(self._changes, self._flags, self._kept_numbers())
                barrier.on_write = self._refuse_weight
                with (
                    torch.inference_mode(conditions.is_inference),
                    entered(exactly(conditions.modes), caches_casts=True),
                ):
                    yield
        except Refusal as refusal:
            raise RuntimeError(
                f"An edit has sent the code down a branch that is not safe to run: it {refusal}."
            ) from None

    def keep_later_files(self) -> None:
        """Call it inside `prepared`, once the code has ended. Files that are written later stay."""
        self._files.threads = ()

    def editor(self, edits: Sequence[Edit]) -> CodeEditor:
        """For one run inside `prepared`. It also makes the edits that the trace itself has."""
        # A write would add to the graph of such a tensor for good, so the ops get a copy of it.
        with internals.no_torch_function():
            copies = [(tensor, tensor.clone()) for tensor in self._written if not tensor.is_leaf]
        return CodeEditor(self.addresses, [*self.recipe.edits, *edits], copies)

    def spared(self, result: Any) -> Any:
        """The result, with a copy of each tensor that is about to be restored, such as a cache."""
        return replace_tensors(result, self._present.spared)

    def _kept_numbers(self) -> list[tuple[Tensor, Tensor]]:
        pairs = ((tensor, value.tensor) for tensor, value in self._numbers)
        return [(tensor, old) for tensor, old in pairs if old is not None]

    def _refuse_weight(self, written: Tensor) -> None:
        if address_of(written) in self._weights:
            raise Refusal("updates the weights")

    @cached_property
    def _weights(self) -> set[int | None]:
        """The addresses of those that the trace did not write to. `weight.data` has them too."""
        if any(event.kind == EventKind.CONSTRUCT for event in self.session.run.events):
            return set()  # The code initialises modules of its own. A recording tells them apart.
        modules = self.conditions.modules.values()
        weights = (each for module in modules for each in module.parameters(recurse=False))
        addresses = {address_of(each) for each in weights if not nn.parameter.is_lazy(each)}
        return addresses - {None, 0, *map(address_of, self._written)}


@internals.unobserved
def _is_as_left(run: Run, first: ValueRecord, weight: Tensor) -> bool:
    """Whether a weight that the run wrote to still holds what the run left in it."""
    versions = (v for v in reversed(run.values) if v.shape == first.shape)
    last = next(v for v in versions if v.storage == first.storage or run.first_version(v) is first)
    left = last.tensor
    return left is not None and is_plain(left) and torch.equal(left.to(weight), weight)


def lasting_change(run: Run) -> str | None:
    """What a run does that is meant to last. The words follow "it"."""
    for event in run.events:
        if event.kind in _LASTING:
            return f"{_LASTING[event.kind]} ({event.name})"
    for op, weight in _updates_by_hand(run):
        return f"updates the weights: {op_text(run, op)} writes to {weight.name}"
    return "updates the weights in its backward pass" if run.has_unseen_updates else None


def lasting_weights(run: Run) -> dict[int, ValueRecord]:
    """By storage. Those of a module that the code builds are new in each run, and are left out."""
    built = (e for e in run.events if e.kind == EventKind.CONSTRUCT)
    new = {storage for e in built for op in run.ops[e.start : e.end] for storage in op.writes}
    weights = (v for v in run.values if v.role == "parameter" and v.producer is None)
    return {weight.storage: weight for weight in weights if weight.storage not in new}


def _updates_by_hand(run: Run) -> Iterable[tuple[OpRecord, ValueRecord]]:
    """The writes to weights that are meant for later calls, each with its weight.

    A write that the forward pass goes on to compute with is a part of that pass, as a mask or a
    `max_norm` is. Any write that follows a loss is an update.
    """
    weights = lasting_weights(run)
    end = min((loss.producer or 0 for loss in run.losses), default=len(run.ops))
    unused: dict[ValueRecord, OpRecord] = {}
    for op in run.ops:
        for weight in [weights[storage] for storage in op.writes if storage in weights]:
            unused[weight] = op
            # After `weight.data = new` the weight lies elsewhere.
            weights |= {v.storage: weight for v in op.outputs if run.first_version(v) is weight}
        if unused and op.index <= end and any(v.storage not in weights for v in op.outputs):
            for value in data_inputs(op):
                unused.pop(weights.get(value.storage, value), None)
    return ((op, weight) for weight, op in unused.items())
