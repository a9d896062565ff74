"""Reads and runs the examples in docs/examples.md."""

import contextlib
import re
from pathlib import Path
from typing import NamedTuple

import tracelab

PAGE = Path(__file__).parents[1] / "docs" / "examples.md"


class Example(NamedTuple):
    diff: str
    headline: str
    fix: str


def examples():
    pattern = r"### `(.+?)`\n\n```diff\n(.*?)\n```\n\n> (.*?)\n(?:\n\*\*Fix:\*\* (.*?)\n)?"
    return {
        kind: Example(*rest) for kind, *rest in re.findall(pattern, PAGE.read_text(), re.DOTALL)
    }


def findings_of(diff, is_faulty, folder):
    setup = re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
    lines = (line[1:] for line in diff.splitlines() if line[0] != ("+" if is_faulty else "-"))
    (path := folder / f"example_{is_faulty}.py").write_text(text := "\n".join(lines))
    code, variables = compile(text, str(path), "exec"), {}
    exec(setup, variables)
    if "tracelab." in text:
        exec(code, variables)
        return variables.get("w", variables.get("t")).findings
    with contextlib.suppress(RuntimeError), eval("tracelab.record(diagnose=True)", variables):
        exec(code, variables)
    return tracelab.last().findings
