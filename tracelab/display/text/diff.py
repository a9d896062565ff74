"""A diff as plain text. The answer comes first, and differences of structure come last."""

from __future__ import annotations

import sys

from tracelab.differ.outcome import Comparison, Outcome, event_place, reads_gradient
from tracelab.display.text.findings import marked_line
from tracelab.facts.describe import count_text, op_text, path_text, place_text
from tracelab.records import EventKind, OpRecord, Run, Stack, one_line, source_of

MOST_RANKED = 5
_MOST_LISTED = 5
_MOST_CHARACTERS = 3_800
_LONGEST_SENTENCE, _LONGEST_LISTED, _LONGEST_SOURCE = 800, 300, 160
_WHERE_THE_REST_IS = (
    "For more, read diff.changes and diff.ranking, or add --all to `tracelab diff`."
)
_NO_PARTING = (
    "No recorded op shows where they part. The difference may be small, be one of layout, or arise "
    "outside torch, as in NumPy."
)


def is_structural(comparison: Comparison) -> bool:
    return comparison.reason in ("op", "dtype", "shape")


def outputs_sentence(outcome: Outcome) -> str:
    sentence, predictions = _closeness_sentence(outcome), predictions_text(outcome)
    if not (predictions and outcome.predictions):
        return sentence
    is_surprise = outcome.predictions.changed and not outcome.outputs.differs
    return f"{sentence[:-1]}, {'but' if is_surprise else 'and'} {predictions}."


def predictions_text(outcome: Outcome) -> str:
    if not (found := outcome.predictions):
        return ""
    share = f"{found.changed:,} of {found.rows:,}"
    where = f" in {found.name}" if len(outcome.output_pairs) > 1 else ""
    text = f"the argmax over the last axis{where} changes in {share} rows"
    if found.has_classes:
        text = f"{share} predictions (argmax over the classes){where} change"
    text += f", {found.tied:,} of them at a tie" if found.tied else ""
    return text + (f", with NaN in {count_text(found.nan, 'row')}" if found.nan else "")


def _closeness_sentence(outcome: Outcome) -> str:
    differs, error, basis = outcome.outputs
    if basis == "nesting":
        return "The outputs differ in their number or their keys."
    if error is None:
        return "The outputs differ in shape." if differs else "The outputs could not be compared."
    if basis == "statistics":
        return f"The statistics of the outputs {'differ' if differs else 'agree'}."
    if not differs and outcome.is_partial:
        return "What was compared of the outputs agrees" + (f", to {error:.2g}." if error else ".")
    if not differs:
        return f"The outputs agree, to {error:.2g}." if error else "The outputs are equal."
    if error == float("inf"):
        return "The outputs differ: only one holds NaN or inf."
    return f"The outputs differ, with a relative error of {error:.2g}."


def agreement_sentence(a: Run, outcome: Outcome) -> str:
    """Empty unless the numbers part at an op."""
    parting, last = outcome.parting, outcome.last_agreement
    if parting is None or parting.reason == "output" or _is_only_code(outcome, parting):
        return ""
    if parting.reason == "gradient" and outcome.outputs.differs:
        return "Up to this backward pass they agree."
    if parting.reason == "gradient":
        is_known = outcome.outputs.basis == "tensors" and not outcome.is_partial
        return "The forward passes agree." if is_known else "The forward passes show no difference."
    if not (last and last.a):
        return "" if reads_gradient(parting.a) or parting.events else "They agree on no op."
    subject = "Their statistics" if last.gap.basis == "statistics" else "They"
    return f"{subject} agree up to {op_text(a, last.a)}."


def parting_sentence(outcome: Outcome, parting: Comparison) -> str:
    if _is_only_code(outcome, parting):
        return f"Their ops differ here: {parting.message}."
    if parting.reason == "output":
        return f"They part in what they return: {parting.message}."
    if reads_gradient(parting.a) and reads_gradient(parting.b) and not parting.events:
        cause = f" {_sentence(parting.message)}" if parting.is_named else ""
        return f"The gradients that come out of this backward pass differ.{cause}"
    what = "The gradients" if parting.reason == "gradient" else "They"
    return f"{what} part here: {parting.message}."


def comparison_text(a: Run, b: Run, comparison: Comparison) -> str:
    if event := next(filter(None, comparison.events or ()), None):
        name, stack = event_place(event)
        source = source_of(stack)
        where = f" (`{one_line(source.text, 50)}`, {place_text(stack)})" if source else ""
        return f"{name}{where}: {comparison.message}"
    run, op = (a, comparison.a) if comparison.a else (b, comparison.b)
    return f"{op_text(run, op)}: {comparison.message}" if op else comparison.message


def report(a: Run, b: Run, outcome: Outcome, is_whole: bool = False) -> str:
    """If it `is_whole`, its lists hold every change at full length."""
    parting = outcome.parting
    opening = f"{outputs_sentence(outcome)} {agreement_sentence(a, outcome)}"
    lines = [one_line(opening, _LONGEST_SENTENCE)]
    if parting:
        lines += _parting_lines(a, b, outcome, parting)
    else:
        lines.append(f"There is {agreement_text(outcome)}.")
    longest = sys.maxsize if is_whole else _LONGEST_LISTED
    lines += [one_line(note, longest) for note in outcome.notes]
    # A second cause matters more than what follows from the first. One that recurs is said once.
    changes = sorted(outcome.changes[1:], key=lambda change: not change.is_named)
    said = {c.message: c for c in reversed(outcome.changes) if c.is_named}
    sections = {
        "These add the most error beyond round-off": outcome.ranking,
        "Other differences": [c for c in changes if not is_structural(c)],
        "Differences of structure": [c for c in changes if is_structural(c)],
    }
    sections = {title: listed for title, listed in sections.items() if listed}
    room = (_MOST_CHARACTERS - len("\n".join(lines))) // max(len(sections), 1) - 60
    is_cut = False
    for title, listed in sections.items():
        new = [c for c in listed if said.get(c.message, c) is c][:_MOST_LISTED]
        texts = (f"[{c.reason}] {comparison_text(a, b, c)}" for c in (listed if is_whole else new))
        rows = [f"  {one_line(text, longest)}" for text in texts]
        while rows and not is_whole and len("\n".join(rows)) > room:
            rows.pop()
        lines += ["", f"{title}:", *rows]
        if left_out := len(listed) - len(rows):
            is_cut = True
            lines.append(f"  ... and {left_out:,} more")
    return "\n".join([*lines, *["", _WHERE_THE_REST_IS] * is_cut])


def cause_of_results(a: Run, b: Run, outcome: Outcome) -> list[str]:
    """Where two runs part whose results are known to differ, if their ops show that."""
    parting = outcome.parting
    if outcome.lacks_tensors:
        return ["Too few tensors were kept to tell where they part. Pass keep='all'."]
    is_cause = parting and (outcome.outputs.differs or parting.is_named)
    if not (parting and is_cause and (parting.a or parting.b)):
        lines = [_NO_PARTING]
        if all(len(run.outputs) == 1 and run.producer(run.outputs[0]) for run in (a, b)):
            lines.append("The last tensors come from here.")
            sides = (("first", a), ("second", b))
            lines += [_side(w, *_op_place(run, run.producer(run.outputs[0]))) for w, run in sides]
    else:
        lines = [agreement_sentence(a, outcome), *_parting_lines(a, b, outcome, parting)]
    if predictions := predictions_text(outcome):
        lines.insert(0, _sentence(predictions))
    # Only `diff` has these two options.
    notes = (note for note in outcome.notes if "match=" not in note and "select=" not in note)
    return [*filter(None, lines), *notes]


def agreement_text(outcome: Outcome) -> str:
    measured = [c.gap.basis for c in outcome.forward if c.a and c.a.outputs]
    bases = " and ".join(sorted(set(measured), reverse=True)) or outcome.outputs.basis
    with_gradients = " and their gradients" if outcome.backward else ""
    ops = count_text(len(outcome.forward), "op")
    return f"no difference in {ops}, comparing {bases}{with_gradients}"


def op_title(run: Run, op: OpRecord) -> str:
    return f"{op.name} in {path_text(path)}" if (path := run.path_of(op)) else op.name


def _sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."


def _is_only_code(outcome: Outcome, parting: Comparison) -> bool:
    differs = outcome.outputs.differs or parting.gap.differs or parting.is_named
    return is_structural(parting) and not differs


def _parting_lines(a: Run, b: Run, outcome: Outcome, parting: Comparison) -> list[str]:
    lines = [one_line(parting_sentence(outcome, parting), _LONGEST_SENTENCE)]
    first, second = places_of(a, b, parting)
    lines += [_side("first", *first), _side("second", *second)]
    is_gradient = reads_gradient(parting.a) and not (parting.events or parting.is_named)
    for which, run in (("first", a), ("second", b)) if is_gradient else ():
        if any(each.accumulated for each in run.gradients.passes[:1]):
            lines.append(f"The {which} run adds to gradients from before it. Call zero_grad().")
    return lines


def places_of(a: Run, b: Run, change: Comparison) -> list[tuple[str, Stack]]:
    """For each run, a title for its part in a change, and the user's code to mark."""
    if change.events:
        return [event_place(e) if e else ("no op", None) for e in change.events]
    return [_op_place(a, change.a), _op_place(b, change.b)]


def _op_place(run: Run, op: OpRecord | None) -> tuple[str, Stack]:
    if op is None:
        return "no op", None
    passes = [e for e in run.events if e.kind == EventKind.BACKWARD and e.end <= op.index]
    if op.name == "grad" and passes:  # The line that only reads `.grad` has done nothing to it.
        return passes[-1].name, passes[-1].stack
    return op_title(run, op), op.stack


def _side(which: str, title: str, stack: Stack) -> str:
    if not (source := source_of(stack)):
        return f"  {which}: {title}"
    place, *marked = marked_line(source).split("\n")
    place = place if len(place) <= _LONGEST_SOURCE else place_text(stack)
    if len(marked[0]) > _LONGEST_SOURCE:
        marked = [f"  {one_line(source.text, _LONGEST_SOURCE)}"]
    return "\n  ".join([f"  {which}: {one_line(title, _LONGEST_SOURCE)}, {place}", *marked])
