"""Input that is far from what a trained model has seen."""

from __future__ import annotations

from tracelab.checks.modes import switched_layers
from tracelab.checks.registry import check
from tracelab.checks.report import Findings, first_and_last, range_text, report, sized
from tracelab.facts.dataflow import Dataflow
from tracelab.facts.describe import module_text
from tracelab.facts.sequences import dense
from tracelab.ops import argument, is_op, operand
from tracelab.records import CallRecord, OpRecord, ValueRecord

_FAR = 10  # Standard deviations. Another data set is off by 2 or 3, and raw pixels by 50 or more.


@check("input-scale", rank=550)
def input_scale(flow: Dataflow) -> Findings:
    """A model's first batch norm remembers what its input looked like in training."""
    run = flow.run
    for call in first_and_last(flow.shared(switched_layers)):
        norms = (op for op in flow.shared(switched_layers)[call] if is_op(op, "batch_norm"))
        if (op := next(norms, None)) is None or not call.inputs:
            continue
        x, mean, variance = (
            dense(operand(op, name)) for name in ("input", "running_mean", "running_var")
        )
        if (
            argument(op, "training")
            or x is None
            or mean is None
            or variance is None
            or not x.numel()
        ):
            continue
        if not mean.any() or not _is_near_the_input(flow, argument(op, "input"), call):
            continue  # It has never been trained, or other layers could be the cause.
        channels = x[:8].transpose(0, 1).reshape(len(mean), -1).float()
        deviations = (channels - mean.float()[:, None]) / (variance.float()[:, None] + 1e-5).sqrt()
        distance = float(deviations.square().mean(1).sqrt().median())
        spread = float(deviations.std(1).median()) if channels.shape[1] > 30 else 1
        if distance > _FAR:
            evidence = (
                f"What reaches the first batch norm lies {distance:.0f} standard deviations from "
                "its running mean."
            )
        elif 0 < spread < 1 / (5 * _FAR):
            evidence = (
                f"What reaches the first batch norm varies {1 / spread:.0f} times less than in "
                "training."
            )
        else:
            continue
        yield report(
            run,
            "input-scale",
            call,
            f"The input is on another scale than the data that {module_text(call.module)} was "
            "trained on.",
            f"{evidence} Here {sized(run, call.inputs[0])} runs from {range_text(call.inputs[0])}.",
            "Apply the preprocessing of the training: "
            "the same scaling, mean and std, and only once.",
            see=[("where the input was made", flow.producer(call.inputs[0]))],
        )


def _is_near_the_input(flow: Dataflow, value: ValueRecord, call: CallRecord) -> bool:
    def inside(op: OpRecord, _: ValueRecord) -> list[ValueRecord]:
        return op.inputs if op.index >= call.start else []

    weights = [
        v for v in flow.upstream([value], inside) if v.role == "parameter" and len(v.shape) > 1
    ]
    return len(weights) <= 2
