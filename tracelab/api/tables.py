"""A trace as a pandas table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tracelab.api.handles import Call, Op, Owner
from tracelab.facts.describe import dtype_text
from tracelab.facts.modules import parameters_of
from tracelab.records import CallRecord, OpRecord, Run, ValueRecord, first_op_of
from tracelab.tensors.snapshots import prepare_stats

_STATS = ["mean", "std", "min", "max", "nan", "inf"]
_SHARED = ["shape", "dtype", *_STATS, "grad_output_norm"]
_SHARED += ["seconds", "flops", "step", "source", "file", "line"]
_COLUMNS = {
    "calls": ["path", "type", "training", "parameters", *_SHARED],
    "ops": ["name", "module", *_SHARED],
}


def to_pandas(owner: Owner, rows: str) -> Any:
    if rows not in _COLUMNS:
        raise ValueError(f'to_pandas makes a row for each of "calls" or "ops", not {rows!r}.')
    try:
        import pandas
    except ImportError as error:
        raise ImportError("to_pandas needs pandas: pip install pandas") from error
    run = owner.run
    records: Sequence[Any] = run.calls if rows == "calls" else run.ops
    grads = [_first_gradient(run, record) for record in records]
    prepare_stats([*(v for record in records for v in record.outputs[:1]), *filter(None, grads)])
    table = [_row(owner, record, grad) for record, grad in zip(records, grads, strict=True)]
    return pandas.DataFrame(table, columns=_COLUMNS[rows])


def _first_gradient(run: Run, record: OpRecord | CallRecord) -> ValueRecord | None:
    if isinstance(record, CallRecord):
        return run.boundary_grad(record, "out", 0)
    return run.grad_output(record, record.outputs[0]) if record.outputs else None


def _row(owner: Owner, record: OpRecord | CallRecord, grad: ValueRecord | None) -> dict[str, Any]:
    """The shape and the statistics are of the first output. What was not recorded stays empty."""
    handle: Op | Call
    if isinstance(record, CallRecord):
        handle = Call._of(owner, record)
        count = sum(value.numel for value in parameters_of(owner.run, record).values())
        row: dict[str, Any] = {"path": handle.path, "type": handle.type, "parameters": count}
        row["training"] = record.training
    else:
        handle = Op._of(owner, record)
        row = {"name": handle.name, "module": handle.module}
    step = owner.dataflow().step_of(first_op_of(record))
    row |= {"seconds": handle.seconds, "flops": handle.flops, "step": step}
    if source := handle.source:
        row |= {"source": source.text, "file": source.file, "line": source.line}
    for output in record.outputs[:1]:
        row |= {"shape": tuple(output.shape), "dtype": dtype_text(output.dtype)}
        row |= {name: getattr(output.stats, name) for name in _STATS if output.stats}
    if grad and (stats := grad.stats):
        row["grad_output_norm"] = float("nan" if stats.nan else "inf" if stats.inf else stats.norm)
    return row
