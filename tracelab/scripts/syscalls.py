"""On Linux, the kernel holds each system call that would change a file until the file is saved.

That covers every thread, library and program that the script starts. A call that writes through a
descriptor needs no holding, since the `open` that made the descriptor was held.
"""

from __future__ import annotations

import errno
import os
import socket
import sys
from collections.abc import Callable
from ctypes import c_int
from typing import NamedTuple

from tracelab.compat import linux
from tracelab.scripts.hooks import WRITING, FileChange

_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _AT_SYMLINK_FOLLOW, _RENAME_EXCHANGE = -100, 0x100, 0x400, 2
_PATH_MAX, _MOST_LINKS = 4096, 64


class _Syscall(NamedTuple):
    """`arguments` has a letter for each argument, up to the last one that matters.

    d: a descriptor, of the file or of the folder in which the next path starts
    p: a path                       l: a path whose last symbolic link is not followed
    o: the flags of `open`          a: AT_ flags                 s: the address of a socket
    """

    x86_64: int
    aarch64: int | None
    action: str
    arguments: str


_CALLS = {
    "open": _Syscall(2, None, "open", "po"),
    "openat": _Syscall(257, 56, "open", "dpo"),
    "creat": _Syscall(85, None, "open", "p"),
    "truncate": _Syscall(76, 45, "open", "p"),
    "rename": _Syscall(82, None, "move", "ll"),
    "renameat": _Syscall(264, 38, "move", "dldl"),
    "renameat2": _Syscall(316, 276, "move", "dldl"),
    "unlink": _Syscall(87, None, "remove", "l"),
    "unlinkat": _Syscall(263, 35, "remove", "dl"),
    "rmdir": _Syscall(84, None, "remove", "l"),
    "mkdir": _Syscall(83, None, "create", "l"),
    "mkdirat": _Syscall(258, 34, "create", "dl"),
    "mknod": _Syscall(133, None, "create", "l"),
    "mknodat": _Syscall(259, 33, "create", "dl"),
    "symlink": _Syscall(88, None, "create", "-l"),
    "symlinkat": _Syscall(266, 36, "create", "-dl"),
    "bind": _Syscall(49, 200, "create", "-s"),
    "link": _Syscall(86, None, "link", "ll"),
    "linkat": _Syscall(265, 37, "link", "dldla"),
    "chmod": _Syscall(90, None, "attributes", "p"),
    "fchmod": _Syscall(91, 52, "attributes", "d"),
    "fchmodat": _Syscall(268, 53, "attributes", "dp"),
    "fchmodat2": _Syscall(452, 452, "attributes", "dp-a"),
    "chown": _Syscall(92, None, "attributes", "p"),
    "fchown": _Syscall(93, 55, "attributes", "d"),
    "lchown": _Syscall(94, None, "attributes", "l"),
    "fchownat": _Syscall(260, 54, "attributes", "dp--a"),
    "utime": _Syscall(132, None, "attributes", "p"),
    "utimes": _Syscall(235, None, "attributes", "p"),
    "futimesat": _Syscall(261, None, "attributes", "dp"),
    "utimensat": _Syscall(280, 88, "attributes", "dp-a"),
    "setxattr": _Syscall(188, 5, "attributes", "p"),
    "lsetxattr": _Syscall(189, 6, "attributes", "l"),
    "fsetxattr": _Syscall(190, 7, "attributes", "d"),
    "removexattr": _Syscall(197, 14, "attributes", "p"),
    "lremovexattr": _Syscall(198, 15, "attributes", "l"),
    "fremovexattr": _Syscall(199, 16, "attributes", "d"),
    # The script finds these missing, as on an older kernel, and libraries then use those above.
    "open_by_handle_at": _Syscall(304, 265, "missing", ""),
    "io_uring_setup": _Syscall(425, 425, "missing", ""),
    "openat2": _Syscall(437, 437, "missing", ""),
    "setxattrat": _Syscall(463, 463, "missing", ""),
    "removexattrat": _Syscall(466, 466, "missing", ""),
    "file_setattr": _Syscall(469, 469, "missing", ""),
}


def _numbers() -> dict[int, str]:
    numbers = {getattr(call, os.uname().machine, None): name for name, call in _CALLS.items()}
    return {number: name for number, name in numbers.items() if number is not None}


def can_serve(pid: int) -> bool:
    """Whether this process knows the calls of that one, and may read their paths."""
    if sys.platform != "linux" or sys.maxsize < 2**32 or os.environ.get("TRACELAB_SECCOMP") == "0":
        return False
    try:
        open(f"/proc/{pid}/mem", "rb").close()
    except OSError:
        return False
    return bool(_numbers())


def hold_changes() -> int:
    """In the script's process. Returns the descriptor for `serve`, or raises the kernel's error."""
    calls = {number: _CALLS[name] for number, name in _numbers().items()}
    held = {
        number: (call.arguments.index("o"), WRITING) if "o" in call.arguments else None
        for number, call in calls.items()
        if call.action != "missing"
    }
    return linux.install_filter(held, calls.keys() - held.keys())


def serve(descriptor: int, prepare: Callable[[int, FileChange], int]) -> None:
    """In the supervisor. `prepare(pid, change)` gives 0 to let it go on, or else an errno."""
    listener, names = linux.SeccompListener(descriptor), _numbers()
    for call in listener:
        try:
            pid, change = _process_of(call.thread), _read_change(names[call.number], call)
        except OSError as error:  # What cannot be read cannot be saved, so it must not go on.
            listener.answer(call, error.errno or errno.EIO)
        else:
            listener.answer(call, prepare(pid, change) if change else 0)


def _process_of(thread: int) -> int:
    with open(f"/proc/{thread}/status", "rb") as status:
        return int(status.read().partition(b"\nTgid:")[2].split()[0])


def _read_change(name: str, call: linux.HeldCall) -> FileChange | None:
    letters, process = _CALLS[name].arguments, f"/proc/{call.thread}"
    values = dict(zip(letters, call.arguments, strict=False))
    implied = os.O_WRONLY | (os.O_CREAT | os.O_TRUNC if name == "creat" else 0)
    flags, at_flags = c_int(values.get("o", implied)).value, values.get("a", 0)
    paths: list[str] = []
    start = f"{process}/cwd"
    for position, (letter, value) in enumerate(zip(letters, call.arguments, strict=False)):
        if letter == "d":
            number = c_int(value).value
            start = f"{process}/cwd" if number == _AT_FDCWD else f"{process}/fd/{number}"
        elif letter in "pls":
            if letter == "s":
                address = _read(process, value, min(c_int(call.arguments[position + 1]).value, 110))
                if int.from_bytes(address[:2], sys.byteorder) != socket.AF_UNIX:
                    return None
                data = address[2:]
            else:
                data = _read(process, value, _PATH_MAX) if value else b""
            text = os.fsdecode(data.partition(b"\0")[0])
            if letter == "p":
                follows = not (flags & os.O_NOFOLLOW or at_flags & _AT_SYMLINK_NOFOLLOW)
            else:
                follows = not paths and bool(at_flags & _AT_SYMLINK_FOLLOW)
            # With no path, the call is about the descriptor itself.
            paths.append(_resolve(os.path.join(start, text), follows or not text, process))
    exchanges = name == "renameat2" and call.arguments[4] & _RENAME_EXCHANGE
    action = "exchange" if exchanges else _CALLS[name].action
    return FileChange(action, paths or [_resolve(start, True, process)], flags)


def _read(process: str, address: int, size: int) -> bytes:
    memory = os.open(f"{process}/mem", os.O_RDONLY)
    try:
        return os.pread(memory, max(size, 0), address & (2**56 - 1))  # Arm tags the top byte.
    finally:
        os.close(memory)


def _resolve(path: str, follows: bool, process: str) -> str:
    """Like `realpath`, but /proc/self, where /dev/stdout and /dev/fd lead, is that process."""
    done, links = "/", 0
    parts = [part for part in reversed(path.split("/")) if part not in ("", ".")]
    while parts:
        part = parts.pop()
        done = os.path.dirname(done) if part == ".." else os.path.join(done, part)
        if done in ("/proc/self", "/proc/thread-self"):
            done = process
        elif (parts or follows) and os.path.islink(done):
            if (links := links + 1) > _MOST_LINKS:
                break  # It is a loop, so the call will fail.
            target = os.readlink(done)
            done = "/" if target.startswith("/") else os.path.dirname(done)
            parts += [part for part in reversed(target.split("/")) if part not in ("", ".")]
    return done
