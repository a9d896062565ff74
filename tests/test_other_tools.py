"""torch's own tools work inside a trace and inside a watch as they do without."""

import pickle
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch import nn
from torch.export import export
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.tensorboard import SummaryWriter

import tracelab

X = torch.linspace(-2, 2, 12).view(3, 4)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 2))

    def forward(self, x):
        return self.body(x).view(x.size(0), -1, 1)


def train(model, optimizer):
    optimizer.zero_grad()
    model(X).square().mean().backward()
    optimizer.step()


@contextmanager
def in_a_record(model):
    with tracelab.record() as t:
        yield t


INSIDE = {
    "a record": in_a_record,
    "a sampled step": lambda model: tracelab.watch(model, every=1),
    "another step": tracelab.watch,
}


def add_graph(model, folder):
    with SummaryWriter(folder) as writer:
        writer.add_graph(model, X)


def kinds_in(script):
    return [node.kind() for node in script.inlined_graph.nodes()]


TOOLS = {
    "jit.trace": lambda model, _: kinds_in(torch.jit.trace(model, X)),
    "jit.script": lambda model, _: kinds_in(torch.jit.script(model)),
    "add_graph": add_graph,
    "strict export": lambda model, _: export(model, (X,), strict=True).graph_module.code,
    "export": lambda model, _: export(model, (X,), strict=False).graph_module.code,
    "symbolic_trace": lambda model, _: torch.fx.symbolic_trace(model).code,
    "make_fx": lambda model, _: make_fx(model)(X).code,
    "pickle": lambda *_: pickle.loads(pickle.dumps(torch.from_numpy))(X.numpy()).tolist(),
}


@pytest.mark.parametrize("inside", INSIDE)
@pytest.mark.parametrize("tool", TOOLS)
def test_a_tool_between_two_steps(tool, inside, tmp_path):
    def run(around):
        torch.manual_seed(0)
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with around(model) as seen:
            train(model, optimizer)
            made = TOOLS[tool](model, tmp_path)
            train(model, optimizer)
        return seen, (made, model.body[0].weight.tolist())

    (_, expected), (seen, found) = run(nullcontext), run(INSIDE[inside])
    assert found == expected
    assert not [finding for finding in seen.findings if finding.severity != "note"]
    assert len(seen.steps) == (1 if inside == "another step" else 2)


@pytest.mark.parametrize("inside", INSIDE)
@pytest.mark.parametrize("is_trained", [False, True])
def test_a_model_whose_weights_are_swapped_as_it_moves(inside, is_trained, monkeypatch):
    model = nn.Sequential(nn.Linear(4, 200), nn.Linear(200, 200))
    if is_trained:
        monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    else:
        model.quantised = nn.Parameter(TwoTensor(X.clone(), X.clone()), requires_grad=False)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.01)
    with INSIDE[inside](model) as seen:
        model.to("cpu")
        train(model, optimizer)
        model.zero_grad()
        model.double().float()
        train(model, optimizer)
    assert not [finding for finding in seen.findings if finding.severity != "note"]
    model.zero_grad()
    model.double()


def test_weights_can_be_swapped_after_a_trace(monkeypatch):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    model = nn.Sequential(nn.Linear(4, 200), nn.Linear(200, 200))
    with torch.no_grad():
        t = tracelab.trace(lambda x: model(x) * len(model[0].bias), X)
    model.double()
    assert model[1].weight.dtype == torch.float64 and t.ops[1].outputs[0].tensor is not None


@pytest.mark.parametrize("is_frozen", [False, True])
def test_weights_can_be_swapped_although_the_trace_holds_their_graph(is_frozen, monkeypatch):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    model, x = nn.Linear(4, 4).requires_grad_(not is_frozen), X.clone().requires_grad_()
    expected = torch.autograd.grad((model(x) * model.bias).sum(), x)[0], model.weight.double()
    expected = [each.detach() for each in expected]
    t = tracelab.trace(lambda x: {"loss": (model(x) * model.bias).sum()}, x, backward=False)
    model.double()
    assert model.weight.equal(expected[1]) and not vars(model.weight)
    t.backward()
    assert t.inputs[0].grad.tensor.equal(expected[0])
