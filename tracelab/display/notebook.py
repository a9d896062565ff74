"""Puts a view into the output of a Jupyter cell."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import ClassVar

from IPython.display import display

from tracelab.compat.ipython import ipython_shell
from tracelab.display.scheduler import scheduler
from tracelab.display.views import View
from tracelab.display.widget import MOST_LIVE, Bundle, Explorer
from tracelab.tensors.seals import reading_once

_bundles: list[Bundle] = []


def is_running() -> bool:
    """Whether this process is a Jupyter kernel."""
    return getattr(ipython_shell(), "kernel", None) is not None


def show(view: View) -> Callable[[bool], None]:
    """Display a view. Returns `redraw(save)`, where `save` also renews the notebook's snapshot."""
    scheduler.follow(ipython_shell().events)
    # The trace keeps these functions, and must not keep the output alive through them.
    output = weakref.ref(_Output(view))

    def redraw(save: bool = True) -> None:
        if shown := output():
            shown.refresh(save)

    view.on_change(lambda: scheduler.after_cell(redraw))
    return redraw


class _Output:
    """One output: the widget, a snapshot, the static form and text, all together.

    It stays live until its cell runs again, or until `MOST_LIVE` newer ones exist.
    """

    live: ClassVar[list[_Output]] = []

    @reading_once()
    def __init__(self, view: View) -> None:
        request = ipython_shell().kernel.get_parent()
        asked = request.get("content", {})
        self.cell = request.get("metadata", {}).get("cellId") or asked.get("code")
        self.execution = request.get("header", {}).get("msg_id")
        # A batch run such as nbconvert allows no input. It would store the bundle in the notebook.
        bundle = _shared_bundle() if asked.get("allow_stdin", True) else None
        preview = view.preview() if bundle else None
        self.widget = Explorer(view, preview or view.content(), bundle)
        self.handle = display(self.widget.forms, raw=True, display_id=True)
        # A cell that runs again has lost its old outputs, so their traces can go.
        gone = [o for o in self.live if o.cell == self.cell and o.execution != self.execution]
        for output in gone + [o for o in self.live if o not in gone][: 1 - MOST_LIVE]:
            self.live.remove(output)
            output.widget.retire()
        self.live.append(self)
        if preview:  # The browser draws it meanwhile.
            self.refresh(save=True)

    def refresh(self, save: bool) -> None:
        with scheduler.lock:  # Or two threads could send their states in the wrong order.
            if self.widget.refresh() and save:
                self.handle.update(self.widget.forms, raw=True)


def _shared_bundle() -> Bundle:
    """The explorer's code is sent once for each kernel, and again if someone closed its widget."""
    if not _bundles or _bundles[0].comm is None:
        _bundles[:] = [Bundle()]
    return _bundles[0]


def release_all() -> None:
    while _Output.live:
        _Output.live.pop().widget.retire()
