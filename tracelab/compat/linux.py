"""The parts of Linux that Python has no function for: prctl, seccomp, inotify and /proc."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import select
import signal
import struct
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

# For each machine: its AUDIT_ARCH, and the number of the system call `seccomp`.
_MACHINES = {"x86_64": (0xC000003E, 317), "aarch64": (0xC00000B7, 277)}
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 1, 36, 38

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_ALLOW, _NOTIFY, _NO_SUCH_CALL = 0x7FFF0000, 0x7FC00000, 0x00050000 | errno.ENOSYS
_NUMBER, _ARCH, _ARGUMENTS = 0, 4, 16  # Offsets in struct seccomp_data.
_X32_CALLS = 0x40000000
_SET_MODE_FILTER = 1
_TSYNC, _NEW_LISTENER, _TSYNC_ESRCH, _WAIT_KILLABLE_RECV = 1, 8, 16, 32
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_SET_FLAGS, _SYNC_WAKE_UP = 0x40082104, 1
_NOTIFICATION, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")

_IN_CLOSE_WRITE, _IN_OPEN, _IN_MOVED_TO, _IN_EXCL_UNLINK = 0x8, 0x20, 0x80, 0x4000000
_EVENT = struct.Struct("iIII")
_LIBC = ctypes.CDLL(None, use_errno=True) if os.name == "posix" else None


def _call(name: str, *arguments: object) -> int:
    widened = (ctypes.c_ulong(each) if isinstance(each, int) else each for each in arguments)
    result: int = getattr(_LIBC, name)(*widened)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def adopt_orphans() -> None:
    """A descendant whose parent ends becomes a child of this process, so none can get away."""
    _call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_with_parent() -> None:
    _call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def install_filter(held: Mapping[int, tuple[int, int] | None], missing: Iterable[int]) -> int:
    """Make system calls of this process and all its descendants wait for a `SeccompListener`.

    `held` has their numbers. With (position, bits), a call waits only if that argument has one of
    the bits. The calls in `missing` fail as on an older kernel, and so do those of another
    instruction set. Returns the listener's descriptor. Once that is closed, held calls fail.
    """
    arch, seccomp = _MACHINES[os.uname().machine]
    allow, notify, fail = ((_RETURN, 0, 0, each) for each in (_ALLOW, _NOTIFY, _NO_SUCH_CALL))
    program = [(_LOAD, 0, 0, _ARCH), (_IF_EQUAL, 1, 0, arch), fail]
    program += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _X32_CALLS), fail]
    for number in missing:
        program += [(_IF_EQUAL, 0, 1, number), fail]
    for number, condition in held.items():
        body = [notify]
        if condition:
            position, bits = condition
            load = (_LOAD, 0, 0, _ARGUMENTS + 8 * position)
            body = [load, (_IF_ANY_BIT, 0, 1, bits), notify, allow]
        program += [(_IF_EQUAL, 0, len(body), number), *body]
    program.append(allow)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    flags = _NEW_LISTENER | _TSYNC | _TSYNC_ESRCH
    try:
        # With this flag of Linux 5.19, a signal does not interrupt a call that is being served.
        return _call("syscall", seccomp, _SET_MODE_FILTER, flags | _WAIT_KILLABLE_RECV, header)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return _call("syscall", seccomp, _SET_MODE_FILTER, flags, header)


class HeldCall(NamedTuple):
    """A system call that waits until `SeccompListener.answer` lets it go on."""

    id: int
    thread: int
    number: int
    arguments: list[int]


class SeccompListener:
    """Yields each system call that a filter holds, until no process has the filter any more."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        with suppress(OSError):  # Linux 6.6 can wake us on the caller's core, which is quicker.
            _call("ioctl", descriptor, _SET_FLAGS, _SYNC_WAKE_UP)

    def __iter__(self) -> Iterator[HeldCall]:
        poll = select.poll()
        poll.register(self.descriptor, select.POLLIN)
        while poll.poll()[0][1] & select.POLLIN:
            buffer = ctypes.create_string_buffer(_NOTIFICATION.size)
            if self._ioctl(_RECEIVE, buffer):
                id, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(buffer.raw)
                yield HeldCall(id, thread, number, arguments)

    def answer(self, call: HeldCall, error: int) -> None:
        """Fail the call with this errno, or with 0 let it go on."""
        self._ioctl(_SEND, _RESPONSE.pack(call.id, 0, -error, 0 if error else _CONTINUE))

    def _ioctl(self, request: int, data: object) -> bool:
        try:
            _call("ioctl", self.descriptor, request, data)
        except (FileNotFoundError, InterruptedError):  # The caller was killed, or got a signal.
            return False
        return True


class FolderEvents:
    """Tells of each file in the watched folders that was written and closed, or moved there."""

    def __init__(self) -> None:
        self._descriptor = _call("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)
        self._folders: dict[int, str] = {}

    def watch(self, folder: str) -> None:
        # The kernel merges equal events in a row. Watching opens keeps two closes apart.
        mask = _IN_CLOSE_WRITE | _IN_MOVED_TO | _IN_OPEN | _IN_EXCL_UNLINK
        watch = _call("inotify_add_watch", self._descriptor, os.fsencode(folder), mask)
        self._folders[watch] = folder

    def read(self) -> Iterator[str]:
        while True:
            try:
                data, start = os.read(self._descriptor, 2**16), 0
            except BlockingIOError:
                return
            while start < len(data):
                watch, mask, _, length = _EVENT.unpack_from(data, start)
                start += _EVENT.size + length
                if mask & (_IN_CLOSE_WRITE | _IN_MOVED_TO):
                    name = os.fsdecode(data[start - length : start].rstrip(b"\0"))
                    yield os.path.join(self._folders[watch], name)


class ProcessSize(NamedTuple):
    """The memory of this process, in bytes."""

    address_space: int
    resident: int


def process_size() -> ProcessSize | None:
    """None where the system has no `/proc`."""
    with suppress(OSError), open("/proc/self/statm", "rb", buffering=0) as file:
        address_space, resident, *_ = file.read(64).split()
        return ProcessSize(int(address_space) * mmap.PAGESIZE, int(resident) * mmap.PAGESIZE)
    return None
