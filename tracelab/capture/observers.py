"""How features take part in a recording without the recorder knowing of them.

An observer overrides only what it needs. It must not hold the recorder, which holds it.
"""

from __future__ import annotations

from types import FrameType
from typing import Any, Protocol

from torch import Tensor

from tracelab.records import Args, Kwargs, OpRecord, ValueRecord


class OpObserver:
    """Sees each recorded op. An exception from `op_ended` reaches the traced code."""

    def value_of(self, obj: Any) -> ValueRecord | None:
        """The Value that an argument stands for, although it is no tensor."""
        return None

    def for_torch(self, arguments: Any) -> Any:
        """The arguments to hand to torch in place of these."""
        return arguments

    def op_ended(self, op: OpRecord, frame: FrameType) -> None:
        """Called once the op has run and its outputs are recorded. `frame` made the call."""

    def backward_ended(self, frame: FrameType) -> None:
        """Called when a backward pass of the traced code has returned, inside `frame`."""

    def recording_ended(self) -> None:
        """Called once, however the traced code ended."""


class Editor(Protocol):
    """Changes what the recorded code computes. Only a rerun has one."""

    def before_op(self, args: Args, kwargs: Kwargs, frame: FrameType) -> tuple[Args, Kwargs]:
        """The arguments that the op should get."""

    def after_op(self, op: OpRecord, result: Any, written: list[Tensor], frame: FrameType) -> Any:
        """The result that the code should get."""
