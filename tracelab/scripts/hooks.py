"""Tells the supervisor of each change to a file, where the kernel cannot.

An audit hook sees all that Python itself does to files. Native libraries and shell commands raise
no such events, so the common ones are listed here. Any Python that the script starts loads this
file too (`startup/`), so it imports only the standard library.
"""

from __future__ import annotations

import functools
import glob
import importlib.util
import json
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec
from multiprocessing.connection import Client
from types import ModuleType
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_REPLACE, _UPDATE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC, os.O_RDWR | os.O_CREAT
_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND


class FileChange(NamedTuple):
    """What the script is about to do. The paths are absolute, with no symbolic link on the way."""

    action: str  # open, create, remove, attributes; or with two paths: move, exchange, link.
    paths: list[str]
    flags: int = 0  # Those of `os.open`.


# For each audit event: the action, and for each path its position and that of its dir_fd.
_EVENTS: dict[str, tuple[str, list[tuple[int, int | None]]]] = {
    "os.remove": ("remove", [(0, 1)]),
    "os.rmdir": ("remove", [(0, 1)]),
    "os.mkdir": ("create", [(0, 2)]),
    "os.symlink": ("create", [(1, 2)]),
    "os.rename": ("move", [(0, 2), (1, 3)]),
    "os.link": ("link", [(0, 2), (1, 3)]),
    "os.chmod": ("attributes", [(0, 2)]),
    "os.chown": ("attributes", [(0, 3)]),
    "os.utime": ("attributes", [(0, 3)]),
    "os.setxattr": ("attributes", [(0, None)]),
    "os.removexattr": ("attributes", [(0, None)]),
}
# For each module: its functions that write natively, with the position and name of the path.
_NATIVE_WRITERS = {
    "torch": [
        ("PyTorchFileWriter.__init__", 1, ""),
        ("ScriptModule.save", 1, "filename"),
        ("ScriptFunction.save", 1, "filename"),
    ],
    "safetensors": [("serialize_file", 1, "filename")],
    "h5py": [("File.__init__", 1, "name")],
    "pyarrow.parquet": [("ParquetWriter.__init__", 1, "where")],
    "pyarrow.feather": [("write_feather", 1, "dest")],
    "cv2": [("imwrite", 0, "filename")],
}


def ask(address: str, *message: object) -> Any:
    """Each message has its own connection, so threads and forked workers need no care."""
    with Client(address) as connection:
        connection.send_bytes(json.dumps([os.getpid(), *message]).encode())
        return json.loads(connection.recv_bytes())


def install(address: str) -> None:
    """Hook this process, and every Python that it starts."""
    os.environ["TRACELAB_SUPERVISOR"] = address
    startup = os.path.join(os.path.dirname(__file__), "startup")
    others = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([startup, *others]))
    hooks = _Hooks(address)
    sys.addaudithook(hooks.audit)
    sys.meta_path.insert(0, hooks)
    for name in _NATIVE_WRITERS.keys() & sys.modules.keys():
        hooks.wrap_writers(sys.modules[name])
    original = os.open

    @functools.wraps(original)
    def open_by_path(path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> int:
        """The audit event of `os.open` leaves out the dir_fd."""
        if dir_fd is not None and (args[0] if args else kwargs["flags"]) & WRITING:
            path, dir_fd = _locate(path, dir_fd), None
        return original(path, *args, dir_fd=dir_fd, **kwargs)

    if original in os.supports_dir_fd:
        os.open = open_by_path
        os.supports_dir_fd.add(open_by_path)


class _Hooks:
    """The audit hook, and an import hook that wraps native writers as their modules load."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._importing: set[str] = set()

    def audit(self, event: str, args: tuple[Any, ...]) -> None:
        for change in _changes_of(event, args):
            self._announce(change)

    def _announce(self, change: FileChange) -> None:
        try:
            error = ask(self._address, "change", *change)
        except (OSError, EOFError):
            raise PermissionError(f"The check has ended, so {change.paths[0]} stays.") from None
        if error:
            raise OSError(error, os.strerror(error), change.paths[0])

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _NATIVE_WRITERS or name in self._importing:
            return None
        self._importing.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._importing.remove(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_wrap(module: ModuleType) -> None:
                execute(module)
                self.wrap_writers(module)

            spec.loader.exec_module = execute_and_wrap  # type: ignore[method-assign]
        return spec

    def wrap_writers(self, module: ModuleType) -> None:
        for dotted, position, keyword in _NATIVE_WRITERS.get(module.__name__, []):
            *owners, name = dotted.split(".")
            with suppress(AttributeError):  # Another version, or a user's module of that name.
                owner = functools.reduce(getattr, owners, module)
                setattr(owner, name, self._wrap(getattr(owner, name), position, keyword))

    def _wrap(self, writer: Callable[..., Any], position: int, keyword: str) -> Callable[..., Any]:
        @functools.wraps(writer)
        def announced(*args: Any, **kwargs: Any) -> Any:
            path = args[position] if len(args) > position else kwargs.get(keyword)
            mode = "w"
            if writer.__qualname__ == "File.__init__":  # Only h5py's writer has modes.
                mode = args[2] if len(args) > 2 else kwargs.get("mode", "r")
            if isinstance(path, (str, bytes, os.PathLike)) and mode != "r":
                self._announce(_opening(path, _REPLACE if mode == "w" else _UPDATE))
            return writer(*args, **kwargs)

        return announced


def _changes_of(event: str, args: tuple[Any, ...]) -> Iterator[FileChange]:
    if event == "open":
        if args[2] & WRITING and not isinstance(args[0], int):
            yield _opening(args[0], args[2])
    elif event in _EVENTS:
        action, places = _EVENTS[event]
        paths = [_locate(args[at], None if fd is None else args[fd]) for at, fd in places]
        yield FileChange(action, paths)
        # The event does not say whether a symbolic link is followed.
        if action in ("attributes", "link") and os.path.islink(paths[0]):
            yield FileChange(action, [os.path.realpath(paths[0]), *paths[1:]])
    elif event == "os.truncate" and not isinstance(args[0], int):
        yield _opening(args[0], os.O_WRONLY)
    elif event == "sqlite3.connect":
        name = os.fsdecode(args[0])
        path = unquote(urlsplit(name).path) if name.startswith("file:") else name
        if path not in ("", ":memory:") and not re.search("[?&]mode=(ro|memory)", name):
            for suffix in ("", "-journal", "-wal", "-shm"):
                yield _opening(os.path.realpath(path) + suffix, _UPDATE)
    elif event == "os.system":
        yield from _changes_of_shell(os.fsdecode(args[0]), "")
    elif event == "subprocess.Popen":
        folder = os.fsdecode(args[2] or "")
        if isinstance(args[1], str):  # Windows has one line in place of a list.
            yield from _changes_of_shell(re.sub(r'^.*? /c "(.*)"$', r"\1", args[1]), folder)
        else:
            yield from _changes_of_command([os.fsdecode(word) for word in args[1]], folder)


def _changes_of_shell(line: str, folder: str) -> Iterator[FileChange]:
    line = os.path.expandvars(line).replace("\n", ";")
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.escape = True, "\\" if os.name == "posix" else ""
    words: list[str] = []
    with suppress(ValueError):  # The shell will complain of an open quote.
        for word in lexer:
            if word in (">", ">>", ">|", "&>", "&>>"):
                yield from _may_write(os.path.join(folder, os.path.expanduser(next(lexer, ""))))
            elif word.strip("();&|"):
                word = os.path.expanduser(word)
                words += sorted(glob.glob(word, root_dir=folder or None)) or [word]
            elif words[:1] == ["cd"]:
                folder, words = os.path.join(folder, words[-1]), []
            else:
                yield from _changes_of_command(words, folder)
                words = []
        yield from _changes_of_command(words, folder)


def _changes_of_command(words: list[str], folder: str) -> Iterator[FileChange]:
    program = os.path.basename(words[0]) if words else ""
    if program in ("sh", "bash", "zsh") and "-c" in words[:-1]:
        yield from _changes_of_shell(words[words.index("-c") + 1], folder)
        return
    paths = [os.path.join(folder, word) for word in words[1:] if not word.startswith("-")]
    if program in ("rm", "rmdir", "del", "rd"):
        yield from (
            FileChange("move", [_locate(path)] * 2) for path in paths
        )  # A move saves a tree.
    elif program in ("tee", "touch", "truncate"):
        yield from (change for path in paths for change in _may_write(path))
    elif program == "mkdir":
        for path in map(os.path.realpath, paths):
            while not os.path.lexists(path) and path != os.path.dirname(path):
                yield FileChange("create", [path])
                path = os.path.dirname(path)
    elif program in ("mv", "move", "cp", "copy"):
        for source in map(_locate, paths[:-1]):
            # An earlier command of the line may yet make a folder at the last path.
            targets = [paths[-1]] * (not os.path.isdir(paths[-1]))
            targets += [os.path.join(paths[-1], os.path.basename(source))]
            for target in map(_locate, targets):
                if program in ("mv", "move"):
                    yield FileChange("move", [source, target])
                else:
                    for path in [source, *walk(source)]:
                        yield from _may_write(target + path[len(source) :])


def _may_write(path: str) -> list[FileChange]:
    """For a command that runs later, by when the path's folder may exist."""
    return [_opening(path, _APPEND), FileChange("create", [os.path.realpath(path)])]


def walk(folder: str) -> Iterator[str]:
    """Every path below a folder, parents first. It follows no symbolic link."""
    for parent, folders, files in () if os.path.islink(folder) else os.walk(folder):
        yield from (os.path.join(parent, name) for name in folders + files)


def _opening(path: Any, flags: int) -> FileChange:
    return FileChange("open", [os.path.realpath(os.fsdecode(path))], flags)


def _locate(path: Any, dir_fd: int | None = None) -> str:
    """The real path of a name or a descriptor. A symbolic link at its end is not followed."""
    if isinstance(path, int):
        if sys.platform == "darwin":
            import fcntl

            return os.fsdecode(fcntl.fcntl(path, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
        return os.path.realpath(f"/dev/fd/{path}")
    start = "" if dir_fd in (None, -1) else _locate(dir_fd)
    folder, name = os.path.split(os.path.join(start, os.fsdecode(path)).rstrip(os.sep) or os.sep)
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))
