"""Compares two runs of much the same code, op by op."""

from __future__ import annotations

from itertools import starmap, takewhile, zip_longest

from tracelab.analysis.describe import argument_text, dtype_text, role_and_name, shape_text
from tracelab.analysis.diff.alignment import align
from tracelab.analysis.diff.gaps import (
    TOLERANCES,
    UNMEASURED,
    Gap,
    size_text,
    stats_gap,
    tensor_gap,
    widest,
)
from tracelab.analysis.diff.outcome import Comparison, Outcome, results_of
from tracelab.analysis.diff.ranking import mixed_epsilon, rank
from tracelab.ops import Tag, has_tag
from tracelab.records import OpRecord, Run, ValueRecord
from tracelab.tensors.snapshots import prepare_stats
from tracelab.tensors.stats import flat_elements

_LEAVES = ("input", "parameter", "buffer")
_ONLY_STATISTICS = (
    "Some tensors were not kept, so only their statistics were compared. Those miss a change of "
    "order, so this answer may be wrong. For a true one, trace both runs with keep='all'."
)
_LITTLE_IN_COMMON = (
    'The runs have few ops in common. To pair them by their numbers, use match="values".'
)


def compare_structure(a: Run, b: Run, rtol: float | None, atol: float | None) -> Outcome:
    comparer = _Comparer(a, b, rtol, atol)
    forward, backward = comparer.compare()
    paired = [each for each in forward if each.a and each.b and _same_op(each.a, each.b)]
    outputs, ranking = comparer.compare_outputs(), rank(a, b, paired)
    is_same_code = all(each.reason != "op" or each.gap is not UNMEASURED for each in forward)
    unequal = [c for c in paired if c.reason and (c.gap.differs or c.reason == "op")]
    unequal += [c for c in backward if c.reason]
    if (epsilon := mixed_epsilon(a, b)) and rtol is None and atol is None:
        # Every op differs then, and only the size of the difference says something.
        outputs = outputs._replace(
            differs=outputs.differs and not (outputs.error or 1) < 4 * epsilon
        )
        unequal = ranking or unequal if outputs.differs else []
    elif not is_same_code and not outputs.differs and outputs.error is not None:
        # Where the code differs, ops with one name need not be the same step.
        unequal = [c for c in unequal if c.reason == "parameter"]
    parting = unequal[0] if unequal else None
    before = takewhile(lambda c: c.a is not parting.a, paired) if parting else ()
    agreeing = [each for each in before if each.gap.error is not None and not each.gap.differs]
    last = agreeing[-1] if agreeing else None
    outcome = Outcome(forward, backward, outputs, parting, last, ranking)
    if any(each.gap.basis == "statistics" for each in paired):
        outcome.notes.append(_ONLY_STATISTICS)
    if not is_same_code and len(paired) < 0.9 * len(forward):
        outcome.notes.append(_LITTLE_IN_COMMON)
    return outcome


def first_difference(a: Run, b: Run, end: int | None) -> Comparison | None:
    """Between two runs that should be the same op for op, up to the index `end`."""
    comparer = _Comparer(a, b, None, None)
    pairs = zip_longest(a.ops[:end], b.ops[:end])
    return next((c for c in starmap(comparer.compare_ops, pairs) if c.reason), None)


class _Comparer:
    def __init__(self, a: Run, b: Run, rtol: float | None, atol: float | None) -> None:
        self.a, self.b = a, b
        self.rtol, self.atol = rtol, atol
        self._garbage = _uninitialised(a) | _uninitialised(b)
        self._gaps: dict[tuple[ValueRecord, ValueRecord], Gap] = {}

    def compare(self) -> tuple[list[Comparison], list[Comparison]]:
        """Each pair of ops in the forward pass, and each pair with gradients, in backward order."""
        pairs = align(self.a, self.b)
        forward = [self.compare_ops(a, b) for a, b in pairs]
        backward = (self._backward(a, b) for a, b in reversed(pairs) if a and b and _same_op(a, b))
        return forward, [comparison for comparison in backward if comparison]

    def compare_outputs(self) -> Gap:
        pairs = zip(results_of(self.a), results_of(self.b), strict=False)
        return widest([self._gap(x, y) for x, y in pairs])

    def compare_ops(self, a: OpRecord | None, b: OpRecord | None) -> Comparison:
        if not (a and b and _same_op(a, b)):
            names = [op.name if op else "nothing" for op in (a, b)]
            return Comparison(
                a, b, "op", "the first runs {}, and the second {}".format(*names), UNMEASURED
            )
        outputs = list(zip(a.outputs, b.outputs, strict=False))
        gap = widest([self._gap(x, y) for x, y in outputs])
        if bool(a.error) != bool(b.error):
            return Comparison(a, b, "op", f"only one of them raised {a.error or b.error}", gap)
        for x, y in outputs:
            if tuple(x.shape) != tuple(y.shape):
                return Comparison(
                    a, b, "shape", f"{shape_text(x.shape)} against {shape_text(y.shape)}", gap
                )
            if str(x.dtype) != str(y.dtype):
                return Comparison(
                    a, b, "dtype", f"{dtype_text(x.dtype)} against {dtype_text(y.dtype)}", gap
                )
        settings = _settings(self.a, a), _settings(self.b, b)
        unlike = (
            ""
            if settings[0] == settings[1]
            else "the arguments are ({}) and ({})".format(*settings)
        )
        if not gap.differs:
            return Comparison(a, b, "op" if unlike and gap.error is None else None, unlike, gap)
        for x, y in zip(a.inputs, b.inputs, strict=False):
            is_lost = any(v.contents and v.contents.absence() and not v.stats for v in (x, y))
            if x.role in _LEAVES and (is_lost or self._gap(x, y).differs):
                reason = "input" if x.role == "input" else "parameter"
                return Comparison(
                    a, b, reason, f"the {role_and_name(x)} differs, {size_text(gap)}", gap
                )
        return Comparison(
            a,
            b,
            "value",
            ", ".join(filter(None, [unlike or "the results differ", size_text(gap)])),
            gap,
        )

    def _backward(self, a: OpRecord, b: OpRecord) -> Comparison | None:
        leaves = [(x, y) for x, y in zip(a.inputs, b.inputs, strict=False) if x.role in _LEAVES]
        pass_a, pass_b = self.a.gradients.pass_of_op(a.index), self.b.gradients.pass_of_op(b.index)
        pairs = [
            (self.a.grad(x, pass_a), self.b.grad(y, pass_b))
            for x, y in [*zip(a.outputs, b.outputs, strict=False), *leaves]
        ]
        if not (self.a.gradients.kind and self.b.gradients.kind and any(x or y for x, y in pairs)):
            return None
        gap = widest([self._gap(x, y) for x, y in pairs if x and y])
        if any(bool(x) != bool(y) for x, y in pairs):
            return Comparison(a, b, "gradient", "only one of them has a gradient", gap)
        return Comparison(
            a,
            b,
            "gradient" if gap.differs else None,
            f"the gradients differ, {size_text(gap)}",
            gap,
        )

    def _gap(self, x: ValueRecord, y: ValueRecord) -> Gap:
        if (x, y) not in self._gaps:
            self._gaps[x, y] = self._measure(x, y)
        return self._gaps[x, y]

    def _measure(self, x: ValueRecord, y: ValueRecord) -> Gap:
        if tuple(x.shape) != tuple(y.shape):
            return Gap(True, None, "shapes")
        if x in self._garbage or y in self._garbage:
            return UNMEASURED
        defaults = [TOLERANCES.get(dtype_text(value.dtype), (0, 0)) for value in (x, y)]
        rtol = max(d[0] for d in defaults) if self.rtol is None else self.rtol
        atol = max(d[1] for d in defaults) if self.atol is None else self.atol
        first, second = flat_elements(x.tensor), flat_elements(y.tensor)
        if first is not None and second is not None and len(first) == len(second):
            return tensor_gap(first, second, rtol, atol)
        prepare_stats([x, y])
        if x.stats and y.stats:
            return stats_gap(x.stats, y.stats, x.numel, rtol, atol)
        return UNMEASURED


def _uninitialised(run: Run) -> set[ValueRecord]:
    """What `torch.empty` makes holds anything, up to the last write to it."""
    makers = [op for op in run.ops if has_tag(op, Tag.UNINITIALISED)]
    filled_at = {value.storage: op.index + 1 for op in makers for value in op.outputs}
    for op in run.ops:
        for storage in filled_at.keys() & op.writes:
            filled_at[storage] = max(op.index, filled_at[storage])
    return {v for v in run.values if (v.producer or 0) < filled_at.get(v.storage, 0)}


def _same_op(a: OpRecord, b: OpRecord) -> bool:
    return a.name.rstrip("_") == b.name.rstrip("_")


def _settings(run: Run, op: OpRecord) -> str:
    def text(item: object) -> str:
        if isinstance(item, list | tuple):
            return f"[{', '.join(map(text, item))}]"
        return "tensor" if isinstance(item, ValueRecord) else argument_text(run, item)

    named = [f"{key}={text(item)}" for key, item in (op.kwargs or {}).items() if key != "inplace"]
    return ", ".join([*map(text, op.args), *named])
