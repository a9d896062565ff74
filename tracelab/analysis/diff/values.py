"""Compares two implementations of one model by their numbers and their dataflow, with no names."""

from __future__ import annotations

from typing import NamedTuple

import numpy

from tracelab.analysis.describe import count_text, is_float, shape_text
from tracelab.analysis.diff import numbers
from tracelab.analysis.diff.alignment import align
from tracelab.analysis.diff.gaps import Gap, size_text
from tracelab.analysis.diff.gradients import Gradients
from tracelab.analysis.diff.likeness import is_same_kind
from tracelab.analysis.diff.numbers import FAR, Distance, in_order, is_part_of, with_axes_moved
from tracelab.analysis.diff.order import Reordered
from tracelab.analysis.diff.outcome import Comparison, Outcome, results_of
from tracelab.analysis.diff.pairing import Pairing, Tolerance
from tracelab.analysis.diff.parting import Suspects, drowned_terms, find_parting
from tracelab.analysis.diff.ranking import mixed_epsilon, rank
from tracelab.analysis.diff.reasons import Reason, Reasons
from tracelab.analysis.diff.side import Match, Select, Side
from tracelab.compat.torch_internals import unobserved
from tracelab.ops import Tag, has_tag
from tracelab.records import OpRecord, Run, ValueRecord

_NO_SAME_START = (
    "The gradients were not compared, since the backward passes start from different ones. "
    "Call backward() on the same loss in both runs."
)


class _Outputs(NamedTuple):
    a: ValueRecord
    b: ValueRecord
    distance: Distance
    agree: bool


@unobserved
def compare_values(
    a: Run,
    b: Run,
    selects: tuple[Select | None, Select | None],
    rtol: float | None,
    atol: float | None,
) -> Outcome:
    """Raises ValueError if a run has no output whose numbers are there."""
    try:
        with numpy.errstate(all="ignore"):
            return _Comparer(Side(a, selects[0]), Side(b, selects[1]), rtol, atol).compare()
    finally:
        numbers.forget_sorted()


class _Comparer:
    def __init__(self, a: Side, b: Side, rtol: float | None, atol: float | None) -> None:
        self.a, self.b = a, b
        self.results = _results(a, "first"), _results(b, "second")
        self.tolerance = Tolerance.of(a, b, rtol, atol)
        self._is_same_code = False  # It is known only between two precisions.

    def compare(self) -> Outcome:
        a, b = self.a, self.b
        Pairing(b, a, self.tolerance).run()
        Pairing(a, b, self.tolerance).run()
        if mixed_epsilon(a.run, b.run):
            self._pair_by_structure()
        outputs = self._pair_outputs()
        worst = max(outputs, key=lambda each: (not each.agree, each.distance))
        is_measured = worst.distance is not FAR or _count(a, worst.a) == _count(b, worst.b)
        gap = Gap(not worst.agree, worst.distance.error if is_measured else None, "tensors")
        pairs = self._pairs()
        outcome = Outcome(pairs, [], gap, None, None, rank(a.run, b.run, pairs))
        self._add_parting(outcome, [each for each in outputs if not each.agree])
        if not outcome.parting and a.run.gradients.kind and b.run.gradients.kind and not a.select:
            gradients = Gradients(a, b, self.tolerance)
            if gradients.start_alike([(each.a, each.b) for each in outputs]):
                outcome.backward = gradients.compare()
                outcome.parting = next((c for c in outcome.backward if c.reason), None)
            else:
                outcome.notes.append(_NO_SAME_START)
        self._add_notes(outcome, len(outputs))
        return outcome

    def _pair_by_structure(self) -> None:
        """Lost precision can leave a result with no likeness. The same code still pairs it."""
        a, b = self.a, self.b
        pairs = [(p, q) for p, q in align(a.run, b.run) if p and q and p.name == q.name]
        self._is_same_code = len(pairs) > 0.8 * len(a.run.ops)
        for p, q in pairs if self._is_same_code else ():
            for x, y in zip(p.outputs, q.outputs, strict=False):
                first, second = a.numbers(x), b.numbers(y)
                if a.origin(x) is x and not a.agrees(x) and first and second and x.shape == y.shape:
                    a.matches[x] = Match(b.origin(y), in_order(first, second), agrees=False)

    def _pair_outputs(self) -> list[_Outputs]:
        """One run may return more than the other, such as a loss or a cache."""
        a, b = self.a, self.b
        firsts, seconds = (list(each) for each in self.results)
        found = []
        options = [
            self._judge(x, y) for x in firsts for y in seconds if _count(a, x) == _count(b, y)
        ]
        for pair in sorted(options, key=lambda each: each.distance):
            if pair.a in firsts and pair.b in seconds:
                firsts.remove(pair.a)
                seconds.remove(pair.b)
                found.append(pair)
        if not found:
            x, y = (max(each, key=lambda v: (is_float(v), v.numel)) for each in self.results)
            found.append(_Outputs(x, y, FAR, False))
        return found

    def _judge(self, x: ValueRecord, y: ValueRecord) -> _Outputs:
        first, second = self.a.numbers(x), self.b.numbers(y)
        assert first and second
        apart = (in_order if first.shape == second.shape else with_axes_moved)(first, second)
        match = self.a.matches.get(self.a.origin(x))
        limit = self.tolerance.least * (first.is_float or second.is_float)
        if match and match.agrees:  # Sorted, it may have seemed a little closer than it is.
            limit = max(limit, 4 * match.distance.typical)
        return _Outputs(x, y, apart, apart.typical <= limit)

    def _pairs(self) -> list[Comparison]:
        """The ops whose results are alike. None has a reason yet."""
        a, b, found = self.a, self.b, []
        for op in a.flow.ops:
            match = next(
                (a.matches[v] for v in op.outputs if v in a.matches and v in a.activations), None
            )
            other = match and b.flow.producer(match.other)
            if match and other and (match.agrees or is_same_kind(op, other)):
                gap = Gap(not match.agrees, match.distance.error, "tensors")
                found.append(Comparison(op, other, None, "", gap))
        return found

    def _add_parting(self, outcome: Outcome, unequal: list[_Outputs]) -> None:
        a, b = self.a, self.b
        hidden = [] if self.tolerance.is_coarse or unequal else self._with_other_epsilon()
        if not self.tolerance.is_coarse:
            hidden += [term for value in a.matches for term in drowned_terms(a, b, value)]
        if not unequal and not hidden:
            outcome.forward = [c for c in outcome.forward if not c.gap.differs or outcome.ranking]
            return
        # An output that has the other's numbers in another order is no suspect.
        firsts = [*(each.a for each in unequal if not a.agrees(each.a)), *hidden]
        seconds = [each.b for each in unequal if not b.agrees(each.b)]
        first = Suspects(a, firsts, self.tolerance)
        second = Suspects(b, [*seconds, *(a.matches[v].other for v in hidden)], self.tolerance)
        unsound = set(first.values())
        found = outcome.parting = self._parting(first, second, unequal, outcome)
        agreeing = (c for c in reversed(outcome.forward) if not c.gap.differs)
        behind = a.upstream(found.a.inputs) if found.a else set()
        outcome.last_agreement = next(
            (c for c in agreeing if c.a and behind & {*c.a.outputs}), None
        )
        # Where one run goes head by head, only parts agree.
        made = (a.flow.producer(value) for value in first.parts if value in behind)
        last = max(filter(None, made), key=lambda op: op.index, default=None)
        if last and outcome.last_agreement is None:
            outcome.last_agreement = Comparison(last, None, None, "", Gap(False, None, "tensors"))
        later = [
            c._replace(reason="value", message=f"the results differ, {size_text(c.gap)}")
            for c in outcome.forward
            if c.a and c.gap.differs and c.a is not found.a and not unsound.isdisjoint(c.a.outputs)
        ]
        sound = [c for c in outcome.forward if not c.gap.differs and c.a is not found.a]
        outcome.forward = [*sound, found, *later]

    def _with_other_epsilon(self) -> list[ValueRecord]:
        """A later norm undoes a change of scale, so the outputs can agree in spite of this."""
        a, b, tolerance = self.a, self.b, self.tolerance
        near = [
            (x, m.other) for x, m in a.matches.items() if not m.agrees and m.distance.typical < 0.1
        ]
        for x, y in sorted(near, key=lambda pair: pair[0].index):
            if has_tag(a.flow.producer(x), Tag.NORMALISES) or has_tag(
                b.flow.producer(y), Tag.NORMALISES
            ):
                parting = find_parting(
                    Suspects(a, [x], tolerance), Suspects(b, [y], tolerance), tolerance
                )
                is_epsilon = parting and Reasons(a, b, tolerance.least).epsilon(
                    parting.a, parting.b
                )
                return [x] if is_epsilon else []
        return []

    def _parting(
        self, first: Suspects, second: Suspects, unequal: list[_Outputs], outcome: Outcome
    ) -> Comparison:
        a, b, unsound = self.a, self.b, set(first.values())
        if unequal and self._is_one_a_part(unequal[0]):
            return self._unexplained(unequal, outcome.outputs)
        drifts = (m.distance.typical for m in a.matches.values() if m.agrees)
        reasons = Reasons(a, b, max(self.tolerance.least, 4 * max(drifts, default=0)))
        reason: Reason | None = None
        if parting := find_parting(first, second, self.tolerance):
            reason = reasons.explain(parting.a, parting.b)
        elif unequal and unequal[0].distance is not FAR:
            reason = reasons.explain_order(Reordered(unequal[0].a, unequal[0].b))
        worst = (each for each in outcome.ranking if each.a and unsound & {*each.a.outputs})
        if (not reason or reason.kind in ("value", "op")) and (found := next(worst, None)):
            if not reason or self._is_same_code:
                return found
        if reason is None:
            return self._unexplained(unequal, outcome.outputs)
        gap = self._gap(reason.a, reason.b)
        return Comparison(reason.a, reason.b, reason.kind, reason.message, gap)

    def _is_one_a_part(self, outputs: _Outputs) -> bool:
        """As the last token's logits are of those of all tokens."""
        first, second = self.a.numbers(outputs.a), self.b.numbers(outputs.b)
        assert first and second
        part, whole = sorted((first, second), key=lambda each: each.count)
        return part.count < whole.count and is_part_of(part, whole, 5 * self.tolerance.least)

    def _unexplained(self, unequal: list[_Outputs], gap: Gap) -> Comparison:
        x, y = (unequal[0].a, unequal[0].b) if unequal else (each[0] for each in self.results)
        shapes = f"{shape_text(x.shape)} against {shape_text(y.shape)}"
        ops = self.a.flow.producer(x), self.b.flow.producer(y)
        if x.numel != y.numel:
            return Comparison(*ops, "shape", f"the outputs have other sizes, {shapes}", gap)
        return Comparison(*ops, "value", "the outputs differ", gap)

    def _gap(self, p: OpRecord, q: OpRecord) -> Gap:
        """Unmeasured where the two results are not the same step of the work."""
        first, second = (
            s.numbers(op.outputs[0]) if op.outputs else None for s, op in ((self.a, p), (self.b, q))
        )
        if not (first and second and first.count == second.count):
            return Gap(True, None, "tensors")
        apart = (in_order if first.shape == second.shape else with_axes_moved)(first, second)
        return Gap(True, apart.error, "tensors")

    def _add_notes(self, outcome: Outcome, paired: int) -> None:
        for side, results, which in zip(
            (self.a, self.b), self.results, ("first", "second"), strict=True
        ):
            if len(results) > paired:
                extra = count_text(len(results) - paired, "output")
                outcome.notes.append(f"The {which} run has {extra} more, not compared.")
            lost = sum(
                v in side.activations and not side.whole(v) and v.numel > 0 for v in side.candidates
            )
            if lost and outcome.parting:
                outcome.notes.append(
                    f"The {which} run lacks {count_text(lost, 'tensor')}, so the runs may part "
                    "elsewhere. For a true answer, trace it with keep='all'."
                )
        if outcome.outputs.error is None and not self.a.select:
            outcome.notes.append(
                "To compare a part of each output, give select=lambda x: x[0, -1]."
            )


def _results(side: Side, which: str) -> list[ValueRecord]:
    results = list(dict.fromkeys(results_of(side.run)))
    if found := [value for value in results if side.numbers(value)]:
        return found
    if not results:
        why = "It raised an exception." if side.run.failures else "It made no tensor."
        raise ValueError(f"The {which} run has no output to compare. {why} Use match='structure'.")
    if side.select_error:
        raise ValueError(
            f"select does not fit the output of the {which} run, which has the shape "
            f"{shape_text(results[0].shape)}: {side.select_error}"
        ) from side.select_error
    raise ValueError(
        f"match='values' needs tensors, and the output of the {which} run has none to compare. "
        "Trace it with keep='auto' or keep='all'."
    )


def _count(side: Side, value: ValueRecord) -> int | None:
    return found.count if (found := side.numbers(value)) else None
