"""Shares the time of plain steps out among expressions, as clocked steps have spent theirs.

No step under a clock is within a tenth of a plain one, so the clocked times serve only as shares.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise
from statistics import median, median_low
from typing import NamedTuple, get_args

from tracelab.facts.profiles import module_pattern
from tracelab.profiler.clock import StackSample, StepClock
from tracelab.profiler.links import ops_for
from tracelab.profiler.moments import phases_of
from tracelab.records import Run, Site
from tracelab.records.profile import ExpressionRecord, Phase, ProfileRecord

_MOST_STRETCH, _MOST_SPREAD = 1.5, 1.5
_LONG_GAP = 0.002  # Seconds. A shorter one is the Python that leads up to the next op.
_MOST_EXPRESSIONS = 500


class Spender(NamedTuple):
    """An op at one place in the code, or the Python of one line."""

    site: Site | None
    name: str


class Slice(NamedTuple):
    """A part of a step's time. `measured_as` is the phase in which a plain step has it."""

    spender: Spender | None
    phase: Phase
    measured_as: Phase
    seconds: float


def add_times(
    profile: ProfileRecord, run: Run, plain: list[StepClock], clocked: list[StepClock]
) -> None:
    """Without a clocked step there are only the phases."""
    steps = [_totals(list(_slices(clock, set()))) for clock in plain]
    whole = sorted(each.total() for each in steps)
    seconds = profile.seconds = median(whole)
    totals = {phase: median(each[phase] for each in steps) for phase in get_args(Phase)}
    totals = {phase: part * seconds / sum(totals.values()) for phase, part in totals.items()}
    profile.phases = totals
    if whole[-1 - len(whole) // 4] > _MOST_SPREAD * whole[len(whole) // 4]:
        profile.remarks.append(
            f"The step took from {1000 * whole[0]:.3g} to {1000 * whole[-1]:.3g} ms, so the times "
            "are rough. Its work varies, or the machine is busy. "
            "What only some steps do is not listed."
        )
    if not clocked:
        return
    rounds = [list(_slices(clock, _long_gaps(clock, clocked))) for clock in clocked]
    spent = _medians(rounds)
    stretched = Counter[Phase]()
    for (_, _, measured_as), part in spent.items():
        stretched[measured_as] += part  # type: ignore[assignment]
    scale = {phase: totals[phase] / part if part else 0 for phase, part in stretched.items()}
    vague = _stretched_phases(steps, list(map(_totals, rounds)))
    profile.phases = dict.fromkeys(totals, 0.0) | {p: totals[p] for p in totals if p not in scale}
    parts: dict[Spender, dict[Phase, float]] = defaultdict(lambda: defaultdict(float))
    loading: dict[Spender, dict[Phase, float]] = defaultdict(lambda: defaultdict(float))
    for (spender, phase, measured_as), part in spent.items():
        profile.phases[phase] += (part := part * scale[measured_as])
        if spender:
            (loading if phase == "loader" else parts)[spender][measured_as] += part
    profile.expressions = _ranked(run, clocked, parts, vague, seconds)
    profile.loading = _ranked(run, clocked, loading, set(), seconds)[:3]
    if vague & {"forward", "backward"}:
        which = " and ".join(phase for phase in ("forward", "backward") if phase in vague)
        profile.remarks.append(
            f"Steps with a clock on each op were much slower, so there are no {which} times for "
            "expressions. The ops are very small, or the machine is busy. Their counts hold."
        )


def _stretched_phases(plain: list[Counter[Phase]], clocked: list[Counter[Phase]]) -> set[Phase]:
    """By the quickest of each, which a busy machine has disturbed least.

    A phase that takes next to nothing cannot mislead.
    """
    slack, found = 0.02 * min(each.total() for each in plain), set[Phase]()
    for phase in get_args(Phase):
        alone, timed = (min(each[phase] for each in steps) for steps in (plain, clocked))
        found.update([phase] * (timed > max(_MOST_STRETCH * alone, alone + slack)))
    return found


def _long_gaps(clock: StepClock, rounds: list[StepClock]) -> set[int]:
    """The moments that take long in each like step. A busy machine stalls at any moment."""
    alike = [each.times for each in rounds if len(each.times) == len(clock.times)]
    moments = range(len(clock.times) - 1)
    return {at for at in moments if all(each[at + 1] - each[at] > _LONG_GAP for each in alike)}


def _slices(clock: StepClock, long_gaps: set[int]) -> Iterator[Slice]:
    moments, phases, passes = clock.moments, phases_of(clock.moments), defaultdict(list)
    for node, at, time in clock.turns:
        passes[at].append((time, node))
    lines = _sites_of_lines(clock)
    for at, (start, end) in enumerate(pairwise(clock.times)):
        moment, measured_as, following = moments[at], phases[at], moments[at + 1]
        is_early = not moment.phase and measured_as == "forward" and at < len(clock.lead)
        phase = clock.lead[at] if is_early else measured_as
        if at in clock.own:
            continue
        if turns := sorted(passes[at]):
            yield Slice(None, phase, phase, turns[0][0] - start)
            for (began, node), (ended, _) in pairwise([*turns, (end, 0)]):
                maker = None if (op := clock.maker_of(node)) is None else moments[op]
                spender = maker and Spender(maker.site, maker.name)
                seen = _samples_between(clock, began, ended) if ended - began > _LONG_GAP else []
                # A hook runs between two nodes, and is no work of either.
                hooks = [e for e in seen if e.users_site != clock.callers[at] and not e.is_for_node]
                for each in hooks:
                    hook = Spender(lines[each.site.code, each.line], "Python")
                    yield Slice(hook, phase, phase, (ended - began) / len(seen))
                yield Slice(
                    spender, phase, phase, (ended - began) * (1 - len(hooks) / (len(seen) or 1))
                )
        elif moment.site and not moment.phase:
            yield Slice(Spender(moment.site, moment.name), phase, measured_as, end - start)
        elif at in long_gaps and (
            samples := _samples_between(clock, *clock.host_times[at : at + 2])
        ):
            for each in samples:
                line = Spender(lines[each.site.code, each.line], "Python")
                own = each.phase if is_early else phase
                is_torchs = phase in ("update", "backward") and each.users_site == clock.callers[at]
                yield Slice(
                    None if is_torchs else line, own, measured_as, (end - start) / len(samples)
                )
        else:
            leads_up = following.site and not (moment.phase or following.phase)
            spender = Spender(following.site, following.name) if leads_up else None
            if is_early and leads_up:
                phase = clock.lead[at + 1] if at + 1 < len(clock.lead) else measured_as
            yield Slice(spender, phase, measured_as, end - start)


def _samples_between(clock: StepClock, *times: float) -> list[StackSample]:
    return clock.samples[
        slice(*(bisect_left(clock.samples, t, key=lambda s: s.time) for t in times))
    ]


def _sites_of_lines(clock: StepClock) -> dict[tuple[object, int], Site]:
    """A line of plain Python is marked where most of its samples fell."""
    counts = Counter((each.site, each.line) for each in clock.samples)
    return {(site.code, line): site for (site, line), _ in reversed(counts.most_common())}


def _totals(slices: list[Slice]) -> Counter[Phase]:
    totals = Counter[Phase]()
    for each in slices:
        totals[each.measured_as] += each.seconds  # type: ignore[assignment]
    return totals


def _medians(rounds: list[list[Slice]]) -> dict[tuple[Spender | None, Phase, Phase], float]:
    """Of two rounds the lower counts, since a disturbance only ever adds time."""
    sums: dict[tuple[Spender | None, Phase, Phase], list[float]] = defaultdict(
        lambda: [0.0] * len(rounds)
    )
    lines: dict[object, Spender] = {}
    for at, slices in enumerate(rounds):
        for spender, phase, measured_as, seconds in slices:
            if spender and spender.site and spender.name == "Python":
                source = spender.site.code.locate(spender.site.offset)
                spender = lines.setdefault(source and (source.file, source.line), spender)
            sums[spender, phase, measured_as][at] += seconds
    return {key: median_low(each) for key, each in sums.items()}


def _ranked(
    run: Run,
    clocks: list[StepClock],
    parts: dict[Spender, dict[Phase, float]],
    vague: set[Phase],
    seconds: float,
) -> list[ExpressionRecord]:
    counts = [Counter(Spender(e.site, e.name) for e in clock.moments) for clock in clocks]
    calls, moments = defaultdict(list), max((clock.moments for clock in clocks), key=len)
    for moment, op in zip(moments, ops_for(run, moments), strict=True):
        calls[Spender(moment.site, moment.name)].append(op)
    records = []
    for spender in sorted(parts, key=lambda each: -sum(parts[each].values()))[:_MOST_EXPRESSIONS]:
        own, (site, name) = parts[spender], spender
        ops = [op for op in calls[spender] if op is not None]
        backward, total = own.get("backward", 0.0), sum(own.values())
        is_vague = not vague.isdisjoint(own.keys() - {"backward"}) and name != "Python"
        records.append(
            ExpressionRecord(
                name,
                site and site.code.locate(site.offset),
                median_low(each[spender] for each in counts) or 1,
                None if is_vague else total - backward,
                None if backward and "backward" in vague else backward,
                total / seconds,
                next(iter(ops), None),
                module_pattern({run.path_of(run.ops[op]) for op in ops}),
            )
        )
    return [each for each in records if each.share]
