"""An edit, the place where it is made, and how it changes a tensor."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from numbers import Number
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tracelab.capture.repeat.conditions import RunConditions
from tracelab.facts.describe import dtype_text, op_text, shape_text, value_text
from tracelab.facts.sequences.fused import weights_shape
from tracelab.ops import argument, is_op
from tracelab.records import CallRecord, EventKind, OpRecord, Stack, ValueRecord, leaves
from tracelab.source.ranges import Listing

Replacement = Callable[[Tensor], Any] | Tensor | Number
# A file and a range in it. It stays the same for code that is compiled anew from the same text.
Expression = tuple[str, tuple[int | None, ...]]
WEIGHTS = -1  # In the place of an output: the weights inside a fused attention op.


class OpSite(NamedTuple):
    """What an op has in common with its twin in another run, even if branches went another way."""

    qualified: str
    expression: Expression | None
    module: int | None  # The `id` of the innermost module that outlives the run.

    @staticmethod
    def of_return(module: object) -> OpSite:
        return OpSite("return", None, id(module))


class Address(NamedTuple):
    """One output of one op, in any run of the same code."""

    site: OpSite
    nth: int  # Among the ops at that site.
    output: int
    is_in_place: bool = False  # The code writes through this view, which a copy would undo.


@dataclass(frozen=True, eq=False)
class Edit:
    """A change to one value. A target that is a tensor is an input or a parameter."""

    target: Address | Tensor
    replacement: Replacement
    name: str  # Of the target, for messages.
    stack: Stack = None  # Where the trace was, at the moment of the edit.

    @property
    def is_in_place(self) -> bool:
        return isinstance(self.target, Address) and self.target.is_in_place

    @property
    def is_of_weights(self) -> bool:
        return isinstance(self.target, Address) and self.target.output == WEIGHTS

    @property
    def summary(self) -> str:
        given = self.replacement
        if callable(given):
            return str(getattr(given, "__name__", type(given).__name__))
        return "a tensor" if isinstance(given, Tensor) else repr(given)

    def apply(self, tensor: Tensor) -> Tensor:
        """The result has the strides and the dtype of `tensor`, and stays in its graph."""
        given: Any = self.replacement
        if callable(given):
            given = given(copy := tensor.clone())
            given = copy if given is None else given  # It has written to its argument.
        if isinstance(given, Number):
            given = torch.tensor(given, dtype=_dtype_for(given, tensor), device="cpu")
        if not isinstance(given, Tensor):
            raise TypeError(f"The edit of {self.name} gave a {type(given).__name__}, not a tensor.")
        if given.dim() and given.shape != tensor.shape:
            raise ValueError(
                f"The edit of {self.name} has the shape {shape_text(given.shape)}, and the value "
                f"has {shape_text(tensor.shape)}. To repeat a smaller tensor, use expand_as."
            )
        if not torch.can_cast(given.dtype, tensor.dtype):
            raise TypeError(
                f"The edit of {self.name} is {dtype_text(given.dtype)}, which its "
                f"{dtype_text(tensor.dtype)} cannot hold."
            )
        return tensor.clone().copy_(given) if tensor.layout == torch.strided else given


class Addresses:
    """Turns the values of a finished run into targets for another."""

    def __init__(self, conditions: RunConditions) -> None:
        self.conditions = conditions
        self.run = run = conditions.run
        is_remade = any(event.kind == EventKind.CONSTRUCT for event in run.events)
        lasting = {each.path for each in run.modules if each.registered and not is_remade}
        self._ids = {p: id(m) for p, m in conditions.modules.items() if p in lasting}
        self.modules = frozenset(self._ids.values())

    def edit(self, value: ValueRecord, replacement: Replacement) -> Edit:
        """Raises ValueError for a value that no second run makes in the same way."""
        run = self.run
        while value.producer is not None and is_op(run.ops[value.producer], "edit"):
            earlier = run.ops[value.producer]
            value = earlier.inputs[earlier.outputs.index(value)]
        if value.role == "gradient":
            raise ValueError("A gradient cannot be edited. Edit the value that it belongs to.")
        if value.producer is None and value.index in self.conditions.externals:
            return self._edit_from_outside(value, replacement)
        op = run.producer(value)
        if op is None or op not in self._counts or value.role == "number":
            raise ValueError(
                f"{value_text(run, value)} cannot be edited: tracelab did not see it being made."
            )
        given = {each.index for each in _arguments(op)}
        if op.writes and value.earlier not in (None, *given) and value is not op.outputs[0]:
            raise ValueError(f"{op_text(run, op)} changes this through a view. Edit that view.")
        place = self.site_of(op), self._counts[op], op.outputs.index(value)
        address = Address(*place, self._is_written_through(value))
        return Edit(address, replacement, op_text(run, op), op.stack)

    def edit_of_weights(self, op: OpRecord, replacement: Replacement) -> Edit:
        """Those inside a fused attention op, before its dropout."""
        if not weights_shape(op) or op not in self._counts:
            raise ValueError(f"{op_text(self.run, op)} has no attention weights to edit.")
        if argument(op, "dropout_p") and op.outputs[0].device.type != "cpu":
            raise ValueError(
                "On an accelerator, the dropout inside fused attention cannot be repeated. "
                "To edit the weights, trace in eval mode."
            )
        address = Address(self.site_of(op), self._counts[op], WEIGHTS)
        return Edit(address, replacement, f"the weights of {op_text(self.run, op)}", op.stack)

    def edit_of_call(self, call: CallRecord, replacement: Replacement) -> Edit:
        """Its first output. One that it only passes on is edited for the call's users alone."""
        value, path = call.outputs[0], call.module.path
        if is_made_in(call, value):
            return self.edit(value, replacement)
        if path not in self._ids:
            raise ValueError(f"{path} only passes its input on. Edit that value instead.")
        nth = sum(each.module.path == path for each in self.run.calls[: call.index])
        site = OpSite.of_return(self.conditions.modules[path])
        return Edit(Address(site, nth, 0), replacement, f"the output of {path}", call.stack)

    def site_of(self, op: OpRecord) -> OpSite:
        around = (self._ids.get(call.module.path) for call in self.run.enclosing(op.call))
        return OpSite(op.qualified, expression_of(op.stack), next(filter(None, around), None))

    def _edit_from_outside(self, value: ValueRecord, replacement: Replacement) -> Edit:
        """It is made where an op first takes the tensor, or else where the code returns it."""
        name = value_text(self.run, value)
        takers = (op for op in self.run.ops if op.func and value in op.inputs)
        first = next((op for op in takers if value in _arguments(op)), None)
        if first is None and value not in self.run.outputs:
            raise ValueError(
                f"No op that tracelab sees takes {name}, so an edit of it is never reached."
            )
        return Edit(self.conditions.live_tensor(value), replacement, name, first and first.stack)

    def _is_written_through(self, value: ValueRecord) -> bool:
        """Whether it is a view, and a later op writes to it or to a view of it."""
        assert value.producer is not None
        producer, *later = self.run.ops[value.producer :]
        if producer.writes or all(each.storage != value.storage for each in producer.inputs):
            return False
        views = {value}
        for op in later:
            if not views.isdisjoint(op.inputs):
                if value.storage in op.writes:
                    return True
                views.update(each for each in op.outputs if each.storage == value.storage)
        return False

    @cached_property
    def _counts(self) -> dict[OpRecord, int]:
        seen, counts = Counter[OpSite](), {}
        for op in self.run.ops:
            if op.outputs and op.func is not None and not is_op(op, "edit"):
                counts[op] = seen[site := self.site_of(op)]
                seen[site] += 1
        return counts


def is_made_in(call: CallRecord, value: ValueRecord) -> bool:
    return value.producer is not None and call.start <= value.producer < call.end


def expression_of(stack: Stack) -> Expression | None:
    """None for an op that the traced module ran with no code of the user's around it."""
    if stack is None or not isinstance(stack[0], Listing):
        return None
    return expression_at(stack[0].code, stack[1])


def expression_at(code: CodeType, offset: int) -> Expression:
    """An offset would not do: it moves when Python specialises the instruction."""
    return code.co_filename, _positions(code)[offset // 2]


@lru_cache(256)
def _positions(code: CodeType) -> list[Any]:
    return list(code.co_positions())


def _arguments(op: OpRecord) -> list[ValueRecord]:
    """An op's inputs also have what it reads unasked, such as the base of a view."""
    return list(leaves([op.args, op.kwargs or {}], ValueRecord))


def _dtype_for(number: Any, tensor: Tensor) -> torch.dtype:
    """0 fits any dtype, and 0.5 only one that can hold it."""
    is_whole = not isinstance(number, complex) and float(number).is_integer()
    return tensor.dtype if is_whole else torch.result_type(tensor, number)
