"""Compiles a magic's code."""

from __future__ import annotations

import ast
import copy
import re
import sys
from types import CodeType, FrameType
from typing import Any, NamedTuple

from IPython.core.error import UsageError

from tracelab.capture.repeat.recipe import Recipe, Statements
from tracelab.compat.ipython import is_timed, newest_cell_number
from tracelab.compat.python import is_awaiting
from tracelab.records import Document
from tracelab.source import texts
from tracelab.source.ranges import listing_of

_LOGICAL_LINE = re.compile(r"(?:.*\\\n)*.+")


class Program:
    """The magic's code, compiled so that its positions are those in the notebook cell.

    Code that does not compile raises a UsageError. `run` gives the value of the last statement.
    Code that `awaits` needs `run_async` instead. The shell's AST transformers apply, as in %time.
    """

    def __init__(self, shell: Any, running_cell: str, code: str, is_cell: bool) -> None:
        cell, near = _calling_cell(running_cell)
        number = cell.execution_count or newest_cell_number()
        whole = "\n".join(cell.lines.values())
        written, line, col, code = (
            _place_cell(whole, code) if is_cell else _place_line(whole, near, code)
        )
        blank = len(code) - len(code.lstrip("\n"))
        text = shell.transform_cell(code) if is_cell else code
        lines = texts.split_lines(written)
        filename = shell.compile.cache(written, number, f"{written}\n#{line}")
        try:
            tree = ast.parse(text, filename)
        except SyntaxError as error:
            where = f" on line {line + blank + (error.lineno or 1) - 1}" if is_cell else ""
            raise UsageError(
                f"%trace found a SyntaxError{where}: {error.msg}: {(error.text or code).strip()}"
            ) from None
        if not tree.body:
            raise UsageError("%trace needs code to run, as in: %trace model(x)")
        first = texts.split_lines(code.lstrip("\n"))[0]
        _shift(tree, line + blank - 1, col, len(first) - len(first.lstrip()) if is_cell else 0)
        document = texts.cell_document(written, number)
        texts.register_cell(filename, texts.Source(lines, document, tree))
        if shell.ast_transformers:  # They change a tree in place, and the source keeps its own.
            tree = shell.transform_ast(copy.deepcopy(tree))
        try:
            with shell.compile.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT):
                self.body, self.result = _compiled(shell, tree, filename)
        except SyntaxError as error:
            raise UsageError(f"%trace found a SyntaxError: {error.msg}") from None
        self.awaits = any(map(is_awaiting, filter(None, (self.body, self.result))))

    def run(self, user_ns: dict[str, Any], local_ns: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        exec(self.body, user_ns, local_ns)
        return eval(self.result, user_ns, local_ns) if self.result else None

    async def run_async(self, user_ns: dict[str, Any], local_ns: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        for code in filter(None, (self.body, self.result)):
            result = eval(code, user_ns, local_ns)
            if is_awaiting(code):
                result = await result
        return result

    def recipe(self, user_ns: dict[str, Any], local_ns: dict[str, Any]) -> Recipe:
        """Runs it again on the variables as they are now, and assigns to none of the notebook's."""
        return Recipe(Statements([*filter(None, (self.body, self.result))], user_ns, local_ns))


def _compiled(shell: Any, tree: ast.Module, filename: str) -> tuple[CodeType, CodeType | None]:
    """The statements, and the expression that then gives their result."""
    body, last, result = tree.body, tree.body[-1] if tree.body else None, None
    if isinstance(last, ast.Expr):
        body, result = body[:-1], shell.compile(ast.Expression(last.value), filename, "eval")
    elif isinstance(last, ast.Assign | ast.AnnAssign | ast.AugAssign):
        target = last.targets[0] if isinstance(last, ast.Assign) else last.target
        if all(isinstance(n, ast.Name | ast.Tuple | ast.Store) for n in ast.walk(target)):
            result = compile(ast.unparse(target), filename, "eval")
    return shell.compile(ast.Module(body, []), filename, "exec"), result


def _calling_cell(running_cell: str) -> tuple[Document, int]:
    """The cell whose code called the magic, and the line of that call."""
    frame: FrameType | None = sys._getframe()
    while frame:
        cell = texts.cell_source(frame.f_code.co_filename)
        if is_timed(frame.f_code.co_filename) and (match := listing_of(frame.f_code).match):
            cell = match.source
        if cell:
            return cell.document, frame.f_lineno + cell.lines_above
        frame = frame.f_back
    return texts.cell_document(running_cell, None), 1


class _Position(NamedTuple):
    """Where the magic's code stands."""

    text: str  # The cell, or just the code if that is not in the cell.
    line: int
    column: int  # In bytes.
    code: str  # As it is written there.


def _place_cell(cell: str, code: str) -> _Position:
    lines = texts.split_lines(cell)
    start = next((n for n, text in enumerate(lines, 1) if text.lstrip().startswith("%%trace")), 0)
    if start and "\n".join(lines[start:]).strip() == code.strip():
        return _Position(cell, start + 1, 0, code)
    return _Position(code, 1, 0, code)


def _place_line(cell: str, near: int, code: str) -> _Position:
    places, wanted = [], code.rstrip()
    for match in _LOGICAL_LINE.finditer(cell):
        statement = match[0].rstrip()
        # IPython puts one space for each backslash with its line end.
        joined = statement.replace("\\\n", " ")
        if wanted and "trace" in joined and joined.endswith(wanted):
            start = len(joined) - len(wanted)
            for found in re.finditer(r"\\\n", statement):
                start += found.start() < start
            before = cell[: match.start() + start].split("\n")
            if _mean_the_same(statement[start:], wanted):
                places.append(
                    _Position(cell, len(before), len(before[-1].encode()), statement[start:])
                )
    nowhere = _Position(code, 1, 0, code)
    return min(places, key=lambda each: (each.line < near, abs(each.line - near)), default=nowhere)


def _mean_the_same(written: str, joined: str) -> bool:
    """They differ where a string literal is continued, since Python puts no space there."""
    try:
        return written == joined or ast.dump(ast.parse(written)) == ast.dump(ast.parse(joined))
    except SyntaxError:
        return False


def _shift(tree: ast.AST, lines: int, first_column: int, columns: int) -> None:
    """`first_column` is where the first line starts, and `columns` is added on every line."""
    for node in ast.walk(tree):
        for prefix in ("", "end_") if hasattr(node, "lineno") else ():
            line, column = getattr(node, f"{prefix}lineno"), getattr(node, f"{prefix}col_offset")
            setattr(node, f"{prefix}lineno", line + lines)
            setattr(node, f"{prefix}col_offset", column + columns + first_column * (line == 1))
