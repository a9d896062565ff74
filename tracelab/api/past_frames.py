"""Brings back a frame that has returned, for a debugger to look at."""

from __future__ import annotations

from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any

from torch import Tensor, nn

from tracelab.api.handles import Owner, Value
from tracelab.compat.python import locals_of
from tracelab.records import OpRecord, ValueRecord

_PLAIN = (nn.Module, int, float, complex, str, range, type(None))
_MOST_ITEMS = 64  # Of a list or a dict.
_GONE = "<tracelab has not kept this>"


class PastFrame:
    """A frame's line and variables as an op saw them. It holds records, and so no tensor."""

    def __init__(
        self, frame: FrameType, op: OpRecord, value_of: Callable[[Any], ValueRecord | None]
    ) -> None:
        self._code, self._line, self._globals = frame.f_code, frame.f_lineno, frame.f_globals
        found = locals_of(frame)
        if found is frame.f_globals:  # A notebook has many, and those stay in sight anyway.
            names = (name for name in self._code.co_names if name in found)
            found = {name: found[name] for name in names if isinstance(found[name], Tensor)}
        replaced = {value.earlier for value in op.outputs}
        written = {value.storage: value for value in op.inputs if value.index in replaced}

        def kept(item: Any, depth: int = 2) -> Any:
            if isinstance(item, Tensor) and (value := value_of(item)):
                return written.get(value.storage, value) if value in op.outputs else value
            if type(item) in (list, tuple, dict) and depth and len(item) <= _MOST_ITEMS:
                return _mapped(item, lambda each: kept(each, depth - 1))
            return item if isinstance(item, (*_PLAIN, nn.Parameter)) else _GONE

        self.variables = {name: kept(item) for name, item in found.items()}
        if frame.f_code.co_name == "<module>":
            self.variables = {k: v for k, v in self.variables.items() if v is not _GONE}

    def traceback(self, owner: Owner, more: dict[str, Any]) -> TracebackType | None:
        """One frame at that line. A tensor whose numbers were not kept is its `Value`."""

        def restored(item: Any) -> Any:
            if isinstance(item, ValueRecord):
                return Value._of(owner, item) if (tensor := item.tensor) is None else tensor
            return _mapped(item, restored) if type(item) in (list, tuple, dict) else item

        stub = compile("\n" * (self._line - 1) + "1 / 0", self._code.co_filename, "exec")
        stub = stub.replace(co_name=self._code.co_name)
        try:
            exec(stub, self._globals, restored(self.variables) | more)
        except ZeroDivisionError as error:
            return error.__traceback__ and error.__traceback__.tb_next
        return None


def _mapped(items: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(items, dict):
        return {key: change(item) for key, item in items.items()}
    return type(items)(map(change, items))
