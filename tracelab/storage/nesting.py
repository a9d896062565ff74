"""Checks that a loaded run's calls and events lie as those of a real run do."""

from __future__ import annotations

from itertools import pairwise

from tracelab.records import CallRecord, EventRecord, Run


def check_nesting(run: Run) -> None:
    """Calls and events must come in run order, each inside its caller and after what that did
    before. Every walk over a run relies on that. It raises ValueError."""
    if any(a.calls_before > b.calls_before for a, b in pairwise(run.events)):
        raise ValueError("the events are out of order")
    actions: list[CallRecord | EventRecord] = [*run.events, *run.calls]
    around: list[CallRecord] = []
    at = 0
    for action in sorted(actions, key=_calls_before):
        caller = action.parent if isinstance(action, CallRecord) else action.call
        while around and around[-1].index != caller:
            at = around.pop().end
        end = around[-1].end if around else len(run.ops)
        if not at <= action.start <= action.end <= end or (caller is not None and not around):
            noun = "call" if isinstance(action, CallRecord) else "event"
            raise ValueError(f"{noun} {action.index} does not lie inside its parent")
        if isinstance(action, CallRecord):
            around.append(action)
        at = action.start if isinstance(action, CallRecord) else action.end


def _calls_before(action: CallRecord | EventRecord) -> int:
    return action.index if isinstance(action, CallRecord) else action.calls_before
