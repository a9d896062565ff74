"""The explorer as one HTML file."""

from __future__ import annotations

import base64
import gzip
import html
import os
from pathlib import Path
from string import Template

from tracelab.display.widget import asset
from tracelab.records import Run
from tracelab.storage import archive, document
from tracelab.storage.encode import Ids


def write_page(run: Run, path: str | os.PathLike[str]) -> Path:
    page = Template(asset("page.html")).safe_substitute(
        title=html.escape(run.title),
        payload=document.pack(document.view(Ids(run))),
        bundle=base64.b64encode(gzip.compress(asset("explorer.js").encode(), 6)).decode(),
    )
    with archive.replacing(target := archive.expand(path)) as file:
        file.write(page.encode(errors="replace"))
    return target
