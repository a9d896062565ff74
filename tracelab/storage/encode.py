"""Turns a run's records into the rows of a trace file."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from tracelab.checks.runner import findings_of
from tracelab.config import check_metadata
from tracelab.facts.describe import dtype_text, variable_of
from tracelab.records import (
    CallRecord,
    EventRecord,
    Failure,
    ModuleRecord,
    NodeRecord,
    OpRecord,
    PassRecord,
    Run,
    UpdateRecord,
    ValueRecord,
)
from tracelab.storage import arguments
from tracelab.storage.schema import file as rows
from tracelab.storage.schema.common import TRACE_FORMAT, VERSION, Span, to_real
from tracelab.storage.sources import SourceNumbers, SourceTables
from tracelab.storage.values import absence_of, stats_row
from tracelab.tensors.snapshots import prepare_stats

_LONGEST_RESULT = 64  # `tolist` can return millions of numbers, which its input has already.


def encode(run: Run) -> rows.TraceFile:
    return _Encoder(run).encode()


class _Encoder:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.sources = SourceTables(SourceNumbers())
        self.module_indices = {module: index for index, module in enumerate(run.modules)}

    def encode(self) -> rows.TraceFile:
        run, sources, signature = self.run, self.sources, self.run.signature
        findings = findings_of(run)
        prepare_stats([*run.values, *run.gradients.values])
        trace = rows.TraceFile(
            format=TRACE_FORMAT,
            version=VERSION,
            title=run.title,
            files=[],
            sites=[],
            stacks=[],
            values=[self._value(value) for value in run.values],
            modules=[self._module(module) for module in run.modules],
            ops=[self._op(op) for op in run.ops],
            calls=[self._call(call) for call in run.calls],
            passes=[self._pass(each) for each in run.gradients.passes],
            events=[self._event(event) for event in run.events],
            steps=[rows.StepRow(_span(step.ops), _span(step.events)) for step in run.steps],
            inputs=_indices(run.inputs),
            outputs=_indices(run.outputs),
            output_names=run.output_names,
            losses=_indices(run.losses),
            checkpoints=[_span(block) for block in run.checkpoints],
            held=sorted(run.held),
            in_idle_optimizer=sorted(_indices(run.in_idle_optimizer)),
            truncated=run.truncated,
            failures=[self._failure(failure) for failure in run.failures],
            findings=[sources.finding(finding) for finding in findings],
            notes=[sources.finding(note) for note in run.notes],
            ignore=sorted(run.ignore),
            labels=run.labels,
            metadata=check_metadata(run.metadata),
        )
        if signature:
            trace.signature = rows.SignatureRow(_indices(signature.values), signature.names)
        if run.experiments.have_run:
            found = [sources.finding(finding) for finding in run.experiments.findings]
            trace.experiments = rows.ExperimentsRow(run.experiments.tested, found)
        # The rows above have filled these tables, in the order of their indices.
        trace.files = list(sources.files.values())
        trace.sites = list(sources.sites.values())
        trace.stacks = list(sources.stacks.values())
        return trace

    def _value(self, value: ValueRecord) -> rows.ValueRow:
        stats = value.stats
        return rows.ValueRow(
            shape=list(value.shape),
            dtype=dtype_text(value.dtype),
            device=str(value.device),
            role=value.role,
            name=variable_of(self.run, value),
            requires_grad=value.requires_grad,
            producer=value.producer,
            storage=value.storage,
            same_as=value.same_as and value.same_as.index,
            earlier=value.earlier,
            stats=stats and stats_row(stats),
            histogram=stats._histogram if stats else (),
            absence=absence_of(value),
            shard=value.shard,
        )

    def _module(self, module: ModuleRecord) -> rows.ModuleRow:
        return rows.ModuleRow(
            path=module.path,
            type=module.type,
            definition=self.sources.site(module.definition),
            parameters=_indices_by_key(module.parameters),
            parameter_count=module.parameter_count,
            trainable=module.trainable,
            registered=module.registered,
            root=module.root,
            slots=module.slots,
        )

    def _op(self, op: OpRecord) -> rows.OpRow:
        is_long = isinstance(op.result, list) and sum(v.numel for v in op.inputs) > _LONGEST_RESULT
        return rows.OpRow(
            name=op.name,
            qualified=op.qualified,
            inputs=_indices(op.inputs),
            outputs=_indices(op.outputs),
            args=self._arguments(op.args),
            kwargs=self._keywords(op.kwargs),
            call=op.call,
            stack=self.sources.stack(op.stack),
            grad_enabled=op.grad_enabled,
            seconds=op.seconds,
            autocast=op.autocast and (op.autocast[0], dtype_text(op.autocast[1])),
            writes=op.writes,
            opaque=op.opaque,
            result=None if is_long or op.result is None else arguments.to_row(self.run, op.result),
            unpacked=op.unpacked,
            error=op.error,
        )

    def _call(self, call: CallRecord) -> rows.CallRow:
        return rows.CallRow(
            module=self.module_indices[call.module],
            ops=Span(call.start, call.end),
            training=call.training,
            inputs=_indices(call.inputs),
            input_names=call.input_names,
            outputs=_indices(call.outputs),
            args=self._arguments(call.args),
            result=self._arguments(call.result),
            kwargs=self._keywords(call.kwargs),
            parent=call.parent,
            stack=self.sources.stack(call.stack),
            parameters=_indices_by_key(call.parameters),
            metadata=check_metadata(call.metadata),
        )

    def _arguments(self, items: Iterable[Any]) -> list[rows.Argument]:
        return [arguments.to_row(self.run, item) for item in items]

    def _keywords(self, items: Mapping[str, Any] | None) -> dict[str, rows.Argument] | None:
        if items is None:
            return None
        return {key: arguments.to_row(self.run, item) for key, item in items.items()}

    def _pass(self, backward: PassRecord) -> rows.PassRow:
        return rows.PassRow(
            kind=backward.kind,
            values=[self._value(value) for value in backward.values],
            seed=backward.seed,
            position=backward.position,
            event=backward.event,
            losses=_indices(backward.losses),
            nodes=[_autograd_node(node) for node in backward.nodes],
            grads=_indices_by_key(backward.grads),
            shares={value: _indices_by_key(by_op) for value, by_op in backward.shares.items()},
            handed_on=_indices_by_key(backward.handed_on),
            boundaries=[
                rows.BoundaryRow(key.call, key.side, key.position, gradient.index)
                for key, gradient in backward.boundaries.items()
            ],
            fed_by=backward.fed_by,
            accumulated=sorted(backward.accumulated),
        )

    def _event(self, event: EventRecord) -> rows.EventRow:
        keys = event.keys
        return rows.EventRow(
            kind=event.kind,
            name=event.name,
            ops=Span(event.start, event.end),
            calls_before=event.calls_before,
            call=event.call,
            stack=self.sources.stack(event.stack),
            summary=event.summary,
            values=_indices(event.values),
            optimizer=event.optimizer,
            update=_update(event.update) if event.update else None,
            keys=rows.LoadedKeysRow(keys.loaded, keys.missing, keys.unexpected) if keys else None,
        )

    def _failure(self, failure: Failure) -> rows.FailureRow:
        site = self.sources.site(failure.source)
        return rows.FailureRow(
            failure.type, failure.message, failure.during, failure.op, failure.call, site
        )


def _autograd_node(node: NodeRecord) -> rows.AutogradNodeRow:
    incoming = [value and value.index for value in node.incoming]
    outgoing = [value and value.index for value in node.outgoing]
    return rows.AutogradNodeRow(node.op, node.name, incoming, outgoing, node.after)


def _update(update: UpdateRecord) -> rows.UpdateRow:
    parameters = [
        rows.ParameterUpdateRow(
            each.value and each.value.index,
            each.gradient,
            each.moved,
            None if each.relative_change is None else to_real(each.relative_change),
        )
        for each in update.parameters
    ]
    rates = [to_real(rate) for rate in update.learning_rates]
    return rows.UpdateRow(update.optimizer, rates, parameters, update.skipped, update.has_state)


def _span(indices: range) -> Span:
    return Span(indices.start, indices.stop)


def _indices(values: Iterable[ValueRecord]) -> list[int]:
    return [value.index for value in values]


def _indices_by_key(values: Mapping[Any, ValueRecord]) -> dict[Any, int]:
    return {key: value.index for key, value in values.items()}
