"""Every public object prints, also where stdout is a pipe in a Windows code page."""

import io
import sys

import pytest
import torch
from torch import nn

import tracelab


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Sequential(nn.Linear(2, 2), nn.Tanh()))
        self.add_module("層", nn.Linear(2, 2))

    def forward(self, x):
        h = self.get_submodule("層")(self.body(x))
        return h, h, torch.log(input=-h.abs() - torch.ones(2, dtype=torch.float32, device="cpu"))


@pytest.fixture(scope="module")
def objects():
    model, x = Heads(), torch.randn(3, 2)
    t = tracelab.trace(model, x)
    diff = t.diff(tracelab.trace(model, x + 1))
    sweep = t.sweep([t["層"]], lambda h: h * 0, lambda output: output[0].sum())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def train():
        optimizer.zero_grad()
        model(x)[2].sum().backward()
        optimizer.step()

    (step,) = tracelab.trace(train).steps
    with tracelab.watch(model, every=1) as watch:
        train()
    handles = [*t.ops, *t.calls, *(value for op in t.ops for value in op.inputs)]
    return [t, watch, diff, *diff.changes, t.findings, *t.findings, step, sweep, *handles]


def printed(objects, encoding, monkeypatch):
    pipe = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)
    monkeypatch.setattr(sys, "stdout", pipe)
    for each in objects:
        print(each, repr(each))
    return pipe.buffer.getvalue().decode(encoding)


@pytest.mark.parametrize(
    ("encoding", "branch", "cut"),
    [("utf-8", "└─ 層", "…"), ("cp1252", r"`- \u5c64", "…"), ("ascii", r"`- \u5c64", "...")],
)
def test_only_what_stdout_lacks_is_replaced(objects, monkeypatch, encoding, branch, cut):
    text = printed(objects, encoding, monkeypatch)
    assert branch[:3] in text and branch[3:] in text and f"(3, 2), (3, 2), {cut}>" in text
    assert text.count("\\u") == text.count(r"\u5c64")
