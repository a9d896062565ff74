"""What it takes to run the traced code once more, be it a call, a cell or a `with` block."""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import CodeType, FrameType
from typing import Any

from tracelab.capture.state.keeper import StateChanges
from tracelab.capture.state.parts import VARIABLE, Part, Variable
from tracelab.capture.state.reach import globals_in_reach, names_in
from tracelab.compat import hooks
from tracelab.compat.python import is_awaiting, locals_of, spans_of
from tracelab.records import Args, Kwargs
from tracelab.source.names import closure_of
from tracelab.source.ranges import listing_of

AWAITS = "Code with `await` cannot run again. Await above the trace, and trace what follows."


class Statements:
    """Code that stands in a namespace, as a cell does. A call of it assigns to no variable there.

    `codes` run in turn, and the last gives the result. `variables` are those that they name, as
    they were when this was made.
    """

    def __init__(
        self, codes: Sequence[CodeType], namespace: dict[str, Any], local: Mapping[str, Any]
    ) -> None:
        self._codes, self.namespace, self._local = codes, namespace, local
        self.variables = self.variables_now()
        self.awaits = any(map(is_awaiting, codes))

    def variables_now(self) -> dict[str, Any]:
        names = {name for code in self._codes for name in names_in(code).variables}
        return {n: each[n] for each in (self.namespace, self._local) for n in names if n in each}

    @cached_property
    def shared(self) -> set[str]:
        """The globals that the functions which it calls read for themselves."""
        found = globals_in_reach(self.variables.values(), self.namespace)
        return found if self._local is self.namespace else found - self._local.keys()

    def __call__(self, variables: Mapping[str, Any] | None = None) -> Any:
        __tracebackhide__ = True
        if self.awaits:
            raise RuntimeError(AWAITS)
        overlay, result = _Overlay(self.namespace, self.shared), None
        try:
            for name, item in (self.variables if variables is None else variables).items():
                overlay[name] = item
            for code in self._codes:
                result = eval(code, overlay)
        finally:
            overlay.restore()
        return result


class _Overlay(dict[str, Any]):
    """A copy of a namespace. A shared name is assigned in the real one too, until `restore`."""

    def __init__(self, namespace: dict[str, Any], shared: set[str]) -> None:
        super().__init__(namespace)
        self._namespace, self._shared = namespace, shared
        self._before: dict[str, Part] = {}

    def __setitem__(self, name: str, item: Any) -> None:
        super().__setitem__(name, item)
        if name in self._shared:
            self._before.setdefault(name, Part.of(Variable(self._namespace, name), VARIABLE))
            self._namespace[name] = item

    def restore(self) -> None:
        for part in self._before.values():
            part.restore()


@dataclass(frozen=True)
class Recipe:
    """How to run the traced code again: `function(*args, **kwargs)`. Make it before the run."""

    function: Callable[..., Any]
    args: Args = ()
    kwargs: Kwargs = field(default_factory=dict)
    edits: tuple[Any, ...] = ()  # The edits that this run made, if it is itself a rerun.
    changes: StateChanges | None = None  # What the traced run itself changed.

    @property
    def statements(self) -> Statements | None:
        return self.function if isinstance(self.function, Statements) else None

    def namespaces(self) -> list[Mapping[str, Any]]:
        """Where the tensors that the code takes from outside have their names."""
        if cell := self.statements:
            return [cell.variables, cell.namespace]
        return [closure_of(self.function), getattr(self.function, "__globals__", {})]

    def roots(self) -> list[Any]:
        """The objects that the code starts from. It can change only what it reaches from these."""
        cell = self.statements
        given = cell.variables.values() if cell else (self.function, self.args, self.kwargs)
        return [*given, *hooks.global_tables()]


class WithBlock:
    """Finds the code of a `with` block again. It holds no frame, so no variable stays alive."""

    def __init__(self, frame: FrameType) -> None:
        self._code, self._offset, self._namespace = frame.f_code, frame.f_lasti, frame.f_globals
        self._listing = listing_of(frame.f_code, frame.f_globals)
        self._frame_id = None if self._code.co_name == "<module>" else id(frame)

    def statements(self) -> Statements | None:
        """None if it has no source, cannot stand alone, or lies in a function that has returned."""
        frame: FrameType | None = sys._getframe()
        while frame and not (id(frame) == self._frame_id and frame.f_code is self._code):
            frame = frame.f_back
        match, span = self._listing.match, spans_of(self._code)[self._offset // 2]
        if match is None or span is None or (frame is None and self._frame_id):
            return None
        for node in ast.walk(match.source.tree):
            if (
                isinstance(node, ast.With)
                and node.lineno <= span.line <= node.items[-1].context_expr.lineno
            ):
                if len(node.items) > 1:
                    return None  # The others may set a mode, which the body alone would lack.
                try:
                    body = compile(ast.Module(node.body, []), self._code.co_filename, "exec")
                except SyntaxError:  # It has a `return`, a `break` or their like.
                    return None
                return Statements(
                    [body], self._namespace, locals_of(frame) if frame else self._namespace
                )
        return None
