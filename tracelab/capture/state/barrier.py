"""Copies a large tensor into a `State` just before code that runs again writes to it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import Optimizer

from tracelab.capture.backward.graph import walk
from tracelab.capture.integrations.distributed import has_other_ranks, on_collectives
from tracelab.capture.interception import KEEP_FAST_PATHS
from tracelab.capture.patching import hub, patches
from tracelab.capture.patching.patches import Level
from tracelab.capture.patching.undo import Undo
from tracelab.capture.state.files import SavedFiles
from tracelab.capture.state.keeper import State
from tracelab.compat import compiler, hooks
from tracelab.compat import torch_internals as internals
from tracelab.compat.torch_internals import OwnMode
from tracelab.ops import describe
from tracelab.ops.functions import written_by
from tracelab.records import Args, Kwargs


class Refusal(RuntimeError):
    """The code was about to do something that cannot be undone. The message follows "it"."""


class WriteBarrier(OwnMode):
    """A mode that tells a `State` of each write, also inside a backward pass, and of each `.grad`.

    With `is_alone` it raises Refusal at a collective, for which the other ranks would never come.
    """

    def __init__(self, state: State, is_alone: bool = False, hides_grads: bool = False) -> None:
        self.state, self._hides_grads = state, hides_grads
        self._is_alone = is_alone and has_other_ranks()
        self.on_write: Callable[[Tensor], None] | None = None
        self._with_own_grad: set[int] = set()
        self._undo = Undo()
        self._threads = {threading.get_ident()}  # Autograd runs hooks on a thread for each device.
        self.files = SavedFiles(self._threads)

    def start(self, undo: Undo) -> None:
        """When `undo` runs, the barrier ends, and the state and the files are restored."""
        undo.push(self.files.restore)
        undo.push(self.state.restore)
        undo.push(self._undo.run)
        undo.push(patches.release, self)
        undo.push(internals.remove_mode, self)
        patches.hold(
            self,
            *KEEP_FAST_PATHS,
            *hub.ENGINE.to(self._run_pass, Level.RERUN),
            *hub.BEFORE_UPDATE.to(self._refuse_update, Level.RERUN),
            *self.files.patches(),
            *[hub.FORCE_EAGER] * compiler.is_compiler_loaded(),
        )
        if self._is_alone:
            patches.hold(
                self, *on_collectives(self._refuse_collective, "barrier", level=Level.RERUN)
            )
        internals.push_mode_below(self)

    def __torch_function__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        __tracebackhide__ = True
        info, kwargs = describe(func), kwargs or {}
        self._threads.add(threading.get_ident())
        if self._is_alone and info.opaque == "collective":
            raise Refusal(f"would have to communicate with other ranks, in {info.name}")
        if info.written or info.touched or kwargs:
            with internals.no_torch_function():
                for tensor in written_by(info, args, kwargs):
                    self.state.tensors.before_write(tensor)
                    if self.on_write:
                        self.on_write(tensor)
                # This op may or may not write. To copy every weight just in case costs too much.
                for tensor in info.touched(args, kwargs) if info.touched else ():
                    if not isinstance(tensor, nn.Parameter):
                        self.state.tensors.before_write(tensor)
        return func(*args, **kwargs)

    def _run_pass(self, original: Any, ends: Any, *args: Any, **kwargs: Any) -> Any:
        """A pass can reach leaves that nothing else does, and its hooks run outside every mode."""
        __tracebackhide__ = True
        if kwargs.get("accumulate_grad") and self._is_running_here():
            with internals.no_torch_function():
                nodes = [end.grad_fn for end in ends if isinstance(end, Tensor)]
                for node, _ in walk(nodes, lambda node: hasattr(node, "variable")):
                    self._set_grad_aside(node.variable)
        if self in internals.modes() or not self._is_running_here():
            return original(ends, *args, **kwargs)
        with Undo() as undo:
            undo.push(internals.remove_mode, self)
            internals.push_mode(self)
            return original(ends, *args, **kwargs)

    def _is_running_here(self) -> bool:
        """Another thread may be training a model of its own, and must be left alone."""
        return threading.get_ident() in self._threads

    def _refuse_update(self, proceed: Any, optimizer: Optimizer, *more: Any) -> Any:
        if self._is_running_here():
            raise Refusal(f"updates the weights ({type(optimizer).__name__}.step)")
        return proceed(optimizer, *more)

    def _refuse_collective(self, name: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_running_here():
            raise Refusal(f"would have to communicate with other ranks, in {name}")
        return original(*args, **kwargs)

    def _set_grad_aside(self, leaf: Tensor) -> None:
        """The pass gets a `.grad` of its own, and no hook that would step an optimizer with it."""
        if id(leaf) not in self._with_own_grad:
            self._with_own_grad.add(id(leaf))
            self.state.tensors.add_all([leaf])
            if table := hooks.tables_of(leaf)[1]:
                self._undo.push(table.update, dict(table))
                table.clear()
            if leaf.grad is not None:
                leaf.grad = None if self._hides_grads else leaf.grad.clone()
