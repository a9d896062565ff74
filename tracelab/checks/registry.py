"""The registry of checks, and of the kinds of finding that they report.

A check is a function under `@check` in any file of this package. Nothing else lists it:
`docs/examples.py` writes the manual's page of examples from this registry.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from textwrap import dedent
from typing import Any, Literal, NamedTuple, TypeVar

from tracelab.records import FindingRecord

F = TypeVar("F", bound=Callable[..., Any])
# What a check is given: a run's Dataflow, a watch's history, or the result of an experiment.
Stage = Literal["trace", "watch", "experiment", "profile"]
_SEVERITIES = ("error", "warning", "note")


class FindingKind(NamedTuple):
    """How the findings of one kind are ordered, which other kinds they hide, and an example."""

    rank: int  # Among findings of one severity, the lowest rank comes first.
    explains: tuple[str, ...] = ()  # An error or a warning of this kind hides these kinds.
    explains_there: tuple[str, ...] = ()  # It hides these only at its own expression.
    example: str = ""  # A diff, in which "-" starts a faulty line and "+" a mended one.
    follows: tuple[str, ...] = ()  # These kinds can cause it, so it stands behind them.


class Check(NamedTuple):
    """A function that yields findings, with the name by which a note calls it if it raises."""

    name: str
    run: Callable[..., Iterable[Any]]
    stage: Stage = "trace"
    kind: str = ""  # That of its first `@check`, and so of its reports. A user's check has none.


KINDS: dict[str, FindingKind] = {}
CHECKS: dict[Hashable, Check] = {}


def declare_kind(
    kind: str,
    rank: int,
    explains: Iterable[str] = (),
    explains_there: Iterable[str] = (),
    example: str = "",
    follows: Iterable[str] = (),
) -> None:
    """Each kind is declared once. The hundreds of a rank are its family, such as the losses."""
    if kind in KINDS:
        raise ValueError(f"The kind {kind!r} has a rank already.")
    diff = dedent(example).strip("\n")
    KINDS[kind] = FindingKind(rank, tuple(explains), tuple(explains_there), diff, tuple(follows))


# Code outside the checks reports these.
declare_kind(
    "rerun-differs",
    830,
    example="""
     t = tracelab.trace(model, x)
    -model[0].weight.data *= 2
     t = t.rerun({t["1"]: 0})
    """,
)
declare_kind(
    "old-model",
    900,
    example="""
     class Net(nn.Module):
         def forward(self, x): return x.relu()
     net = Net()
     class Net(nn.Module):  # Its cell was edited, and ran again.
         def forward(self, x): return x.tanh()
    +net = Net()
     net(x)
    """,
)
declare_kind(
    "fast-path",
    930,
    example="""
    -torch.compile(model)(x)
    +model(x)
    """,
)
declare_kind(
    "truncated",
    950,
    example="""
    -tracelab.settings.max_ops = 2
    +tracelab.settings.max_ops = 1_000_000
     t = tracelab.trace(model, x)
    """,
)
declare_kind(
    "check-failed",
    970,
    example="""
     @tracelab.register_check
     def reads_a_loss(t):
    -    print(t.steps[0].loss)
    +    print([step.loss for step in t.steps])
     t = tracelab.trace(model, x)
    """,
)
declare_kind("internal", 980)


def check(
    kind: str,
    *,
    rank: int | None = None,
    explains: Iterable[str] = (),
    explains_there: Iterable[str] = (),
    follows: Iterable[str] = (),
    stage: Stage = "trace",
    example: str = "",
) -> Callable[[F], F]:
    """Register a check. One that reports several kinds has this decorator for each.

    Of the checks that report a kind, one declares it, by giving `rank`, what it explains, and an
    example. That goes on from the setup in `docs/examples.py`.
    """
    if rank is not None:
        declare_kind(kind, rank, explains, explains_there, example, follows)

    def register(function: F) -> F:
        CHECKS[function] = Check(function.__name__, function, stage, kind)
        return function

    return register


def built_in_checks(stage: Stage) -> list[Check]:
    """In an order that does not depend on the order of imports."""
    found = (each for each in CHECKS.values() if each.kind and each.stage == stage)
    return sorted(found, key=lambda each: (KINDS[each.kind].rank, each.run.__module__))


def own_checks() -> list[Check]:
    """Those that the user has registered."""
    return [each for each in CHECKS.values() if not each.kind]


def rank_of(finding: FindingRecord) -> tuple[int, float]:
    """The most serious has the lowest. A kind of the user's comes after the built-in ones."""
    kind = KINDS.get(finding.kind)
    return _SEVERITIES.index(finding.severity), kind.rank if kind else float("inf")


def ordering(findings: Iterable[FindingRecord]) -> Callable[[FindingRecord], list[object]]:
    """A key that sorts these by rank, but puts an effect behind each cause that is as serious."""
    ranks = {(each.kind, each.severity): rank_of(each) for each in findings}

    def key(finding: FindingRecord) -> list[object]:
        own, causes = rank_of(finding), KINDS[finding.kind].follows if finding.kind in KINDS else ()
        last = max([own, *(ranks.get((cause, finding.severity), own) for cause in causes)])
        return [last, last != own, own]

    return key


def without_consequences(findings: list[FindingRecord]) -> list[FindingRecord]:
    """One cause gives one finding, so those that only follow from another are left out."""
    alarms = [(f, KINDS[f.kind]) for f in findings if f.severity != "note" and f.kind in KINDS]
    explained = {other for _, kind in alarms for other in kind.explains}
    # A cut is an error only if it is why backward() raised.
    if any((f.kind, f.severity) == ("gradient-cut", "error") for f, _ in alarms):
        explained.add("exception")
    there = {(other, f.source) for f, kind in alarms for other in kind.explains_there}
    return [f for f in findings if f.kind not in explained and (f.kind, f.source) not in there]
