"""Compares the gradients of values that agree, and finds where the backward passes part."""

from __future__ import annotations

from collections import defaultdict

from tracelab.differ.gaps import Gap, size_text
from tracelab.differ.outcome import Comparison
from tracelab.differ.values.compared_run import ComparedRun
from tracelab.differ.values.numbers import Distance, in_any_order, in_order
from tracelab.differ.values.pairing import Tolerance
from tracelab.facts.describe import value_text
from tracelab.ops import Tag, has_tag
from tracelab.records import OpRecord, ValueRecord
from tracelab.tensors.snapshots import quick_norms

# Round-off can put an input on the other side of a ReLU's kink, so gradients are noisier.
_LEAST = 5e-3
_GROWTH = 10
_REACH = 48


class GradientComparer:
    """Compares two backward passes. A difference counts only if no later gradient agrees again."""

    def __init__(self, a: ComparedRun, b: ComparedRun, tolerance: Tolerance) -> None:
        self.a, self.b = a, b
        self._least = max(_LEAST, 4 * tolerance.least)
        self._is_coarse = tolerance.is_coarse

    def start_alike(self, outputs: list[tuple[ValueRecord, ValueRecord]]) -> bool:
        """A probe's random gradient depends on the shapes of the outputs."""
        found = [self._distance(x, y, is_in_order=False) for x, y in outputs]
        known = [each for each in found if each]
        if "probe" in (self.a.run.gradients.kind, self.b.run.gradients.kind):
            shapes = [[v.shape for v in s.run.outputs if v.requires_grad] for s in (self.a, self.b)]
            return bool(known) and shapes[0] == shapes[1] and max(known).typical <= self._least
        return True

    def compare(self) -> list[Comparison]:
        """In the order of the backward pass."""
        a = self.a
        found: list[tuple[ValueRecord | None, Comparison]] = []
        agreeing: list[ValueRecord] = []
        drift = 0.0
        # A result that one run leaves unused, such as an LSTM's last state, has no gradient there.
        used = [s.flow.upstream([*s.run.outputs, *s.run.losses]) for s in (a, self.b)]
        for x in reversed(a.candidates):
            match, numbers = a.matches.get(x), a.numbers(x)
            if not (
                x in a.activations and match and match.agrees and numbers and numbers.is_distinctive
            ):
                continue
            y = match.other
            if not (x.requires_grad and y.requires_grad and x in used[0] and y in used[1]):
                continue
            apart = self._distance(x, y, match.is_in_order)
            limit = min(max(self._least, _GROWTH * drift), 0.5)
            if apart and apart.typical <= limit:
                agreeing.append(x)
                drift = apart.typical
            if comparison := self._of_value(x, y, apart, limit):
                found.append((x, comparison))
        for weight, comparison in () if self._is_coarse else self._of_weights():
            if comparison.gap.differs:
                found.append((None, comparison))
            elif (comparison.gap.error or 0) < self._least / 100:
                agreeing.append(weight)
        sound = a.flow.downstream(agreeing)
        return [c._replace(reason=None) if x in sound else c for x, c in found]

    def _of_value(
        self, x: ValueRecord, y: ValueRecord, apart: Distance | None, limit: float
    ) -> Comparison | None:
        has = [bool(side.run.grad(value)) for side, value in ((self.a, x), (self.b, y))]
        if apart is None and has[0] == has[1]:
            return None
        if apart and apart.typical <= limit:
            p, q = self.a.flow.producer(x), self.b.flow.producer(y)
            gap = Gap(False, apart.error, "tensors")
            return Comparison(p, q, None, "", gap) if p and q else None
        p, q = _sender(self.a, x), _sender(self.b, y)
        gap = Gap(True, apart and apart.error, "tensors")
        name = value_text(self.a.run, x)
        message = f"the gradients that reach {name} differ, {size_text(gap)}"
        if apart is None:
            message = f"only in the {'first' if has[0] else 'second'} does a gradient reach {name}"
        return Comparison(p, q, "gradient", message, gap) if p and q else None

    def _of_weights(self) -> list[tuple[ValueRecord, Comparison]]:
        """Compare the weights' gradients by their norms, from the last layer to the first."""
        a, b = self.a, self.b
        own, other = _weights_by_numbers(a), _weights_by_numbers(b)
        pairs = [(weight, other[key]) for key, weight in reversed(own.items()) if key in other]
        norms = [(_gradient_norm(a, x), _gradient_norm(b, y)) for x, y in pairs]
        # Some are zero but for round-off, as that of a bias before a norm is.
        floor = 1e-4 * max((max(each) for each in norms), default=0)
        found = []
        for (x, y), sizes in zip(pairs, norms, strict=True):
            if min(sizes) and max(sizes) > floor:
                error = abs(sizes[0] - sizes[1]) / max(sizes)
                if error > self._least and not self._have_same_numbers(x, y):
                    continue
                gap = Gap(error > self._least, error, "statistics")
                message = f"the gradients of {x.name} differ, {size_text(gap)}"
                senders = _sender(a, x), _sender(b, y)
                found.append((x, Comparison(*senders, "gradient", message, gap)))
        return found

    def _have_same_numbers(self, x: ValueRecord, y: ValueRecord) -> bool:
        first, second = self.a.whole(x), self.b.whole(y)
        return bool(first and second and in_any_order(first, second).typical < 1e-6)

    def _distance(self, x: ValueRecord, y: ValueRecord, is_in_order: bool) -> Distance | None:
        grad_a, grad_b = self.a.run.grad(x), self.b.run.grad(y)
        first, second = grad_a and self.a.whole(grad_a), grad_b and self.b.whole(grad_b)
        if not (first and second):
            return None
        apart = in_order(first, second)
        return apart if is_in_order or apart.typical <= self._least else in_any_order(first, second)


def _weights_by_numbers(side: ComparedRun) -> dict[tuple[int, str], ValueRecord]:
    """The weights that can be told from all others by their size and norm, keyed by those."""
    weights = [v for v in side.flow.parameter_uses if v.requires_grad and v.producer is None]
    groups = defaultdict(list)
    for weight, norm in zip(weights, quick_norms(weights), strict=True):
        groups[weight.numel, f"{norm or 0:.4g}"].append(weight)
    return {key: group[0] for key, group in groups.items() if len(group) == 1 and key[1] != "0"}


def _gradient_norm(side: ComparedRun, weight: ValueRecord) -> float:
    grad = side.run.grad(weight)
    return (quick_norms([grad])[0] or 0.0) if grad else 0.0


def _sender(side: ComparedRun, value: ValueRecord) -> OpRecord | None:
    """The likeliest source of another gradient: an op that cuts it, or has a rule of its own."""
    consumers = side.flow.consumers(value, through=Tag.KEEPS_NUMBERS)
    nearby, waiting = list(consumers), list(consumers)
    while waiting and len(nearby) < _REACH:
        for result in waiting.pop(0).outputs:
            if not side.agrees(result):
                further = side.flow.consumers(result, through=Tag.KEEPS_NUMBERS)
                nearby += further
                waiting += further
    odd = (op for op in nearby if has_tag(op, Tag.DETACHES) or op.opaque or not op.grad_enabled)
    return next(odd, None) or (consumers[-1] if consumers else side.flow.producer(value))
