"""A value is what it was, or None, however its memory is written to during or after the trace."""

import ctypes
import random
import re
from contextlib import nullcontext

import pytest
import torch
from oracle import assert_bit_equal
from torch import nn
from torch.ao.quantization import FusedMovingAvgObsFakeQuantize
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.dlpack import from_dlpack, to_dlpack

import tracelab
from tracelab.tensors import seals


def poke(address):
    """What a Triton kernel does."""
    ctypes.c_float.from_address(address).value += 1


def hidden_poke(x):
    """What a C++ extension does."""
    with torch._C.DisableTorchFunction():
        poke(x.data_ptr())


@torch.library.custom_op("test_writes::honest", mutates_args=["target"])
def honest(source: torch.Tensor, target: torch.Tensor) -> None:
    hidden_poke(target)


@torch.library.custom_op("test_writes::lying", mutates_args=[])
def lying(target: torch.Tensor) -> torch.Tensor:
    hidden_poke(target)
    return torch.zeros(())


def in_python(target):
    """A library's own function, which a mode sees as a whole."""
    if torch.overrides.has_torch_function([target]):
        return torch.overrides.handle_torch_function(in_python, [target], target)
    target.data[0] += 1


class Runs(torch.autograd.Function):
    @staticmethod
    def forward(ctx, action, *tensors):
        action()
        return torch.zeros(())


def through_storage(storage):
    torch.empty(0).set_(storage)[0] += 1


def fused_step(x):
    options = {"weight_decay": 0.0, "momentum": 0.5, "lr": 0.1, "dampening": 0.0}
    flags = {"nesterov": False, "maximize": False, "is_first_step": False}
    torch._fused_sgd_([torch.ones_like(x)], [torch.ones_like(x)], [x], **options, **flags)


def as_statistics(function):
    def write(x):
        function(torch.ones(2, x.shape[1]) * torch.tensor([[1.0], [5.0]]), x[0], x[1])

    return write


def as_sparse(x):
    places = torch.arange(x.shape[1])[None]
    torch.sparse_coo_tensor(places, x[0], x[0].shape, is_coalesced=True).neg_()


def unseen(x):
    with torch._C.DisableTorchFunction():
        x.add_(1)


WRITES = {
    "method": lambda x: x.add_(1),
    "item": lambda x: x.__setitem__((1, 1), 7.5),
    "view": lambda x: x.t()[1].neg_(),
    "out": lambda x: torch.mul(x, 2, out=x),
    "two outs": lambda x: torch.sort(x + 0, out=(x, torch.empty(x.shape, dtype=torch.long))),
    "overload": lambda x: torch.ops.aten.mul.out(x, x, out=x),
    "packet": lambda x: torch.ops.aten.sort(
        -x, 0, values=x, indices=torch.empty(x.shape, dtype=torch.long)
    ),
    "inplace": lambda x: nn.functional.relu(x, inplace=True),
    "init": lambda x: nn.init.constant_(x[2], 3.0),
    "foreach": lambda x: torch._foreach_mul_([torch.ones(1), x], 3),
    "fused": fused_step,
    "amp": lambda x: torch._amp_foreach_non_finite_check_and_unscale_(
        [torch.tensor([torch.inf])], x[0, :1], torch.ones(1)
    ),
    "statistics": as_statistics(
        lambda batch, mean, var: torch.batch_norm_update_stats(batch, mean, var, 0.5)
    ),
    "batch norm": as_statistics(
        lambda batch, mean, var: nn.functional.batch_norm(batch, mean, var, training=True)
    ),
    "data": lambda x: x.data[3].zero_(),
    "numpy": lambda x: x.detach().numpy().__setitem__(2, 9),
    "dlpack": lambda x: torch.from_dlpack(x.detach()).mul_(-2),
    "storage": lambda x: poke(x.untyped_storage().data_ptr()),
    "pointer": lambda x: poke(x.data_ptr()),
    "custom op": lambda x: honest(torch.ones(1), x),
    "lying op": lying,
    "python": in_python,
    "function": lambda x: Runs.apply(lambda: hidden_poke(x), x),
    "closure": lambda x: Runs.apply(lambda: x.data.mul_(5)),
    "subclass": lambda x: TwoTensor(x, torch.ones_like(x)).add_(2),
    "sparse": as_sparse,
    "parameter": lambda x: nn.Parameter(x, requires_grad=False).data.sub_(4),
    "unseen": unseen,
}


def in_a_grad(x):
    owner = torch.zeros_like(x, requires_grad=True)
    owner.grad = x.detach()
    return lambda: owner.grad.data[0].add_(1)


def saved_by_autograd(x):
    product = torch.ones_like(x, requires_grad=True) * x.detach()
    return lambda: product.grad_fn._saved_other.data[0].add_(1)


def holding(take, write):
    def hold(x):
        held = take(x)
        return lambda: write(held)

    return hold


# Each keeps a way to write to a tensor after the trace, and does not keep the tensor.
HOLDS = [
    holding(lambda x: x[1:], lambda view: view.data.neg_()),
    holding(lambda x: x.data, lambda alias: alias[0].add_(1)),
    holding(lambda x: x.detach().numpy()[1], lambda array: array.fill(3)),
    holding(torch.Tensor.untyped_storage, through_storage),
    holding(nn.Parameter, lambda alias: alias.data[0].add_(1)),
    holding(lambda x: to_dlpack(x.detach()), lambda capsule: from_dlpack(capsule).add_(1)),
    in_a_grad,
    saved_by_autograd,
]


class Program:
    """Makes tensors, writes to them and looks at them. A look is the op `neg`, with a clone."""

    def __init__(self, seed, writes):
        self.rng, self.writes = random.Random(seed), writes
        torch.manual_seed(seed)
        size = (6, 140)[seed % 2]
        self.outside = [torch.rand(size, size), nn.Parameter(torch.rand(size, size), False)]
        self.later = []

    def run(self, look):
        rng, pool = self.rng, list(self.outside)
        pool += [pool[0] + 1, pool[1] * 2]
        for write in [None, *self.writes]:
            for x in pool if write else ():
                if rng.random() < 0.7 or len(self.writes) == 1:
                    write(x)
            pool[-1] = pool[-1] + 1 if rng.random() < 0.3 else pool[-1]
            for x in pool:
                look(rng.choice([x, x, x.t(), x[:2]]) if rng.random() < 0.3 else x)
        self.later = [rng.choice(HOLDS)(x) for x in pool[2:]]
        self.later += [lambda x=x: rng.choice(self.writes)(x) for x in self.outside]


def check(seed, writes, keep="auto"):
    """Returns the share of the values that kept their tensor."""
    expected, twin, program = [], Program(seed, writes), Program(seed, writes)
    twin.run(lambda x: expected.append(x.detach().clone()))
    t = tracelab.trace(program.run, (torch.signbit,), keep=keep, backward=False)
    assert_bit_equal(program.outside, twin.outside)
    for write in program.later:
        write()
    values = [op.inputs[0] for op in t.ops if op.name == "signbit"]
    for value, then in zip(values, expected, strict=True):
        assert_old_or_none(value, then)
    return sum(value.tensor is not None for value in values) / len(values)


def assert_old_or_none(value, then):
    if (tensor := value.tensor) is not None:
        assert_bit_equal(tensor, then)
    if stats := value.stats:
        finite = then[then.isfinite()].double()
        assert (stats.min, stats.max, stats.zeros) == (
            finite.min(),
            finite.max(),
            (then == 0).sum(),
        )
        assert stats.mean == pytest.approx(finite.mean().item(), abs=1e-6 * stats.norm)


@pytest.mark.parametrize("kind", WRITES)
def test_each_kind_of_write(kind):
    # A write that comes with no notice at all may cost the value before it.
    assert check(0, [WRITES[kind]]) >= (0.5 if kind == "unseen" else 1)
    assert check(1, [WRITES[kind]]) >= 0.25


@pytest.mark.parametrize("seed", range(24))
def test_random_programs(seed):
    writes = random.Random(seed).choices(list(WRITES.values()), k=6)
    keep = ("auto", "all", "stats")[seed % 3]
    assert check(seed, writes, keep) >= (0 if keep == "stats" else 0.4)


@pytest.mark.parametrize("size", [4, 200])
@pytest.mark.parametrize("hold", HOLDS)
def test_a_write_after_the_trace_through_what_holds_no_tensor(hold, size):
    t = tracelab.trace(lambda: hold(torch.ones(size, size)), backward=False)
    value = t.ops[0].outputs[0]
    assert value.tensor.equal(torch.ones(size, size))
    t.output()
    assert_old_or_none(value, torch.ones(size, size))


def test_a_write_after_the_recording_has_reached_its_limit():
    tracelab.settings.max_ops = 1
    with tracelab.record() as t:
        torch.ones(2).data.zero_()
    assert t.ops[0].outputs[0].tensor.tolist() == [1, 1]


def test_a_custom_backward_that_reuses_what_it_saved():
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(result := x.exp())
            return result

        @staticmethod
        def backward(ctx, grad):
            return ctx.saved_tensors[0].data.mul_(grad)

    x = torch.ones(3, requires_grad=True)
    with tracelab.record() as t:
        (Exp.apply(x) * 2).sum().backward()
    assert t.ops[0].outputs[0].tensor.equal(x.exp())


@pytest.mark.parametrize("size", [4, 200])
def test_a_gradient_that_the_user_handed_in(size):
    first = torch.ones(size, size)
    t = tracelab.trace(torch.sin, torch.ones(size, size, requires_grad=True), backward=False)
    t.output.backward(first)
    first.data[0] = 5
    assert_old_or_none(t.ops[0].outputs[0].grad, torch.ones(size, size))


def test_an_ablated_neuron_is_not_shown_in_an_earlier_trace_and_a_diff_names_it():
    layer, x = nn.Linear(256, 256), torch.ones(256)
    first = tracelab.trace(layer, x)
    layer.weight.data[7] = 0
    assert "weight" in str(first.diff(tracelab.trace(layer, x)))
    weight = first[""].parameters["weight"]
    assert weight.tensor is None and weight.stats is None


def test_an_embedding_after_a_fused_step_and_a_cleared_gradient():
    table = nn.Embedding(10_000, 64)
    with tracelab.record() as t:
        table(torch.arange(1, 8)).sum().backward()
    weight, norm = t[""].parameters["weight"], table.weight.grad.norm().item()
    assert weight.grad.tensor.equal(table.weight.grad) and weight.tensor.equal(table.weight)
    torch.optim.Adam(table.parameters(), fused=True).step()
    table.weight.grad.data.zero_()
    assert weight.tensor is None and weight.grad.tensor is None
    assert weight.grad.stats.norm == pytest.approx(norm)


def test_the_state_of_a_fused_optimizer():
    model, states = nn.Linear(4, 4), []
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    with tracelab.record() as t:
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
            states.append(optimizer.state[model.weight]["exp_avg"].clone())
    steps = [op for op in t.ops if op.name.startswith("_fused")]
    assert_bit_equal([op.args[2][0].tensor for op in steps[1:]], states[:2])
    assert t.findings == []


def test_the_flag_that_a_scaler_reads():
    model = nn.Linear(4, 4)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu")
    with tracelab.record() as t:
        scaler.scale(model(torch.randn(8, 4)).square().mean() * 1e37).backward()
        scaler.step(optimizer)
    assert t.steps[0].updates[0].skipped
    assert [op for op in t.ops if op.name == "item"][-1].inputs[0].tensor == 1


def test_the_scale_of_a_fused_quantiser():
    quantiser = FusedMovingAvgObsFakeQuantize()
    quantiser(torch.linspace(-1, 1, 9))
    before = quantiser.scale.clone()
    with tracelab.record() as t:
        quantiser.scale * 1
        quantiser(torch.linspace(-100, 100, 9))
        quantiser.scale * 1
    assert_bit_equal([t.ops[at].inputs[0].tensor for at in (0, -1)], [before, quantiser.scale])


class Quantised(torch.Tensor):
    """A weight of int8 that, like torchao's, runs only the few ops that a model needs."""

    def __new__(cls, codes):
        tensor = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)
        tensor.codes = codes
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func is torch.ops.aten.detach.default:
            return cls(args[0].codes)
        if func is torch.ops.aten.mm.default:
            return args[0] @ args[1].codes.float()
        raise NotImplementedError(func)


@pytest.mark.parametrize("size", [8, 200])
def test_a_frozen_quantised_weight_in_an_optimizer(size):
    model = nn.Linear(size, 1)
    model.frozen = nn.Parameter(Quantised(torch.ones(size, size, dtype=torch.int8)), False)
    optimizer = torch.optim.AdamW(model.parameters())
    with tracelab.record() as t:
        model(torch.randn(4, size).mm(model.frozen) / size).square().mean().backward()
        optimizer.step()
    assert not t.steps[0].updates[0].skipped and all(f.severity == "note" for f in t.findings)
    frozen = next(op for op in t.ops if op.name == "mm").inputs[1]
    assert frozen._record.tensor.codes is model.frozen.codes and frozen.tensor is None
    model.frozen.codes[3, 3] = 0
    assert frozen._record.tensor is None


def test_a_write_to_what_a_subclass_holds_makes_a_new_version():
    pair = TwoTensor(inner := torch.ones(2), torch.ones(2))
    with tracelab.record() as t:
        pair * 1
        inner.add_(1)
        pair * 1
    assert [t.ops[at].inputs[0].tensor.a.tolist() for at in (0, -1)] == [[1, 1], [2, 2]]


def test_a_weight_is_read_once_to_trace_and_once_to_save(monkeypatch, tmp_path):
    layer, sizes, checksum = nn.Linear(200, 200), [], seals.checksum
    monkeypatch.setattr(seals, "checksum", lambda x: sizes.append(x.numel()) or checksum(x))
    x = torch.ones(200)
    t = tracelab.trace(lambda: [x @ layer.weight.T for _ in range(5)], backward=False)
    assert sizes == [40_000]
    t.save(tmp_path / "run")
    assert sizes == [40_000] * 2


def sums_after_writes(seed, x):
    """Views and their base are used in any order, so that many gradients meet at the base."""
    rng, base = random.Random(seed), x * 2
    views = [base, base.view(-1, 2, 2), base.t(), base[8:], base[:, 1:].t()]
    through = nn.Identity()
    total = torch.zeros(())
    for _ in range(14):
        a, b = rng.choice(views), rng.choice(views)
        match rng.randrange(8):
            case 0:
                a[0] = 0.5
            case 1:
                a[1:].add_(x[0, 0] * 0.1)
            case 2:
                through(a), a.detach(), a > 0, total.type_as(a)
            case 3:
                rng.choice([torch.sum, repr])(a)  # No gradient comes back this way.
            case 4:
                total = total + torch.cat([a.flatten(), b.flatten()]).sin().sum()
            case _:
                total = total + (a * rng.random()).sin().sum()
    return total, views


def with_last_uses(total, views):
    return sum(((view * 0.3).cos().sum() for view in views), total)


@pytest.mark.parametrize("seed", range(40))
def test_gradients_are_summed_in_the_same_order_after_writes_through_views(seed):
    x, grads = torch.randn(64, 4, requires_grad=True), []
    for context in (nullcontext, tracelab.record):
        with context():
            total, views = sums_after_writes(seed, x)
        grads += torch.autograd.grad(with_last_uses(total, views), x)
    assert_bit_equal(*grads)


@pytest.mark.parametrize("seed", range(8))
def test_a_watch_sums_them_in_the_same_order_too(seed):
    runs = {False: [], True: []}
    for is_watched, grads in runs.items():
        torch.manual_seed(0)
        model = nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)
        with tracelab.watch(model, every=2) if is_watched else nullcontext():
            for _ in range(3):
                optimizer.zero_grad()
                with_last_uses(*sums_after_writes(seed, model(torch.randn(64, 4)))).backward()
                optimizer.step()
                grads.append(model.weight.grad)
    assert_bit_equal(*runs.values())


class Log(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        # Autograd itself copies a gradient into `.grad` if anybody else holds it.
        is_accumulating = type(torch._C._current_autograd_node()).__name__ == "AccumulateGrad"
        if not is_accumulating or not re.search("detach|new_empty_strided|copy_", str(func)):
            self.ops.append(str(func))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("keep", ["auto", "stats"])
@pytest.mark.parametrize("width", [4, 600])
def test_a_dispatch_mode_sees_none_of_tracelabs_own_work(width, keep):
    def step(model, x):
        hidden = model(x)
        hidden.view(-1)[0] = 0
        lying(hidden.detach())
        (hidden + model[0](x)).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        torch.optim.Adam(model.parameters()).step()

    logs = []
    for context in (nullcontext, lambda: tracelab.record(keep=keep)):
        model = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width))
        x = torch.randn(3, width)
        with Log() as log, context() as t:
            step(model, x)
        with log:
            t and (str(t), t.ops[0].outputs[0].tensor, t.ops[0].outputs[0].stats)
        logs.append(log.ops)
    assert logs[1] == logs[0]


@pytest.mark.parametrize("size", [3, 2**15])
@pytest.mark.parametrize("indices", [[0, 2**20], [2**20, 0]])
def test_what_an_op_wrote_before_it_raised_shows_in_later_ops(size, indices):
    def function():
        x = torch.ones(size) * 2
        part = x[:2]
        with pytest.raises(IndexError):
            x[torch.tensor(indices)] = 5.0
        return part.neg(), x.neg()

    t = tracelab.trace(function)
    assert_bit_equal([-op.inputs[0].tensor for op in t.ops[-2:]], function())
    assert t.ops[1].outputs[0].tensor.eq(2).all()
    assert ("partial setitem" in [op.name for op in t.ops]) == bool(t.output[0][0] == -5)


@pytest.mark.parametrize("size", [6, 140])
@pytest.mark.parametrize("kind", ["method", "fused", "data", "numpy", "pointer", "parameter"])
def test_a_write_in_a_backward_hook(kind, size):
    def run(look):
        given = torch.linspace(-1, 1, size * size).view(size, size)
        held, leaf = [given + 1, outside], torch.ones(1, requires_grad=True)
        leaf.register_hook(lambda _: [WRITES[kind](each) for each in held] and None)
        for _ in range(2):
            list(map(look, held))
            (leaf * 2).backward()

    expected, outside = [], torch.ones(size, size)
    run(lambda x: expected.append(x.clone()))
    outside = torch.ones(size, size)
    t = tracelab.trace(run, (torch.signbit,))
    assert_bit_equal([op.inputs[0].tensor for op in t.ops if op.name == "signbit"], expected)


class InExtension(torch.optim.Optimizer):
    """Like apex's and DeepSpeed's, it writes with no op and no new version."""

    def step(self):
        for weight in self.param_groups[0]["params"]:
            if not self.state[weight]:
                self.state[weight]["sum"] = torch.zeros_like(weight)
            hidden_poke(weight), hidden_poke(self.state[weight]["sum"])


@pytest.mark.parametrize("size", [4, 140])
def test_an_optimizer_in_an_extension(size):
    layer, expected = nn.Linear(size, size), []
    optimizer = InExtension([layer.bias, layer.weight], {})
    with tracelab.record() as t:
        for _ in range(3):
            layer(torch.ones(size)).sum().backward()
            optimizer.step()
            for x in (layer.bias, optimizer.state[layer.weight]["sum"]):
                x.signbit()
                with torch._C.DisableTorchFunction():
                    expected.append(x.detach().clone())
    values = [op.inputs[0] for op in t.ops if op.name == "signbit"]
    assert_bit_equal([value.tensor for value in values[::2]], expected[::2])
    for value, then in zip(values, expected, strict=True):
        assert_old_or_none(value, then)
    for op in (op for op in t.ops if op.name == "zeros_like"):
        assert_old_or_none(op.outputs[0], torch.zeros(op.outputs[0].shape))


def test_an_op_that_writes_to_many_arguments_lists_them_in_their_order():
    weight, grad, mean, square = (torch.full((2,), float(n)) for n in range(1, 5))
    options = {"lr": 0.0, "beta1": 1.0 - 1e-9, "beta2": 1.0 - 1e-9, "weight_decay": 0.0, "eps": 1.0}
    with tracelab.record() as t:
        lists = [weight], [grad], [mean], [square], [], [torch.ones(())]
        torch._fused_adamw_(*lists, **options, amsgrad=False, maximize=False)
    assert [value.tensor[0].item() for value in t.ops[-1].outputs] == pytest.approx([1, 2, 3, 4])
