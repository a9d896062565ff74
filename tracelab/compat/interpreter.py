"""Starts another Python that is set up as this one is."""

from __future__ import annotations

import json
import subprocess
import sys
from pathlib import Path

# The working directory must not lend modules, and tracelab may be on no path but this one.
_START = """\
import sys
del sys.path[: not sys.flags.safe_path]
sys.path.insert(0, sys.argv[1])
import tracelab
del sys.path[0]
import json, {module}
sys.exit({module}.main(**json.loads(sys.argv[2])))"""


def python_command(module: str, /, **arguments: object) -> list[str]:
    """The command that calls `main(**arguments)` of a module of tracelab's, with our flags."""
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    flags += ["-u"] * getattr(sys.__stdout__, "write_through", False)
    code, root = _START.format(module=module), str(Path(__file__).parents[2])
    return [sys.executable, *flags, "-c", code, root, json.dumps(arguments)]
