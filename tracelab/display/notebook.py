"""Puts a trace, a diff or a watch into a notebook cell's output."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable
from typing import Any

from IPython.display import display

from tracelab.analysis.diff import Comparison
from tracelab.analysis.history import History
from tracelab.capture.session import Session
from tracelab.capture.source import ipython_shell
from tracelab.display import text
from tracelab.display.comparisons import DiffAnswers
from tracelab.display.requests import Answers, Reply
from tracelab.display.static import static_picture
from tracelab.display.widget import Explorer
from tracelab.records import Run
from tracelab.storage import document
from tracelab.storage import history as history_format

MIME = "application/vnd.tracelab+json"
_WIDGET_MIME = "application/vnd.jupyter.widget-view+json"
_MOST_LIVE = 24
_MOST_WATCH_NUMBERS = 20_000


class _Output:
    """One output: the widget, a snapshot, a static picture and text, all together."""

    live: list[_Output] = []  # noqa: RUF012

    def __init__(self, content: Callable[[], tuple[str, str]], picture: str, answer: Any) -> None:
        request = ipython_shell().kernel.get_parent()
        asked = request.get("content", {})
        self.cell = request.get("metadata", {}).get("cellId") or asked.get("code")
        self.execution = request.get("header", {}).get("msg_id")
        self.content: Callable[[], tuple[str, str]] | None = content
        self.picture = picture
        self.is_stale = False
        payload, plain = content()
        self.widget = Explorer(payload, picture, answer, asked.get("allow_stdin", True))
        self.handle = display(self._bundle(payload, plain), raw=True, display_id=True)
        # A cell that runs again has lost its old outputs, so their traces can go.
        gone = [o for o in self.live if o.cell == self.cell and o.execution != self.execution]
        for output in gone + [o for o in self.live if o not in gone][: 1 - _MOST_LIVE]:
            self.live.remove(output)
            output.content = None
            output.widget.retire()
        self.live.append(self)

    def refresh(self, save: bool = True) -> None:
        self.is_stale = False
        if self.content:
            self.widget.payload, plain = self.content()
            if save:
                self.handle.update(self._bundle(self.widget.payload, plain), raw=True)

    def _bundle(self, payload: str, plain: str) -> dict[str, Any]:
        model = self.widget.model_id
        return {
            MIME: {"version": document.VERSION, "key": self.widget.key, "payload": payload},
            _WIDGET_MIME: {"version_major": 2, "version_minor": 0, "model_id": model},
            **({"image/svg+xml": self.picture} if self.picture else {}),
            "text/plain": plain,
        }


def _in_kernel() -> bool:
    return getattr(ipython_shell(), "kernel", None) is not None


def show_trace(run: Run, session: Session | None, trace: object) -> None:
    if not _in_kernel():
        print(text.report(run))
        return
    answers = Answers(run, trace)
    output = _Output(
        lambda: (answers.summary(), text.report(run, answers.ids.tree)),
        static_picture(answers.ids.tree),
        answers.answer,
    )
    if session:
        _follow_gradients(session, weakref.ref(output))


def _follow_gradients(session: Session, output: weakref.ref[_Output]) -> None:
    """Redraw after the cell that ran a backward pass, not inside autograd's callback."""
    events = ipython_shell().events

    def mark_stale() -> None:
        if shown := output():
            shown.is_stale = True

    session.listener.observers.append(mark_stale)
    if _refresh_stale not in events.callbacks["post_execute"]:
        events.register("post_execute", _refresh_stale)


def _refresh_stale() -> None:
    for output in _Output.live:
        if output.is_stale:
            output.refresh()


def show_diff(
    run: Run, forward: list[Comparison], backward: list[Comparison], report: str, trace: object
) -> None:
    if not _in_kernel():
        print(report)
        return
    answers = DiffAnswers(run, trace, forward, backward, report.split("\n")[0])
    _Output(lambda: (answers.summary(), report), "", answers.answer)


def show_watch(watch: Any, history: History) -> Callable[[bool], None] | None:
    """Returns a function to call after a change, with True if it must not be skipped."""
    if not _in_kernel():
        print(repr(watch))
        return None
    opened: dict[int, Answers] = {}

    def content() -> tuple[str, str]:
        stride = len(history.steps) * len(history.series) * 6 // _MOST_WATCH_NUMBERS + 1
        encoded = history_format.encode(history, watch.failure_step, stride)
        return document.pack(encoded | {"graph_steps": sorted(history.graphs)}), repr(watch)

    def answer(request: Any) -> Reply:
        step = request["at"]
        if step not in opened:
            trace = watch.failure if step == watch.failure_step and watch.failure else watch[step]
            opened.clear()
            opened[step] = Answers(trace._run, trace)
        if request["type"] == "graph":
            return {"payload": opened[step].summary()}, []
        return opened[step].answer(request)

    output = weakref.ref(_Output(content, "", answer))
    next_draw = 0.0

    def changed(is_important: bool) -> None:
        nonlocal next_draw
        now = time.monotonic()
        if (shown := output()) and (is_important or now >= next_draw):
            shown.refresh(save=is_important)
            next_draw = now + max(0.5, 100 * (time.monotonic() - now))  # At most 1% of the time.

    return changed
