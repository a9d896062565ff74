"""The commands that convert, compare or copy files."""

from __future__ import annotations

import shutil
from argparse import Namespace
from pathlib import Path

import msgspec

import tracelab
from tracelab.cli.response import Response
from tracelab.storage.schema import reports
from tracelab.storage.schema.common import to_real

_MOST_CHANGES = 8


def html(options: Namespace) -> Response:
    target = Path(options.output or Path(options.file).with_suffix(".html"))
    if target.resolve() == Path(options.file).resolve():
        raise ValueError(f"The page would overwrite {options.file}. Name another with -o.")
    if isinstance(trace := tracelab.load(options.file), tracelab.Watch):
        raise ValueError(
            f"{options.file} holds a training history, not one trace. Open it with tracelab.load."
        )
    page = str(trace.to_html(target))
    return Response(reports.Report(files=[page]), page)


def diff(options: Namespace) -> Response:
    from tracelab.api.reports import source_view

    first, second = tracelab.load(options.a), tracelab.load(options.b)
    if isinstance(first, tracelab.Watch) and isinstance(second, tracelab.Watch):
        parting = first.diff(second, rtol=options.rtol, offset=options.offset)
        change = reports.ChangeView(parting.reason or "", parting.message, step=parting.step)
        report = reports.DiffReport(parting.step is not None, str(parting), [])
        report.changes += [change] * report.differs
        return Response(report, report.text, int(report.differs))
    if not (isinstance(first, tracelab.Trace) and isinstance(second, tracelab.Trace)):
        kinds = " and ".join(f"a {type(each).__name__.lower()}" for each in (first, second))
        raise ValueError(f"diff compares two traces or two watches, but these files hold {kinds}.")
    found = first.diff(second, rtol=options.rtol, atol=options.atol, match=options.match)
    is_whole = options.limit > 1e9
    changes = [
        reports.ChangeView(
            change.reason,
            change.message,
            to_real(change.error),
            [op.index if op else None for op in change],
            [source_view(op.source) if op and op.source else None for op in change],
        )
        for change in found.changes[: None if is_whole else _MOST_CHANGES]
    ]
    report = reports.DiffReport(
        bool(changes), found._text(is_whole), changes, len(found.changes) - len(changes)
    )
    return Response(report, report.text, int(report.differs))


def tutorials(options: Namespace) -> Response:
    installed, checkout = (folder / "notebooks" for folder in Path(tracelab.__file__).parents[:2])
    target, report, lines = Path(options.dir), reports.Report(), []
    target.mkdir(parents=True, exist_ok=True)
    for lesson in sorted((installed if installed.is_dir() else checkout).glob("*.ipynb")):
        try:
            with lesson.open("rb") as original, (target / lesson.name).open("xb") as copy:
                shutil.copyfileobj(original, copy)
            report.files.append(str(target / lesson.name))
            lines.append(f"wrote {target / lesson.name}")
        except FileExistsError:
            lines.append(f"kept  {target / lesson.name}, which is there already")
    return Response(report, "\n".join(lines))


def schema(options: Namespace) -> Response:
    kinds = [reports.Report, *reports.Report.__subclasses__()]
    each, definitions = msgspec.json.schema_components(kinds)
    return Response({"anyOf": each, "$defs": definitions})
