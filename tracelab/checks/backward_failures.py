"""Exceptions in a backward pass."""

from __future__ import annotations

from tracelab.checks.failures import is_out_of_memory, on_failed_device, said
from tracelab.checks.registry import check
from tracelab.checks.report import Findings, capital, report, sized
from tracelab.facts.dataflow import Dataflow
from tracelab.facts.describe import op_text
from tracelab.records import EventKind, Failure, FindingRecord, OpRecord, Severity, ValueRecord

# Autograd raises RuntimeError for all of these, so only its words tell them apart.
_OVERWRITTEN, _FREED, _NO_DERIVATIVE = "inplace", "second time", "not implemented"
_ONLY_IN_TRAINING = "can only be called in training mode"  # A cuDNN RNN says so.


@check("overwritten", rank=30, explains=["graph-kept", "input-overwritten"])
@check("exception")
@check("probe", rank=910)
def failed_backward(flow: Dataflow) -> Findings:
    run = flow.run
    for failure in run.failures:
        if failure.during == "forward":
            continue
        op = None if failure.op is None else run.ops[failure.op]
        found = None
        if run.failed_devices:
            yield on_failed_device(flow, failure)
            continue
        if _FREED in failure.message or _OVERWRITTEN in failure.message:
            found = _old_graph(flow, failure)
        if op and not found and _OVERWRITTEN in failure.message:
            found = _overwritten(flow, op, failure)
        yield found or _in_torchs_words(flow, op, failure)


def _in_torchs_words(flow: Dataflow, op: OpRecord | None, failure: Failure) -> FindingRecord:
    is_probe = failure.during == "probe"
    severity: Severity = "warning" if is_probe else "error"
    fix = "Your own backward() is likely to fail here too." if is_probe else ""
    # A probe runs uninvited, and a model need not be differentiable to be healthy.
    if is_probe and (_NO_DERIVATIVE in failure.message or _FREED in failure.message):
        severity = "note"
    elif is_probe and _ONLY_IN_TRAINING in failure.message:
        severity, fix = "note", "Nothing is wrong. To see gradients, trace after model.train()."
    elif is_probe and is_out_of_memory(failure):
        severity, fix = "note", "Trace with backward=False (%trace --no-backward)."
    elif _FREED in failure.message:
        fix = (
            "An earlier backward() has freed this graph. Run the forward pass again, and detach() "
            "any state that is carried over from it."
        )
    headline = f"The {'trial ' * is_probe}backward pass failed with {said(failure)}"
    kind = "probe" if is_probe else "exception"
    return report(flow.run, kind, op, headline, fix=fix, severity=severity)


def _old_graph(flow: Dataflow, failure: Failure) -> FindingRecord | None:
    """The failing pass has run into ops that an earlier pass went through."""
    run = flow.run
    passes = [event for event in run.events if event.kind == EventKind.BACKWARD]
    if len(passes) < 2 or failure.during == "probe":
        return None
    earlier = passes[-2]

    def is_old(value: ValueRecord) -> bool:
        return value.role == "result" and (value.producer or 0) < earlier.start

    def new_inputs(op: OpRecord, value: ValueRecord) -> list[ValueRecord]:
        return [] if is_old(value) else [v for v in op.inputs if v.requires_grad]

    fed = flow.upstream(passes[-1].values, new_inputs)
    old = [
        value for value in fed if is_old(value) and value.producer is not None and run.grad(value)
    ]
    consumers = [
        (op, v)
        for v in old
        for op in flow.consumers(v)
        if op.index >= earlier.start and fed & {*op.outputs}
    ]
    if not consumers:
        return None
    consumer, value = min(consumers, key=lambda pair: pair[0].index)
    is_loop = any(op.stack == consumer.stack for op in run.ops[: earlier.start])
    if is_loop:
        headline = (
            f"{capital(sized(run, value))} is carried over from an earlier step with its graph."
        )
        fix = "Cut it from the old graph with .detach() between steps, or compute it anew in each."
    elif _FREED in failure.message:
        headline = (
            f"Two backward passes go through {sized(run, value)}, and the first frees its graph."
        )
        fix = (
            "Give .detach() to the loss that need not train it. "
            "If both do, add the losses and call backward() once."
        )
    else:
        return None
    evidence = f"So the next backward pass runs into the old graph, and fails with {said(failure)}"
    see = [("where it was made", flow.producer(value)), ("the failing pass", passes[-1])]
    return report(run, "exception", consumer, headline, evidence, fix, see=see, severity="error")


def _overwritten(flow: Dataflow, saver: OpRecord, failure: Failure) -> FindingRecord | None:
    run, saved = flow.run, [*saver.outputs, *saver.inputs]
    # Autograd's message names the shape of the tensor that it misses, perhaps transposed.
    shapes = ((v, [list(v.shape), list(v.shape)[::-1]]) for v in saved)
    named = [
        value for value, forms in shapes if any(str(form) in failure.message for form in forms)
    ]
    by_storage = {value.storage: value for value in reversed(named or saved)}
    for writer in [*run.ops[saver.index + 1 :], saver]:
        if value := next((by_storage[s] for s in writer.writes if s in by_storage), None):
            event = flow.event_of(writer)
            fix = "Use the out-of-place form (x = x + y, inplace=False), or write to a clone()."
            if event and event.kind == EventKind.UPDATE:
                fix = (
                    "Run this backward pass before the update, or run its forward pass again "
                    "after it."
                )
            return report(
                run,
                "overwritten",
                event or writer,
                f"{(event or writer).name} overwrites {sized(run, value)} in place.",
                f"But {op_text(run, saver)} saved it for the backward pass.",
                fix,
                see=[("the op that needs it", saver)],
                severity="error",
            )
    return None
