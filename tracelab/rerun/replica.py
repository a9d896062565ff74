"""Runs recorded ops again on the kept tensors, to see where a gradient flows.

None of the user's code runs, and the model's own tensors are never written to or given a gradient.
So no hook, buffer or other rank can notice.
"""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tracelab.capture.state.keeper import State
from tracelab.capture.undo import Undo
from tracelab.facts.dataflow import Dataflow
from tracelab.facts.describe import is_float, op_text, value_text
from tracelab.facts.sequences import dense
from tracelab.ops import Kind, Tag, has_tag, spec_of
from tracelab.records import OpRecord, ValueRecord
from tracelab.rerun.stand_ins import function_for
from tracelab.tensors.nesting import tensors_in

_ROUND_OFF = 100  # Times the dtype's epsilon. A convolution by FFT leaks about that much.


class CannotRepeat(Exception):
    """The ops cannot be run again. The message says why, to follow "because"."""


class Reach(NamedTuple):
    """Where one value's gradient is not zero."""

    along: list[list[int]]  # For each axis, the indices at which any element has a gradient.
    cells: Tensor  # For the first two axes together: True or False.


class Replica:
    """The ops from `sources` to `ends`, with a graph of their own that starts at the sources."""

    def __init__(self, flow: Dataflow, sources: list[ValueRecord], ends: list[ValueRecord]) -> None:
        self.flow, self.sources = flow, sources
        self._tensors: dict[ValueRecord, Tensor] = {}
        self._largest: dict[ValueRecord, list[Tensor]] = {}
        needed = flow.upstream(
            ends, lambda op, value: op.inputs if self._is_computed(value) else ()
        )
        indices = {v.producer for v in needed if v.producer is not None and self._is_computed(v)}
        self.ops = [flow.run.ops[index] for index in sorted(indices)]
        self._written = {storage for op in self.ops for storage in op.writes}
        self._leaves = [self._kept(source).requires_grad_() for source in sources]
        for source, leaf in zip(sources, self._leaves, strict=True):
            self._bind(source, leaf.clone())
        for op in self.ops:
            self._run(op)

    def tensor(self, value: ValueRecord) -> Tensor:
        while value not in self._tensors and value.earlier is not None and self._is_computed(value):
            value = self.flow.run.values[value.earlier]  # Written in place: it is the same tensor.
        if value not in self._tensors:
            self._tensors[value] = self._kept(value)
        return self._tensors[value]

    def reach(self, end: ValueRecord, chosen: Tensor) -> dict[ValueRecord, Reach]:
        """Send a gradient back from the elements of `end` that `chosen` marks."""
        start = self.tensor(end)
        if not start.requires_grad:
            return {}
        generator = torch.Generator().manual_seed(0)
        # Equal numbers would cancel in a softmax or a norm.
        first = torch.zeros(start.shape, device="cpu")
        chosen = chosen.expand(start.shape)
        first[chosen] = torch.randn(int(chosen.sum()), generator=generator, device="cpu")
        torch.autograd.grad(
            start, self._leaves, first.to(start), retain_graph=True, allow_unused=True
        )
        largest, self._largest = self._largest, {}
        return {value: _reach(value, *parts) for value, parts in largest.items()}

    def close(self) -> None:
        """The hooks refer back to this object through the graph."""
        self._tensors, self._leaves = {}, []

    def _is_computed(self, value: ValueRecord) -> bool:
        """Indices, masks and random numbers stay as they were, so every shape does too."""
        op = self.flow.producer(value)
        if op is None or op.func is None or self.flow.event_of(op):
            return False
        is_drawn = has_tag(op, Tag.RANDOM) and not has_tag(op, Tag.DROPOUT)
        if value in self.sources or value.role != "result" or is_drawn:
            return value.same_as is not None and value not in self.sources
        return (bool(op.inputs) and is_float(value)) or dense(value) is None

    def _kept(self, value: ValueRecord) -> Tensor:
        """What depends on what does not turn on the exact numbers, so a stand-in will do."""
        tensor, run, op = dense(value), self.flow.run, self.flow.producer(value)
        if tensor is None and value.role in ("parameter", "buffer"):
            versions = (
                v
                for v in reversed(run.values)
                if v.storage == value.storage and v.shape == value.shape
            )
            tensor = next((each for each in map(dense, versions) if each is not None), None)
        elif tensor is None and op and op.func and has_tag(op, Tag.EMBEDDING) and not op.writes:
            tensor = op.func(*self._argument(op.args), **self._argument(op.kwargs or {}))
        if tensor is None:
            why = (value.contents and value.contents.absence()) or "It is no plain tensor."
            raise CannotRepeat(f"{value_text(run, value)} is missing. {why.rstrip('.')}")
        is_exposed = value.storage in self._written or tensor.is_inference()
        return tensor.detach().to(value.device, copy=is_exposed)

    def _run(self, op: OpRecord) -> None:
        args, kwargs = self._argument(op.args), self._argument(op.kwargs or {})
        fresh = [value for value in op.outputs if value.earlier is None]
        if spec_of(op).kind is Kind.FLAG or (fresh and fresh[0].same_as):
            results = [
                self.tensor(op.inputs[0] if not fresh[0].same_as else self._given(op, fresh[0]))
            ]
        elif (
            op.opaque
            or not op.qualified.startswith(("torch.", "aten."))
            or "distributed" in op.qualified
        ):
            results = [self._straight_through(op)]
        else:
            with torch.autocast(*op.autocast) if op.autocast else nullcontext():
                undo = Undo()
                if not spec_of(op).name or has_tag(op, Tag.RECURRENT):  # It may draw numbers.
                    undo.push(State().restore)
                returned = tensors_in(undo.after(partial(function_for(op), *args, **kwargs)))
            written = [
                self.tensor(self.flow.run.values[v.earlier])
                for v in op.outputs
                if v.earlier is not None and v.role == "result"
            ]
            results = [each for each in returned if not any(each is other for other in written)]
        for value, result in zip(fresh, results, strict=False):
            if self._is_computed(value):
                self._bind(value, result)
        for value in op.outputs[:1]:
            if value.earlier is not None and value.role == "result":
                self._bind(value, self.tensor(value))

    def _given(self, op: OpRecord, alias: ValueRecord) -> ValueRecord:
        return next(value for value in op.inputs if value.original is alias.original)

    def _straight_through(self, op: OpRecord) -> Tensor:
        """The user's own code must not run. An op of one tensor is taken to work in its place."""
        if len(op.inputs) != 1 or [value.shape for value in op.outputs] != [op.inputs[0].shape]:
            raise CannotRepeat(f"they would have to run {op_text(self.flow.run, op)} again")
        given = self.tensor(op.inputs[0])
        return self._kept(op.outputs[0]) + (given - given.detach())

    def _argument(self, item: Any) -> Any:
        if isinstance(item, ValueRecord):
            op = self.flow.producer(item)
            return op.result if op and item.role == "number" else self.tensor(item)
        if type(item) in (list, tuple):
            return type(item)(map(self._argument, item))
        if isinstance(item, slice):
            return slice(*self._argument([item.start, item.stop, item.step]))
        return {k: self._argument(v) for k, v in item.items()} if type(item) is dict else item

    def _bind(self, value: ValueRecord, tensor: Tensor) -> None:
        self._tensors[value] = tensor
        if tensor.requires_grad and tensor.numel():
            tensor.register_hook(partial(self._note, value))

    def _note(self, value: ValueRecord, grad: Tensor | None) -> None:
        """Only the largest size along each axis is kept, so that memory stays that of one pass."""
        if grad is None or grad.layout != torch.strided:
            return
        size, axes = grad.abs().nan_to_num(0, 0), range(grad.dim())
        cells = size.flatten(2).amax(2) if grad.dim() > 2 else size
        along = [
            size.amax([a for a in axes if a != axis]) if grad.dim() > 1 else size for axis in axes
        ]
        self._largest[value] = [cells, *along]


def _reach(value: ValueRecord, cells: Tensor, *along: Tensor) -> Reach:
    floor = cells.max() * min(_ROUND_OFF * torch.finfo(cells.dtype).eps, 0.02)
    return Reach(
        [(each > floor).nonzero().flatten().tolist() for each in along], (cells > floor).cpu()
    )
