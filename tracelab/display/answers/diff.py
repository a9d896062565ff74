"""A diff, laid over the first run's graph."""

from __future__ import annotations

from collections.abc import Callable

from tracelab.differ.alignment import is_one_op
from tracelab.differ.gaps import measure
from tracelab.differ.outcome import Comparison, Counterparts, Outcome
from tracelab.display.answers.trace import Answers
from tracelab.display.text import diff as diff_text
from tracelab.records import OpRecord, Run, ValueRecord, source_of
from tracelab.storage.schema.common import to_real
from tracelab.storage.schema.view import (
    DepthPoint,
    DiffEntry,
    DiffSide,
    DiffSummary,
    NodeView,
    OpDiff,
    TraceDocument,
)
from tracelab.storage.view.documents import MOST_POINTS
from tracelab.storage.view.tables import TableBuilder

MOST_STRUCTURE = 20


class DiffAnswers(Answers):
    """Serves the first run, with each op's and each node's distance from the second."""

    def __init__(
        self, run: Run, other: Run, get_trace: Callable[[], object], outcome: Outcome
    ) -> None:
        super().__init__(run, get_trace)
        self.other, self.outcome = other, outcome
        self.gradients = {c.a.index: c for c in reversed(outcome.backward) if c.a and c.reason}
        self.gradients = {c.a.index: c for c in outcome.backward if c.a} | self.gradients
        self.pairs = {c.a.index: c for c in outcome.forward if c.a}
        self._places = Counterparts(run, other, outcome)
        # An op that only the second run has is shown at the next op of the first.
        self.extras = {
            self._place(c): c.b for c in reversed(outcome.forward) if c.a is None and c.b
        }

    def extend_document(self, builder: TableBuilder, document: TraceDocument) -> None:
        document.diff = summary = self._diff_summary(builder)
        if summary.first is not None:
            builder.reveal("op", summary.first)
        self.extend_tables(builder)
        ops, pairs = self.run.ops, sorted(self.pairs.items())
        errors = [(op, c.gap.error) for op, c in pairs if c.gap.error is not None]
        # Each bar is the largest error of its stretch, so that no peak falls between two bars.
        stride = len(errors) // MOST_POINTS + 1
        stretches = (errors[at : at + stride] for at in range(0, len(errors), stride))
        document.line_shapes = []
        document.depth = [
            DepthPoint("op", op, self.run.path_of(ops[op]) or ops[op].name, to_real(error))
            for op, error in (max(each, key=lambda point: point[1]) for each in stretches)
        ]

    def extend_tables(self, builder: TableBuilder) -> None:
        parting = self.outcome.parting
        for node in builder.tables.nodes.values():
            node.error = to_real(self._node_error(node))
        for index, row in builder.tables.ops.items():
            gradient, extra = self.gradients.get(index), self.extras.get(index)
            pair = self.pairs.get(index) or gradient
            if parting and parting.a and parting.a.index == index and parting.reason != "gradient":
                pair = parting
            if pair:
                row.diff = OpDiff(
                    other=pair.b and pair.b.name,
                    site=builder.sources.site(source_of(pair.b.stack)) if pair.b else None,
                    reason=pair.reason or (gradient.reason if gradient else None),
                    message=pair.message if pair.reason or not gradient else gradient.message,
                    basis=pair.gap.basis,
                    error=to_real(pair.gap.error),
                    grad_error=to_real(gradient.gap.error) if gradient else None,
                    extra=extra and _side(builder, self.other, extra),
                )

    def _node_error(self, node: NodeView) -> float | None:
        """The largest among the outputs that its box shows. With none, the largest inside it."""
        errors = [self._value_error(self.run.value(index)) for index in node.outputs]
        if not errors:
            inside = map(self.pairs.get, range(node.ops.start, node.ops.end))
            errors = [each.gap.error for each in inside if each]
        return max((error for error in errors if error is not None), default=None)

    def _value_error(self, value: ValueRecord) -> float | None:
        pair = None if value.producer is None else self.pairs.get(value.producer)
        if not (pair and pair.a):
            return None
        # A pair's error is the largest among its results, and a box may hand on only one of them.
        if pair.b and pair.gap.error and len(pair.a.outputs) > 1 and is_one_op(pair.a, pair.b):
            results = dict(zip(pair.a.outputs, pair.b.outputs, strict=False))
            own = measure(value, results[value], 0, 0).error if value in results else None
            return pair.gap.error if own is None else min(own, pair.gap.error)
        return pair.gap.error

    def _diff_summary(self, builder: TableBuilder) -> DiffSummary:
        outcome, parting, last = self.outcome, self.outcome.parting, self.outcome.last_agreement
        once = set(map(id, outcome.changes))
        structure = [c for c in outcome.forward if diff_text.is_structural(c) and id(c) in once]
        outputs = diff_text.outputs_sentence(outcome)
        differs = outcome.outputs.differs or bool(
            outcome.predictions and outcome.predictions.changed
        )
        summary = DiffSummary(outputs, None, outputs, differs, notes=outcome.notes)
        summary.ranking = list(map(self._entry, outcome.ranking[: diff_text.MOST_RANKED]))
        summary.structure = list(map(self._entry, structure[:MOST_STRUCTURE]))
        summary.more_structure = len(structure) - len(summary.structure)
        if parting:
            agreement = diff_text.agreement_sentence(self.run, outcome)
            if agreement:
                summary.agreement = DiffEntry(agreement, last and self._place(last))
            summary.first = self._place(parting)
            summary.parting = diff_text.parting_sentence(outcome, parting)
            summary.verdict = f"{outputs} {summary.parting}"
            sides = (self.run, parting.a), (self.other, parting.b)
            summary.sides = [_side(builder, run, op) for run, op in sides]
            if parting.events:
                summary.sides = [
                    DiffSide(title, builder.sources.site(source_of(stack)))
                    for title, stack in diff_text.places_of(self.run, self.other, parting)
                ]
            elif parting.a is None and summary.first is not None:
                summary.sides[0].title += ", so the graph marks its neighbour"
        else:
            summary.verdict = f"{outputs} There is {diff_text.agreement_text(outcome)}."
        return summary

    def _place(self, comparison: Comparison) -> int | None:
        op, _ = self._places.of(comparison)
        return op and op.index

    def _entry(self, comparison: Comparison) -> DiffEntry:
        text = diff_text.comparison_text(self.run, self.other, comparison)
        return DiffEntry(text, self._place(comparison))


def _side(builder: TableBuilder, run: Run, op: OpRecord | None) -> DiffSide:
    if op is None:
        return DiffSide("no op here", None)
    return DiffSide(diff_text.op_title(run, op), builder.sources.site(source_of(op.stack)))
