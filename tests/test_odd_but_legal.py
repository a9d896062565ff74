"""Dtypes, numbers and models that are rare, and that eager torch takes."""

import math
import sys
from fractions import Fraction

import pytest
import safetensors.torch
import torch
from torch import nn

import tracelab
from tracelab.records import ValueRecord
from tracelab.storage.tensors import _from_bytes

NAMES = "float8_e8m0fnu float8_e4m3fn float8_e5m2fnuz float4_e2m1fn_x2"
NAMES += " uint16 uint64 uint4 int4 bits8 bits16"
DTYPES = [getattr(torch, name) for name in NAMES.split() if hasattr(torch, name)]


@pytest.mark.parametrize("count", [16, 160_000])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_unusual_dtypes_are_traced_saved_and_compared(dtype, count, tmp_path):
    def program(x):
        return x.view(dtype).view(2, -1).T

    data = (torch.arange(count) % 100).to(torch.uint8)
    t = tracelab.trace(program, data)
    assert [op.name for op in t.ops] == ["view", "view", "T"] and not t.findings
    loaded = tracelab.load(t.save(tmp_path / "a.tracelab"))
    stored = loaded.ops[-1].outputs[0].tensor
    whole = {1: torch.uint8, 2: torch.int16, 8: torch.int64}[dtype.itemsize]
    assert stored.dtype == dtype and torch.equal(stored.view(whole), program(data).view(whole))
    assert not t.diff(loaded).first
    assert t.diff(tracelab.trace(program, data + 8)).first


@pytest.mark.parametrize("dtype", [torch.uint4, torch.bits8], ids=str)
def test_an_input_that_torch_knows_only_as_bits(dtype):
    data = torch.arange(8, dtype=torch.uint8)
    t = tracelab.trace(lambda x: x.view(torch.uint8) + 1, data.view(dtype))
    assert not t.findings and torch.equal(t.ops[-1].outputs[0].tensor, data + 1)
    assert t.inputs[0].stats is None
    assert torch.equal(t.inputs[0].tensor.view(torch.uint8), data)


def test_a_member_in_its_own_unusual_dtype_still_loads():
    tensor = torch.tensor([[1.0], [2.0]]).to(torch.float8_e5m2)
    value = ValueRecord(0, (2, 1), tensor.dtype, "cpu")
    loaded = _from_bytes(safetensors.torch.save({"tensor": tensor}), value)
    assert loaded.dtype == tensor.dtype and loaded.float().tolist() == [[1], [2]]


@pytest.mark.parametrize("count", [2, 5000, 300_000])
@pytest.mark.parametrize("scale", [1e-300, 1e-200, 1e200, 1e304])
def test_statistics_of_extreme_doubles(scale, count):
    x = torch.randn(count, dtype=torch.double, generator=torch.Generator().manual_seed(0)) + 1
    stats = tracelab.trace(torch.clone, x * scale).ops[0].outputs[0].stats
    for found, expected in [(stats.norm, x.norm()), (stats.std, x.std()), (stats.mean, x.mean())]:
        assert math.isclose(found, expected.item() * scale, rel_tol=1e-9)


@pytest.mark.parametrize(
    ("a", "b", "dtype"),
    [
        (2**60, 2**60 + 1, torch.int64),
        (-(2**63), 2**63 - 1, torch.int64),
        (2**63 - 1, 2**63, torch.uint64),
        (1e200, 2e200, torch.float64),
    ],
)
def test_diff_measures_large_numbers_exactly(a, b, dtype):
    first, second = (tracelab.trace(torch.clone, torch.tensor([n], dtype=dtype)) for n in (a, b))
    expected = abs(Fraction(a) - Fraction(b)) / Fraction(max(abs(a), abs(b)))
    assert math.isclose(first.diff(second).first.error, expected)
    assert not first.diff(first).first


def test_a_model_nested_as_deeply_as_eager_runs_it(tmp_path):
    model, x, limit = nn.Linear(4, 4), torch.ones(4), sys.getrecursionlimit()
    for _ in range(depth := int(limit * 0.22)):
        model = nn.Sequential(model)
    expected = model(x)
    t = tracelab.trace(model, x)
    assert sys.getrecursionlimit() == limit
    assert torch.equal(t.output, expected) and torch.equal(t(x), expected)
    assert len(t.calls) == depth + 1 and not t.findings
    assert str(tracelab.load(t.save(tmp_path / "a.tracelab"))) == str(t)
    assert not t.diff(t).first


def transposed_jagged():
    rows = [torch.ones(2, 3), torch.zeros(4, 3)]
    return torch.nested.nested_tensor(rows, layout=torch.jagged).transpose(1, 2)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(2, 2, 2).to_sparse_csr(),
        lambda: torch.eye(4).to_sparse_bsr((2, 2)),
        lambda: torch.nested.nested_tensor([]),
        transposed_jagged,
    ],
)
def test_a_layout_that_no_file_holds_keeps_its_statistics(make, tmp_path):
    t = tracelab.trace(lambda x: x, make())
    loaded = tracelab.load(t.save(tmp_path / "run"))
    assert str(loaded) == str(t) and loaded.inputs[0].tensor is None
    assert loaded.inputs[0].stats == t.inputs[0].stats


def test_more_axes_than_numpy_has(tmp_path):
    t = tracelab.trace(torch.clone, torch.ones([1] * 65))
    assert tracelab.load(t.save(tmp_path / "run")).inputs[0].tensor.item() == 1


def test_a_finite_complex_number_with_too_large_a_magnitude():
    t = tracelab.trace(torch.clone, torch.tensor([3e38 + 3e38j]))
    assert t.findings == [] and t.inputs[0].stats.max == pytest.approx(3e38 * 2**0.5)
