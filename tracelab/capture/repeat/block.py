"""Finds the code of a `with tracelab.record()` block again, so that a replay can run it."""

from __future__ import annotations

import ast
import sys
from types import FrameType

from tracelab.capture.repeat.recipe import Statements
from tracelab.compat.python import locals_of, spans_of
from tracelab.source.ranges import listing_of


class Block:
    """Made as a frame enters the block. It holds no frame, which would keep its variables alive."""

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
