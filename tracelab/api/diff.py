"""The Diff: where two runs part."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, SupportsFloat

from tracelab.api.handles import Displayed, Op, Owner
from tracelab.differ.outcome import Comparison, Counterparts, Outcome
from tracelab.differ.outputs import compare_numbers
from tracelab.differ.predictions import changed_predictions
from tracelab.differ.structure import compare_structure
from tracelab.differ.values.compared_run import Select
from tracelab.differ.values.comparer import compare_values
from tracelab.display.text import diff as diff_text
from tracelab.display.text.encoding import for_stdout
from tracelab.facts.describe import count_text
from tracelab.records import Run

if TYPE_CHECKING:
    from tracelab.display.views import View


class Change(tuple[Op | None, Op | None]):
    """A pair of ops that differ: `a, b = change`.

    Where one run has an extra op, its partner is the op that the other run has in its place.
    """

    reason: str
    """One of "op", "shape", "dtype", "input", "parameter", "value", "output" and "gradient".

    With match="values" also "argument" and "layout". Between two dtypes, "precision".
    """
    basis: str
    """What was compared: "tensors", "statistics" or "shapes".

    For what the runs return, also "nesting" or "numbers".
    """
    error: float | None
    """The size of the difference, relative to the size of the values."""
    message: str
    """The difference, in words."""

    def __repr__(self) -> str:
        return for_stdout(f"<Change {self.reason}: {self.message}>")


class Diff(Displayed):
    """The differences between two traces. Get one from `a.diff(b)`."""

    def __init__(
        self,
        a: Owner,
        b: Owner,
        rtol: float | None,
        atol: float | None,
        match: str = "structure",
        select: Select | tuple[Select, Select] | None = None,
    ) -> None:
        check_limits(rtol, atol)
        self._a, self._b = a, b
        self._trace = a.trace()  # The explorer can copy an expression that starts at it.
        self._outcome = outcome = _compare(a.run, b.run, rtol, atol, match, select)
        self._places = Counterparts(a.run, b.run, outcome)
        self.changes: list[Change] = list(map(self._change, outcome.changes))
        """Where the runs part, and then every other pair that differs, forward before backward."""

    @property
    def ranking(self) -> list[Change]:
        """Between two precisions: the ops that add error beyond round-off, the worst first."""
        return list(map(self._change, self._outcome.ranking))

    @property
    def first(self) -> Change | None:
        """The pair of Ops at which the runs part, or None if no difference was found."""
        return self.changes[0] if self.changes else None

    def _change(self, comparison: Comparison) -> Change:
        first, second = self._places.of(comparison)
        change = Change((first and Op._of(self._a, first), second and Op._of(self._b, second)))
        assert comparison.reason is not None
        change.reason = comparison.reason
        _, change.error, change.basis = comparison.gap
        change.message = diff_text.comparison_text(self._a.run, self._b.run, comparison)
        return change

    def __repr__(self) -> str:
        if self.first is None:
            said = [diff_text.predictions_text(self._outcome), *self._outcome.notes]
            notes = "".join(f". {note.rstrip('.')}" for note in said if note)
            return for_stdout(f"<Diff {diff_text.agreement_text(self._outcome)}{notes}>")
        count = count_text(len(self.changes), "change")
        return for_stdout(f"<Diff {count}, first [{self.first.reason}] {self.first.message}>")

    def __str__(self) -> str:
        return self._text()

    def _text(self, is_whole: bool = False) -> str:
        return for_stdout(diff_text.report(self._a.run, self._b.run, self._outcome, is_whole))

    def _view(self) -> View:
        from tracelab.display.views import DiffView

        trace = self._trace
        return DiffView(self._a.run, self._b.run, lambda: trace, self._outcome)


def check_limits(rtol: float | None, atol: float | None) -> None:
    __tracebackhide__ = True
    for name, limit in (("rtol", rtol), ("atol", atol)):
        if limit is not None and not isinstance(limit, SupportsFloat):
            raise TypeError(f"{name} must be a number, not {limit!r}.")
        if limit is not None and not limit >= 0:
            raise ValueError(f"{name} must be 0 or more, not {limit}.")


def ran_eagerly(run: Run) -> bool:
    """Whether it holds code under torch.compile. A loaded run has its notes among its findings."""
    return any(note.kind == "fast-path" for note in [*run.notes, *(run.findings or ())])


def _compare(
    a: Run, b: Run, rtol: float | None, atol: float | None, match: str, select: Any
) -> Outcome:
    selects = select if isinstance(select, tuple) else (select, select)
    if select is not None and not (len(selects) == 2 and all(map(callable, selects))):
        raise TypeError(
            "select must be a function of a tensor, such as lambda x: x[0, -1], or a pair of them."
        )
    if match == "values":
        outcome = compare_values(a, b, selects, rtol, atol)
    elif match != "structure":
        raise ValueError(f'match must be "structure" or "values", not {match!r}.')
    elif select is not None:
        raise ValueError('select works with match="values". Add that.')
    else:
        outcome = compare_structure(a, b, rtol, atol)
    if select is None:
        compare_numbers(a, b, outcome, rtol, atol)
    outcome.predictions = changed_predictions(a, b, outcome)
    for which, run in (("first", a), ("second", b)):
        if run.truncated:
            outcome.notes.append(f"The {which} run was not recorded to its end.")
        if ran_eagerly(run):
            outcome.notes.insert(
                0,
                f"The compiled code of the {which} run never ran: under a trace, torch.compile "
                "runs eagerly. To test the compiled kernels, compare the untraced outputs.",
            )
    return outcome
