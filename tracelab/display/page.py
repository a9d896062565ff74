"""The explorer as one HTML file."""

from __future__ import annotations

import base64
import gzip
import html
import os
from pathlib import Path
from string import Template

from tracelab.display import static_form
from tracelab.display.static import blamed_ops, static_picture
from tracelab.display.text import trace as trace_text
from tracelab.display.widget import asset
from tracelab.records import Run
from tracelab.storage import archive, codec
from tracelab.storage.view.documents import whole_document
from tracelab.storage.view.index import RunIndex


def write_page(run: Run, path: str | os.PathLike[str]) -> Path:
    index = RunIndex(run)
    page = Template(asset("page.html")).safe_substitute(
        title=html.escape(run.title),
        payload=codec.pack(whole_document(index)),
        static=_without_scripts(index),
        bundle=base64.b64encode(gzip.compress(asset("explorer.js").encode(), 6)).decode(),
    )
    with archive.replacing(target := archive.expand(path)) as file:
        file.write(page.encode(errors="replace"))
    return target


def _without_scripts(index: RunIndex) -> str:
    picture = static_picture(index.tree, blamed_ops(index.run)).svg
    return static_form.of_trace(index.run, picture, trace_text.report(index.run, index.tree).text)
