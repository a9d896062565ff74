"""Facts about a module call that take more than its own record."""

from __future__ import annotations

from tracelab.records import CallRecord, Run, ValueRecord


def parameters_of(run: Run, call: CallRecord) -> dict[str, ValueRecord]:
    """Its own parameters, and those below it that its own ops use, as attention's `out_proj`."""
    found = dict(call.parameters)
    prefix = f"{call.module.path}." if call.module.path else ""
    for op in run.ops[call.start : call.end]:
        if op.call == call.index:
            for value in op.inputs:
                if value.role == "parameter" and value.name and value.name.startswith(prefix):
                    if value not in run.inputs:
                        found.setdefault(value.name.removeprefix(prefix), value)
    return found


def parameter_count(run: Run) -> int:
    loose = (value.numel for value in run.inputs if value.role == "parameter")
    return sum(module.parameter_count for module in run.modules) + sum(loose)
