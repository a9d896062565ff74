"""Who takes a tensor from an op or a module that returned it untouched, and who has it already.

After `y = dropout(x)` in eval mode, `x` and `y` are one object. Only the source tells them apart.
Where it does not, a reader is taken to come through the last one that returned the tensor.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile
from typing import TypeAlias

from tracelab.records import CallRecord, OpRecord, Run, Site, SourceRange, ValueRecord, sites_of

_Actor: TypeAlias = OpRecord | CallRecord
_MOST_READERS, _LONGEST_CHAIN, _FARTHEST = 8, 32, 2000


class Detours:
    """A detour is an op or a call that gives back the very tensor that it got."""

    def __init__(self, run: Run, ops: list[OpRecord]) -> None:
        self._run, self._run_ops = run, ops
        self._by_name: dict[tuple[Site, Site], bool] = {}

    def as_read(self, value: ValueRecord, reader: _Actor) -> ValueRecord:
        """The Value from before any detours that the reader did not take."""
        for _ in range(_LONGEST_CHAIN):
            if value.same_as is None or value.producer is None:
                return value
            if self._takes(detour := self._run_ops[value.producer], value, reader):
                return value
            given = (each for each in detour.inputs if each.original is value.original)
            value = next(given, value.original)
        return value.original

    def fed_by(self, call: CallRecord) -> list[int]:
        """The first ops that take a tensor from a call that ran no op."""
        return [
            op.index
            for value in call.outputs
            for op in self._readers_after(call, value)
            if self._takes(call, value, op)
        ]

    def _takes(self, detour: _Actor, value: ValueRecord, reader: _Actor) -> bool:
        around_reader = set(self._calls_around(reader))
        for call in takewhile(lambda each: each not in around_reader, self._calls_around(detour)):
            if value not in call.outputs:
                return False
            detour = call
        if (sites := self._parting(detour, reader)) is None:
            return True
        given, read = sites
        if given.assigned:
            if sites not in self._by_name:
                self._by_name[sites] = self._takes_by_name(detour, reader, given, read)
            return self._by_name[sites]
        # A result without a name goes to the expression around it.
        for op in self._readers_after(detour, value):
            if (other := self._parting(detour, op)) and other[0] == given and _holds(*other[::-1]):
                return other[1] == read
        return True

    def _takes_by_name(self, detour: _Actor, reader: _Actor, given: Site, read: Site) -> bool:
        first, last = _source_at(given), _source_at(read)
        between = self._run_ops[_end_of(detour) : _start_of(reader)][: _FARTHEST + 1]
        if not first or not last or last.line < first.line or len(between) > _FARTHEST:
            return True
        actors: list[_Actor] = [*between, *self._calls_between(detour, reader)]
        sites = {site for each in actors for site in sites_of(each.stack) if site.code is read.code}
        names = set(given.assigned).difference(*(site.assigned for site in sites - {given, read}))
        if names.intersection(read.reads):
            return True
        # A line that ran no op, such as `residual = x`, may have given the result another name.
        ran = [source for site in sites if (source := _source_at(site))]
        return any(
            set(re.findall(r"\w+", first._document.lines.get(line, ""))) & set(given.assigned)
            for line in range(first.end_line + 1, last.line)
            if not any(source.line <= line <= source.end_line for source in ran)
        )

    def _parting(self, detour: _Actor, reader: _Actor) -> tuple[Site, Site] | None:
        """Where each of the two stands in the innermost frame that they share."""
        around_detour = set(self._calls_around(detour))
        for call in takewhile(lambda each: each not in around_detour, self._calls_around(reader)):
            reader = call
        frames = (reversed(list(sites_of(each.stack))) for each in (detour, reader))
        pair = next(((a, b) for a, b in zip(*frames, strict=False) if a != b), None)
        return pair if pair and pair[0].code is pair[1].code else None

    def _calls_around(self, actor: _Actor) -> list[CallRecord]:
        return list(
            self._run.enclosing(actor.call if isinstance(actor, OpRecord) else actor.parent)
        )

    def _calls_between(self, detour: _Actor, reader: _Actor) -> Sequence[CallRecord]:
        calls = self._run.calls
        start, stop = (
            bisect_left(calls, at, key=lambda call: call.start)
            for at in (_end_of(detour), _start_of(reader))
        )
        return calls[start:stop]

    def _readers_after(self, detour: _Actor, value: ValueRecord) -> list[OpRecord]:
        readers = self._readers.get(value, [])
        start = bisect_left(readers, _end_of(detour), key=lambda op: op.index)
        return readers[start : start + _MOST_READERS]

    @cached_property
    def _readers(self) -> dict[ValueRecord, list[OpRecord]]:
        handed = {v for call in self._run.calls if call.start == call.end for v in call.outputs}
        found = defaultdict(list)
        for op in self._run_ops:
            for value in op.inputs:
                if value.same_as or value in handed:
                    found[value].append(op)
        return found


def _start_of(actor: _Actor) -> int:
    return actor.index if isinstance(actor, OpRecord) else actor.start


def _end_of(actor: _Actor) -> int:
    return actor.index + 1 if isinstance(actor, OpRecord) else actor.end


def _source_at(site: Site) -> SourceRange | None:
    return site.code.locate(site.offset)


def _holds(outer: Site, inner: Site) -> bool:
    a, b = _source_at(outer), _source_at(inner)
    if not a or not b:
        return False
    return (a.line, a.col) <= (b.line, b.col) and (b.end_line, b.end_col) <= (a.end_line, a.end_col)
