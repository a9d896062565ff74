"""The exceptions that tracelab adds to Python's own, and how it owns up to a fault of its own."""

from __future__ import annotations

import os
import traceback

from tracelab.records import FindingRecord, one_line


class ReplayError(RuntimeError):
    """A replay would not give what eager gives. The message names the cause and its line."""


class InternalFault(BaseException):
    """Raised in strict mode for a fault in tracelab. No `except Exception` can swallow it."""


def fault_note(error: Exception, consequence: str) -> FindingRecord:
    """The note for an exception in tracelab's own code. With TRACELAB_STRICT=1 it raises."""
    if os.environ.get("TRACELAB_STRICT") == "1":
        raise InternalFault(consequence) from error
    own = [f for f in traceback.extract_tb(error.__traceback__) if "tracelab" in f.filename]
    where = f" in {os.path.basename(own[-1].filename)}:{own[-1].lineno}" if own else ""
    message = (
        f"tracelab itself failed{where} ({type(error).__name__}: "
        f"{one_line(message_of(error), 200)}). This is no fault of your code. {consequence}"
    )
    fix = "Please report it. With TRACELAB_STRICT=1 in the environment, it raises with a traceback."
    return FindingRecord("internal", "note", message, fix)


def message_of(error: BaseException) -> str:
    """`str(error)`, which for a user's own class of exception can raise in turn."""
    try:
        return str(error)
    except Exception:
        return "(its message cannot be printed)"
