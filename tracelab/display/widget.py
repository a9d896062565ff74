"""The widget that connects an explorer in the browser to its data in the kernel."""

from __future__ import annotations

import gzip
import secrets
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets
import traitlets

from tracelab.display.requests import Reply

_STATIC = Path(__file__).parent.parent / "static"


@cache
def asset(name: str) -> str:
    try:
        return (_STATIC / name).read_text(encoding="utf-8")
    except FileNotFoundError:
        raise RuntimeError(
            "tracelab's explorer is not built. Install tracelab with pip, which builds it."
        ) from None


class _Bundle(ipywidgets.Widget):  # type: ignore[misc]
    """The explorer's code, sent once for each kernel. anywidget would send it with every output."""

    _model_name = traitlets.Unicode("LayoutModel").tag(sync=True)
    _model_module = traitlets.Unicode("@jupyter-widgets/base").tag(sync=True)
    _model_module_version = traitlets.Unicode("2.0.0").tag(sync=True)
    code = traitlets.Bytes().tag(sync=True)


_bundles: list[_Bundle] = []


def _bundle_id() -> str:
    if not _bundles or _bundles[0].comm is None:
        _bundles[:] = [_Bundle(code=gzip.compress(asset("explorer.js").encode(), 1))]
    return str(_bundles[0].model_id)


class Explorer(anywidget.AnyWidget):
    payload = traitlets.Unicode().tag(sync=True)
    key = traitlets.Unicode().tag(sync=True)  # By which a saved output finds its live widget.
    bundle = traitlets.Unicode().tag(sync=True)
    picture = traitlets.Unicode().tag(sync=True)  # Shown where there is no bundle.

    def __init__(
        self, payload: str, picture: str, answer: Callable[[Any], Reply], is_interactive: bool
    ) -> None:
        self._esm = asset("loader.js")
        # A batch run such as nbconvert would store the bundle in the notebook.
        extra = {"bundle": _bundle_id()} if is_interactive else {"picture": picture}
        super().__init__(payload=payload, key=secrets.token_hex(8), **extra)
        self.answer: Callable[[Any], Reply] | None = answer
        self.on_msg(self._reply)

    def _reply(self, _: Any, request: Any, buffers: Any) -> None:
        try:
            if self.answer is None:
                raise ValueError("The kernel no longer holds this trace. Run the cell again.")
            result, data = self.answer(request)
            self.send({"id": request["id"], "result": result}, data)
        except Exception as error:  # The explorer shows it. A traceback would go to no cell.
            self.send({"id": request.get("id"), "error": str(error) or type(error).__name__})

    def retire(self) -> None:
        """Let go of the trace. The output stays, as a snapshot."""
        self.answer = None
        self.on_msg(self._reply, remove=True)
        self.layout.close()
        self.close()
