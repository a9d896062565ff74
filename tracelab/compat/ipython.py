"""IPython's cells, completer and autoreload, in one form for every supported IPython.

Nothing here imports IPython unless a shell is running.
"""

from __future__ import annotations

import linecache
import re
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

# IPython 9's autoreload compiles an edited method inside a class of this name.
AUTORELOAD_CLASS = "__autoreload_class__"
# The `open` that IPython gives to cells calls this, and not the one in `builtins`.
OPEN_IN_CELLS = "IPython.core.interactiveshell", "io_open"
_CELL_MAGIC = re.compile(r"\s*%%(\w+).*\n")
_TIME_MAGIC = re.compile(r"[ \t]*(?:[\w, ]+=\s*)?%time\s+(?:--no-raise-error\s+)?(.+)")


class CellPart(NamedTuple):
    """Code that stands in a cell of the history."""

    code: str
    cell: str  # The whole cell, as it was written.
    number: int | None
    lines_above: int = 0


def ipython_shell() -> Any:
    module = sys.modules.get("IPython")
    return module.get_ipython() if module else None


def cell_filenames() -> list[str]:
    """The name under which each cell was compiled, oldest first."""
    return sorted(_compiled_cells(), key=lambda filename: cell_number(filename) or 0)


def is_cell(filename: str) -> bool:
    return filename in _compiled_cells()


def _compiled_cells() -> Mapping[str, Any]:
    shell = ipython_shell()
    if shell is None:
        return {}
    before_ipython_8 = getattr(linecache, "_ipython_cache", {})
    return getattr(shell.compile, "_filename_map", before_ipython_8)


def cell_number(filename: str) -> int | None:
    """The n of `In[n]` for a compiled cell. On IPython 7 a silent cell has none."""
    shell = ipython_shell()
    if hasattr(shell.compile, "_filename_map"):
        return int(shell.compile._filename_map[filename])
    # IPython 7 keeps no numbers, so look for the cell's text in the history.
    text, history = "".join(linecache.getlines(filename)), shell.history_manager
    wanted = text.rstrip("\n")
    runs = [n for n, compiled in enumerate(history.input_hist_parsed) if n and compiled == wanted]
    name_of = shell.compile.get_code_name
    exact = [n for n in runs if name_of(history.input_hist_raw[n], text, n) == filename]
    below_magics = [
        n
        for n, cell in enumerate(history.input_hist_raw)
        if any(_ran_as(body.code, text) for _, body in _bodies(cell, n))
    ]
    return max([*(exact or runs), *below_magics], default=None)


def newest_cell_number() -> int:
    """`shell.execution_count` will not do: some versions count up before a cell, some after."""
    return len(ipython_shell().history_manager.input_hist_raw) - 1


def cell_as_written(compiled: str, number: int | None) -> CellPart:
    """Where the history has the code that IPython turned into this Python, if it has it.

    A magic such as %%capture runs its body as a cell of its own, which the history does not hold.
    That has the number of the cell around it, or of the next. Silent cells are numbered too.
    """
    history = ipython_shell().history_manager.input_hist_raw
    for at in reversed(range(len(history))[: number + 1][-2:]) if number is not None else ():
        cell = history[at]
        for part in [CellPart(cell, cell, number), *(body for _, body in _bodies(cell, at))]:
            if _ran_as(part.code, compiled):
                return part
    return CellPart(compiled, compiled, number)


def _bodies(cell: str, number: int) -> Iterator[tuple[str, CellPart]]:
    """Each cell magic at the top of a cell, with all that stands below it."""
    start = 0
    while magic := _CELL_MAGIC.match(cell, start):
        start = magic.end()
        yield magic[1], CellPart(cell[start:], cell, number, cell.count("\n", 0, start))


def _ran_as(written: str, compiled: str) -> bool:
    # A magic's call may have been given an `await`, and an option that says so.
    plain = re.sub(r"await (get_ipython\(\)\.\w+\('trace', .)--awaited ", r"\1", compiled)
    return textwrap.dedent(as_python(written)).strip() == textwrap.dedent(plain).strip()


def as_python(code: str) -> str:
    """With its magics turned into calls. It is empty if that fails."""
    try:
        return str(ipython_shell().input_transformer_manager.transform_cell(code))
    except (SyntaxError, RuntimeError):
        return ""


def is_timed(filename: str) -> bool:
    """%time and %%time compile all their code under these names, and keep no text of it."""
    return filename in ("<timed exec>", "<timed eval>") and ipython_shell() is not None


def timed_parts() -> Iterator[CellPart]:
    """The code of each %time and %%time in the history, newest first."""
    history = ipython_shell().history_manager.input_hist_raw
    for number, cell in reversed(list(enumerate(history))):
        if "%time" in cell:
            yield from (body for magic, body in _bodies(cell, number) if magic == "time")
            for above, line in enumerate(cell.split("\n")):
                if magic := _TIME_MAGIC.match(line):
                    yield CellPart(magic[1], cell, number, above)


def autoreloaded_file(namespace: Mapping[str, Any]) -> str | None:
    """The file of a function's globals, if autoreload may have compiled it under another name.

    IPython 9 compiles an edited function alone, and names its file "<string>", or after the
    file of its decorator.
    """
    if "IPython.extensions.deduperreload" not in sys.modules:
        return None
    filename = namespace.get("__file__")
    return filename if isinstance(filename, str) else None


def add_completer(shell: Any, complete: Callable[[str], tuple[str, list[str]]]) -> None:
    """`complete` takes the line up to the cursor. It gives the last word, and its matches."""
    from IPython.core import completer

    def match_word(word: str) -> list[str]:
        """Before IPython 8.6, a match replaces the word as IPython splits the line."""
        typed, matches = complete(shell.Completer.text_until_cursor)
        return [word + match.removeprefix(typed) for match in matches]

    def match_context(context: Any) -> dict[str, Any]:
        typed, matches = complete(context.text_until_cursor)
        found = [completer.SimpleCompletion(match) for match in matches]
        return {"completions": found, "matched_fragment": typed, "suppress": bool(found)}

    matcher: Any = match_word
    if hasattr(completer, "context_matcher"):
        matcher = completer.context_matcher(identifier="tracelab")(match_context)
    shell.Completer.custom_matchers.append(matcher)
