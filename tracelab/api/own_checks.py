"""Lets users add checks to the registry that the built-in ones are in."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypeVar

from tracelab.api.findings import Finding
from tracelab.api.traces import Trace, trace_of
from tracelab.checks import registry
from tracelab.facts.dataflow import Dataflow
from tracelab.records import FindingRecord

OwnCheck = Callable[[Trace], Iterable[Finding] | Finding | None]
F = TypeVar("F", bound=OwnCheck)


def register_check(check: F) -> F:
    """Run `check(t)` on every trace, also on loaded ones. It yields Findings.

    To define a top-level function again, as when a cell runs twice, replaces the earlier check.
    A check that raises becomes a note. Raises TypeError if `check` is no function.
    """
    if not callable(check):
        raise TypeError(
            f"register_check needs a function of a Trace, not a {type(check).__name__}."
        )
    qualified = getattr(check, "__qualname__", "<")
    key = id(check) if "<" in qualified else (getattr(check, "__module__", None), qualified)
    name = getattr(check, "__name__", type(check).__name__)
    registry.CHECKS[key] = registry.Check(name, partial(_run, check))
    return check


def _run(check: OwnCheck, flow: Dataflow) -> Iterator[FindingRecord]:
    trace = trace_of(flow.run)
    found = check(trace)
    for finding in [found] if isinstance(found, Finding) else found or ():
        if not isinstance(finding, Finding):
            raise TypeError(f"it gave a {type(finding).__name__}, not a tracelab.Finding")
        if not finding._is_about(trace._owner):
            raise ValueError("its Finding blames an op or a call of another trace")
        yield finding._record
