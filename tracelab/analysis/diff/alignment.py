"""Pairs the ops of two runs, by module path and by dataflow."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from itertools import zip_longest

from tracelab.analysis.describe import value_text
from tracelab.records import OpRecord, Run, ValueRecord

Pair = tuple[OpRecord | None, OpRecord | None]


def plain_path(path: str) -> str:
    """A compiled module lines up with the same module, not compiled."""
    return ".".join(part for part in path.split(".") if part != "_orig_mod")


def align(a: Run, b: Run) -> list[Pair]:
    """Every op of both runs, in the order of `a`. An op with no partner is paired with None."""
    labels: dict[Hashable, int] = {}
    (places_a, flows_a), (places_b, flows_b) = _label(a, labels), _label(b, labels)
    partner: dict[int, int] = {}
    free_a, free_b = list(range(len(a.ops))), list(range(len(b.ops)))

    def match(key: Callable[[OpRecord, int, int], Hashable]) -> None:
        waiting = defaultdict(deque)  # type: ignore[var-annotated]
        for j in free_b:
            waiting[key(b.ops[j], places_b[j], flows_b[j])].append(j)
        for i in free_a:
            if candidates := waiting.get(key(a.ops[i], places_a[i], flows_a[i])):
                partner[i] = candidates.popleft()
        taken = set(partner.values())
        free_a[:] = [i for i in free_a if i not in partner]
        free_b[:] = [j for j in free_b if j not in taken]

    match(lambda op, place, flow: flow)
    match(lambda op, place, flow: (place, op.name.rstrip("_")))
    pairs: list[Pair] = []
    extra = deque(j for j in free_b if not _is_idle(b.ops[j]))
    at = 0
    lonely: list[OpRecord] = []
    for op in [*a.ops, None]:
        if op and op.index not in partner:
            lonely += [] if _is_idle(op) else [op]
            continue
        # Between two pairs, what is left on one side stands against what is left on the other.
        at = max(at, partner[op.index]) if op else len(b.ops)
        others = (
            [b.ops[extra.popleft()] for _ in range(len(extra)) if extra[0] < at]
            if extra and extra[0] < at
            else []
        )
        pairs += zip_longest(lonely, others)
        lonely = []
        if op:
            pairs.append((op, b.ops[partner[op.index]]))
    return pairs


def partners(a: Run, b: Run, values: Sequence[ValueRecord]) -> list[ValueRecord]:
    """What `b` has in the places of some values of `a`. Raises ValueError if it lacks one."""
    found = dict(zip(a.inputs, b.inputs, strict=False))
    for p, q in align(a, b):
        if p and q and p.name == q.name:
            found |= zip(p.outputs, q.outputs, strict=False)
            found |= {x: y for x, y in zip(p.inputs, q.inputs, strict=False) if x.role != "result"}
    for value in values:
        if value not in found or found[value].shape != value.shape:
            name = value_text(a, value)
            raise ValueError(
                f"The other trace has nothing of the same shape in the place of {name}."
            )
    return [found[value] for value in values]


def _is_idle(op: OpRecord) -> bool:
    return bool(op.outputs) and all(value.same_as for value in op.outputs)


def _label(run: Run, labels: dict[Hashable, int]) -> tuple[list[int], list[int]]:
    """For each op, a number for its module call, and one for how it was computed in that call."""

    def label(*key: Hashable) -> int:
        return labels.setdefault(key, len(labels))

    seen: Counter[str] = Counter()
    call_labels = []
    # Counting from each module's boundary lets the two runs agree again after they differed.
    boundary: dict[tuple[int | None, ValueRecord], int] = {}
    for call in run.calls:
        seen[call.module.path] += 1
        call_labels.append(own := label(plain_path(call.module.path), seen[call.module.path]))
        for place, value in enumerate(call.inputs):
            boundary[call.index, value.original] = label(own, "in", place)
        for place, value in enumerate(call.outputs):
            boundary[call.parent, value.original] = label(own, "out", place)
    made = {value: label("input", place) for place, value in enumerate(run.inputs)}
    places, flows = [], []
    for op in run.ops:
        places.append(place := label() if op.call is None else call_labels[op.call])
        sources = [
            boundary.get((op.call, v.original), made.get(v.original, plain_path(v.name or "")))
            for v in op.inputs
        ]
        flows.append(flow := label(place, op.name.rstrip("_"), *sources))
        for position, value in enumerate(op.outputs):
            made.setdefault(value.original, label(flow, position))
    return places, flows
