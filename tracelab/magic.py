"""%trace and %%trace."""

from __future__ import annotations

import ast
import re
import sys
from types import CodeType, FrameType
from typing import Any

from IPython.core.completer import CompletionContext, SimpleCompletion, context_matcher
from IPython.core.error import UsageError
from IPython.core.magic import (
    Magics,
    line_cell_magic,
    magics_class,
    needs_local_scope,
    no_var_expand,
)
from torch import nn

from tracelab.api import Recording
from tracelab.capture import source
from tracelab.capture.patches import running_recorder
from tracelab.capture.session import hide_own_frames
from tracelab.config import FINDING_KINDS, KEEP_LEVELS, suggest
from tracelab.records import one_line
from tracelab.traces import Trace

_FLAGS = {"-o": {}, "--no-backward": {"backward": False}, "--symbolic": {"symbolic": True}}
_VALUED = ("--keep", "--meta", "--break", "--ignore")
_WORD = re.compile(r"""\s*((?:"[^"]*"|'[^']*'|\S)+)""")


def parse_options(line: str) -> tuple[dict[str, Any], bool, str]:
    """The options at the front of a line, whether -o was one, and the code that follows."""
    options: dict[str, Any] = {}
    returns = False
    while match := _WORD.match(line):
        name, equals, value = match[1].partition("=")
        rest = line[match.end() :]
        if match[1] == "--":
            return options, returns, rest.lstrip()
        if match[1] in _FLAGS:
            options |= _FLAGS[name]
            returns |= name == "-o"
        elif name in _VALUED:
            if not equals:
                if not (following := _WORD.match(rest)):
                    raise UsageError(f"{name} needs a value. See %trace?")
                value, rest = following[1], rest[following.end() :]
            _set_option(options, name, value)
        elif re.fullmatch(r"--[a-zA-Z][\w-]*", name) or (
            re.fullmatch(r"-[a-zA-Z]", match[1]) and rest.strip() and not _is_python(line)
        ):
            known = [*_FLAGS, *_VALUED]
            hint = suggest(name, known) or f" The options are {', '.join(known)}."
            raise UsageError(f"%trace has no option {name}.{hint}")
        else:
            break
        line = rest
    return options, returns, line.lstrip()


def _set_option(options: dict[str, Any], name: str, text: str) -> None:
    value = _unquoted(text)
    if name == "--keep":
        # A misspelt level must not pass for a module's path.
        is_level = value in KEEP_LEVELS or (value.isalpha() and suggest(value, KEEP_LEVELS))
        options["keep"] = value if is_level else [glob for glob in value.split(",") if glob]
    elif name == "--break":
        options["break_on"] = value
    elif name == "--ignore":
        options.setdefault("ignore", []).extend(value.split(","))
    else:
        key, equals, item = value.partition("=")
        if not key or not equals:
            raise UsageError(f"--meta takes key=value, not {text}")
        options.setdefault("metadata", {})[key] = _literal(item)


def _unquoted(text: str) -> str:
    return text[1:-1] if re.fullmatch(r"""("[^"]*"|'[^']*')""", text) else text


def _literal(text: str) -> Any:
    """A number only if nothing is lost: 007 and 1.10 stay text."""
    for convert in (int, float):
        try:
            if repr(number := convert(text)) == text and number - number == 0:
                return number
        except ValueError:
            continue
    return {"True": True, "False": False}.get(text, _unquoted(text))


def _is_python(code: str) -> bool:
    try:
        ast.parse(code.strip())
    except SyntaxError:
        return False
    return True


@magics_class
class TraceMagics(Magics):
    running_cell = ""

    def note_cell(self, info: Any) -> None:
        self.running_cell = info.raw_cell
        source.note_cell(info.raw_cell, getattr(info, "cell_id", None))

    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    def trace(self, line: str, cell: str | None = None, local_ns: Any = None) -> Trace | None:
        """Run code once, and show it as a graph with its source, tensors and gradients.

        Usage::

            %trace [options] model(x)
            %trace [options] y = model(x)     # Assignments stay, as with %time.
            t = %trace -o model(x)

            %%trace [options]
            loss = criterion(model(x), y)
            loss.backward()

        Options, which must come first:

        -o
            Return the Trace. Without it nothing is returned; tracelab.last() has it.
        --no-backward
            Run no probe. A probe is a backward pass that leaves .grad alone. It
            runs when the code has no backward pass of its own.
        --keep shapes|stats|auto|all|GLOB[,GLOB...]
            What to keep of each tensor. The default, auto, keeps tensors up to
            tracelab.settings.memory_budget. Globs name modules, as in encoder.*
        --break nan|GLOB
            Enter the debugger at the op that makes a NaN or inf, or at the first
            op of each call of a matching module.
        --ignore KIND[,KIND...]
            Leave out these kinds of finding, such as unused.
        --meta KEY=VALUE
            Add a note to the trace's metadata. It may be repeated.
        --symbolic
            Trace sizes and .item() too, so that a replay follows them.
        --
            End the options, for code that begins like one.
        """
        __tracebackhide__ = True
        shell: Any = self.shell
        options, returns, code = parse_options(line)
        if cell is not None and code and not code.startswith("#"):
            raise UsageError(
                f"%%trace takes only options on its first line. Move {code!r} below it."
            )
        if running_recorder():
            raise UsageError(
                "A trace is already running, and traces cannot be nested. Remove the inner one."
            )
        try:
            recording = Recording(**options)
        except (TypeError, ValueError) as error:
            raise UsageError(str(error)) from None
        namespace = shell.user_ns if local_ns is None else local_ns
        program = _Program(
            shell, self.running_cell, code if cell is None else cell, cell is not None
        )
        title = one_line(code if cell is None else cell.strip().split("\n")[0], 80)
        trace = recording._begin(title, sys._getframe(), None, [namespace, shell.user_ns])
        try:
            recording._run(program.run, (shell.user_ns, namespace), {})
        except Exception as error:
            trace._ipython_display_()
            hide_own_frames(error)
            raise
        trace._ipython_display_()
        return trace if returns else None


class _Program:
    """The magic's code, compiled so that its positions are those in the notebook cell."""

    def __init__(self, shell: Any, running_cell: str, code: str, is_cell: bool) -> None:
        written, line, col = _place(running_cell, code, is_cell)
        blank = len(code) - len(code.lstrip("\n"))
        text = shell.transform_cell(code) if is_cell else code
        lines = source.split_lines(written)
        filename = shell.compile.cache(written, shell.execution_count - 1, f"{written}\n#{line}")
        try:
            tree = ast.parse(text, filename)
        except SyntaxError as error:
            where = f" on line {line + blank + (error.lineno or 1) - 1}" if is_cell else ""
            raise UsageError(
                f"%trace found a SyntaxError{where}: {error.msg}: {(error.text or code).strip()}"
            ) from None
        if not tree.body:
            raise UsageError("%trace needs code to run, as in: %trace model(x)")
        first = source.split_lines(code.lstrip("\n"))[0]
        _shift(tree, line + blank - 1, len(first) - len(first.lstrip()) if is_cell else col)
        document = source.cell_document(written, shell.execution_count - 1)
        source.register(filename, source.Source(lines, document, tree))
        last = tree.body[-1]
        self.result: CodeType | None = None
        body = tree.body[:-1] if isinstance(last, ast.Expr) else tree.body
        if isinstance(last, ast.Expr):
            self.result = shell.compile(ast.Expression(last.value), filename, "eval")
        elif isinstance(last, ast.Assign | ast.AnnAssign | ast.AugAssign):
            target = last.targets[0] if isinstance(last, ast.Assign) else last.target
            if all(isinstance(n, ast.Name | ast.Tuple | ast.Store) for n in ast.walk(target)):
                self.result = compile(ast.unparse(target), filename, "eval")
        try:
            self.body: CodeType = shell.compile(ast.Module(body, []), filename, "exec")
        except SyntaxError as error:
            raise UsageError(f"%trace found a SyntaxError: {error.msg}") from None

    def run(self, user_ns: dict[str, Any], local_ns: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        exec(self.body, user_ns, local_ns)
        return eval(self.result, user_ns, local_ns) if self.result else None


def _place(running_cell: str, code: str, is_cell: bool) -> tuple[str, int, int]:
    """The cell that holds the code, and the line and byte column at which the code starts."""
    caller: FrameType | None = sys._getframe()
    while caller and not ((found := source.source_for(caller.f_code)) and found.document.is_cell):
        caller = caller.f_back
    cell = "\n".join(found.document.lines.values()) if caller and found else running_cell
    lines = source.split_lines(cell)
    if is_cell:
        start = next(
            (n for n, text in enumerate(lines, 1) if text.lstrip().startswith("%%trace")), 0
        )
        if start and "\n".join(lines[start:]).strip() == code.strip():
            return cell, start + 1, 0
        return code, 1, 0
    near = caller.f_lineno if caller else 1
    places = [
        n
        for n, text in enumerate(lines, 1)
        if "trace" in text and code and text.rstrip().endswith(code.rstrip())
    ]
    if not places:
        return code, 1, 0
    number = min(places, key=lambda n: (n < near, abs(n - near)))
    return cell, number, len(lines[number - 1].rstrip().encode()) - len(code.rstrip().encode())


def _shift(tree: ast.AST, lines: int, columns: int) -> None:
    for node in ast.walk(tree):
        if hasattr(node, "lineno"):
            for name, by in (("lineno", lines), ("col_offset", columns)):
                setattr(node, name, getattr(node, name) + by)
                setattr(node, f"end_{name}", getattr(node, f"end_{name}") + by)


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
    return word, [*_FLAGS, *_VALUED] if word.startswith("-") else []


def install(shell: Any) -> None:
    magics = TraceMagics(shell)
    shell.register_magics(magics)
    shell.events.register("pre_run_cell", magics.note_cell)

    @context_matcher(identifier="tracelab")
    def complete(context: CompletionContext) -> Any:
        typed, choices = completions(shell, context.text_until_cursor)
        found = [SimpleCompletion(c) for c in dict.fromkeys(choices) if c.startswith(typed)]
        return {"completions": found, "matched_fragment": typed, "suppress": bool(found)}

    shell.Completer.custom_matchers.append(complete)
