"""Saves what a change of the script's would destroy, before the change goes on.

The script works on the real files, so it sees what it would under plain Python. An old file is
saved by a hard link, which costs nothing. It is copied only if the script may write into it.
"""

from __future__ import annotations

import errno
import os
import shutil
import stat
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from tracelab.scripts.hooks import FileChange, walk
from tracelab.scripts.journal import (
    Journal,
    SavedPath,
    fingerprint,
    listing_of,
    read_attributes,
    status_of,
    write_attributes,
)
from tracelab.scripts.other_writers import OpenFiles, OtherWrites, inode_of

BLOCK = 2**20
_SLOW_COPY = 2**30


class Saver:
    """Fills a journal. If `prepare` returns, the change can be undone; otherwise it must not go on.

    `say` takes a line for the user. Only one thread may use a Saver at a time.
    """

    def __init__(self, journal: Journal, say: Callable[[str], None]) -> None:
        self.journal, self._say = journal, say
        self.is_closed = False  # Any thread may set it, to cut a long copy short.
        self.other_writes: OtherWrites | None = None
        self._by_path: dict[str, SavedPath] = {}
        self._by_inode: dict[
            tuple[int, int], SavedPath
        ] = {}  # Linked files, wherever they are now.
        self._recent: deque[SavedPath] = deque(maxlen=4)
        self._open_files = OpenFiles()
        self._outputs = set()  # The files that stdout and stderr lead to.
        for descriptor in (1, 2):
            with suppress(OSError):
                self._outputs.add(inode_of(os.fstat(descriptor)))

    def prepare(self, change: FileChange) -> None:
        path, target = change.paths[0], change.paths[-1]
        if _is_virtual(target):
            return
        self._check_open()
        self.look(self._recent)
        is_move = change.action in ("move", "exchange")
        for store in self.journal.stores:
            is_moved = is_move and _is_within(store, path)
            if is_moved or _is_within(path, store) or _is_within(target, store):
                raise OSError(errno.EPERM, "it holds the files that this check has saved")
        try:
            status = status_of(path)
        except OSError:  # The script has no more rights than we have, so its call will fail too.
            return
        if change.action == "open":
            self._before_open(path, status, change.flags)
        elif is_move:
            self._before_move(path, target, change.action == "exchange")
        elif change.action == "link":
            if status and not _is_virtual(path):
                self._save(path)  # The script could write to the file under its new name.
            self._save_name(target)
        elif change.action == "attributes":
            if status:
                self._before_attributes(path, status)
        elif (change.action == "remove") == bool(status):  # Otherwise the call will fail.
            self._save_name(path)

    def look(self, entries: Iterable[SavedPath]) -> None:
        """Note what others have written, and what is at these paths now.

        If the check is killed, this is how a later one tells the script's files from newer work.
        """
        for path in self.other_writes or ():
            if (entry := self._by_path.get(path)) and not entry.is_overtaken:
                entry.is_overtaken = True
                self.journal.write(entry)
        for entry in entries:
            if (seen := fingerprint(entry.path)) != entry.last_seen:
                entry.last_seen = seen
                self.journal.write(entry)

    def _before_open(self, path: str, status: os.stat_result | None, flags: int) -> None:
        if status is None:
            if not (flags & os.O_CREAT and os.path.isdir(os.path.dirname(path))):
                return
            self._save_name(path)
        elif flags & os.O_CREAT and flags & os.O_EXCL:
            return
        elif not stat.S_ISREG(status.st_mode) or not os.access(path, os.W_OK):
            return
        elif inode_of(status) not in self._outputs and not _is_shared_memory(path, flags):
            self._before_write(path, status, flags)
        self._expect(path)

    def _before_write(self, path: str, status: os.stat_result, flags: int) -> None:
        self._save(path)
        entry = self._by_inode.get(inode_of(status))
        if entry is None or entry.copy or not entry.link:
            return  # The file is the script's own, or its bytes are saved already.
        if status in self._open_files:
            if path.endswith("lock") and not status.st_size:
                return  # A lock works only if both programs have the same file.
            if flags & os.O_RDWR and not flags & (os.O_TRUNC | os.O_APPEND):
                # In a shared database, the script's writes could not be told from the other's.
                raise OSError(errno.EBUSY, "another program has it open for writing")
            self._swap(path, entry, flags)  # The other program goes on in the real file.
            return
        has_one_name = os.lstat(path).st_nlink <= 2  # The other one is our link.
        spares_a_copy = flags & os.O_TRUNC and status.st_size > BLOCK
        # Only its owner could give a file its old time back.
        is_borrowed = (
            status.st_size and os.name == "posix" and os.getuid() not in (0, status.st_uid)
        )
        if has_one_name and (spares_a_copy or is_borrowed):
            with suppress(PermissionError):  # The folder is read-only.
                self._swap(path, entry, flags)
                return
        entry.attributes = entry.attributes or read_attributes(path)
        self._copy(path, f"{entry.link}.copy")
        entry.copy = f"{entry.link}.copy"
        try:
            self.journal.write(entry)
        except OSError:
            entry.copy = None
            raise

    def _swap(self, path: str, entry: SavedPath, flags: int) -> None:
        """Put a stand-in at the path, so that the script never writes to the old file."""
        self._save_name(path)
        stand_in = f"{entry.link}.new"
        if flags & os.O_TRUNC:
            Path(stand_in).write_bytes(b"")
        else:
            self._copy(path, stand_in)
        write_attributes(stand_in, read_attributes(path))
        self._expect(path)
        os.replace(stand_in, path)

    def _before_move(self, source: str, target: str, exchanges: bool) -> None:
        """A folder that moves is saved as the removal of all that it holds."""
        if not os.path.lexists(source):
            return
        tops = [source, target] if exchanges else [source]
        tails = ["", *(path[len(top) :] for top in tops for path in walk(top))]
        for tail in tails:
            self._save_name(source + tail)
            self._save_name(target + tail)
            self._expect(target + tail, source + tail)
        if exchanges:
            for tail in tails:
                self._expect(source + tail, target + tail)

    def _before_attributes(self, path: str, status: os.stat_result) -> None:
        entry = self._save(path)
        entry = self._by_inode.get(inode_of(status), entry)
        if entry.kind and entry.inode == status.st_ino:
            entry.attributes = entry.attributes or read_attributes(path)
            entry.sets_attributes = True
            self.journal.write(entry)

    def _expect(self, path: str, source: str | None = None) -> None:
        if self.other_writes:
            self.other_writes.expect(path, source)

    def _save_name(self, path: str) -> None:
        """Save a path whose name will change, and its folder, whose time changes with it."""
        self._save(os.path.dirname(path))
        entry = self._save(path)
        if entry.kind == stat.S_IFDIR and not entry.sets_attributes:
            entry.sets_attributes = True  # Another folder may take its place.
            self.journal.write(entry)

    def _save(self, path: str) -> SavedPath:
        entry = self._by_path.get(path)
        if entry is None or entry.is_overtaken:
            self._check_open()
            if self.other_writes:
                self.other_writes.watch(path)
            entry = self._new_entry(path)
            self._by_path[path] = entry
        if entry not in self._recent:
            self._recent.append(entry)
        return entry

    def _new_entry(self, path: str) -> SavedPath:
        status = status_of(path)
        is_file = status is not None and not stat.S_ISDIR(status.st_mode)
        aside, is_linked = self._link(path) if is_file else ("", False)
        entry = SavedPath(len(self.journal.entries), path, last_seen=fingerprint(path))
        if status:
            entry.kind, entry.inode = stat.S_IFMT(status.st_mode), status.st_ino
            if is_linked:
                entry.link = aside
            elif is_file:
                entry.attributes, entry.copy = read_attributes(path), aside
                self._copy(path, aside)
            else:
                entry.attributes, entry.listing = read_attributes(path), listing_of(path)
        self.journal.write(entry)
        if status and is_linked:
            first = self._by_inode.get(inode_of(status))
            if first is None or first.is_overtaken:
                self._by_inode[inode_of(status)] = entry
        return entry

    def _link(self, path: str) -> tuple[str, bool]:
        """A place for the file in a store on its own file system, and whether it is linked there.

        A new store lies as far up as it can, where the script is least likely to meet it.
        """
        name = f"{os.urandom(6).hex()}-{os.path.basename(path)[-50:]}"
        hidden = f".{os.path.basename(self.journal.folder)}"
        further = [os.path.join(folder, hidden) for folder in reversed(Path(path).parents)]
        for store in dict.fromkeys([*self.journal.stores, *further]):
            if store not in self.journal.stores:
                folder = os.path.dirname(store)
                if os.stat(folder).st_dev != os.lstat(path).st_dev:
                    continue
                try:
                    self._save(folder)
                    self.journal.add_store(store)
                except OSError:
                    continue
            try:
                link(path, os.path.join(store, name))
            except OSError as error:
                if error.errno == errno.EXDEV:
                    continue
                return os.path.join(store, name), False
            return os.path.join(store, name), True
        return os.path.join(self.journal.folder, name), False

    def _copy(self, path: str, copy: str) -> None:
        status = os.lstat(path)
        if stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink(path), copy)
            return
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EPERM, "it can be neither linked nor copied")
        size = min(status.st_size, 512 * getattr(status, "st_blocks", status.st_size))
        if size > shutil.disk_usage(os.path.dirname(copy)).free:
            raise OSError(errno.ENOSPC, "the disk has no room for a copy of it")
        if size > _SLOW_COPY:
            self._say(f"copying {path} ({size / 2**30:.1f} GiB), which the script opens to write.")
        try:
            with open(path, "rb") as source, open(copy, "wb") as target:
                while block := source.read(BLOCK):
                    self._check_open()
                    if block == bytes(len(block)):  # A sparse file stays sparse.
                        target.seek(len(block), os.SEEK_CUR)
                    else:
                        target.write(block)
                target.truncate()
        except OSError:
            Path(copy).unlink(missing_ok=True)
            raise

    def _check_open(self) -> None:
        if self.is_closed:
            raise OSError(errno.EPERM, "the check has ended")


def link(path: str, name: str) -> None:
    """A hard link to the path itself, even if that is a symbolic link."""
    os.link(path, name, follow_symlinks=os.link not in os.supports_follow_symlinks)


def _is_within(path: str, folder: str) -> bool:
    return (path + os.sep).startswith(folder + os.sep)


def _is_virtual(path: str) -> bool:
    is_system = path.startswith(("/dev/", "/proc/", "/sys/", "\\\\.\\"))
    return is_system and not path.startswith("/dev/shm/")


def _is_shared_memory(path: str, flags: int) -> bool:
    """`shm_open` opens a file in /dev/shm with these flags. It is memory, and not ours to undo."""
    return os.path.dirname(path) == "/dev/shm" and bool(flags & os.O_NOFOLLOW)
