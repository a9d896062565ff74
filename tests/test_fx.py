"""The frozen program of `to_fx` gives eager's result, or says which line pinned it."""

import contextlib
import io
import math
import types

import numpy as np
import ports
import pytest
import torch
from example import Example
from oracle import assert_bit_equal
from torch import nn
from torch.nn import functional as F

import tracelab
from tracelab import ReplayError


def frozen(function, args, **options):
    return tracelab.trace(function, args, **options).to_fx()


def refused(cause):
    """A ReplayError that names this cause, and a line of this file."""
    return pytest.raises(ReplayError, match=rf"ops depend on .*test_fx\.py:\d+.*{cause}")


def test_other_shapes_and_dtypes_with_the_models_present_weights():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()).eval()
    t = tracelab.trace(model, torch.randn(3, 4))
    model[0].weight.data.add_(1)
    x = torch.randn(7, 4).double()
    model.double()
    assert torch.equal(t.to_fx()(x), model(x))


def test_fx_shares_parameters_and_keeps_names_sources_and_metadata():
    model, x, mask = Example(), torch.randn(3, 4), torch.ones(4)
    t = tracelab.trace(model, x, {"mask": mask}, metadata={"run": 7})
    t["body"].metadata["why"] = "test"
    module = t.to_fx()
    module.graph.lint()
    assert isinstance(module, torch.fx.GraphModule)
    assert module.get_parameter("body.0.weight") is model.body[0].weight
    assert [node.name for node in module.graph.find_nodes(op="placeholder")] == ["x", "mask"]
    linear = next(node for node in module.graph.nodes if node.name == "linear")
    assert list(linear.meta["nn_module_stack"]) == ["", "body", "body.0"]
    assert "example.py" in linear.stack_trace and "self.body(x)" in linear.stack_trace
    assert module.meta["run"] == 7 and linear.meta["metadata"] == {"body": {"why": "test"}}
    assert_bit_equal(module(x * 2, mask), model(x * 2, mask=mask))


def test_a_block_is_frozen_too():
    layer, x, shift = nn.Linear(2, 2), torch.ones(2), torch.ones(2)
    with tracelab.record() as t:
        count = len(x)
        (layer(x) + shift) / count
    assert torch.equal(t.to_fx()(x * 2, shift * 3), (layer(x * 2) + 3) / 2)
    with refused("len that it read was 2"):
        t.to_fx()(torch.ones(3, 2), shift)


def test_no_grad_inside_the_code_is_replayed():
    def function(x):
        with torch.no_grad():
            scale = x.sum()
        return x * scale

    x = torch.ones(2, requires_grad=True)
    frozen(function, torch.ones(2))(x).sum().backward()
    assert x.grad.tolist() == [2, 2]


def test_autocast_inside_the_code_is_replayed():
    def function(x):
        with torch.autocast("cpu", enabled=not torch.is_autocast_enabled("cpu")):
            inner = x @ x.T
        return inner, x @ x.T

    for is_on in (False, True):
        with torch.autocast("cpu", enabled=is_on):
            assert_bit_equal(frozen(function, OLD)(NEW), function(NEW))


def branch(x):
    if x.sum() > 0:
        return x
    return -x


FOLLOWED = {
    "size": lambda x: x.view(x.size(0), -1),
    "shape": lambda x: x.reshape(*x.shape[:-1], 2, x.shape[-1] // 2).expand(x.shape[0], -1, -1),
    "zeros": lambda x: torch.zeros(x.shape) + torch.arange(x.shape[0])[:, None],
    "numel": lambda x: x.sum() / x.numel(),
    "float on the left": lambda x: 1.0 / x.size(0) * x,
    "slice": lambda x: x[: x.size(0) - 1],
    "item": lambda x: x * (x.max().item() + 1),
    "returned": lambda x: (x + 1, x.size(0) * 2),
    "guard that holds": lambda x: x + 1 if x.size(0) > 1 and isinstance(x.size(0), int) else x,
}
PINNED = {
    "branch": branch,
    "guard that fails": lambda x: x + 1 if x.size(0) < 4 else x,
    "range": lambda x: sum(x[i] for i in range(x.size(0))),
    "len": lambda x: x / len(x),
    "iteration": lambda x: sum(row for row in x),
    "math": lambda x: x * math.sqrt(x.size(0)),
    "list": lambda x: torch.cat([x] * x.size(0)),
    "tolist": lambda x: torch.tensor(x.tolist()),
    "numpy": lambda x: torch.from_numpy(x.numpy() * 2),
    "nbytes": lambda x: x * x.nbytes,
    "format": lambda x: x * float(f"{x.sum():.2f}"),
    "numpy function": lambda x: x * float(np.sqrt(x.shape[0])),
    # The compiler's first use turns the default for `validate_args` off.
    "distribution": lambda x: torch.distributions.Categorical(None, x, True).entropy(),
    "vmap": lambda x: torch.vmap(torch.sum)(x),
    "dict key": lambda x: x * {3: 1, 5: 2}[x.size(0)],
}
OLD, NEW = torch.ones(3, 4), -torch.arange(20.0).view(5, 4)


@pytest.mark.parametrize("name", FOLLOWED)
def test_sizes_are_followed_with_the_flag_and_pinned_without(name):
    function = FOLLOWED[name]
    t = tracelab.trace(function, OLD, symbolic=True)
    torch.testing.assert_close(t.output, function(OLD), rtol=0, atol=0)
    for again in (t, t.to_fx(), tracelab.trace(function, OLD)):
        torch.testing.assert_close(again(NEW), function(NEW), rtol=0, atol=0)
    with refused("symbolic=True"):
        frozen(function, OLD)(NEW)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("name", PINNED)
def test_what_escapes_to_python_pins_the_trace(name, symbolic):
    t = tracelab.trace(PINNED[name], OLD, symbolic=symbolic)
    assert torch.equal(t.output, PINNED[name](OLD))
    with refused(""):
        t.to_fx()(NEW)


def test_shape_arithmetic_inside_torch_is_followed_or_pinned():
    """Which of the two it is depends on the version of torch."""

    def function(x):
        return x.expand(torch.broadcast_shapes(x.shape, (1, 1, 1)))

    t = tracelab.trace(function, OLD, symbolic=True)
    assert torch.equal(t.output, function(OLD))
    try:
        assert torch.equal(t.to_fx()(NEW), function(NEW))
    except ReplayError as error:
        assert "recorded ops depend on" in str(error)


def test_a_symbol_that_outlives_its_trace_acts_as_a_number():
    kept = []
    tracelab.trace(lambda x: kept.append(x.size(0)), OLD, symbolic=True)
    assert kept[0] + 1 == 4 and list(range(kept[0])) == [0, 1, 2]
    assert torch.equal(OLD.view(-1, kept[0]) * kept[0], OLD.view(-1, 3) * 3)
    assert torch.zeros(kept[0]).shape == (3,)
    if torch.__version__ < "2.7":  # Its arange does not ask the argument what it is.
        with pytest.raises(TypeError, match="must be Number"):
            torch.arange(kept[0])
    else:
        assert torch.arange(kept[0]).shape == (3,)


def test_a_tensor_as_a_fill_value_is_dataflow():
    t = tracelab.trace(lambda x: torch.full((3, 4), x), torch.tensor(2.0))
    assert t.ops[0].inputs == t.inputs
    assert torch.equal(t.to_fx()(torch.tensor(5.0)), torch.full((3, 4), 5.0))


def test_what_the_trace_cannot_tell_apart_is_pinned():
    with pytest.raises(ReplayError, match="a and b were one tensor"):
        frozen(lambda a, b: a - b, (OLD, OLD))(OLD, OLD * 2)
    with refused("returned its input"):
        frozen(lambda x: (x.float(), x + 1), OLD)(OLD.double())


def rewrite_array(x):
    array = np.ones(4, dtype="float32")
    first = torch.tensor(array)
    array[0] = 2
    return x * first


def test_numbers_that_the_records_do_not_hold():
    with refused("generator of its own"):
        frozen(lambda x: torch.rand(4, generator=torch.Generator()) + x, OLD)
    with refused("NumPy array"):
        frozen(rewrite_array, OLD)


def test_a_hook_on_a_tensor_is_run_if_it_only_looks():
    def program(x, hook):
        y = x * 2
        y.register_hook(hook)
        return y.sum()

    x, seen = OLD.clone().requires_grad_(), []
    for hook, cause in [(lambda g: seen.append(g), None), (torch.neg, "changes a gradient")]:
        loss = frozen(program, (x, hook), backward=False)(x)
        with refused(cause) if cause else contextlib.nullcontext():
            loss.backward()
    assert len(seen) == 1 and x.grad.eq(2).all()
    with refused("hook on an input"):
        frozen(lambda x: x.register_hook(torch.neg) and x * 2, x)(x)


def test_a_modules_backward_hook_allows_only_the_forward_pass():
    model, x = nn.Linear(4, 4), NEW.clone().requires_grad_()
    model.register_full_backward_hook(lambda m, given, _: (-given[0],))
    result = frozen(model, x)(x)
    assert torch.equal(result, model(x))
    with refused("has a backward hook"):
        result.sum().backward()


def test_a_copy_with_other_strides_is_refused_only_where_they_matter():
    def masked(x):
        return x.contiguous() + F.dropout(x)

    def flat(x):
        return F.dropout(x.contiguous().view(-1), training=False) * 2

    other = NEW.T.contiguous().T
    assert torch.equal(frozen(flat, OLD)(other), flat(other))
    with refused("returned its input"):
        frozen(masked, OLD)(other)


def test_a_frozen_script_module():
    with torch.jit.optimized_execution(True):
        frozen = torch.jit.freeze(torch.jit.script(Scripted().eval()))
    assert torch.equal(tracelab.trace(frozen, OLD)(NEW), frozen(NEW))


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(4, 4), nn.ReLU())

    def forward(self, x):
        return self.inner(x) * 2 + x


@pytest.mark.parametrize("reload", [False, True])
def test_torchscript_opens_into_its_ops(reload, tmp_path):
    script = torch.jit.script(Scripted())
    if reload:
        torch.jit.save(script, buffer := io.BytesIO())
        script = torch.jit.load(io.BytesIO(buffer.getvalue()))
    model, x = nn.Sequential(nn.Tanh(), script), torch.randn(3, 4, requires_grad=True)
    t = tracelab.trace(model, x)
    assert [(op.name, op.module) for op in t.ops] == [
        *[("tanh", "0"), ("linear", "1.inner.0"), ("relu", "1.inner.1")],
        *[("mul", "1"), ("add", "1"), ("script", "1")],
    ]
    assert t.ops[-2].source.text == "self.inner(x) * 2 + x"
    assert [value.producer for value in t.ops[-2].inputs] == [t.ops[-3], t.ops[0]]
    assert t["1"].outputs[0].producer is t.ops[-1]
    assert t["1.inner.0"].type == "Linear" and t.ops[1].outputs[0].shape is None
    t.output.sum().backward()
    assert torch.equal(t["0"].grad_input[0].tensor, x.grad)
    assert t["1"].grad_output[0].stats.mean == 1 and t["1"].grad_input[0].stats.norm > 0
    assert torch.equal(t(x * 2), model(x * 2)) and torch.equal(t.to_fx()(x * 2), model(x * 2))
    assert str(tracelab.load(t.save(tmp_path / "script"))) == str(t)
    t.check()


@pytest.mark.parametrize("wrap", [torch.clone, nn.Parameter])
def test_weights_that_are_lent_to_a_module(wrap):
    layer, x = nn.Linear(4, 4), torch.randn(3, 4)
    lent = {name: wrap(each.detach() * 2) for name, each in layer.named_parameters()}

    def run(x):
        return layer(torch.func.functional_call(layer, lent, x))

    assert_bit_equal(frozen(run, x)(x), run(x))


class Remembering(nn.Module):
    def __init__(self, renew):
        super().__init__()
        self.renew = renew
        self.register_buffer("memory", torch.ones(4))

    def forward(self, x):
        result = x * self.memory
        self.memory = self.renew(self.memory, x)
        return result


def test_a_buffer_that_is_assigned_anew():
    x = torch.randn(4)
    with refused("assigned a new tensor to memory"):
        frozen(Remembering(lambda memory, x: memory + 1), x)
    with pytest.raises(ReplayError, match="assigned a new tensor to memory"):
        frozen(Remembering(lambda memory, x: x), x)
    model = Remembering(lambda memory, x: memory.detach())
    assert_bit_equal(frozen(model, x)(x), model(x))


class FirstUse(nn.Module):
    """It makes its state at its first call: a table to write into, or a tensor beside a counter."""

    def __init__(self, has_table):
        super().__init__()
        self.has_table, self.state = has_table, types.SimpleNamespace(seen=None)
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        state = self.state
        if self.has_table:
            state.seen = torch.zeros(4) if state.seen is None else state.seen
            return state.seen.add_(x) * 2
        state.seen = x * 1 if state.seen is None else state.seen + x
        return state.seen / self.count.add_(1)


@pytest.mark.parametrize("keep", ["auto", "shapes"])
@pytest.mark.parametrize("has_table", [False, True])
def test_state_that_the_code_makes_at_its_first_call(has_table, keep):
    x, model, twin = torch.randn(4), FirstUse(has_table), FirstUse(has_table)
    with refused("keeps it for the next call"):
        frozen(model, x, keep=keep)
    if has_table:
        program, _ = frozen(model, x, keep=keep), (twin(x), twin(x))
        assert_bit_equal([program(-x), program(x * 3)], [twin(-x), twin(x * 3)])


def test_a_table_that_the_code_fills_and_returns_is_no_state():
    def fill(x):
        table = torch.zeros(2, 4)
        table[0] = x.sum(0)
        return table

    assert torch.equal(frozen(fill, OLD)(NEW), fill(NEW))


def test_a_static_cache_is_refused_while_it_is_empty_and_then_is_shared():
    from transformers import StaticCache

    model, ids = ports.llama(), torch.randint(97, (5, 1, 1))
    cache, twin = (StaticCache(model.config, max_cache_len=8) for _ in range(2))

    def step(token, cache=cache):
        return model(token, past_key_values=cache).logits

    with torch.no_grad():
        with pytest.raises(ReplayError, match="keeps it for the next call"):
            frozen(step, ids[0])
        program = frozen(step, ids[1])
        expected = [step(token, twin) for token in ids]
        assert_bit_equal([program(token) for token in ids[2:]], expected[2:])
