"""The private APIs of torch for modes, tensors, modules and optimizers."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from operator import attrgetter
from types import CellType, CodeType, FunctionType
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_C: Any = torch._C
P = ParamSpec("P")
T = TypeVar("T")

no_torch_function = _C.DisableTorchFunction
with_torch_function = _C._EnableTorchFunction
no_transforms = _C._DisableFuncTorch
mode_count: Callable[[], int] = _C._len_torch_function_stack
dispatch_mode_count: Callable[[], int] = _C._len_torch_dispatch_stack
in_transform: Callable[[], bool] = _C._are_functorch_transforms_active
any_autocast: Callable[[], bool] = _C._is_any_autocast_enabled
storage_address: Callable[[Tensor], int] = _C._storage_address
is_wrapped: Callable[[Tensor], bool] = _C._functorch.is_functorch_wrapped_tensor
is_view: Callable[[Tensor], bool] = _C.TensorBase._is_view
version_of: Callable[[Any], int] = attrgetter("_version")
base_of: Callable[[Tensor], Tensor] = attrgetter("_base")
outside_inference_mode = partial(_C._InferenceMode, False)
push_mode: Callable[[object], None] = _C._push_on_torch_function_stack
MODULE_TABLES = ("_parameters", "_buffers", "_modules")  # A module has these in its `__dict__`.
own_parameters: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
own_buffers: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
own_children: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
DataLoaderIterator = torch.utils.data.dataloader._BaseDataLoaderIter
# It runs a module's hooks and its `forward`. Its first variable is the module.
MODULE_CALL_CODE: CodeType = nn.Module._call_impl.__code__


def set_version(tensor: Tensor, version: int) -> None:
    try:
        _C._autograd._unsafe_set_version_counter([tensor], [version])
    except TypeError:  # torch 2.6 takes one tensor.
        _C._autograd._unsafe_set_version_counter(tensor, version)


@contextmanager
def as_if_in_no_graph(weight: Tensor, other: Tensor) -> Iterator[None]:
    """Lets `swap_tensors` go on although a graph has saved the weight. That keeps the old numbers.

    A count of 2 has torch see to it that a backward pass into the old weight raises.
    """
    count = 2 if weight.requires_grad and weight.is_leaf else 1
    try:
        vars(weight)["_use_count"] = lambda: count
        yield
    finally:
        for tensor in (weight, other):  # They have swapped their attributes too.
            vars(tensor).pop("_use_count", None)


def unobserved(function: Callable[P, T]) -> Callable[P, T]:
    """Keep a function's own arithmetic away from modes of both kinds, transforms and autocast.

    It is a decorator, because Ctrl-C can skip the exit of a context manager that is written in
    Python. These three are written in C++.
    """

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        with no_torch_function(), no_transforms(), _C._DisableAutocast():
            if dispatch_mode_count():
                return without_dispatch_modes(partial(function, *args, **kwargs))
            return function(*args, **kwargs)

    return wrapper


def without_dispatch_modes(function: Callable[[], T]) -> T:
    """Call a function with the dispatch modes popped. Tensor subclasses still work inside it."""
    before = [_C._get_dispatch_stack_at(at) for at in range(dispatch_mode_count())]
    try:
        for _ in before:
            _C._pop_torch_dispatch_stack(None)
        return function()
    finally:
        for mode in before[dispatch_mode_count() :]:
            _C._push_on_torch_dispatch_stack(mode)


def unwrapped(tensor: Tensor) -> Tensor:
    """The ordinary tensor inside the wrappers of torch.func."""
    while is_wrapped(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


class OwnMode(TorchFunctionMode):
    """The base of tracelab's modes, which are hidden from code that picks a kernel."""


def modes() -> list[Any]:
    """The stack of torch function modes, innermost last."""
    return [_C._get_function_stack_at(at) for at in range(mode_count())]


def set_modes(wanted: list[Any]) -> None:
    """Make this the stack of modes. The bottom of the stack stays in place as far as it agrees."""
    try:
        _restack(wanted)
    except KeyboardInterrupt:  # Halfway through, the user's own modes are off the stack.
        _restack(wanted)
        raise


def _restack(wanted: list[Any]) -> None:
    while list(map(id, modes())) != list(map(id, wanted[: mode_count()])):
        _C._pop_torch_function_stack()
    for mode in wanted[mode_count() :]:
        push_mode(mode)


def push_mode_below(mode: object) -> None:
    """Push a mode below the others, since each of those pops the top of the stack as it ends."""
    if not mode_count():
        return push_mode(mode)
    others = modes()
    # torch insists that the default device stays at the very bottom.
    place = int(bool(others) and type(others[0]).__name__ == "DeviceContext")
    set_modes([*others[:place], mode, *others[place:]])


def remove_mode(mode: object) -> None:
    """Take a mode off the stack, even if the traced code left another above it."""
    if (count := mode_count()) and _C._get_function_stack_at(count - 1) is mode:
        _C._pop_torch_function_stack()
    if mode_count():
        set_modes([other for other in modes() if other is not mode])


def finish_mode_switches(error: BaseException) -> None:
    """torch lifts a mode off the stack with a generator, which Ctrl-C can leave half run.

    It would put the mode back whenever the traceback is freed, long after the trace has ended.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__") == "contextlib":
            generator = getattr(frame.f_locals.get("self"), "gen", None)
            if getattr(generator, "__name__", "") == "_pop_mode_temporarily":
                generator.close()  # type: ignore[union-attr]


def without_modes(kind: type, function: Callable[[], T]) -> T:
    """Call a function with all modes of one class taken off the stack."""
    __tracebackhide__ = True
    before = modes()
    try:
        set_modes([mode for mode in before if not isinstance(mode, kind)])
        return function()
    finally:
        set_modes(before)


def wrapped_child(module: nn.Module) -> nn.Module | None:
    """The module inside FSDP's wrapper, or inside that of `checkpoint_wrapper`."""
    names = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module")
    return next((module._modules[name] for name in names if name in module._modules), None)


custom_backend_name: Callable[[], str] = _C._get_privateuse1_backend_name


def call_past_modes(func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run the body of a torch function that is written in Python, so that modes see its steps.

    Such a function begins by handing itself to the active mode. This call skips that one check.
    """
    __tracebackhide__ = True
    if redispatch := getattr(torch.overrides, "redispatch_function", None):  # From torch 2.13.
        return redispatch(func, types, args, kwargs)
    unchecked = func.__globals__ | {"has_torch_function": lambda _: False}
    body = FunctionType(func.__code__, unchecked, None, func.__defaults__, func.__closure__)
    body.__kwdefaults__ = func.__kwdefaults__
    return body(*args, **kwargs)


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a DTensor. To import that class would take a second."""
    return hasattr(tensor, "_local_tensor")


def on_shards(function: Callable[..., Tensor], *tensors: Any) -> Tensor | None:
    """Apply a linear function to tensors, or to the shards of DTensors, which may else communicate.

    None if their shards do not match.
    """
    if not any(map(is_sharded, tensors)):
        return function(*tensors)
    first = tensors[0]
    if not all(is_sharded(t) and t.placements == first.placements for t in tensors):
        return None
    local = function(*(tensor._local_tensor.detach() for tensor in tensors))
    return type(first)(local, first._spec, requires_grad=False)  # type: ignore[no-any-return]


def shard_text(tensor: Any) -> str | None:
    """Which part of a DTensor this rank has. None if it has all of it, or it is no DTensor."""
    if not is_sharded(tensor):
        return None
    split = [
        each
        for each, ranks in zip(tensor.placements, tensor.device_mesh.shape, strict=True)
        if ranks > 1 and not each.is_replicate()
    ]
    size = "×".join(map(str, tensor._local_tensor.shape)) or "one number"
    kind = "unreduced shard" if any(each.is_partial() for each in split) else "shard"
    return f"rank {tensor.device_mesh.get_rank()}'s {kind} of {size}" if split else None


def stored_elements(tensor: Tensor) -> Tensor:
    """The elements of a sparse, nested, quantised or distributed tensor, as a plain one."""
    if is_sharded(tensor):  # To gather it would start a collective.
        return tensor._local_tensor  # type: ignore[attr-defined,no-any-return]
    if tensor.is_nested and tensor.layout == torch.jagged:
        return vars(tensor)["_values"]  # type: ignore[no-any-return]
    if tensor.is_nested:
        rows = [part.flatten() for part in tensor.unbind()] if tensor.size(0) else []
        return torch.cat(rows) if rows else torch.zeros(0)
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.is_mkldnn:
        return tensor.to_dense()
    if tensor.layout == torch.sparse_coo:
        return tensor.coalesce().values()
    return tensor if tensor.layout == torch.strided else tensor.values()


def is_wrapper(tensor: Tensor) -> bool:
    """Whether its class runs its ops itself, and so may keep its elements anywhere."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def has_no_numbers(tensor: Tensor) -> bool:
    """Whether it is a meta tensor, or a fake one, which only claims to be on a device."""
    return tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor)


def plain_parts(tensor: Tensor) -> list[Tensor]:
    """The dense tensors that hold a tensor's contents. No code of a subclass's ops runs."""
    if is_wrapper(tensor):
        flatten = getattr(tensor, "__tensor_flatten__", None)
        slots = (name for kind in type(tensor).__mro__ for name in getattr(kind, "__slots__", ()))
        names = flatten()[0] if flatten else [*vars(tensor), *slots]
        inner = (getattr(tensor, name, None) for name in names)
        return [part for each in inner if isinstance(each, Tensor) for part in plain_parts(each)]
    tensor = unwrapped(tensor).detach()
    if tensor.is_nested:
        return list(tensor.unbind()) if tensor.size(0) else []
    if tensor.is_quantized:
        return [tensor.dequantize()]
    if tensor.is_mkldnn:
        return [tensor.to_dense()]
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return [tensor]


def is_batched(tensor: Tensor) -> bool:
    return is_wrapped(tensor) or bool(_C._functorch.is_legacy_batchedtensor(tensor))


def norms_of(tensors: list[Tensor]) -> list[Tensor]:
    """The norm of each tensor, computed by one kernel where the device has one."""
    return list(torch._foreach_norm(tensors))


def body_cell(clip: Any) -> CellType:
    """The cell that holds the real function behind `clip_grad_norm_` or its like.

    To patch the cell reaches every name that the function was imported under.
    """
    return clip.__closure__[clip.__code__.co_freevars.index("func")]  # type: ignore[no-any-return]


PREPARE_OPTIMIZER = "_patch_step_function"  # Each optimizer calls it as it is made or unpickled.


def has_been_made(optimizer_class: Any) -> bool:
    """Whether an optimizer of this class has ever been made in this process."""
    return getattr(optimizer_class.step, "hooked", False)


def is_being_constructed(scheduler: object) -> bool:
    """Whether this is the step that a scheduler's constructor takes to set the first rate."""
    return getattr(scheduler, "_step_count", None) == 0
