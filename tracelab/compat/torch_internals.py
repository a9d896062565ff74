"""Every private torch API that tracelab uses. tests/test_torch_internals.py pins each one."""

from __future__ import annotations

import importlib
import random
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import partial, wraps
from itertools import takewhile
from operator import attrgetter
from types import (
    CellType,
    CodeType,
    FrameType,
    FunctionType,
)
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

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
graph_task: Callable[[], int] = _C._current_graph_task_id
current_node: Callable[[], Any] = _C._current_autograd_node
is_view: Callable[[Tensor], bool] = _C.TensorBase._is_view
version_of: Callable[[Any], int] = attrgetter("_version")
base_of: Callable[[Tensor], Tensor] = attrgetter("_base")
AccumulateGrad = _C._functions.AccumulateGrad

outside_inference_mode = partial(_C._InferenceMode, False)
push_mode: Callable[[object], None] = _C._push_on_torch_function_stack
DataLoaderIterator = torch.utils.data.dataloader._BaseDataLoaderIter
# It runs a module's hooks and its `forward`. Its first variable is the module.
MODULE_CALL_CODE: CodeType = nn.Module._call_impl.__code__
SCRIPT_CALLABLES = (_C.ScriptFunction, _C.ScriptMethod)

# Up to torch 2.13, `Function.apply` is Python code that calls its base class's `apply` through
# super(), so a patch on the base also catches `f = Fn.apply`. Later it is the C++ method itself.
_NATIVE_APPLY = vars(_C._FunctionBase)["apply"]
APPLY_IS_NATIVE = vars(torch.autograd.Function).get("apply") is _NATIVE_APPLY
APPLY_OWNERS: list[type] = [torch.autograd.function._SingleLevelFunction]
APPLY_OWNERS += [torch.autograd.Function] if APPLY_IS_NATIVE else []
# The class of a custom Function's `ctx`, which is also its node, and what the engine calls.
FunctionContext: Any = torch.autograd.function.BackwardCFunction
BACKWARD_METHODS = [name for name in ("apply", "apply_boxed") if name in vars(FunctionContext)]
RUN_ENGINE = "_engine_run_backward"  # In `torch.autograd`. Every backward pass goes through it.


def function_of(context: Any) -> Any:
    """The custom Function that a `ctx` belongs to."""
    return context._forward_cls


def is_wrapping_outputs(func: Any, args: tuple[Any, ...]) -> bool:
    """Whether this call is torch's own, as it links a custom Function's results to the graph."""
    if getattr(func, "__self__", None) is _C.TensorBase._backward_hooks:
        return True
    return func is Tensor.view_as and args[0] is args[-1] and not torch.is_grad_enabled()


def is_partial_pass() -> bool:
    """Whether the running pass hands gradients to its caller, as `autograd.grad` does."""
    return not torch.autograd._is_checkpoint_valid()


def unpatched_apply(function: type) -> Callable[..., Any]:
    return _NATIVE_APPLY.__get__(None, function)  # type: ignore[no-any-return]


def retaining_graph(engine_args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The arguments of `RUN_ENGINE`, with retain_graph=True."""
    roots, gradients, _, *rest = engine_args
    return roots, gradients, True, *rest


_EARLY = 2**62


def node_of(tensor: Tensor) -> Any:
    """Its `grad_fn`. None for a view that torch refuses to differentiate after a write.

    After a write, autograd gives a view a new node when it is next used. The engine runs the ready
    node with the highest number first, so a node made any earlier would change the order in which
    gradients are summed. If this call makes the node, it gets a number that lets it run as soon as
    it is ready, which is right after the op that first used the view.
    """
    if not is_view(tensor):
        return tensor.grad_fn
    first = next_node_number()
    try:
        node = tensor.grad_fn
    except RuntimeError:
        return None
    made = range(first, next_node_number())
    for each in takewhile(lambda each: node_number(each) in made, _chain(node)) if made else ():
        each._set_sequence_nr(_EARLY + node_number(each))
    return node


def is_refused_view(tensor: Tensor) -> bool:
    """Whether it is a view that was made under no_grad, and whose base was written to since."""
    try:
        tensor.grad_fn  # noqa: B018
    except RuntimeError:
        return True
    return False


def is_early(node: Any) -> bool:
    """Whether `node_of` made this node, and no use of it has been noted."""
    return node is not None and _EARLY <= node_number(node) < 2 * _EARLY


def number_as_new(node: Any) -> None:
    """Give an early node the number that it would get if autograd made it now."""
    for each in reversed(list(takewhile(is_early, _chain(node)))):
        each._set_sequence_nr(next_node_number())
        _C._functions.DelayedError("", 1)  # Any new node uses up a number.


def _chain(node: Any) -> Iterator[Any]:
    """A view of a subclass, or of another dtype, gets a node for each step from its base."""
    while node is not None:
        yield node
        node = node.next_functions[0][0] if node.next_functions else None


def set_version(tensor: Tensor, version: int) -> None:
    try:
        _C._autograd._unsafe_set_version_counter([tensor], [version])
    except TypeError:  # torch 2.6 takes one tensor.
        _C._autograd._unsafe_set_version_counter(tensor, version)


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
    """To switch off Python's dispatch key instead would also switch off tensor subclasses."""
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


def gradients_of(roots: list[Tensor], inputs: list[Any], first: list[Tensor]) -> Any:
    """`autograd.grad` with `retain_graph` and `allow_unused`.

    That function imports sympy to check the shapes of `first`, which takes a second and 40 MB.
    """
    run: Any = torch.autograd.graph._engine_run_backward
    return run(tuple(roots), tuple(first), True, False, tuple(inputs), True, accumulate_grad=False)


def after_backward(callback: Callable[[], None]) -> None:
    """Call back when the running backward pass ends without an error."""
    engine: Any = torch.autograd.Variable._execution_engine
    engine.queue_callback(callback)


def modes() -> list[Any]:
    """The stack of torch function modes, innermost last."""
    return [_C._get_function_stack_at(at) for at in range(mode_count())]


def set_modes(wanted: list[Any]) -> None:
    """Make this the stack of modes. The bottom of the stack stays in place as far as it agrees."""
    while list(map(id, modes())) != list(map(id, wanted[: mode_count()])):
        _C._pop_torch_function_stack()
    for mode in wanted[mode_count() :]:
        push_mode(mode)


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


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def wrapped_child(module: nn.Module) -> nn.Module | None:
    """The module inside FSDP's wrapper, or inside that of `checkpoint_wrapper`."""
    names = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module")
    return next((module._modules[name] for name in names if name in module._modules), None)


def has_pre_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks or nn.modules.module._global_forward_pre_hooks)


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def accumulation_hooks(tensor: Tensor) -> dict[int, Any]:
    hooks = tensor._post_accumulate_grad_hooks
    return {} if hooks is None else hooks


def is_compiler_loaded() -> bool:
    """Loading the compiler takes seconds, and nothing is compiled until it is loaded."""
    return "torch._dynamo" in sys.modules


EVAL_FRAME = "torch._dynamo.eval_frame"


def eval_frame_module() -> Any:
    return importlib.import_module(EVAL_FRAME)


# In that module. The wrapper that `torch.compile` returns calls the first, and the second twice.
CHOOSE_CALLBACK, SWITCH_COMPILER = "_callback_from_stance", "_maybe_set_eval_frame"


def compiled_call(wrapper: FrameType) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The function that a running wrapper is about to call, with the arguments."""
    variables = wrapper.f_locals
    return variables["fn"], variables["args"], variables["kwargs"]


def never_compile(code: CodeType) -> None:
    eval_frame_module().skip_code(code)


def uncompiled(module: nn.Module) -> nn.Module | None:
    """The module inside what `torch.compile(module)` returns. None for any other module."""
    return module._modules["_orig_mod"] if "_orig_mod" in module._modules else None


def node_number(node: Any) -> int:
    """A thread numbers its autograd nodes in the order in which it makes them."""
    return node._sequence_nr()  # type: ignore[no-any-return]


custom_backend_name: Callable[[], str] = _C._get_privateuse1_backend_name
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr


def compiler_stance() -> Any:
    return eval_frame_module()._stance


def set_compiler_stance(stance: Any) -> None:
    eval_frame_module()._set_stance(stance)


def eager_stance(like: Any) -> Any:
    return type(like)("force_eager")


def needs_compiler(module_name: str) -> bool:
    return module_name.startswith(("torch._higher_order_ops", "torch.nn.attention.flex_attention"))


def constant_node(number: float) -> Any:
    """What stands behind a torch.SymInt or SymFloat that is just a number."""
    state = random.getstate()  # These imports draw from it.
    import sympy
    from torch.fx.experimental.sym_node import SymNode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    random.setstate(state)
    return SymNode(sympy.sympify(number), ShapeEnv(), type(number), number, constant=number)


def is_compile_wrapper(code: CodeType) -> bool:
    """Whether this is the function that `torch.compile` puts around the user's."""
    # Its own name differs between versions of torch, and `compiler.disable` uses one of them too.
    return code.co_qualname.startswith("_TorchDynamoContext.__call__.<locals>.")


def is_in_checkpoint(namespace: dict[str, Any]) -> bool:
    """Whether a frame with these globals sets up a block to run again in the backward pass."""
    return namespace.get("__name__") == "torch.utils.checkpoint"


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


def script_graph(callable_: Any) -> Any:
    """The graph of a script function or method, as written: its calls are not inlined."""
    return callable_.graph


def script_child(module: Any, name: str) -> Any:
    """A child of a C++ script module, or None where the attribute is something else."""
    child = module.getattr(name)
    return child if isinstance(child, _C.ScriptModule) else None


def script_method(module: Any, name: str) -> Any:
    return module._get_method(name)


def is_batched(tensor: Tensor) -> bool:
    return is_wrapped(tensor) or bool(_C._functorch.is_legacy_batchedtensor(tensor))


def push_mode_below(mode: object) -> None:
    """Modes that the user entered earlier pop the top of the stack when they end."""
    if not mode_count():
        return push_mode(mode)
    others = modes()
    # torch insists that the default device stays at the very bottom.
    place = int(bool(others) and type(others[0]).__name__ == "DeviceContext")
    set_modes([*others[:place], mode, *others[place:]])


def norms_of(tensors: list[Tensor]) -> list[Tensor]:
    """In one kernel, where the device has one."""
    return list(torch._foreach_norm(tensors))


_PUBLIC_HOMES = {
    "torch._tensor": "torch.Tensor",
    "torch._C": "torch",
    "torch.functional": "torch",
    "torch._C._nn": "torch.nn.functional",
    "torch._C._special": "torch.special",
    "torch._C._linalg": "torch.linalg",
    "torch._C._fft": "torch.fft",
}


def qualified_name(func: Any, name: str) -> str:
    """The name by which users reach a function: "torch.Tensor.add", or "aten.add" in torch.ops."""
    packet = getattr(func, "overloadpacket", func)
    if isinstance(packet, torch._ops.OpOverloadPacket):
        return str(packet._qualified_op_name).replace("::", ".")
    if getattr(func, "__qualname__", "").startswith(("TensorBase.", "Tensor.")):
        return f"torch.Tensor.{name}"
    module = getattr(func, "__module__", None) or ""
    home = _PUBLIC_HOMES.get(module, module)
    is_prefixed = home in ("torch.special", "torch.linalg", "torch.fft")  # As in linalg_norm.
    return f"{home}.{name.partition('_')[2] if is_prefixed and '._C.' in module else name}"


# The methods of a process group through which every collective goes, by the names that users know.
COLLECTIVES = {
    **{name: name for name in ("broadcast", "reduce", "gather", "scatter", "send", "recv")},
    "recv_anysource": "recv",
    **dict.fromkeys(("allreduce", "allreduce_coalesced"), "all_reduce"),
    **dict.fromkeys(("alltoall", "alltoall_base", "all_to_all_single"), "all_to_all"),
    **dict.fromkeys(("allgather", "allgather_coalesced", "_allgather_base"), "all_gather"),
    **dict.fromkeys(("allgather_into_tensor_coalesced", "all_gather_single"), "all_gather"),
    "all_gather_single_coalesced": "all_gather",
    **dict.fromkeys(("reduce_scatter", "_reduce_scatter_base"), "reduce_scatter"),
    **dict.fromkeys(("reduce_scatter_tensor_coalesced", "reduce_scatter_single"), "reduce_scatter"),
    "reduce_scatter_single_coalesced": "reduce_scatter",
}
SET_DEFAULT_GROUP = "_update_default_pg"  # In `distributed_c10d`. `init_process_group` calls it.
# The starts of qualified names: of `dist.all_reduce` and its like, and of functional collectives.
COLLECTIVE_FUNCTIONS = "torch.distributed.distributed_c10d."
COLLECTIVE_OPERATORS = ("_c10d_functional.", "_c10d_functional_autograd.", "c10d_functional.")


def is_arriving(tensor: Tensor) -> bool:
    """Whether it holds the result of a functional collective that nobody has waited for."""
    inner: Any = getattr(tensor, "_local_tensor", tensor)
    return type(inner).__name__ == "AsyncCollectiveTensor" and not inner.completed


def are_functional_collectives_done() -> bool:
    return not _C._distributed_c10d._get_work_registry_size()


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
    """A scheduler's constructor takes a first step, to set the first learning rate."""
    return getattr(scheduler, "_step_count", None) == 0


def error_in_saved_tensors(node: Any) -> RuntimeError | None:
    """What autograd raises when this node reads what its forward saved, if it raises."""
    try:
        for name in dir(node):
            if name == "saved_tensors":
                node.saved_tensors  # noqa: B018
            elif name.startswith("_raw_saved_") and not _has_unpack_hook(getattr(node, name)):
                getattr(node, name.removeprefix("_raw"))
    except RuntimeError as error:
        return error.with_traceback(None)
    return None


def _has_unpack_hook(saved: Any) -> bool:
    """To read such a tensor would run the user's hook, or a whole checkpointed block."""
    parts = saved if isinstance(saved, tuple) else (saved,)
    return any(getattr(part, "unpack_hook", None) for part in parts)
