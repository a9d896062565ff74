"""Between two precisions: which ops add more error than round-off explains."""

from __future__ import annotations

import math
from collections.abc import Iterable

from tracelab.differ.likeness import only_copies
from tracelab.differ.outcome import Comparison
from tracelab.facts.describe import dtype_text
from tracelab.ops import data_inputs
from tracelab.records import Run, ValueRecord

# The distance from 1 to the next number.
EPSILONS = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "float32": 2.0**-23, "float64": 2.0**-52}
EPSILONS |= {"complex64": EPSILONS["float32"], "complex128": EPSILONS["float64"]}
_USUAL_GAIN = 2  # A sound op hands on its inputs' error, and may about double it.


def coarsest(values: Iterable[ValueRecord]) -> float:
    """The epsilon of the coarsest dtype among these values. It is 0 for integers."""
    return max(
        (EPSILONS.get(dtype_text(each), 0.0) for each in {v.dtype for v in values}), default=0
    )


def mixed_epsilon(a: Run, b: Run) -> float | None:
    """That of the coarser run. None if both have the same precision."""
    epsilons = [
        coarsest(v for op in run.ops if not only_copies(op) for v in op.outputs) for run in (a, b)
    ]
    return None if epsilons[0] == epsilons[1] else max(epsilons)


def rank(a: Run, b: Run, pairs: list[Comparison]) -> list[Comparison]:
    """Each gets the error that it adds as its own. Empty if the runs have the same precision."""
    if (epsilon := mixed_epsilon(a, b)) is None:
        return []
    by_op = {each.a.index: each for each in pairs if each.a and each.gap.basis == "tensors"}
    errors: dict[ValueRecord, float] = {}
    ranked = []
    for op in a.ops:
        error = incoming = max((errors.get(each, 0.0) for each in data_inputs(op)), default=0.0)
        if (pair := by_op.get(op.index)) and pair.gap.error is not None:
            error, explained = pair.gap.error, _USUAL_GAIN * incoming + epsilon / 2
            if error > explained:
                message = f"its inputs are off by {incoming:.2g}, and its result by {error:.2g}"
                if error == math.inf:
                    message = "only one of them gives NaN or inf"
                gap = pair.gap._replace(differs=True, error=error - explained)
                ranked.append(Comparison(pair.a, pair.b, "precision", message, gap))
        errors.update(dict.fromkeys(op.outputs, error))
    return sorted(ranked, key=lambda each: -(each.gap.error or 0))
