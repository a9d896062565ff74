"""Turns a code object and an instruction offset into the exact expression."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from types import CodeType, FrameType
from typing import Any

from tracelab.compat.ipython import AUTORELOAD_CLASS, autoreloaded_file, is_timed
from tracelab.compat.marimo import removed_indent, variable_as_written
from tracelab.compat.python import Bytecode, TextSpan, spans_of
from tracelab.records import Code, SourceRange
from tracelab.source.matching import Alignment, align, ran_in_place
from tracelab.source.owners import OuterFunction, owner_of
from tracelab.source.sizes import size_variables
from tracelab.source.texts import Functions, Source, cell_source, timed_sources, versions_of

_MOST_LISTINGS = 4096


@dataclass(frozen=True, eq=False)
class SourceMatch:
    """A text that is known to be the source of a code object, and where in it that code stands."""

    source: Source
    code: CodeType  # Its name and its first line are those in `source`.
    alignment: Alignment | None = None  # None if the positions that ran are those in `source`.
    indent: int = 0  # How much further right the text stands than those positions say.


class Listing(Code):
    """A code object, and the texts that it may have come from, as they were at one time.

    Making one is cheap. The texts are compared with the bytecode when a range is first asked
    for, and the newest one that fits is used. If none fits, there are no ranges. Later edits
    of the files do not change them. `files` are those to read for the next listing.
    """

    def __init__(
        self, code: CodeType, texts: tuple[Source, ...], owner: OuterFunction | None, *files: str
    ) -> None:
        self.code = code
        self.texts = texts
        self.owner = owner
        self.files = files
        self._assigned: dict[int, tuple[str, ...]] = {}
        self._ranges: dict[int, SourceRange | None] = {}
        self._size_variables: dict[tuple[int, int | range], list[tuple[str, int]]] = {}
        self.bytecode = Bytecode(code)

    @cached_property
    def match(self) -> SourceMatch | None:
        return next(filter(None, map(self._match_in, self.texts)), None)

    def _match_in(self, source: Source) -> SourceMatch | None:
        # IPython names a cell after its text, so it cannot change.
        if source.document.is_cell and not is_timed(self.code.co_filename):
            return SourceMatch(source, self.code)
        for functions in source.compilations():
            for owner in self._owners():
                if match := self._match_owner(source, functions, owner):
                    return match
        first_line = next((span.line for span in self._spans if span and span.end_col), 0)
        for indent in sorted({0, removed_indent(source.tree, first_line)}):
            if ran_in_place(self.code, source, indent):
                return SourceMatch(source, self.code, indent=indent)
        return None

    def _owners(self) -> Iterator[OuterFunction]:
        """What to look for: the function around the code, and failing that the code alone."""
        alone = OuterFunction(self.code.co_qualname, self.code)
        if self.owner and self.owner != alone:
            yield self.owner
        yield alone

    def _match_owner(
        self, source: Source, functions: Functions, owner: OuterFunction
    ) -> SourceMatch | None:
        candidates = functions.get(owner.qualname, [])
        if owner.qualname.startswith(AUTORELOAD_CLASS):  # The method's class is not known.
            ending = owner.qualname.removeprefix(AUTORELOAD_CLASS)
            candidates = [c for name in functions if name.endswith(ending) for c in functions[name]]
        if owner.code in candidates:  # Equal code objects have equal positions too.
            return SourceMatch(source, self.code)
        alignments = [
            found for each in candidates if (found := _align(owner.code, id(owner.code), each))
        ]
        alignment = alignments[0].find(self.code) if len(alignments) == 1 else None
        return SourceMatch(source, alignment.written.code, alignment) if alignment else None

    @cached_property
    def _spans(self) -> list[TextSpan | None]:
        return spans_of(self.code)

    def locate(self, offset: int) -> SourceRange | None:
        if offset not in self._ranges:
            self._ranges[offset] = self._locate(offset)
        return self._ranges[offset]

    def _locate(self, offset: int) -> SourceRange | None:
        if (match := self.match) is None or (span := self._span_in(match, offset)) is None:
            return None
        return match.source.expression(span, match.code.co_qualname)

    def _span_in(self, match: SourceMatch, offset: int) -> TextSpan | None:
        span = match.alignment.span_at(offset) if match.alignment else self._spans[offset // 2]
        return span and span.indented(match.indent)

    def node_at(self, offset: int) -> ast.AST | None:
        span = self.match and self._span_in(self.match, offset)
        return self.match.source.node_at(span) if self.match and span else None

    def assigned(self, offset: int) -> tuple[str, ...]:
        if offset not in self._assigned:
            stored = self.bytecode.stored_after(offset)
            self._assigned[offset] = tuple(map(variable_as_written, stored))
        return self._assigned[offset]

    def read(self, offset: int) -> tuple[str, ...]:
        return self.bytecode.loaded_for(offset)

    def is_dropped(self, offset: int) -> bool:
        return self.bytecode.is_dropped(offset)

    def size_variables(self, offset: int, dims: int | range) -> Sequence[tuple[str, int]]:
        if (offset, dims) not in self._size_variables:
            found = []
            if (match := self.match) and (read := self.node_at(offset)):
                found = size_variables(match.source.definition_of(match.code), read, dims)
            self._size_variables[offset, dims] = found
        return self._size_variables[offset, dims]


@lru_cache(maxsize=64)
def _align(ran: CodeType, identity: int, written: CodeType) -> Alignment | None:
    """Aligns a function once for all the lambdas in it. `identity` tells equal objects apart."""
    return align(ran, written)


_newest: dict[int, Listing] = {}  # By the `id` of the code object, which its listing keeps alive.


def listing_of(code: CodeType, namespace: Mapping[str, Any] | None = None) -> Listing:
    """The listing of a code object now. It is the same object until its file is edited.

    namespace: the globals that the code runs with. They are needed only the first time.
    """
    known = _newest.get(id(code))
    if known is None:
        known = _first_seen(code, namespace or {})
        if namespace is not None:
            if len(_newest) >= _MOST_LISTINGS:
                _newest.clear()
            _newest[id(code)] = known
    elif known.files and (texts := _texts(known.files)) != known.texts:
        known = _newest[id(code)] = Listing(code, texts, known.owner, *known.files)
    return known


def _first_seen(code: CodeType, namespace: Mapping[str, Any]) -> Listing:
    if cell := cell_source(code.co_filename):
        return Listing(code, (cell,), None)
    if is_timed(code.co_filename):
        return Listing(code, timed_sources(), None)
    home = autoreloaded_file(namespace) or code.co_filename
    files = tuple(dict.fromkeys([home, code.co_filename]))
    return Listing(code, _texts(files), owner_of(code, namespace), *files)


def _texts(filenames: tuple[str, ...]) -> tuple[Source, ...]:
    return tuple(version for filename in filenames for version in versions_of(filename))


@dataclass(eq=False)
class CallerCode(Code):
    """The code that called tracelab. It names no variable, since that would hold the Trace."""

    listing: Listing

    def locate(self, offset: int) -> SourceRange | None:
        return self.listing.locate(offset)

    def read(self, offset: int) -> tuple[str, ...]:
        return self.listing.read(offset)


def is_decorating(caller: FrameType, function: Any) -> bool:
    """Whether the frame is applying a decorator to `function`, which it has just defined."""
    inner = inspect.unwrap(function) if inspect.isfunction(function) else None
    code = getattr(inner, "__code__", None)
    if code is None or not any(code is constant for constant in caller.f_code.co_consts):
        return False
    # A decorated function's first line is its first decorator's, and its body comes later.
    body = max((line for _, _, line in code.co_lines() if line), default=0)
    return bool(code.co_name != "<lambda>" and code.co_firstlineno <= caller.f_lineno < body)
