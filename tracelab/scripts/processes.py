"""Finds and ends the processes of a checked script."""

from __future__ import annotations

import time
from contextlib import suppress

import psutil

from tracelab.scripts.journal import Journal


def note_process(journal: Journal, pid: int) -> None:
    """Write a process to the journal, so that it is found even if the supervisor is killed."""
    with suppress(psutil.Error):
        if (pid, birth := psutil.Process(pid).create_time()) not in journal.processes:
            journal.add_process(pid, birth)


def end_processes(journal: Journal, is_supervisor: bool = False) -> None:
    """Kill those that the journal names and their descendants, and wait until none can write."""
    found: set[psutil.Process] = set()
    for pid, birth in journal.processes:
        with suppress(psutil.Error):
            if (process := psutil.Process(pid)).create_time() == birth:  # A pid can be reused.
                found.add(process)
    parents = {psutil.Process()} if is_supervisor else set()
    while True:
        for parent in parents | found:
            with suppress(psutil.Error):
                found.update(parent.children(recursive=True))
        if not (found := set(filter(_can_run, found))):
            return
        # All stop before any dies, so that none reacts to the death of another.
        for act in (psutil.Process.suspend, psutil.Process.kill):
            for process in list(found):
                with suppress(psutil.Error):
                    act(process)
        time.sleep(0.002)


def _can_run(process: psutil.Process) -> bool:
    """False too for one that we have no right to end."""
    try:
        if psutil.POSIX:
            process.send_signal(0)
        # A process is a zombie as soon as its main thread has ended.
        is_zombie = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
        return process.is_running() and not is_zombie
    except psutil.Error:
        return False
