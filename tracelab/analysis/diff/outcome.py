"""What a comparison of two runs comes to, whichever way their ops were paired."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from tracelab.analysis.diff.gaps import Gap
from tracelab.records import OpRecord, Run, ValueRecord


class Comparison(NamedTuple):
    """An op of each run. One is None where the other has no partner."""

    a: OpRecord | None
    b: OpRecord | None
    reason: str | None  # None where the two agree.
    message: str
    gap: Gap


@dataclass
class Outcome:
    forward: list[Comparison]
    backward: list[Comparison]  # In the order of the backward pass.
    outputs: Gap
    parting: Comparison | None  # Where the numbers first differ.
    last_agreement: Comparison | None  # Before that.
    # Between two precisions: the ops that add more error than round-off explains, worst first.
    ranking: list[Comparison] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # What the answer does not cover.


def results_of(run: Run) -> list[ValueRecord]:
    """What a run is judged by. A block of code may return nothing but its losses."""
    return run.losses if run.losses and not run.signature else run.outputs
