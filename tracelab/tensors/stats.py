"""Statistics of tensors: computed where the tensors live, and read back in batches."""

from __future__ import annotations

import cmath
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tracelab.compat import torch_internals as internals
from tracelab.compat.torch_internals import unobserved
from tracelab.records import Stats
from tracelab.tensors.devices import has_float64
from tracelab.tensors.raw import RAW_DTYPES, as_bytes

BINS = 24
_WIDE = (torch.float32, torch.float64)
_SMALL = 2048  # Tensors up to this size are stacked, and summarised together.
_CHUNK = 2**18  # Several passes over a chunk find it still in the cache.
_SAMPLE = 4096  # The histogram of a larger tensor counts about this many elements.
_RESCALE = 2.0**600  # Brings the squares of the largest and the smallest doubles into range.


class _Moments(NamedTuple):
    finite: float
    low: float
    high: float
    mean: float
    deviation: float  # The root of the mean squared distance from the mean.
    nan: float
    inf: float
    zeros: float


@unobserved
def summarise(tensors: Sequence[Tensor]) -> list[Stats | None]:
    """Statistics for each tensor, or None for one whose elements cannot be read."""
    flats = [_near_float64(_elements(tensor)) for tensor in tensors]
    readable = {i: flat for i, flat in enumerate(flats) if flat is not None}
    # A transpose or a reshape has the statistics of its base, so scan one of them.
    first: dict[object, int] = {}
    twin = {
        i: first.setdefault((flat.device, flat.data_ptr(), len(flat), flat.dtype), i)
        for i, flat in readable.items()
    }
    distinct = {i: readable[i] for i in first.values()}
    moments = _all_moments(distinct)
    histograms = _histograms(distinct, moments)
    return [
        _stats(moments[twin[i]], histograms.get(twin[i], ()), _implicit_zeros(t, readable[i]))
        if i in readable
        else None
        for i, t in enumerate(tensors)
    ]


@unobserved
def rough_norms(tensors: Sequence[Tensor]) -> list[float]:
    """Norms in one pass, not four. Squares may overflow or underflow, and NaN shows as NaN."""
    flats = [_elements(tensor) for tensor in tensors]
    wide = (torch.zeros(0) if f is None else f if f.dtype in _WIDE else f.float() for f in flats)
    squares = [torch.dot(flat, flat).view(1, 1) for flat in wide]
    return [math.sqrt(rows[0][0]) for rows in _read_back(squares)]


@unobserved
def has_nonzero(tensor: Tensor) -> bool:
    """A sample settles it for most tensors, so few are read whole."""
    flat = _elements(tensor)
    return flat is not None and bool(flat[:: len(flat) // 64 | 1].any() or flat.any())


def flat_elements(tensor: Tensor | None) -> Tensor | None:
    """The elements as one real row, in an order that does not depend on the strides."""
    if tensor is None:
        return None
    if tensor.dtype in RAW_DTYPES:
        return as_bytes(tensor).view(-1)
    if "sparse" in str(tensor.layout):
        tensor = tensor.to_dense() if tensor.numel() < 2**24 else internals.stored_elements(tensor)
    if tensor.layout == torch.strided and not tensor.is_nested:
        tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        tensor = tensor.contiguous()
    return _near_float64(_elements(tensor))


def _near_float64(tensor: Tensor | None) -> Tensor | None:
    """The tensor, on a device that can compute in double precision."""
    return tensor if tensor is None or tensor.is_cpu or has_float64(tensor.device) else tensor.cpu()


def _elements(tensor: Tensor) -> Tensor | None:
    """The elements as one real row, in any order."""
    if tensor.dtype in RAW_DTYPES:
        return None
    try:
        if tensor.requires_grad:
            tensor = tensor.detach()
        if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_nested:
            tensor = internals.stored_elements(tensor)
        if tensor.is_meta or internals.is_wrapper(tensor):
            return None
        if tensor.is_quantized:
            tensor = tensor.dequantize()
        if tensor.is_complex():  # A magnitude can overflow where neither part does.
            tensor = tensor if has_float64(tensor.device) else tensor.cpu()
            sizes = tensor.abs()
            tensor = tensor.to(torch.complex128).abs() if sizes.isinf().any() else sizes
        if tensor.is_floating_point() and tensor.element_size() == 1:
            tensor = tensor.float()
        if not tensor.is_contiguous():
            tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
        return tensor.resolve_neg().contiguous().view(-1)
    except (RuntimeError, TypeError):
        return None


def _implicit_zeros(tensor: Tensor, stored: Tensor) -> int:
    return tensor.numel() - len(stored) if "sparse" in str(tensor.layout) else 0


def _batches(flats: dict[int, Tensor]) -> Iterator[tuple[list[int], Tensor]]:
    """Rows of the same length, stacked as float64 matrices of bounded size."""
    alike = defaultdict(list)
    for i, flat in flats.items():
        alike[len(flat), flat.dtype, flat.device].append(i)
    for (length, _, _), members in alike.items():
        rows = max(1, _CHUNK // length)
        for start in range(0, len(members), rows):
            batch = members[start : start + rows]
            yield batch, torch.stack([flats[i] for i in batch]).double()


def _all_moments(flats: dict[int, Tensor]) -> dict[int, _Moments]:
    moments = {i: _merge([]) for i, flat in flats.items() if not len(flat)}
    large = {i: flat for i, flat in flats.items() if len(flat) > _SMALL}
    small = {i: flat for i, flat in flats.items() if 0 < len(flat) <= _SMALL}
    for dtype in _WIDE:  # Single precision is enough for most, and double for nearly all.
        quick = [i for i in large if i not in moments and large[i].is_floating_point()]
        quick = [i for i in quick if large[i].element_size() <= dtype.itemsize]
        for i, rows in zip(
            quick, _read_back([_quick_sums(large[i], dtype) for i in quick]), strict=True
        ):
            if found := _from_quick_sums(rows, len(large[i]), dtype):
                moments[i] = found

    batches = [(members, _exact_moments(matrix)) for members, matrix in _batches(small)]
    careful = [i for i in large if i not in moments]
    chunked = [
        torch.cat([_exact_moments(chunk.double()[None]) for chunk in large[i].split(_CHUNK)])
        for i in careful
    ]
    tables = _read_back([table for _, table in batches] + chunked)
    for (members, _), rows in zip(batches, tables, strict=False):
        moments.update(zip(members, map(_Moments._make, rows), strict=True))
    for i, rows in zip(careful, tables[len(batches) :], strict=True):
        moments[i] = _merge([_Moments(*row) for row in rows])
    return moments


def _quick_sums(flat: Tensor, dtype: torch.dtype) -> Tensor:
    sums, counts = [], []
    chunk_size = _CHUNK if flat.is_cpu else _CHUNK * 64
    # One buffer serves all chunks. One for each would leave the heap full of holes.
    signs = flat.new_empty(min(len(flat), chunk_size), dtype=dtype) if flat.is_cpu else None
    for chunk in flat.split(chunk_size):
        wide = chunk.to(dtype)
        sums += [*torch.aminmax(wide), wide.sum(), torch.dot(wide, wide)]
        counts.append(torch.count_nonzero(wide) if signs is None else _count_by_signs(wide, signs))
    return torch.cat([torch.stack(sums).view(-1, 4).double(), torch.stack(counts)[:, None]], 1)


def _count_by_signs(chunk: Tensor, buffer: Tensor) -> Tensor:
    """The CPU's `count_nonzero` branches on each element: 20 times as slow after a ReLU."""
    signs = torch.sign(chunk, out=buffer[: len(chunk)])
    return torch.dot(signs, signs).long()


def _from_quick_sums(rows: list[list[float]], count: int, dtype: torch.dtype) -> _Moments | None:
    """The moments, unless the sums may have overflowed, underflowed or cancelled."""
    lows, highs, sums, squares, nonzero = zip(*rows, strict=True)
    total, square = sum(sums), sum(squares)
    if not math.isfinite(total + square):
        return None
    spread = square - total * total / count
    tiniest, least_spread = (1e-25, 0.02) if dtype == torch.float32 else (1e-250, 1e-7)
    if min(lows) == max(highs):
        return _Moments(count, lows[0], lows[0], lows[0], 0, 0, 0, count - sum(nonzero))
    if square < tiniest * count or spread < least_spread * square:
        return None
    deviation = math.sqrt(spread / count)
    return _Moments(
        count, min(lows), max(highs), total / count, deviation, 0, 0, count - sum(nonzero)
    )


def _exact_moments(matrix: Tensor) -> Tensor:
    bad = ~matrix.isfinite()
    finite = matrix.shape[1] - bad.sum(1)
    low = matrix.masked_fill(bad, math.inf).amin(1)
    high = matrix.masked_fill(bad, -math.inf).amax(1)
    peak, count = torch.maximum(-low, high), finite.clamp(min=1)
    scale = torch.ones_like(peak).masked_fill_(peak > 1e100, _RESCALE)
    scale.masked_fill_(peak < 1e-100, 1 / _RESCALE)
    scaled = (matrix / scale[:, None]).masked_fill_(bad, 0)
    mean = scaled.sum(1) / count
    spread = scaled.sub_(mean[:, None]).masked_fill_(bad, 0).square_().sum(1)
    mean, deviation = mean * scale, (spread / count).sqrt() * scale
    nan = matrix.isnan().sum(1)
    columns = [finite, low, high, mean, deviation, nan, bad.sum(1) - nan, (matrix == 0).sum(1)]
    return torch.stack([column.double() for column in columns], 1)


def _merge(parts: list[_Moments]) -> _Moments:
    finite = sum(part.finite for part in parts)
    shares = [(part, part.finite / finite) for part in parts if part.finite]
    # Starting at one part's mean keeps a constant tensor exact, and halves cannot overflow.
    start = shares[0][0].mean / 2 if shares else 0.0
    mean = 2 * (start + sum((part.mean / 2 - start) * share for part, share in shares))
    halves = (
        math.sqrt(share) * math.hypot(part.deviation / 2, part.mean / 2 - mean / 2)
        for part, share in shares
    )
    return _Moments(
        finite,
        min((part.low for part in parts), default=math.inf),
        max((part.high for part in parts), default=-math.inf),
        mean,
        2 * math.hypot(*halves),
        sum(part.nan for part in parts),
        sum(part.inf for part in parts),
        sum(part.zeros for part in parts),
    )


def _histograms(
    flats: dict[int, Tensor], moments: dict[int, _Moments]
) -> dict[int, tuple[int, ...]]:
    # An odd stride does not fall in step with rows whose length is a power of two.
    samples = {
        i: flat if len(flat) <= _SAMPLE else flat[:: (len(flat) // _SAMPLE - 1) | 1][:_SAMPLE]
        for i, flat in flats.items()
        if 0 < moments[i].high - moments[i].low < math.inf
    }
    for i, sample in samples.items():
        if _SAMPLE < len(flats[i]) < 16 * _SAMPLE and len(sample):
            samples[i] = flats[i]  # Cutting so coarse a stride short would miss the tail.
    order: list[int] = []
    tables = []
    for members, matrix in _batches(samples):
        bounds = matrix.new_tensor([(moments[i].low, moments[i].high) for i in members])
        low, high = bounds[:, :1], bounds[:, 1:]
        bins = ((matrix - low) / (high - low) * BINS).nan_to_num_(0).clamp_(0, BINS - 1).long()
        counts = matrix.new_zeros(len(members), BINS, dtype=torch.long)
        tables.append(counts.scatter_add_(1, bins, matrix.isfinite().long()))
        order += members
    rows = (tuple(row) for table in _read_back(tables) for row in table)
    return dict(zip(order, rows, strict=True))  # type: ignore[arg-type]


def _read_back(tables: list[Tensor]) -> list[list[list[float]]]:
    """The rows of each table, with one transfer for each device."""
    on_device = defaultdict(list)
    for table in tables:
        on_device[table.device].append(table)
    rows = {device: iter(torch.cat(group).tolist()) for device, group in on_device.items()}
    return [[next(rows[table.device]) for _ in range(len(table))] for table in tables]


def _stats(moments: _Moments, histogram: tuple[int, ...], implicit_zeros: int) -> Stats:
    if implicit_zeros:
        moments = _merge([moments, _Moments(implicit_zeros, 0, 0, 0, 0, 0, 0, implicit_zeros)])
        histogram = ()
    count, low, high, mean, deviation, nan, inf, zeros = moments
    if not count:
        return Stats(None, None, None, None, 0.0, int(nan), int(inf), 0)
    std = deviation * math.sqrt(count / (count - 1)) if count > 1 else None
    norm = math.sqrt(count) * math.hypot(deviation, mean)
    return Stats(low, high, mean, std, norm, int(nan), int(inf), int(zeros), histogram)


@unobserved
def are_finite(tensors: Sequence[Tensor]) -> bool:
    """In one pass over each tensor, and one transfer from each device."""
    plain = [t if type(t) is Tensor and not t.is_sparse else _elements(t) for t in tensors]
    readable = [tensor for tensor in plain if tensor is not None and not tensor.is_meta]
    # On the CPU a sum is several times quicker than a norm.
    totals = [tensor.sum() for tensor in readable if tensor.is_cpu]
    if elsewhere := [tensor for tensor in readable if not tensor.is_cpu]:
        norms = internals.norms_of(elsewhere)
        totals.append(torch.stack([norm.to(norms[0].device) for norm in norms]).sum())
    if all(cmath.isfinite(total.item()) for total in totals):
        return True
    # Large finite numbers overflow too when they are added up.
    return not any(stats and stats.nan + stats.inf for stats in summarise(tensors))
