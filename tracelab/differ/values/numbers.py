"""A tensor's elements apart from their layout, and the ways in which two such can be the same."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from itertools import permutations
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from tracelab.tensors.layouts import is_plain
from tracelab.tensors.stats import flat_elements

Array = numpy.ndarray[Any, Any]
SAMPLE_SIZE = 64
_CHUNK = 2**16  # Several passes over a chunk find it still in the cache.
_MASKED = -9e3  # Masks fill in -inf, the dtype's minimum, -1e9 or -1e4, and all mean the same.
_OUTLIER = 100  # Round-off can move one element this many times as far as the typical one.
_TAIL = 64
_MOST_AXES = 6
_MOST_SEARCHED = 2**22


class Distance(NamedTuple):
    """How far apart two tensors are, by two measures that are relative to the larger tensor."""

    # The mean absolute difference. Decisions rest on this: a few huge activations, as trained
    # models have, would hide a fault from a norm.
    typical: float
    error: float  # The norm of the difference.


FAR = Distance(math.inf, math.inf)


class Numbers:
    """The elements that `read` gives, with masked ones and NaN as 0. It keeps only a sample."""

    def __init__(self, read: Callable[[], Tensor], tensor: Tensor) -> None:
        self._read = read
        array = _array(tensor)
        self.shape: tuple[int, ...] = array.shape
        self.count: int = array.size
        flat = array.reshape(-1)
        low, high = (float(flat.min()), float(flat.max())) if self.count else (0.0, 0.0)
        self._needs_cleaning = not (low > _MASKED and high < math.inf)
        self.non_finite = 0  # The count of NaN and +inf. A mask's -inf is left out.
        if self._needs_cleaning:
            self.non_finite = int(numpy.count_nonzero(~(flat < math.inf)))
            flat = _cleaned(flat)
            low, high = float(flat.min()), float(flat.max())
        self.low, self.high = low, high
        total = sum(float(numpy.abs(chunk).sum()) for chunk in _chunks(flat))
        self.size = total / max(self.count, 1)  # The mean magnitude, which no layout changes.
        self.sample: Array = flat[_positions(self.count)].astype(float)
        self.is_float = tensor.is_floating_point() or tensor.is_complex()

    @cached_property
    def is_distinctive(self) -> bool:
        """Whether a match is evidence. Masks, indices and constants are equal by chance."""
        if self.count == 1:
            return self.is_float and self.size not in (0, 1)
        is_two_valued = bool(((self.sample == self.low) | (self.sample == self.high)).all())
        if is_two_valued and self.count > 2:
            flat = self.flat()
            is_two_valued = bool(((flat == self.low) | (flat == self.high)).all())
        return self.is_float and self.low < self.high and (self.count == 2 or not is_two_valued)

    def unchanged(self) -> Array:
        """With masked elements and NaN as they are."""
        return _array(self._read())

    def flat(self) -> Array:
        flat = self.unchanged().reshape(-1)
        return _cleaned(flat) if self._needs_cleaning else flat

    def array(self) -> Array:
        return self.flat().reshape(self.shape)


Measure = Callable[[Numbers, Numbers], Distance]


def numbers_of(read: Callable[[], Tensor | None]) -> Numbers | None:
    """None for a tensor that was not kept, that is empty, or whose elements cannot be read."""
    if (tensor := read()) is None or not tensor.numel():
        return None
    if not is_plain(tensor) and flat_elements(tensor) is None:
        return None
    return Numbers(read, tensor)  # type: ignore[arg-type]


def in_order(x: Numbers, y: Numbers) -> Distance:
    """Element by element, as `flatten` would give them."""
    is_comparable = (x.count, x.non_finite) == (y.count, y.non_finite)
    return distance(x.flat(), y.flat()) if is_comparable else FAR


def with_axes_moved(x: Numbers, y: Numbers) -> Distance:
    """Element by element, with the axes of one of them in whichever order fits best."""
    if (x.count, x.non_finite) != (y.count, y.non_finite):
        return FAR
    moved, axes, fixed = _best_axes(x, y)
    return distance(moved.array().squeeze().transpose(axes).reshape(-1), fixed.flat())


def as_returned(x: Numbers, y: Numbers, limit: float) -> tuple[bool, float]:
    """Whether two outputs of one size agree, and the relative norm of their difference.

    Here a NaN or a mask's number is no 0, and the mean of many elements hides no single one.
    """
    if x.shape == y.shape:
        first, second = x.unchanged(), y.unchanged()
    else:
        moved, axes, fixed = _best_axes(x, y)
        first, second = moved.unchanged().squeeze().transpose(axes), fixed.unchanged()
    first, second = first.reshape(-1), second.reshape(-1)
    is_finite = numpy.isfinite(first) & numpy.isfinite(second)
    if not numpy.array_equal(first[~is_finite], second[~is_finite], equal_nan=True):
        return False, math.inf
    # A mask that both have would make any other difference seem small.
    counts = is_finite & ((first != second) | (first > _MASKED))
    if not counts.all():
        first, second = first[counts], second[counts]
    apart, most = distance(first, second), _OUTLIER * limit
    size = max(x.size, y.size)
    chunks = zip(_chunks(first), _chunks(second), strict=True)
    are_close = (numpy.allclose(p, q, most, most * size) for p, q in chunks)
    return apart.typical <= limit and all(are_close), apart.error


def _best_axes(x: Numbers, y: Numbers) -> tuple[Numbers, tuple[int, ...] | None, Numbers]:
    """The one to move, the new order of its axes without those of size 1, and the other one."""
    options = []
    for moved, fixed in ((x, y), (y, x)):
        array = moved.array().squeeze()
        for axes in permutations(range(array.ndim)) if array.ndim <= _MOST_AXES else [None]:
            sample = array.transpose(axes).flat[_positions(x.count)]
            options.append((float(numpy.abs(sample - fixed.sample).sum()), (moved, axes, fixed)))
    return min(options, key=lambda option: option[0])[1]


def in_any_order(x: Numbers, y: Numbers) -> Distance:
    """Both sorted. That evens out noise where numbers lie dense, so the tails count apart."""
    if (x.count, x.non_finite) != (y.count, y.non_finite):
        return FAR
    first, second = _sorted(x), _sorted(y)
    tails = [numpy.concatenate([each[:_TAIL], each[-_TAIL:]]) for each in (first, second)]
    return max(distance(first, second), distance(*tails))


def up_to_a_factor(x: Numbers, y: Numbers) -> Distance:
    if x.count != y.count or not x.size or not y.size:
        return FAR
    return distance(_sorted(x) / x.size, _sorted(y) / y.size)


def is_part_of(part: Numbers, whole: Numbers, tolerance: float) -> bool:
    """Whether the elements of `part` are among those of `whole`, as one head's are among all."""
    slack = tolerance * max(-part.low, part.high)
    is_inside = whole.low - slack <= part.low and part.high <= whole.high + slack
    if not (is_inside and part.count <= whole.count <= _MOST_SEARCHED):
        return False
    ordered = _sorted(part)
    probes = numpy.unique(numpy.concatenate([part.sample, ordered[:12], ordered[-12:]]))
    probes = probes[probes != 0]
    if len(probes) < 4:
        return False
    # Among nearly equal numbers, only a distance that is small against their spread says much.
    spread = numpy.abs(part.sample - part.sample.mean()).mean()
    scales = numpy.maximum(numpy.abs(probes), part.size) * max(min(spread / part.size, 1), 0.02)
    found = _nearest(_sorted(whole), probes) / scales
    # Among enough numbers, anything has a close neighbour. Shifted probes show how close.
    by_chance = _nearest(_sorted(whole), probes + 20 * tolerance * scales) / scales
    return bool(found.max() <= tolerance and found.mean() < by_chance.mean() / 5)


def distance(first: Array, second: Array) -> Distance:
    """Between two rows of the same length."""
    if numpy.array_equal(first, second):
        return Distance(0.0, 0.0)
    sums, squares = numpy.zeros(3), numpy.zeros(3)
    for x, y in zip(_chunks(first), _chunks(second), strict=True):
        for place, part in enumerate((x - y, x, y)):
            sums[place] += numpy.abs(part).sum()
            squares[place] += numpy.square(part).sum()
    typical, error = sums[0] / sums[1:].max(), numpy.sqrt(squares[0] / squares[1:].max())
    if not math.isfinite(typical):
        return FAR
    return Distance(float(typical), float(error if 0 < error < math.inf else typical))


def forget_sorted() -> None:
    _sorted.cache_clear()


@lru_cache(16)
def _sorted(numbers: Numbers) -> Array:
    return numpy.sort(numbers.flat())


def _nearest(ordered: Array, probes: Array) -> Array:
    """The distance from each probe to its nearest neighbour."""
    after = numpy.searchsorted(ordered, probes.astype(ordered.dtype)).clip(1, len(ordered) - 1)
    return numpy.minimum(abs(ordered[after] - probes), abs(ordered[after - 1] - probes))  # type: ignore[no-any-return]


@lru_cache(256)
def _positions(count: int) -> Array:
    """The same places for every tensor of this size. A stride would fall in step with its rows."""
    if count <= SAMPLE_SIZE:
        return numpy.arange(count)
    return numpy.random.default_rng(0).integers(count, size=SAMPLE_SIZE)


def _array(tensor: Tensor) -> Array:
    if tensor.is_complex() and is_plain(tensor):
        tensor = torch.view_as_real(tensor.resolve_conj())
    elif not is_plain(tensor) or tensor.is_quantized or tensor.element_size() == 1:
        flat = flat_elements(tensor)
        assert flat is not None
        is_whole = len(flat) == tensor.numel() and not tensor.is_nested
        tensor = flat.view(tensor.shape) if is_whole else flat
    if tensor.dtype not in (torch.float32, torch.float64):
        tensor = tensor.cpu().to(torch.float32 if tensor.is_floating_point() else torch.float64)
    # The tensor may share its memory with the user's, which `Tensor.numpy` would make unresizable.
    return numpy.from_dlpack(tensor.detach().cpu().resolve_neg())


def _cleaned(flat: Array) -> Array:
    flat = numpy.nan_to_num(flat, nan=0, posinf=0, neginf=0)
    is_masked = flat <= _MASKED
    rest = numpy.abs(flat[~is_masked]).max(initial=0)
    if is_masked.any() and 20 * rest < -flat[is_masked].max():
        flat[is_masked] = 0
    return flat  # type: ignore[no-any-return]


def _chunks(flat: Array) -> Iterator[Array]:
    return (flat[start : start + _CHUNK] for start in range(0, len(flat), _CHUNK))
