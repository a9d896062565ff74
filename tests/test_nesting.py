"""The walk over an op's arguments."""

import random

import pytest
import torch
from torch.fx.node import map_aggregate

from tracelab.records import leaves, map_arguments


def nested(rng, depth=3):
    kind = rng.choice([list, tuple, dict, slice]) if depth else None
    if kind is None:
        return rng.choice([rng.randrange(9), "text", None, 0.5])
    items = [nested(rng, rng.randrange(depth)) for _ in range(3)]
    if kind is dict:
        return dict(zip("abc", items, strict=True))
    return slice(*items) if kind is slice else kind(items)


@pytest.mark.parametrize("seed", range(20))
def test_it_visits_what_torch_fx_visits(seed):
    arguments, seen = nested(random.Random(seed)), []
    map_aggregate(arguments, seen.append)
    assert list(leaves(arguments)) == seen
    assert list(leaves(arguments, int)) == [each for each in seen if isinstance(each, int)]
    expected = map_aggregate(arguments, lambda each: -each if isinstance(each, int) else each)
    assert map_arguments(arguments, lambda each: -each, int) == expected


def test_a_size_is_read_but_not_rebuilt():
    size = torch.Size([2, 3])
    assert list(leaves([size])) == [2, 3] and map_arguments([size], str, int)[0] is size
