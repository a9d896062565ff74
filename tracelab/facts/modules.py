"""Which parameters belong to a module call, and which calls use a parameter."""

from __future__ import annotations

from collections.abc import Iterable

from tracelab.facts.dataflow import Dataflow
from tracelab.facts.describe import listing
from tracelab.records import CallRecord, OpRecord, Run, Side, ValueRecord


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


def boundary_grads(run: Run, call: CallRecord, side: Side) -> list[ValueRecord | None]:
    """The gradient at each of a call's inputs, or at each of its outputs."""
    count = len(call.inputs if side == "in" else call.outputs)
    return [run.boundary_grad(call, side, place) for place in range(count)]


def names_text(weights: Iterable[ValueRecord]) -> str:
    ordered = sorted(weights, key=lambda value: value.index)
    return listing(list(dict.fromkeys(value.name or "a tensor" for value in ordered)))


def uses_by_weight(flow: Dataflow) -> dict[ValueRecord, list[OpRecord]]:
    """For the first version of each parameter, the ops that used any version of it."""
    uses: dict[ValueRecord, list[OpRecord]] = {}
    for value, ops in flow.parameter_uses.items():
        uses.setdefault(flow.run.first_version(value), []).extend(ops)
    return uses


def calls_using(flow: Dataflow, weights: Iterable[ValueRecord]) -> list[CallRecord]:
    uses = flow.shared(uses_by_weight)
    ops = (op for weight in weights for op in uses.get(weight, ()))
    return [flow.run.calls[op.call] for op in ops if op.call is not None]


def weights_in(run: Run, call: CallRecord) -> set[ValueRecord]:
    """The first versions of the parameters that a call used."""
    values = (value for op in run.ops[call.start : call.end] for value in op.inputs)
    return {run.first_version(value) for value in values if value.role == "parameter"}


def has_learning_twin(flow: Dataflow, weights: set[ValueRecord]) -> bool:
    """Whether these are a copy of weights that do learn, as a target net is."""

    def form(value: ValueRecord) -> tuple[object, ...]:
        return *(value.name or "").split(".")[-2:], value.shape

    learning = {
        form(value)
        for value, ops in flow.parameter_uses.items()
        if flow.run.first_version(value) not in weights
        and value.requires_grad
        and any(op.grad_enabled for op in ops)
    }
    return bool(weights) and all(form(weight) in learning for weight in weights)
