"""Each local rule, applied to the kept tensors, gives autograd's gradients."""

import pytest
import torch
from torch.nn import functional as F

import tracelab
from tracelab.facts.worked_rules import agrees_with_autograd, work_out
from tracelab.ops.derivatives import rule_for
from tracelab.storage.view.numbers import rule_view

CLASSES = torch.tensor([2, 0, 1])
HIDDEN = torch.ones(3, 4).triu(2).bool()
SEEN = ~HIDDEN
attend = F.scaled_dot_product_attention
QKV = [(2, 3, 5), (2, 4, 5), (2, 4, 6)]
PAIRS = [((), ()), ((3, 4), (3, 4)), ((3, 1), (4,))]
CASES = [
    *(
        (f, shapes)
        for f in (torch.add, torch.sub, torch.mul, torch.div, torch.pow)
        for shapes in PAIRS
    ),
    *(
        (f, [(3, 4)])
        for f in (torch.relu, torch.tanh, torch.sigmoid, torch.exp, torch.log, torch.neg)
    ),
    *((torch.matmul, [a, b]) for a in [(4,), (3, 4), (2, 3, 4)] for b in [(4,), (4, 5), (2, 4, 5)]),
    *((F.linear, [x, (5, 4), (5,)]) for x in [(4,), (3, 4), (2, 3, 4)]),
    (F.linear, [(3, 4), (5, 4)]),
    (lambda x: 1 / x, [(3,)]),
    (lambda x: x**3, [(3,)]),
    (lambda x: 2 - x, [(3,)]),
    (lambda x: 2 / x, [(3,)]),
    (lambda x: 2**x, [(3,)]),
    (lambda a, b: torch.matmul(other=b, input=a), [(3, 4), (4, 5)]),
    *((f, [(3,)]) for f in (torch.sqrt, torch.square, torch.abs, torch.sin, torch.cos)),
    *(
        (lambda x, y, r=r: F.mse_loss(x, y, reduction=r), [(3, 4), (3, 4)])
        for r in ("mean", "sum", "none")
    ),
    (lambda x: x.masked_fill(HIDDEN, -1e9), [(2, 3, 4)]),
    (lambda x, c: torch.masked_fill(x, HIDDEN, c), [(4,), ()]),
    (lambda a, b: torch.where(HIDDEN, a, b), [(3, 4), (4,)]),
    (lambda a, b: a.where(HIDDEN, b), [(3, 4), (4,)]),
    (lambda x: torch.where(HIDDEN, -torch.inf, x), [(3, 4)]),
    (attend, QKV),
    (attend, [*QKV, (3, 4)]),
    (lambda *qkv: attend(*qkv, is_causal=True, scale=2), QKV),
    (lambda *qkv: attend(*qkv, attn_mask=SEEN), QKV),
    (lambda x: x.sum(), [(3, 4)]),
    (lambda x: x.sum(0), [(3, 4)]),
    (lambda x: x.mean(), [(3, 4)]),
    (lambda x: x.mean(dim=(0, -1), keepdim=True), [(2, 3, 4)]),
    (lambda x: x.softmax(0), [(3, 4)]),
    (lambda x: F.softmax(x, dim=-1), [(3, 4)]),
    *(
        (lambda x, r=r: F.cross_entropy(x, CLASSES, reduction=r), [(3, 4)])
        for r in ("mean", "sum", "none")
    ),
]


@pytest.mark.parametrize(("function", "shapes"), CASES)
def test_rule(function, shapes):
    offset = -0.5 if function is torch.relu else 0.5
    inputs = [(torch.rand(shape) + offset).requires_grad_() for shape in shapes]
    t = tracelab.trace(lambda *inputs: function(*inputs), inputs, backward=False)
    expected = torch.autograd.grad(t.output, inputs, torch.randn_like(t.output))
    (op,) = t._run.ops
    worked = work_out(t._run, op, rule_for(op))
    torch.testing.assert_close(tuple(worked.gradients.values()), expected)
    assert agrees_with_autograd(t._run, op, rule_for(op), worked)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.add(x, x, alpha=2),
        lambda x: attend(x, x, x, dropout_p=0.5),
        lambda x: attend(x.expand(4, 3, 4), *[x.expand(2, 3, 4)] * 2, enable_gqa=True),
        lambda x: F.cross_entropy(x, CLASSES, label_smoothing=0.1),
        lambda x: F.cross_entropy(x, torch.tensor([2, -100, 1])),
    ],
)
def test_no_rule_is_shown_where_options_change_it(function):
    t = tracelab.trace(function, torch.rand(3, 4, requires_grad=True))
    assert rule_for(t._run.ops[-1]) is None


@pytest.mark.parametrize(
    ("function", "is_shown"),
    [
        (lambda x: x ** torch.arange(3), False),  # At 0 the formula gives NaN, and autograd 1.
        (lambda x: x * x, True),
        (lambda x: x.exp() + x, True),  # The op's share is not the whole gradient of x.
    ],
)
def test_a_worked_rule_is_shown_only_if_autograd_agrees(tmp_path, function, is_shown):
    t = tracelab.trace(function, torch.zeros(3, requires_grad=True))
    for run in (t._run, tracelab.load(t.save(tmp_path / "run"))._run):
        view = rule_view(run, run.ops[-1], with_numbers=True)
        assert view.results if is_shown else view is None


def test_a_rule_has_the_users_names_and_tells_namesakes_apart():
    def function(x, g):
        old = x
        x = x.exp()
        y = old * x
        return (y * y / -2 + g).sum()

    run = tracelab.trace(function, [torch.rand(3, requires_grad=True) for _ in "xg"])._run
    assert [rule_view(run, op, with_numbers=True).symbols for op in run.ops[:5]] == [
        {"x": "x", "y": "x′", "g": "g"},
        {"u": "x", "v": "x′", "y": "y", "g": "g"},
        {"u": "y", "v": "y", "y": "output", "g": "g"},
        {"u": "input", "v": "-2", "y": "output", "g": "g"},
        {"u": "input0", "v": "g", "y": "output", "g": "g′"},
    ]


def test_no_text_from_a_file_gets_into_a_formula():
    run = tracelab.trace(lambda x: x.softmax(0).sum(0), torch.rand(3, requires_grad=True))._run
    for op in run.ops:
        assert rule_for(op)
        op.args = (op.args[0], "print(1)")
        assert rule_for(op) is None
