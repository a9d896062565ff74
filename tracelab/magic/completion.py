"""Tab completion of options and module paths."""

from __future__ import annotations

import re
from typing import Any

from IPython.core.completer import CompletionContext, SimpleCompletion, context_matcher
from torch import nn

from tracelab.capture import source
from tracelab.config import FINDING_KINDS, KEEP_LEVELS
from tracelab.magic.options import FLAGS, VALUED
from tracelab.traces import Trace


def completions(shell: Any, line: str) -> tuple[str, list[str]]:
    """The text that is being typed, and what it may become."""
    if match := re.search(r"\[[\"']([^\"']*)$", line):
        name = re.search(r"(\w+)$", line[: match.start()])
        trace = shell.user_ns.get(name[1]) if name else None
        paths = [call.path for call in trace.calls] if isinstance(trace, Trace) else []
        return match[1], paths
    if not (match := re.search(r"%trace\s+((?:.*\s)?)(\S*)$", line)):
        return "", []
    previous, word = (match[1].split() or [""])[-1], match[2]
    if previous == "--ignore":
        return word.rpartition(",")[2], list(FINDING_KINDS)
    if previous in ("--keep", "--break"):
        models = [v for k, v in shell.user_ns.items() if isinstance(v, nn.Module) and k[0] != "_"]
        paths = [path for model in models for path, _ in model.named_modules() if path]
        return word.rpartition(",")[2], [
            *(KEEP_LEVELS if previous == "--keep" else ["nan"]),
            *paths,
        ]
    return word, [*FLAGS, *VALUED] if word.startswith("-") else []


@context_matcher(identifier="tracelab")
def complete(context: CompletionContext) -> Any:
    typed, choices = completions(source.ipython_shell(), context.text_until_cursor)
    found = [SimpleCompletion(c) for c in dict.fromkeys(choices) if c.startswith(typed)]
    return {"completions": found, "matched_fragment": typed, "suppress": bool(found)}
