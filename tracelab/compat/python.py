"""Bytecode and frames, in one form for every supported Python."""

from __future__ import annotations

import bisect
import dis
import importlib.util
import inspect
import marshal
import os
import re
import struct
import sys
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import dropwhile, islice, takewhile
from types import CodeType, FrameType
from typing import Any, NamedTuple


class TextSpan(NamedTuple):
    """A place in the text that Python compiled. Columns count UTF-8 bytes."""

    line: int
    col: int
    end_line: int
    end_col: int

    def contains(self, other: TextSpan | None) -> bool:
        if other is None or (other.line, other.col) < (self.line, self.col):
            return False
        return (other.end_line, other.end_col) <= (self.end_line, self.end_col)

    def indented(self, columns: int) -> TextSpan:
        return self._replace(col=self.col + columns, end_col=self.end_col + columns)


class Instruction(NamedTuple):
    """One thing that bytecode does, under a name that is the same on every Python.

    `LOAD` and `STORE` stand for a variable of any scope. `IF_TRUE` and `IF_NONE` stand for the
    conditional jumps, and `NOP` for whatever only moves on.
    """

    name: str
    argument: Any
    offset: int
    span: TextSpan | None
    successors: tuple[int, ...]  # Indices. For a condition: where it holds, and where it does not.


_LONGEST_TUPLE = 100  # Instructions.
_VARIABLE = re.compile(r"(LOAD|STORE|DELETE)_(?:FAST|NAME|DEREF|GLOBAL|CLOSURE|CLASSDEREF)")
_CONDITION = re.compile(r"POP_JUMP_(?:FORWARD_|BACKWARD_)?IF_(TRUE|FALSE|NONE|NOT_NONE)")
_GOTO = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_EXITS = ("RETURN_VALUE", "RAISE_VARARGS", "RERAISE")
_STORES = ("STORE", "POP_TOP")
_PLUMBING = frozenset(
    "NOP NOT_TAKEN EXTENDED_ARG RESUME PRECALL PUSH_NULL MAKE_CELL COPY_FREE_VARS".split()
)
_SYNONYMS = {"LOAD_METHOD": "LOAD_ATTR", "LOAD_SMALL_INT": "LOAD_CONST"}
_JUMPS = frozenset(dis.hasjrel)


class Bytecode:
    """A code object's instructions, as a graph that does not depend on the layout of its text.

    The compiler keeps a no-op for each line, joins two loads or stores on one line into one
    instruction, reorders the stores of one line, and turns jumps around. None of that shows here.
    """

    def __init__(self, code: CodeType) -> None:
        self.code = code

    @cached_property
    def instructions(self) -> list[Instruction]:
        raw = [(each, _parts(self.code, each)) for each in dis.get_instructions(self.code)]
        index_at, count = {}, 0
        for each, parts in raw:
            index_at[each.offset], count = count, count + len(parts)
        found: list[Instruction] = []
        for each, parts in raw:
            for name, argument in parts:
                successors: tuple[int, ...] = () if name in _EXITS else (len(found) + 1,)
                if each.opcode in _JUMPS:
                    name, successors = _jump(name, len(found) + 1, index_at[each.argval])
                    argument = None
                span = _as_span(*each.positions) if each.positions else None
                found.append(Instruction(name, argument, each.offset, span, successors))
        _simplify_stores(found)
        return found

    def index_at(self, offset: int) -> int:
        """The instruction that a frame is running when its `f_lasti` is `offset`."""
        return bisect.bisect_right(self.instructions, offset, key=lambda each: each.offset) - 1

    def skip_no_ops(self, index: int) -> int:
        """The first instruction that does something, from `index` on."""
        for _ in self.instructions:  # `while True: pass` has no such instruction.
            if self.instructions[index].name != "NOP":
                break
            index = self.instructions[index].successors[0]
        return index

    def handler(self, index: int) -> int | None:
        """Where an exception that an instruction raises is caught."""
        offset = self.instructions[index].offset
        table = self._exception_table  # Its entries are in order, and do not overlap.
        place = bisect.bisect_right(table, offset, key=lambda entry: entry.start) - 1
        is_covered = place >= 0 and offset < table[place].end
        return self.index_at(table[place].target) if is_covered else None

    @cached_property
    def _exception_table(self) -> list[Any]:
        return list(dis.Bytecode(self.code).exception_entries)  # type: ignore[attr-defined]

    def stored_after(self, offset: int) -> tuple[str, ...]:
        """The variables that take the result of the instruction at `offset`, if any do."""
        index = self.index_at(offset)
        if self.instructions[index].span is None:
            return ()
        path = self._path_from(index)
        first = next(path)
        following = first if first.name == "UNPACK_SEQUENCE" else next(path, first)
        if following.name != "UNPACK_SEQUENCE":
            is_stored = following.name == "STORE"
            return (following.argument,) if is_stored else self._stored_in_tuple(first, following)
        stores = [next(path, following) for _ in range(following.argument)]
        if not all(store.name in _STORES for store in stores):
            return ()
        return tuple(store.argument or "_" for store in stores)

    def _stored_in_tuple(self, own: Instruction, following: Instruction) -> tuple[str, ...]:
        """The target of one item of `q, k, v = f(x), g(x), h(x)`."""
        path = self._path_from(self.index_at(own.offset))
        ahead = list(islice(path, 1, _LONGEST_TUPLE))
        # The later items stand after this one in the text. The targets and the tuple begin before.
        end = own.span[2:] if own.span else (0, 0)
        rest = list(dropwhile(lambda each: each.span and each.span[:2] >= end, ahead))
        is_packed = [each.name for each in rest[:2]] == ["BUILD_TUPLE", "UNPACK_SEQUENCE"]
        stores = list(takewhile(lambda each: each.name in _STORES, rest[2 * is_packed :]))
        if not stores or following.name in ("LOAD_ATTR", "LOAD_METHOD"):
            return ()
        between = [each for each in self._raw if own.offset < each.offset < rest[0].offset]
        if any(each.opcode in _JUMPS for each in between):
            return ()
        later = sum(dis.stack_effect(each.opcode, each.arg) for each in between)
        at = rest[0].argument - 1 - later if is_packed else later
        is_item = 0 <= at < len(stores) and (is_packed or later > 0)
        return (stores[at].argument or "_",) if is_item else ()

    @cached_property
    def _raw(self) -> list[dis.Instruction]:
        return list(dis.get_instructions(self.code))

    def is_dropped(self, offset: int) -> bool:
        """Whether the result of the instruction at `offset` is thrown away at once."""
        path = self._path_from(self.index_at(offset))
        first = next(path)
        return next(path, first).name == "POP_TOP"

    def loaded_for(self, offset: int) -> tuple[str, ...]:
        """The variables that are loaded inside the expression whose instruction is at `offset`."""
        whole = self.instructions[self.index_at(offset)].span
        if whole is None:
            return ()
        first, stop = (
            bisect.bisect_left(self._loads, place, key=lambda load: load[0][:2])
            for place in (whole[:2], (whole.end_line, whole.end_col + 1))
        )
        inside = sorted(index for span, index in self._loads[first:stop] if whole.contains(span))
        return tuple(self.instructions[index].argument for index in inside)

    @cached_property
    def _loads(self) -> list[tuple[TextSpan, int]]:
        """The span and the index of each load of a variable, in the order of the text."""
        numbered = enumerate(self.instructions)
        return sorted((each.span, at) for at, each in numbered if each.name == "LOAD" and each.span)

    def _path_from(self, index: int) -> Iterator[Instruction]:
        """The instructions that run in turn, up to the next branch."""
        while True:
            index = self.skip_no_ops(index)
            yield self.instructions[index]
            if len(self.instructions[index].successors) != 1:
                return
            (index,) = self.instructions[index].successors


def _parts(code: CodeType, instruction: dis.Instruction) -> list[tuple[str, Any]]:
    name, argument = instruction.opname, instruction.argval
    if name in _PLUMBING:
        return [("NOP", None)]
    if verbs := _VARIABLE.findall(name):
        variables = argument if isinstance(argument, tuple) else (argument,)
        return list(zip(verbs, variables, strict=True))
    if name == "KW_NAMES":  # Python 3.11 does not look this constant up.
        return [(name, code.co_consts[instruction.arg or 0])]
    if name == "RETURN_CONST":
        return [("LOAD_CONST", argument), ("RETURN_VALUE", None)]
    return [(_SYNONYMS.get(name, name), argument)]


def _jump(name: str, following: int, target: int) -> tuple[str, tuple[int, ...]]:
    if name in _GOTO:
        return "NOP", (target,)
    if condition := _CONDITION.fullmatch(name):
        name = "IF_NONE" if "NONE" in condition[1] else "IF_TRUE"
        if condition[1] in ("TRUE", "NONE"):
            return name, (target, following)
    return name, (following, target)


def _simplify_stores(instructions: list[Instruction]) -> None:
    """Do for all stores what the compiler does only for those that share a line."""
    targets = {to for at, each in enumerate(instructions) for to in each.successors if to != at + 1}

    def stores_after(index: int) -> list[int]:
        found = []
        while instructions[index].successors == (index + 1,) and index + 1 not in targets:
            index += 1
            if instructions[index].name in _STORES:
                found.append(index)
            elif instructions[index].name != "NOP":
                break
        return found

    def rewrite(index: int, name: str) -> None:
        instructions[index] = instructions[index]._replace(name=name, argument=None)

    # To swap two values and then store them is to store them in the other order.
    for index in reversed(range(len(instructions))):
        swap = instructions[index]
        if swap.name == "SWAP" and len(stores := stores_after(index)) >= swap.argument:
            first, last = stores[0], stores[swap.argument - 1]
            for at, other in ((first, instructions[last]), (last, instructions[first])):
                place = instructions[at]
                instructions[at] = other._replace(offset=place.offset, successors=place.successors)
            rewrite(index, "NOP")
    # A value that the next store overwrites, as in `_, _, width = shape`, is dropped.
    for index, store in enumerate(instructions):
        if store.name == "STORE" and (stores := stores_after(index)):
            if instructions[stores[0]].argument == store.argument:
                rewrite(index, "POP_TOP")


def _as_span(line: Any, end_line: Any, col: Any, end_col: Any) -> TextSpan | None:
    span = TextSpan(line, col, end_line, end_col)
    return None if None in span else span


def spans_of(code: CodeType) -> list[TextSpan | None]:
    """The span of each two bytes of a code object. It is far quicker than decoding them."""
    return [_as_span(*position) for position in code.co_positions()]


def cached_code(filename: str, status: os.stat_result) -> CodeType | None:
    """A module's code from its .pyc file, if that was made from the file as `status` finds it."""
    stamp = struct.pack("<III", 0, int(status.st_mtime) % 2**32, status.st_size % 2**32)
    header = importlib.util.MAGIC_NUMBER + stamp
    try:
        with open(importlib.util.cache_from_source(filename), "rb") as file:
            code = marshal.loads(file.read()) if file.read(len(header)) == header else None
    except (OSError, ValueError, EOFError, TypeError, NotImplementedError):
        return None
    return code if isinstance(code, CodeType) else None


def is_awaiting(code: CodeType) -> bool:
    """Whether running the code only makes a coroutine, as top-level code with `await` does."""
    return bool(code.co_flags & inspect.CO_COROUTINE)


def locals_of(frame: FrameType) -> Mapping[str, Any]:
    """A frame's variables. Before Python 3.13 the frame would keep this snapshot of them alive."""
    snapshot = frame.f_locals
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return snapshot
    copy = dict(snapshot)
    if sys.version_info < (3, 13) and sys.getrefcount(snapshot) == 3:  # Only the frame holds it.
        snapshot.clear()
    return copy


def caller_of_with(entering: FrameType) -> FrameType | None:
    """The caller of a frame that is entering a `with` block.

    None if the frame calls `__enter__` for other code, as `ExitStack` does.
    """
    before = entering.f_code.co_code[: entering.f_lasti + 1 : 2]
    names = [dis.opname[code] for code in before if dis.opname[code] != "CACHE"][-2:]
    return entering.f_back if {"BEFORE_WITH", "LOAD_SPECIAL"} & set(names) else None
