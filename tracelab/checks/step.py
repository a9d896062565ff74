"""The order of a training step: is each gradient used once, and then cleared?"""

from __future__ import annotations

from tracelab.checks.models import names_text
from tracelab.checks.registry import check
from tracelab.checks.report import Findings, report
from tracelab.facts.dataflow import Dataflow
from tracelab.facts.describe import count_text
from tracelab.facts.usage import Use, usage_of, weights_of
from tracelab.records import EventKind, EventRecord, PassRecord, Run, ValueRecord


@check("gradients-not-cleared", rank=140, explains=["update-too-large"])
def not_cleared(flow: Dataflow) -> Findings:
    run, usage = flow.run, flow.shared(usage_of)
    events = {backward: event for event, backward in usage.passes.items()}
    fix = "Call optimizer.zero_grad() once in each step, before backward()."
    if stale := [use for use in usage.uses if use.earlier or _is_left_over(run, use)]:
        first = stale[0]
        if first.update.optimizer is None:
            fix = "Set each .grad to None after the update."
        names = names_text({use.weight for use in stale if use.update is first.update})
        yield report(
            run,
            "gradients-not-cleared",
            events[first.passes[0]],
            "The gradients are not cleared between steps, so they pile up.",
            f"This pass adds to gradients that an update has used already, those of {names}.",
            fix,
            see=[("the update", first.earlier)],
        )
    elif foreign := next((use for use in usage.uses if _has_foreign_pass(flow, use)), None):
        yield report(
            run,
            "gradients-not-cleared",
            events[foreign.passes[-1]],
            f"{foreign.update.name} also applies gradients that were made for another model.",
            f"{foreign.weight.name} still holds what it got while the model before it was trained.",
            "Clear this optimizer's gradients right before its own backward().",
            see=[("the other pass", events[foreign.passes[0]]), ("the update", foreign.update)],
        )
    elif usage.uses and not any(event.kind == EventKind.ZERO_GRAD for event in run.events):
        first = usage.uses[0]
        if (
            len(run.steps) == 1
            and first.update.optimizer is not None
            and first.passes[0].accumulated
        ):
            headline = (
                "This pass adds to gradients from before the trace, and nothing here clears them."
            )
            fix = f"Is that accumulation? If not: {fix}"
            yield report(
                run,
                "gradients-not-cleared",
                events[first.passes[0]],
                headline,
                fix=fix,
                severity="note",
            )


def _is_left_over(run: Run, use: Use) -> bool:
    """A watch's sample holds one step, but it knows that an update came just before."""
    return run.follows_update and use.weight.index in use.passes[0].accumulated


def _has_foreign_pass(flow: Dataflow, use: Use) -> bool:
    """As when a critic keeps the gradient from its generator's turn, and then steps."""
    if len(use.passes) < 2:
        return False
    run, usage, (first, *_, last) = flow.run, flow.shared(usage_of), use.passes
    own = {run.first_version(p.value) for p in use.update.update.parameters if p.value}  # type: ignore[union-attr]
    others = usage.trained[first] - own
    between = run.events[first.event : last.event]
    if not others or not any(event.update for event in between):
        return False

    # A trunk that two heads share comes before them. A critic comes after its generator.
    def first_use(weights: set[ValueRecord]) -> int:
        leaves = (leaf for weight, leaf in weights_of(run, first).items() if weight in weights)
        return min(op for leaf in leaves for op in first.shares[leaf.index] or [0])

    return first_use(others) < first_use(own) and not others & usage.trained[last]


@check("gradients-unused", rank=130)
def gradients_unused(flow: Dataflow) -> Findings:
    """A backward pass whose gradients nobody reads."""
    run, usage = flow.run, flow.shared(usage_of)
    if run.truncated or run.failures or run.has_unseen_updates:
        return
    lost = [
        e
        for e, each in usage.passes.items()
        if each not in usage.trained and not _is_read(flow, e, each)
    ]
    trained_at = {event.stack for event, each in usage.passes.items() if each in usage.trained}
    for event in lost:
        backward, later = usage.passes[event], run.events[event.index + 1 :]
        clearing = next((e for e in later if e.kind == EventKind.ZERO_GRAD), None)
        update = next((e for e in later if e.update), None)
        is_held = not usage.held.isdisjoint(weights_of(run, backward))
        if not clearing or not update or not is_held or clearing.index > update.index:
            continue
        if backward in usage.cleared and (event.stack in trained_at or not usage.trained):
            is_empty = update.update and all(
                p.gradient != "nonzero" for p in update.update.parameters
            )
            yield report(
                run,
                "gradients-unused",
                clearing,
                f"{clearing.name} throws the gradients away before {update.name} has used them.",
                "So no weight learns anything."
                if is_empty
                else "So only the last batch of each update counts.",
                "Clear the gradients right after the update, or right before the first backward() "
                "of a step.",
                see=[("the backward pass", event), ("the update", update)],
            )
            return
    if lost and len(lost) == len(usage.passes) and not any(e.update for e in run.events):
        yield from _no_update(run, lost, usage.passes[lost[0]])
    elif not usage.passes and not run.gradients.newest.keys() & {v.index for v in run.losses}:
        yield from _no_backward(run)


@check("gradients-unused")
def update_dropped(flow: Dataflow) -> Findings:
    """`w = w - lr * w.grad` makes a new tensor, and the model keeps the old one."""
    run = flow.run
    if not (reads := flow.named("grad")) or any(event.update for event in run.events):
        return
    from_gradients = flow.downstream(value for op in reads for value in op.outputs)
    for op in flow.named("add", "sub"):
        weight, result = op.inputs[0], op.outputs[0]
        is_lost = not op.writes and not flow.consumers(result) and result not in run.outputs
        is_read_again = any(user.index > op.index for user in flow.consumers(weight))
        if result in from_gradients and weight.role == "parameter" and is_lost and is_read_again:
            yield report(
                run,
                "gradients-unused",
                op,
                "This update makes a new tensor, and the model goes on with the old "
                f"{weight.name}.",
                "So the weights never change.",
                "Write in place, as in w -= lr * w.grad, under torch.no_grad().",
            )
            return


def _is_read(flow: Dataflow, event: EventRecord, backward: PassRecord) -> bool:
    """By the code's own ops, as for a saliency map or a Fisher matrix."""
    leaves = weights_of(flow.run, backward).values()
    if not any(leaf.role == "parameter" for leaf in leaves):
        return True
    following = (e for e in flow.run.events[event.index + 1 :] if e.kind == EventKind.BACKWARD)
    end = next((e.start for e in following), len(flow.run.ops))
    reads = flow.named("grad")
    return any(event.start <= op.index < end for op in reads)


def _no_update(run: Run, passes: list[EventRecord], first: PassRecord) -> Findings:
    later = run.events[passes[0].index :]
    clearing = [e for e in later if e.kind == EventKind.ZERO_GRAD]
    has_optimizer = bool(run.in_idle_optimizer) or any(e.optimizer is not None for e in later)
    is_over = clearing or any(e.kind == EventKind.SCHEDULE for e in later)
    wants_inputs = any(run.values[leaf].role != "parameter" for leaf in first.fed_by)
    if has_optimizer and (is_over or len(passes) > 2) and not wants_inputs:
        yield report(
            run,
            "gradients-unused",
            passes[0],
            "No update comes, so the weights never change.",
            f"backward() runs {count_text(len(passes), 'time')}, and no optimizer takes a step.",
            "Call optimizer.step() after backward(), with its brackets."
            if is_over
            else "Does the update come after the trace? If not, call optimizer.step().",
            see=[("where the gradients are cleared", event) for event in clearing[:1]],
            severity="warning" if is_over else "note",
        )


def _no_backward(run: Run) -> Findings:
    for event in run.events:
        if (
            event.update
            and run.calls
            and all(p.gradient != "nonzero" for p in event.update.parameters)
        ):
            headline = f"{event.name} finds no gradients, so the weights never change."
            fix = "Call loss.backward() before it, with its brackets."
            yield report(run, "gradients-unused", event, headline, "No backward pass has run.", fix)
            return
