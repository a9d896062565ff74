"""Finds the stretches of a sequence that repeat."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

FEWEST = 3
_CANDIDATES = 8  # How many later occurrences of an item are tried as the start of a repeat.


class Stretch(NamedTuple):
    """`times` equal parts of `period` keys each, from `start` on."""

    start: int
    period: int
    times: int


def stretches(keys: Sequence[int]) -> Iterator[Stretch]:
    """Repeats that do not overlap, from left to right, each as long as it can be."""
    following = [len(keys)] * len(keys)
    latest: dict[int, int] = {}
    for at in reversed(range(len(keys))):
        following[at] = latest.get(keys[at], len(keys))
        latest[keys[at]] = at
    start = 0
    breaks: dict[int, int] = {}  # For each period, where the last comparison with it stopped.
    while start < len(keys):
        best, again = Stretch(start, 1, 1), start
        for _ in range(_CANDIDATES):
            again = following[again]
            period = again - start
            if start + FEWEST * period > len(keys):
                break
            if best.times < FEWEST or period % best.period or period >= best.period * best.times:
                breaks[period] = _next_break(keys, max(again, breaks.get(period, 0)), period)
                times = (breaks[period] - start) // period
                if times >= FEWEST and times * period > best.times * best.period:
                    best = Stretch(start, period, times)
        if best.times >= FEWEST:
            yield best
        start += best.period * best.times


def _next_break(keys: Sequence[int], at: int, period: int) -> int:
    """The first place from `at` on whose key is not that of one period earlier."""
    while at < len(keys) and keys[at] == keys[at - period]:
        at += 1
    return at
