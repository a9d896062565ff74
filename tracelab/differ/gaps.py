"""How far apart two tensors of one shape are, element by element or by their statistics."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from tracelab.facts.describe import absence_of, dtype_text
from tracelab.records import Stats, ValueRecord
from tracelab.tensors.snapshots import SmallCopy, prepare_stats
from tracelab.tensors.stats import flat_elements

# rtol and atol, as in torch.testing.assert_close. Other dtypes must be equal.
TOLERANCES = {
    "float16": (1e-3, 1e-5),
    "bfloat16": (1.6e-2, 1e-5),
    "float32": (1.3e-6, 1e-5),
    "float64": (1e-7, 1e-7),
    "complex64": (1.3e-6, 1e-5),
    "complex128": (1e-7, 1e-7),
}
OVERWRITTEN = "was changed in place after it was traced"
_CHUNK = 2**20
_STATISTICS_NOISE = 1e-6  # Of those that were summed in single precision, relative to the norm.


class Gap(NamedTuple):
    """How far apart two values are."""

    differs: bool
    # The norm of the difference, relative to the larger norm. From statistics, a lower bound.
    error: float | None
    basis: str  # "tensors", "statistics" or "shapes". For outputs also "nesting" or "numbers".


UNMEASURED = Gap(False, None, "shapes")


def widest(gaps: list[Gap]) -> Gap:
    """The largest of those that differ. If none does, the one that rests on the least."""
    if differing := [gap for gap in gaps if gap.differs]:
        return max(differing, key=lambda gap: (gap.error is not None, gap.error))
    return max(
        gaps,
        key=lambda gap: (gap.error is None, gap.basis != "tensors", gap.error),
        default=UNMEASURED,
    )


def measure(x: ValueRecord, y: ValueRecord, rtol: float | None, atol: float | None) -> Gap:
    """By the most that was kept of both. The default limits are those of the coarser dtype."""
    if tuple(x.shape) != tuple(y.shape):
        return Gap(True, None, "shapes")
    a, b = x.contents, y.contents
    if isinstance(a, SmallCopy) and isinstance(b, SmallCopy) and x.dtype == y.dtype:
        if (packed := a.packed()) and packed == b.packed():  # No tensor need be made of them.
            return Gap(False, 0.0, "tensors")
    defaults = [TOLERANCES.get(dtype_text(value.dtype), (0, 0)) for value in (x, y)]
    rtol = max(d[0] for d in defaults) if rtol is None else rtol
    atol = max(d[1] for d in defaults) if atol is None else atol
    first, second = flat_elements(x.tensor), flat_elements(y.tensor)
    if first is not None and second is not None:
        if len(first) != len(second):  # They are ragged, or only one is complex.
            return Gap(True, None, "tensors")
        return tensor_gap(first, second, rtol, atol)
    prepare_stats([x, y])
    if x.stats and y.stats:
        return stats_gap(x.stats, y.stats, x.numel, rtol, atol)
    return UNMEASURED


def is_overwritten(value: ValueRecord) -> bool:
    """Whether nothing is left of a weight or an input, since it changed after it was recorded."""
    return value.tensor is None and bool(value.contents and absence_of(value) and not value.stats)


def size_text(gap: Gap) -> str:
    if gap.error is None:
        return f"judged by {gap.basis}"
    if not math.isfinite(gap.error):
        return "and only one holds NaN or inf there"
    if gap.basis == "tensors":
        return f"with a relative error of {gap.error:.2g}"
    digit = 10 ** (math.floor(math.log10(gap.error or 1)) - 1)
    bound = math.floor(gap.error / digit) * digit  # Rounded up, it would be no bound.
    return f"with a relative error of at least {bound:.2g} (comparing statistics)"


def tensor_gap(first: torch.Tensor, second: torch.Tensor, rtol: float, atol: float) -> Gap:
    second = second.to(first.device)
    if first.dtype == second.dtype and torch.equal(first, second):
        return Gap(False, 0.0, "tensors")
    are_integers = not (first.is_floating_point() or second.is_floating_point())
    differs, norms = False, [0.0, 0.0, 0.0]
    for chunks in zip(first.split(_CHUNK), second.split(_CHUNK), strict=True):
        x, y = (chunk.cpu().double() for chunk in chunks)
        finite = x.isfinite() & y.isfinite()
        if are_integers:
            apart = _integer_difference(*chunks)
            close = apart.abs() <= atol + rtol * y.abs()
        else:
            close = torch.isclose(x, y, rtol, atol, equal_nan=True)
        if not (close | finite).all():
            return Gap(True, math.inf, "tensors")
        differs |= not close.all()
        # Halves, since the difference of two large doubles can overflow.
        halves = (apart / 2 if are_integers else x / 2 - y / 2), x / 2, y / 2
        parts = (part.where(finite, 0) for part in halves)
        norms = [math.hypot(norm, _norm(part)) for norm, part in zip(norms, parts, strict=True)]
    distance, *sizes = norms
    error = distance / max(sizes) if 0 < distance < math.inf else distance
    return Gap(differs, error, "tensors")


def _integer_difference(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """A double holds only 53 bits, so the upper and the lower halves are subtracted separately."""

    def halves(integers: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        wide = integers.cpu().long()
        upper = (wide >> 32) & 0xFFFFFFFF if integers.dtype == torch.uint64 else wide >> 32
        return upper, wide & 0xFFFFFFFF

    (upper_x, lower_x), (upper_y, lower_y) = halves(first), halves(second)
    return (upper_x - upper_y).double() * 2.0**32 + (lower_x - lower_y).double()


def _norm(row: torch.Tensor) -> float:
    """The squares of doubles can overflow or vanish where their norm does not."""
    norm = float(torch.dot(row, row).sqrt())
    if 1e-140 < norm < math.inf or not len(row):
        return norm
    peak = float(row.abs().max())
    return peak * float((row / peak).norm()) if 0 < peak < math.inf else peak


def stats_gap(x: Stats, y: Stats, count: int, rtol: float, atol: float) -> Gap:
    """Elements that are within the tolerance cannot move a statistic further than this allows."""
    if (x.nan, x.inf) != (y.nan, y.inf):
        return Gap(True, math.inf, "statistics")
    root = math.sqrt(max(count, 1))
    pairs = [(x.min, y.min), (x.max, y.max), (x.mean, y.mean), (x.std, y.std)]
    known = [(p, q) for p, q in pairs if p is not None and q is not None]
    known.append((x.norm / root, y.norm / root))
    scale = max(x.norm, y.norm) / root
    differs = any(abs(p - q) > atol + rtol * max(abs(q), scale) for p, q in known)
    return Gap(differs, _least_error(x, y, count - x.nan - x.inf), "statistics")


def _least_error(x: Stats, y: Stats, count: int) -> float:
    """No two tensors with these statistics are closer. They may be much further apart."""

    def apart(p: float | None, q: float | None) -> float:
        return 0.0 if p is None or q is None else abs(p / scale - q / scale)

    if not (scale := max(x.norm, y.norm)) or not count:
        return 0.0
    # The difference has a constant part and a varying one, and those two are orthogonal.
    spread = apart(x.std, y.std) * math.sqrt(count - 1)
    overall = math.hypot(apart(x.mean, y.mean) * math.sqrt(count), spread)
    bound = max(overall, apart(x.min, y.min), apart(x.max, y.max), apart(x.norm, y.norm))
    return max(bound - _STATISTICS_NOISE, 0.0)
