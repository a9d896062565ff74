"""With symbolic=True, sizes and `.item()` are dataflow, so that `to_fx` can follow them.

A Symbol is not an `int`: Python reads an `int` subclass without asking it (`range(n)`,
`1.0 / n`), and the program would be silently wrong. Every way out of a Symbol is one of its
methods, and each of those records a guard.
"""

from __future__ import annotations

import math
import operator
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor

from tracelab.capture.forward.recorder import Recorder, listening
from tracelab.capture.observers import OpObserver
from tracelab.capture.patching import hub
from tracelab.compat.compiler import constant_node
from tracelab.compat.torch_internals import no_torch_function
from tracelab.ops import Kind, OpInfo, Tag
from tracelab.ops.catalogue import entry_of
from tracelab.records import Args, Kwargs, ValueRecord, map_arguments


class Symbol:
    """A number that knows which op made it. After the trace it acts as the plain number."""

    def __init__(self, number: float, value: ValueRecord, owner: Symbols) -> None:
        self.number = number
        self.value = value
        self.owner = owner

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.number)  # So that `isinstance(n, int)` takes the same branch.

    def __getattr__(self, name: str) -> Any:
        if name == "__torch_function__" and not listening():
            return _call_with_plain
        getattr(self.number, name)
        return getattr(_apply(_itself, (self,), guard=True), name)

    @property
    def node(self) -> Any:
        """torch reads this where it takes a size that no mode has seen."""
        return constant_node(_apply(_itself, (self,), guard=True))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return numpy.array(_apply(_itself, (self,), guard=True), dtype)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.number), (_apply(_itself, (self,), guard=True),)


# torch's argument parser lets these two through, and the recorder replaces them before any use.
class IntSymbol(Symbol, torch.SymInt):
    """A size, or a whole number that was read from a tensor."""


class FloatSymbol(Symbol, torch.SymFloat):
    """Any other number that was read from a tensor, or was computed from a size."""


def _call_with_plain(func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
    return func(*plain(args), **plain(kwargs or {}))


class SymbolicSize(tuple[Any, ...]):
    """A torch.Size would turn its symbols into plain numbers."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return torch.Size

    def __getitem__(self, index: Any) -> Any:
        item = tuple.__getitem__(self, index)
        return SymbolicSize(item) if isinstance(index, slice) else item

    def __add__(self, other: Any) -> Any:
        return SymbolicSize(tuple.__add__(self, other))

    def __repr__(self) -> str:
        return f"torch.Size({list(self)})"

    def numel(self) -> Any:
        return math.prod(self)


def _itself(number: float) -> float:
    return number


def plain(obj: Any) -> Any:
    """`obj`, with numbers in place of symbols. It is the same object if it has none."""
    found = []

    def number(item: Any) -> Any:
        found.append(item)
        return item.number if isinstance(item, Symbol) else torch.Size(map(plain, item))

    converted = map_arguments(obj, number, Symbol | torch.Size)
    return converted if found else obj


def _apply(func: Callable[..., Any], args: Args, guard: bool) -> Any:
    result = func(*plain(args))
    recorder = listening()
    for observer in recorder.op_observers if recorder else ():
        if recorder and isinstance(observer, Symbols):
            return observer.add_number(
                recorder, func.__name__.strip("_"), func, args, result, guard
            )
    return result


def _method(func: Callable[..., Any], guard: bool, reflected: bool = False) -> Any:
    def method(self: Symbol, *others: Any) -> Any:
        if others and isinstance(others[0], Tensor):
            return NotImplemented  # The tensor's own operator takes it, and is recorded.
        args = (*others, self) if reflected else (self, *others)
        if all(isinstance(other, int | float) for other in others):
            return _apply(func, args, guard)
        return func(*(_apply(_itself, (a,), True) if a is self else a for a in args))

    return method


for _name in "add sub mul truediv floordiv mod pow lshift rshift and or xor".split():
    _function = getattr(operator, f"__{_name}__")
    setattr(Symbol, f"__{_name}__", _method(_function, guard=False))
    setattr(Symbol, f"__r{_name}__", _method(_function, guard=False, reflected=True))
for _function in (operator.neg, operator.pos, abs, round, math.floor, math.ceil, math.trunc):
    setattr(Symbol, f"__{_function.__name__}__", _method(_function, guard=False))
for _name in "eq ne lt le gt ge index invert".split():
    setattr(Symbol, f"__{_name}__", _method(getattr(operator, _name), guard=True))
for _function in (int, float, complex, bool, hash, repr, str, format, divmod):
    setattr(Symbol, f"__{_function.__name__}__", _method(_function, guard=True))
Symbol.__rdivmod__ = _method(divmod, guard=True, reflected=True)  # type: ignore[attr-defined]


def _is_read_by_torch() -> bool:
    """torch's layers compute with sizes as users do. The rest of torch expects real numbers."""
    module = hub.caller().f_globals.get("__name__", "")
    return bool(module.startswith("torch.") and not module.startswith("torch.nn."))


class Symbols(OpObserver):
    """Hands the traced code a Symbol for each size and item, and hands torch the number again."""

    def __init__(self) -> None:
        self._alive: weakref.WeakValueDictionary[int, Symbol] = weakref.WeakValueDictionary()

    def join(self, recorder: Recorder) -> None:
        recorder.op_observers.append(self)
        recorder.handlers[Kind.SIZE] = recorder.handlers[Kind.EXTRACT] = self._read

    def value_of(self, obj: Any) -> ValueRecord | None:
        return obj.value if isinstance(obj, Symbol) and obj.owner is self else None

    def for_torch(self, arguments: Any) -> Any:
        return plain(arguments)

    def recording_ended(self) -> None:
        """With no recorder to replace it, a SymInt would reach kernels that take only numbers."""
        for symbol in list(self._alive.values()):
            vars(object)["__class__"].__set__(symbol, Symbol)

    def add_number(
        self, recorder: Recorder, name: str, func: Any, args: Args, result: Any, guard: bool = False
    ) -> Any:
        """Record an op that makes a number. A guard hands Python the number itself."""
        writer = recorder.writer
        with writer, no_torch_function():
            inputs: list[ValueRecord] = []
            recorded = recorder.operations.with_values(args, inputs)
            if not inputs or len(writer.run.ops) >= writer.max_ops:
                return result
            stack = recorder.stack_at(sys._getframe())
            call = recorder.stacks.scopes[-1].call
            op = writer.add_op("guard" if func is _itself else name, call, stack, inputs)
            op.args, op.func, op.result = recorded, func, result
            op.grad_enabled = torch.is_grad_enabled()
            if not guard and type(result) in (int, float):
                value = writer.add_value(
                    (), type(result).__name__, torch.device("cpu"), False, op.index
                )
                value.role, op.outputs = "number", [value]
                symbol = (IntSymbol if type(result) is int else FloatSymbol)(result, value, self)
                self._alive[id(symbol)] = symbol
                return symbol
        return result

    def _read(self, recorder: Recorder, info: OpInfo, func: Any, args: Args, kwargs: Kwargs) -> Any:
        __tracebackhide__ = True
        tags = entry_of(info.qualified).spec.tags
        is_followed = Tag.SYMBOLIC in tags and not _is_read_by_torch()
        if is_followed and info.kind is Kind.SIZE:
            with recorder.writer, no_torch_function():
                is_parameter = recorder.origins.entry(args[0]).value.role == "parameter"
                is_followed = not (is_parameter or args[0].is_nested)
        if not is_followed:
            if info.kind is Kind.SIZE:
                return recorder.run_query(info, func, args, kwargs)
            return recorder.record(info, func, args, kwargs, sys._getframe())
        result = func(*plain(args), **plain(kwargs))
        if not isinstance(result, torch.Size):
            return self.add_number(recorder, info.name, func, (*args, *kwargs.values()), result)
        recorder.run_query(info, Tensor.dim, args[:1], {})  # The rank stays pinned.
        return SymbolicSize(
            self.add_number(recorder, "size", Tensor.size, (args[0], dim), size)
            for dim, size in enumerate(result)
        )
