"""Findings as users see them, and the way to add a check of their own."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, get_args

from tracelab.api.handles import Call, Handle, Op, Owner
from tracelab.config import parse_kinds
from tracelab.display.text.encoding import for_stdout
from tracelab.display.text.findings import finding_text
from tracelab.display.text.watch import with_step
from tracelab.records import FindingRecord, Place, Severity, SourceRange, one_line


class Finding(Handle[FindingRecord]):
    """Something that is wrong with the run, or worth knowing about it.

    A check that was added with `register_check` makes its own:

    kind: a short name for this sort of finding, by which `ignore=` can leave it out.
    severity: "error", "warning" or "note". The first two fail `t.check()`.
    message: what is wrong.
    op: the Op or the Call to blame. It gives the finding its `source` and its `module`.
    fix: what to try.
    source, module: the expression to mark and the module's path, if not those of `op`.
    related: other Ops, Calls or SourceRanges to show with it.

    Raises TypeError or ValueError for an argument of another type or value.
    """

    __slots__ = ("_step",)
    _step: int

    def __init__(
        self,
        kind: str,
        severity: str,
        message: str,
        op: Op | Call | None = None,
        *,
        fix: str = "",
        source: SourceRange | None = None,
        module: str | None = None,
        related: Iterable[Op | Call | SourceRange] = (),
    ) -> None:
        related = list(related)
        for name, given in (("kind", kind), ("message", message), ("fix", fix)):
            _require(name, given, str, "a string")
        _require("op", op, Op | Call | None, "an Op or a Call")
        _require("source", source, SourceRange | None, "a SourceRange, such as op.source")
        _require("module", module, str | None, "a module's path")
        for each in related:
            _require("related", each, Op | Call | SourceRange, "Ops, Calls or SourceRanges")
        if severity not in get_args(Severity):
            raise ValueError(f'severity must be "error", "warning" or "note", not {severity!r}.')
        handles = [each for each in (op, *related) if isinstance(each, Op | Call)]
        if len({each._owner.run for each in handles}) > 1:
            raise ValueError("The ops and calls of a Finding must come from one trace.")
        if handles:
            self._owner = handles[0]._owner
        if module is None and op is not None:
            module = op.module if isinstance(op, Op) else op.path
        places = (each if isinstance(each, SourceRange) else each.source for each in related)
        self._record = FindingRecord(
            kind,
            severity,  # type: ignore[arg-type]
            message,
            fix,
            op=op.index if isinstance(op, Op) else None,
            call=op._record.index if isinstance(op, Call) else None,
            module=module,
            source=source or (op.source if op else None),
            places=tuple(Place(each) for each in places if each),
            related_ops=tuple(each.index for each in related if isinstance(each, Op)),
        )

    @property
    def kind(self) -> str:
        """Its sort, such as "broadcast". `ignore=` takes these."""
        return self._record.kind

    @property
    def severity(self) -> str:
        """One of "error", "warning" and "note"."""
        return self._record.severity

    @property
    def message(self) -> str:
        """What happened, and then what to try."""
        return f"{self._record.message} {self._record.fix}".strip()

    @property
    def fix(self) -> str:
        """What to try, alone. It may be empty."""
        return self._record.fix

    @property
    def source(self) -> SourceRange | None:
        """The expression that it blames."""
        return self._record.source

    @property
    def related(self) -> list[SourceRange]:
        """Other expressions that belong to it."""
        return [place.source for place in self._record.places]

    @property
    def op(self) -> Op | None:
        """The op that it blames, if it blames one."""
        index = self._record.op
        return None if index is None else Op._of(self._owner, self._owner.run.ops[index])

    @property
    def module(self) -> str | None:
        """The path of the module that it blames, or that the op ran in."""
        return self._record.module

    @property
    def step(self) -> int | None:
        """For a finding of a watch, the step where it began. Otherwise None."""
        return getattr(self, "_step", None)

    @classmethod
    def _from_step(cls, owner: Owner, record: FindingRecord, step: int) -> Finding:
        finding = cls._of(owner, with_step(record, step))
        finding._step = step
        return finding

    def _is_about(self, owner: Owner) -> bool:
        return getattr(self, "_owner", owner).run is owner.run

    def __str__(self) -> str:
        return for_stdout(finding_text(self._record))

    def __repr__(self) -> str:
        return for_stdout(
            f"<Finding {self.severity} {self.kind}: {one_line(self._record.headline, 90)}>"
        )


def raise_for(findings: list[Finding], ignore: str | Iterable[str]) -> None:
    """Raise AssertionError if there is an error or a warning."""
    __tracebackhide__ = True
    silenced = parse_kinds(ignore, also=[finding.kind for finding in findings])
    if found := [f for f in findings if f.severity != "note" and f.kind not in silenced]:
        raise AssertionError("\n\n".join(map(str, found)))


def _require(name: str, given: object, kind: Any, wanted: str) -> None:
    if not isinstance(given, kind):
        raise TypeError(f"A Finding's {name} must be {wanted}, not a {type(given).__name__}.")
