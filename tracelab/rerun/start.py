"""Puts everything as it was when a trace began, for one more run of its code."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from tracelab.analysis.describe import op_text
from tracelab.capture.backup import save_random_state
from tracelab.capture.conditions import ambient_modes
from tracelab.capture.isolation import Isolation
from tracelab.capture.observations import GRAD
from tracelab.capture.recipe import Recipe
from tracelab.capture.recorder import running_recorder
from tracelab.capture.results import Template
from tracelab.capture.session import Session
from tracelab.capture.undo import Undo
from tracelab.capture.variables import Variable
from tracelab.compat import torch_internals as internals
from tracelab.records import EventKind, Run
from tracelab.tensors.layouts import is_plain

_LASTING = {
    EventKind.UPDATE: "it updates the weights",
    EventKind.LOAD: "it loads weights",
    EventKind.SCHEDULE: "it steps a scheduler",
    EventKind.RESCALE: "it updates a GradScaler",
}


def why_not_again(session: Session) -> str | None:
    """Why the code cannot run again, as a message for the user."""
    run = session.run
    if session.recipe is None:
        return (
            "The code of a `with tracelab.record()` block cannot run again. "
            "Put it in a function for tracelab.trace, or in a %%trace cell."
        )
    if run.truncated:
        return "The recording stopped early, so there is no telling what the code changes."
    if reason := _lasting_change(run):
        return f"The code cannot safely run again: {reason}. Trace it without the update."
    return None


class Start:
    """Use `prepared` around each run. Afterwards all that the run has changed is undone."""

    def __init__(self, session: Session) -> None:
        if reason := why_not_again(session):
            raise RuntimeError(reason)
        if (outer := running_recorder()) and not outer.is_background:
            raise RuntimeError("A trace is running, and a rerun cannot be a part of it.")
        assert session.recipe is not None
        self.recipe: Recipe = session.recipe
        self.conditions = conditions = session.conditions
        run = conditions.run
        self._modules = [
            each.module for each in [*conditions.modules.values(), *conditions.bystanders.values()]
        ]
        self._modes = {c.module.path: c.training for c in reversed(run.calls)}
        self._has_passes = any(
            event.kind in (EventKind.BACKWARD, EventKind.ZERO_GRAD) for event in run.events
        )
        written = {storage for op in run.ops for storage in op.writes}
        outside = [(run.values[index], tensor) for index, tensor in conditions.externals.items()]
        self._written = [tensor for value, tensor in outside if value.storage in written]
        # Weights are as they are now. Only what the run itself has spoiled is put back.
        self._inputs = [(v, t) for v, t in outside if v.role == "input" or v.storage in written]

    @contextmanager
    def prepared(self) -> Iterator[Isolation]:
        undo = Undo()
        try:
            isolation = Isolation(self._modules, undo)
            with internals.no_torch_function():
                self._protect(isolation, undo)
                self._rewind(isolation)
            with self._caller_modes():
                yield isolation
        finally:
            undo.after(lambda: None)

    def _protect(self, isolation: Isolation, undo: Undo) -> None:
        recipe = self.recipe
        save_random_state(set(recipe.random_states), undo)
        for tensor in self._written:
            isolation.before_write(tensor)
        given = () if recipe.is_cell else (*recipe.args, *recipe.kwargs.values())
        sources = (holder.source for holder in self.conditions.holders)
        variables = (source.read() for source in sources if isinstance(source, Variable))
        for item in [*given, *recipe.variables.values(), *variables]:
            isolation.add(item)
        for namespace in {id(each): each for each in self.conditions.codes.values()}.values():
            undo.push(_restore_variables, namespace, dict(namespace))
        for tensor in self.conditions.externals.values() if self._has_passes else ():
            if tensor.is_leaf and tensor.requires_grad:
                undo.push(setattr, tensor, "grad", grad := tensor.grad)
                tensor.grad = None if grad is None else grad.clone()

    def _rewind(self, isolation: Isolation) -> None:
        conditions = self.conditions
        for value, tensor in self._inputs:
            old = value.tensor
            fits = (
                old is not None
                and is_plain(old)
                and (old.shape, old.dtype) == (tensor.shape, tensor.dtype)
            )
            if (
                fits
                and not tensor.is_inference()
                and not torch.equal(old.to(tensor.device), tensor)
            ):
                isolation.before_write(tensor)
                if 0 not in tensor.stride():
                    tensor.data.copy_(old)
        for path, is_training in self._modes.items():
            if path in conditions.modules and "training" in vars(conditions.modules[path].module):
                conditions.modules[path].module.training = is_training
        conditions.global_random.restore()
        self.recipe.restore_random_state()

    def _caller_modes(self) -> ExitStack:
        stack, modes = ExitStack(), self.conditions.modes
        stack.enter_context(torch.set_grad_enabled(modes[GRAD]))
        for kind in (modes.keys() | ambient_modes().keys()) - {GRAD}:
            stack.enter_context(torch.autocast(kind, modes.get(kind), enabled=kind in modes))
        return stack


def spared(result: Any, isolation: Isolation) -> Any:
    """The result, with a copy of each tensor that is about to be put back as it was."""
    tensors: list[Tensor] = []

    def note(item: Any) -> Any:
        if isinstance(item, Tensor) and (kept := isolation.spared(item)) is not item:
            tensors.append(kept)
            return True
        return None

    return Template(result, note).build(tensors)


def _lasting_change(run: Run) -> str | None:
    for event in run.events:
        if event.kind in _LASTING:
            return f"{_LASTING[event.kind]} ({event.name})"
    weights = {v.storage: v for v in run.values if v.role == "parameter" and v.producer is None}
    for op in run.ops:
        for storage in weights.keys() & op.writes:
            return f"it updates the weights: {op_text(run, op)} writes to {weights[storage].name}"
    return "it updates the weights in its backward pass" if run.has_unseen_updates else None


def _restore_variables(namespace: Any, before: dict[str, Any]) -> None:
    """Other threads may read it, so it is never empty. What an import has added stays."""
    for name, old in before.items():
        if namespace.get(name, namespace) is not old:
            namespace[name] = old
