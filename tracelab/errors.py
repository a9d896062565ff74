"""The exceptions that tracelab adds to Python's own."""


class ReplayError(RuntimeError):
    """A replay would not give what eager gives. The message names the line that pinned it."""
