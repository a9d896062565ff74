"""Time, memory and arithmetic, for any stretch of ops."""

from __future__ import annotations

from itertools import accumulate
from typing import NamedTuple

from tracelab.ops.flops import flops_of
from tracelab.records import OpRecord, Run


class Cost(NamedTuple):
    """What some ops took in the forward pass."""

    seconds: float
    bytes: int
    flops: int


def new_bytes(op: OpRecord) -> int:
    """The memory that the op's results take. A view or an in-place result takes none."""
    new = (value for value in op.outputs if value.storage == value.index)
    return sum(value.numel * getattr(value.dtype, "itemsize", 0) for value in new)


class RunningCosts:
    """Sums over a run's ops, from which the cost of any stretch is one subtraction."""

    def __init__(self, run: Run) -> None:
        self._seconds = [0.0, *accumulate(op.seconds for op in run.ops)]
        self._bytes = [0, *accumulate(map(new_bytes, run.ops))]
        self._flops = [0, *accumulate(map(flops_of, run.ops))]

    def between(self, ops: range) -> Cost:
        return Cost(
            self._seconds[ops.stop] - self._seconds[ops.start],
            self._bytes[ops.stop] - self._bytes[ops.start],
            self._flops[ops.stop] - self._flops[ops.start],
        )
