"""Stops in the debugger, in the user's frame, at an op that matches a condition."""

from __future__ import annotations

import bdb
import sys
from collections.abc import Callable
from contextlib import nullcontext
from types import FrameType
from typing import Any

from tracelab.api.handles import Op, Owner
from tracelab.api.past_frames import PastFrame
from tracelab.capture.forward.modules import matches
from tracelab.capture.forward.recorder import running_recorder
from tracelab.capture.forward.stacks import user_frames
from tracelab.capture.observers import OpObserver
from tracelab.checks.failures.non_finite import has_infinite_argument, non_finite_sources
from tracelab.compat.ipython import ipython_shell
from tracelab.compat.torch_internals import no_torch_function
from tracelab.display.text.encoding import for_stdout
from tracelab.facts.describe import op_text
from tracelab.ops import Tag, has_tag
from tracelab.records import OpRecord
from tracelab.tensors.snapshots import non_finite

BreakOn = str | Callable[[Op], object]


class Breaker(OpObserver):
    """Enters the debugger after each op that meets the condition.

    Call `trial_ended` after a trial pass, which runs when the user's frames are gone.
    """

    def __init__(self, owner: Owner, condition: BreakOn) -> None:
        self._frames: dict[int, PastFrame] = {}  # By op, while a trial pass may still follow.
        self.owner = owner
        self.condition = condition
        self._stopped_in: set[int] = set()
        self._has_met_nan = False  # After a NaN in the forward pass, bad gradients are expected.

    def op_ended(self, op: OpRecord, frame: FrameType) -> None:
        __tracebackhide__ = True
        if self._is_met(op) and (user := next(user_frames(frame), None)):
            print(for_stdout(f"tracelab stopped after {op_text(self.owner.run, op)}."))
            _debug(user)
        elif self._awaits_trial() and any(value.requires_grad for value in op.outputs):
            if (recorder := running_recorder()) and (user := next(user_frames(frame), None)):
                with recorder.writer, no_torch_function():
                    self._frames[op.index] = PastFrame(user, op, recorder.value_of)

    def backward_ended(self, frame: FrameType) -> None:
        """The engine cannot wait at a prompt, so the stop comes as backward() returns."""
        __tracebackhide__ = True
        self._frames.clear()
        if (op := self._spoiler()) and (user := next(user_frames(frame), None)):
            self._has_met_nan = True
            where = op_text(self.owner.run, op)
            stopped = f"tracelab stopped after the backward pass, in which {where} made NaN or inf."
            print(for_stdout(stopped))
            _debug(user)

    def trial_ended(self) -> None:
        """Show the line of the op that spoiled a gradient, with the variables that it had."""
        frames, self._frames = self._frames, {}
        if (op := self._spoiler()) and (frame := frames.get(op.index)):
            name = "_op" if "op" in frame.variables else "op"
            stopped = (
                f"tracelab stopped after its trial backward pass, in which "
                f"{op_text(self.owner.run, op)} made NaN or inf.\nThe tensors here are as that op "
                f"saw them. See also {name}.inputs, {name}.grad_output and {name}.grad_input."
            )
            print(for_stdout(stopped))
            debugger = _debugger_class()()
            debugger.reset()
            debugger.interaction(None, frame.traceback(self.owner, {name: Op._of(self.owner, op)}))

    def _awaits_trial(self) -> bool:
        is_open = self.condition == "nan" and not self._has_met_nan
        return is_open and not self.owner.run.gradients.passes

    def _spoiler(self) -> OpRecord | None:
        """The op whose backward made the first NaN or inf of the run, in the newest pass."""
        run = self.owner.run
        if self.condition != "nan" or self._has_met_nan or not run.gradients.passes:
            return None
        sources = non_finite_sources(run, run.gradients.passes[-1])
        return run.ops[sources[0].node.op] if sources else None

    def _is_met(self, op: OpRecord) -> bool:
        if callable(self.condition):
            return bool(self.condition(Op._of(self.owner, op)))
        if self.condition == "nan":
            is_met = _makes_non_finite(op)
            self._has_met_nan |= is_met
            return is_met
        for call in self.owner.run.enclosing(op.call):
            if matches(call.module.path, (self.condition,)):
                around = {outer.index for outer in self.owner.run.enclosing(call.index)}
                if self._stopped_in.isdisjoint(around):  # Once for each call, at its first op.
                    self._stopped_in.add(call.index)
                    return True
        return False


def _makes_non_finite(op: OpRecord) -> bool:
    """NaN that no input had, or inf from finite inputs. A mask's deliberate inf does not count."""
    made = non_finite(op.outputs)
    if not made or has_tag(op, Tag.UNINITIALISED):
        return False
    given = [value for value in non_finite(op.inputs) if value.producer is not None]
    if any(value.stats and value.stats.nan for value in made):
        return not any(value.stats and value.stats.nan for value in given)
    return not non_finite(op.inputs) and not has_infinite_argument(op)


def _debugger_class() -> Any:
    import pdb

    shell = ipython_shell()
    return shell.InteractiveTB.debugger_cls if shell else pdb.Pdb


def _debug(frame: FrameType) -> None:
    kind: Any = _debugger_class()

    class Debugger(kind):  # type: ignore[misc]
        def stop_here(self, frame: FrameType) -> bool:
            """IPython would print a line for each frame of tracelab's that it skips."""
            # By module, since the methods that a dataclass generates have no file.
            is_own = str(frame.f_globals.get("__name__")).partition(".")[0] == "tracelab"
            return not is_own and bool(super().stop_here(frame))

        def interaction(self, *args: Any) -> None:
            """What the user evaluates at the prompt is no part of the run."""
            recorder = running_recorder()
            with recorder.suspension if recorder else nullcontext():
                super().interaction(*args)

    debugger = Debugger(skip=["tracelab", "tracelab.*"])
    # `set_trace` alone would stop on the next line to run. Prompt here, then hand over to it.
    debugger.reset()
    outer: FrameType | None = frame
    while outer:
        outer.f_trace, debugger.botframe = debugger.trace_dispatch, outer
        outer = outer.f_back
    debugger.set_step()
    debugger.interaction(frame, None)
    if debugger.quitting:
        raise bdb.BdbQuit
    if debugger.breaks or debugger.stoplineno != -1 or debugger.stopframe is not debugger.botframe:
        sys.settrace(debugger.trace_dispatch)
