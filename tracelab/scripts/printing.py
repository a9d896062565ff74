"""How the command prints."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import TextIO

# What tracelab's own text draws with, for an output that has no such characters.
_LOOK_ALIKES = {"─": "-", "│": "|", "├": "|", "└": "`", "…": "...", "×": "x"}


def print_safely(item: object, file: TextIO | None = None) -> None:
    """Print in any encoding, such as the cp1252 of a pipe on Windows."""
    encoding = getattr(file or sys.stdout, "encoding", None) or "utf-8"

    def printable(character: str) -> str:
        # A file's text must not steer the terminal.
        is_harmless = character.isprintable() or character in "\n\t"
        if is_harmless and character.encode(encoding, "ignore"):
            return character
        return _LOOK_ALIKES.get(character) or ascii(character)[1:-1]

    print("".join(map(printable, str(item))), file=file, flush=True)


def say(line: str) -> None:
    """A line of tracelab's own on stderr. A closed terminal must not stop a restore."""
    with suppress(OSError):
        print_safely(f"tracelab: {line}", sys.stderr)
