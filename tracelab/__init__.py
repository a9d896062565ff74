"""tracelab: a PyTorch debugger that lives in Jupyter. Start with `%load_ext tracelab`."""

from __future__ import annotations

from typing import Any

from tracelab.api import last, load, record, trace
from tracelab.config import settings
from tracelab.diff import Diff
from tracelab.errors import ReplayError
from tracelab.handles import Call, Finding, Op, Value
from tracelab.records import SourceRange
from tracelab.traces import Trace
from tracelab.watching import Watch, watch

__version__ = "0.1.0"
__all__ = [
    "Call",
    "Diff",
    "Finding",
    "Op",
    "ReplayError",
    "SourceRange",
    "Trace",
    "Value",
    "Watch",
    "last",
    "load",
    "record",
    "settings",
    "trace",
    "watch",
]


def load_ipython_extension(shell: Any) -> None:
    from tracelab.magic.magics import install

    install(shell)


def _jupyter_labextension_paths() -> list[dict[str, str]]:
    return [{"src": "labextension", "dest": "tracelab"}]
