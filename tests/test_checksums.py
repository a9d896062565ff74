"""Equal bits give equal checksums, and the edits that people make give other ones."""

import random

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from tracelab.tensors.checksums import are_equal, checksum

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.complex64, torch.int8]


def swap_rows(x, a, b):
    x[[a, b]] = x[[b, a]]


def last_bit(x, a, b):
    x.view(torch.uint8)[a, 0] ^= 1


EDITS = [
    swap_rows,
    last_bit,
    lambda x, a, b: x[a, -1].add_(1),
    lambda x, a, b: x[-1, -1].add_(1),
    lambda x, a, b: x[a, :2].neg_(),
    lambda x, a, b: (x[a, 1].neg_(), x[b, 1].neg_()),
    lambda x, a, b: x[:2, :2].neg_(),
    lambda x, a, b: x[:, 1::2].neg_(),
    lambda x, a, b: x.neg_(),
    lambda x, a, b: x.copy_(x.flip(1)),
    lambda x, a, b: x[a, 0].fill_(torch.nan if x.is_floating_point() else 0),
]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(3, 3), (64, 64), (301, 127), (512, 256)])
def test_every_edit_shows(dtype, shape):
    rng = random.Random(0)
    x = (torch.rand(shape) * 100 + 1).to(dtype)
    for edit in EDITS:
        edited = x.clone()
        edit(edited, *rng.sample(range(shape[0]), 2))
        assert not torch.equal(edited, x) and checksum(edited) != checksum(x)


def test_one_bit_shows_in_a_tensor_whose_sums_are_summed_again():
    x = torch.zeros(1100, 1021, dtype=torch.int64)
    sums = {int(checksum(x))}
    for row in (0, 511, 512, 1099):
        x[row, 5] = -(2**63)
        sums.add(int(checksum(x)))
    assert len(sums) == 5


@pytest.mark.parametrize("dtype", [*DTYPES, torch.bool, torch.float8_e4m3fn, torch.complex128])
def test_strides_and_offsets_do_not_matter(dtype):
    x = (torch.randn(203, 101) * 50).to(dtype)
    views = [x.t(), x[1:], x[:, 1:], x[3, 3], x[:0], x[:1].expand(9, 101), x[:, :1], x[0, 1:2]]
    for view in [*views, x.conj()]:
        assert checksum(view) == checksum(view.clone(memory_format=torch.contiguous_format))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        torch.nn.Parameter,
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        torch.Tensor.to_sparse_csc,
        torch.Tensor.to_mkldnn,
        lambda x: x.view(torch.bits16),
        lambda x: TwoTensor(torch.ones(4, 4), x),
        lambda x: x.as_subclass(type("Tagged", (torch.Tensor,), {})),
        lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
        lambda x: torch.nested.nested_tensor([x, x[:2]]),
        lambda x: torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged),
    ],
)
def test_every_kind_of_tensor_has_one(make):
    x = torch.eye(4)
    first, same, other = (checksum(make(each)) for each in (x, x.clone(), x.flip(0)))
    assert are_equal([(first, same), (first, other)]) == [True, False]


def test_what_has_no_memory_is_not_read():
    freed = torch.ones(5000)
    freed.untyped_storage().resize_(0)
    assert checksum(freed) == checksum(torch.ones(3, device="meta")) == 0
