"""What all experiments share: the recorded ops run again, on the kept tensors.

None of the user's code runs, and the model's own tensors are never written to or given a gradient.
So no hook, buffer or other rank can notice.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from tracelab.capture.patching.undo import Undo
from tracelab.capture.repeat.conditions import GRAD, entered
from tracelab.capture.state.keeper import devices_in_use, random_state
from tracelab.checks.experiments.stand_ins import function_for
from tracelab.errors import message_of
from tracelab.facts.dataflow import Dataflow
from tracelab.facts.describe import absence_of, value_text
from tracelab.facts.numbers import dense
from tracelab.ops import Kind, Tag, has_tag, is_draw, is_local_torch, spec_of
from tracelab.records import OpRecord, ValueRecord, one_line
from tracelab.rerun.interpreter import CannotRepeat, RunInterpreter


def is_sealed(op: OpRecord) -> bool:
    """Whether to run it again would run the user's own code, or call another process."""
    return bool(op.opaque) or not is_local_torch(op.qualified)


def is_repeatable(flow: Dataflow, value: ValueRecord) -> bool:
    """Whether it is the result of an op that can run again. Random numbers stay as they were."""
    op = flow.producer(value)
    if op is None or op.func is None or op.opaque == "numpy" or flow.event_of(op):
        return False
    return value.same_as is not None or (value.role == "result" and not is_draw(op))


class Repetition(RunInterpreter):
    """Runs `ops` with dropout off. What they do not make is loaded from the trace."""

    has_graph = False

    def __init__(self, flow: Dataflow, ops: list[OpRecord]) -> None:
        super().__init__(flow.run)
        self.flow, self.ops = flow, ops
        self._last_writes = {storage: op.index for op in ops for storage in op.writes}

    def outcome(self, value: ValueRecord) -> Tensor | None:
        """What a value came to. None if these ops did not need it, or have since written to it."""
        tensor = self.results.get(value)
        is_gone = self._last_writes.get(value.storage, -1) > (value.producer or 0)
        return tensor.detach() if isinstance(tensor, Tensor) and not is_gone else None

    def load(self, value: ValueRecord) -> Any:
        """The exact numbers do not matter, so a later version of a weight or a new draw will do."""
        tensor, run, op = dense(value), self.run, self.flow.producer(value)
        if value.role == "number":
            return super().load(value)
        if tensor is None and value.role in ("parameter", "buffer"):
            versions = (v for v in reversed(run.values) if v.storage == value.storage)
            alike = (dense(version) for version in versions if version.shape == value.shape)
            tensor = next((each for each in alike if each is not None), None)
        elif op and op.func and not op.writes and not is_sealed(op) and len(op.outputs) == 1:
            # An embedding is made anew, so that it fits the version of its table that is left.
            if (tensor is None and is_draw(op)) or has_tag(op, Tag.EMBEDDING):
                tensor = _call(op, *self.fetch_all((op.args, op.kwargs or {})))
        if tensor is None:
            why = absence_of(value) or "It is no plain tensor."
            raise CannotRepeat(f"{value_text(run, value)} is missing. {why.rstrip('.')}")
        is_exposed = value.storage in self._last_writes or tensor.is_inference()
        return tensor.detach().to(value.device, copy=is_exposed)

    def call(self, op: OpRecord, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        first = op.outputs[0]
        if spec_of(op).kind is Kind.FLAG:
            return None
        if first.same_as:
            return self.fetch(next(v for v in op.inputs if v.original is first.original))
        if is_sealed(op):
            results = [self._bridged(op, value) for value in op.outputs if value.earlier is None]
            return results[0] if op.unpacked is None and results else results
        with entered(self.modes_of(op) | {GRAD: self.has_graph}):
            return _call(op, args, kwargs)

    def _bridged(self, op: OpRecord, made: ValueRecord) -> Tensor:
        """The result that was recorded, as if it came from each operand without any mixing.

        The leading axes that an operand shares with the result count as the same ones.
        """
        result: Tensor = self.load(made) if dense(made) is not None else _blank(made)
        for given in map(self.fetch, op.inputs if result.is_floating_point() else ()):
            if isinstance(given, Tensor) and given.requires_grad:
                pairs = zip(given.shape, result.shape, strict=False)
                shared = [size for size, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
                # Equal factors would cancel in a norm before the op.
                factors = _noise(given.shape).to(given)
                zeros = ((given - given.detach()) * factors).reshape(*shared, -1)
                if shared or given.numel() == 1:
                    ones = [1] * (result.dim() - len(shared))
                    result = result + zeros.sum(-1).view([*shared, *ones]).to(result.dtype)
        return result


def _call(op: OpRecord, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Only an op that may draw has the generators rewound, since other threads draw from them."""
    function, undo = function_for(op), Undo()
    if function is op.func and has_tag(op, Tag.MAY_DRAW):
        for part in random_state(devices_in_use(), [*args, *kwargs.values()]):
            undo.push(part.restore)
    return undo.after(lambda: function(*args, **kwargs))


def _blank(value: ValueRecord) -> Tensor:
    """Any numbers will do for a result of floats that the trace no longer has."""
    if not value.dtype.is_floating_point or None in value.shape:
        raise CannotRepeat(f"a result of indices is missing. {str(absence_of(value)).rstrip('.')}")
    return _noise([size or 0 for size in value.shape]).to(value.device, value.dtype)


def _noise(shape: Sequence[int]) -> Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(0), device="cpu")


@contextmanager
def errors_as_cannot_repeat(what: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
        said = one_line(message_of(error), 160).rstrip(".")
        raise CannotRepeat(f"tracelab could not {what}: {said}") from None
