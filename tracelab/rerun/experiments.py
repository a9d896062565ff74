"""Experiments: which inputs does a prediction depend on?

They run the recorded ops once more, and send a gradient back from one prediction. Where that
gradient is not zero, the prediction depends on the input. That takes one forward pass, and at most
two backward passes.
"""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from tracelab.capture.undo import Undo
from tracelab.compat import torch_internals as internals
from tracelab.errors import fault_note, message_of
from tracelab.facts.dataflow import Dataflow
from tracelab.facts.modules import parameter_count
from tracelab.ops.flops import flops_of
from tracelab.records import Experiments, FindingRecord, Run, one_line
from tracelab.rerun import future, padding, samples
from tracelab.rerun.replica import CannotRepeat, Replica
from tracelab.rerun.subjects import Subject, choose_subject

# A run within all of these takes well under a second more on a laptop.
_QUICK_OPS, _QUICK_PARAMETERS, _QUICK_FLOPS = 5_000, 20_000_000, 5e9


def can_diagnose(run: Run) -> bool:
    """Whether the run is live and whole, and its experiments have not run yet."""
    is_whole = not run.truncated and not any(each.during == "forward" for each in run.failures)
    return is_whole and not run.experiments.have_run and any(op.func for op in run.ops)


def is_quick(run: Run) -> bool:
    """One step counts, since no more than that runs again."""
    ops = run.ops[: run.steps[0].ops.stop] if run.steps else run.ops
    if len(ops) > _QUICK_OPS or parameter_count(run) > _QUICK_PARAMETERS:
        return False
    return sum(map(flops_of, ops)) <= _QUICK_FLOPS


def diagnose(run: Run, is_asked_for: bool = True) -> None:
    """Run the experiments, and add what they find to the run. If asked for, note an obstacle."""
    if not can_diagnose(run):
        return
    results, undo, reason = Experiments(have_run=True), Undo(), ""
    try:
        with internals.no_torch_function(), internals.outside_inference_mode(), torch.enable_grad():
            undo.after(partial(_run_all, Dataflow(run), results, undo))
    except CannotRepeat as obstacle:
        reason = str(obstacle)
    except Exception as error:
        results.findings.append(fault_note(error, "The experiments were left out."))
    if is_asked_for and reason:
        headline = f"The experiments could not run, because {reason}."
        results.findings.append(FindingRecord("experiment", "note", headline))
    run.experiments, run.findings = results, None


def _run_all(flow: Dataflow, results: Experiments, undo: Undo) -> None:
    if (subject := choose_subject(flow)) is None:
        return
    question, paddings = future.choose_question(flow, subject), padding.find_paddings(flow, subject)
    if not question and not paddings and all(1 in (s.shape[0], s.numel) for s in subject.sources):
        return
    try:
        replica = Replica(flow, subject.sources, [subject.prediction, subject.output])
        undo.push(replica.close)
        if question:
            reaches = replica.reach(subject.prediction, question.chosen)
        else:
            reaches = replica.reach(subject.output, _one_prediction(subject))
        longest = paddings and int(paddings[0].places.sum(1).argmax())
        real = padding.choose_real(subject, paddings, longest or 0) if paddings else None
        from_real = {} if real is None else replica.reach(subject.output, real)
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        said = one_line(message_of(error), 160).rstrip(".")
        raise CannotRepeat(f"torch could not differentiate these ops again ({said})") from None
    if batch := samples.find_batch(flow, subject, reaches):
        results.tested.append("whether samples mix")
        check = samples.samples_mix if batch.is_mixed else samples.batch_position
        results.findings += check(replica, batch, reaches)
    if question:
        results.tested.append("whether a position sees its future")
        results.findings += future.future_leak(replica, subject, question, reaches)
    if real is not None:
        results.tested.append("whether padding matters")
        for each in paddings:
            results.findings += padding.padding_matters(replica, each, longest or 0, from_real)


def _one_prediction(subject: Subject) -> Tensor:
    shape = [size or 0 for size in subject.output.shape]
    place = samples.chosen_place(subject.output.shape)
    leading = shape[: len(place)]
    chosen = torch.zeros(leading, dtype=torch.bool, device="cpu")
    chosen[place] = True
    return chosen.view(*leading, *[1] * (len(shape) - len(leading)))
