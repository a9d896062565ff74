"""Top-level `await` in traced code.

IPython calls a magic as a plain function, and a kernel's event loop cannot be entered twice. So
the cell is rewritten to await the magic, and the code runs on the loop that any other cell has.
"""

from __future__ import annotations

import ast
import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from IPython.core.error import UsageError

from tracelab.compat.python import is_awaiting
from tracelab.magic.options import parse_options

# It leads the line of a magic whose result the cell awaits.
AWAITED = "--awaited "


def await_magics(shell: Any, lines: list[str]) -> list[str]:
    """An input transformer, which puts `await` before each call of %trace whose code has one."""
    text = "".join(lines)
    if not shell.autoawait or "_magic('trace'" not in text:
        return lines
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return lines
    encoded = text.encode().splitlines(keepends=True)
    for node in ast.walk(tree):
        match node:
            case ast.Call(
                ast.Attribute(_, "run_line_magic" | "run_cell_magic"),
                [ast.Constant("trace"), ast.Constant(str(line)), *cell],
            ) if node.lineno == node.end_lineno and _awaits(shell, line, cell):
                node.args[1] = ast.Constant(AWAITED + line)
                old, call = encoded[node.lineno - 1], f"await {ast.unparse(node)}".encode()
                encoded[node.lineno - 1] = (
                    old[: node.col_offset] + call + old[node.end_col_offset :]
                )
    return [line.decode() for line in encoded]


def _awaits(shell: Any, line: str, cell: list[ast.expr]) -> bool:
    try:
        code = ast.literal_eval(cell[0]) if cell else parse_options(line)[2]
        text = shell.input_transformer_manager.transform_cell(code)
        compiled = compile(text, "<magic>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    except (SyntaxError, ValueError, UsageError):  # The magic will say what is wrong.
        return False
    return is_awaiting(compiled)


@contextmanager
def cancelled_by_ctrl_c(shell: Any) -> Iterator[None]:
    """In a terminal, Ctrl-C stops the loop and leaves the cell's task, and so its trace, open."""
    task = None
    with suppress(RuntimeError):  # Trio and Curio end their tasks themselves.
        task = asyncio.current_task()

    def cancel(result: Any) -> None:
        is_interrupted = isinstance(getattr(result, "error_in_exec", None), KeyboardInterrupt)
        if task and is_interrupted and not task.get_loop().is_running():
            task.cancel()
            task.get_loop().run_until_complete(asyncio.wait([task]))

    shell.events.register("post_run_cell", cancel)
    try:
        yield
    finally:
        shell.events.unregister("post_run_cell", cancel)
