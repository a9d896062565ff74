"""The one interpreter of recorded ops. It runs none of the user's code.

As with `torch.fx.Interpreter`, a use of it is a subclass that overrides a step or two: `load` to
give other inputs, `call` to run an op in another way, and `bind` to see or replace a result.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from types import UnionType
from typing import Any, Generic, TypeVar

from tracelab.capture.forward.operations import device_type_of
from tracelab.capture.repeat.conditions import GRAD, Modes, entered
from tracelab.facts.describe import absence_of, value_text
from tracelab.ops import Kind, spec_of
from tracelab.records import OpRecord, Run, ValueRecord, map_arguments
from tracelab.tensors.nesting import tensors_in

OpT = TypeVar("OpT")
ValueT = TypeVar("ValueT")


class CannotRepeat(Exception):
    """The ops cannot be run again. The message says why, to follow "because"."""


class Interpreter(ABC, Generic[OpT, ValueT]):
    """Runs ops in turn. An op has `func`, `args` and `kwargs`, with a `value_type` for each tensor.

    The ops are a Run's, for which there is `RunInterpreter`, or those on a watch's tape.
    """

    value_type: type | UnionType

    def run_ops(self, ops: Iterable[OpT]) -> None:
        for op in ops:
            self.run_op(op)

    def run_op(self, op: Any) -> None:
        self.store(op, self.call(op, *self.fetch_all((op.args, op.kwargs or {}))))

    def fetch_all(self, nested: Any) -> Any:
        return map_arguments(nested, self.fetch, self.value_type)

    def call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with entered(self.modes_of(op)):
            return op.func(*args, **kwargs)

    @abstractmethod
    def modes_of(self, op: OpT) -> Modes:
        """The grad mode and the autocast in which an op runs."""

    @abstractmethod
    def fetch(self, value: ValueT) -> Any:
        """What stands for a value in this run."""

    @abstractmethod
    def store(self, op: OpT, result: Any) -> None:
        """Keep what an op has returned, for `fetch`."""


class RunInterpreter(Interpreter[OpRecord, ValueRecord]):
    """Runs any of a live Run's ops. A value that they do not make is `given`, or else is loaded.

    It writes to the tensors that it is given, where the ops do, and to none of the Run's.
    """

    value_type = ValueRecord

    def __init__(self, run: Run, given: Mapping[ValueRecord, Any] | None = None) -> None:
        self.run = run
        self.results: dict[ValueRecord, Any] = dict(given or {})

    def fetch(self, value: ValueRecord) -> Any:
        if value not in self.results:
            self.results[value] = self.load(value)
        return self.results[value]

    def load(self, value: ValueRecord) -> Any:
        """A copy of what the trace kept."""
        if (op := self.run.producer(value)) and value.role == "number":
            return op.result
        if (tensor := value.tensor) is None:
            why = str(absence_of(value)).rstrip(".")
            raise CannotRepeat(f"{value_text(self.run, value)} is missing. {why}")
        return tensor.detach().to(value.device, copy=True)

    def modes_of(self, op: OpRecord) -> Modes:
        device, dtype = op.autocast or (device_type_of(op.inputs), None)
        return {GRAD: op.grad_enabled, device: dtype}

    def store(self, op: OpRecord, result: Any) -> None:
        written = {v: self.run.values[v.earlier] for v in op.outputs if v.earlier is not None}
        made = [value for value in op.outputs if value not in written]
        if spec_of(op).kind is Kind.FLAG:
            result = self.fetch(op.inputs[0])
        parts = [result] if op.unpacked is None else self.unpack(op, result)
        for value, part in zip(made, parts, strict=False):
            self.bind(value, part)
        for value, earlier in written.items():
            self.bind(value, self.fetch(earlier))

    def unpack(self, op: OpRecord, result: Any) -> list[Any]:
        """The tensors that an op has returned in a tuple or a list, without those it wrote to."""
        written = [v.earlier for v in op.outputs if v.earlier is not None]
        known = {id(self.fetch(self.run.values[index])) for index in written}
        return [tensor for tensor in tensors_in(result) if id(tensor) not in known]

    def bind(self, value: ValueRecord, result: Any) -> None:
        self.results[value] = result
