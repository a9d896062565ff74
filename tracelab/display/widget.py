"""The widget that connects an explorer in the browser to its data in the kernel."""

from __future__ import annotations

import gzip
import itertools
import secrets
from functools import cache, partial
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets
import traitlets

from tracelab.display.scheduler import scheduler
from tracelab.display.views import OutputForms, View
from tracelab.storage import codec
from tracelab.storage.schema.common import VERSION
from tracelab.storage.schema.protocol import Answer, Question

MIME = "application/vnd.tracelab+json"
_STATIC = Path(__file__).parent.parent / "static"
MOST_LIVE = 24  # Outputs that a kernel serves. Each keeps its trace in memory.


@cache
def asset(name: str) -> str:
    try:
        return (_STATIC / name).read_text(encoding="utf-8")
    except FileNotFoundError:
        raise RuntimeError(
            "tracelab's explorer is not built. Install tracelab with pip, which builds it."
        ) from None


@cache
def _packed_explorer() -> bytes:
    return gzip.compress(asset("explorer.js").encode(), 1)


class Bundle(ipywidgets.Layout):  # type: ignore[misc]
    """A hidden widget that carries the explorer's code, so that outputs can share one copy.

    It is a Layout because every front end knows that model, and none displays it.
    """

    code = traitlets.Bytes().tag(sync=True)

    def __init__(self) -> None:
        super().__init__(code=_packed_explorer())


class Line(ipywidgets.Layout):  # type: ignore[misc]
    """A hidden widget that carries one output's newest forms, its requests and their answers.

    These cannot go through the Explorer. If a busy browser takes over two seconds to load an
    anywidget's code, anywidget draws it all the same, but drops every message to it from then on.
    """

    forms = traitlets.Dict().tag(sync=True)  # By MIME type, as in the output.


class Explorer(anywidget.AnyWidget):
    """Shows a View, and answers the explorer's requests until `release`.

    The static form shows if `bundle` is None or does not reach the browser. Each state has a higher
    revision than the one before, by which the browser tells the newer of two. Requests may come on
    any thread.
    """

    bundle = traitlets.Unicode().tag(sync=True)
    line = traitlets.Unicode().tag(sync=True)

    def __init__(self, view: View, content: OutputForms, bundle: Bundle | None) -> None:
        self._esm = asset("loader.js")
        self._key = secrets.token_hex(8)  # By which a saved output finds its live widget.
        self._revisions = itertools.count(1)
        line, bundle_id = Line(forms=self._forms_of(content)), bundle.model_id if bundle else ""
        # As the layout, the line is loaded and stored wherever the widget is.
        super().__init__(bundle=bundle_id, line=line.model_id, layout=line)
        self.view: View | None = view
        line.on_msg(self._receive)

    @property
    def forms(self) -> dict[str, Any]:
        """The newest state, as the data of an output."""
        view = {"version_major": 2, "version_minor": 0, "model_id": self.model_id}
        return {**self.layout.forms, "application/vnd.jupyter.widget-view+json": view}

    def refresh(self) -> bool:
        """Send the view's present content to the browser. False after `release`."""
        with scheduler.lock:
            if self.view is None:
                return False
            self.layout.forms = self._forms_of(self.view.content())
            return True

    def release(self) -> None:
        """Let go of the trace. The output stays, as a snapshot."""
        with scheduler.lock:
            self.view = None

    def retire(self) -> None:
        """Release the trace, and close the widget."""
        self.release()
        self.layout.on_msg(self._receive, remove=True)
        self.layout.close()
        self.close()

    def _receive(self, _: object, message: dict[str, Any], buffers: object) -> None:
        try:
            question = codec.parse(message, Question)
        except ValueError as error:  # The explorer in the browser may be of another release.
            reason = f"The request is not known: {error}."
            self._send_answer(Answer(str(message.get("id")), error=reason))
            return
        with scheduler.lock:
            if self.view and self.view.must_wait_for_cell(question):
                scheduler.between_cells(partial(self._reply, question))
            else:
                self._reply(question)

    def _reply(self, question: Question) -> None:
        try:
            if self.view is None:
                raise ValueError("The kernel no longer holds this trace. Run the cell again.")
            reply = self.view.answer(question)
            self._send_answer(Answer(question.id, reply.row), reply.buffers)
        except Exception as error:  # The explorer shows it. A traceback would go to no cell.
            self._send_answer(Answer(question.id, error=str(error) or type(error).__name__))

    def _send_answer(self, answer: Answer, buffers: tuple[bytes, ...] = ()) -> None:
        self.layout.send(codec.to_builtins(answer), list(buffers))

    def _forms_of(self, content: OutputForms) -> dict[str, Any]:
        snapshot = {"version": VERSION, "key": self._key, "revision": next(self._revisions)}
        return {
            MIME: snapshot | {"payload": content.payload},
            "text/html": content.static,
            "text/plain": content.report,
        }
