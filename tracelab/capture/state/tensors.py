"""The state of a tensor: its numbers, where they lie, its version, its flag and its `.grad`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from tracelab.capture.state.parts import Access, Part, PartState
from tracelab.compat import hooks
from tracelab.compat import torch_internals as internals
from tracelab.compat.engine import is_leaf
from tracelab.compat.torch_internals import unobserved
from tracelab.tensors.layouts import address_of, is_plain, layout_of
from tracelab.tensors.raw import as_integers
from tracelab.tensors.snapshots import is_freed
from tracelab.tensors.store import BORROW_ABOVE


class SavedTensors:
    """Small tensors are copied at once, and so are others that are no weights, within `room`.

    That covers writes which no mode sees, as by a Triton kernel. The rest wait for `before_write`.
    """

    @unobserved
    def __init__(self, tensors: Iterable[Tensor], room: float) -> None:
        self._parts: list[Part] = []
        self._known: set[int] = set()
        self._copies: list[tuple[Tensor, Tensor]] = []  # Memory of the user's, and its old bits.
        self._uncopied: dict[int | None, list[Tensor]] = defaultdict(list)  # By storage.
        self._copied: set[int | None] = set()
        for tensor in sorted(tensors, key=_size_of):
            is_small = _size_of(tensor) <= BORROW_ABOVE
            if self._add(tensor) and (is_small or not isinstance(tensor, nn.Parameter)):
                if tensor.nbytes <= room:
                    room -= tensor.nbytes
                    self._copy(self._uncopied[address_of(tensor)].pop())

    @unobserved
    def add_all(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self._add(tensor)

    def _add(self, tensor: Tensor) -> bool:
        """False if it was known already, or has no plain memory to keep."""
        if id(tensor) in self._known:
            return False
        self._known.add(id(tensor))
        self._parts += [Part.of(tensor, each) for each in (_AUTOGRAD, _HOOKS)]
        if is_leaf(tensor) and (grad := tensor.grad) is not None and _has_plain_memory(grad):
            self._uncopied[address_of(grad)].append(grad.detach())
        if not _has_plain_memory(tensor):
            return False
        self._parts += [_placement_of(tensor)]
        self._uncopied[address_of(tensor)].append(tensor.detach())
        return True

    def before_write(self, tensor: Tensor) -> None:
        for part in internals.plain_parts(tensor) if type(tensor) is not Tensor else [tensor]:
            for alias in self._uncopied.pop(address_of(part), ()):
                self._copy(alias)

    def overwrite(self, tensor: Tensor, numbers: Tensor) -> None:
        """Give a tensor other numbers until `restore`, if they fit it. Its version stays."""
        fits = is_plain(numbers) and (numbers.shape, numbers.dtype) == (tensor.shape, tensor.dtype)
        if fits and 0 not in tensor.stride() and not torch.equal(numbers.to(tensor.device), tensor):
            self.before_write(tensor)
            with torch.inference_mode(tensor.is_inference()):
                tensor.data.copy_(numbers)

    def will_restore(self, tensor: Tensor) -> bool:
        return address_of(tensor) in self._copied or id(tensor) in self._known

    @unobserved
    def restore(self) -> None:
        for part in self._parts:
            part.restore()
        for alias, before in reversed(self._copies):
            if not is_freed(alias) and not torch.equal(now := _bits_of(alias), before):
                # Through `.data`, so that the version stays as it has just been put.
                with torch.inference_mode(alias.is_inference()):
                    now.data.copy_(before)

    def _copy(self, alias: Tensor) -> None:
        self._copied.add(address_of(alias))
        self._copies.append((alias, _bits_of(alias).clone()))


def grad_and_flag(tensor: Tensor) -> list[Part]:
    """A tensor's parts for `StateChanges`. They hold no old gradient or weight, to save memory."""
    found = [Part.of(tensor, _FLAG), Part.of(tensor, _HOOKS)]
    if not isinstance(tensor, nn.Parameter) and _has_plain_memory(tensor):
        found.append(_placement_of(tensor, has_version=False))
    return found


def copy_on_host(tensor: Tensor) -> Part:
    """A copy of a tensor's numbers. Restoring it rebinds the tensor, and overwrites nothing."""
    return Part(tensor, _NUMBERS, (tensor.detach().to("cpu", copy=True),))


def _size_of(tensor: Tensor) -> int:
    return tensor.numel() if _has_plain_memory(tensor) else 0


def _has_plain_memory(tensor: Tensor) -> bool:
    """A wrapper, such as a quantised weight, has its tensors in attributes that the walk finds."""
    if internals.is_wrapper(tensor):
        return False
    is_odd = (
        tensor.is_nested or tensor.is_quantized or tensor.is_meta or nn.parameter.is_lazy(tensor)
    )
    return tensor.layout == torch.strided and not is_odd and address_of(tensor) is not None


def _bits_of(alias: Tensor) -> Tensor:
    """A view that compares NaN with NaN, and has each element of an expanded tensor once."""
    alias = alias[tuple(slice(None if stride else 1) for stride in alias.stride())]
    alias = alias.conj() if alias.is_conj() else alias
    return as_integers(torch.view_as_real(alias) if alias.is_complex() else alias)


def _placement_of(tensor: Tensor, has_version: bool = True) -> Part:
    """`x.t_()` and `x.data = y` change where a tensor lies, and none of the numbers there."""
    alias = tensor.detach()
    has_version = has_version and not tensor.is_inference()

    def read(each: Tensor) -> PartState:
        version = internals.version_of(each) if has_version else None
        return address_of(each), layout_of(each), each.dtype, version

    def write(each: Tensor, contents: PartState) -> None:
        if read(each)[:3] != contents[:3]:
            each.data = alias
        if has_version:
            internals.set_version(each, contents[3])

    return Part(tensor, Access(read, write, is_by_value=True), read(tensor))


def _read_autograd(tensor: Tensor) -> PartState:
    has_grad = is_leaf(tensor) or tensor.retains_grad
    return is_leaf(tensor), tensor.requires_grad, tensor.grad if has_grad else None


def _write_autograd(tensor: Tensor, contents: PartState) -> None:
    was_leaf, required_grad, grad = contents
    if was_leaf and not is_leaf(tensor) and not internals.is_view(tensor):
        tensor.detach_()  # A write of something that needs gradients has given it a graph.
    if is_leaf(tensor) and tensor.requires_grad != required_grad:
        tensor.requires_grad = required_grad
    if is_leaf(tensor) or tensor.retains_grad:
        tensor.grad = grad


def _read_flag(tensor: Tensor) -> PartState:
    return (tensor.requires_grad, tensor.grad is None) if is_leaf(tensor) else ()


def _write_flag(tensor: Tensor, contents: PartState) -> None:
    if contents and is_leaf(tensor):
        tensor.requires_grad, had_no_grad = contents
        tensor.grad = None if had_no_grad else tensor.grad


def _write_hooks(tensor: Tensor, had_hooks: tuple[Any, ...]) -> None:
    """A table that was there before is a part of its own. One that is new must be emptied."""
    for table, was_filled in zip(hooks.tables_of(tensor), had_hooks, strict=True):
        if table and not was_filled:
            table.clear()


_AUTOGRAD = Access(_read_autograd, _write_autograd)
_NUMBERS = Access(
    lambda _: (), lambda each, old: setattr(each, "data", old[0].to(each.device)), True
)
_FLAG = Access(_read_flag, _write_flag, is_by_value=True)
_HOOKS = Access(lambda tensor: tuple(map(bool, hooks.tables_of(tensor))), _write_hooks, True)
