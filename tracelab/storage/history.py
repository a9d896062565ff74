"""A watch's history as rows, for its widget and for its file."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from tracelab.checks.trends.verdict import without_graph
from tracelab.compat.collector import without_collector
from tracelab.facts.history import METRICS, Curve, History
from tracelab.records import StepNumbers, ValueRecord, WatchFinding
from tracelab.storage import archive, codec, file, version1
from tracelab.storage.decode import decode_finding, decode_sites
from tracelab.storage.members import Members
from tracelab.storage.schema.common import (
    VERSION,
    WATCH_FORMAT,
    CourseRow,
    PointRow,
    Real,
    SeriesRow,
    WatchFindingRow,
    to_real,
)
from tracelab.storage.schema.file import WatchFile
from tracelab.storage.schema.view import WatchDocument
from tracelab.storage.sources import SourceNumbers, SourceTables


def document_of(history: History, stride: int = 1) -> WatchDocument:
    """Every `stride`-th sample, with the last and the first bad one. It has no graphs."""
    every = history.every * stride
    places = history.spaced(every) if stride > 1 else range(len(history.steps))
    series = [
        SeriesRow(
            path, {name: [_real(row[place]) for place in places] for name, row in rows.items()}
        )
        for path, rows in history.series.items()
    ]
    steps, graph_steps = [history.steps[place] for place in places], sorted(history.graphs)
    document = WatchDocument(WATCH_FORMAT, VERSION, every, steps, series, graph_steps)
    document.failure_step, document.course = history.failure_step, _course_row(history, places)
    return document


def _course_row(history: History, places: Sequence[int]) -> CourseRow:
    sources, findings = SourceTables(SourceNumbers()), []
    for step, record, traced_step in history.findings:
        if history.run_at(traced_step) is None:
            record, traced_step = without_graph(record), None
        findings.append(WatchFindingRow(step, sources.finding(record), traced_step))
    return CourseRow(
        step_count=history.step_count,
        losses=[_real(history.losses[place]) for place in places],
        curve=[
            PointRow(p.step, _real(p.loss), _real(p.learning_rate)) for p in history.curve.points
        ],
        curve_every=history.curve.every,
        findings=findings,
        files=sources.files,
        sites=sources.sites,
    )


def save(path: Path, history: History) -> None:
    view = document_of(history)
    manifest = WatchFile(WATCH_FORMAT, VERSION, history.every, history.steps, view.series)
    manifest.failure_step, manifest.course = history.failure_step, view.course
    kept: list[ValueRecord] = []
    for step, run in history.graphs.items():
        manifest.graphs[step], view.graphs[step], _ = file.prepare(run, False)
    if history.failure:
        manifest.failure, view.failure, kept = file.prepare(history.failure, True)
    file.write(path, manifest, view, kept)


@without_collector()
def decode(manifest: archive.Manifest, members: Members) -> History:
    if manifest["version"] == 1:
        manifest = version1.upgrade_watch(manifest)
    watch = codec.parse(manifest, WatchFile)
    history = History(watch.every, watch.steps, failure_step=watch.failure_step)

    def for_each_step(reals: Sequence[Real | None]) -> list[float | None]:
        return [_number(real) for real, _ in zip(reals, watch.steps, strict=True)]

    for row in watch.series:
        history.series[row.path] = {name: for_each_step(row.metrics[name]) for name in METRICS}
    history.graphs = {step: file.run_of(graph, members) for step, graph in watch.graphs.items()}
    history.failure = file.run_of(watch.failure, members) if watch.failure else None
    if course := watch.course:
        history.losses = for_each_step(course.losses)
        _add_course(history, course)
    else:
        _add_what_the_graphs_show(history)
    return history


def _add_course(history: History, course: CourseRow) -> None:
    points = [StepNumbers(p.step, _number(p.loss), _number(p.learning_rate)) for p in course.curve]
    history.curve, history.step_count = Curve(course.curve_every, points), course.step_count
    files, sites = ([rows[at] for at in range(len(rows))] for rows in (course.files, course.sites))
    ranges = decode_sites(files, sites)  # type: ignore[arg-type]
    for row in course.findings:
        run = history.run_at(row.traced_step)
        counts = (len(run.ops), len(run.calls), len(run.events)) if run else (0, 0, 0)
        record = decode_finding(row.finding, ranges, *counts)
        history.findings.append(WatchFinding(row.step, record, row.traced_step))


def _add_what_the_graphs_show(history: History) -> None:
    """An older file has no losses, and no findings but those of its failing step."""
    history.losses = [None] * len(history.steps)
    history.step_count = max([*history.steps, history.failure_step or 0], default=-1) + 1
    if history.failure and (step := history.failure_step) is not None:
        history.findings = [
            WatchFinding(step, each, step) for each in history.failure.findings or ()
        ]


def _real(number: float | None) -> Real | None:
    return None if number is None else to_real(number)


def _number(real: Real | None) -> float | None:
    return None if real is None else float(real)
