"""What is left to record about the training once the traced code has ended."""

from __future__ import annotations

import gc

from torch.optim import Optimizer

from tracelab.capture.forward.recorder import Recorder
from tracelab.capture.patching import hub
from tracelab.capture.training import updates
from tracelab.capture.training.by_hand import updates_by_hand
from tracelab.records import EventKind, Run
from tracelab.records.losses import losses_of, number_in
from tracelab.tensors.snapshots import prepare_stats


def record_training(recorder: Recorder) -> None:
    writer, run = recorder.writer, recorder.writer.run
    updates.forget(recorder)
    if run.gradients.passes:
        writer.insert_events(updates_by_hand(run))
    _name_losses(run)
    _look_for_idle_optimizers(recorder)


def _name_losses(run: Run) -> None:
    passes = {e: losses_of(run, e) for e in run.events if e.kind == EventKind.BACKWARD}
    scalars = {e: values[0] for e, values in passes.items() if [v.numel for v in values] == [1]}
    prepare_stats(scalars.values())
    for event, loss in scalars.items():
        if (number := number_in(loss)) is not None:
            event.summary = f"loss {number:.4g}"


def _look_for_idle_optimizers(recorder: Recorder) -> None:
    """A weight that no update held may belong to an optimizer whose turn has not come.

    The search walks all of Python's objects, so it is made only where there is such a weight.
    """
    run = recorder.writer.run
    made = [event.update for event in run.events if event.update]
    held = {run.first_version(p.value) for each in made for p in each.parameters if p.value}
    leaves = (run.values[leaf] for each in run.gradients.passes for leaf in each.fed_by)
    left_out = {run.first_version(leaf) for leaf in leaves if leaf.role == "parameter"} - held
    if not left_out or not (made or len(run.gradients.passes) > 1):
        return
    for found in gc.get_referrers(*hub.family(Optimizer)):
        if issubclass(type(found), Optimizer) and "param_groups" in vars(found):
            entries = map(recorder.tracker.find, updates.parameters_of(found))
            idle = left_out & {run.first_version(e.value) for e in entries if e}
            recorder.writer.set(in_idle_optimizer=run.in_idle_optimizer | idle)
