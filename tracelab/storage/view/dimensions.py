"""The axes of values as the explorer shows them."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec import structs

from tracelab.facts.axes import axes_of
from tracelab.facts.axes.labels import labelled_axis
from tracelab.facts.axes.text import short_label
from tracelab.facts.sequences.fused import weights_shape
from tracelab.ops import Tag, has_tag, operand
from tracelab.records import Dimension, OpRecord, Run, ValueRecord
from tracelab.storage.schema.view import DimensionView


class DimensionViews:
    """Fills the table of one document or piece. `numbers` is shared by all pieces of a view."""

    def __init__(
        self, run: Run, numbers: dict[object, int], table: dict[int, DimensionView]
    ) -> None:
        self._axes, self._labels = axes_of(run), labelled_axis(run)
        self._numbers, self._table = numbers, table
        self._known: dict[object, tuple[int, ...]] = {}

    def of(self, value: ValueRecord) -> tuple[int, ...]:
        dimensions, labels = self._axes.named(value), self._labels.along(value)
        if (known := self._known.get(key := (dimensions, *labels))) is None:
            known = self._known[key] = tuple(map(self.number, dimensions, labels))
        return known

    def of_attention(self, op: OpRecord) -> tuple[int, ...]:
        """Those of the weights that can be derived from a fused op."""
        query = operand(op, "query" if has_tag(op, Tag.ATTENTION) else "input")
        if not query or not weights_shape(op):
            return ()
        heads = [self.number(Dimension("heads"), None)] if has_tag(op, Tag.FUSED) else []
        keys = self.of(operand(op, "key") or query)[-2]
        return *self.of(op.outputs[0])[:-2], *heads, self.of(query)[-2], keys

    def number(self, dimension: Dimension, labels: range | None) -> int:
        row = DimensionView(
            dimension.role,
            dimension.name,
            short_label(dimension),
            tuple(_families(dimension)),
            labels.start if labels else None,
        )
        number = self._numbers.setdefault(structs.astuple(row), len(self._numbers))
        self._table[number] = row
        return number


def _families(dimension: Dimension) -> Iterable[int]:
    """A reshape leaves axes of size 1 with a neighbour. Of those, only a batch is part of it."""
    counted = [each for each in dimension.factors if each.size > 1 or each.role == "batch"]
    return dict.fromkeys(each.family for each in counted or dimension.factors)
