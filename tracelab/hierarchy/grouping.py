"""Finds which of the things that ran side by side form a group or a repeat, and names them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from tracelab.hierarchy.nodes import Item, Node
from tracelab.records import (
    CallRecord,
    EventKind,
    EventRecord,
    OpRecord,
    SourceRange,
    Stack,
    StepRecord,
    sites_of,
    source_of,
    sources_of,
)

_FEW_ITEMS = 12  # A level with no more than these needs no groups.
_FEWEST_IN_FUNCTION, _FEWEST_LOOSE = 3, 5
_LONGEST_LOSS = 16  # A longer run of ops after a module is taken for a part of the model.
_FEWEST = 3  # Iterations of a repeat.
_CANDIDATES = 8  # How many later occurrences of an item are tried as the start of a repeat.


class Group(NamedTuple):
    """The items[start:stop] of one level, which a picture shows as one node."""

    start: int
    stop: int
    label: str


def losses_among(items: Sequence[Item]) -> Iterator[Group]:
    """Each run of ops that lies between a module call and a backward pass."""
    for place, item in enumerate(items):
        if not isinstance(item, EventRecord) or item.kind != EventKind.BACKWARD:
            continue
        stop = place
        while stop and _is_event(items[stop - 1], EventKind.ZERO_GRAD, EventKind.SCALE):
            stop -= 1
        start = stop
        while start and isinstance(items[start - 1], OpRecord):
            start -= 1
        if start and _is_module(items[start - 1]) and 2 <= stop - start <= _LONGEST_LOSS:
            yield Group(start, stop, "loss")


def _is_event(item: Item, *kinds: str) -> bool:
    return isinstance(item, EventRecord) and item.kind in kinds


def details_among(items: Sequence[Item]) -> Iterator[Group]:
    """Among modules, bare ops are detail: masks, positions and the like.

    The ops of one call of a helper function form a group, and so does any other long run of ops.
    """
    if len(items) <= _FEW_ITEMS or not any(map(_is_module, items)):
        return
    level = min((_depth(item.stack) for item in items if not isinstance(item, Node)), default=0)
    place = 0
    for is_op, members in groupby(items, lambda item: isinstance(item, OpRecord)):
        ops: list[Any] = list(members)
        for start, stop in _stretches_of(ops, level) if is_op else ():
            yield Group(place + start, place + stop, label_of(ops[start:stop], level))
        place += len(ops)


def _is_module(item: Item) -> bool:
    return isinstance(item, CallRecord) or (isinstance(item, Node) and bool(item.calls))


def _stretches_of(ops: list[OpRecord], level: int) -> Iterator[tuple[int, int]]:
    """The start and stop of each group. `level` is the depth of the frame that holds them all."""
    if len(ops) < _FEWEST_IN_FUNCTION:
        return
    loose = place = 0
    for helper, members in groupby(ops, lambda op: _helper_call(op.stack, level)):
        stop = place + sum(1 for _ in members)
        if helper and stop - place >= _FEWEST_IN_FUNCTION:
            if place - loose >= _FEWEST_LOOSE:
                yield loose, place
            yield place, stop
            loose = stop
        place = stop
    if place - loose >= _FEWEST_LOOSE:
        yield loose, place


def _depth(stack: Stack) -> int:
    return sum(1 for _ in sites_of(stack))


def _frame_at(stack: Stack, level: int) -> Stack:
    for _ in range(_depth(stack) - level):
        stack = stack and stack[2]
    return stack


def _helper_call(stack: Stack, level: int) -> tuple[int, int] | None:
    """Where the frame at `level` called the function that ran an op. None if it called none."""
    frame = _frame_at(stack, level)
    return None if frame is None or frame is stack else (id(frame[0]), frame[1])


def label_of(ops: Sequence[OpRecord], level: int | None = None) -> str:
    """The function that ran some ops. If that is the frame at `level`, its lines too."""
    sample = [*ops[:: len(ops) // 8 + 1], ops[-1]]
    frames: tuple[SourceRange, ...] = ()  # For each op, the innermost frame that all of them share.
    for deeper in zip(*(sources_of(op.stack) for op in sample), strict=False):
        if len({(frame.file, frame._function) for frame in deeper}) > 1:
            break
        frames = deeper
        if len(set(frames)) > 1:  # Below this frame the ops go separate ways.
            break
    if not frames:
        return f"{ops[0].name} … {ops[-1].name}"
    function = frames[0]._function.rpartition(".")[2]
    own = source_of(_frame_at(ops[0].stack, level)) if level else None
    if level and not (own and own._function == frames[0]._function):
        return function
    first, last = min(each.line for each in frames), max(each.end_line for each in frames)
    lines = f"line {first}" if first == last else f"lines {first}–{last}"
    return lines if function.startswith("<") else f"{function}, {lines}"


def steps_among(own: Sequence[StepRecord], items: Sequence[Item]) -> list[int]:
    """The places in `items` where this level's `own` steps begin, and where the last one ends."""
    if len(own) < 2:
        return []
    cuts: list[int] = []
    step = 0
    for place, item in enumerate(items):
        if isinstance(item, EventRecord):
            has_begun = step < len(own) and item.index >= own[step].events.start
            is_past = item.index >= own[-1].events.stop
        elif isinstance(item, OpRecord) or (isinstance(item, CallRecord) and item.end > item.start):
            op = item.index if isinstance(item, OpRecord) else item.start
            has_begun = step < len(own) and op >= own[step].ops.start and bool(own[step].ops)
            is_past = op >= own[-1].ops.stop
        else:
            continue
        if is_past:
            return [*cuts, place] if len(cuts) > 1 else []
        if has_begun:
            cuts.append(place)
            step += 1
    return [*cuts, len(items)] if len(cuts) > 1 else []


class Repeat(NamedTuple):
    """`times` equal parts of `period` keys each, from `start` on."""

    start: int
    period: int
    times: int


def repeats_in(keys: Sequence[int]) -> Iterator[Repeat]:
    """Repeats that do not overlap, from left to right, each as long as it can be."""
    following = [len(keys)] * len(keys)
    latest: dict[int, int] = {}
    for at in reversed(range(len(keys))):
        following[at] = latest.get(keys[at], len(keys))
        latest[keys[at]] = at
    start = 0
    breaks: dict[int, int] = {}  # For each period, where the last comparison with it stopped.
    while start < len(keys):
        best, again = Repeat(start, 1, 1), start
        for _ in range(_CANDIDATES):
            again = following[again]
            period = again - start
            if start + _FEWEST * period > len(keys):
                break
            if best.times < _FEWEST or period % best.period or period >= best.period * best.times:
                breaks[period] = _next_break(keys, max(again, breaks.get(period, 0)), period)
                times = (breaks[period] - start) // period
                if times >= _FEWEST and times * period > best.times * best.period:
                    best = Repeat(start, period, times)
        if best.times >= _FEWEST:
            yield best
        start += best.period * best.times


def _next_break(keys: Sequence[int], at: int, period: int) -> int:
    """The first place from `at` on whose key is not that of one period earlier."""
    while at < len(keys) and keys[at] == keys[at - period]:
        at += 1
    return at
