"""Cleaning up in a way that Ctrl-C cannot skip.

Python raises KeyboardInterrupt between any two lines, also on the first line of a `finally` block
or of `__exit__`. So each cleanup here is registered before the change that it undoes, is harmless
to repeat, and is tried twice.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")


class ExitMethod:
    """Decorates the `__exit__` of a class whose instances have an `Undo` named `_undo`.

    `with` fetches `__exit__` before it calls `__enter__`, and drops it after calling it. The
    cleanups run once more at that drop, in case `__exit__` was interrupted before its first line.
    """

    def __init__(self, method: Callable[..., None]) -> None:
        self.method = method

    def __get__(self, instance: Any, owner: type | None = None) -> Callable[..., None]:
        if instance is None:
            return self.method
        bound = partial(self.method, instance)
        if not instance._undo._actions:  # Fetched inside the block, it must not end the block.
            weakref.finalize(bound, instance._undo.run).atexit = False
        return bound


class Undo:
    """A stack of cleanups. Each must be harmless if its change was never made, or is undone."""

    def __init__(self) -> None:
        self._actions: list[Callable[[], object]] = []

    def push(self, action: Callable[..., object], *args: Any) -> None:
        self._actions.append(partial(action, *args))

    def run(self) -> None:
        """Run the cleanups, newest first. One that is interrupted stays, and runs next time."""
        while self._actions:
            try:
                self._actions[-1]()
            except Exception:
                self._actions.pop()  # To repeat it would only fail again, and block the others.
                raise
            self._actions.pop()

    def after(self, body: Callable[[], T]) -> T:
        """Call `body`, and then run the cleanups however it ends."""
        __tracebackhide__ = True
        try:
            try:
                return body()
            finally:
                self.run()
        finally:
            self.run()

    @property
    def _undo(self) -> Undo:
        return self

    def __enter__(self) -> Undo:
        """`with Undo() as undo` runs the cleanups as the block ends, however it does."""
        return self

    @ExitMethod
    def __exit__(self, *_: object) -> None:
        self.after(lambda: None)
