"""Tab completion of options and module paths."""

from __future__ import annotations

import re
from typing import Any

from torch import nn

from tracelab.api.traces import Trace
from tracelab.checks.registry import KINDS
from tracelab.config import KEEP_LEVELS
from tracelab.magic.options import FLAGS, VALUED


def _choices(shell: Any, line: str) -> tuple[str, list[str]]:
    """The text that is being typed, and all that may stand in its place."""
    if match := re.search(r"\[[\"']([^\"']*)$", line):
        name = re.search(r"(\w+)$", line[: match.start()])
        trace = shell.user_ns.get(name[1]) if name else None
        paths = [call.path for call in trace.calls] if isinstance(trace, Trace) else []
        return match[1], paths
    if not (match := re.search(r"%trace\s+((?:.*\s)?)(\S*)$", line)):
        return "", []
    previous, word = (match[1].split() or [""])[-1], match[2]
    if previous == "--ignore":
        return word.rpartition(",")[2], sorted(KINDS)
    if previous in ("--keep", "--break"):
        models = [v for k, v in shell.user_ns.items() if isinstance(v, nn.Module) and k[0] != "_"]
        paths = [path for model in models for path, _ in model.named_modules() if path]
        return word.rpartition(",")[2], [
            *(KEEP_LEVELS if previous == "--keep" else ["nan"]),
            *paths,
        ]
    return word, [*FLAGS, *VALUED] if word.startswith("-") else []


def complete(shell: Any, line: str) -> tuple[str, list[str]]:
    """The text that is being typed, and what it may become."""
    typed, choices = _choices(shell, line)
    return typed, [choice for choice in dict.fromkeys(choices) if choice.startswith(typed)]
