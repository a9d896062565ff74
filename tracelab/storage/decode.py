"""Turns the rows of a trace file back into records.

A file is not trusted. The schema has checked the type of each field, and this module checks that
each index is in range. `nesting` then checks how the records lie in one another.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any, TypeVar

import torch

from tracelab.config import check_metadata
from tracelab.records import (
    BoundaryKey,
    CallRecord,
    Contents,
    Document,
    EventRecord,
    Experiments,
    Failure,
    FindingRecord,
    KnownSites,
    LoadedKeys,
    ModuleRecord,
    NodeRecord,
    OpRecord,
    ParameterUpdate,
    PassRecord,
    Place,
    Run,
    Signature,
    SourceRange,
    Stack,
    Stats,
    StepRecord,
    UpdateRecord,
    ValueRecord,
)
from tracelab.storage import arguments
from tracelab.storage.nesting import check_nesting
from tracelab.storage.schema import file as rows
from tracelab.storage.schema.common import FileRow, FindingRow, Real, SiteRow, Span

T = TypeVar("T")
MakeContents = Callable[[ValueRecord, Stats | None, str | None], Contents]
_LAST_POSITION = 2**31  # Of a line or a column.


def decode(trace: rows.TraceFile, make_contents: MakeContents) -> Run:
    """Raises ValueError for rows that no run could have left."""
    run = _Decoder(trace, make_contents).decode()
    check_nesting(run)
    return run


class _Decoder:
    def __init__(self, trace: rows.TraceFile, make_contents: MakeContents) -> None:
        self.trace = trace
        self.make_contents = make_contents
        self.run = Run(trace.title)
        self.op_count, self.call_count = len(trace.ops), len(trace.calls)
        self.device_named = cache(arguments.device_named)
        self.value_at = partial(_at, self.run.values)
        self.gradients: list[ValueRecord] = []
        self.sites = decode_sites(trace.files, trace.sites)
        code = KnownSites(self.sites)
        self.stacks: list[Stack] = []
        for row in trace.stacks:
            offset = -1 if row.site is None else _below(row.site, len(self.sites))
            self.stacks.append((code, offset, self._stack(row.outer)))

    def decode(self) -> Run:
        trace, run = self.trace, self.run
        for index, value in enumerate(trace.values):
            run.values.append(self._value(index, value))
        run.modules = [self._module(row) for row in trace.modules]
        run.ops = [self._op(index, row) for index, row in enumerate(trace.ops)]
        run.calls = [self._call(index, row) for index, row in enumerate(trace.calls)]
        run.events = [self._event(index, row) for index, row in enumerate(trace.events)]
        run.steps = [
            StepRecord(_range(row.ops, self.op_count), _range(row.events, len(trace.events)))
            for row in trace.steps
        ]
        for backward in trace.passes:
            run.gradients.add(self._pass(backward), run.calls)
        run.inputs, run.outputs = self._values(trace.inputs), self._values(trace.outputs)
        run.output_names, run.losses = trace.output_names, self._values(trace.losses)
        if signature := trace.signature:
            run.signature = Signature(self._values(signature.values), signature.names)
        run.checkpoints = [_range(span, self.op_count) for span in trace.checkpoints]
        run.held, run.truncated = set(trace.held), trace.truncated
        run.in_idle_optimizer = set(self._values(trace.in_idle_optimizer))
        run.failures = [self._failure(row) for row in trace.failures]
        run.findings = [self._finding(row) for row in trace.findings]
        run.notes = [self._finding(row) for row in trace.notes]
        if experiments := trace.experiments:
            found = [self._finding(row) for row in experiments.findings]
            run.experiments = Experiments(True, experiments.tested, found)
        run.labels = trace.labels
        run.ignore, run.metadata = frozenset(trace.ignore), check_metadata(trace.metadata)
        return run

    def _source(self, site: int | None) -> SourceRange | None:
        return None if site is None else _at(self.sites, site)

    def _stack(self, stack: int | None) -> Stack:
        return None if stack is None else _at(self.stacks, stack)

    def _values(self, indices: Iterable[int]) -> list[ValueRecord]:
        return [self.value_at(index) for index in indices]

    def _named_values(self, indices: dict[str, int]) -> dict[str, ValueRecord]:
        return {name: self.value_at(index) for name, index in indices.items()}

    def _gradient(self, index: int) -> ValueRecord:
        return _at(self.gradients, ~index)

    def _arguments(self, items: list[rows.Argument]) -> tuple[Any, ...]:
        return tuple(arguments.from_row(item, self.value_at) for item in items)

    def _keywords(self, items: dict[str, rows.Argument] | None) -> dict[str, Any] | None:
        if items is None:
            return None
        return {key: arguments.from_row(item, self.value_at) for key, item in items.items()}

    def _value(self, index: int, row: rows.ValueRow) -> ValueRecord:
        value = ValueRecord(
            index,
            tuple(row.shape),
            _dtype(row.dtype),
            self.device_named(row.device),
            row.requires_grad,
            _optional(row.producer, self.op_count),
            row.storage,
            role=row.role,
            name=row.name,
            earlier=_optional(row.earlier, index),
            shard=row.shard,
        )
        if row.same_as is not None:
            value.same_as = self.value_at(_below(row.same_as, index)).original
        stats = None
        if found := row.stats:
            numbers = _number(found.min), _number(found.max), _number(found.mean)
            counts = found.nan, found.inf, found.zeros
            stats = Stats(*numbers, _number(found.std), float(found.norm), *counts, row.histogram)
        value.contents = self.make_contents(value, stats, row.absence)
        return value

    def _module(self, row: rows.ModuleRow) -> ModuleRecord:
        definition = self._source(row.definition)
        return ModuleRecord(
            path=row.path,
            type=row.type,
            parameters=self._named_values(row.parameters),
            parameter_count=row.parameter_count,
            trainable=row.trainable,
            registered=row.registered,
            root=row.root,
            slots=row.slots,
            define=lambda: definition,
        )

    def _op(self, index: int, row: rows.OpRow) -> OpRecord:
        return OpRecord(
            index=index,
            name=row.name,
            call=_optional(row.call, self.call_count),
            stack=self._stack(row.stack),
            inputs=self._values(row.inputs),
            outputs=self._values(row.outputs),
            args=self._arguments(row.args),
            kwargs=self._keywords(row.kwargs),
            qualified=row.qualified,
            grad_enabled=row.grad_enabled,
            seconds=row.seconds,
            autocast=row.autocast and (row.autocast[0], _dtype(row.autocast[1])),
            writes=row.writes,
            opaque=row.opaque,
            result=None if row.result is None else arguments.from_row(row.result, self.value_at),
            unpacked=row.unpacked,
            error=row.error,
        )

    def _call(self, index: int, row: rows.CallRow) -> CallRecord:
        ops = _range(row.ops, self.op_count)
        return CallRecord(
            index=index,
            module=_at(self.run.modules, row.module),
            parent=_optional(row.parent, index),
            stack=self._stack(row.stack),
            start=ops.start,
            end=ops.stop,
            training=row.training,
            inputs=self._values(row.inputs),
            outputs=self._values(row.outputs),
            input_names=row.input_names,
            args=self._arguments(row.args),
            kwargs=self._keywords(row.kwargs),
            result=self._arguments(row.result),
            parameters=self._named_values(row.parameters),
            metadata=check_metadata(row.metadata),
        )

    def _event(self, index: int, row: rows.EventRow) -> EventRecord:
        ops, keys = _range(row.ops, self.op_count), row.keys
        return EventRecord(
            index=index,
            kind=row.kind,
            name=row.name,
            call=_optional(row.call, self.call_count),
            stack=self._stack(row.stack),
            start=ops.start,
            end=ops.stop,
            calls_before=_below(row.calls_before, self.call_count + 1),
            summary=row.summary,
            values=self._values(row.values),
            optimizer=row.optimizer,
            update=self._update(row.update) if row.update else None,
            keys=LoadedKeys(keys.loaded, keys.missing, keys.unexpected) if keys else None,
        )

    def _update(self, row: rows.UpdateRow) -> UpdateRecord:
        parameters = [
            ParameterUpdate(
                None if each.value is None else self.value_at(each.value),
                each.gradient,
                each.moved,
                _number(each.relative_change),
            )
            for each in row.parameters
        ]
        rates = tuple(map(float, row.learning_rates))
        return UpdateRecord(row.optimizer, rates, parameters, row.skipped, row.has_state)

    def _pass(self, row: rows.PassRow) -> PassRecord:
        first, value_count = len(self.gradients), len(self.run.values)
        own = [self._value(~index, each) for index, each in enumerate(row.values, first)]
        self.gradients += own

        def gradients(table: dict[int, int], end: int) -> dict[int, ValueRecord]:
            return {_below(key, end): self._gradient(index) for key, index in table.items()}

        return PassRecord(
            kind=row.kind,
            seed=row.seed,
            position=_optional(row.position, self.op_count + 1),
            event=_optional(row.event, len(self.run.events)),
            losses=self._values(row.losses),
            values=own,
            nodes=[self._autograd_node(index, node) for index, node in enumerate(row.nodes)],
            grads=gradients(row.grads, value_count),
            shares={
                _below(value, value_count): gradients(by_op, self.op_count)
                for value, by_op in row.shares.items()
            },
            handed_on=gradients(row.handed_on, self.op_count),
            boundaries={
                BoundaryKey(_below(each.call, self.call_count), each.side, each.position): (
                    self._gradient(each.gradient)
                )
                for each in row.boundaries
            },
            fed_by={
                _below(leaf, value_count): [_below(node, len(row.nodes)) for node in nodes]
                for leaf, nodes in row.fed_by.items()
            },
            accumulated={_below(leaf, value_count) for leaf in row.accumulated},
        )

    def _autograd_node(self, index: int, row: rows.AutogradNodeRow) -> NodeRecord:
        return NodeRecord(
            _below(row.op, self.op_count),
            row.name,
            [None if each is None else self._gradient(each) for each in row.incoming],
            [None if each is None else self._gradient(each) for each in row.outgoing],
            [_below(node, index) for node in row.after],
        )

    def _failure(self, row: rows.FailureRow) -> Failure:
        op, call = _optional(row.op, self.op_count), _optional(row.call, self.call_count)
        return Failure(row.type, row.message, op, self._source(row.site), row.during, call)

    def _finding(self, row: FindingRow) -> FindingRecord:
        return decode_finding(
            row, self.sites, self.op_count, self.call_count, len(self.trace.events)
        )


def decode_finding(
    row: FindingRow, sites: Sequence[SourceRange], ops: int, calls: int, events: int
) -> FindingRecord:
    """`ops`, `calls` and `events` say how many of each the run has."""
    return FindingRecord(
        kind=row.kind,
        severity=row.severity,
        headline=row.headline,
        fix=row.fix,
        op=_optional(row.op, ops),
        module=row.module,
        source=None if row.site is None else _at(sites, row.site),
        evidence=row.evidence,
        places=tuple(Place(_at(sites, each.site), each.label) for each in row.places),
        related_ops=tuple(_below(op, ops) for op in row.related_ops),
        call=_optional(row.call, calls),
        event=_optional(row.event, events),
    )


def decode_sites(files: Sequence[FileRow], sites: Sequence[SiteRow]) -> list[SourceRange]:
    documents = [
        Document(row.name, row.lines, row.is_cell, row.cell_id, row.execution_count)
        for row in files
    ]
    return [_site(row, documents) for row in sites]


def _site(row: SiteRow, documents: list[Document]) -> SourceRange:
    document = _at(documents, row.file)
    _below(max(row.col, row.end_line, row.end_col), _LAST_POSITION)
    if not 0 <= row.end_line - row.line <= len(document.lines):
        raise ValueError("a source range runs past its file")
    return document.range(row.line, row.col, row.end_line, row.end_col, row.function)


def _dtype(name: str) -> Any:
    """A dtype that this torch lacks stays a string."""
    found = vars(torch).get(name)
    return found if isinstance(found, torch.dtype) else name


def _number(real: Real | None) -> float | None:
    return None if real is None else float(real)


def _below(index: int, end: int) -> int:
    if not 0 <= index < end:
        raise ValueError(f"the index {index} is out of range")
    return index


def _optional(index: int | None, end: int) -> int | None:
    return None if index is None else _below(index, end)


def _at(items: Sequence[T], index: int) -> T:
    return items[_below(index, len(items))]


def _range(span: Span, count: int) -> range:
    return range(_below(span.start, span.end + 1), _below(span.end, count + 1))
