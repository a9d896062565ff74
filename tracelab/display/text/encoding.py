"""Text that `print` can write, whatever the encoding of standard output is."""

from __future__ import annotations

import sys

_LOOK_ALIKES = {
    "─": "-",
    "│": "|",
    "├": "|",
    "└": "`",
    "…": "...",
    "×": "x",
    "→": "->",
    "\N{EN DASH}": "-",
}


def for_stdout(text: str) -> str:
    """Replace only the characters that stdout lacks, as the cp1252 of a pipe on Windows does.

    Those that tracelab draws with become look-alikes, and any other becomes its escape.
    """
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    lacking = {
        ord(c): alike for c, alike in _LOOK_ALIKES.items() if not c.encode(encoding, "ignore")
    }
    return text.translate(lacking).encode(encoding, "backslashreplace").decode(encoding)
