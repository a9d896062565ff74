"""Compares two runs of much the same code, op by op."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Set
from itertools import product, starmap, takewhile

from tracelab.differ.alignment import (
    Pair,
    align,
    arguments_text,
    expression_of,
    is_one_op,
    settings_text,
)
from tracelab.differ.causes import name_events, name_setup
from tracelab.differ.events import PairedEvents
from tracelab.differ.gaps import (
    OVERWRITTEN,
    UNMEASURED,
    Gap,
    is_overwritten,
    measure,
    size_text,
    widest,
)
from tracelab.differ.outcome import (
    RESULTS_DIFFER,
    Comparison,
    Outcome,
    other_function,
    reads_gradient,
)
from tracelab.differ.outputs import (
    OutputPair,
    compare_nesting,
    compare_outputs,
    contrast,
    other_value,
    pair_by_name,
)
from tracelab.differ.precision import mixed_epsilon, rank
from tracelab.facts.describe import absence_of, dtype_text, is_float, role_and_name, shape_text
from tracelab.facts.graphs import reachable
from tracelab.facts.loop.steps import steps_of
from tracelab.ops import Tag, data_inputs, has_tag
from tracelab.ops.catalogue import draws_numbers
from tracelab.records import EventKind, OpRecord, Run, ValueRecord, one_line

_MOST_COMPARED = 16  # Of the values that only one run makes, the newest ones.
_LEAVES = ("input", "parameter", "buffer")
# The advice gives both spellings, since these notes also go to a terminal.
_KEEP_ALL = "this answer may be wrong. For a true one, trace both with keep='all' (--keep all)"
_ONLY_STATISTICS = (
    "Some tensors were not kept, so only their statistics were compared. Those miss a change of "
    f"order, so {_KEEP_ALL}."
)
_NO_TENSORS = (
    "Neither run holds tensors, so only their {} and settings were compared, and "
    f"{_KEEP_ALL}, and save them with tensors."
)
_LARGE_ERROR = 0.1
_WITHIN_TOLERANCE = (
    "The outputs are small against the tolerance. To compare them, give atol=0 (--atol 0)."
)
_OTHER_OPS = (
    "Ops with no partner: {:,} of {:,} in the first run, and {:,} of {:,} in the second. To pair "
    'them by their numbers, use match="values" (--match values).'
)


def compare_structure(a: Run, b: Run, rtol: float | None, atol: float | None) -> Outcome:
    events = PairedEvents(a, b, rtol, atol)
    comparer = _StructureComparer(a, b, align(a, b), rtol, atol)
    outcome = comparer.compare_forward(events.ops_without_effect())
    forward = outcome.forward
    paired = [each for each in forward if is_one_op(each.a, each.b)]
    # Those of an optimizer's ops are the gradients of the next step's weights.
    ops = ((c.a, c.b) for c in reversed(paired) if c.a and c.b and not events.around(c))
    outcome.backward = list(filter(None, starmap(comparer.compare_gradients, ops)))
    outcome.ranking = [c for c in outcome.ranking if not events.around(c)]
    computed = [c for c in forward if not (reads_gradient(c.a or c.b) or events.around(c))]
    name_events(outcome, events)
    if (parting := outcome.parting) and _comes_from_gradients(parting):
        outcome.cause = comparer.backward_cause(paired, parting) or outcome.cause
    name_setup(outcome, a, b)
    if parting := outcome.parting:
        before = takewhile(lambda c: (c.a, c.b) != (parting.a, parting.b), outcome.forward)
        measured = (c for c in before if c.gap.error is not None and not events.around(c))
        agreeing = [c for c in measured if not c.gap.differs]
        outcome.last_agreement = agreeing[-1] if agreeing else None
    bases = {each.gap.basis for each in [*paired, outcome.returned]}
    if "tensors" not in bases and all(map(_holds_no_tensors, (a, b))):
        outcome.notes.append(
            _NO_TENSORS.format("statistics" if "statistics" in bases else "shapes")
        )
    elif "statistics" in bases:
        outcome.notes.append(_ONLY_STATISTICS)
    if not outcome.outputs.differs and (outcome.outputs.error or 0) > _LARGE_ERROR:
        outcome.notes.append(_WITHIN_TOLERANCE)
    if len(steps := dict.fromkeys(len(steps_of(run)) for run in (a, b))) > 1 and all(steps):
        outcome.notes.append("The runs have {} and {} steps.".format(*steps))
    elif sum(not is_one_op(c.a, c.b) for c in computed) > max(0.1 * len(computed), 1):
        outcome.notes += _advice_on_pairing(computed)
    else:
        outcome.is_same_code = all(each.reason != "shape" for each in paired)
    return outcome


def only_difference(a: Run, b: Run) -> Comparison | None:
    """The change that makes the outputs differ, if all other code and weights are the same.

    That is one op, or one stretch of ops that a run lacks.
    """
    pairs = align(a, b)
    places = [at for at, pair in enumerate(pairs) if not is_one_op(*pair)]
    edits = [pairs[at] for at in places]
    if len(edits) > 1:
        is_one_sided = not (any(p for p, _ in edits) and any(q for _, q in edits))
        if not is_one_sided or places[-1] - places[0] >= len(places):
            return None
    comparer = _StructureComparer(a, b, pairs, None, None)
    paired = ((p, q) for p, q in pairs if p and q and is_one_op(p, q))
    changed = [pair for pair in paired if comparer.is_changed(*pair)]
    if len(changed) + bool(edits) != 1:
        return None
    cause = comparer.compare_forward().cause
    return cause if cause and (cause.a, cause.b) in changed + edits else None


class _StructureComparer:
    """Compares the ops and the outputs of two runs whose ops have been paired."""

    def __init__(
        self, a: Run, b: Run, pairs: list[Pair], rtol: float | None, atol: float | None
    ) -> None:
        self.a, self.b, self._pairs = a, b, pairs
        self.rtol, self.atol = rtol, atol
        # Between two precisions every op differs, and only the size of the difference tells.
        self._epsilon = mixed_epsilon(a, b) if rtol is None and atol is None else None
        self._garbage = _uninitialised(a) | _uninitialised(b)
        self._gaps: dict[tuple[ValueRecord, ValueRecord], Gap] = {}
        self._outputs = pair_by_name(a, b)
        self._partners = _paired_arguments(a, b)  # For a value of `a`, that of `b`.
        for p, q in pairs:
            if p and q and is_one_op(p, q):
                results = zip(p.outputs, q.outputs, strict=False)
                self._partners |= {x: y for x, y in results if not x.same_as and not y.same_as}
        self._paired = {*self._partners, *self._partners.values()}
        self._unpaired = {op for pair in pairs if not is_one_op(*pair) for op in pair if op}

    def compare_forward(self, harmless: Set[OpRecord | None] = frozenset()) -> Outcome:
        """Differences among the `harmless` ops are left out."""
        compared = starmap(self.compare_ops, self._pairs)
        forward = [c for c in compared if not (c.reason and {c.a, c.b} - {None} <= harmless)]
        paired = [each for each in forward if is_one_op(each.a, each.b)]
        ranking = rank(self.a, self.b, paired)
        outcome = Outcome(forward, [], self._compare_outputs(), ranking=ranking)
        outcome.output_pairs = self._outputs
        # A change that leaves the numbers as they are must not take the blame for other outputs.
        if outcome.returned.reason:
            unequal = (c for c in paired if c.reason and (c.gap.differs or c.reason != "dtype"))
            symptom = ranking[0] if self._epsilon and ranking else next(unequal, None)
            causes = self._unpaired_causes(symptom)
            outcome.cause = self._pair_causes(forward, causes) or symptom
            # A block of code returns nothing, and has more losses only as it runs more ops.
            if not (outcome.cause or self.a.signature or self.b.signature):
                outcome.cause = next((c for c in forward if c.reason), None)
            outcome.cause = outcome.cause or outcome.returned
        return outcome

    def is_changed(self, a: OpRecord, b: OpRecord) -> bool:
        """Whether an op has other settings, weights or wiring, whatever its activations hold."""
        return settings_text(self.a, a) != settings_text(self.b, b) or any(
            self._is_rewired(x, y)
            or (x.role in _LEAVES and y.role in _LEAVES and self._gap(x, y).differs)
            for x, y in zip(a.inputs, b.inputs, strict=False)
        )

    def _compare_outputs(self) -> Comparison:
        if nesting := compare_nesting(self.a, self.b, self._outputs):
            return nesting
        gaps = {pair: self._output_gap(pair) for pair in self._outputs}
        found = compare_outputs(self.a, self.b, gaps)
        for pair, gap in gaps.items():
            if self._is_rewired(pair.a, pair.b) and (gap.differs or gap.basis != "tensors"):
                return other_value(self.a, self.b, pair, found.gap)
        return found

    def compare_ops(self, a: OpRecord | None, b: OpRecord | None) -> Comparison:
        if not (a and b and is_one_op(a, b)):
            return other_function(a, b)
        outputs = list(zip(a.outputs, b.outputs, strict=False))
        gap = widest([self._gap(x, y) for x, y in outputs])
        if bool(a.error) != bool(b.error):
            return Comparison(a, b, "op", f"only one of them raised {a.error or b.error}", gap)
        for x, y in outputs:
            if tuple(x.shape) != tuple(y.shape):
                shapes = f"{shape_text(x.shape)} against {shape_text(y.shape)}"
                return Comparison(a, b, "shape", shapes + _other_expression(a, b), gap)
            if str(x.dtype) != str(y.dtype):
                dtypes = f"{dtype_text(x.dtype)} against {dtype_text(y.dtype)}"
                return Comparison(a, b, "dtype", dtypes + _other_expression(a, b), gap)
        # Only the tensors themselves can show that other operands or settings had no effect.
        if gap.basis == "tensors" and not gap.differs:
            return Comparison(a, b, None, "", gap)
        reason, message = self._explain(a, b, gap)
        message += f", {size_text(gap)}" if gap.differs else ""
        return Comparison(a, b, reason, message, gap)

    def _explain(self, a: OpRecord, b: OpRecord, gap: Gap) -> tuple[str | None, str]:
        """The reason and its words, for two ops whose results differ or were not kept."""
        operands = list(zip(a.inputs, b.inputs, strict=False))
        if has_tag(a, Tag.COMMUTES) and len(operands) == 2 and not a.kwargs:
            if [self._partners.get(x.original) for x in a.inputs[::-1]] == b.inputs:
                operands = list(zip(a.inputs, b.inputs[::-1], strict=True))
        for x, y in operands:
            if self._is_rewired(x, y) and not self._is_same(x, y):
                first, second = contrast(self.a, x, self.b, y)
                return "input", f"another operand: the first takes {first}, and the second {second}"
        read = set() if _is_initialiser(a) or reads_gradient(a) else set(data_inputs(a))
        operands = [(x, y) for x, y in operands if x in read]
        leaves = [(x, y) for x, y in operands if x.role in _LEAVES and y.role in _LEAVES]
        for x, y in leaves if gap.differs else ():
            if self._gap(x, y).differs:
                other = f" from {y.name}" if x.name != y.name and x.role != "input" else ""
                return _kind_of(x), f"the {role_and_name(x)} differs{other}"
        if arguments := arguments_text(self.a, a, self.b, b):
            return "value" if gap.differs else "op", arguments
        if not gap.differs:
            return None, ""
        if not any(self._gap(x, y).differs for x, y in operands):
            if lost := next((v for pair in leaves for v in pair if is_overwritten(v)), None):
                message = f"the {role_and_name(lost)} {OVERWRITTEN}, and the results differ"
                return _kind_of(lost), message
        if not (draws_numbers(a) or _is_initialiser(a)):
            return "value", RESULTS_DIFFER
        gaps = [self._gap(x, y) for x, y in operands if x not in self._garbage]
        # Only operands that are exactly equal leave the random state as the one cause.
        if all(each.basis == "tensors" and each.error == 0 for each in gaps):
            return "value", "the random state differs: the same call draws other numbers"
        if any(each.differs for each in gaps):
            return "value", RESULTS_DIFFER
        return "value", "it draws random numbers, so the random state may differ"

    def compare_gradients(
        self, a: OpRecord, b: OpRecord, roles: tuple[str, ...] = _LEAVES
    ) -> Comparison | None:
        """Those of the results, and of the operands that have these roles."""
        leaves = [(x, y) for x, y in zip(a.inputs, b.inputs, strict=False) if x.role in roles]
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
        message = f"the gradients differ, {size_text(gap)}"
        return Comparison(a, b, "gradient" if gap.differs else None, message, gap)

    def backward_cause(self, paired: list[Comparison], read: Comparison) -> Comparison | None:
        """The op at which the backward passes part, before a gradient is read that differs."""
        ends = [op.index if op else math.inf for op in (read.a, read.b)]
        for a, b, *_ in reversed(paired):
            if not (a and b and a.index < ends[0] and b.index < ends[1]):
                continue
            if not (self.a.gradients.pass_of_op(a.index) or self.b.gradients.pass_of_op(b.index)):
                continue
            # A weight's whole gradient may differ through another op that shares the weight.
            if (found := self.compare_gradients(a, b, roles=())) and found.reason:
                return found
            operands = zip(a.inputs, b.inputs, strict=False)
            sent = ((self.a.grad_input(a, x), self.b.grad_input(b, y)) for x, y in operands)
            if (gap := widest([self._gap(x, y) for x, y in sent if x and y])).differs:
                message = f"it gets the same gradient and sends on another, {size_text(gap)}"
                return Comparison(a, b, "gradient", message, gap)
        return None

    def _pair_causes(self, forward: list[Comparison], causes: set[OpRecord]) -> Comparison | None:
        """Pair the first cause of each run. Harmless ops may have shifted them apart."""
        first = next((at for at, c in enumerate(forward) if c.a in causes), None)
        second = next((at for at, c in enumerate(forward) if c.b in causes), None)
        if first is None or second is None:
            at = second if first is None else first
            return None if at is None else forward[at]
        own, other = forward[first], forward[second]
        results = zip(*(op.outputs if op else () for op in (own.a, other.b)), strict=False)
        gap = widest([self._gap(x, y) for x, y in results])
        forward[first] = cause = other_function(own.a, other.b)._replace(gap=gap)
        if first != second:
            rest = [other_function(other.a, own.b)] if other.a or own.b else []
            forward[second : second + 1] = rest
        return cause

    def _unpaired_causes(self, symptom: Comparison | None) -> set[OpRecord]:
        """The ops of only one run that change the operands of a pair, or else the outputs."""
        operands = [([x], [y]) for x, y, _ in self._outputs if not self._is_same(x, y)]
        if symptom and symptom.a and symptom.b:
            firsts, seconds = symptom.a.inputs, symptom.b.inputs
            pairs = [
                pair for pair in zip(firsts, seconds, strict=False) if not self._is_same(*pair)
            ]
            # A cause that the pair itself shows counts for more than operands that may differ.
            if symptom.reason == "parameter":
                pairs = [(x, y) for x, y in pairs if self._gap(x, y).differs]
            operands = [([x], [y]) for x, y in pairs]
            operands.append((firsts[len(seconds) :], seconds[len(firsts) :]))
        found: set[OpRecord] = set()
        for firsts, seconds in operands:
            own, other = self._behind(self.a, firsts, set()), self._behind(self.b, seconds, set())
            newest = product(own[:_MOST_COMPARED], other[:_MOST_COMPARED])
            shared = {value for pair in newest if self._is_same(*pair) for value in pair}
            for run, values in ((self.a, firsts), (self.b, seconds)):
                for value in self._behind(run, values, shared):
                    op = self._unpaired_producer(run, value)
                    if op and not (op.inputs and self._is_same(op.inputs[0], value)):
                        found.add(op)
        return found

    def _behind(
        self, run: Run, values: list[ValueRecord], stops: set[ValueRecord]
    ) -> list[ValueRecord]:
        """`values`, and all that feeds them through unpaired ops, newest first. Without `stops`."""

        def sources(value: ValueRecord) -> set[ValueRecord]:
            op = self._unpaired_producer(run, value)
            return {each.original for each in op.inputs} - stops if op else set()

        found = reachable({value.original for value in values} - stops, sources)
        return sorted(found, key=lambda value: -value.index)

    def _unpaired_producer(self, run: Run, value: ValueRecord) -> OpRecord | None:
        op = run.producer(value)
        return op if op in self._unpaired else None

    def _is_rewired(self, x: ValueRecord, y: ValueRecord) -> bool:
        """Whether both runs have both values, and each uses another."""
        x, y = x.original, y.original
        return x in self._paired and y in self._paired and self._partners[x] is not y

    def _is_same(self, x: ValueRecord, y: ValueRecord) -> bool:
        """Whether the tensors are known to agree. Equal statistics are not enough."""
        gap = self._gap(x, y)
        return gap.basis == "tensors" and not gap.differs

    def _output_gap(self, pair: OutputPair) -> Gap:
        gap = self._gap(pair.a, pair.b)
        if self._epsilon and is_float(pair.a) and gap.error and gap.error < 4 * self._epsilon:
            return gap._replace(differs=False)
        return gap

    def _gap(self, x: ValueRecord, y: ValueRecord) -> Gap:
        if (x, y) not in self._gaps:
            is_garbage = x.shape == y.shape and (x in self._garbage or y in self._garbage)
            self._gaps[x, y] = UNMEASURED if is_garbage else measure(x, y, self.rtol, self.atol)
        return self._gaps[x, y]


def _paired_arguments(a: Run, b: Run) -> dict[ValueRecord, ValueRecord]:
    """The tensors that the two functions were called with, by name if they use the same names."""
    if not (a.signature and b.signature):
        return {}
    seconds = b.signature.values
    if sorted(a.signature.names) == sorted(b.signature.names):
        by_name = dict(zip(b.signature.names, seconds, strict=True))
        seconds = [by_name[name] for name in a.signature.names]
    return dict(zip(a.signature.values, seconds, strict=False))


def _advice_on_pairing(compared: list[Comparison]) -> list[str]:
    """There is none where one run only adds ops, since all the rest has been compared."""
    paired = sum(is_one_op(c.a, c.b) for c in compared)
    first, second = sum(bool(c.a) for c in compared), sum(bool(c.b) for c in compared)
    if paired in (first, second):
        return []
    return [_OTHER_OPS.format(first - paired, first, second - paired, second)]


def _other_expression(a: OpRecord, b: OpRecord) -> str:
    """A change is listed under the first op's code, which may not be the second's."""
    first, second = expression_of(a), expression_of(b)
    return f" of `{one_line(second, 50)}`" if second and second != first else ""


def _comes_from_gradients(change: Comparison) -> bool:
    """Whether it reads a gradient or steps with one, and no record names another cause."""
    is_update = any(event and event.update for event in change.events or ())
    return not change.is_named and (is_update or reads_gradient(change.a or change.b))


def _is_initialiser(op: OpRecord) -> bool:
    """Whether it is a function of `nn.init` that fills a tensor with random numbers."""
    return op.qualified.startswith("torch.nn.init.") and op.name.endswith(("uniform_", "normal_"))


def _holds_no_tensors(run: Run) -> bool:
    return bool(run.values) and all(map(absence_of, run.values))


def _kind_of(leaf: ValueRecord) -> str:
    return "input" if leaf.role == "input" else "parameter"


def _uninitialised(run: Run) -> set[ValueRecord]:
    """What `torch.empty` makes holds anything, up to the last write to it.

    Writes after a backward pass do not count, since those train a weight that is long filled.
    """
    passes = [event.start for event in run.events if event.kind == EventKind.BACKWARD]
    allocations = [op for op in run.ops if has_tag(op, Tag.UNINITIALISED)]
    filled_at = {value.storage: op.index + 1 for op in allocations for value in op.outputs}
    for op in run.ops:
        for storage in filled_at.keys() & op.writes:
            if bisect_right(passes, op.index) == bisect_right(passes, filled_at[storage] - 1):
                filled_at[storage] = max(op.index, filled_at[storage])
    return {v for v in run.values if (v.producer or 0) < filled_at.get(v.storage, 0)}
