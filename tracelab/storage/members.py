"""Reads the members of a loaded trace file on demand, without holding the file open."""

from __future__ import annotations

import os
import threading
import weakref
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, cast

Fingerprints = dict[str, tuple[int, int]]  # The checksum and the size of each member.


class FileChangedError(ValueError):
    """The file no longer has a member that it had when it was loaded."""


def fingerprints_of(archive: zipfile.ZipFile) -> Fingerprints:
    return {each.filename: (each.CRC, each.file_size) for each in archive.infolist()}


class _FileProxy:
    """Passes for a file that stays open, so that a ZipFile can keep its directory between reads."""

    file: IO[bytes]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.file, name)


class Members:
    """The members of a zip file, as they were when it was loaded.

    The file is open only during a read, because Windows cannot replace or delete an open file.
    So it may be another file by the next read. `read` gives the bytes that the member had at
    first, or raises FileChangedError. It never gives those of another file.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()  # The working directory may change.
        self._lock = threading.Lock()  # The explorer's requests can come on another thread.
        self._proxy = _FileProxy()
        self._stamp: tuple[int, ...] | None = None
        self._rescued: dict[str, bytes] = {}
        self._needed: set[str] = set()
        with self._opened() as archive:
            self.entries = {entry.filename: entry for entry in archive.infolist()}
            self._original = fingerprints_of(archive)
        _loaded.add(self)

    def reserve(self, name: str) -> None:
        """Say that a member will be read later, so that `rescue` keeps it."""
        self._needed.add(name)

    def read(self, name: str) -> bytes:
        if name in self._rescued:
            return self._rescued[name]
        try:
            with self._opened() as archive:
                if self._present.get(name) == self._original[name]:
                    with archive.open(name) as member:
                        return member.read(self.entries[name].file_size + 1)
            change = "replaced"
        except FileNotFoundError:
            change = "moved or deleted"
        except zipfile.BadZipFile:
            if self._present.get(name) == self._original[name]:
                raise  # The directory is whole, and the member is damaged.
            change = "replaced"
        raise FileChangedError(
            f"{self.path} was {change} after it was loaded, so this trace cannot read its "
            "tensors any more. Put the file back, or load it again."
        )

    @contextmanager
    def _opened(self) -> Iterator[zipfile.ZipFile]:
        with self._lock, self.path.open("rb") as file:
            self._proxy.file = file
            status = os.fstat(file.fileno())
            stamp = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            if stamp != self._stamp:
                self._stamp, self._present = None, {}
                self._archive = zipfile.ZipFile(cast(IO[bytes], self._proxy))
                self._stamp, self._present = stamp, fingerprints_of(self._archive)
            yield self._archive

    def _keep_what_is_not_in(self, successor: Fingerprints) -> None:
        for name in self._needed:
            if successor.get(name) != self._original[name]:
                with suppress(Exception):  # A damaged member must not stop the save.
                    self._rescued[name] = self.read(name)
        self._stamp = None


_loaded: weakref.WeakSet[Members] = weakref.WeakSet()


def rescue(path: Path, successor: Fingerprints) -> None:
    """Before `successor` replaces a file, read into memory what its loaded traces would lose."""
    for members in list(_loaded):
        if members.path == path.resolve():
            members._keep_what_is_not_in(successor)
