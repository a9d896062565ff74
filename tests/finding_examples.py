"""Reads and runs the examples in docs/examples.md."""

import re
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import pytest

PAGE = Path(__file__).parents[1] / "docs" / "examples.md"
RAISING = {"exception", "overwritten"}  # The kinds whose faulty example ends in a RuntimeError.


class Example(NamedTuple):
    diff: str
    headline: str
    fix: str


def examples():
    pattern = r"### `(.+?)`\n\n```diff\n(.*?)\n```\n\n> (.*?)\n(?:\n\*\*Fix:\*\* (.*?)\n)?"
    return {
        kind: Example(*rest) for kind, *rest in re.findall(pattern, PAGE.read_text(), re.DOTALL)
    }


def findings_of(kind, is_faulty, folder):
    diff = examples()[kind].diff
    setup = re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
    lines = (line[1:] for line in diff.splitlines() if line[0] != ("+" if is_faulty else "-"))
    (path := folder / f"example_{is_faulty}.py").write_text(text := "\n".join(lines))
    code, variables = compile(text, str(path), "exec"), {}
    exec(setup, variables)
    if "tracelab." in text:
        exec(code, variables)
        return variables.get("w", variables.get("t")).findings
    ending = pytest.raises(RuntimeError) if is_faulty and kind in RAISING else nullcontext()
    with ending, eval("tracelab.record(diagnose=True)", variables) as t:
        exec(code, variables)
    return t.findings
