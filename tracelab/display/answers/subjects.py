"""The tensor that a request is about: a value, a module's output, or attention weights."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from tracelab.differ.alignment import partners
from tracelab.display.answers import tensor_window
from tracelab.display.answers.expressions import expression_for, variable_for
from tracelab.facts.describe import short_name
from tracelab.facts.sequences.attentions import is_fused, shape_of_weights
from tracelab.facts.sequences.fused import attention_of
from tracelab.records import CallRecord, OpRecord, Run, ValueRecord
from tracelab.rerun.edits import Addresses, Edit, Replacement, is_made_in
from tracelab.storage.schema.protocol import SubjectRow
from tracelab.storage.view.attention import shown_shape


class ViewedTensor(NamedTuple):
    """It is read, named and edited here alone, so that an edit changes what the viewer shows."""

    run: Run
    value: ValueRecord
    call: CallRecord | None = None  # It returns the value, and an edit is for its users alone.
    attention: tuple[OpRecord, ...] = ()  # Their weights stand in for the value.

    @staticmethod
    def of(run: Run, row: SubjectRow) -> ViewedTensor:
        call = None if row.call is None else run.calls[row.call]
        ops = tuple(run.ops[index] for index in row.attention)
        return ViewedTensor(run, ops[0].outputs[0] if ops else run.value(row.value), call, ops)

    @property
    def is_derived(self) -> bool:
        return any(map(is_fused, self.attention))

    @property
    def other_shape(self) -> tuple[int, ...] | None:
        """The shape in which it shows, if the code has the heads merged with another axis."""
        if not self.attention:
            return None
        shape = shown_shape(self.run, self.attention[0])
        return None if shape == shape_of_weights(self.attention[0]) else tuple(shape)

    @property
    def name(self) -> str:
        if self.attention:
            op = self.attention[0]
            return f"{self.run.path_of(op) or op.name} attention weights"
        return (self.call and self.call.module.path) or short_name(self.run, self.value)

    def tensor(self) -> Tensor:
        """Raises ValueError if it was not kept."""
        if len(self.attention) > 1:
            heads = [head.tensor() for head in self._heads()]
            return torch.stack(heads, max(heads[0].dim() - 2, 0))
        if self.is_derived:
            return attention_of(self.attention[0]).weights.to(self.value.dtype)
        tensor = tensor_window.readable(self.value)
        return tensor.reshape(shape) if (shape := self.other_shape) else tensor

    def expression(self, trace: object) -> str:
        """Python that gives the tensor."""
        if len(self.attention) > 1:
            heads = ", ".join(head.expression(trace) for head in self._heads())
            dim = max(len(shape_of_weights(self.attention[0])) - 2, 0)
            return f"torch.stack([{heads}], {dim})"
        if self.is_derived:
            return f"{self.target(trace)}()"
        text = f"{expression_for(trace, self.run, self.value)}.tensor"
        return f"{text}.reshape{shape}" if (shape := self.other_shape) else text

    def target(self, trace: object) -> str:
        """Python that gives the key for `rerun`."""
        if self.is_derived:
            return f"{variable_for(trace)}.ops[{self.attention[0].index}].attention"
        if self.call and self.call.outputs.index(self.value) == 0:
            return f"{variable_for(trace)}.calls[{self.call.index}]"
        return expression_for(trace, self.run, self.value)

    def edit(self, addresses: Addresses, replacement: Replacement) -> Edit:
        """What `rerun` makes of `target`. Raises ValueError where that would."""
        if len(self.attention) > 1:
            raise ValueError("Each of these heads is a tensor of its own. Click a cell of one.")
        if self.is_derived:
            return addresses.edit_of_weights(self.attention[0], replacement)
        if not self.call:
            return addresses.edit(self.value, replacement)
        if self.call.outputs.index(self.value) and not is_made_in(self.call, self.value):
            raise ValueError(f"{self.name} only passes this on. Edit it where it is made.")
        if self.call.outputs.index(self.value):
            return addresses.edit(self.value, replacement)
        return addresses.edit_of_call(self.call, replacement)

    def partner(self, other: Run) -> ViewedTensor:
        """What another run has in its place. Raises ValueError if it has nothing of that shape."""
        (value,) = partners(self.run, other, [self.value])
        op = other.producer(value) if self.attention else None
        if op and shown_shape(other, op) != shown_shape(self.run, self.attention[0]):
            raise ValueError("The other trace has attention weights of another shape.")
        return ViewedTensor(other, value, None, (op,) if op else ())

    def _heads(self) -> list[ViewedTensor]:
        return [ViewedTensor(self.run, op.outputs[0], None, (op,)) for op in self.attention]
