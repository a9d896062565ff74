"""Makes a view into a widget for the output of a marimo cell."""

from __future__ import annotations

import asyncio
import weakref
from typing import NamedTuple

from tracelab.compat.marimo import is_closed
from tracelab.display.scheduler import scheduler
from tracelab.display.views import View
from tracelab.display.widget import MOST_LIVE, Bundle, Explorer


class _CellWidgets(NamedTuple):
    """The two widgets behind one output, which are closed together."""

    explorer: Explorer
    bundle: Bundle


_outputs: list[_CellWidgets] = []


def widget_for(view: View) -> Explorer:
    """The widget stays live until its cell runs again, or until `MOST_LIVE` newer ones exist."""
    # marimo closes a widget with the cell that made it, so outputs cannot share a bundle.
    bundle = Bundle()
    explorer = Explorer(view, view.content(), bundle)
    _redraw_after_change(view, weakref.ref(explorer))
    with scheduler.lock:  # `marimo run` serves each user on a thread of the same process.
        _outputs.append(_CellWidgets(explorer, bundle))
        _let_go_of_old_outputs()
    return explorer


def _let_go_of_old_outputs() -> None:
    # marimo closes only the comm and tells nobody, while ipywidgets holds on to the widget.
    for output in [o for o in _outputs if is_closed(o.explorer.comm)]:
        _outputs.remove(output)
        output.explorer.retire()
        output.bundle.close()
    for output in _outputs[:-MOST_LIVE]:
        output.explorer.release()


def _redraw_after_change(view: View, explorer: weakref.ref[Explorer]) -> None:
    """marimo runs cells in an event loop, so a callback of that loop runs after the cell."""
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:  # The notebook runs as a script, and nobody is watching.
        return
    is_scheduled = False

    def redraw() -> None:
        nonlocal is_scheduled
        is_scheduled = False
        if shown := explorer():
            shown.refresh()

    def schedule() -> None:
        nonlocal is_scheduled
        if not is_scheduled and not loop.is_closed():
            is_scheduled = True
            loop.call_soon_threadsafe(redraw)

    view.on_change(schedule)


def release_all() -> None:
    with scheduler.lock:
        for output in _outputs:
            output.explorer.release()
