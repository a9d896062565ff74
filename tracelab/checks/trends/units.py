"""ReLU units that die as the training goes on."""

from __future__ import annotations

from tracelab.checks.loops import StepFindings
from tracelab.checks.registry import check
from tracelab.checks.trends.facts import WatchFacts, place_of
from tracelab.facts.describe import path_text

# A healthy network has silent units too, and often more as it learns.
_NEARLY_ALL, _MOST, _RISE = 0.9, 0.6, 0.3
_FEWEST_UNITS = 8


@check("dying-units", rank=730, stage="watch")
def dying_units(watch: WatchFacts) -> StepFindings:
    run = watch.newest.run
    for units in watch.newest.silent_units:
        op = run.ops[units.op]
        place = place_of(run, op)
        seen = [(r.step, r.silent[place]) for r in watch.readings if place in r.silent]
        if len(seen) < 2 or units.count < _FEWEST_UNITS:
            continue
        (first_step, at_first), *later = seen
        dead = frozenset.intersection(*(silent for _, silent in later[-3:]))
        share, first_share = len(dead) / units.count, len(at_first) / units.count
        is_harmful = share >= _NEARLY_ALL or (share >= _MOST and not watch.has_learned)
        if is_harmful and share - first_share >= _RISE:
            halfway = (len(dead) + len(at_first)) / 2
            where = f" in {path_text(path)}" if (path := run.path_of(op)) else ""
            yield watch.finding(
                next(step for step, silent in seen if len(silent) >= halfway),
                "dying-units",
                op,
                f"{len(dead):,} of the {units.count:,} units of {op.name}{where} have died.",
                "They give 0 for every input, so no gradient can bring them back. "
                f"At step {first_step}, {len(at_first) or 'none'} of them did.",
                "Lower the learning rate, standardise the inputs, or use LeakyReLU or GELU.",
            )
            return  # A dead layer starves those after it.
