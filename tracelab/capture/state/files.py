"""Keeps the files that code overwrites as it runs again, such as a hook's `torch.save`."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Container
from contextlib import suppress
from threading import get_ident
from typing import Any

from tracelab.capture.patching import hub
from tracelab.capture.patching.patches import Level, Subscription


class SavedFiles:
    """Copies each old file just before one of `threads` overwrites it.

    New files stay, since a compiler's cache or a download may have made them. So do lines that
    are appended to a file, since other programs may append theirs. A file that is opened with "r+"
    is left alone: NumPy maps a dataset that way by default, and only reads it.
    """

    def __init__(self, threads: Container[int]) -> None:
        self.threads = threads
        self._copies: dict[str, str | None] = {}  # By the real path. None for a new file.

    def patches(self) -> list[Subscription]:
        return [
            *hub.OPEN_FILE.to(self._open, Level.RERUN),
            *hub.WRITE_FILE.to(self._write, Level.RERUN),
            *hub.MOVE_FILE.to(self._move, Level.RERUN),
        ]

    def restore(self) -> None:
        """Call it once the patches are gone."""
        for path, copy in list(self._copies.items()):
            if copy and os.path.isfile(path):
                shutil.copyfile(copy, path)  # In place, so that its other names get it too.
                with suppress(PermissionError):  # Only its owner can give it its old time.
                    shutil.copystat(copy, path)
            del self._copies[path]
            if copy:
                os.remove(copy)

    def _open(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        mode = args[1] if len(args) > 1 else kwargs.get("mode")
        if isinstance(mode, str) and ("w" in mode or "x" in mode):
            self._save(args[0] if args else kwargs.get("file"))
        return original(*args, **kwargs)

    def _write(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        self._save(args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("filename")))
        return original(*args, **kwargs)

    def _move(self, original: Any, /, src: Any, dst: Any, **kwargs: Any) -> Any:
        """If an old file moves, as a log does when it is full, `dst` is all that is left of it."""
        __tracebackhide__ = True
        if _real_path(src) in self._copies:
            self._save(dst)
        return original(src, dst, **kwargs)

    def _save(self, name: Any) -> None:
        path = _real_path(name)
        if path is None or path in self._copies or get_ident() not in self.threads:
            return
        is_old = os.path.isfile(path) and os.access(path, os.R_OK | os.W_OK)
        self._copies[path] = _copy_of(path) if is_old else None


def _copy_of(path: str) -> str:
    """If this raises, as on a full disk, the write does not go on either."""
    handle, copy = tempfile.mkstemp(prefix="tracelab-")
    try:
        with open(handle, "wb") as target, open(path, "rb") as source:
            shutil.copyfileobj(source, target)
        shutil.copystat(path, copy)
    except BaseException:
        os.remove(copy)
        raise
    return copy


def _real_path(name: Any) -> str | None:
    """None for a buffer or a descriptor."""
    is_path = isinstance(name, str | bytes | os.PathLike)
    return os.path.realpath(os.fsdecode(name)) if is_path else None
