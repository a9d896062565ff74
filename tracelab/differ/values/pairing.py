"""Finds for each value of one run the value of the other that has its numbers."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import defaultdict
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy

from tracelab.differ.precision import coarsest, round_off
from tracelab.differ.values.compared_run import ComparedRun, Match
from tracelab.differ.values.likeness import is_same_work
from tracelab.differ.values.numbers import (
    Distance,
    Numbers,
    in_any_order,
    in_order,
    with_axes_moved,
)
from tracelab.ops import Tag, has_tag, is_op
from tracelab.records import OpRecord, ValueRecord

_LIKENESS = 0.6  # Unrelated tensors are about 1.4 apart.
_WINDOW = 128  # Of values of one size, this many around the last match are looked at.
_NEAREST = 4


class Tolerance(NamedTuple):
    """What round-off explains. It grows with depth, so a fault shows as a jump in the error."""

    epsilon: float
    least: float  # Two ways to compute one op can be this far apart.
    growth: float  # An op may multiply its inputs' error by this much.
    absolute: float

    @staticmethod
    def of(a: ComparedRun, b: ComparedRun, rtol: float | None, atol: float | None) -> Tolerance:
        epsilon = coarsest([*a.activations, *b.activations]) or 2.0**-52
        least = round_off(epsilon) if rtol is None else rtol
        return Tolerance(epsilon, least, 3 if epsilon > 1e-4 else 10, atol or 0)

    @property
    def is_coarse(self) -> bool:
        """Whether any two normal samples would match when sorted, so that order must count."""
        return self.least > 1e-3

    @property
    def most(self) -> float:
        return max(self.least, 0.25 if self.epsilon > 1e-4 else 0.02)


class _Candidate(NamedTuple):
    """A value that one of the other run may match."""

    value: ValueRecord
    numbers: Numbers


class _SizeGroup:
    """One run's values with the same number of elements, in run order."""

    def __init__(self) -> None:
        self.entries: list[_Candidate] = []
        self.cursor = 0  # The place after the last match, where the next one is likely.

    def most_alike(self, numbers: Numbers, taken: dict[ValueRecord, Match]) -> list[int]:
        """The places of those whose samples are nearest. Among equals, the next free one wins."""
        start = max(min(self.cursor - _WINDOW // 4, len(self.entries) - _WINDOW), 0)
        apart = numpy.abs(self._samples[start : start + _WINDOW] - numbers.sample).sum(1)
        best = apart.min()
        if not best <= _LIKENESS * numpy.abs(numbers.sample).sum():
            return []
        ties = numpy.flatnonzero(apart <= 1.5 * best)
        places = (ties[apart[ties].argsort(kind="stable")] + start).tolist()
        free = (at for at in places if self.entries[at].value not in taken)
        return list(dict.fromkeys([*islice(free, _NEAREST), *places[:_NEAREST]]))

    def nearest_in_size(self, numbers: Numbers, limit: float) -> list[int]:
        def apart(at: int) -> float:
            return abs(self._size_at(at) - numbers.size)

        middle = bisect_left(self._by_size, numbers.size, key=self._size_at)
        around = self._by_size[max(middle - _NEAREST, 0) : middle + _NEAREST]
        return sorted((at for at in around if apart(at) <= limit * numbers.size), key=apart)

    def _size_at(self, place: int) -> float:
        return self.entries[place].numbers.size

    @cached_property
    def _samples(self) -> numpy.ndarray:
        return numpy.stack([entry.numbers.sample for entry in self.entries])

    @cached_property
    def _by_size(self) -> list[int]:
        return sorted(range(len(self.entries)), key=self._size_at)


class Pairing:
    """Fills `own.matches` from the values of `other`, and the reverse where that adds a match."""

    def __init__(self, own: ComparedRun, other: ComparedRun, tolerance: Tolerance) -> None:
        self.own, self.other, self.tolerance = own, other, tolerance
        self._groups: dict[int, _SizeGroup] = defaultdict(_SizeGroup)
        self._drifts: dict[ValueRecord, float] = {}  # The round-off that each value carries.
        for value in other.candidates:
            if numbers := other.numbers(value):
                self._groups[numbers.count].entries.append(_Candidate(value, numbers))

    def run(self) -> None:
        own, other = self.own, self.other
        for value in own.candidates:
            origin, op = own.origin(value), own.flow.producer(own.origin(value))
            if not own.agrees(origin) and (numbers := own.numbers(value)):
                if match := self._find(origin, numbers, op):
                    _keep_better(own.matches, origin, match)
                    _keep_better(other.matches, match.other, match._replace(other=origin))
            is_known = own.agrees(origin)
            drift = own.matches[origin].distance.typical if is_known else self._incoming(op)
            self._drifts[origin] = drift

    def _find(self, value: ValueRecord, numbers: Numbers, op: OpRecord | None) -> Match | None:
        if (group := self._groups.get(numbers.count)) is None:
            return None
        best: Match | None = None
        for at in group.most_alike(numbers, self.other.matches):
            entry = group.entries[at]
            match = self._match(value, numbers, entry, in_order(numbers, entry.numbers), True)
            if match.agrees:
                group.cursor = at + 1
                return match
            if match.distance.typical < (best.distance.typical if best else _LIKENESS):
                best = match
        is_coarse = self.tolerance.is_coarse
        limit = max(self.tolerance.least, 100 * self._incoming(op) * (not is_coarse))
        for at in group.nearest_in_size(numbers, limit)[:_NEAREST]:
            entry = group.entries[at]
            # Where the order is the same, sorting would only hide the difference.
            if numpy.abs(entry.numbers.sample - numbers.sample).mean() < 0.05 * numbers.size:
                continue
            apart = (with_axes_moved if is_coarse else in_any_order)(numbers, entry.numbers)
            if (match := self._match(value, numbers, entry, apart, False)).agrees:
                return match
        return best

    def _match(
        self,
        value: ValueRecord,
        numbers: Numbers,
        entry: _Candidate,
        apart: Distance,
        is_in_order: bool,
    ) -> Match:
        own, other, tolerance = self.own, self.other, self.tolerance
        partner = other.origin(entry.value)
        op, other_op = own.flow.producer(value), other.flow.producer(partner)
        limit = tolerance.least + tolerance.absolute / (numbers.size or math.inf)
        if not (numbers.is_float or entry.numbers.is_float):
            limit = 0
        elif limit < apart.typical <= tolerance.most and op and other_op:
            limit = max(limit, self._explained(op, other_op, numbers))
            # One function of the same operands can differ only by round-off, however much.
            if apart.typical > limit and is_in_order and not tolerance.is_coarse:
                limit = math.inf if is_same_work(own, op, other, other_op) else limit
        return Match(partner, apart, apart.typical <= limit, is_in_order)

    def _explained(self, op: OpRecord, other_op: OpRecord, result: Numbers) -> float:
        incoming = max(self._incoming(op), self.tolerance.epsilon)
        known = [self.own.matches.get(each) for each in self.own.operands(op)]
        if any(match and not match.agrees and match.distance.typical < 0.02 for match in known):
            return 0  # An operand is off already, so this error is no round-off.
        if self.tolerance.is_coarse:
            return self.tolerance.growth * incoming
        gain = max(_gain(self.own, op, result), _gain(self.other, other_op, result), 1)
        return self.tolerance.growth * gain * incoming

    def _incoming(self, op: OpRecord | None) -> float:
        given = self.own.operands(op) if op else ()
        return max((self._drifts.get(each, 0.0) for each in given), default=0.0)


def _gain(side: ComparedRun, op: OpRecord, result: Numbers) -> float:
    """By about how much an op magnifies the round-off of its inputs."""
    given = (side.numbers(each) for each in side.operands(op) if each in side.activations)
    sizes = [each.size for each in given if each] or [0.0]
    if has_tag(op, Tag.ATTENTION):
        return math.prod(sizes[:2])
    if has_tag(op, Tag.AMPLIFIES):
        return sizes[0]
    if is_op(op, "add", "sub", "rsub") or has_tag(op, Tag.REDUCTION) or result.count < 16:
        terms = op.inputs[0].numel / result.count if is_op(op, "sum") else 1
        return max(sizes) * math.sqrt(terms) / (result.size or math.inf)  # Terms can cancel.
    return 1


def _keep_better(matches: dict[ValueRecord, Match], value: ValueRecord, new: Match) -> None:
    old = matches.get(value)
    if old is None or (not old.agrees and (new.agrees or new.distance < old.distance)):
        matches[value] = new
