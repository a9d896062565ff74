"""A checksum of all the bits of a tensor, computed where the tensor lives.

The bits are laid out as a table of 64-bit words, and each row and each column is added up. That
runs at the speed of memory, and no change to one, two or three words leaves all the sums as they
were. The width is a prime, so that no layer's rows fall in step with the table's. A dot product
with random keys then makes one number of the sums.

It is all integer arithmetic that wraps around, so the order of the additions does not matter:
every device and every number of threads gives the same result.
"""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy
import torch
from torch import Tensor

from tracelab.compat import torch_internals as internals
from tracelab.compat.torch_internals import unobserved
from tracelab.tensors.raw import MEMORY, as_integers, is_in_host_memory

_WIDTH = 1021
_MOST_WORDS = 2 * _WIDTH  # Up to this many meet the keys directly.
_CACHED_ROWS = 512  # On the CPU, the second sum finds this many rows still in the cache.
# Up to this many bytes NumPy is quicker: its calls cost less, and it wakes no other thread.
_NUMPY_UP_TO = 2**22
_ODD = 0x5851F42D4C957F2D
_KEYS = numpy.frombuffer(random.Random(0).randbytes(16 * _MOST_WORDS), numpy.int64)


@unobserved
def checksum(tensor: Tensor) -> Tensor:
    """One int64 on the tensor's device. The host does not wait for it.

    It depends on the bits of the elements and on their order, and not on strides. Shape and dtype
    are no part of it. Of a distributed tensor it covers this rank's shard.
    """
    if is_in_host_memory(tensor, _NUMPY_UP_TO) and tensor.is_contiguous() and not tensor.nbytes % 8:
        words = numpy.frombuffer(MEMORY, numpy.int64, tensor.nbytes // 8, tensor.data_ptr())
        return torch.full(
            (), int(_of_words([words], numpy, _KEYS)), dtype=torch.int64, device="cpu"
        )
    parts = [part for part in internals.plain_parts(tensor) if not part.is_meta]
    sums = [
        _of_words(_words(part), torch, _keys_on(part.device)) for part in parts if _has_memory(part)
    ]
    if not sums:
        return torch.zeros((), dtype=torch.int64, device=parts[0].device if parts else "cpu")
    total: Tensor = sums[0]
    for each in sums[1:]:
        total = total * _ODD + each.to(total.device)
    return total


@unobserved
def are_equal(pairs: Sequence[tuple[Tensor, Tensor]]) -> list[bool]:
    """Whether each pair of checksums agrees, with one transfer from each device."""
    by_device = defaultdict(list)
    for pair in pairs:
        for each in pair:
            by_device[each.device].append(each)
    numbers = {device: iter(torch.stack(group).tolist()) for device, group in by_device.items()}
    return [next(numbers[a.device]) == next(numbers[b.device]) for a, b in pairs]


def _has_memory(part: Tensor) -> bool:
    """False also for a tensor whose storage FSDP has resized to 0."""
    return part.numel() > 0 and part.untyped_storage().nbytes() > 0


def _words(part: Tensor) -> list[Tensor]:
    """The bits as int64: the whole words, and then what is left over, a byte to a word."""
    part = part.resolve_conj().resolve_neg()
    part = as_integers(torch.view_as_real(part) if part.is_complex() else part)
    if not part.is_contiguous() or part.storage_offset() * part.element_size() % 8:
        part = part.clone(memory_format=torch.contiguous_format)
    flat = part.as_strided([part.numel()], [1])
    extra = flat.nbytes % 8 // flat.element_size()
    if not extra:
        return [flat.view(torch.int64)]
    return [flat[:-extra].view(torch.int64), flat[-extra:].view(torch.uint8).long()]


def _of_words(pieces: list[Any], library: Any, keys: Any) -> Any:
    """`library` is torch or NumPy, and the arrays are of its kind."""
    words, *rest = pieces
    while len(words) + 8 > _MOST_WORDS:
        words = _sums_of_table(words, library)
    # Whole words would lose their top bits, which hold the signs, in the products.
    halves = (library.concatenate([words, *rest]) if rest else words).view(library.int32)
    return (halves * keys[: len(halves)]).sum()


def _sums_of_table(words: Any, library: Any) -> Any:
    height, extra = divmod(len(words), _WIDTH)
    table = words[: height * _WIDTH].reshape(height, _WIDTH)
    step = _CACHED_ROWS if getattr(words, "is_cpu", True) else height
    rows, columns = [], library.zeros_like(table[0])
    columns[:extra] = words[height * _WIDTH :]
    for block in (table[start : start + step] for start in range(0, height, step)):
        rows.append(block.sum(1))
        columns += block.sum(0)
    return library.concatenate([columns, *rows])


@cache
def _keys_on(device: torch.device) -> Tensor:
    with internals.outside_inference_mode():
        return torch.tensor(_KEYS, device=device)
