"""Decides whether a text is the source of a code object, by comparing bytecode.

A code object's positions cannot be taken on trust. Its file may have been edited since the
import. Under autoreload it may have been compiled from a rewritten copy of one function.
"""

from __future__ import annotations

import ast
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property, lru_cache
from types import CodeType
from typing import Any, NamedTuple

from tracelab.compat.marimo import variable_as_written
from tracelab.compat.python import Bytecode, Instruction, TextSpan
from tracelab.source.texts import Source, code_within, span_of

_VARIABLES = frozenset({"LOAD", "STORE", "DELETE"})
# These have no place of their own in the text, and can take that of the instruction before.
_UNPLACED = ("POP_TOP", "RETURN_VALUE")
# What a class body stores in these depends on where the class stands.
_POSITIONAL = ("__qualname__", "__firstlineno__")
# The bytecode that makes one of these depends on the scopes around it.
_SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Alignment:
    """Pairs the instructions of two code objects that do the same, wherever their text stands.

    `align` makes one. Both graphs are walked together, so a change of any name, constant,
    operator or branch is a mismatch, and a change of layout or comments is none.
    """

    def __init__(self, ran: CodeType, written: CodeType) -> None:
        self.ran, self.written = Bytecode(ran), Bytecode(written)
        self._partners: dict[int, int] = {}
        self._inner: dict[int, Alignment] = {}  # At any depth, by the `id` of the code that ran.

    def span_at(self, offset: int) -> TextSpan | None:
        """Where the text has the instruction that ran at `offset`."""
        index = self.ran.skip_no_ops(self.ran.index_at(offset))
        partner = self._partners.get(index)
        return None if partner is None else self.written.instructions[partner].span

    def line_at(self, line: int) -> int | None:
        """Where the text has what ran on a line."""
        return self._lines.get(line)

    @cached_property
    def _lines(self) -> dict[int, int]:
        lines: dict[int, int] = {}
        for each in self.ran.instructions:
            if each.span and each.name != "NOP" and (span := self.span_at(each.offset)):
                lines[each.span.line] = max(span.line, lines.get(each.span.line, 0))
        return lines

    def find(self, code: CodeType) -> Alignment | None:
        """The alignment of `code`, which is the code that ran or is nested in it."""
        return self if code is self.ran.code else self._inner.get(id(code))

    def _walk(self) -> bool:
        waiting, seen = [(0, 0)], set()
        while waiting:
            left, right = waiting.pop()
            left, right = self.ran.skip_no_ops(left), self.written.skip_no_ops(right)
            if (left, right) in seen:
                continue
            seen.add((left, right))
            self._partners.setdefault(left, right)
            ran, written = self.ran.instructions[left], self.written.instructions[right]
            if _meaning(self.ran, ran) != _meaning(self.written, written):
                return False
            if isinstance(ran.argument, CodeType):
                if (inner := align(ran.argument, written.argument)) is None:
                    return False
                for key, each in {id(ran.argument): inner, **inner._inner}.items():
                    self._inner.setdefault(key, each)
            waiting += zip(ran.successors, written.successors, strict=True)
            handler, other = self.ran.handler(left), self.written.handler(right)
            if handler is not None and other is not None:
                waiting.append((handler, other))
            elif handler != other and ran.name.startswith("CALL"):
                return False  # For an instruction that cannot fail, it depends on the layout.
        return True


def align(ran: CodeType, written: CodeType) -> Alignment | None:
    alignment = Alignment(ran, written)
    return alignment if _parameters(ran) == _parameters(written) and alignment._walk() else None


def _parameters(code: CodeType) -> list[str]:
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return [variable_as_written(name) for name in names]


def _meaning(bytecode: Bytecode, instruction: Instruction) -> tuple[str, Any]:
    """What an instruction does, in a form that is equal only where the text is."""
    name, argument = instruction.name, instruction.argument
    if name in _VARIABLES:
        return name, variable_as_written(argument)
    if isinstance(argument, CodeType):
        return name, CodeType
    if name == "LOAD_CONST":
        following = bytecode.instructions[instruction.successors[0]]
        if following.name == "STORE" and following.argument in _POSITIONAL:
            return name, None
    return name, _constant(argument)


def _constant(value: Any) -> Any:
    """Python takes 1, 1.0 and True for equal, and also 0.0 and -0.0."""
    if isinstance(value, tuple | frozenset):
        return type(value)(map(_constant, value))
    return type(value), repr(value) if isinstance(value, float | complex | slice) else value


class _Fact(NamedTuple):
    """One thing that bytecode does at one place in the text."""

    span: TextSpan
    name: str
    argument: Any
    rank: int  # Its place among the loads and stores that share the span.


def ran_in_place(ran: CodeType, source: Source, indent: int) -> bool:
    """Whether `ran` is a part of a text, compiled with changes that took away only `indent`.

    pytest rewrites assertions, type checkers add calls, and marimo compiles the body of a
    function as a module. Such code aligns with nothing. It still fits if all of its positions
    are in the text, and all that the text computes between them ran at the same position.
    """
    facts = {fact._replace(span=fact.span.indented(indent)) for fact in _facts(ran)}
    if source.code is None or not facts:
        return False
    start = min((fact.span.line, fact.span.col) for fact in facts)
    end = max((fact.span.end_line, fact.span.end_col) for fact in facts)
    if ran.co_name.isidentifier() or ran.co_name == "<module>":
        end = (end[0], sys.maxsize)  # Unlike a lambda, a statement has its last line to itself.
    by_line = _facts_by_line(source)
    written = {fact for line in range(start[0], end[0] + 1) for fact in by_line.get(line, ())}
    is_from_pytest = any("@pytest_ar" in code.co_names for code in code_within(ran))
    rewritten = _lines_of_assertions(source) if is_from_pytest else set()
    for span in {fact.span for fact in facts} - {fact.span for fact in written}:
        if span.line not in rewritten and source.node_at(span) is None:
            return False
    for span in {fact.span for fact in written - facts if fact.name not in _UNPLACED}:
        is_inside = start <= (span.line, span.col) and (span.end_line, span.end_col) <= end
        node = source.node_at(span) if is_inside and span.line not in rewritten else None
        if isinstance(node, ast.expr) and not isinstance(node, _SCOPES):
            return False
    return True


@lru_cache(maxsize=16)
def _lines_of_assertions(source: Source) -> set[int]:
    spans = [span_of(node) for node in ast.walk(source.tree) if isinstance(node, ast.Assert)]
    return {line for span in spans for line in range(span.line, span.end_line + 1)}


@lru_cache(maxsize=16)
def _facts_by_line(source: Source) -> dict[int, list[_Fact]]:
    by_line = defaultdict(list)
    for fact in _facts(source.code) if source.code else ():
        by_line[fact.span.line].append(fact)
    return by_line


def _facts(code: CodeType) -> Iterator[_Fact]:
    """The facts of a code object, and of those inside it."""
    for inner in code_within(code):
        bytecode, last = Bytecode(inner), None
        for each in bytecode.instructions:
            if not each.span or not each.span.end_col or each.name == "NOP":
                continue
            fact = _Fact(each.span, *_meaning(bytecode, each), rank=0)
            # Python 3.13 may join two loads or stores on a line, and keeps only the first span.
            if last and last.span.line == fact.span.line and {last.name, fact.name} <= _VARIABLES:
                fact = fact._replace(span=last.span, rank=last.rank + 1)
            last = fact
            if not _returns_none(bytecode, each):
                yield fact


def _returns_none(bytecode: Bytecode, instruction: Instruction) -> bool:
    """The return at the end of a body is in no text, and borrows the position of a neighbour."""
    if instruction.name != "LOAD_CONST" or instruction.argument is not None:
        return False
    return bytecode.instructions[instruction.successors[0]].name == "RETURN_VALUE"
