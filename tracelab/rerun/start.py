"""Puts everything as it was when a trace began, for one more run of its code."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from tracelab.analysis.describe import op_text
from tracelab.capture import patches
from tracelab.capture.backup import save_random_state
from tracelab.capture.backward.graph import walk
from tracelab.capture.conditions import Holder, ambient_modes
from tracelab.capture.isolation import Isolation
from tracelab.capture.observations import GRAD
from tracelab.capture.portraits import HeldTensor
from tracelab.capture.recipe import Recipe
from tracelab.capture.recorder import running_recorder
from tracelab.capture.results import Template
from tracelab.capture.session import Session
from tracelab.capture.undo import Undo
from tracelab.capture.variables import Variable
from tracelab.compat import torch_internals as internals
from tracelab.records import EventKind, Run
from tracelab.tensors.layouts import address_of, is_plain
from tracelab.tensors.nesting import ATOMS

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
    if reason := lasting_change(run):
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

    def refuse_weight(self, written: Tensor) -> None:
        """For a run that is not recorded. Call it before each write."""
        with internals.no_torch_function():
            if address_of(written) in self._weights:
                refuse_branch("it updates the weights")

    @cached_property
    def _weights(self) -> set[int | None]:
        """Where they lie, since `weight.data` is another tensor."""
        weights = (each for module in self._modules for each in module.parameters(recurse=False))
        return {address_of(each) for each in weights if not nn.parameter.is_lazy(each)} - {None, 0}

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
            isolation.before_gradient(tensor)
        undo.push(patches.release, isolation)
        spare = patches.Wrap(torch.autograd, internals.RUN_ENGINE, partial(_spare_grads, isolation))
        patches.hold(isolation, spare)
        refuse = partial(_refuse_step, threading.get_ident())
        undo.push(register_optimizer_step_pre_hook(refuse).remove)

    def _rewind(self, isolation: Isolation) -> None:
        conditions = self.conditions
        for holder in conditions.holders:
            if isinstance(holder.source, nn.Module):
                _rewind_attributes(holder)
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


def lasting_change(run: Run) -> str | None:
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
            return f"it updates the weights: {op_text(run, op)} writes to {weights[storage].name}"
    return "it updates the weights in its backward pass" if run.has_unseen_updates else None


def refuse_branch(reason: str) -> NoReturn:
    raise RuntimeError(
        f"An edit has sent the code down a branch that is not safe to run: {reason}."
    )


def _refuse_step(thread: int, optimizer: Optimizer, *_: Any) -> None:
    if threading.get_ident() == thread:
        refuse_branch(f"it updates the weights ({type(optimizer).__name__}.step)")


def _spare_grads(isolation: Isolation, original: Any, ends: Any, *args: Any, **kwargs: Any) -> Any:
    """An edit can bring leaves of its own, or lead to a backward pass that the trace had not."""
    __tracebackhide__ = True
    if kwargs.get("accumulate_grad"):
        with internals.no_torch_function():
            nodes = [end.grad_fn for end in ends if isinstance(end, Tensor)]
            for node, _ in walk(nodes, lambda node: hasattr(node, "variable")):
                isolation.before_gradient(node.variable)
    return original(ends, *args, **kwargs)


def _rewind_attributes(holder: Holder) -> None:
    """Undo `self.mean = ...` in a module's forward, but only if all that it set can be undone."""
    before = {}
    for path, old, _ in holder.own_changes.values():
        item = old.ref() if isinstance(old, HeldTensor) else old
        if len(path) > 1 or not (isinstance(item, Tensor) or type(old) in ATOMS):
            return
        before[path[0].key] = item
    for name, item in before.items():
        setattr(holder.source, name, item)


def _restore_variables(namespace: Any, before: dict[str, Any]) -> None:
    """Other threads may read it, so it is never empty. What an import has added stays."""
    for name, old in before.items():
        if namespace.get(name, namespace) is not old:
            namespace[name] = old
