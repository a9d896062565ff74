"""Reads the user's frames off the Python stack."""

from __future__ import annotations

import inspect
import multiprocessing
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from types import CodeType, FrameType

import torch
from torch import nn

import tracelab
from tracelab.compat.compiler import is_compile_wrapper, is_in_compiled_code
from tracelab.compat.engine import is_in_checkpoint
from tracelab.compat.ipython import autoreloaded_file
from tracelab.records import CallRecord, Code, Stack
from tracelab.source.ranges import listing_of
from tracelab.source.texts import is_installed

TRACELAB_DIR = os.path.dirname(tracelab.__file__) + os.sep
# A worker's batch is unpacked inside `multiprocessing`, which is not the user's code.
_LIBRARIES = (os.path.dirname(each.__file__ or "") + os.sep for each in (torch, multiprocessing))
HIDDEN = (*_LIBRARIES, TRACELAB_DIR, "<eval_with_key>")
# Given a running `forward` and its module, it opens a call for it, and says whether it did.
OpenForward = Callable[[FrameType, nn.Module], bool]


def is_hidden(frame: FrameType) -> bool:
    if not frame.f_code.co_filename.startswith(HIDDEN):
        return False
    return (autoreloaded_file(frame.f_globals) or TRACELAB_DIR).startswith(HIDDEN)


def _is_event_loop(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "asyncio.events"


def user_frames(frame: FrameType | None, stop: FrameType | None = None) -> Iterator[FrameType]:
    """The frames outside torch and tracelab, innermost first."""
    while frame is not None and frame is not stop:
        if not is_hidden(frame):
            yield frame
        frame = frame.f_back


@dataclass(slots=True, eq=False)
class CallScope:
    """A module call that is running, or the traced code as a whole."""

    frame: FrameType | None  # A walk of the stack stops at this frame.
    stack: Stack  # The stack from `frame` outwards.
    call: CallRecord | None = None
    module: nn.Module | None = None
    forwards: tuple[FrameType, ...] = ()  # Frames named `forward` that need no call of their own.
    # The scope's one frame of user code, once it is known. Its ops need no walk of the stack.
    body: FrameType | None = None
    body_code: Code | None = None

    def drop_frames(self) -> None:
        """Frames refer to the scope through their variables, which would be a cycle."""
        self.frame, self.body, self.forwards = None, None, ()


class Stacks:
    """Turns a frame into a `Stack`. `scopes` has the open module calls, innermost last."""

    def __init__(self, top: CallScope) -> None:
        self.scopes = [top]
        self.met_compiled = False
        # Where a tensor became a Python value, in code that torch.compile would have traced.
        self.compiled_reads: dict[tuple[Code, int], None] = {}
        self.checkpoint_calls: set[tuple[Code | None, int]] = set()  # Where the user starts one.
        # By `id`: each code object, its source unless it is hidden, and whether it is a `forward`.
        self._codes: dict[int, tuple[CodeType, Code | None, bool]] = {}

    def read(self, start: FrameType | None, open_forward: OpenForward | None = None) -> Stack:
        """The stack from `start` outwards. It walks no further than the innermost module call.

        `open_forward` is told of each `forward` on the way that did not come through `__call__`.
        """
        scope = self.scopes[-1]
        if start is scope.body and start is not None:
            return scope.body_code, start.f_lasti, scope.stack  # type: ignore[return-value]
        stop, frame = scope.frame, start
        found: list[tuple[Code, FrameType]] = []
        while frame is not stop and frame is not None:
            _, code, is_forward = self._codes.get(id(frame.f_code)) or self._meet(frame)
            if is_forward and open_forward and frame not in scope.forwards:
                owner = frame.f_locals.get(frame.f_code.co_varnames[0])
                if isinstance(owner, nn.Module) and owner is not scope.module:
                    if open_forward(frame, owner):
                        return self.read(start, open_forward)
                scope.forwards += (frame,)
            if code is not None:
                found.append((code, frame))
            elif is_in_checkpoint(frame.f_globals) and (user := next(user_frames(frame), None)):
                known = self._codes.get(id(user.f_code)) or self._meet(user)
                self.checkpoint_calls.add((known[1], user.f_lasti))
            frame = frame.f_back
        if frame is not stop:  # Another task runs while the traced code awaits.
            found = list(takewhile(lambda each: not _is_event_loop(each[1]), found))
        stack = scope.stack
        for code, frame in reversed(found):
            stack = (code, frame.f_lasti, stack)
        # A generator can be resumed by another caller, so its stack must be read each time.
        if open_forward and len(found) == 1 and frame is start and start is not None:
            if not start.f_code.co_flags & inspect.CO_GENERATOR:
                scope.body, scope.body_code = start, code
        return stack

    def note_read_out(self, frame: FrameType, stack: Stack) -> None:
        """A library's lines are left out, since they often take another way under the compiler."""
        if stack and not is_hidden(frame) and not is_installed(frame.f_code.co_filename):
            if stack[:2] not in self.compiled_reads and is_in_compiled_code(frame):
                self.compiled_reads[stack[:2]] = None

    def _meet(self, frame: FrameType) -> tuple[CodeType, Code | None, bool]:
        code = frame.f_code
        self.met_compiled |= is_compile_wrapper(code)
        listing = None if is_hidden(frame) else listing_of(code, frame.f_globals)
        self._codes[id(code)] = code, listing, code.co_name == "forward" and code.co_argcount > 0
        return self._codes[id(code)]
