"""The flat log. An ordinary op is one row in it, and becomes a record when somebody reads it.

An op's records are a dozen Python objects. To make them, to let the garbage collector walk them and
to free them costs several times what a small op does. A row is only a few more items in one list.
"""

from __future__ import annotations

import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, final, overload

import torch

from tracelab.ops import OpInfo
from tracelab.records import CallRecord, Code, OpRecord, Stack, ValueRecord
from tracelab.tensors.snapshots import SmallCopy

R = TypeVar("R", OpRecord, ValueRecord)
_CPU = torch.device("cpu")


class LogRow(NamedTuple):
    """The layout of a row: one op that wrote to nothing, and the one new tensor that it made."""

    info: OpInfo
    func: Callable[..., Any]
    call: CallRecord | None
    code: Code | None  # This and the next two are its `Stack`.
    offset: int
    outer: Stack
    grad_enabled: bool
    seconds: float
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    op: int
    value: int
    contents: bytes | None  # A copy of the elements, until the value's record takes them over.
    keywords: tuple[str, ...]  # The names of the last arguments.
    # The arguments follow the row: a tensor as the index of its value, and any other in a 1-tuple.
    argument_count: int


_WIDTH = len(LogRow._fields)
_CONTENTS = LogRow._fields.index("contents")


class _Records(Sequence[R]):
    """Reads as a list of records. Each is made once, on whichever thread first asks for it."""

    def __init__(self, fields: list[Any]) -> None:
        self.fields = fields
        self.items: list[R | int] = []  # A number is the place in `fields` of a row.

    @abstractmethod
    def _make(self, row: LogRow, place: int) -> R: ...

    def made(self) -> Iterator[R]:
        """The items that are records already. The others are ordinary results of the fast path."""
        return (item for item in self.items if not isinstance(item, int))

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[R]:
        for index, item in enumerate(self.items):
            yield self[index] if isinstance(item, int) else item

    @overload
    def __getitem__(self, index: int) -> R: ...
    @overload
    def __getitem__(self, index: slice) -> list[R]: ...
    def __getitem__(self, index: int | slice) -> R | list[R]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self.items))[index]]
        item = self.items[index]
        if isinstance(item, int):
            with _lock:
                item = self.items[index]
                if isinstance(item, int):
                    place, row = item, LogRow._make(self.fields[item : item + _WIDTH])
                    item = self.items[index] = self._make(row, place)
        return item


@final
class _LoggedValues(_Records[ValueRecord]):
    """The values of a recording. A row gives the one result of its op."""

    def _make(self, row: LogRow, place: int) -> ValueRecord:
        value = ValueRecord(row.value, row.shape, row.dtype, _CPU, row.requires_grad, row.op)
        value.storage = row.value
        if row.contents is not None:
            value.contents = SmallCopy(row.contents, None, row.shape, row.dtype)
            self.fields[place + _CONTENTS] = None
        return value


@final
class _LoggedOps(_Records[OpRecord]):
    """The ops of a recording. To make an op's record also makes those of its values."""

    def __init__(self, values: _LoggedValues) -> None:
        super().__init__(values.fields)
        self.values = values

    def _make(self, row: LogRow, place: int) -> OpRecord:
        given = self.fields[place + _WIDTH : place + _WIDTH + row.argument_count]
        arguments = [self.values[each] if isinstance(each, int) else each[0] for each in given]
        inputs = [each for each in arguments if type(each) is ValueRecord]
        stack = None if row.code is None else (row.code, row.offset, row.outer)
        call, outputs = row.call and row.call.index, [self.values[row.value]]
        op = OpRecord(row.op, row.info.name, call, stack, inputs, outputs)
        positional = len(arguments) - len(row.keywords)
        op.args = tuple(arguments[:positional])
        if row.keywords:
            op.kwargs = dict(zip(row.keywords, arguments[positional:], strict=True))
        op.func, op.qualified = row.func, row.info.qualified
        op.grad_enabled, op.seconds = row.grad_enabled, row.seconds
        return op


@final
class Log:
    """The ops and the values of one recording, in order. Any of them may be a row or a record."""

    def __init__(self) -> None:
        self.fields: list[Any] = []  # All rows, end to end.
        self.values = _LoggedValues(self.fields)
        self.ops = _LoggedOps(self.values)


_lock = threading.RLock()
