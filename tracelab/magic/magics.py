"""%trace and %%trace."""

from __future__ import annotations

import sys
from asyncio import CancelledError
from bdb import BdbQuit
from collections.abc import Awaitable
from functools import partial
from importlib import import_module
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import (
    Magics,
    line_cell_magic,
    magics_class,
    needs_local_scope,
    no_var_expand,
)

from tracelab.api.profiles import Profile, profile_of
from tracelab.api.traces import Trace
from tracelab.api.tracing import Recording, last
from tracelab.capture.forward.recorder import running_recorder
from tracelab.capture.options import Options
from tracelab.capture.tracebacks import hide_own_frames
from tracelab.checks.runner import findings_of
from tracelab.compat.ipython import add_completer
from tracelab.display.text.encoding import for_stdout
from tracelab.display.text.findings import finding_text
from tracelab.magic.awaiting import AWAITED, await_magics, cancelled_by_ctrl_c
from tracelab.magic.options import complete, parse_options
from tracelab.magic.program import Program
from tracelab.records import one_line
from tracelab.source import texts
from tracelab.source.sightings import Look


@magics_class
class TraceMagics(Magics):
    """Provides the magic, and remembers the running cell so that ranges can point into it."""

    running_cell = ""

    def note_cell(self, info: Any) -> None:
        self.running_cell = info.raw_cell
        texts.note_cell(info.raw_cell, getattr(info, "cell_id", None))

    def note_models(self, result: Any) -> None:
        """Before a later cell can replace a layer, or autoreload a class."""
        shell: Any = self.shell
        Look().at_all_in(list(shell.user_ns.values()))

    def show_cause(self, result: Any) -> None:
        """A traceback is long, and its end is what the user sees. So the cause follows it."""
        trace, error = last(), getattr(result, "error_in_exec", None)
        if trace is None or error is None or trace.error is not error:
            return
        if isinstance(error, Exception) and not isinstance(error, UsageError | BdbQuit):
            for cause in [each for each in findings_of(trace._run) if each.severity == "error"][:1]:
                print(for_stdout(f"tracelab: {finding_text(cause)}"))

    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    def trace(
        self, line: str, cell: str | None = None, local_ns: Any = None
    ) -> Trace | Profile | Awaitable[Trace | None] | None:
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
            Run no trial backward pass. Such a pass leaves .grad alone, and
            runs when the code has no backward pass of its own.
        --diagnose, --no-diagnose
            Run the experiments, or do not. They test what a prediction
            depends on, and whether a cache agrees. Without either option
            they run if the model is small.
        --keep shapes|stats|auto|all|GLOB[,GLOB...]
            What to keep of each tensor. The default, auto, keeps tensors up to
            tracelab.settings.memory_budget. Globs name modules, as in encoder.*
        --break nan|GLOB
            Enter the debugger at the op that makes a NaN or inf, or at the first
            op of each call of a matching module.
        --ignore KIND[,KIND...]
            Leave out these kinds of finding, such as unused.
        --labels EXPRESSION
            Names for the positions of a sequence, as in --labels tokens. The
            viewer shows them on the sequence axis. With a tokenizer, or a dict
            from numbers to words, the samples of a loss are in words.
        --meta KEY=VALUE
            Add a note to the trace's metadata. It may be repeated.
        --profile
            Measure the code's memory and time, and hear what torch.compile makes
            of it. The code runs 12 to 20 times. Only -o and --ignore go with it.
        --symbolic
            Trace sizes and .item() too, so that t.to_fx() follows them.
        --
            End the options, for code that begins like one.
        """
        __tracebackhide__ = True
        shell: Any = self.shell
        options, returns, code = parse_options(line.removeprefix(AWAITED))
        if cell is not None and code and not code.startswith("#"):
            raise UsageError(
                f"%%trace takes only options on its first line. Move {code!r} below it."
            )
        if running_recorder():
            raise UsageError(
                "A trace is already running, and traces cannot be nested. Remove the inner one."
            )
        namespace = shell.user_ns if local_ns is None else local_ns
        source, is_cell = code if cell is None else cell, cell is not None
        title = one_line(source.strip().split("\n")[0], 80)
        program = Program(shell, self.running_cell, source, is_cell)
        if program.awaits and not line.startswith(AWAITED):
            raise UsageError(
                "This code has `await`. That needs %autoawait on, and %load_ext tracelab in an "
                "earlier cell."
            )
        if options.pop("profile", False):
            if options.keys() - {"ignore"}:
                raise UsageError("With --profile, the only other options are -o and --ignore.")
            if program.awaits:
                raise UsageError("--profile cannot time code that awaits. Await above the magic.")
            step = partial(program.run, shell.user_ns, namespace)
            ignore = _parsed(options).ignore
            profile = profile_of(step, title, sys._getframe(), ignore)
            profile._ipython_display_()
            return profile if returns else None
        if "labels" in options:
            options["labels"] = _labels(options["labels"], shell.user_ns, namespace)
        recording = Recording(_parsed({"diagnose": None} | options))
        recipe = program.recipe(shell.user_ns, namespace)

        async def awaited() -> Trace | None:
            __tracebackhide__ = True
            trace = recording._begin(title, sys._getframe(), None, [namespace, shell.user_ns])
            try:
                with cancelled_by_ctrl_c(shell):
                    await recording._await(program.run_async, (shell.user_ns, namespace), recipe)
            except (Exception, KeyboardInterrupt, CancelledError) as error:
                trace._ipython_display_()
                hide_own_frames(error)
                raise
            trace._ipython_display_()
            return trace if returns else None

        if line.startswith(AWAITED):
            return awaited()
        trace = recording._begin(title, sys._getframe(), None, [namespace, shell.user_ns])
        try:
            recording._run(program.run, (shell.user_ns, namespace), {}, recipe)
        except (Exception, KeyboardInterrupt) as error:
            trace._ipython_display_()
            hide_own_frames(error)
            raise
        trace._ipython_display_()
        return trace if returns else None


def _parsed(options: dict[str, Any]) -> Options:
    try:
        return Options.parse(**options)
    except (TypeError, ValueError) as error:
        raise UsageError(str(error)) from None


def _labels(expression: str, user_ns: dict[str, Any], local_ns: dict[str, Any]) -> Any:
    try:
        return eval(expression, user_ns, local_ns)
    except Exception as error:
        raise UsageError(
            f"--labels takes a variable or an expression that gives a list or a tokenizer. "
            f"{expression} gave {type(error).__name__}: {error}"
        ) from None


def install(shell: Any) -> None:
    magics = TraceMagics(shell)
    shell.register_magics(magics)
    shell.events.register("pre_run_cell", magics.note_cell)
    shell.events.register("post_run_cell", magics.show_cause)
    shell.events.register("post_run_cell", magics.note_models)
    shell.input_transformers_post.append(partial(await_magics, shell))
    add_completer(shell, partial(complete, shell))
    import_module("tracelab.display.notebook")  # Now, so that the first picture need not wait.
