"""Keeps the explorer's requests from running at the same time as the user's code."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Callable

from IPython.core.events import EventManager
from IPython.core.interactiveshell import InteractiveShell

from tracelab.capture.forward.recorder import is_traced_by_user


class CellScheduler:
    """Lets the kernel's main thread and the threads that serve widgets take turns.

    JupyterLab 4.4 and newer, with ipykernel 7, can deliver a widget's messages on a thread of their
    own while a cell runs. That cell may be writing to the tensors and records that a reply reads.
    A job that is given to `between_cells` never overlaps a cell or another job. It is put off
    rather than blocked, because other widgets share its thread and the cell may be waiting for one.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()  # Held during each job.
        self._is_cell_running = False
        self._waiting: list[Callable[[], object]] = []

    def follow(self, events: EventManager) -> None:
        """Start to follow the events of an IPython shell. A cell may be running already."""
        if self._begin_cell not in events.callbacks["pre_execute"]:
            events.register("pre_execute", self._begin_cell)
            events.register("post_execute", self._end_cell)
            if _is_inside_a_cell():
                self._begin_cell()

    def between_cells(self, job: Callable[[], object]) -> None:
        """Run the job now if no cell runs on another thread, or else when that cell ends."""
        with self.lock:
            # ipykernel 7.4 delivers messages on the main thread while a traced cell awaits.
            if self._is_cell_running and (not _on_main_thread() or is_traced_by_user()):
                self._waiting.append(job)
            else:
                job()

    def after_cell(self, job: Callable[[], object]) -> None:
        """Run the job when the running cell ends, once however often it is given."""
        with self.lock:
            if job not in self._waiting:
                self._waiting.append(job)

    # IPython also fires these two events around each widget message, on that message's thread.
    def _begin_cell(self) -> None:
        if _on_main_thread():
            with self.lock:
                self._is_cell_running = True

    def _end_cell(self) -> None:
        with self.lock:
            if _on_main_thread():
                # A cell can run cells of its own, as `%run other.ipynb` does, and then go on.
                self._is_cell_running = _is_inside_a_cell() or is_traced_by_user()
            while self._waiting and not self._is_cell_running:
                self._waiting.pop(0)()


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _is_inside_a_cell() -> bool:
    callers = traceback.walk_stack(sys._getframe())
    return any(frame.f_code is InteractiveShell.run_code.__code__ for frame, _ in callers)


scheduler = CellScheduler()
