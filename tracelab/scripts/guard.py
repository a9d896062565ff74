"""The command's side of a check. It returns only when the files are back."""

from __future__ import annotations

import codecs
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, TextIO

from tracelab.compat.interpreter import python_command
from tracelab.scripts.journal import new_folder
from tracelab.scripts.printing import say
from tracelab.scripts.supervisor import ending_signals, recover


def run_guarded(module: str, script: str, **arguments: object) -> int:
    """Call the module's `main(address, script, **arguments)` in a process under a supervisor.

    That `main` uses `guarded.py`. Returns the exit code of its result.
    """
    job = {"script": script, **arguments}
    folder = new_folder()
    words = python_command(
        "tracelab.scripts.supervisor", folder=folder, command=os.getpid(), module=module, job=job
    )
    stdout, stderr = _destination(sys.stdout), _destination(sys.stderr)
    environment = dict(os.environ)
    if subprocess.PIPE in (stdout, stderr):
        environment |= {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
        stderr = subprocess.STDOUT if sys.stderr is sys.stdout else stderr
    with ExitStack() as stack:
        stack.enter_context(_terminal_kept())
        supervisor = stack.enter_context(
            subprocess.Popen(words, stdout=stdout, stderr=stderr, env=environment, close_fds=False)
        )
        for pipe, stream in [(supervisor.stdout, sys.stdout), (supervisor.stderr, sys.stderr)]:
            if pipe:
                relay = threading.Thread(target=_relay, args=(pipe, stream), daemon=True)
                relay.start()
                stack.callback(relay.join, 5)

        def pass_on(number: int, frame: object) -> None:
            if os.name == "posix":  # On Windows, Ctrl-C reaches the supervisor through the console.
                supervisor.send_signal(number)

        if threading.current_thread() is threading.main_thread():
            for number in ending_signals():
                stack.callback(signal.signal, number, signal.signal(number, pass_on))
        status = supervisor.wait()
        if status < 0:
            recover(folder, is_late=False)
            say(f"the check of {script} was stopped.")
    return status if status >= 0 else 128 - status


def _destination(stream: TextIO) -> int:
    """The stream's descriptor, so that a terminal stays one. A stream in memory needs a pipe."""
    try:
        stream.flush()
        return stream.fileno()
    except (AttributeError, OSError, ValueError):
        return subprocess.PIPE if stream else subprocess.DEVNULL


def _relay(pipe: IO[bytes], stream: TextIO) -> None:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    while data := os.read(pipe.fileno(), 2**16):
        stream.write(decoder.decode(data))


@contextmanager
def _terminal_kept() -> Iterator[None]:
    """A script that is killed at a prompt would leave the terminal with no echo."""
    if sys.platform == "win32" or not os.isatty(0):
        yield
        return
    import termios

    modes = termios.tcgetattr(0)
    try:
        yield
    finally:
        with suppress(termios.error, OSError):
            if os.tcgetpgrp(0) == os.getpgrp():
                termios.tcsetattr(0, termios.TCSANOW, modes)
