"""Seeded random programs, each compared with its untraced twin."""

import random

import pytest
import torch
from oracle import assert_bit_equal, assert_unchanged_by_tracing, loss_of
from torch import nn
from torch.testing import assert_close


def write_row(a, b):
    a = a.clone()
    a[1] = b[0]
    return a


def write_through_view(a, b):
    a = a * 1
    untouched = a[:, 2:]
    a[:, :2].mul_(b[:, 2:].detach()).add_(b[:, :2])
    return a + untouched.repeat(1, 2)


STEPS = [
    lambda a, b: a + b,
    lambda a, b: a * b.tanh(),
    lambda a, b: (a @ b.T).softmax(-1),
    lambda a, b: torch.cat(a.chunk(2)[::-1]),
    lambda a, b: torch.where(a > 0, b, a.detach()),
    lambda a, b: (a - b).view(2, 8).relu_().view(4, 4),
    lambda a, b: a.contiguous().T.contiguous(),
    lambda a, b: a + torch.rand(4, 4),
    lambda a, b: a.sort(-1).values,
    lambda a, b: nn.functional.linear(a[None], b, b[0]).relu_()[0],
    write_row,
    write_through_view,
]
LAYERS = [lambda: nn.Linear(4, 4), lambda: nn.LayerNorm(4), lambda: nn.BatchNorm1d(4), nn.Dropout]


class Program(nn.Module):
    """It logs what crosses its boundary, through a view so that each crossing has its own edge."""

    def __init__(self, rng, log, depth=2):
        super().__init__()
        self.log = log
        self.parts = nn.ModuleList(rng.choice(LAYERS)() for _ in range(2))
        self.parts.append(Program(rng, log, depth - 1) if depth else nn.Linear(4, 4))
        choices = [*STEPS, *range(3), *range(3)]
        self.plan = [(rng.choice(choices), rng.random(), rng.random()) for _ in range(7)]

    def forward(self, x):
        values = [x.clone() if self.log is not None else x]
        for step, *places in self.plan:
            a, b = (values[int(place * len(values))] for place in places)
            values.append(self.parts[step](a) if isinstance(step, int) else step(a.contiguous(), b))
        result = sum(values[-3:]) + values[0]
        if self.log is not None:
            self.log.append((self, values[0], result))
        return result


def build(seed, log=None):
    return Program(random.Random(seed), log), (torch.randn(4, 4, requires_grad=True),), {}


@pytest.mark.parametrize("seed", range(40))
def test_random_program(seed):
    t, model, _ = assert_unchanged_by_tracing(lambda: build(seed))
    for op in t.ops:
        assert all(value.producer is op for value in op.outputs)
        assert all(not v.producer or v.producer.index < op.index for v in op.inputs)

    torch.manual_seed(0)
    twin, args, _ = build(seed, log := [])
    torch.manual_seed(1)
    loss = loss_of(twin(*args))
    paths = {module: path for path, module in twin.named_modules()}
    seen = []
    for module, given, result in log:
        call = t[paths[module], seen.count(module)]
        seen.append(module)
        grads = torch.autograd.grad(loss, [given, result], retain_graph=True, allow_unused=True)
        assert_close(call.outputs[0].tensor, result)
        for value, expected in zip(call.grad_input + call.grad_output, grads, strict=True):
            assert (value is None) == (expected is None)
            assert expected is None or torch.allclose(value.tensor, expected, 1e-3, 1e-3)

    x = torch.randn(4, 4)
    results = []
    for run in (model, t):
        torch.manual_seed(2)
        results.append(run(x))
    assert_bit_equal(*results)
