"""Turns a code object and an instruction offset into the exact expression."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from types import CodeType, FrameType
from typing import Any

from tracelab.compat.ipython import AUTORELOAD_CLASS, autoreloaded_file
from tracelab.compat.marimo import removed_indent, variable_as_written
from tracelab.compat.python import Bytecode, TextSpan, spans_of
from tracelab.records import SourceRange
from tracelab.source.matching import Alignment, align, ran_in_place
from tracelab.source.owners import OuterFunction, owner_of
from tracelab.source.texts import Functions, Source, cell_source, versions_of

_MOST_LISTINGS = 4096


@dataclass(frozen=True, eq=False)
class SourceMatch:
    """A text that is known to be the source of a code object, and where in it that code stands."""

    source: Source
    code: CodeType  # Its name and its first line are those in `source`.
    alignment: Alignment | None = None  # None if the positions that ran are those in `source`.
    indent: int = 0  # How much further right the text stands than those positions say.


class Listing:
    """A code object, and the texts that it may have come from, as they were at one time.

    Making one is cheap. The texts are compared with the bytecode when a range is first asked
    for, and the newest one that fits is used. If none fits, there are no ranges.
    """

    def __init__(
        self, code: CodeType, texts: tuple[Source, ...], owner: OuterFunction | None
    ) -> None:
        self.code = code
        self.texts = texts
        self.owner = owner
        self._assigned: dict[int, tuple[str, ...]] = {}
        self._ranges: dict[int, SourceRange | None] = {}
        self.bytecode = Bytecode(code)

    @cached_property
    def match(self) -> SourceMatch | None:
        return next(filter(None, map(self._match_in, self.texts)), None)

    def _match_in(self, source: Source) -> SourceMatch | None:
        if source.document.is_cell:  # IPython names a cell after its text, so it cannot change.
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
        if (match := self.match) is None:
            return None
        span = match.alignment.span_at(offset) if match.alignment else self._spans[offset // 2]
        if span is None:
            return None
        return match.source.expression(span.indented(match.indent), match.code.co_qualname)

    def assigned(self, offset: int) -> tuple[str, ...]:
        if offset not in self._assigned:
            stored = self.bytecode.stored_after(offset)
            self._assigned[offset] = tuple(map(variable_as_written, stored))
        return self._assigned[offset]


@lru_cache(maxsize=64)
def _align(ran: CodeType, identity: int, written: CodeType) -> Alignment | None:
    """Aligns a function once for all the lambdas in it. `identity` tells equal objects apart."""
    return align(ran, written)


@dataclass(slots=True)
class _Known:
    """The newest listing of a code object."""

    listing: Listing  # It holds the code object, so that no other can get its `id`.
    filenames: tuple[str, ...]  # The files to read again. A cell has none.


_known: dict[int, _Known] = {}


def listing_of(code: CodeType, namespace: Mapping[str, Any] | None = None) -> Listing:
    """The listing of a code object now. It is the same object until its file is edited.

    namespace: the globals that the code runs with. They are needed only the first time.
    """
    known = _known.get(id(code))
    if known is None:
        known = _first_seen(code, namespace or {})
        if namespace is not None:
            if len(_known) >= _MOST_LISTINGS:
                _known.clear()
            _known[id(code)] = known
    elif known.filenames and (texts := _texts(known.filenames)) != known.listing.texts:
        known.listing = Listing(code, texts, known.listing.owner)
    return known.listing


def _first_seen(code: CodeType, namespace: Mapping[str, Any]) -> _Known:
    if cell := cell_source(code.co_filename):
        return _Known(Listing(code, (cell,), None), ())
    home = autoreloaded_file(namespace) or code.co_filename
    filenames = tuple(dict.fromkeys([home, code.co_filename]))
    return _Known(Listing(code, _texts(filenames), owner_of(code, namespace)), filenames)


def _texts(filenames: tuple[str, ...]) -> tuple[Source, ...]:
    return tuple(version for filename in filenames for version in versions_of(filename))


class LiveCode:
    """A code object that a trace met. Later edits of its file do not change its ranges.

    A hidden one, of torch or of tracelab, has neither ranges nor names.
    """

    def __init__(self, code: CodeType, namespace: Mapping[str, Any], hidden: bool = False) -> None:
        self.code = code
        self.hidden = hidden
        self.is_forward = code.co_name == "forward" and code.co_argcount > 0
        self._listing = None if hidden else listing_of(code, namespace)

    def locate(self, offset: int) -> SourceRange | None:
        return self._listing.locate(offset) if self._listing else None

    def assigned(self, offset: int) -> tuple[str, ...]:
        return self._listing.assigned(offset) if self._listing else ()

    def read(self, offset: int) -> tuple[str, ...]:
        return self._listing.bytecode.loaded_for(offset) if self._listing else ()

    def is_dropped(self, offset: int) -> bool:
        return self._listing is not None and self._listing.bytecode.is_dropped(offset)


class CallerCode(LiveCode):
    """The code that called tracelab. Its variable takes the Trace, not a tensor."""

    def assigned(self, offset: int) -> tuple[str, ...]:
        return ()

    def is_dropped(self, offset: int) -> bool:
        return False


def is_decorating(caller: FrameType, function: Any) -> bool:
    """Whether the frame is applying a decorator to `function`, which it has just defined."""
    inner = inspect.unwrap(function) if inspect.isfunction(function) else None
    code = getattr(inner, "__code__", None)
    if code is None or not any(code is constant for constant in caller.f_code.co_consts):
        return False
    # A decorated function's first line is its first decorator's, and its body comes later.
    body = max((line for _, _, line in code.co_lines() if line), default=0)
    return bool(code.co_name != "<lambda>" and code.co_firstlineno <= caller.f_lineno < body)
