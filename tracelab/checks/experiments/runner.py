"""Runs the experiments, and says what kept one from running.

They take one forward and two backward passes of one step, and two forward passes of one sample.
"""

from __future__ import annotations

import torch

from tracelab.capture.patching.undo import Undo
from tracelab.checks.experiments.questions import ExperimentSetup
from tracelab.checks.registry import built_in_checks, declare_kind
from tracelab.checks.report import completed, is_whole
from tracelab.checks.runner import add_experiments, experiments_of
from tracelab.compat import torch_internals as internals
from tracelab.errors import fault_note
from tracelab.facts.dataflow import Dataflow
from tracelab.facts.loop.steps import steps_of
from tracelab.facts.modules import parameter_count
from tracelab.ops.flops import flops_of
from tracelab.records import Experiments, FindingRecord, Run
from tracelab.rerun.interpreter import CannotRepeat

# A run within all of these takes well under a second more on a laptop.
_QUICK_OPS, _QUICK_PARAMETERS, _QUICK_FLOPS = 5_000, 20_000_000, 5e9

declare_kind(
    "experiment",
    920,
    example="""
    -tracelab.settings.memory_budget = 0
    +tracelab.settings.memory_budget = 2**29
     t = tracelab.trace(model, x, diagnose=True)
    """,
)


def can_diagnose(run: Run) -> bool:
    """Whether the run is live and whole, and its experiments have not run yet."""
    return is_whole(run) and not experiments_of(run).have_run and any(op.func for op in run.ops)


def is_quick(run: Run) -> bool:
    """Whether the experiments are cheap enough to run unasked. They repeat only one step."""
    ops = run.ops[: steps_of(run)[0].ops.stop] if steps_of(run) else run.ops
    if len(ops) > _QUICK_OPS or parameter_count(run) > _QUICK_PARAMETERS:
        return False
    return sum(map(flops_of, ops)) <= _QUICK_FLOPS


def diagnose(run: Run, is_asked_for: bool = True) -> None:
    """Run the experiments, so that the run's findings include theirs."""
    if can_diagnose(run):
        add_experiments(run, _run_experiments(run, is_asked_for))


def _run_experiments(run: Run, is_asked_for: bool) -> Experiments:
    """An obstacle becomes a note only if the user has asked for the experiments."""
    results, undo = Experiments(have_run=True), Undo()
    setup = ExperimentSetup(Dataflow(run), results, undo)

    def run_checks() -> None:
        for each in built_in_checks("experiment"):
            asked = len(results.tested)
            try:
                results.findings += (completed(found, run, each.kind) for found in each.run(setup))
            except CannotRepeat as obstacle:
                if len(results.tested) > asked:
                    results.untested[results.tested.pop()] = str(obstacle)
            except Exception as error:
                del results.tested[asked:]
                results.findings.append(
                    fault_note(error, f"The experiment {each.name} was left out.")
                )

    with internals.no_torch_function(), internals.outside_inference_mode(), torch.enable_grad():
        undo.after(run_checks)
    if setup.obstacle and is_asked_for:
        headline = f"The experiments could not run, because {setup.obstacle}."
        results.findings.append(FindingRecord("experiment", "note", headline))
    return results
