"""How a run ended: by itself, by an error, or because somebody stopped it."""

from __future__ import annotations

from asyncio import CancelledError

from tracelab.records import Failure, Run

INTERRUPTS = KeyboardInterrupt, SystemExit, CancelledError  # The last is Ctrl-C in an `await`.


def is_interrupt(failure: Failure) -> bool:
    """Ctrl-C and `sys.exit` are no faults of the code that they stop."""
    return failure.type in (kind.__name__ for kind in INTERRUPTS)


def errors_of(run: Run) -> list[Failure]:
    return [failure for failure in run.failures if not is_interrupt(failure)]


def was_cut_short(run: Run) -> bool:
    """Whether an error ended the code, or an interrupt did before it had run a backward pass."""
    ends = errors_of(run) if run.gradients.passes else run.failures
    return any(failure.during == "forward" for failure in ends)
