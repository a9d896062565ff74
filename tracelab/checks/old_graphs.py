"""Graphs that outlive their step, so that memory grows with every turn of the loop."""

from __future__ import annotations

from tracelab.checks.registry import check
from tracelab.checks.report import Findings, capital, report, sized
from tracelab.facts.dataflow import Dataflow
from tracelab.ops import Tag, data_inputs
from tracelab.records import OpRecord, ValueRecord


@check("graph-kept", rank=810)
def graph_kept(flow: Dataflow) -> Findings:
    run = flow.run
    steps = [s for s in run.steps if any(run.events[index].update for index in s.events)]
    if len(steps) < 2:
        return
    for op in flow.ops:
        if op.index < steps[1].ops.start or not op.grad_enabled:
            continue
        if not any(value.requires_grad and not value.same_as for value in op.outputs):
            continue
        if old := next((v for v in data_inputs(op) if _is_from_earlier_step(flow, v, op)), None):
            is_total, users = old.numel == 1, flow.consumers(op.outputs[0])
            if len(op.inputs) == 1 == len(users) and users[0].call == op.call:
                op = users[0]  # In `0.9 * mean + new`, the sum is what joins the two graphs.
            yield report(
                run,
                "graph-kept",
                op,
                f"{capital(sized(run, old))} is carried into the next step with its graph.",
                "So the graphs of all earlier steps stay alive, and memory grows with each one.",
                "Add up plain numbers, as in total += loss.item()."
                if is_total
                else "Cut it from the old graph with .detach() before it is carried over.",
                see=[("where it was made", flow.producer(old))],
            )
            return


def _is_from_earlier_step(flow: Dataflow, value: ValueRecord, user: OpRecord) -> bool:
    if not value.requires_grad or value.role != "result" or value.producer is None:
        return False
    made_in, used_in = flow.step_of(value.producer), flow.step_of(user.index)
    if made_in is None or made_in >= (len(flow.run.steps) - 1 if used_in is None else used_in):
        return False
    # A leaf that the code makes anew, as with `.detach().requires_grad_()`, has no old graph.
    maker = flow.producer(value.original, through=Tag.KEEPS_NUMBERS)
    return bool(maker and maker.grad_enabled and any(each.requires_grad for each in maker.inputs))
