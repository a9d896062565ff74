"""Exceptions in the forward pass and in backward passes."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial

from tracelab.checks.failures.holders import holders_text
from tracelab.checks.failures.keys import refused_keys
from tracelab.checks.failures.mismatches import mismatch_of
from tracelab.checks.failures.non_finite import behind_exception
from tracelab.checks.failures.reduction import unfinished_reduction
from tracelab.checks.registry import check
from tracelab.checks.report import Findings, capital, first_and_last, report, sized
from tracelab.facts.dataflow import Dataflow
from tracelab.facts.describe import (
    is_float,
    listing,
    module_text,
    op_text,
    origin_text,
    shape_text,
    value_text,
)
from tracelab.facts.endings import errors_of, is_interrupt
from tracelab.facts.modules import names_text
from tracelab.ops import Tag, argument, has_tag, is_op
from tracelab.records import (
    CallRecord,
    EventKind,
    Failure,
    FindingRecord,
    OpRecord,
    Place,
    Run,
    Severity,
    ValueRecord,
    one_line,
    source_of,
)

_MOST_SUSPECTS = 5
_MOST_OPERANDS = 4
# Autograd raises RuntimeError for all of these, so only its words tell them apart.
_OVERWRITTEN, _FREED, _NO_DERIVATIVE = "inplace", "second time", "not implemented"
_ONLY_IN_TRAINING = "can only be called in training mode"  # A cuDNN RNN says so.


@check(
    "exception",
    rank=10,
    explains=["graph-kept"],
    example="""
    -model(torch.randn(16, 5))
    +model(torch.randn(16, 4))
    """,
)
@check(
    "overwritten",
    rank=30,
    explains=["graph-kept", "input-overwritten"],
    example="""
     h = model(x).sigmoid()
    -h += 1
    +h = h + 1
     h.sum().backward()
    """,
)
@check(
    "probe",
    rank=910,
    example="""
     class Broken(torch.autograd.Function):
         forward = staticmethod(lambda ctx, x: 2 * x)
    -    backward = staticmethod(lambda ctx, grad: ctx.factor * grad)
    +    backward = staticmethod(lambda ctx, grad: 2 * grad)
     Broken.apply(model(x))
    """,
)
def exception(flow: Dataflow) -> Findings:
    for failure in errors_of(flow.run):
        op = None if failure.op is None else flow.run.ops[failure.op]
        if flow.run.failed_devices:
            yield _on_failed_device(flow, failure, op)
        elif failure.is_out_of_memory and failure.during != "probe":
            yield _out_of_memory(flow.run, failure, op)
        elif found := refused_keys(failure) or unfinished_reduction(flow.run, failure):
            yield found
        elif failure.during == "forward":
            found = _in_op(flow, failure, op) if op else _in_python(flow, failure)
            is_explained = found.fix or (op and mismatch_of(flow, op))
            yield found if is_explained else _with_nan(flow, failure, found)
        else:
            found = _old_graph(flow, failure) or _second_pass(flow, failure, op)
            found = found or (op and _overwritten(flow, op, failure))
            yield found or _in_torchs_words(failure, op)


@check("truncated")
def interrupted(flow: Dataflow) -> Findings:
    for failure in filter(is_interrupt, flow.run.failures):
        headline = f"{failure.type} stopped the code here, so the trace has only what ran before."
        yield FindingRecord("truncated", "note", headline, source=failure.source)


def error_text(failure: Failure) -> str:
    """The exception in its own words, on one line."""
    # A line that ends in a colon only announces the next.
    first_line = re.sub(r":\s*\n\s*", ": ", failure.message.strip(), count=1).split("\n")[0]
    if failure.during != "forward":  # Autograd goes on with advice that seldom fits the case.
        first_line = re.split(r"\. (?=Saved intermediate|Hint)", first_line)[0]
    first_line = one_line(first_line, 240).rstrip(".")
    return f"{failure.type}: {first_line}." if first_line else f"{failure.type}."


def without_gradient(run: Run) -> bool:
    """Whether the run ended as it called backward() on a tensor that has no graph."""
    last = run.events[-1] if run.events and errors_of(run) else None
    if last is None or last.kind != EventKind.BACKWARD or last.start < len(run.ops):
        return False
    return not all(value.requires_grad for value in last.values)


def _on_failed_device(flow: Dataflow, failure: Failure, failing: OpRecord | None) -> FindingRecord:
    """A kernel runs some time after its op has returned, and its error shows at a later one."""
    run = flow.run
    picking = flow.tagged(Tag.EMBEDDING, Tag.SELECTS, Tag.LOSS) + ([failing] if failing else [])
    picking += flow.named("setitem", "scatter", "one_hot")
    suspects = [op for op in picking if not all(map(is_float, op.inputs))]
    suspects = first_and_last(sorted(set(suspects), key=lambda op: -op.index))[:_MOST_SUSPECTS]
    evidence = "A device reports errors late, so an earlier op may be at fault."
    if suspects:
        places = listing([op_text(run, op) for op in suspects], _MOST_SUSPECTS)
        evidence += f" These took indices: {places}."
    found = report(
        failing,
        f"{listing(run.failed_devices)} failed with {error_text(failure)}",
        evidence,
        "Restart Python, and trace this once on the CPU, where the error names its op.",
        see=[("an op that took indices", op) for op in suspects],
        severity="error",
    )
    return replace(found, source=failure.source)


def _in_op(flow: Dataflow, failure: Failure, op: OpRecord) -> FindingRecord:
    run = flow.run
    mismatch = mismatch_of(flow, op)
    operands = mismatch.operands if mismatch else _distinct(op.inputs)
    if squeezed := _lost_batch_axis(flow, failure, operands):
        return replace(squeezed, related_ops=(op.index,))
    see = [("an operand", flow.producer(value)) for value in operands]
    if mismatch is None:
        headline, evidence = f"{op.name} raised {error_text(failure)}", _origins_text(run, operands)
        return report(op, headline, evidence, see=see, severity="error")
    headline = f"{op.name} failed: {mismatch.text}."
    evidence = f"{mismatch.evidence or _origins_text(run, operands)} {error_text(failure)}"
    found = report(op, headline, evidence, mismatch.fix, see=see, severity="error")
    # The origins of the sizes come first, and an operand's line is not marked a second time.
    places = {place.source: place for place in (*mismatch.places, *found.places, *mismatch.places)}
    related = dict.fromkeys([*found.related_ops, *(each.index for each in mismatch.ops)])
    return replace(found, places=tuple(places.values()), related_ops=tuple(related))


def _in_python(flow: Dataflow, failure: Failure) -> FindingRecord:
    run = flow.run
    call = None if failure.call is None else run.calls[failure.call]
    headline, evidence, fix = error_text(failure), "", ""
    inputs = _distinct(call.inputs) if call else []
    if call and call.start == call.end and (squeezed := _lost_batch_axis(flow, failure, inputs)):
        return squeezed
    if without_gradient(run):
        evidence, fix = _why_no_graph(flow)
    elif call:
        headline, evidence = (
            f"{module_text(call.module)} raised {headline}",
            _origins_text(run, inputs),
        )
        fix = _batch_first_fix(call, failure) or fix
    see = [("an input", flow.producer(value)) for value in inputs]
    found = report(call, headline, evidence, fix, see=see, severity="error")
    # Torch's layers check their input before any op, against sizes that their constructor took.
    is_torchs = call and failure.source == source_of(call.stack)
    made = call.module.definition if call and is_torchs else None
    places = (Place(made, "the layer's constructor"),) if made else ()
    return replace(found, source=failure.source, places=places + found.places)


def _with_nan(flow: Dataflow, failure: Failure, found: FindingRecord) -> FindingRecord:
    """Where no cause is known, a NaN in the operands says more than the origin of their shapes."""
    for began in behind_exception(flow, failure)[:1]:
        places = (Place(began.source, "where the NaN begins"),) if began.source else ()
        return replace(found, evidence=began.headline, places=places)
    return found


def _why_no_graph(flow: Dataflow) -> tuple[str, str]:
    """The evidence and the fix. Where a cut keeps weights from learning, that has a finding."""
    behind = flow.upstream(flow.run.events[-1].values)
    takers = (op for value in behind if value.requires_grad for op in flow.consumers(value))
    feeding = (op for op in takers if not behind.isdisjoint(op.outputs))
    if cut := max(feeding, key=lambda op: op.index, default=None):
        return f"The loss has no graph from {op_text(flow.run, cut)} on.", "Keep the graph there."
    if weights := [value for value in behind if value.role == "parameter"]:
        evidence = f"All weights that feed the loss are frozen: {names_text(weights)}."
        return evidence, "Call requires_grad_(True) on those that are to learn."
    evidence = "Nothing that the loss was computed from requires a gradient."
    return evidence, "Compute the loss from tensors that keep their graph."


def _distinct(values: list[ValueRecord]) -> list[ValueRecord]:
    return list(dict.fromkeys(values))[:_MOST_OPERANDS]


def _batch_first_fix(call: CallRecord, failure: Failure) -> str | None:
    """Attention has refused a padding mask that would fit keys with the batch first."""
    given = dict(zip(call.input_names, call.inputs, strict=False))
    key, mask = given.get("key"), given.get("key_padding_mask")
    if not (key and mask and re.search(r"key_padd.*shape", failure.message)):
        return None
    if call.module.type != "MultiheadAttention" or tuple(key.shape[:-1]) != tuple(mask.shape):
        return None
    return (
        "The layer takes the batch in dimension 1 of its input, and in dimension 0 of the mask. "
        "If the input begins with the batch, give batch_first=True. If not, transpose the mask."
    )


def _origins_text(run: Run, values: list[ValueRecord]) -> str:
    origins = [f"{sized(run, value)} {origin_text(run, value)}" for value in values]
    return f"Here {listing(origins, _MOST_OPERANDS)}." if origins else ""


def _lost_batch_axis(
    flow: Dataflow, failure: Failure, values: list[ValueRecord]
) -> FindingRecord | None:
    """A `squeeze()` with no axis, on a batch of one, whose rank is handed on to the failure."""
    if not any(word in failure.message.lower() for word in ("dim", "size", "shape", "d input")):
        return None
    for value in values:
        op = flow.producer(value, through=partial(_hands_on_rank, len(value.shape)))
        if not op or not is_op(op, "squeeze") or argument(op, "dim") is not None:
            continue
        before, after = op.inputs[0].shape, op.outputs[0].shape
        # If the batch axis is the only one of size 1, the call was meant to drop it.
        if before[:1] == (1,) and before.count(1) > 1:
            return report(
                op,
                "squeeze() also drops the batch axis, since this batch has one sample.",
                f"It turns {shape_text(before)} into {shape_text(after)}, and later code fails "
                f"with {error_text(failure)}",
                "Name the axes to drop, as in .squeeze(-1), or use .flatten(1).",
                severity="error",
            )
    return None


def _hands_on_rank(rank: int, op: OpRecord) -> bool:
    return len(op.inputs[0].shape) == rank and not has_tag(op, Tag.RESHAPES)


def _out_of_memory(run: Run, failure: Failure, op: OpRecord | None) -> FindingRecord:
    subject, operands = (op.name, _distinct(op.inputs)) if op else ("The code", [])
    if failure.during == "backward":
        subject, operands = "The backward pass" + (f" of {op.name}" if op else ""), []
    holders, largest = holders_text(run)
    evidence = " ".join(filter(None, [error_text(failure), _origins_text(run, operands), holders]))
    fix = (
        "Check that the shapes are the ones you meant. Then use a smaller batch, or "
        "torch.no_grad() if this is inference. At a size that fits, tracelab.profile(step) shows "
        "all that is alive at the peak. With keep='stats', tracelab itself holds little."
    )
    see = [("a large holder of memory", each) for each in largest]
    found = report(op, f"{subject} ran out of memory.", evidence, fix, see=see, severity="error")
    return replace(found, source=found.source or failure.source)


def _in_torchs_words(failure: Failure, op: OpRecord | None) -> FindingRecord:
    is_probe = failure.during == "probe"
    severity: Severity = "warning" if is_probe else "error"
    fix = "Your own backward() is likely to fail here too." if is_probe else ""
    # The user did not ask for the trial pass, and a model need not be differentiable to be healthy.
    if is_probe and (_NO_DERIVATIVE in failure.message or _FREED in failure.message):
        severity = "note"
    elif is_probe and _ONLY_IN_TRAINING in failure.message:
        severity, fix = "note", "Nothing is wrong. To see gradients, trace after model.train()."
    elif is_probe and failure.is_out_of_memory:
        severity, fix = "note", "Trace with backward=False (%trace --no-backward)."
    elif _FREED in failure.message:
        fix = (
            "An earlier backward() has freed this graph. Run the forward pass again, and detach() "
            "any state that is carried over from it."
        )
    headline = f"The {'trial ' * is_probe}backward pass failed with {error_text(failure)}"
    kind = "probe" if is_probe else "exception"
    return report(op, headline, fix=fix, severity=severity, kind=kind)


def _old_graph(flow: Dataflow, failure: Failure) -> FindingRecord | None:
    """The failing pass has run into ops that an earlier pass went through."""
    run = flow.run
    passes = [event for event in run.events if event.kind == EventKind.BACKWARD]
    if len(passes) < 2 or failure.during == "probe":
        return None
    if _FREED not in failure.message and _OVERWRITTEN not in failure.message:
        return None
    earlier = passes[-2]

    def is_old(value: ValueRecord) -> bool:
        return value.role == "result" and (value.producer or 0) < earlier.start

    def new_inputs(op: OpRecord, value: ValueRecord) -> list[ValueRecord]:
        return [] if is_old(value) else [v for v in op.inputs if v.requires_grad]

    fed = flow.upstream(passes[-1].values, new_inputs)
    # An LSTM's last state may have had no gradient, while its op has run backward.
    made = (v for v in fed if is_old(v) and v.producer is not None)
    old = (v for v in made if run.grad(v) or run.gradients.pass_of_op(v.producer or 0))
    uses = ((op, value) for value in old for op in flow.consumers(value))
    crossings = [(op, v) for op, v in uses if op.index >= earlier.start and fed & {*op.outputs}]
    if not crossings:
        return None
    consumer, value = min(crossings, key=lambda pair: pair[0].index)
    name = sized(run, value)
    is_loop = any(op.stack == consumer.stack for op in run.ops[: earlier.start])
    if is_loop:
        headline = f"{capital(name)} is carried over from an earlier step with its graph."
        fix = "Cut it from the old graph with .detach() between steps, or compute it anew in each."
    elif _FREED in failure.message:
        headline = f"Two backward passes go through {name}, and the first frees its graph."
        fix = (
            "Give .detach() to the loss that need not train it. "
            "If both do, add the losses and call backward() once."
        )
    else:
        return None
    evidence = (
        f"So the next backward pass runs into the old graph, and fails with {error_text(failure)}"
    )
    see = [("where it was made", flow.producer(value)), ("the failing pass", passes[-1])]
    return report(consumer, headline, evidence, fix, see=see, severity="error")


def _second_pass(flow: Dataflow, failure: Failure, freed: OpRecord | None) -> FindingRecord | None:
    """The whole graph of the failing pass was there already when an earlier pass freed it."""
    run = flow.run
    if _FREED not in failure.message or failure.during == "probe":
        return None
    finished = {each.event for each in run.gradients.passes}
    unfinished = (e for e in run.events if e.kind == EventKind.BACKWARD and e.index not in finished)
    failing = next((op for op in flow.ops[-1:] if op.error), None) or [None, *unfinished][-1]
    earlier = freed and run.gradients.pass_of_op(freed.index)
    if not failing or not freed or not earlier or earlier.position is None:
        found = _in_torchs_words(failure, freed)
        return replace(found, source=source_of(failing.stack)) if failing and not freed else found
    first = run.ops[earlier.position] if earlier.event is None else run.events[earlier.event]
    starts = failing.inputs if isinstance(failing, OpRecord) else failing.values
    if any((loss.producer or 0) >= earlier.position for loss in starts):
        return None
    fix = "Add the losses and call backward() once"
    headline = "Two backward passes go through one graph, and the first frees it."
    if again := next((loss for loss in earlier.losses if loss in starts), None):
        headline = f"This is the second backward pass from {value_text(run, again)}."
        fix = "Compute the loss anew before each backward pass"
    # After an update the kept graph would fail too, since the weights in it have changed.
    if any(event.update and event.start >= earlier.position for event in run.events):
        fix = "Run the forward pass again after the update, before this backward pass."
    else:
        fix += ", or pass retain_graph=True to the first."
    evidence = (
        f"The first has freed what {op_text(run, freed)} saved, so this one fails with "
        f"{error_text(failure)}"
    )
    see = [("the first pass", first), ("the op whose tensors are gone", freed)]
    return report(failing, headline, evidence, fix, see=see, severity="error")


def _overwritten(flow: Dataflow, saver: OpRecord, failure: Failure) -> FindingRecord | None:
    if _OVERWRITTEN not in failure.message:
        return None
    run, saved = flow.run, [*saver.outputs, *saver.inputs]
    # Autograd's message names the shape of the tensor that it misses, perhaps transposed.
    named = [v for v in saved for by in (1, -1) if str(list(v.shape[::by])) in failure.message]
    by_storage = {value.storage: value for value in reversed(named or saved)}
    for writer in [*run.ops[saver.index + 1 :], saver]:
        if value := next((by_storage[s] for s in writer.writes if s in by_storage), None):
            event = flow.event_of(writer)
            fix = "Use the out-of-place form (x = x + y, inplace=False), or write to a clone()."
            if event and event.kind == EventKind.UPDATE:
                fix = (
                    "Run its forward pass again after the update. If one loss trains all these "
                    "weights, run the backward pass before the update instead."
                )
            return report(
                event or writer,
                f"{(event or writer).name} overwrites {sized(run, value)} in place.",
                f"But {op_text(run, saver)} saved it for the backward pass.",
                fix,
                kind="overwritten",
                see=[("the op that needs it", saver)],
                severity="error",
            )
    return None
