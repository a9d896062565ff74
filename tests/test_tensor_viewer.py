"""What the viewer is told of a tensor: where its extremes are, and whether its inf are a mask's."""

import pytest
import torch
from asking import Asker

import tracelab
from tracelab.display.answers.tensor_window import extreme, first_non_finite


@pytest.mark.parametrize(
    ("tensor", "largest", "smallest"),
    [
        (torch.tensor([[torch.nan, 2, -torch.inf], [torch.inf, -3, 2]]), [0, 1], [1, 1]),
        (torch.tensor([2**60, 2**60 + 1, 2**60 - 1]), [1], [2]),
        (torch.tensor([False, True, True]), [1], [0]),
        (torch.tensor([1, -3j, 0.5]), [1], [2]),
        (torch.tensor([[1.0, 3], [0, 2]]).to_sparse(), [0, 1], [1, 0]),
        (torch.tensor([[-1.0, -3], [0, 0]]).to_sparse(1), [1, 0], [0, 1]),
        (torch.tensor([1, 4, -2]).to(torch.float8_e5m2), [1], [2]),
        (torch.full((2,), torch.nan), None, None),
    ],
)
def test_extremes(tensor, largest, smallest):
    assert (extreme(tensor, True), extreme(tensor, False)) == (largest, smallest)


def test_a_large_tensor_is_searched_in_parts():
    tensor = torch.zeros(2**21 + 1, 2, dtype=torch.float16).T
    tensor[1, 7], tensor[0, 9], tensor[1, 5] = 2, 1, torch.nan
    assert (extreme(tensor, True), first_non_finite(tensor)) == ([1, 7], [1, 5])


def test_only_an_inf_that_was_put_there_counts_as_a_mask():
    def function(x, additive):
        filled = x.masked_fill(additive < 0, -torch.inf)
        added = (x + additive).log_softmax(-1)
        overflown = (1000 * x).exp()
        both = overflown.masked_fill(additive < 0, -torch.inf)
        spoiled = filled * 0
        return filled, added, overflown, both, spoiled

    t = tracelab.trace(function, (torch.ones(3, 3), torch.full((3, 3), -torch.inf).triu(1)))
    values = Asker(t).document.values
    assert [values[each.index].is_masked for each in t._run.outputs] == [True] * 2 + [False] * 3
