"""What grows with every step, and which variable holds it."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise

from tracelab.compat.engine import SHOWS_SAVED
from tracelab.profiler.census import Census
from tracelab.profiler.ledger import Allocation
from tracelab.profiler.links import ops_for
from tracelab.profiler.peak import Levels
from tracelab.records import Run, SourceRange
from tracelab.records.profile import UNNAMED, LeakRecord
from tracelab.source.texts import is_installed


def leaks_in(run: Run, levels: Levels, first_nodes: list[int]) -> Iterator[LeakRecord]:
    """`first_nodes` has the number of the first autograd node of each step that has run.

    A holder leaks if its bytes grow from step to step, or if it reaches a graph of nearly every
    step. So a loop that holds its last few results has no leak.
    """
    ledger, census = levels.ledger, levels.ledger.last_census
    if census is None:
        return
    moments, families = ledger.moments, _by_family(levels, census)
    ops, is_trained = ops_for(run, moments), any(each.phase == "backward" for each in moments)
    places = [each.source for each in {moment.site: moment for moment in moments}.values()]
    ends = [
        bisect_left(ledger.entries, at, key=lambda entry: entry[0].moment) - 1
        for at in (*ledger.step_starts, len(moments))
    ]
    reported: set[int] = set()
    for family in sorted({*families, *census.graphs} - {""}, key=lambda each: (len(each), each)):
        blocks, nodes = families.get(family, []), census.graphs[family] - reported
        steps = Counter(bisect_right(first_nodes, node) for node in nodes)
        has_graph, growth = steps.keys() >= set(range(2, len(first_nodes))), _growth(blocks, ends)
        if not (has_graph or growth):
            continue
        if family == UNNAMED and not SHOWS_SAVED and any(census.graphs.values()):
            continue  # These blocks may be what a graph in a bounded holder has saved.
        reported |= nodes
        kept = [each for each in blocks if each.origin and each.freed_at is None]
        largest = max(kept, key=lambda each: each.bytes, default=None)
        if has_graph and census.heads[family]:
            maker = ledger.maker_of(max(census.heads[family]))
        else:
            maker = levels.moment_behind(largest.origin) if largest and largest.origin else None
        used = sum(min(census.used_bytes[each.address] or each.bytes, each.bytes) for each in kept)
        source = None if maker is None else moments[maker].source
        yield LeakRecord(
            re.sub(r"(\[\*\])+$", "", family),
            growth,
            steps[len(first_nodes) - 1] * has_graph,
            growth * used // (sum(each.bytes for each in kept) or 1),
            source,
            None if maker is None else ops[maker],
            _statement_that_keeps(family, [each for each in (source, *places) if each]),
            is_trained,
            has_graph or _is_every_step(levels, blocks, ends),
        )


def _is_every_step(levels: Levels, blocks: list[Allocation], ends: list[int]) -> bool:
    """Whether each step left a block. The newest may still count for a local variable."""
    makers = {_maker(levels, each) for each in blocks if each.origin}
    newest = [e for e in levels.blocks if e.born > ends[-2] and _maker(levels, e) in makers]
    return all(
        any(start < each.born <= end < each.died for each in (*blocks, *newest))
        for start, end in pairwise(ends)
    )


def _maker(levels: Levels, block: Allocation) -> object:
    return block.origin and levels.ledger.moments[levels.moment_behind(block.origin)].site


def _by_family(levels: Levels, census: Census) -> dict[str, list[Allocation]]:
    """A block that came and went between two censuses counts with the survivor from its op."""

    def family_of(block: Allocation) -> str | None:
        holding = block.holding if block.freed_at else census.holdings.get(block.address)
        if holding and holding.kind not in ("held by a name", "saved for backward", "buffer"):
            return ""
        return holding.family if holding else None if block.freed_at else UNNAMED

    survivors = {
        _maker(levels, each): family_of(each) for each in levels.blocks if not each.freed_at
    }
    found = defaultdict(list)
    for block in levels.blocks:
        if (family := family_of(block)) is None:
            family = survivors.get(_maker(levels, block)) if block.origin else UNNAMED
        found[family or ""].append(block)
    return found


def _growth(blocks: list[Allocation], ends: list[int]) -> int:
    """The bytes that a step adds. `ends` has the last entry before each step, and after the last.

    The newest block may still count for a local variable, so one step may add nothing. Batches of
    varying size can rise by chance, so where the blocks get no more, the rise must be even.
    """
    alive = [[each.bytes for each in blocks if each.born <= end < each.died] for end in ends]
    rises = [sum(later) - sum(earlier) for earlier, later in pairwise(alive)]
    is_more = sum(len(later) > len(earlier) for earlier, later in pairwise(alive)) >= 2
    is_steady = min(rises) >= 0 and (is_more or len(set(rises)) == 1)
    return sorted(rises)[1] if is_steady else 0


def _statement_that_keeps(family: str, sources: list[SourceRange]) -> SourceRange | None:
    """A line that adds to the holder by its name. Of several, the nearest to the tensor's maker."""
    if family == UNNAMED:
        return None
    name = re.findall(r"[^\W\d]\w*", re.sub(r"\[.*?\]| in \w+\(\)", "", family))[-1:]
    adds = re.compile(
        rf"[\w.]*\b{''.join(name)}(\[.*\])?(\.(setdefault\(.*\)\.)?(append|appendleft|extend|add|insert|update)\(.*\)|\s*\+=.*)"
        rf"|[\w.]*\b{''.join(name)}\[.*\]\s*=[^=].*"
    )
    for document in dict.fromkeys(each._document for each in sources):
        near = next(each for each in sources if each._document is document)
        if not is_installed(near.file):
            found = (
                (n, adds.search(text.partition("  #")[0].rstrip()))
                for n, text in document.lines.items()
            )
            if lines := sorted(
                ((n, m) for n, m in found if m), key=lambda each: abs(each[0] - near.line)
            ):
                line, match = lines[0]
                return document.range(line, match.start(), line, match.end(), near._function)
    return None
