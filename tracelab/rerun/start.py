"""Puts everything as it was when a trace began, for one more run of its code."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from tracelab.capture.conditions import GRAD, ambient_modes
from tracelab.capture.recipe import Recipe
from tracelab.capture.recorder import is_traced_by_user
from tracelab.capture.results import Template
from tracelab.capture.session import Session
from tracelab.capture.state.guard import Guard, Refusal
from tracelab.capture.state.keeper import State
from tracelab.capture.undo import Undo
from tracelab.compat import torch_internals as internals
from tracelab.facts.describe import op_text
from tracelab.records import EventKind, Run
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


class Start:
    """Serves one call of `rerun` or `sweep`. Use `prepared` around each run.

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
        run, externals = session.run, self.conditions.externals
        held = [*self.conditions.modules.values(), *externals.values(), *self._changes.objects()]
        self._present = State([*self.recipe.roots(), *held])
        self._modes = {call.module.path: call.training for call in reversed(run.calls)}
        written = {storage for op in run.ops for storage in op.writes}
        outside = [(run.values[index], tensor) for index, tensor in externals.items()]
        self._written = [tensor for value, tensor in outside if value.storage in written]
        self._inputs = [(v, t) for v, t in outside if v.role == "input" or v.storage in written]

    @contextmanager
    def prepared(self) -> Iterator[None]:
        undo, guard = Undo(), Guard(self._present)
        try:
            guard.start(undo)
            self._rewind()
            guard.on_write = self._refuse_weight
            with self._caller_modes():
                yield
        except Refusal as refusal:
            raise RuntimeError(
                f"An edit has sent the code down a branch that is not safe to run: it {refusal}."
            ) from None
        finally:
            undo.after(lambda: None)

    def stand_ins(self) -> list[tuple[Tensor, Tensor]]:
        """A write would add to the graph of such a tensor for good, so the ops get a copy of it."""
        with internals.no_torch_function():
            return [(tensor, tensor.clone()) for tensor in self._written if not tensor.is_leaf]

    def spared(self, result: Any) -> Any:
        """The result, cut loose from all that is about to be restored, such as a cache in it."""
        tensors: list[Tensor] = []

        def note(item: Any) -> Any:
            if not isinstance(item, Tensor):
                return None
            tensors.append(self._present.spared(item))
            return True

        return Template(result, note).build(tensors)

    def _refuse_weight(self, written: Tensor) -> None:
        if address_of(written) in self._weights:
            raise Refusal("updates the weights")

    @cached_property
    def _weights(self) -> set[int | None]:
        """Where they lie, since `weight.data` is another tensor."""
        if any(event.kind == EventKind.CONSTRUCT for event in self.session.run.events):
            return set()  # The code initialises modules of its own. A recording tells them apart.
        modules = self.conditions.modules.values()
        weights = (each for module in modules for each in module.parameters(recurse=False))
        return {address_of(each) for each in weights if not nn.parameter.is_lazy(each)} - {None, 0}

    @internals.unobserved
    def _rewind(self) -> None:
        self._changes.rewind()
        for value, tensor in self._inputs:
            old = value.tensor
            if old is None or not is_plain(old) or 0 in tensor.stride():
                continue
            if (old.shape, old.dtype) == (tensor.shape, tensor.dtype):
                if not torch.equal(old.to(tensor.device), tensor):
                    self._present.tensors.before_write(tensor)
                    with torch.inference_mode(tensor.is_inference()):
                        tensor.data.copy_(old)
        self._changes.rewind()  # An input may lie in an array that the code wrote to first.
        for path, is_training in self._modes.items():
            if "training" in vars(self.conditions.modules.get(path, object)):
                self.conditions.modules[path].training = is_training

    def _caller_modes(self) -> ExitStack:
        stack, modes = ExitStack(), self.conditions.modes
        stack.enter_context(torch.inference_mode(self.conditions.is_inference))
        stack.enter_context(torch.set_grad_enabled(modes[GRAD]))
        for kind in (modes.keys() | ambient_modes().keys()) - {GRAD}:
            stack.enter_context(torch.autocast(kind, modes.get(kind), enabled=kind in modes))
        return stack


def lasting_change(run: Run) -> str | None:
    """What a run does that is meant to last. The words follow "it"."""
    for event in run.events:
        if event.kind in _LASTING:
            return f"{_LASTING[event.kind]} ({event.name})"
    weights = {v.storage: v for v in run.values if v.role == "parameter" and v.producer is None}
    for event in run.events:
        if event.kind == EventKind.CONSTRUCT:  # A module that the code builds is new each time.
            for op in run.ops[event.start : event.end]:
                for storage in op.writes:
                    weights.pop(storage, None)
    for op in run.ops:
        for storage in weights.keys() & op.writes:
            return f"updates the weights: {op_text(run, op)} writes to {weights[storage].name}"
    return "updates the weights in its backward pass" if run.has_unseen_updates else None
