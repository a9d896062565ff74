"""Writes the Python expression that leads from the user's namespace to one tensor of a trace."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from tracelab.compat.ipython import ipython_shell
from tracelab.facts.modules import parameters_of
from tracelab.records import CallRecord, OpRecord, Run, ValueRecord

_numbers = itertools.count(1)
Route = tuple[str, ValueRecord | None]  # Attributes and indices, and the value that they lead to.


def expression_for(trace: object, run: Run, value: ValueRecord) -> str:
    """It gives the Value. With ".tensor" after it, it gives the tensor."""
    routes = _to_values(run) if value.index >= 0 else _to_gradients(run)
    for route, found in routes:
        if found is value:
            return f"{variable_for(trace)}{route}"
    raise ValueError("No attribute of the trace leads to this tensor.")


def variable_holding(trace: object) -> str | None:
    shell = ipython_shell()
    namespace = shell.user_ns if shell else vars(sys.modules["__main__"])
    held = (str(name) for name, obj in list(namespace.items()) if obj is trace)
    # Names such as _3 are IPython's output history, and _cell_ marks a marimo cell's own.
    return next((n for n in held if n.strip("_0123456789") and not n.startswith("_cell_")), None)


def variable_for(trace: object) -> str:
    """A name for the trace in the user's namespace. If it has none, IPython gives it one."""
    if name := variable_holding(trace):
        return name
    if not (shell := ipython_shell()):
        raise ValueError("No variable holds this trace. Assign it to one, and try again.")
    name = f"_trace{next(_numbers)}"
    shell.user_ns[name] = trace
    return name


def _to_values(run: Run) -> Iterator[Route]:
    tables: list[tuple[str, Sequence[Any]]] = [("ops", run.ops), ("calls", run.calls)]
    for table, records in tables:
        for record, side in itertools.product(records, ("outputs", "inputs")):
            for place, value in enumerate(getattr(record, side)):
                yield f".{table}[{record.index}].{side}[{place}]", value
    for place, value in enumerate(run.inputs):
        yield f".inputs[{place}]", value
    for call in run.calls:
        for name, value in parameters_of(run, call).items():
            yield f".calls[{call.index}].parameters[{name!r}]", value


def _to_gradients(run: Run) -> Iterator[Route]:
    for call in run.calls:
        for route, grad in _of_call(run, call):
            yield f".calls[{call.index}]{route}", grad
    for op in run.ops:
        for route, grad in _of_op(run, op):
            yield f".ops[{op.index}]{route}", grad
    for place, value in enumerate(run.inputs):
        yield f".inputs[{place}].grad", run.grad(value)


def _of_call(run: Run, call: CallRecord) -> Iterator[Route]:
    for path, place in _leaves(call.result):
        yield f".grad_output{path}", run.boundary_grad(call, "out", place)
    for attribute, nesting in (("grad_input", call.args), ("grad_kwargs", call.kwargs)):
        for path, place in _leaves(nesting):
            yield f".{attribute}{path}", run.boundary_grad(call, "in", place)
    if own := run.gradients.pass_of_call(call.index):
        for name, value in parameters_of(run, call).items():
            yield f".parameters[{name!r}].grad", run.grad(value, own)


def _of_op(run: Run, op: OpRecord) -> Iterator[Route]:
    for place, value in enumerate(op.outputs):
        yield f".grad_output[{place}]", run.grad_output(op, value)
    if not (own := run.gradients.pass_of_op(op.index)):
        return
    for attribute, nesting in (("grad_input", op.args), ("grad_kwargs", op.kwargs)):
        for path, item in _leaves(nesting):
            if isinstance(item, ValueRecord):
                yield f".{attribute}{path}", run.grad_input(op, item)
    for place, value in enumerate(op.inputs):
        yield f".inputs[{place}].grad", run.grad(value, own)


def _leaves(nesting: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each tensor, or place of one, in nested arguments, with the indices that lead to it."""
    if isinstance(nesting, dict | list | tuple):
        for key, item in nesting.items() if isinstance(nesting, dict) else enumerate(nesting):
            yield from _leaves(item, f"{path}[{key!r}]")
    elif isinstance(nesting, int | ValueRecord):
        yield path, nesting
