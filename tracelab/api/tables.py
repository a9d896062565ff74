"""A trace as a pandas table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tracelab.api.handles import Call, Op, Owner
from tracelab.facts.describe import dtype_text
from tracelab.facts.modules import parameters_of
from tracelab.facts.steps import steps_of
from tracelab.records import CallRecord, OpRecord, Run, ValueRecord, source_of
from tracelab.tensors.snapshots import prepare_stats

_SHARED = ["shape", "dtype", "mean", "std", "min", "max", "nan", "inf", "grad_output_norm"]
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
    steps = {op: number for number, step in enumerate(steps_of(run)) for op in step.ops}
    records: Sequence[Any] = run.calls if rows == "calls" else run.ops
    grads = [_first_gradient(run, record) for record in records]
    prepare_stats([*(v for record in records for v in record.outputs[:1]), *filter(None, grads)])
    table = [
        (_call_row(owner, record, steps) if rows == "calls" else _op_row(owner, record, steps))
        | _output_columns(record, grad)
        for record, grad in zip(records, grads, strict=True)
    ]
    return pandas.DataFrame(table, columns=_COLUMNS[rows])


def _first_gradient(run: Run, record: OpRecord | CallRecord) -> ValueRecord | None:
    if isinstance(record, CallRecord):
        return run.boundary_grad(record, "out", 0)
    return run.grad_output(record, record.outputs[0]) if record.outputs else None


def _call_row(owner: Owner, record: CallRecord, steps: dict[int, int]) -> dict[str, Any]:
    call = Call._of(owner, record)
    return {
        "path": call.path,
        "type": call.type,
        "training": record.training,
        "parameters": sum(value.numel for value in parameters_of(owner.run, record).values()),
        "seconds": call.seconds,
        "flops": call.flops,
        "step": steps.get(record.start),
    }


def _op_row(owner: Owner, record: OpRecord, steps: dict[int, int]) -> dict[str, Any]:
    op = Op._of(owner, record)
    costs = {"seconds": op.seconds, "flops": op.flops, "step": steps.get(op.index)}
    return {"name": op.name, "module": op.module} | costs


def _output_columns(record: OpRecord | CallRecord, grad: ValueRecord | None) -> dict[str, Any]:
    """These describe the first output. What was not recorded stays empty."""
    row: dict[str, Any] = {}
    if source := source_of(record.stack):
        row |= {"source": source.text, "file": source.file, "line": source.line}
    for output in record.outputs[:1]:
        row |= {"shape": tuple(output.shape), "dtype": dtype_text(output.dtype)}
        if stats := output.stats:
            row |= {
                name: getattr(stats, name) for name in ("mean", "std", "min", "max", "nan", "inf")
            }
    if grad and (stats := grad.stats):
        row["grad_output_norm"] = float("nan" if stats.nan else "inf" if stats.inf else stats.norm)
    return row
