"""What a profiled step leaves behind each time that it runs."""

from __future__ import annotations

from tracelab.checks.registry import check
from tracelab.checks.report import Findings
from tracelab.facts.dataflow import Dataflow
from tracelab.facts.describe import bytes_text, count_text
from tracelab.records import FindingRecord, Place, Severity
from tracelab.records.profile import UNNAMED, LeakRecord

_LEAST_NOTED, _SMALL_VIEW = 1024, 4  # Bytes a step, and how many times smaller than its block.


@check(
    "leak",
    rank=815,
    stage="profile",
    example="""
     scores = []
     def evaluate():
    -    scores.append(model(x))
    +    with torch.no_grad():
    +        scores.append(model(x))
     evaluate()
     t = tracelab.profile(evaluate)
    """,
)
def leak(flow: Dataflow) -> Findings:
    """Only a graph or a view is worth a warning. Results that are collected may well be wanted."""
    assert flow.run.profile is not None
    for each in sorted(flow.run.profile.leaks, key=lambda each: -each.bytes):
        size = bytes_text(each.bytes)
        holder = UNNAMED.capitalize() if each.holder == UNNAMED else f"`{each.holder}`"
        steps = "each step" if each.is_every_step else "some steps"
        if each.nodes:
            nodes = count_text(each.nodes, "autograd node")
            tensors = f" and {size} of tensors" * bool(each.bytes)
            yield _leak(
                each,
                f"{holder} keeps the graph of every step.",
                f"Each step adds {nodes}{tensors}, until it is cleared.",
                "Keep tensor.detach() or loss.item(), not the tensor itself."
                if each.is_trained
                else "Run an evaluation under torch.no_grad(). Or keep tensor.detach().",
            )
        elif each.kept_bytes * _SMALL_VIEW <= each.bytes >= _LEAST_NOTED:
            yield _leak(
                each,
                f"{holder} keeps a small view of a large block from {steps}.",
                f"The view has {bytes_text(each.kept_bytes)}, but all {size} stay alive with it.",
                "Keep a copy of the part, with .clone().",
            )
        elif each.bytes >= _LEAST_NOTED:
            fix = "If that is not meant, keep only the numbers that you need, or bound how many."
            yield _leak(each, f"{holder} grows by {size} with {steps}.", "", fix, "note")


def _leak(
    leak: LeakRecord, headline: str, evidence: str, fix: str, severity: Severity = "warning"
) -> FindingRecord:
    places = (
        [Place(leak.source, "what it keeps")]
        if leak.source and str(leak.source) != str(leak.kept_at or leak.source)
        else []
    )
    source = leak.kept_at or leak.source
    return FindingRecord(
        "", severity, headline, fix, leak.op, None, source, evidence, tuple(places)
    )
