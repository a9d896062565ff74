"""Tests that a run with no edit repeats the trace. Only then is a difference the effect of an edit.

No keeper of state can rewind everything: a clock, a file, a cache inside a C extension. This test
needs no list of such things. It holds the control run against the trace, op by op.
"""

from __future__ import annotations

from itertools import zip_longest
from typing import Any, NoReturn

import torch
from torch import Tensor

from tracelab.capture.session import Session
from tracelab.compat.torch_internals import unobserved
from tracelab.facts.describe import op_text, role_and_name, shapes_text
from tracelab.ops import Kind, Tag, has_tag, spec_of
from tracelab.records import OpRecord, Run, ValueRecord, leaves
from tracelab.rerun.start import lasting_weights
from tracelab.tensors.nesting import ATOMS, result_tensors
from tracelab.tensors.snapshots import Snapshot, prepare_stats
from tracelab.tensors.stats import flat_elements

_LITERALS = ATOMS | {complex, torch.dtype, torch.device}
_UNREWOUND = (
    "The code depends on something that has changed since the trace, or that tracelab cannot "
    "rewind. Trace again."
)


def changed_weights(original: Session, control: Session, result: Any) -> list[str]:
    """The weights and buffers that have changed since the trace. What they feed is not compared.

    Raises RuntimeError for any other difference. Call it before the control's state is restored.
    """
    comparison = _ControlComparison(original, control)
    comparison.compare_ops()
    comparison.compare_results(result)
    return list(comparison.weights)


class _ControlComparison:
    """Holds a control run against its trace. Each `compare_` method raises at a difference."""

    def __init__(self, original: Session, control: Session) -> None:
        self.original, self.control = original, control
        self.weights: dict[str, None] = {}
        self._written = {storage for op in original.run.ops for storage in op.writes}
        self._lasting = lasting_weights(original.run)
        self._outside = {original.run.values[i].storage for i in original.conditions.externals}
        self._is_same: dict[ValueRecord, bool] = {}  # For the tensors from outside.
        self._fed: set[int] = set()  # The storages that a changed weight feeds.
        self._uninitialised: set[int] = set()
        self._may_branch = False  # Python has seen numbers that a changed weight feeds.

    def compare_ops(self) -> None:
        old, new = self.original.run, self.control.run
        prepare_stats(value for op in old.ops for value in op.outputs)
        for a, b in zip_longest(seen_ops(old), seen_ops(new)):
            if a is None and old.failures:
                return  # The trace was cut short here.
            if other_path := _other_path(old, new, a, b):
                if not self._may_branch:
                    _refuse(other_path)
                self._fed.update(value.storage for value in old.outputs)
                return
            self._compare(a, b)

    def compare_results(self, result: Any) -> None:
        """Statistics do not show an element in another place, so these are compared whole."""
        run, probe = self.original.run, self.original.probe
        returned = result_tensors(probe.result) if probe else []
        for value, then, now in zip(run.outputs, returned, result_tensors(result), strict=False):
            if value.storage in self._fed | self._uninitialised:
                continue
            kept = value.tensor
            if not _are_close(then if kept is None else kept, now):
                hint = "" if value.contents else ' With keep="shapes" there is no telling where.'
                _refuse(f"It returns other numbers.{hint}")

    def _compare(self, a: OpRecord, b: OpRecord) -> None:
        run, others = self.original.run, []
        for x, y in zip(a.inputs, b.inputs, strict=False):
            if x.producer is None and not self._holds_the_same(x, y):
                # A weight that the run writes to was rewound, unless it has changed since.
                is_weight = x.storage in self._lasting and x.tensor is not None
                is_state = x.role in ("parameter", "buffer") and x.storage not in self._written
                if is_weight or is_state:
                    self._refuse_other_weight(a, x, y)
                    self.weights[x.name or x.role] = None
                    self._fed.add(x.storage)
                else:
                    others.append(x)
        if has_tag(a, Tag.UNINITIALISED):
            self._uninitialised.update(value.storage for value in a.outputs)
        is_fed = any(value.storage in self._fed for value in a.inputs)
        has_other_shapes = [v.shape for v in a.outputs] != [v.shape for v in b.outputs]
        if is_fed and not others:
            self._fed.update(value.storage for value in a.outputs)
            self._may_branch |= has_other_shapes or spec_of(a).kind in (Kind.EXTRACT, Kind.EXPORT)
            self._may_branch |= a.result is not None
        elif self._may_branch and not others:
            pass  # Python may have passed such numbers on, in ways that no op shows.
        elif is_fed or has_other_shapes or not self._gives_the_same(a, b):
            if others:
                name = role_and_name(others[0])
                _refuse(f"At {op_text(run, a)}, the {name} holds other numbers.")
            shapes = f"{shapes_text(b.outputs)}, and in the trace {shapes_text(a.outputs)}"
            _refuse(f"{op_text(run, a)} gives {shapes if has_other_shapes else 'other numbers'}.")

    def _refuse_other_weight(self, op: OpRecord, old: ValueRecord, new: ValueRecord) -> None:
        """The code has been switched to another head or adapter. That is no change of a weight."""
        used, before = self.control.conditions.externals.get(new.index), self.original.conditions
        if old.name == new.name or old.index not in before.externals or self._may_branch:
            return
        if used is not before.live_tensor(old):
            _refuse(
                f"{op_text(self.original.run, op)} takes the {role_and_name(new)}, "
                f"and in the trace it took {old.name}."
            )

    def _gives_the_same(self, a: OpRecord, b: OpRecord) -> bool:
        """A write to a tensor from outside, such as a running mean, counts where that is read."""
        skipped = self._uninitialised, self._outside if a.writes else ()
        pairs = zip(a.outputs, b.outputs, strict=True)
        return all(any(x.storage in s for s in skipped) or _have_like_stats(x, y) for x, y in pairs)

    def _holds_the_same(self, old: ValueRecord, new: ValueRecord) -> bool:
        if old not in self._is_same:
            kept, now = old.tensor, self.control.conditions.externals.get(new.index)
            if kept is not None and now is not None and old.storage not in self._written:
                self._is_same[old] = _are_close(kept, now, share=0)
            elif isinstance(old.contents, Snapshot) and old.contents.was_overwritten():
                # One row of a large weight moves its statistics by less than round-off would.
                self._is_same[old] = old.stats == new.stats
            else:
                self._is_same[old] = _have_like_stats(old, new)
        return self._is_same[old]


def _refuse(difference: str) -> NoReturn:
    raise RuntimeError(
        "A run with no edit does not repeat the trace, so the effect of an edit cannot be told. "
        f"{difference} {_UNREWOUND}"
    )


def seen_ops(run: Run) -> list[OpRecord]:
    """The ops that were seen to run. Those that were inferred can differ between two runs."""
    return [op for op in run.ops if op.func is not None]


def _other_path(old: Run, new: Run, a: OpRecord | None, b: OpRecord | None) -> str | None:
    if b and b.error and not (a and a.error):
        return f"{op_text(new, b)} raises {b.error.rstrip('.')}."
    if a is None or b is None or (a.qualified, a.name) != (b.qualified, b.name):
        now = f"It runs {op_text(new, b)}" if b else "It ends"
        return f"{now} where the trace {f'has {op_text(old, a)}' if a else 'ends'}."
    for was, given in zip_longest(_literals(a), _literals(b), fillvalue="nothing"):
        if was != given:
            return f"{op_text(old, a)} gets {given:.60}, and in the trace it got {was:.60}."
    return None


def _literals(op: OpRecord) -> list[str]:
    """As text, because NaN is not equal to itself."""
    return [repr(each) for each in leaves([op.args, op.kwargs or {}]) if type(each) in _LITERALS]


def _round_off(dtype: Any, device: torch.device) -> float:
    """As a share of the largest element. On an accelerator the order of a sum can vary."""
    if device.type == "cpu" or not getattr(dtype, "is_floating_point", False):
        return 4e-6
    return min(100 * max(torch.finfo(dtype).eps, 1e-7), 0.02)


def _have_like_stats(old: ValueRecord, new: ValueRecord) -> bool:
    a, b = old.stats, new.stats
    if a is None or b is None or a == b:
        return True
    room = _round_off(old.dtype, old.device) * max(abs(a.min or 0), abs(a.max or 0))
    pairs = ((a.min, b.min), (a.max, b.max), (a.mean, b.mean), (a.std, b.std))
    is_near = all(abs((x or 0) - (y or 0)) <= room for x, y in pairs)
    return is_near and (a.nan, a.inf) == (b.nan, b.inf)


@unobserved
def _are_close(old: Tensor, new: Tensor, share: float | None = None) -> bool:
    a, b = flat_elements(old.detach()), flat_elements(new.detach())
    if a is None or b is None or (a.shape, a.dtype) != (b.shape, b.dtype):
        return a is None or b is None
    a = a.to(b.device)
    if a.data_ptr() == b.data_ptr() or torch.equal(a, b):
        return True
    if not a.is_floating_point():
        return False
    share = _round_off(new.dtype, new.device) if share is None else share
    room = share * float(a.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(a, b, rtol=0, atol=room, equal_nan=True)
