"""Graphs that outlive their step, so that memory grows with every turn of the loop."""

from __future__ import annotations

from dataclasses import replace

from tracelab.checks.loops import LoopFacts, StepFindings, loop_check
from tracelab.checks.report import capital, sized
from tracelab.facts.dataflow import Dataflow
from tracelab.facts.steps import steps_of
from tracelab.ops import Tag, data_inputs
from tracelab.records import OpRecord, ValueRecord

_FEWEST_STEPS = 20  # A loop may keep a few results on purpose, as for truncated backpropagation.


@loop_check("graph-kept", rank=810)
def graph_kept(loop: LoopFacts) -> StepFindings:
    if carried := _carried(loop):
        old, op = carried
        users = loop.flow.consumers(op.outputs[0]) if op else []
        if op and len(op.inputs) == 1 == len(users) and users[0].call == op.call:
            op = users[0]  # In `0.9 * mean + new`, the sum is what joins the two graphs.
        yield loop.finding(
            1,
            "graph-kept",
            op,
            f"{capital(sized(loop.run, old))} is carried into the next step with its graph.",
            "So the graphs of all earlier steps stay alive, and memory grows with each one.",
            "Add up plain numbers, as in total += loss.item()."
            if old.numel == 1
            else "Cut it from the old graph with .detach() before it is carried over.",
            see=[("where it was made", loop.flow.producer(old))],
        )
    elif (kept := loop.kept_graphs) and kept.steps >= _FEWEST_STEPS:
        found = loop.finding(
            kept.first_step,
            "graph-kept",
            None,
            "This result is kept from each step, with its graph.",
            f"Those of at least {kept.steps:,} steps are still held, so memory grows with each.",
            "Keep loss.item() or tensor.detach(), not the tensor itself.",
        )
        yield found._replace(record=replace(found.record, source=kept.source))


def _carried(loop: LoopFacts) -> tuple[ValueRecord, OpRecord | None] | None:
    """A value with the graph of an earlier step, and the op that extends that graph."""
    flow, run = loop.flow, loop.run
    if loop.carried:
        return loop.carried, next(filter(_extends_graph, flow.consumers(loop.carried)), None)
    steps = [s for s in steps_of(run) if any(run.events[index].update for index in s.events)]
    for op in flow.ops if len(steps) > 1 else ():
        if op.index >= steps[1].ops.start and _extends_graph(op):
            if old := next(
                (v for v in data_inputs(op) if _is_from_earlier_step(flow, v, op)), None
            ):
                return old, op
    return None


def _extends_graph(op: OpRecord) -> bool:
    return op.grad_enabled and any(v.requires_grad and not v.same_as for v in op.outputs)


def _is_from_earlier_step(flow: Dataflow, value: ValueRecord, user: OpRecord) -> bool:
    if not value.requires_grad or value.role != "result" or value.producer is None:
        return False
    made_in, used_in = flow.step_of(value.producer), flow.step_of(user.index)
    if made_in is None or made_in >= (len(steps_of(flow.run)) - 1 if used_in is None else used_in):
        return False
    # A leaf that the code makes anew, as with `.detach().requires_grad_()`, has no old graph.
    maker = flow.producer(value.original, through=Tag.KEEPS_NUMBERS)
    return bool(maker and maker.grad_enabled and any(each.requires_grad for each in maker.inputs))
