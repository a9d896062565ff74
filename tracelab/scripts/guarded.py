"""What a process does to put itself under the supervisor, and to end."""

from __future__ import annotations

import ctypes
import json
import os
import signal
import sys
from contextlib import suppress
from multiprocessing import connection, reduction
from typing import NamedTuple, NoReturn

from tracelab.compat import linux
from tracelab.scripts import hooks, syscalls


class CheckResult(NamedTuple):
    """What the supervisor prints and returns, once the files are back."""

    status: int
    text: str = ""  # For stdout.
    problem: str = ""  # Why the script could not be checked, for stderr.


def guard_files(address: str) -> None:
    """From now on, each change that this process or its descendants make to a file is undone."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C must not run `finally` code.
    if sys.platform == "linux":
        with suppress(OSError):
            linux.end_with_parent()
    with connection.Client(address) as supervisor:
        supervisor.send_bytes(json.dumps([os.getpid(), "start"]).encode())
        listener = None
        if supervisor.recv():
            with suppress(OSError):  # An old kernel or a sandbox refuses.
                listener = syscalls.hold_changes()
        if listener is None:
            supervisor.send_bytes(b"hooks")
        else:
            supervisor.send_bytes(b"kernel")
            reduction.send_handle(supervisor, listener, os.getppid())
            os.close(listener)
        supervisor.recv_bytes()
    if listener is None:
        hooks.install(address)


def finish(address: str, result: CheckResult) -> NoReturn:
    """Wait to be killed. Nothing unwinds, so no `finally` or `atexit` code runs."""
    try:
        for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            with suppress(Exception):
                stream.flush()  # type: ignore[union-attr]
        if os.name == "posix":
            ctypes.CDLL(None).fflush(None)
        hooks.ask(address, "result", *result)
    finally:
        os._exit(2)
