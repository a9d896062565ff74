"""Pairs what two runs return by its place in the result, and says how it differs."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from tracelab.differ.gaps import Gap, size_text, widest
from tracelab.differ.outcome import Comparison, Outcome, results_of
from tracelab.differ.precision import coarsest, round_off
from tracelab.facts.describe import listing, op_text, shape_text, value_text
from tracelab.records import Run, ValueRecord
from tracelab.tensors.nesting import CHECKSUM, MOST_NUMBERS

_BARE = "output"  # The name of a tensor that is returned in no container.


class OutputPair(NamedTuple):
    """Two outputs in the same place, each with its name."""

    a: ValueRecord
    b: ValueRecord
    names: tuple[str, str]


def outputs_by_name(run: Run) -> dict[str, ValueRecord]:
    results = results_of(run)
    if results is run.outputs and len(set(run.output_names)) == len(results):
        return dict(zip(run.output_names, results, strict=False))
    return {_BARE + f"[{at}]" * (len(results) > 1): value for at, value in enumerate(results)}


def pair_by_name(a: Run, b: Run) -> list[OutputPair]:
    seconds = outputs_by_name(b)
    firsts = outputs_by_name(a).items()
    return [OutputPair(x, seconds[name], (name, name)) for name, x in firsts if name in seconds]


def pair_across_containers(
    a: Run, b: Run, is_partial: bool, distance: Callable[[ValueRecord, ValueRecord], Any]
) -> tuple[list[OutputPair], bool]:
    """The pairs of two implementations, and whether to excuse the outputs that are left over.

    Two runs that both name their outputs, or both number them, must do so alike. A lone tensor
    may stand for the nearest one in a record of named fields, as a port's logits do for those in
    a library's result. If only a part is compared, it may stand for one in any container.
    """
    firsts, seconds = outputs_by_name(a), outputs_by_name(b)

    def pair(p: str, q: str) -> OutputPair:
        return OutputPair(firsts[p], seconds[q], (p, q))

    lone, other = sorted((firsts, seconds), key=lambda each: (len(each), _has_keys(each)))
    if len(lone) == 1 and not _has_keys(lone):
        if is_partial or _has_keys(other) or (len(other) == 1 and _BARE in (*lone, *other)):
            pairs = [pair(p, q) for p in firsts for q in seconds]
            return [min(pairs, key=lambda each: distance(each.a, each.b))], True
    if _has_keys(firsts) != _has_keys(seconds) and len(firsts) == len(seconds):
        # The keys of a mapping have no order, so the sizes count first.
        is_mapping = any(name.startswith(f'{_BARE}["') for name in (*firsts, *seconds))
        ordered = (_by_size(each) if is_mapping else list(each) for each in (firsts, seconds))
        return list(map(pair, *ordered)), False
    places = {_as_key(name): name for name in seconds}
    return [pair(p, places[_as_key(p)]) for p in firsts if _as_key(p) in places], is_partial


def left_over(a: Run, b: Run, pairs: list[OutputPair]) -> tuple[list[str], list[str]]:
    """For each run, the names of the outputs that are in no pair."""
    firsts, seconds = ({pair.names[side] for pair in pairs} for side in (0, 1))
    only_a = [name for name in outputs_by_name(a) if name not in firsts]
    return only_a, [name for name in outputs_by_name(b) if name not in seconds]


def compare_nesting(a: Run, b: Run, pairs: list[OutputPair]) -> Comparison | None:
    """None if every output is in a pair."""
    firsts, seconds = left_over(a, b, pairs)
    if not firsts and not seconds:
        return None
    message = f"the first {_ending(a, firsts)}, and the second {_ending(b, seconds)}"
    if pairs and not (firsts and seconds):
        message = f"only the {'first' if firsts else 'second'} returns {listing(firsts + seconds)}"
    p = a.producer(outputs_by_name(a)[firsts[-1]]) if firsts else None
    q = b.producer(outputs_by_name(b)[seconds[-1]]) if seconds else None
    return Comparison(p, q, "output", message, Gap(True, None, "nesting"))


def compare_outputs(a: Run, b: Run, gaps: dict[OutputPair, Gap]) -> Comparison:
    """Compare the pair that differs most. The result has a reason whenever any pair differs."""
    gap = widest(list(gaps.values()))
    if not gap.differs:
        return Comparison(None, None, None, "", gap)
    pair = next(pair for pair in gaps if gaps[pair] is gap)
    ops, name = (a.producer(pair.a), b.producer(pair.b)), pair.names[0]
    if gap.error is None:
        shapes = f"{shape_text(pair.a.shape)} against {shape_text(pair.b.shape)}"
        return Comparison(*ops, "shape", f"{name} has the shape {shapes}", gap)
    return Comparison(*ops, "value", f"{name} differs, {size_text(gap)}", gap)


def compare_numbers(
    a: Run, b: Run, outcome: Outcome, rtol: float | None, atol: float | None
) -> None:
    """Add to the outcome what the Python numbers show that the two runs return."""
    own, other = ({_as_key(k): v for k, v in run.output_numbers.items()} for run in (a, b))
    own_sums, other_sums = (
        {k: each.pop(k) for k in list(each) if each[k].startswith(CHECKSUM)}
        for each in (own, other)
    )
    # Two arrays with other checksums may still agree within round-off.
    if unequal := [k for k in own_sums | other_sums if own_sums.get(k) != other_sums.get(k)]:
        outcome.is_partial = True
        outcome.notes.append(
            f"Strings and arrays are not compared, and these may differ: {listing(unequal)}."
        )
    limit = round_off(coarsest([*a.values, *b.values])) if rtol is None and own else rtol or 0
    errors = {k: _number_error(own[k], other[k], limit, atol or 0) for k in own if k in other}
    if (name := next((k for k in errors if errors[k]), None)) and not outcome.outputs.differs:
        message = f"{_as_place(name)}the first returns {own[name]}, and the second {other[name]}"
        gap = Gap(True, errors[name], "numbers")
        outcome.returned = Comparison(None, None, "output", message, gap)
        outcome.cause = next((c for c in outcome.forward if c.gap.differs), outcome.returned)
    for which, run, numbers in (("first", a, own), ("second", b, other)):
        # An old file has no numbers, but its last op shows that it may have returned some.
        may_lack = not numbers and run.signature and run.ops and run.ops[-1].result is not None
        if may_lack or len(run.output_numbers) >= MOST_NUMBERS or numbers.keys() - errors.keys():
            outcome.is_partial = True
            outcome.notes.append(
                f"The {which} run may return Python numbers that were not compared."
            )


def _number_error(first: str, second: str, rtol: float, atol: float) -> float:
    """It is 0 if they agree. Two integers agree only if they are equal."""
    texts = [{"True": "1", "False": "0"}.get(text, text) for text in (first, second)]
    if texts[0] == texts[1]:
        return 0
    try:
        x, y = map(float, texts)
    except ValueError:
        return math.inf  # The file is damaged.
    error = abs(x - y) / (max(abs(x), abs(y)) or 1) if math.isfinite(x - y) else math.inf
    if all(text.lstrip("-").isdigit() for text in texts):
        return error or math.ulp(1)  # Two large integers can round to one float.
    return 0 if math.isclose(x, y, rel_tol=rtol, abs_tol=atol) else error


def other_value(a: Run, b: Run, pair: OutputPair, gap: Gap) -> Comparison:
    """The comparison of two runs that compute the same values, and return different ones."""
    first, second = contrast(a, pair.a, b, pair.b)
    message = f"{_as_place(pair.names[0])}the first returns {first}, and the second {second}"
    return Comparison(a.producer(pair.a), b.producer(pair.b), "output", message, gap)


def contrast(a: Run, x: ValueRecord, b: Run, y: ValueRecord) -> tuple[str, str]:
    """Names for two values, with as much detail as it takes to tell them apart."""
    first, second = value_text(a, x), value_text(b, y)
    p, q = a.producer(x), b.producer(y)
    if first != second or not (p and q):
        return first, second
    first, second = f"the output of {op_text(a, p)}", f"the output of {op_text(b, q)}"
    if first != second:
        return first, second
    return f"{first} at op {p.index}", f"{second} at op {q.index}"


def _has_keys(outputs: dict[str, ValueRecord]) -> bool:
    return any(not re.fullmatch(rf"{_BARE}(\[\d+\])*", name) for name in outputs)


def _as_key(name: str) -> str:
    """`output.logits` and `output["logits"]` are the same place."""
    return re.sub(r'\["(\w+)"\]', r".\1", name)


def _as_place(name: str) -> str:
    return "" if name == _BARE else f"as {name}, "


def _by_size(outputs: dict[str, ValueRecord]) -> list[str]:
    return sorted(outputs, key=lambda name: outputs[name].numel)


def _ending(run: Run, names: list[str]) -> str:
    if names:
        return f"returns {listing(names)}"
    if run.truncated:
        return "was not recorded to its end"
    return f"raises {run.failures[0].type}" if run.failures else "returns no tensor"
