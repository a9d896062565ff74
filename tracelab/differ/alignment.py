"""Pairs the ops of two runs, by module path and by dataflow."""

from __future__ import annotations

import operator
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from itertools import takewhile, zip_longest
from typing import NamedTuple

from tracelab.facts.describe import argument_text, value_text
from tracelab.records import CallRecord, OpRecord, Run, ValueRecord, one_line, source_of

Pair = tuple[OpRecord | None, OpRecord | None]


class _PairingKeys(NamedTuple):
    """What an op must share with its partner. Each number stands for the same in both runs."""

    place: int  # Its event, or else its module call.
    function: str
    work: int  # Those two, with its settings and the names of its weights.
    flow: int  # That, and how its operands were computed within the call.
    expression: str


def align(a: Run, b: Run) -> list[Pair]:
    """Every op of both runs, in the order of `a`. An op with no partner is paired with None."""
    labels: dict[Hashable, int] = {}
    inputs_a, inputs_b = _input_keys(a, b)
    firsts, seconds = _keys(a, inputs_a, labels, {}), _keys(b, inputs_b, labels, _renumbered(a, b))
    partner: dict[int, int] = {}
    free_a, free_b = list(range(len(a.ops))), list(range(len(b.ops)))

    def drop_paired() -> None:
        taken = set(partner.values())
        free_a[:] = [i for i in free_a if i not in partner]
        free_b[:] = [j for j in free_b if j not in taken]

    def match(key: Callable[[_PairingKeys], Hashable]) -> None:
        waiting: dict[Hashable, deque[int]] = defaultdict(deque)
        for j in free_b:
            waiting[key(seconds[j])].append(j)
        for i in free_a:
            if candidates := waiting.get(key(firsts[i])):
                partner[i] = candidates.popleft()
        drop_paired()

    match(lambda keys: keys.flow)
    # All that follows a changed op has another flow. So each module call is paired from its end.
    ends: dict[int, list[int]] = defaultdict(list)
    for j in free_b:
        ends[seconds[j].place].append(j)
    for i in reversed(free_a):
        if (end := ends[firsts[i].place]) and seconds[end[-1]].work == firsts[i].work:
            partner[i] = end.pop()
        else:
            end.clear()
    drop_paired()
    match(lambda keys: (keys.work, keys.expression))
    match(lambda keys: keys.work)
    match(lambda keys: (keys.place, keys.function, keys.expression))
    match(lambda keys: (keys.place, keys.function))
    pairs: list[Pair] = []
    extra = deque(j for j in free_b if not _is_idle(b.ops[j]))
    at = 0
    unpaired: list[OpRecord] = []
    for op in [*a.ops, None]:
        if op and op.index not in partner:
            unpaired += [] if _is_idle(op) else [op]
            continue
        # Between two pairs, what is left on one side stands against what is left on the other.
        at = max(at, partner[op.index]) if op else len(b.ops)
        others = []
        while extra and extra[0] < at:
            others.append(b.ops[extra.popleft()])
        pairs += zip_longest(unpaired, others)
        unpaired = []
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


def is_one_op(a: OpRecord | None, b: OpRecord | None) -> bool:
    """Whether a pair is one op in both runs, and not one that was replaced, inserted or removed."""
    return bool(a and b and function_of(a) == function_of(b))


def function_of(op: OpRecord) -> str:
    """The function as the code spells it, which is the same in place and out of place."""
    return op.name.rstrip("_")


def expression_of(op: OpRecord) -> str:
    """The user's code for an op. It is empty if the source is not known."""
    return source.text if (source := source_of(op.stack)) else ""


def settings_text(run: Run, op: OpRecord) -> str:
    """The arguments, in a form that a live and a loaded run share."""
    return ", ".join(_arguments(run, op))


def arguments_text(a: Run, p: OpRecord, b: Run, q: OpRecord) -> str | None:
    """The arguments of two ops as a clause, without the keywords that agree. None if all agree."""
    firsts, seconds = _arguments(a, p), _arguments(b, q)
    if firsts == seconds:
        return None
    shared = set(firsts[len(p.args) :]) & set(seconds[len(q.args) :])
    rest = ", …" if shared else ""
    first, second = (", ".join(x for x in each if x not in shared) for each in (firsts, seconds))
    return f"the arguments are ({one_line(first, 120)}{rest}) and ({one_line(second, 120)}{rest})"


def _arguments(run: Run, op: OpRecord) -> list[str]:
    def text(item: object) -> str:
        if isinstance(item, list | tuple):
            return f"[{', '.join(map(text, item))}]"
        return "tensor" if isinstance(item, ValueRecord) else argument_text(run, item)

    named = [f"{key}={text(item)}" for key, item in (op.kwargs or {}).items() if key != "inplace"]
    return [*map(text, op.args), *named]


def _is_idle(op: OpRecord) -> bool:
    return bool(op.outputs) and all(value.same_as for value in op.outputs)


def _plain_path(path: str, renumbered: dict[str, str]) -> str:
    """A compiled module lines up with the same module, not compiled."""
    parts = [part for part in path.split(".") if part != "_orig_mod"]
    for end in range(len(parts), 0, -1) if renumbered else ():
        if new := renumbered.get(".".join(parts[:end])):
            return ".".join([new, *parts[end:]])
    return ".".join(parts)


def _renumbered(a: Run, b: Run) -> dict[str, str]:
    """The paths that `a` has for layers of `b`, where a container has gained or lost some."""
    found: dict[str, str] = {}
    firsts, seconds = _numbered_layers(a), _numbered_layers(b)
    for container in firsts.keys() & seconds.keys():
        own, other = firsts[container], seconds[container]
        if len(own) == len(other):
            continue
        p, q = [_contents(a, c) for c in own.values()], [_contents(b, c) for c in other.values()]
        shorter, start = min(len(p), len(q)), _common_start(p, q)
        if (least := shorter - _common_start(p[::-1], q[::-1])) > start:
            continue
        # Among equal neighbours, those stay that begin at the same op in both runs.
        begins = ([call.start for call in each.values()] for each in (own, other))
        start = max(least, min(start, _common_start(*begins)))
        paths = list(other)[start:]
        found |= {path: f"{path} (new)" for path in paths}
        found |= zip(paths[::-1][: shorter - start], reversed(own), strict=False)
    return found


def _numbered_layers(run: Run) -> dict[str, dict[str, CallRecord]]:
    """For each container, such as an nn.Sequential, the first call of each of its layers."""
    layers: dict[str, dict[str, CallRecord]] = defaultdict(dict)
    for call in run.calls:
        container, _, name = (path := _plain_path(call.module.path, {})).rpartition(".")
        if name.isdigit():
            layers[container].setdefault(path, call)
    return layers


def _contents(run: Run, call: CallRecord) -> tuple[object, ...]:
    """What tells a layer from its neighbours. A weight's range is the same on any device."""
    ops = run.ops[call.start : call.end]
    stats = [value.stats for op in ops for value in op.inputs if value.role == "parameter"]
    work = [(function_of(op), settings_text(run, op)) for op in ops]
    return call.module.type, work, [each and (each.min, each.max) for each in stats]


def _common_start(first: Sequence[object], second: Sequence[object]) -> int:
    return sum(takewhile(bool, map(operator.eq, first, second)))


def _input_keys(a: Run, b: Run) -> list[list[Hashable]]:
    """For each run, a key for each input that the same input of the other run shares.

    A block of code has its inputs in the order of their first use, so one that it no longer reads
    moves all the others. There the code counts, and the order only among the rest.
    """
    names = [_input_names(run) for run in (a, b)]
    counts = [Counter(each) for each in names]
    shared = {name for name, count in counts[0].items() if name and count == counts[1][name]}
    found: list[list[Hashable]] = [[], []]
    for keys, own in zip(found, names, strict=True):
        seen: Counter[str] = Counter()
        for name in (name if name in shared else "" for name in own):
            keys.append((name, seen[name]))
            seen[name] += 1
    return found


def _input_names(run: Run) -> list[str]:
    """In a block of code, each input goes by the expression that first reads it."""
    readers = {} if run.signature else {v: op for op in reversed(run.ops) for v in op.inputs}
    return [expression_of(readers[value]) if value in readers else "" for value in run.inputs]


def _keys(
    run: Run, inputs: list[Hashable], labels: dict[Hashable, int], renumbered: dict[str, str]
) -> list[_PairingKeys]:
    def label(*key: Hashable) -> int:
        return labels.setdefault(key, len(labels))

    seen: Counter[str] = Counter()
    call_labels = []
    # Counting from each module's boundary lets the two runs agree again after they differed.
    boundary: dict[tuple[int | None, ValueRecord], int] = {}
    for call in run.calls:
        path = call.module.path
        seen[path] += 1
        call_labels.append(own := label(_plain_path(path, renumbered), seen[path]))
        for place, value in enumerate(call.inputs):
            boundary[call.index, value.original] = label(own, "in", place)
        for place, value in enumerate(call.outputs):
            boundary[call.parent, value.original] = label(own, "out", place)
    made = {value: label("input", key) for value, key in zip(run.inputs, inputs, strict=True)}
    in_events: dict[int, int] = {}
    for event in (event for event in run.events if event.end > event.start):
        if not event.is_inferred:  # An update by hand is the user's own code.
            seen[event.name] += 1
            own = label("event", event.name, seen[event.name])
            in_events |= dict.fromkeys(range(event.start, event.end), own)
    found = []
    for op in run.ops:
        place, function = label() if op.call is None else call_labels[op.call], function_of(op)
        # A gradient is read in whichever event first needs it.
        place = place if function == "grad" else in_events.get(op.index, place)
        names = [_plain_path(value.name or "", renumbered) for value in op.inputs]
        weights = (n for n, v in zip(names, op.inputs, strict=True) if v.role == "parameter")
        work = label(place, function, settings_text(run, op), *weights)
        sources = (
            boundary.get((op.call, value.original), made.get(value.original, name))
            for name, value in zip(names, op.inputs, strict=True)
        )
        flow = label(work, *sources)
        found.append(_PairingKeys(place, function, work, flow, expression_of(op)))
        for position, value in enumerate(op.outputs):
            made.setdefault(value.original, label(flow, "result", position))
    return found
