"""Runs a script in this process as `python script.py` would, and records from inside it."""

from __future__ import annotations

import builtins
import os
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType

from tracelab.api.traces import Trace
from tracelab.api.tracing import Recording
from tracelab.capture.forward.stacks import user_frames


class Script:
    """A script and its arguments, as typed. Once it has run it stays `__main__`, for `atexit`."""

    def __init__(self, name: str, arguments: list[str]) -> None:
        self.name, self.arguments = name, arguments
        # Python makes the path absolute, and does not tidy it.
        self.file = os.path.join(os.getcwd(), name) if os.name == "posix" else os.path.abspath(name)

    def run(self) -> None:
        """The caller's own folder must be off `sys.path`."""
        __tracebackhide__ = True
        main, loader = ModuleType("__main__"), SourceFileLoader("__main__", self.file)
        vars(main).update(
            __file__=self.file, __cached__=None, __loader__=loader, __builtins__=builtins
        )
        # A spawned worker knows the script by the second name, and so do the objects that it sends.
        sys.modules["__main__"] = sys.modules["__mp_main__"] = main
        sys.argv = [self.name, *self.arguments]
        if not sys.flags.safe_path:
            sys.path.insert(0, os.path.dirname(os.path.realpath(self.file)))
        exec(compile(loader.get_data(self.file), self.file, "exec", dont_inherit=True), vars(main))

    def begin(self, recording: Recording) -> Trace:
        """Start to record, somewhere inside the running script."""
        frames = [f for f in user_frames(sys._getframe()) if f.f_code.co_filename == self.file]
        trace = recording._begin(
            os.path.basename(self.name), frames[-1].f_back if frames else None, None, []
        )
        recording._session.start()
        return trace
