"""Tells which files other programs write during a check. Only Linux shows that."""

from __future__ import annotations

import glob
import os
import stat
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from tracelab.compat.linux import FolderEvents


def inode_of(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


class OpenFiles:
    """`status in OpenFiles()` says whether some process has that file open for writing."""

    def __init__(self) -> None:
        self._inodes: set[tuple[int, int]] = set()
        self._good_until = 0.0

    def __contains__(self, status: os.stat_result) -> bool:
        if (start := time.monotonic()) > self._good_until:
            self._inodes = set()
            for descriptor in glob.iglob("/proc/[0-9]*/fd/*"):
                with suppress(OSError):
                    if os.lstat(descriptor).st_mode & stat.S_IWUSR:
                        self._inodes.add(inode_of(os.stat(descriptor)))
            # A script that writes many files must not spend its time on this search.
            self._good_until = (now := time.monotonic()) + 4 * (now - start)
        return inode_of(status) in self._inodes


class OtherWrites:
    """Finds the paths that were written more often than the script asked to write them.

    It is right only if it is told of every write of the script's.
    """

    def __init__(self) -> None:
        self._events = FolderEvents()
        self._expected: Counter[str] = Counter()

    def watch(self, path: str) -> None:
        with suppress(OSError):  # The folder is not there yet, or the user's watches are used up.
            self._events.watch(os.path.dirname(path))

    def expect(self, path: str, source: str | None = None) -> None:
        """A file that is moved from `source` while it is open will be closed under its new name."""
        self.watch(path)
        self._expected[path] += 1 + (self._expected[source] if source else 0)

    def __iter__(self) -> Iterator[str]:
        for path in self._events.read():
            if self._expected[path]:
                self._expected[path] -= 1
            else:
                yield path
