"""The texts of files and notebook cells, each kept as it was when it was read."""

from __future__ import annotations
import __future__

import ast
import linecache
import os
import re
import tokenize
import warnings
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from types import CodeType
from typing import Any

from tracelab.compat import ipython, marimo
from tracelab.compat.python import TextSpan, cached_code
from tracelab.records import Document, SourceRange

_MOST_VERSIONS = 8  # Of one file.
_BAD_TEXT = (SyntaxError, ValueError, RecursionError, MemoryError)
Functions = dict[str, list[CodeType]]  # All code objects of one text, by their qualified names.


def split_lines(text: str) -> list[str]:
    """Lines as Python counts them: `str.splitlines` would also break at a form feed."""
    return re.split(r"\r\n|\r|\n", text.removesuffix("\n"))


def span_of(node: Any) -> TextSpan:
    return TextSpan(node.lineno, node.col_offset, node.end_lineno, node.end_col_offset)


def _end_of(node: ast.AST) -> tuple[int, int]:
    span = span_of(node)
    return span.end_line, span.end_col


def code_within(code: CodeType) -> Iterator[CodeType]:
    """A code object, and those of the functions, classes and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_within(constant)


def _by_name(module: CodeType | None) -> Functions:
    functions: Functions = {}
    for code in code_within(module) if module else ():
        functions.setdefault(code.co_qualname, []).append(code)
    return functions


class Source:
    """One version of a file or a cell. It never changes.

    `lines` are what Python compiles, and spans refer to them. `document` is what the user wrote,
    and ranges refer to it. The two differ in an IPython cell, where `lines` may be only the body of
    a magic, with `lines_above` it.
    """

    def __init__(
        self,
        lines: Sequence[str],
        document: Document,
        tree: ast.Module | None = None,
        status: os.stat_result | None = None,
        lines_above: int = 0,
    ) -> None:
        self.lines_above = lines_above
        self.lines = lines
        self.document = document
        self._tree = tree
        self._walked: set[int] = set()
        self._by_end: dict[tuple[int, int], list[ast.AST]] = {}
        self._status = status  # The file's status when it was read.
        self._is_installed = "-packages" in document.name

    @cached_property
    def tree(self) -> ast.Module:
        return self._tree or self._compile(self.lines, ast.PyCF_ONLY_AST) or ast.Module([], [])

    @cached_property
    def code(self) -> CodeType | None:
        """The text, compiled as an import would. None if it has a syntax error."""
        # Compiling a big library file is slow. A .pyc file misses an edit within the second
        # that keeps the size, so it cannot stand for the files that users edit.
        if self._is_installed and self._status:
            if code := cached_code(self.document.name, self._status):
                return code
        compiled: CodeType | None = self._compile(self.lines)
        return compiled

    def compilations(self) -> Iterator[Functions]:
        """The text's code objects, and then those that the other mode of annotations gives."""
        yield self._functions
        yield self._functions_with_other_annotations

    @cached_property
    def _functions(self) -> Functions:
        return _by_name(self.code)

    @cached_property
    def _functions_with_other_annotations(self) -> Functions:
        """Autoreload compiles a function without regard to its file's `__future__` imports."""
        flag = __future__.annotations.compiler_flag
        body = [n for n in self.tree.body if getattr(n, "module", None) != "__future__"]
        flags = flag & ~self.code.co_flags if self.code else 0
        return _by_name(self.code and self._compile(ast.Module(body, []), flags))

    def definition_of(self, code: CodeType) -> ast.AST:
        """The definition of a function, or the whole file for code at the top level."""
        return self._definitions.get((code.co_name, code.co_firstlineno), self.tree)

    def functions_named(self, name: str) -> list[ast.AST]:
        return [node for (own, _), node in self._definitions.items() if own == name]

    @cached_property
    def _definitions(self) -> dict[tuple[str, int], ast.AST]:
        found: dict[tuple[str, int], ast.AST] = {}
        waiting: list[ast.AST] = [self.tree]
        while waiting:
            node = waiting.pop()
            if isinstance(node, ast.FunctionDef):
                first = node.decorator_list[0] if node.decorator_list else node
                found[node.name, first.lineno] = node
            waiting += [n for n in ast.iter_child_nodes(node) if not isinstance(n, ast.expr)]
        return found

    def _compile(self, text: Sequence[str] | ast.Module, flags: int = 0) -> Any:
        source = text if isinstance(text, ast.Module) else "\n".join(text)
        flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        try:
            with warnings.catch_warnings(action="ignore"):  # The import has shown them already.
                return compile(source, self.document.name, "exec", flags, dont_inherit=True)
        except _BAD_TEXT:
            return None

    def _ending_at(self, end: tuple[int, int]) -> list[ast.AST]:
        """Outermost first. Only the top-level statements that are asked about get walked."""
        body = self.tree.body
        number = bisect_left(body, end, key=_end_of)
        if number < len(body) and number not in self._walked:
            self._walked.add(number)
            for node in ast.walk(body[number]):
                if hasattr(node, "end_col_offset"):
                    self._by_end.setdefault(_end_of(node), []).append(node)
        return self._by_end.get(end, [])

    def node_at(self, span: TextSpan) -> ast.AST | None:
        """The innermost expression or statement that an instruction with this span belongs to."""
        for node in reversed(self._ending_at((span.end_line, span.end_col))):
            # Python starts a method call on a later line at the name of the method.
            method = node.func if isinstance(node, ast.Call) else node
            named_here = isinstance(method, ast.Attribute) and (span.line, span.col) == (
                method.end_lineno,
                span_of(method).end_col - len(method.attr.encode()),
            )
            if named_here or span_of(node) == span:
                return node
        return None

    def expression(self, span: TextSpan, function: str) -> SourceRange | None:
        """The whole expression at an instruction's span, or None if the text has none there."""
        if not 1 <= span.line <= span.end_line <= len(self.lines):
            return None
        before = self.lines[span.line - 1].encode()[: span.col].strip()
        if self._is_installed and before and not before.endswith(b"."):
            return self.range(span, function)  # Parsing a big library file is slow.
        node = self.node_at(span)
        if isinstance(node, ast.For | ast.AsyncFor):  # Python 3.11 gives `next` the whole loop.
            node = node.iter
        elif isinstance(node, ast.If | ast.While | ast.IfExp):  # And `bool` the whole branch.
            node = node.test
        return None if node is None else self.range(span_of(node), function)

    def range(self, span: TextSpan, function: str) -> SourceRange:
        start = self._as_written(span.line, span.col)
        return self.document.range(*start, *self._as_written(span.end_line, span.end_col), function)

    def _as_written(self, line: int, byte_col: int) -> tuple[int, int]:
        compiled = self.lines[line - 1]
        col = len(compiled.encode()[:byte_col].decode(errors="ignore"))
        if not self.document.is_cell or self._tree:
            return line, col
        # IPython drops leading blank lines and a common indent, and joins continued magics.
        written = self.document.lines
        filled = (n for n, text in written.items() if n > self.lines_above and text.strip())
        skipped = next(filled, 1) - 1 if self.lines[0].strip() else self.lines_above
        for number in range(line + skipped, len(written) + 1):
            if written[number].endswith(compiled):
                return number, col + len(written[number]) - len(compiled)
        return line + skipped, col


class _FileVersions:
    """The versions of one file that this process has read, newest first."""

    def __init__(self, filename: str) -> None:
        self.filename = filename
        self.versions: tuple[Source, ...] = ()
        self._stamp: tuple[int, ...] | None = None

    def refresh(self) -> None:
        try:
            status = os.stat(self.filename)
        except (OSError, ValueError):  # A marimo cell, a member of a zip file, or no text at all.
            self._add("".join(linecache.getlines(self.filename)))
            return
        stamp = (status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino)
        if stamp == self._stamp:
            return
        self._stamp = stamp
        text = _read(self.filename)
        if not self.versions and self.filename in linecache.cache:
            # A traceback or `inspect` may have read the file before it was edited.
            if (earlier := "".join(linecache.getlines(self.filename))) != text:
                self._add(earlier)
        self._add(text, status)

    def _add(self, text: str, status: os.stat_result | None = None) -> None:
        lines = split_lines(text)
        if text and not (self.versions and self.versions[0].lines == lines):
            cell = marimo.cell_id(self.filename)
            name = f"marimo cell {cell}" if cell else self.filename
            source = Source(lines, Document(name, dict(enumerate(lines, 1))), status=status)
            self.versions = (source, *self.versions[: _MOST_VERSIONS - 1])


def _read(filename: str) -> str:
    try:
        with tokenize.open(filename) as file:  # It decodes as an import does.
            return file.read()
    except (OSError, SyntaxError, ValueError):
        return ""


_file_versions = lru_cache(maxsize=1024)(_FileVersions)


def versions_of(filename: str) -> tuple[Source, ...]:
    """A file as it is now, and then as it was when it was read before."""
    file = _file_versions(filename)
    file.refresh()
    return file.versions


_registered: dict[str, Source] = {}
_cell_ids: dict[str, str] = {}


def register_cell(filename: str, source: Source) -> None:
    """Give the source of code that a magic compiled."""
    _registered[filename] = source


def note_cell(text: str, cell_id: str | None) -> None:
    """Remember which notebook cell is about to run this text."""
    if cell_id:
        _cell_ids[text.rstrip("\n")] = cell_id


def cell_document(text: str, execution_count: int | None) -> Document:
    lines = dict(enumerate(split_lines(text), 1))
    cell_id = _cell_ids.get(text.rstrip("\n"))
    return Document(f"In[{execution_count or ' '}]", lines, True, cell_id, execution_count)


def cell_source(filename: str) -> Source | None:
    """The IPython cell that was compiled under this name."""
    if filename in _registered:
        return _registered[filename]
    text = "".join(linecache.getlines(filename)) if ipython.is_cell(filename) else ""
    if not text:
        return None
    number = ipython.cell_number(filename)
    return _cell_source(text, number, (number or 0) > ipython.newest_cell_number())


@lru_cache(maxsize=512)
def _cell_source(text: str, number: int | None, is_ahead: bool) -> Source:
    """The body of a magic can be ahead of the history, and share its number with the next cell."""
    return _source_of(text, ipython.cell_as_written(text, number))


def _source_of(compiled: str, part: ipython.CellPart) -> Source:
    document = cell_document(part.cell, part.number)
    return Source(split_lines(compiled), document, lines_above=part.lines_above)


def timed_sources() -> tuple[Source, ...]:
    """The code of each %time and %%time, newest first."""
    return tuple(map(_timed_source, ipython.timed_parts()))


@lru_cache(maxsize=512)
def _timed_source(part: ipython.CellPart) -> Source:
    return _source_of(ipython.as_python(part.code), part)


def ipython_cells() -> list[Source]:
    """Every cell that has run, newest first."""
    cells = [cell for name in reversed(ipython.cell_filenames()) if (cell := cell_source(name))]
    cells = [*timed_sources(), *cells] if cells else []
    return sorted(cells, key=lambda cell: -(cell.document.execution_count or 0))


def marimo_cells() -> list[Source]:
    return [cell for name in marimo.cell_filenames() for cell in versions_of(name)[:1]]


def is_installed(file: str) -> bool:
    """Whether a file belongs to an installed package, or to Python itself."""
    is_standard = os.path.dirname(file).startswith(os.path.dirname(os.__file__))
    return is_standard or "site-packages" in file or "dist-packages" in file
