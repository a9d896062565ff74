"""Keeps what is worked out from a run, beside the run and for as long as it lives."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import wraps
from typing import TypeVar

from tracelab.records import Run

T = TypeVar("T")


def per_revision(work_out: Callable[[Run], T]) -> Callable[[Run], T]:
    """Cache a function of a run until the run changes. Its result must not refer to the run."""
    known = weakref.WeakKeyDictionary[Run, tuple[object, T]]()

    @wraps(work_out)
    def cached(run: Run) -> T:
        state = run.revision, len(run.ops), len(run.events)  # Under a debugger it still grows.
        if run not in known or known[run][0] != state:
            known[run] = state, work_out(run)
        return known[run][1]

    return cached
