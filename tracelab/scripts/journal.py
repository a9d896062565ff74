"""The record on disk of what each path was before a checked script changed it."""

from __future__ import annotations

import errno
import json
import os
import stat
import sys
import tempfile
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_NO_SUCH_PATH = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EINVAL)


@dataclass(eq=False)
class SavedPath:
    """One path as it was. A `kind` of 0 means that there was nothing."""

    number: int
    path: str
    kind: int = 0  # Its `stat.S_IFMT`.
    inode: int = 0
    link: str | None = None  # A hard link, which keeps the file alive under any removal or move.
    copy: str | None = None  # Its bytes, if the script may write into it or it cannot be linked.
    attributes: dict[str, Any] = field(default_factory=dict)  # Empty if they cannot have changed.
    listing: int | None = None  # For a folder, a checksum of its names.
    sets_attributes: bool = False  # Whether the script may have changed the mode or the owner.
    last_seen: list[int] | None = None  # The `fingerprint` of what the script left at the path.
    is_overtaken: bool = False  # Whether another program wrote to the path after the script.


class Journal:
    """The entries of one check, and the folders that hold its saved files.

    Each record is a line of JSON, written before the change that it undoes. A journal is locked for
    as long as its process lives, so one that can be opened belongs to a check that was killed.
    """

    def __init__(self, folder: str) -> None:
        """Raises OSError if another process has it."""
        self.folder = folder
        self.entries: dict[int, SavedPath] = {}
        self.stores = [folder]  # A hard link cannot leave its file system, so each has a store.
        self.processes: list[tuple[int, float]] = []  # The script's, each with its time of birth.
        self._file = open(os.path.join(folder, "journal"), "a+b", buffering=0)
        try:
            _lock(self._file.fileno())
        except OSError:
            self._file.close()
            raise
        self._file.seek(0)
        for line in self._file.read().splitlines():
            with suppress(ValueError):  # A kill or a full disk can cut a line short.
                self._apply(*json.loads(line))

    def write(self, entry: SavedPath) -> None:
        self._append("entry", vars(entry))
        self.entries[entry.number] = entry

    def add_store(self, folder: str) -> None:
        self._append("store", folder)
        os.mkdir(folder, 0o700)
        self.stores.append(folder)

    def add_process(self, pid: int, birth: float) -> None:
        self._append("process", [pid, birth])
        self.processes.append((pid, birth))

    def close(self) -> None:
        self._file.close()

    def _append(self, kind: str, value: object) -> None:
        line = b"\n" + json.dumps([kind, value]).encode()
        if self._file.write(line) != len(line):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _apply(self, kind: str, value: Any) -> None:
        if kind == "entry":
            self.entries[value["number"]] = SavedPath(**value)
        elif kind == "store":
            self.stores.append(value)
        else:
            self.processes.append((value[0], value[1]))


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        os.lseek(descriptor, 0, os.SEEK_SET)
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def new_folder() -> str:
    """An empty folder for a journal, beside those of the user's other checks."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    try:
        os.makedirs(home := os.path.join(state, "tracelab"), 0o700, exist_ok=True)
        return os.path.realpath(tempfile.mkdtemp(prefix="tracelab-check-", dir=home))
    except OSError:  # A container may have no home to write to.
        return os.path.realpath(tempfile.mkdtemp(prefix="tracelab-check-"))


def other_folders(folder: str) -> list[str]:
    """Those of the same user's journals beside this one that hold records, newest first."""
    found, owner = [], os.stat(folder).st_uid
    for path in Path(folder).parent.glob("tracelab-check-*/journal"):
        with suppress(OSError):
            if (status := path.stat()).st_size and path.parent.lstat().st_uid == owner:
                found.append((status.st_mtime, str(path.parent)))
    return [other for _, other in sorted(found, reverse=True) if other != folder]


def status_of(path: str) -> os.stat_result | None:
    """What is at the path itself. A folder on the way may have become a link to somewhere else."""
    try:
        status = os.lstat(path)
    except OSError as error:
        if error.errno in _NO_SUCH_PATH:
            return None
        raise
    return status if os.path.realpath(folder := os.path.dirname(path)) == folder else None


def fingerprint(path: str) -> list[int] | None:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return [status.st_ino, status.st_size, status.st_mtime_ns]


def listing_of(folder: str) -> int | None:
    try:
        return zlib.crc32(os.fsencode("/".join(sorted(os.listdir(folder)))))
    except OSError:
        return None


def read_attributes(path: str) -> dict[str, Any]:
    status, extended = os.lstat(path), {}
    with suppress(OSError, AttributeError):  # Not every system has extended attributes.
        for name in os.listxattr(path, follow_symlinks=False):
            extended[name] = os.getxattr(path, name, follow_symlinks=False).hex()
    return {
        "mode": stat.S_IMODE(status.st_mode),
        "owner": [status.st_uid, status.st_gid],
        "extended": extended,
        "mtime": status.st_mtime_ns,
    }


def write_attributes(path: str, attributes: dict[str, Any]) -> bool:
    """Set those that are given and differ, and say whether any did."""
    old = read_attributes(path)
    new, is_link = old | attributes, os.path.islink(path)
    if new["owner"] != old["owner"]:
        with suppress(PermissionError):  # Only root can give a file away.
            os.lchown(path, *new["owner"])
    for name in old["extended"].keys() - new["extended"].keys():
        with suppress(PermissionError):  # The system sets security labels by itself.
            os.removexattr(path, name, follow_symlinks=False)
    for name, value in new["extended"].items() - old["extended"].items():
        with suppress(PermissionError):
            os.setxattr(path, name, bytes.fromhex(value), follow_symlinks=False)
    if (new["mode"], new["owner"]) != (old["mode"], old["owner"]) and not is_link:
        os.chmod(path, new["mode"])
    if new["mtime"] != old["mtime"]:
        times = (os.lstat(path).st_atime_ns, new["mtime"])
        with suppress(PermissionError, NotImplementedError):  # Only its owner may, not on Windows.
            os.utime(path, ns=times, follow_symlinks=not is_link)
    return new != old
