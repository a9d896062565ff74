"""Undoes a journal. Each step may run twice, so a restore that is cut short can be run again."""

from __future__ import annotations

import glob
import itertools
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from tracelab.facts.describe import listing
from tracelab.scripts.journal import (
    Journal,
    SavedPath,
    fingerprint,
    listing_of,
    status_of,
    write_attributes,
)
from tracelab.scripts.other_writers import OpenFiles, inode_of
from tracelab.scripts.saving import BLOCK, link


def restore(journal: Journal, is_late: bool = False, keeps_downloads: bool = False) -> list[str]:
    """Put every path back, once the script's processes are gone. Returns lines for the user.

    If it `is_late`, the user may have worked since, so only what the script was seen to leave is
    replaced. The journal is deleted, unless something could not be put back.
    """
    return _Restore(journal, is_late).run(keeps_downloads)


class _Restore:
    """One restore of a journal. A path that fails is reported, and the others are restored."""

    def __init__(self, journal: Journal, is_late: bool) -> None:
        self.journal, self.is_late = journal, is_late
        self.put_back: set[str] = set()
        self.removed: set[str] = set()
        self.notes: list[str] = []
        self.failures: dict[str, OSError] = {}
        self._open_files = OpenFiles()
        self._only_linked: dict[
            tuple[int, int], SavedPath
        ] = {}  # The script never wrote into these.
        for entry in journal.entries.values():
            if entry.link and not entry.copy:
                with suppress(OSError):
                    self._only_linked.setdefault(inode_of(os.lstat(entry.link)), entry)

    def run(self, keeps_downloads: bool) -> list[str]:
        entries = list(self.journal.entries.values())
        self._each(self._unlock_folder, sorted(entries, key=lambda entry: entry.path))
        self._each(self._mark_if_overtaken, entries)
        ours = [entry for entry in entries if not entry.is_overtaken]
        by_path = sorted(ours, key=lambda entry: entry.path)
        kept: set[SavedPath] = set()
        if keeps_downloads:
            with suppress(OSError):
                kept = _downloads(ours)
        self._each(self._remove, [entry for entry in by_path[::-1] if entry not in kept])
        self._each(self._make_folder, by_path)
        # Two entries can be names of one file, and the earlier one knows its first state.
        self._each(self._put_back, ours[::-1])
        self._each(self._keep_beside, [entry for entry in entries if entry.is_overtaken])
        if not self.failures:
            self.journal.close()
            Path(self.journal.folder, "journal").unlink(missing_ok=True)
            for store in self.journal.stores:
                shutil.rmtree(store, ignore_errors=True)
        self._each(self._finish_folder, by_path[::-1])
        self.journal.close()
        return self._report()

    def _each(self, step: Callable[[SavedPath], None], entries: Iterable[SavedPath]) -> None:
        for entry in entries:
            try:
                step(entry)
            except OSError as error:
                self.failures.setdefault(entry.path, error)

    def _unlock_folder(self, entry: SavedPath) -> None:
        """Make a folder writable again, since the script may have made it read-only."""
        status = status_of(entry.path)
        if status and stat.S_ISDIR(status.st_mode) and ~status.st_mode & stat.S_IRWXU:
            if entry.sets_attributes or entry.kind != stat.S_IFDIR:
                os.chmod(entry.path, status.st_mode | stat.S_IRWXU)

    def _mark_if_overtaken(self, entry: SavedPath) -> None:
        """Decide whether what is at the path now is another program's work."""
        status = status_of(entry.path)
        if status is None or stat.S_ISDIR(status.st_mode):
            return
        if self.is_late:
            entry.is_overtaken |= fingerprint(entry.path) != entry.last_seen
        elif (first := self._only_linked.get(inode_of(status))) is None:
            entry.is_overtaken |= status in self._open_files
        elif not first.is_overtaken:
            # This old file has its own place to go back to, with all that others wrote into it.
            entry.is_overtaken = False

    def _remove(self, entry: SavedPath) -> None:
        """Take away what is new, or is of another kind than the old was."""
        status = status_of(entry.path)
        if status is None or stat.S_IFMT(status.st_mode) == entry.kind:
            return
        if not stat.S_ISDIR(status.st_mode):
            _unlink(entry.path)
        elif os.listdir(entry.path):
            return  # It holds a download, or what another program wrote.
        else:
            os.rmdir(entry.path)
        if not entry.kind:
            self.removed.add(entry.path)

    def _make_folder(self, entry: SavedPath) -> None:
        if entry.kind == stat.S_IFDIR and not status_of(entry.path):
            os.makedirs(entry.path)
            entry.sets_attributes = True
            self.put_back.add(entry.path)

    def _put_back(self, entry: SavedPath) -> None:
        if not (saved := entry.link or entry.copy):
            return
        status = status_of(entry.path)
        if not _is_same_file(entry, status):
            os.lstat(saved)  # If the saved file is gone, what is there now is all that is left.
            if status:
                _unlink(entry.path)
            _place(entry, entry.path)
            self.put_back.add(entry.path)
        if _revert(entry, entry.path):
            self.put_back.add(entry.path)

    def _keep_beside(self, entry: SavedPath) -> None:
        """Another program's work stays, and the older file must not be lost either."""
        if not (saved := entry.copy or entry.link):
            return
        status = status_of(entry.path)
        if _is_same_file(entry, status) and not entry.copy:
            return
        if entry.link and not _is_same_file(entry, status):
            _revert(entry, entry.link)  # The old file may have other names.
        note = f"left {_shown(entry.path)} as it is, since something else wrote to it too."
        if not _begins_with(entry.path, saved):
            names = (f"{entry.path}.before-check{count or ''}" for count in itertools.count())
            name = next(name for name in names if not os.path.lexists(name))
            shutil.move(saved, name)
            write_attributes(name, entry.attributes)
            note += f" The file from before is {_shown(name)}."
        if note not in self.notes:
            self.notes.append(note)

    def _finish_folder(self, entry: SavedPath) -> None:
        if entry.kind != stat.S_IFDIR or not status_of(entry.path):
            return
        attributes = dict(entry.attributes)
        mtime = attributes.pop("mtime")
        if entry.sets_attributes and write_attributes(entry.path, attributes):
            self.put_back.add(entry.path)
        if listing_of(entry.path) == entry.listing:
            with suppress(OSError):
                write_attributes(entry.path, {"mtime": mtime})

    def _report(self) -> list[str]:
        done = [
            f"{verb} {names}"
            for verb, paths in [("put back", self.put_back), ("removed the new", self.removed)]
            if (names := _summary(paths))
        ]
        lines = ["; ".join(done) + "."] * bool(done) + self.notes
        for path, error in self.failures.items():
            lines.append(f"could not put back {_shown(path)}: {error.strerror}.")
        if self.failures:
            stores = listing(self.journal.stores)
            lines.append(f"the saved files stay in {stores}, and the next check will try again.")
        return lines


def _is_same_file(entry: SavedPath, status: os.stat_result | None) -> bool:
    if status is None or (status.st_ino, stat.S_IFMT(status.st_mode)) != (entry.inode, entry.kind):
        return False
    # Without our link, the number may have gone to a new file. Only bytes can be mended then.
    return bool(entry.link) or entry.kind == stat.S_IFREG


def _place(entry: SavedPath, path: str) -> None:
    if entry.link:
        link(entry.link, path)
    elif entry.copy:
        shutil.copyfile(entry.copy, path, follow_symlinks=False)


def _unlink(path: str) -> None:
    if os.name == "nt":  # Windows does not remove a read-only file.
        os.chmod(path, stat.S_IWRITE)
    os.unlink(path)


def _revert(entry: SavedPath, path: str) -> bool:
    """Give the file its old bytes and attributes, and say whether it had others.

    It is written in place, so that its other names and its readers get the old bytes too.
    """
    differs = False
    if entry.copy and entry.kind == stat.S_IFREG:
        if not os.access(path, os.R_OK | os.W_OK):
            os.chmod(path, 0o600)
        with open(entry.copy, "rb") as old, open(path, "r+b") as new:
            if os.path.getsize(path) != (size := os.path.getsize(entry.copy)):
                new.truncate(size)
                differs = True
            while block := old.read(BLOCK):
                if new.read(len(block)) != block:
                    new.seek(-len(block), os.SEEK_CUR)
                    new.write(block)
                    differs = True
    return (bool(entry.attributes) and write_attributes(path, entry.attributes)) or differs


def _begins_with(path: str, start: str) -> bool:
    if not (os.path.isfile(path) and os.path.isfile(start)):
        return False
    with open(path, "rb") as whole, open(start, "rb") as part:
        return all(whole.read(len(block)) == block for block in iter(lambda: part.read(BLOCK), b""))


def _cache_folders() -> list[str]:
    """Where Hugging Face and PyTorch keep what they download or compile."""

    def folder(variable: str, default: str = "") -> str:
        return os.path.expanduser(os.environ.get(variable) or default)

    cache = folder("XDG_CACHE_HOME", "~/.cache")
    hugging_face = folder("HF_HOME", f"{cache}/huggingface")
    folders = [
        folder("HF_HUB_CACHE", f"{hugging_face}/hub"),
        folder("HF_DATASETS_CACHE", f"{hugging_face}/datasets"),
        folder("TORCH_HOME", f"{cache}/torch") + "/hub",
        folder("TORCH_EXTENSIONS_DIR", f"{cache}/torch_extensions"),
        folder("TRITON_CACHE_DIR", "~/.triton/cache"),
        folder("TORCHINDUCTOR_CACHE_DIR"),
        *glob.glob(os.path.join(glob.escape(tempfile.gettempdir()), "torchinductor_*")),
    ]
    real = [os.path.realpath(each) for each in folders if each]
    return [each + os.sep for each in real if not Path.cwd().is_relative_to(each)]


def _downloads(entries: list[SavedPath]) -> set[SavedPath]:
    """What the script added to caches in which it changed nothing old.

    So each cache is either as the script left it or as it was before, and never a mix of the two.
    """
    kept = {
        entry
        for entry in entries
        if "site-packages" in entry.path and "__pycache__" in entry.path and not entry.kind
    }
    for cache in _cache_folders():
        inside = [entry for entry in entries if (entry.path + os.sep).startswith(cache)]
        with suppress(OSError):
            if not any(map(_is_changed, inside)):
                kept.update(entry for entry in inside if not entry.kind)
    return kept


def _is_changed(entry: SavedPath) -> bool:
    """Whether an old file has other contents now. An empty one is a lock, and does not count."""
    if not (saved := entry.copy or entry.link) or not (size := os.lstat(saved).st_size):
        return False
    status = status_of(entry.path)
    if status and _is_same_file(entry, status) and not entry.copy:
        return False
    return not (status and status.st_size == size and _begins_with(entry.path, saved))


def _shown(path: str) -> str:
    with suppress(ValueError, OSError):
        return str(Path(path).relative_to(os.getcwd()))
    return path


def _summary(paths: set[str]) -> str:
    """The topmost of these paths, the nearest first, without what Python makes for itself."""
    names = [
        _shown(path)
        for path in paths
        if os.path.dirname(path) not in paths and os.path.dirname(path) != "/dev/shm"
        if "__pycache__" not in path and not os.path.basename(path).startswith("pymp-")
    ]
    return listing(sorted(names, key=lambda name: (os.path.isabs(name), name)), 5) if names else ""
