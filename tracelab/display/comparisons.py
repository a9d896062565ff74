"""A diff, laid over the first run's graph."""

from __future__ import annotations

import math
from typing import Any

from tracelab.analysis.diff import Comparison
from tracelab.display.requests import Answers
from tracelab.records import Run, source_of
from tracelab.storage.encode import Encoder
from tracelab.storage.rows import Json

_MOST_POINTS = 300


class DiffAnswers(Answers):
    def __init__(
        self,
        run: Run,
        trace: Any,
        forward: list[Comparison],
        backward: list[Comparison],
        verdict: str,
    ) -> None:
        super().__init__(run, trace)
        self.verdict = verdict
        self.gradients = {c.a.index: c for c in backward if c.a}
        self.pairs: dict[int, Comparison] = {}
        extra: Comparison | None = None
        for (
            comparison
        ) in forward:  # An op that only the second run has shows at the next of the first.
            if comparison.a is None:
                extra = extra or comparison
            else:
                self.pairs[comparison.a.index] = extra or comparison
                extra = None
        if extra and run.ops:
            self.pairs[len(run.ops) - 1] = extra
        changed = [op for op, c in self.pairs.items() if c.reason]
        self.first = next(
            iter(changed or [op for op, c in self.gradients.items() if c.reason]), None
        )

    def extend(self, encoder: Encoder) -> Json:
        if self.first is not None:
            encoder.reveal(op=self.first)
        measured = [(op, c.gap.error) for op, c in self.pairs.items() if c.gap.error is not None]
        for node in encoder.tables["nodes"].values():
            inside = (self.pairs.get(op) for op in range(*node["ops"]))
            errors = [c.gap.error for c in inside if c and c.gap.error is not None]
            node["error"] = _number(max(errors, default=None))
        for index, row in encoder.tables["ops"].items():
            if pair := self.pairs.get(index):
                gradient = self.gradients.get(index)
                row["diff"] = {
                    "other": pair.b and pair.b.name,
                    "site": encoder.site(source_of(pair.b.stack)) if pair.b else None,
                    "reason": pair.reason or (gradient and gradient.reason),
                    "message": pair.message if pair.reason or not gradient else gradient.message,
                    "basis": pair.gap.basis,
                    "error": _number(pair.gap.error),
                    "grad_error": _number(gradient.gap.error) if gradient else None,
                }
        names = self.run.ops
        points = measured[:: len(measured) // _MOST_POINTS + 1]
        depth = [
            ["op", op, self.run.path_of(names[op]) or names[op].name, _number(e)]
            for op, e in points
        ]
        return {"diff": {"verdict": self.verdict, "first": self.first}, "depth": depth}


def _number(number: float | None) -> Json:
    return number if number is None or math.isfinite(number) else str(number)
