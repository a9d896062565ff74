"""One recorded run, which owns all other records."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, final

from tracelab.records.backward import BoundaryKey, Gradients, PassRecord, Side
from tracelab.records.findings import Experiments, Failure, FindingRecord
from tracelab.records.forward import CallRecord, ModuleRecord, OpRecord, Signature
from tracelab.records.training import EventRecord
from tracelab.records.values import ValueRecord


@final
@dataclass(eq=False)
class Run:
    """Everything that was recorded. In each list, a record's index is its place."""

    title: str = ""
    ops: Sequence[OpRecord] = field(default_factory=list)
    calls: list[CallRecord] = field(default_factory=list)
    values: Sequence[ValueRecord] = field(default_factory=list)
    modules: list[ModuleRecord] = field(default_factory=list)
    inputs: list[ValueRecord] = field(default_factory=list)
    outputs: list[ValueRecord] = field(default_factory=list)
    output_names: list[str] = field(default_factory=list)
    # The first Python numbers in the result, as text, under names like those of the outputs.
    output_numbers: dict[str, str] = field(default_factory=dict)
    signature: Signature | None = None
    losses: list[ValueRecord] = field(default_factory=list)  # Where backward() was called.
    checkpoints: list[range] = field(default_factory=list)  # Ops that get their graph later.
    held: set[int] = field(default_factory=set)  # Storages that the code kept after its end.
    events: list[EventRecord] = field(default_factory=list)
    gradients: Gradients = field(default_factory=Gradients)
    # The first versions of weights that belong to an optimizer which took no step in this run.
    in_idle_optimizer: set[ValueRecord] = field(default_factory=set)
    has_unseen_updates: bool = False  # An optimizer stepped inside a backward pass.
    follows_update: bool = False  # It began after an update, and before any later backward pass.
    failed_devices: list[str] = field(default_factory=list)  # An error sticks to these.
    failures: list[Failure] = field(default_factory=list)
    notes: list[FindingRecord] = field(default_factory=list)  # What capture could not see.
    experiments: Experiments = field(default_factory=Experiments)
    truncated: bool = False
    ignore: frozenset[str] = frozenset()
    labels: list[str] = field(default_factory=list)  # Names for the positions of a sequence.
    metadata: dict[str, Any] = field(default_factory=dict)
    findings: list[FindingRecord] | None = None  # Filled on first use.

    _first_versions: dict[ValueRecord, ValueRecord] = field(default_factory=dict)

    def producer(self, value: ValueRecord) -> OpRecord | None:
        """None for a value that came from outside."""
        return None if value.producer is None else self.ops[value.producer]

    def first_version(self, value: ValueRecord) -> ValueRecord:
        """The value that a tensor was before any write. It stands for the tensor as a whole."""
        later, value = [], value.original
        while value.earlier is not None and value not in self._first_versions:
            later.append(value)
            value = self.values[value.earlier].original
        first = self._first_versions.get(value, value)
        self._first_versions.update(dict.fromkeys(later, first))
        return first

    def value(self, index: int) -> ValueRecord:
        return self.values[index] if index >= 0 else self.gradients.values[~index]

    def grad(self, value: ValueRecord, within: PassRecord | None = None) -> ValueRecord | None:
        """A value's whole gradient in one pass, or else in the newest pass that reached it."""
        return (within.grads if within else self.gradients.newest).get(value.original.index)

    def boundary_grad(self, call: CallRecord, side: Side, position: int) -> ValueRecord | None:
        """The gradient that crossed the module's boundary at one input or output."""
        own = self.gradients.pass_of_call(call.index)
        return own and own.boundaries.get(BoundaryKey(call.index, side, position))

    def grad_input(self, op: OpRecord, value: ValueRecord) -> ValueRecord | None:
        """The part of an input's gradient that came through this op."""
        own = self.gradients.pass_of_op(op.index)
        if own and any(output.same_as is value.original for output in op.outputs):
            return own.handed_on.get(op.index)
        return own and own.shares.get(value.original.index, {}).get(op.index)

    def grad_output(self, op: OpRecord, value: ValueRecord) -> ValueRecord | None:
        """The gradient that arrived at one of an op's outputs."""
        own = self.gradients.pass_of_op(op.index)
        if value.same_as:
            return own and own.handed_on.get(op.index)
        return self.grad(value, own)

    def path_of(self, op: OpRecord) -> str | None:
        return None if op.call is None else self.calls[op.call].module.path

    def enclosing(self, call: int | None) -> Iterator[CallRecord]:
        """A call and the calls around it, innermost first."""
        while call is not None:
            yield self.calls[call]
            call = self.calls[call].parent
