"""The widget that connects an explorer in the browser to its data in the kernel."""

from __future__ import annotations

import gzip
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
from tracelab.storage.schema.protocol import Answer, Question
from tracelab.storage.schema.view import Fallback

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


class Explorer(anywidget.AnyWidget):
    """Shows a View, and answers the explorer's requests until `release`.

    Its state alone is enough for a static picture, which shows if `bundle` is None or does not
    reach the browser. Requests may come on any thread.
    """

    payload = traitlets.Unicode().tag(sync=True)
    key = traitlets.Unicode().tag(sync=True)  # By which a saved output finds its live widget.
    bundle = traitlets.Unicode().tag(sync=True)
    fallback = traitlets.Unicode().tag(sync=True)  # The picture and its caption, packed.

    def __init__(self, view: View, content: OutputForms, bundle: Bundle | None) -> None:
        self._esm = asset("loader.js")
        bundle_id = bundle.model_id if bundle else ""
        super().__init__(key=secrets.token_hex(8), bundle=bundle_id, **_state_of(content))
        self.view: View | None = view
        self.on_msg(self._receive)

    def refresh(self) -> OutputForms | None:
        """Send the view's present content to the browser, and return it. None after `release`."""
        with scheduler.lock:
            if self.view is None:
                return None
            content = self.view.content()
        with self.hold_sync():
            for name, value in _state_of(content).items():
                setattr(self, name, value)
        return content

    def release(self) -> None:
        """Let go of the trace. The output stays, as a snapshot."""
        with scheduler.lock:
            self.view = None

    def retire(self) -> None:
        """Release the trace, and close the widget."""
        self.release()
        self.on_msg(self._receive, remove=True)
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
        self.send(codec.to_builtins(answer), list(buffers))


def _state_of(content: OutputForms) -> dict[str, str]:
    fallback = codec.pack(Fallback(content.picture, content.caption))
    return {"payload": content.payload, "fallback": fallback}
