"""Autograd's private APIs: its engine, its nodes and custom Functions."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import takewhile
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import Tensor

from tracelab.compat.torch_internals import base_of, is_view, unobserved

_C: Any = torch._C


graph_task: Callable[[], int] = _C._current_graph_task_id
current_node: Callable[[], Any] = _C._current_autograd_node
# A thread numbers its autograd nodes in the order in which it makes them.
node_number: Callable[[Any], int] = methodcaller("_sequence_nr")
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
AccumulateGrad = _C._functions.AccumulateGrad
_EARLY = 2**62  # `node_of` adds this to the number of a node that it makes ahead of autograd.

# Up to torch 2.13, `Function.apply` is Python code that calls its base class's `apply` through
# super(), so a patch on the base also catches `f = Fn.apply`. Later it is the C++ method itself.
_NATIVE_APPLY = vars(_C._FunctionBase)["apply"]
APPLY_IS_NATIVE = vars(torch.autograd.Function).get("apply") is _NATIVE_APPLY
APPLY_OWNERS: list[type] = [torch.autograd.function._SingleLevelFunction]
APPLY_OWNERS += [torch.autograd.Function] if APPLY_IS_NATIVE else []
# The class of a custom Function's `ctx`, which is also its node, and what the engine calls.
FunctionContext: Any = torch.autograd.function.BackwardCFunction
function_of: Callable[[Any], Any] = attrgetter("_forward_cls")  # The Function of a `ctx`.
BACKWARD_METHODS = [name for name in ("apply", "apply_boxed") if name in vars(FunctionContext)]
# Older versions of torch show a mode `Tensor.backward`, but not the function that it calls.
BACKWARD_REACHES_MODES = "handle_torch_function" in torch.autograd.backward.__code__.co_names
RUN_ENGINE = "_engine_run_backward"  # In `torch.autograd`. Every backward pass goes through it.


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


def next_nodes(node: Any) -> list[Any]:
    return [each for each, _ in node.next_functions if each is not None]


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


def is_in_checkpoint(namespace: dict[str, Any]) -> bool:
    """Whether a frame with these globals sets up a block to run again in the backward pass."""
    return namespace.get("__name__") == "torch.utils.checkpoint"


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


# Older versions of torch show what a node has saved only by running the user's unpack hook.
SHOWS_SAVED: bool = hasattr(_C._autograd.SavedTensor, "data")


def saved_by(node: Any) -> list[Tensor]:
    """What a node holds for its backward, as any hook packed it. No code of the user's runs."""
    found = []
    for name in _saved_names(type(node)):  # type: ignore[arg-type]
        try:
            saved = getattr(node, name)
        except RuntimeError:  # A list of tensors says so once it has been freed.
            continue
        for each in saved if type(saved) is tuple else (saved,):
            if each is not None and isinstance(data := each.data, Tensor):
                found.append(data)
    if isinstance(node, FunctionContext):  # `ctx.x = x` holds a tensor too.
        for item in vars(node).values():
            items = item if type(item) in (tuple, list) else (item,)
            found += [each for each in items if issubclass(type(each), Tensor)]
    return found


@lru_cache(1024)
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_") and SHOWS_SAVED]


def _has_unpack_hook(saved: Any) -> bool:
    """Whether reading a saved tensor would run the user's hook, or a checkpointed block."""
    parts = saved if isinstance(saved, tuple) else (saved,)
    return any(getattr(part, "unpack_hook", None) for part in parts)


detached = unobserved(Tensor.detach)


def is_leaf(tensor: Tensor) -> bool:
    """`tensor.is_leaf`, which after a write would give a view a new autograd node, or raise."""
    if not tensor.requires_grad:
        return True
    return not base_of(tensor).requires_grad if is_view(tensor) else tensor.is_leaf
