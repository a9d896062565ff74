"""Lets a model run once more, and then leaves it and its surroundings as they were."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor, nn

from tracelab.capture.backup import Backup, GlobalRandom, save_random_state
from tracelab.capture.undo import Undo
from tracelab.compat import torch_internals as internals
from tracelab.tensors.store import BORROW_ABOVE


class Isolation:
    """Saves the state of some models, and that of the random numbers. `undo` restores both.

    Weights are not copied. Whoever sees the ops calls `before_write` for a tensor from outside.
    """

    def __init__(self, models: Iterable[nn.Module], undo: Undo) -> None:
        self._backup = backup = Backup(largest_copy=BORROW_ABOVE)
        self._written: dict[int, Tensor] = {}
        self._with_gradients: dict[int, Tensor] = {}
        modules = list({id(m): m for model in models for m in model.modules()}.values())
        parameters = [p for module in modules for p in module.parameters(recurse=False)]
        with internals.no_torch_function():
            undo.push(GlobalRandom().restore)
            save_random_state({parameter.device for parameter in parameters}, undo)
            for parameter in parameters:
                undo.push(setattr, parameter, "grad", parameter.grad)
                undo.push(_require_grad, parameter, parameter.requires_grad)
            undo.push(backup.restore)
            for module in modules:
                backup.add_module(module)

    def add(self, obj: object) -> None:
        """Also save what an object holds, such as a cache or a list of results."""
        self._backup.add(obj)

    def spared(self, tensor: Tensor) -> Tensor:
        """The tensor, or a copy of it if it lies in memory that will be restored."""
        return self._backup.spared(tensor)  # type: ignore[no-any-return]

    def before_write(self, tensor: Tensor) -> None:
        if id(tensor) not in self._written:
            self._written[id(tensor)] = tensor
            self._backup.add_tensor(tensor)

    def before_gradient(self, tensor: Tensor) -> None:
        """A backward pass is about to add to its `.grad`, or `zero_grad` to clear it."""
        if id(tensor) not in self._with_gradients:
            self._with_gradients[id(tensor)] = tensor
            self._backup.add_grad(tensor)


def _require_grad(parameter: Tensor, is_required: bool) -> None:
    if parameter.requires_grad != is_required:
        parameter.requires_grad = is_required
