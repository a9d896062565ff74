"""To read a trace changes none of the user's tensors, even those that it keeps with no copy."""

import pytest
import torch

import tracelab
from tracelab.display.answers import tensor_window


def look_at_every_value(t, folder):
    for value in t._run.values:
        tensor, rank = tensor_window.readable(value), len(value.shape)
        shape, data = tensor_window.window(tensor, [0] * rank, [8] * rank, [*range(rank)][::-1])
        expected = tensor[(slice(8),) * rank].permute([*range(rank)][::-1]).double()
        assert torch.equal(
            torch.frombuffer(bytearray(data), dtype=torch.double).view(shape), expected
        )
        tensor_window.window(tensor, [0] * rank, [1] * rank, [])


def other_weights(t):
    x, weight, _ = (value.tensor for value in t.ops[0].inputs)
    return tracelab.trace(torch.nn.Linear(*weight.shape, dtype=x.dtype), x)


READERS = {
    "the viewer": look_at_every_value,
    "findings": lambda t, folder: str(t),
    "a diff by structure": lambda t, folder: t.diff(t),
    "a diff by values": lambda t, folder: t.diff(other_weights(t), match="values"),
    "a file": lambda t, folder: t.save(folder / "trace"),
    "a page": lambda t, folder: t.to_html(folder / "page.html"),
    "a copy as an array": lambda t, folder: [each.tensor.numpy() for each in t.ops[0].inputs],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("reader", READERS)
def test_the_tensors_stay_resizable(reader, dtype, tmp_path):
    """`Tensor.numpy` would forbid that for good, and FSDP and `out=` both resize."""
    model, x = torch.nn.Linear(600, 600, dtype=dtype), torch.randn(600, 600, dtype=dtype)
    t = tracelab.trace(model, x, diagnose=True)
    assert t._run.ops[0].inputs[1].tensor.data_ptr() == model.weight.data_ptr()
    READERS[reader](t, tmp_path)
    for tensor in (x, t.output, *model.parameters()):
        assert tensor.untyped_storage().resizable()
