"""Finds the first step at which two watched runs part, from the numbers that each step left.

Effects decide whether they part: the loss, the gradient, the weights and what sets the update.
The checksums of the batch and of the random state only say why. So a random state that nothing
draws from is no difference.
"""

from __future__ import annotations

import math
from typing import NamedTuple, TypeAlias

from tracelab.facts.describe import count_text, listing
from tracelab.facts.loop.history import History
from tracelab.records import StepNumbers

StepTable: TypeAlias = dict[int, StepNumbers]
Reasons: TypeAlias = list[tuple[str, str]]  # Each with its sentence.
# For each effect, the relative difference that another order of additions can make in one step.
_ROUND_OFF = {"weights": 1e-6, "all_weights": 1e-5, "loss": 1e-5, "gradient_norm": 1e-5}
_SUDDEN = 100  # Round-off grows from step to step, but not by this factor at once.
_WORDS = {
    "loss": "the loss",
    "gradient_norm": "the gradient's norm",
    "weights": "a few of the weights",
    "learning_rate": "the learning rate",
    "inputs": "the batch",
    "random": "the random state",
    "states": "the optimizer's state",
}
_EFFECTS = ("loss", "gradient_norm", "weights", "learning_rate")
# What is said where only the effect shows.
_UPDATE = (
    "update",
    "Its update leaves other weights, though the loss, the gradient's norm and the learning rate "
    "agree. Look at the numbers in the optimizer's state, and at whatever else changes gradients "
    "or weights.",
)
_LOSS = (
    "loss",
    "The loss differs, and no cause shows. Look at the code, the precision, train or eval mode and "
    "buffers. Of the weights and of a large batch, only a part was compared.",
)
_GRADIENT = (
    "gradient",
    "The gradient differs, and the loss does not. Look at zero_grad, frozen weights, detach and "
    "hooks.",
)
_TINY = (
    "round-off",
    "The difference begins as small as round-off, and the watches recorded no cause. To find it, "
    "record this step and the one before it in both runs, and compare the traces.",
)


class Parting(NamedTuple):
    """`step` is counted as in the first run, where the second begins at `offset`."""

    step: int | None
    reason: str | None
    message: str
    offset: int
    notes: list[str]


class _StepPair(NamedTuple):
    """One step of both runs."""

    a: StepNumbers
    b: StepNumbers
    rtol: float = 0

    def has(self, field: str) -> bool:
        return getattr(self.a, field) is not None and getattr(self.b, field) is not None

    def is_equal(self, field: str) -> bool:
        return self.has(field) and not self.differs(field)

    def differs(self, field: str) -> bool:
        return self._replace(rtol=0).gap(field) > 0

    def gap(self, field: str) -> float:
        """The relative difference. It is 0 within `rtol`, and where a number is not known."""
        x, y = getattr(self.a, field), getattr(self.b, field)
        if x is None or y is None or x == y or (math.isnan(x) and math.isnan(y)):
            return 0
        gap = abs(x - y) / max(abs(x), abs(y)) if math.isfinite(x - y) else math.inf
        return gap if gap > self.rtol else 0

    def text(self, field: str) -> str:
        """Both numbers, with as many digits as tell them apart."""
        x, y = getattr(self.a, field), getattr(self.b, field)
        digits = next((n for n in range(4, 17) if f"{x:.{n}g}" != f"{y:.{n}g}"), 4)
        return f"{x:.{digits}g} against {y:.{digits}g}"


def compare_watches(a: History, b: History, rtol: float, offset: int | None) -> Parting:
    first, second = ({n.step: n for n in [*h.curve.points, *h.ledger]} for h in (a, b))
    if offset is None:
        offset = _offset(first, second) if first and second else 0
    steps = sorted(step for step in first if step - offset in second)
    pairs = [_StepPair(first[step], second[step - offset], rtol) for step in steps]
    if not (pairs := [pair for pair in pairs if any(map(pair.has, _EFFECTS))]):
        raise ValueError("These watches have no step in common with numbers to compare.")
    settings = _settings_that_differ(a, b)
    at, reasons = _first_parting(pairs, settings)
    notes = _left_out(a, b, pairs, offset, has_parted=bool(reasons))
    if not reasons:
        known = [_WORDS[field] for field in _EFFECTS if any(p.has(field) for p in pairs)]
        within = f" beyond {rtol:g}" if rtol else ""
        message = (
            f"No difference{within} in {listing(known, 4)}, over {count_text(len(pairs), 'step')}."
        )
        return Parting(None, None, message, offset, [*filter(None, [settings]), *notes])
    pair = pairs[at]
    where = f"step {pair.a.step}" + (f", which is step {pair.b.step} of the second" * bool(offset))
    sentences = [f"The runs part at {where}.", *(sentence for _, sentence in reasons)]
    if early := next((p for p in pairs[:at] if any(map(p.gap, _ROUND_OFF))), None):
        sentences.append(f"From step {early.a.step} on they differed by as little as round-off.")
    if apart := [p for p in pairs[at:] if p.gap("loss")]:
        ends = {p.a.step: p.text("loss") for p in (apart[0], apart[-1])}
        sentences.append(
            f"The loss is {', and '.join(f'{t} at step {s}' for s, t in ends.items())}."
        )
    return Parting(pair.a.step, reasons[0][0], " ".join(sentences), offset, notes)


def _offset(first: StepTable, second: StepTable) -> int:
    """Where the second run begins in the first. It is negative if the first is the resumed one."""
    forward, backward = _best_start(first, second), _best_start(second, first)
    return forward[-1] if forward >= backward else -backward[-1]


def _best_start(whole: StepTable, part: StepTable) -> tuple[bool, int, bool, bool, int]:
    """How well one run's first step fits into the other, and last the step at which it does.

    Trained weights settle it. Without them, as when they were not loaded, the most equal numbers
    do, among the start, the step that the optimizer has counted to, and that from which both runs
    end together. Any other step may share a batch by chance.
    """
    start, tail = part[min(part)], max(whole) - max(part)
    is_untrained = _StepPair(whole[min(whole)], start).is_equal("weights")
    fits = [(False, 0, True, False, 0)]
    for step, numbers in whole.items():
        at, pair = step - start.step, _StepPair(numbers, start)
        has_weights = start.weights is not None and numbers.weights == start.weights
        has_count = bool(start.updates) and numbers.updates == start.updates
        if at >= 0 and (has_weights or has_count or at in (0, tail)):
            equal = sum(map(pair.is_equal, (*_WORDS, "targets", "all_weights", "updates")))
            fits.append((has_weights and not is_untrained, equal, at == 0, at == tail, at))
    return max(fits)


def _first_parting(pairs: list[_StepPair], settings: str) -> tuple[int, Reasons]:
    """A cause that shows later counts for more than round-off, which a GPU gives in every run."""
    drift, drifting = 0.0, None
    for at, pair in enumerate(pairs):
        gaps = {field: pair.gap(field) for field in _ROUND_OFF}
        sudden = {f for f, gap in gaps.items() if gap > max(_ROUND_OFF[f], _SUDDEN * drift)}
        has_weights = not sudden.isdisjoint(("weights", "all_weights"))
        follows = at > 0 and pairs[at - 1].a.step == pair.a.step - 1
        if follows and any(gaps.values()) and (clipping := _in_clipping(pairs[at - 1])):
            if "weights" in sudden or not _in_data(pair, has_weights):
                return at - 1, clipping + [("optimizer", settings)] * bool(settings)
        if follows and "weights" in sudden:
            return at - 1, [("optimizer", settings) if settings else _UPDATE]
        reasons = [("weights", "The weights differ before it begins.")] if has_weights else []
        if any(gaps.values()):
            reasons += _in_data(pair, has_weights)
        if sudden and not reasons:
            if follows and settings:
                return at - 1, [("optimizer", settings)]
            reasons.append(_LOSS if "loss" in sudden else _GRADIENT)
        if reasons := reasons + _in_update(pair):
            return at, reasons
        drift = max(drift, *gaps.values())
        drifting = at if drift and drifting is None else drifting
    if drifting is None:
        return 0, []
    if drifting and settings:
        return drifting - 1, [("optimizer", settings)]
    return drifting, [_TINY]


def _in_data(pair: _StepPair, has_other_weights: bool) -> Reasons:
    reasons = []
    if pair.differs("inputs"):
        reasons.append(("batch", "The batch differs: the model gets other inputs."))
    elif pair.differs("targets") and not has_other_weights:  # A model may make its own targets.
        reasons.append(("batch", "The batch differs in the labels, or in other data of the loss."))
    if pair.differs("random") and (pair.a.draws or pair.b.draws):
        sentence = "The random state differs, and the step draws from it, as dropout does."
        # Noise that the loss reads is drawn too, so then the random state is the deeper cause.
        reasons.insert(pair.differs("inputs"), ("random state", sentence))
    elif pair.differs("random") and reasons:
        reasons.append(("random state", "So does the random state, which may have chosen it."))
    return reasons


def _in_clipping(pair: _StepPair) -> Reasons:
    """A limit that the gradient's norm stays below changes nothing."""
    limits, norm = (pair.a.clip or 0, pair.b.clip or 0), pair.a.gradient_norm
    if not (pair.differs("clip") and norm and norm > min(limits)):
        return []
    text = f"The gradients are clipped to {pair.text('clip')}"
    if math.inf in limits:
        which = "first" if limits[0] < limits[1] else "second"
        text = f"Only the {which} run is seen to clip the gradients, to {min(limits):g}"
    return [("clipping", f"{text}, and their norm is {norm:.4g}.")]


def _in_update(pair: _StepPair) -> Reasons:
    reasons = []
    # A schedule that resumes may take another route to the same rate.
    least = pair._replace(rtol=max(pair.rtol, 1e-12))
    if least.gap("learning_rate"):
        reasons.append(("learning rate", f"The learning rate is {pair.text('learning_rate')}."))
    elif least.gap("rates"):
        reasons.append(("learning rate", "The learning rates of the parameter groups differ."))
    if pair.differs("states") and not (pair.a.states and pair.b.states):
        which = "second" if pair.a.states else "first"
        reasons.append(("optimizer", f"The optimizer's state is empty in the {which} run."))
    elif pair.differs("states"):
        reasons.append(("optimizer", f"The optimizer's state has {pair.text('states')} weights."))
    elif pair.differs("updates") and pair.a.updates and pair.b.updates:
        sentence = f"The optimizer's state has counted {pair.text('updates')} updates."
        reasons.append(("optimizer", sentence))
    return reasons


def _settings_that_differ(a: History, b: History) -> str:
    """As they were at each run's first update. The learning rate is known for every step."""
    found = []
    for first, second in zip(a.optimizers, b.optimizers, strict=False):
        names = ["class"] if first.get("class") != second.get("class") else first
        found += [
            f"{name} is {first[name]} against {second[name]}"
            for name in names
            if name in first and name in second and name not in ("lr", "initial_lr")
            if first[name] != second[name]
        ]
    return f"The optimizer's settings differ: {listing(found)}." if found else ""


def _left_out(
    a: History, b: History, pairs: list[_StepPair], offset: int, has_parted: bool
) -> list[str]:
    notes, first, last = [], pairs[0], pairs[-1]
    if offset:
        later, earlier = ("second", "first") if offset > 0 else ("first", "second")
        notes.append(f"The {later} run is taken to resume at step {abs(offset)} of the {earlier}.")
    for which, history, start, end in (
        ("first", a, first.a.step, last.a.step + 1),
        ("second", b, first.b.step, last.b.step + 1),
    ):
        spans = [(0, start), (end, history.step_count)]
        if texts := [f"{low} to {high - 1}" for low, high in spans if low < high]:
            notes.append(f"Not compared: steps {listing(texts)} of the {which} run.")
    if gaps := last.a.step + 1 - first.a.step - len(pairs):
        notes.append(f"Not compared: {count_text(gaps, 'step')} in between, with no numbers kept.")
    if unknown := [
        words for field, words in _WORDS.items() if not any(p.has(field) for p in pairs)
    ]:
        notes.append(f"Not compared, since a watch has not recorded it: {listing(unknown, 7)}.")
    if not has_parted:
        notes.append("Not compared: the result of the last update, buffers, and validation.")
    elif not offset and a.step_count != b.step_count:
        notes.append("Both runs are taken to begin at step 0. If one resumes later, give offset=.")
    return notes
