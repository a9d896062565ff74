"""Turns a code object and an instruction offset into the exact expression."""

from __future__ import annotations

import ast
import dis
import inspect
import linecache
import os
import re
import sys
import textwrap
import weakref
from collections.abc import Sequence
from functools import cached_property, lru_cache
from types import CodeType
from typing import Any

from tracelab.records import Document, SourceRange

Span = tuple[int, int, int, int]  # Line, column, end line, end column. Columns are UTF-8 bytes.


def split_lines(text: str) -> list[str]:
    """Lines as Python counts them: `str.splitlines` would also break at a form feed."""
    return re.split(r"\r\n|\r|\n", text.removesuffix("\n"))


class Source:
    """The text that was compiled, and the text that the user wrote. IPython makes them differ."""

    def __init__(
        self, lines: Sequence[str], document: Document, tree: ast.Module | None = None
    ) -> None:
        self.lines = lines
        self.document = document
        self._tree = tree

    @cached_property
    def tree(self) -> ast.Module:
        try:
            return self._tree or ast.parse("\n".join(self.lines))
        except (SyntaxError, ValueError, RecursionError):
            return ast.Module([], [])

    @cached_property
    def _ending_at(self) -> dict[tuple[int, int], list[ast.AST]]:
        nodes: dict[tuple[int, int], list[ast.AST]] = {}
        for node in ast.walk(self.tree):
            if hasattr(node, "end_col_offset"):
                nodes.setdefault(span_of(node)[2:], []).append(node)
        return nodes

    def expression(self, span: Span, function: str) -> SourceRange | None:
        """The expression at an instruction's position, or None if the text does not fit."""
        line, col, end_line, end_col = span
        if not 1 <= line <= end_line <= len(self.lines):
            return None
        installed = "-packages" in self.document.name
        before = self.lines[line - 1].encode()[:col].strip()
        if installed and before and not before.endswith(b"."):
            return self.range(span, function)  # Parsing a big library file is slow.
        for node in self._ending_at.get((end_line, end_col), ()):
            # Python starts a method call on a later line at the name of the method.
            method = node.func if isinstance(node, ast.Call) else node
            named_here = isinstance(method, ast.Attribute) and (line, col) == (
                method.end_lineno,
                span_of(method)[3] - len(method.attr.encode()),
            )
            if named_here or span_of(node) == span:
                return self.range(span_of(node), function)
        return None  # The file was edited after it was imported.

    def range(self, span: Span, function: str) -> SourceRange:
        start, end = self._as_written(*span[:2]), self._as_written(*span[2:])
        return self.document.range(*start, *end, function)

    def _as_written(self, line: int, byte_col: int) -> tuple[int, int]:
        compiled = self.lines[line - 1]
        col = len(compiled.encode()[:byte_col].decode(errors="ignore"))
        if not self.document.is_cell or self._tree:
            return line, col
        # IPython drops leading blank lines and a common indent, and joins continued magics.
        written = self.document.lines
        blank = next((number for number, text in written.items() if text.strip()), 1) - 1
        skipped = blank if self.lines[0].strip() else 0
        for number in range(line + skipped, len(written) + 1):
            if written[number].endswith(compiled):
                return number, col + len(written[number]) - len(compiled)
        return line + skipped, col


def span_of(node: Any) -> Span:
    return node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


class LiveCode:
    """A code object that a trace met, with the source as it was at that time."""

    def __init__(self, code: CodeType, hidden: bool) -> None:
        self.code = code
        self.hidden = hidden
        self.source = None if hidden else source_for(code)
        self.is_forward = code.co_name == "forward" and code.co_argcount > 0
        self._ranges: dict[int, SourceRange | None] = {}

    @cached_property
    def _positions(self) -> list[Any]:
        return list(self.code.co_positions())

    @cached_property
    def _instructions(self) -> list[dis.Instruction]:
        plumbing = ("EXTENDED_ARG", "PRECALL")
        return [i for i in dis.get_instructions(self.code) if i.opname not in plumbing]

    def locate(self, offset: int) -> SourceRange | None:
        if offset not in self._ranges:
            line, end_line, col, end_col = self._positions[offset // 2]
            self._ranges[offset] = (
                self.source.expression((line, col, end_line, end_col), self.code.co_qualname)
                if self.source and col is not None
                else None
            )
        return self._ranges[offset]

    def is_decorating(self, offset: int, function: Any) -> bool:
        """Whether the call at `offset` applies a decorator to `function`, just defined here."""
        code = (
            getattr(inspect.unwrap(function), "__code__", None)
            if inspect.isfunction(function)
            else None
        )
        if code is None or not any(code is constant for constant in self.code.co_consts):
            return False
        line = self._positions[offset // 2][0]
        # A decorated function's first line is its first decorator's, and its body comes later.
        body = max((start for _, _, start in code.co_lines() if start), default=0)
        return bool(code.co_name != "<lambda>" and code.co_firstlineno <= line < body)

    def assigned(self, offset: int) -> tuple[str, ...]:
        return self._assignments.get(self._positions[offset // 2], ())

    @cached_property
    def _assignments(self) -> dict[Any, tuple[str, ...]]:
        """The variables that are stored right after the expression at each position."""
        found = {}
        instructions = self._instructions
        for at, instruction in enumerate(instructions[:-1]):
            following = instructions[at + 1]
            count = following.argval if following.opname == "UNPACK_SEQUENCE" else 1
            start = at + 1 + (following.opname == "UNPACK_SEQUENCE")
            names: list[str] = []
            for store in instructions[start : start + count]:
                if len(names) >= count or not re.match(_STORES, store.opname):
                    break
                pair = store.argval if isinstance(store.argval, tuple) else (store.argval,)
                names += pair[:1] if "LOAD" in store.opname else pair
            if names and instruction.positions:
                found[tuple(instruction.positions)] = tuple(names[:count])
        return found


class CallerCode(LiveCode):
    """The code that called tracelab. Its variable takes the Trace, not a tensor."""

    def assigned(self, offset: int) -> tuple[str, ...]:
        return ()


_STORES = "STORE_(FAST|NAME|DEREF|GLOBAL)"
_by_code: dict[int, tuple[weakref.ref[CodeType], Source | None]] = {}
_registered: dict[str, Source] = {}
_cell_ids: dict[str, str] = {}


def source_for(code: CodeType) -> Source | None:
    """The source of a code object. It is read once, so later edits to the file do not show."""
    key = id(code)
    if key not in _by_code:
        forget = weakref.ref(code, lambda _: _by_code.pop(key, None))
        _by_code[key] = forget, _read(code.co_filename)
    return _by_code[key][1]


def register(filename: str, source: Source) -> None:
    _registered[filename] = source


def note_cell(text: str, cell_id: str | None) -> None:
    """Remember which notebook cell is about to run this text."""
    if cell_id:
        _cell_ids[text.rstrip("\n")] = cell_id


def cell_document(text: str, execution_count: int | None) -> Document:
    lines = dict(enumerate(split_lines(text), 1))
    cell_id = _cell_ids.get(text.rstrip("\n"))
    return Document(f"In[{execution_count}]", lines, True, cell_id, execution_count)


def ipython_shell() -> Any:
    module = sys.modules.get("IPython")
    return module.get_ipython() if module else None


def cell_sources() -> list[Source]:
    """Every cell that has run, newest first."""
    numbered = _cell_numbers()
    names = sorted(numbered, key=numbered.__getitem__)
    return [source for name in reversed(names) if (source := _read(name))]


def _cell_numbers() -> dict[str, int]:
    return getattr(getattr(ipython_shell(), "compile", None), "_filename_map", {})


def _read(filename: str) -> Source | None:
    if filename in _registered:
        return _registered[filename]
    count = _cell_numbers().get(filename)
    if count is None and os.path.isfile(filename):
        linecache.checkcache(filename)
    text = "".join(linecache.getlines(filename))
    return _source(filename, text, count) if text else None


@lru_cache(maxsize=512)
def _source(filename: str, text: str, count: int | None) -> Source:
    lines = split_lines(text)
    if count is None:
        return Source(lines, Document(filename, dict(enumerate(lines, 1))))
    history = ipython_shell().history_manager.input_hist_raw
    # Silent cells are numbered too, but the history does not hold them.
    candidates = history[max(count - 1, 0) : count + 1][::-1]
    written = next((raw for raw in candidates if _ran_as(raw, text)), text)
    return Source(lines, cell_document(written, count))


def _ran_as(written: str, compiled: str) -> bool:
    try:
        transformed = ipython_shell().input_transformer_manager.transform_cell(written)
    except (SyntaxError, RuntimeError):
        return False
    return textwrap.dedent(transformed).strip() == textwrap.dedent(compiled).strip()
