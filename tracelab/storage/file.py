"""Saves a run to a trace file, and loads it."""

from __future__ import annotations

import re
import sys
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Literal

from tqdm.auto import tqdm

from tracelab.compat.collector import without_collector
from tracelab.config import check_metadata
from tracelab.facts.describe import bytes_text
from tracelab.records import Run, ValueRecord
from tracelab.storage import archive, codec, version1
from tracelab.storage.decode import Decoder
from tracelab.storage.encode import Encoder, ValueRows, value_row
from tracelab.storage.members import Members
from tracelab.storage.schema.file import TraceFile
from tracelab.storage.tensors import member_name, member_of
from tracelab.storage.view.documents import whole_document
from tracelab.storage.view.index import RunIndex
from tracelab.tensors.snapshots import prepare_stats

WhichTensors = bool | Literal["activations"]
_LARGE_FILE = 100 * 2**20  # Bytes. A smaller file is saved without a word.
_REARRANGING = re.compile(r"(T|Transpose|Permute|View|UnsafeView|ReshapeAlias)Backward")
_LARGE_COPY = 2**16  # Bytes. A smaller one is kept, for those who study autograd's steps.


@without_collector()
def save(path: Path, run: Run, tensors: WhichTensors) -> None:
    """Each set of rows is freed as soon as it has served, to keep the peak of memory low."""
    if isinstance(tensors, str) and tensors != "activations":
        raise ValueError(f"tensors must be True, False or 'activations', not {tensors!r}.")
    check_metadata(run.metadata)  # Before the tensors, which may take long.
    weights = _weights_and_their_gradients(run)
    with archive.writing(path) as zipped:
        left_out = weights if tensors == "activations" else ()
        values = store_values(run, zipped if tensors else None, left_out=left_out)
        sizes = {entry.filename: entry.file_size for entry in zipped.infolist()}
        archive.add_manifest(zipped, Encoder(run, values).manifest())
        view = whole_document(RunIndex(run), values, bool(tensors))
        del values
        archive.add_view(zipped, view)
    if (size := path.stat().st_size) >= _LARGE_FILE:
        of_weights = sum(sizes.get(member_name(value), 0) for value in weights)
        print(_size_text(path, size, sum(sizes.values()), of_weights), file=sys.stderr)


def _size_text(path: Path, size: int, of_tensors: int, of_weights: int) -> str:
    ways = []
    if of_weights > size / 10:
        ways.append(
            f"Weights and their gradients take {bytes_text(of_weights)}: "
            f'tensors="activations" leaves them out, and writes {bytes_text(size - of_weights)}.'
        )
    if of_tensors > size / 10:
        ways.append(
            f"tensors=False keeps only statistics, and writes {bytes_text(size - of_tensors)}."
        )
    return "\n".join([f"Saved {bytes_text(size)} to {path}.", *ways])


def _weights_and_their_gradients(run: Run) -> set[ValueRecord]:
    """With their later versions and views, and each op's part of a shared weight's gradient."""
    storages = {value.storage for value in run.values if value.role == "parameter"} - {-1}
    weights = {v for v in run.values if v.role == "parameter" or v.storage in storages}
    indices, others = {value.index for value in weights}, set[ValueRecord]()
    for backward in run.gradients.passes:
        for index, grad in backward.grads.items():
            parts = backward.shares.get(index, {}).values()
            (weights if index in indices else others).update([grad, *parts])
    weights |= {inner for inner, outer in _rearranged_gradients(run) if outer in weights}
    return {value.original for value in weights} - others


def _rearranged_gradients(run: Run) -> Iterator[tuple[ValueRecord, ValueRecord]]:
    """Each gradient inside an op that is only another's numbers in a new order, with that other.

    `linear` has one as large as its weight, since autograd transposes the weight's gradient.
    """
    for backward in run.gradients.passes:
        tables = [backward.grads, backward.handed_on, *backward.shares.values()]
        outer = {grad for table in tables for grad in table.values()}
        outer.update(backward.boundaries.values())
        for node in backward.nodes:
            ends = [*filter(None, node.incoming), *filter(None, node.outgoing)]
            if _REARRANGING.match(node.name) and len(ends) == 2:
                yield from ((a, b) for a, b in (ends, ends[::-1]) if a not in outer and b in outer)


def store_values(
    run: Run,
    zipped: zipfile.ZipFile | None,
    folder: str = "",
    left_out: Collection[ValueRecord] = (),
) -> ValueRows:
    """Write each tensor that can be written. The rows say why the others are absent."""
    values = [*run.values, *run.gradients.values]
    prepare_stats(values)
    rows = {value.index: value_row(run, value) for value in values}
    wanted = [v for v in values if not v.same_as and rows[v.index].absence is None]
    for value in wanted:
        if zipped is None:
            rows[value.index].absence = "The file was saved without tensors."
        elif value in left_out:
            rows[value.index].absence = "The file was saved without weights and their gradients."
    for inner, outer in _rearranged_gradients(run):
        if rows[outer.index].absence is None and _bytes_of(inner) > _LARGE_COPY:
            rows[inner.index].absence = "The file has these numbers once, in the op's own gradient."
    sizes = {v: _bytes_of(v) for v in wanted if rows[v.index].absence is None}
    total = sum(sizes.values())
    units = {"unit": "B", "unit_scale": True, "unit_divisor": 1024}
    with tqdm(desc="Saving", total=total, leave=False, delay=1, **units) as progress:
        for value, size in sizes.items():
            if zipped and (member := member_of(value)):
                zipped.writestr(zipfile.ZipInfo(folder + member_name(value)), member)
            else:
                rows[value.index].absence = "A trace file cannot hold this kind of tensor."
            progress.update(size)
    for value in values:
        if value.same_as:
            rows[value.index].absence = rows[value.same_as.index].absence
    return rows


def _bytes_of(value: ValueRecord) -> int:
    return value.numel * int(getattr(value.dtype, "itemsize", 1))


@without_collector()
def decode(manifest: archive.Manifest, members: Members) -> Run:
    if manifest["version"] == 1:
        manifest = version1.upgrade_trace(manifest)
    return Decoder(codec.parse(manifest, TraceFile), members).run()
