"""What a profile measured of one step: its memory and its time."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from tracelab.records.source import Site, SourceRange

UNNAMED = "an object that no variable leads to"
Phase: TypeAlias = Literal["loader", "forward", "backward", "update", "other"]
CallCounts: TypeAlias = Counter[tuple[Site | None, str]]  # Of one step, by an op's place and name.
BlockKind: TypeAlias = Literal[
    "weight",
    "buffer",
    "gradient",
    "optimizer state",
    "saved for backward",
    "gradient in flight",
    "held by a name",
    "argument of the running op",
    "result of the running op",
    "unseen",
]


@dataclass(frozen=True, slots=True)
class BlockRecord:
    """One allocation that is alive at the peak."""

    bytes: int
    kind: BlockKind
    holder: str
    """The variable that leads to it, or the op that needs it."""
    source: SourceRange | None = None
    """The expression that made it. None for a block from before the step."""
    op: int | None = None
    module: str | None = None
    """The path of the module that made it."""


@dataclass(frozen=True, slots=True)
class MemoryPoint:
    """The highest level of memory in one op, or in a stretch of them."""

    phase: Phase
    bytes: dict[str, int]  # By kind.
    source: SourceRange | None = None
    op: int | None = None


@dataclass(frozen=True, slots=True)
class LeakRecord:
    """Something that is kept from step after step."""

    holder: str
    bytes: int  # For each step.
    nodes: int  # Of autograd, for each step.
    kept_bytes: int  # For a view: those of the part that the code wanted. Otherwise `bytes`.
    source: SourceRange | None  # The expression that made it.
    op: int | None
    kept_at: SourceRange | None  # The statement that keeps it.
    is_trained: bool  # Whether the step runs a backward pass.
    is_every_step: bool  # Otherwise a step added nothing, and `bytes` is for one that did.


@dataclass(frozen=True, slots=True)
class ExpressionRecord:
    """The time of one op at one place in the code, over all its calls in a step.

    A time is None if the clock stretched its phase too much. `share` is then only good for ranking.
    """

    name: str
    """That of the op. A line that takes long without any op is called "Python"."""
    source: SourceRange | None
    calls: int
    forward_seconds: float | None
    backward_seconds: float | None
    share: float
    """Its part of the step, from 0 to 1."""
    op: int | None = None  # Its first call.
    module: str | None = None


@dataclass(slots=True)
class ProfileRecord:
    """A part that was not measured is empty."""

    runs: int = 0  # How often the step ran.
    device: str = "cpu"
    is_estimate: bool = False  # No allocator reported the bytes.
    peak_bytes: int | None = None
    blocks: list[BlockRecord] = field(default_factory=list)  # The largest first.
    timeline: list[MemoryPoint] = field(default_factory=list)
    checkpointing: dict[str, int] = field(default_factory=dict)  # Bytes by module, most first.
    leaks: list[LeakRecord] = field(default_factory=list)
    seconds: float | None = None
    phases: dict[str, float] = field(default_factory=dict)
    expressions: list[ExpressionRecord] = field(default_factory=list)  # The dearest first.
    loading: list[ExpressionRecord] = field(
        default_factory=list
    )  # The dearest lines of the loader.
    calls: list[CallCounts] = field(default_factory=list)  # Of steps other than the traced one.
    remarks: list[str] = field(default_factory=list)  # What the figures leave out.
