"""What torch says of its operators, through private APIs: schemas, tags and counts of FLOPs."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from inspect import Parameter
from types import BuiltinFunctionType, MethodDescriptorType
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tracelab.compat.torch_internals import outside_inference_mode, unobserved

_C: Any = torch._C
# A schema gives the default of one of these as a number, which means nothing in Python.
_ENUMS = ("ScalarType", "MemoryFormat", "Layout")


class SchemaArgument(NamedTuple):
    """One parameter of one overload of an operator."""

    name: str
    position: int | None  # None if it can only be passed by name.
    is_written: bool = False
    type: str = ""  # Such as "Tensor" or "Optional[List[int]]".
    default: Any = Parameter.empty


class Schema(NamedTuple):
    """One overload of an operator."""

    arguments: tuple[SchemaArgument, ...]
    tags: frozenset[str]  # The names of its members of `torch.Tag`.
    is_view: bool


def is_operator(func: Any) -> bool:
    """Whether it comes from `torch.ops`."""
    return isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket)


def schemas_of(func: Any) -> tuple[Schema, ...]:
    """The overloads that a call of `func` may run. None are known for a function in Python."""
    if isinstance(func, torch._ops.OpOverload):
        return (_read(func._schema, func.tags),)
    if is_operator(func):
        return schemas_named(func._qualified_op_name)
    is_native = isinstance(func, BuiltinFunctionType | MethodDescriptorType)
    return schemas_named(f"aten::{func.__name__}") if is_native else ()


def schemas_named(name: str) -> tuple[Schema, ...]:
    """The overloads of an operator such as "aten::add". There are none for any other text."""
    if name.count("::") != 1 or not (name.isascii() and name.replace("::", "_").isidentifier()):
        return ()
    # Users can define their own operators again, so only torch's are cached.
    return _builtin_schemas(name) if name.startswith("aten::") else _schemas(name)


def _schemas(name: str) -> tuple[Schema, ...]:
    # A schema with no kernel is TorchScript's, such as the `sort` that sorts a list in place.
    return tuple(
        _read(schema, _C._get_operation_overload(name, schema.overload_name)[2])
        for schema in _C._jit_get_schemas_for_operator(name)
        if _C._dispatch_has_kernel(f"{name}.{schema.overload_name}".rstrip("."))
    )


_builtin_schemas = cache(_schemas)


def _read(schema: Any, tags: list[Any]) -> Schema:
    arguments = []
    for at, each in enumerate(schema.arguments):
        kind = str(each.real_type)
        default: Any = Parameter.empty
        if each.has_default_value():
            default = None if any(name in kind for name in _ENUMS) else each.default_value
        is_written = bool(each.alias_info and each.alias_info.is_write)
        position = None if each.kwarg_only else at
        arguments.append(SchemaArgument(each.name, position, is_written, kind, default))
    is_view = any(each.alias_info and not each.alias_info.is_write for each in schema.arguments)
    return Schema(tuple(arguments), frozenset(tag.name for tag in tags), is_view)


class _FlopCounter(TorchDispatchMode):
    """Sums the formulas of torch's FlopCounterMode, which would also hook every module."""

    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from torch.utils.flop_counter import flop_registry  # On a GPU, this imports Triton.

        result = func(*args, **(kwargs or {}))
        if formula := flop_registry.get(func.overloadpacket):
            self.total += formula(*args, **(kwargs or {}), out_val=result)
        return result


@unobserved
def count_flops(call: Callable[[], object]) -> int:
    """The floating-point operations of a call, by torch's own formulas."""
    # In inference mode, an operator that is made of others would reach the counter whole.
    with outside_inference_mode(), _FlopCounter() as counter:  # type: ignore[no-untyped-call]
        call()
    return int(counter.total)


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
