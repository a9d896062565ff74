"""The advice is good: once a fix is applied, the finding goes and the program comes right.

An oracle says in plain PyTorch what a program is meant to do. It gets a `Side`, which ran without
tracelab, and it must be false for the faulty side and true for the mended one.
"""

import ast
import re
import runpy
from contextlib import nullcontext, suppress
from pathlib import Path
from textwrap import dedent
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

DOCS = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "docs" / "examples.py")))


class Side:
    """The variables that one side of an example leaves, as attributes.

    `result` is the value of its last line, and `error` is what it raised. `changes` replace
    variables of the setup.
    """

    def __init__(self, text, **changes):
        self.text, self.result, self.error = text, None, None
        variables, tree = {}, ast.parse(text)
        exec(DOCS.SETUP, variables)
        variables |= {"tracelab": mock.MagicMock(watch=lambda *_, **__: nullcontext()), **changes}
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        try:
            exec(compile(tree, "example", "exec"), variables)
            self.result = last and eval(ast.unparse(last), variables)
        except RuntimeError as error:
            self.error = error
        vars(self).update(variables)

    def again(self, **changes):
        return Side(self.text, **changes)


def fresh():
    """The setup, before any example has changed it."""
    return Side("")


def compiles_once(s):
    with torch._dynamo.config.patch(error_on_recompile=True):
        return s.again().error is None


def close(a, b):
    return a.shape == b.shape and torch.allclose(a, b, atol=1e-5)


def calls_in(step, name):
    with torch.profiler.profile() as watched:
        step()
    return sum(event.name() == name for event in watched.profiler.kineto_results.events())


def all_close(firsts, seconds):
    return all(close(a, b) for a, b in zip(firsts, seconds, strict=True))


def ends(s):
    return s.error is None


def has_finite_gradients(s):
    return all(weight.grad.isfinite().all() for weight in s.model.parameters())


def has_the_first_weights(s):
    return all_close(s.model.parameters(), fresh().model.parameters())


def moves_every_weight(s):
    return not any(map(torch.equal, s.model.parameters(), fresh().model.parameters()))


def learns(s):
    return F.cross_entropy(s.model(s.x), s.y) < F.cross_entropy(fresh().model(s.x), s.y) - 1e-4


def has_gradients_of(s, loss_of):
    """Whether `.grad` holds the gradients of this loss, at the weights of the setup."""
    weights = list((model := fresh().model).parameters())
    expected = torch.autograd.grad(loss_of(model), weights)
    return all_close([weight.grad for weight in s.model.parameters()], expected)


def trains_as_in_a_textbook(s, make_optimizer=lambda weights: torch.optim.Adam(weights, lr=0.01)):
    optimizer = make_optimizer((model := fresh().model).parameters())
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(model(s.x), s.y).backward()
        optimizer.step()
    return all_close(s.model.parameters(), model.parameters())


def is_cross_entropy(s):
    probabilities = s.model(s.x).softmax(1)
    return close(s.result, -probabilities[range(16), s.y].log().mean())


def restores_a_blank_model(s):
    nn.init.zeros_(s.model[0].weight)
    s.model.load_state_dict(s.saved, strict=False)
    return has_the_first_weights(s)


def steps_with_clipped_gradients(s):
    """After one step, Adam's running mean is a tenth of the gradient that it got."""
    means = [state["exp_avg"].flatten() for state in s.again(x=100 * s.x).opt.state.values()]
    return 10 * torch.cat(means).norm() < 1.001


def depends_on(result, source):
    return torch.autograd.grad(result.square().sum(), source, retain_graph=True)[0] != 0


def punishes_copying(s):
    """With these layers, each position predicts its own token."""
    return s.again(words=lambda ids: 10.0 * F.one_hot(ids, 20), head=nn.Identity()).result > 1


def keeps_the_gradient_in_scale(s):
    x = s.x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(s.deep(x), x, sent := torch.randn(16, 4))
    return 0.01 < gradient.norm() / sent.norm() < 100


def has_a_backward_pass(s):
    with suppress(AttributeError):
        s.result.sum().backward()
    return s.model[0].weight.grad is not None


def is_repeatable(s):
    return close(s.model(s.x), s.model(s.x))


def with_other_tokens(s, start):
    return s.again(ids=torch.cat([s.ids[:, :start], (s.ids[:, start:] + 1) % 20], 1))


def uses_every_weight(net, x):
    net(x).sum().backward()
    return all(weight.grad is not None for weight in net.parameters())


def decodes_as_in_one_call(s):
    s.decoder.seen = torch.empty(4, 0, 8)
    return close(torch.cat(s.result, 1), s.decoder(s.ids))


def evaluates_on_the_scale_of_training(s):
    seen, model = [], fresh().model
    model.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    s.again(model=model)
    return 0.5 < seen[1].mean() / seen[0].mean() < 2


ORACLES = {
    "exception": ends,
    "non-finite": lambda s: close(s.weights.sum(1), torch.ones(16)),
    "overwritten": ends,
    "non-finite-gradient": has_finite_gradients,
    "weights-not-loaded": restores_a_blank_model,
    "self-copy": has_the_first_weights,
    "not-optimized": moves_every_weight,
    "idle-optimizer": learns,
    "idle-weight": moves_every_weight,
    "same-draws": lambda s: not torch.equal(*s.noises[:2]),
    "dominant-sample": lambda s: s.model[2].bias.grad.abs().max() < 10,
    "target-has-gradient": lambda s: not s.goal.requires_grad,
    "frozen-weight-moves": lambda s: torch.equal(s.before, s.model[0].weight),
    "loss-unused": lambda s: all(state["step"] == 4 for state in s.opt.state.values()),
    "gradients-unused": trains_as_in_a_textbook,
    "gradients-not-cleared": trains_as_in_a_textbook,
    "accumulation": lambda s: has_gradients_of(s, lambda m: F.cross_entropy(m(s.x), s.labels)),
    "clip-order": steps_with_clipped_gradients,
    "update-too-large": learns,
    "update-too-small": learns,
    "optimizer-reset": trains_as_in_a_textbook,
    "broadcast": lambda s: s.again(model=lambda x: x.sum(1, keepdim=True)).result == 0,
    "scrambled-axes": lambda s: close(s.h[2, :, 3], s.words(s.ids[2, 3])),
    "swapped-axes": lambda s: not depends_on(s.result[..., 0], s.h)[:, 3:].any(),
    "single-element-axis": lambda s: s.is_positive.tolist() == [n > 0 for (n,) in s.score.tolist()],
    "softmax-axis": lambda s: close(s.result, F.scaled_dot_product_attention(*[s.h] * 3, scale=1)),
    "mask": lambda s: close(
        s.result, F.scaled_dot_product_attention(*[s.h] * 3, is_causal=True, scale=1)
    ),
    "double-softmax": is_cross_entropy,
    "loss-input": is_cross_entropy,
    "loss-target": lambda s: abs(s.again(model=lambda x: 50 * x[:, :3].sign()).result) < 1e-3,
    "loss-reduced": lambda s: has_gradients_of(
        s, lambda m: sum(w * F.cross_entropy(m(x), y) for w, x, y in zip(s.weights, s.x, s.y)) / 16
    ),
    "label-shift": punishes_copying,
    "labels-ignored": lambda s: depends_on(s.result, s.model[2].weight).any(),
    "end-token": lambda s: all(0 in row for row in s.labels.tolist()),
    "labels-mismatched": lambda s: has_gradients_of(s, lambda m: F.cross_entropy(m(s.x), s.y)),
    "one-class": lambda s: all(len(s.y[rows].unique()) > 1 for rows in s.order.split(8)),
    "samples-mix": lambda s: close(s.model(s.x)[:4], s.model(s.x[:4])),
    "batch-position": lambda s: close(
        s.result, s.again(ids=s.ids.flip(0), y=s.y[:4].flip(0)).result
    ),
    "future-leak": lambda s: close(s.h[:, :3], with_other_tokens(s, 3).h[:, :3]),
    "padding": lambda s: close(s.pooled[0], s.words(s.ids[0, :3]).mean(0)),
    "input-ignored": lambda s: not close(s.result, with_other_tokens(s, 0).result),
    "order-ignored": lambda s: not close(s.result, s.again(ids=s.ids.flip(1)).result),
    "state-not-passed": lambda s: not close(s.last, s.again(ids=s.ids[:, -1:]).last),
    "cache-differs": decodes_as_in_one_call,
    "input-differs": evaluates_on_the_scale_of_training,
    "dropout-in-eval": lambda s: close(s.result, s.x),
    "training-in-eval": lambda s: not is_repeatable(s),
    "inference-in-train": is_repeatable,
    "frozen-statistics": lambda s: all_close(s.frozen.buffers(), fresh().frozen.buffers()),
    "input-scale": lambda s: 0.3 < s.result.std() < 3,
    "dropped-result": lambda s: close(s.result, s.model(s.x)),
    "input-overwritten": lambda s: close(s.result - s.branch(s.words(s.ids)), s.words(s.ids)),
    "shared-layer": lambda s: len(list(s.layers.parameters())) == 6,
    "unregistered": lambda s: len(s.Net().state_dict()) == 2,
    "gradient-cut": moves_every_weight,
    "constant-term": lambda s: has_gradients_of(
        s, lambda m: F.cross_entropy(m(s.x), s.y) + sum(w.norm() ** 2 for w in m.parameters()) / 100
    ),
    "dead": lambda s: s.model[0].weight.grad.any(),
    "exploding": keeps_the_gradient_in_scale,
    "vanishing": keeps_the_gradient_in_scale,
    "unused": lambda s: uses_every_weight(s.Net(), s.x),
    "learning-rate": lambda s: s.opt.param_groups[0]["lr"] > 1e-4,
    "spike": lambda s: s.opt.state[s.model[2].bias]["exp_avg_sq"].max() < 1,
    "never-changes": moves_every_weight,
    "dying-units": lambda s: s.model[:2](s.x).any(0).sum() > 4,
    "loss-diverges": learns,
    "loss-stuck": lambda s: (s.model(s.x).argmax(1) == s.x[:, :3].argmax(1)).float().mean() > 0.8,
    "graph-kept": lambda s: not torch.as_tensor(s.total).requires_grad,
    "memory-grows": lambda s: sum(torch.as_tensor(each).nbytes for each in s.seen) < 2**20,
    "recompile": compiles_once,
    "leak": lambda s: s.scores[0].grad_fn is None,
    "slow-loader": lambda s: "sleep" not in s.batches.__code__.co_names,
    "slow-expression": lambda s: calls_in(s.step, "aten::select_backward") == 0,
    "tiny-ops": lambda s: calls_in(s.step, "aten::sum") < 10,
    "host-sync": lambda s: calls_in(s.step, "aten::item") == 1,
    "graph-break": lambda s: not torch._dynamo.explain(s.limited)(s.x).graph_break_count,
    "rerun-differs": has_the_first_weights,
    "probe": has_a_backward_pass,
}
# These are about tracelab's own work, so plain PyTorch has nothing to say of them.
NOTES = {"experiment", "fast-path", "unseen", "truncated", "empty", "check-failed", "old-model"}


def assert_mended(kind, example, oracle, folder):
    mended = DOCS.findings_of(kind, folder, False, example)
    assert not [each for each in mended if each.severity != "note" or each.kind == kind]
    if oracle:
        faulty, right = (Side(DOCS.side_of(example, is_faulty)) for is_faulty in (True, False))
        assert ends(right) and (ends(faulty) or kind in DOCS.RAISING), faulty.error or right.error
        assert not oracle(faulty), "The faulty program does what it should."
        assert oracle(right), "The mended program does not do what it should."


def without_numbers(text):
    return re.sub(r"[-+]?\d[\d.,e+-]*", "", text)


def test_every_kind_has_an_oracle():
    assert sorted([*ORACLES, *NOTES]) == sorted(DOCS.EXAMPLES)


@pytest.mark.filterwarnings("ignore:The weights have changed")
@pytest.mark.parametrize("kind", DOCS.EXAMPLES)
def test_an_example_gives_its_message_and_its_fix_works(kind, tmp_path, trimmed_heap):
    finding = DOCS.finding_of(kind, tmp_path)
    assert finding.severity == "note" or kind not in NOTES
    assert_mended(kind, DOCS.EXAMPLES[kind], ORACLES.get(kind), tmp_path)
    said, quoted = DOCS.quote(finding), DOCS.quotes_on_page().get(kind, "")
    assert without_numbers(said) == without_numbers(quoted), f"Run python docs/examples.py {kind}."


def is_finite(s):
    return s.result.isfinite().all()


def attends_causally(s):
    return close(s.result, F.scaled_dot_product_attention(s.h, s.h, s.h, is_causal=True))


# Fixes that the manual's examples do not reach: by words of the fix, its kind, an oracle, and a
# program whose mended side does just what the fix says.
FURTHER = {
    "keepdim=True": (
        "broadcast",
        lambda s: close(s.result.sum(1), torch.zeros(4)),
        """
         h = model[0](x[:4])[:, :4]
        -h - h.mean(1)
        +h - h.mean(1, keepdim=True)
        """,
    ),
    "Index the rows too": (
        "broadcast",
        is_cross_entropy,
        """
        --model(x).log_softmax(1)[:, y].mean()
        +-model(x).log_softmax(1)[torch.arange(len(y)), y].mean()
        """,
    ),
    "batch_first=True": (
        "samples-mix",
        lambda s: close(s.rnn(s.words(s.ids))[0][1:], s.rnn(s.words(s.ids[1:]))[0]),
        """
        -rnn = nn.GRU(8, 8)
        +rnn = nn.GRU(8, 8, batch_first=True)
         F.cross_entropy(head(rnn(words(ids))[0][:, -1]), y[:4])
        """,
    ),
    "Make the hidden scores -inf": (
        "mask",
        attends_causally,
        """
         h, keep = words(ids), torch.ones(6, 6).tril()
        -F.scaled_dot_product_attention(h, h, h, keep)
        +F.scaled_dot_product_attention(h, h, h, keep.bool())
        """,
    ),
    "Pad on the left only": (
        "future-leak",
        lambda s: close(s.h[..., :3], with_other_tokens(s, 3).h[..., :3]),
        """
         h = words(ids[:, :-1]).transpose(1, 2)
        -h = nn.Conv1d(8, 8, 3, padding=1)(h)
        +h = nn.Conv1d(8, 8, 3)(F.pad(h, (2, 0)))
         F.cross_entropy(head(h.transpose(1, 2)).flatten(0, 1), ids[:, 1:].flatten())
        """,
    ),
    "last real position": (
        "padding",
        lambda s: close(s.last[0], s.rnn(s.words(s.ids[:1, :3]))[0][0, -1]),
        """
         words, rnn = nn.Embedding(20, 8, padding_idx=0), nn.GRU(8, 8, batch_first=True)
         ids = torch.tensor([[4, 9, 2, 0, 0], [7, 3, 8, 5, 1]])
         h = rnn(words(ids))[0]
        -last = h[:, -1]
        +last = h[torch.arange(2), (ids != 0).sum(1) - 1]
         F.cross_entropy(head(last), y[:2])
        """,
    ),
    "Hide the padded keys": (
        "padding",
        lambda s: close(s.first[0], s.attend(*[s.words(s.ids[:1, :3])] * 3)[0][0, 0]),
        """
         words = nn.Embedding(20, 8, padding_idx=0)
         attend = nn.MultiheadAttention(8, 2, batch_first=True)
         h = words(ids := torch.tensor([[4, 9, 2, 0, 0], [7, 3, 8, 5, 1]]))
        -first = attend(h, h, h)[0][:, 0]
        +first = attend(h, h, h, key_padding_mask=ids == 0)[0][:, 0]
         F.cross_entropy(head(first), y[:2])
        """,
    ),
    "torch.finfo(dtype).min": (
        "non-finite",
        is_finite,
        """
         h, hidden = words(ids), torch.ones(6, 6, dtype=torch.bool).triu()
        -(h @ h.mT).masked_fill(hidden, -torch.inf).softmax(-1) @ h
        +(h @ h.mT).masked_fill(hidden, torch.finfo(h.dtype).min).softmax(-1) @ h
        """,
    ),
    "Keep the input above 0": (
        "non-finite",
        is_finite,
        """
        -model(x).relu().log().mean()
        +model(x).relu().clamp(min=1e-12).log().mean()
        """,
    ),
    "in place of both": (
        "non-finite",
        is_finite,
        """
        -F.nll_loss((1000 * model(x)).softmax(1).log(), y)
        +F.nll_loss((1000 * model(x)).log_softmax(1), y)
        """,
    ),
    "count.clamp(min=1)": (
        "non-finite",
        is_finite,
        """
         h, mask = words(ids), torch.tensor([0, 2, 4, 6])[:, None, None] > torch.arange(6)[:, None]
        -(h * mask).sum(1) / mask.sum(1)
        +(h * mask).sum(1) / mask.sum(1).clamp(min=1)
        """,
    ),
    "Make the input safe before the op": (
        "non-finite-gradient",
        has_finite_gradients,
        """
         h = model(x)
        -torch.where(h > 0, h.sqrt(), 0).sum().backward()
        +torch.where(h > 0, h.clamp(min=1e-6).sqrt(), 0).sum().backward()
        """,
    ),
    "Convert the data with .float()": (
        "exception",
        ends,
        """
        -model(x.double())
        +model(x.double().float())
        """,
    ),
    "Give .detach() to the loss": (
        "exception",
        ends,
        """
         h, other = model[0](x).tanh(), nn.Linear(8, 3)
         F.cross_entropy(model[2](h), y).backward()
        -F.cross_entropy(other(h), y).backward()
        +F.cross_entropy(other(h.detach()), y).backward()
        """,
    ),
    "run the backward pass before the update": (
        "overwritten",
        ends,
        """
         first, second = F.cross_entropy(model(x), y), model(x).square().mean()
         first.backward()
        -opt.step()
         second.backward()
        +opt.step()
        """,
    ),
    "use_reentrant=False": (
        "gradient-cut",
        moves_every_weight,
        """
         from torch.utils.checkpoint import checkpoint
        -h = checkpoint(model[0], x, use_reentrant=True)
        +h = checkpoint(model[0], x, use_reentrant=False)
         F.cross_entropy(model[2](h.relu()), y).backward()
         opt.step()
        """,
    ),
    "Move it out of": (
        "gradient-cut",
        moves_every_weight,
        """
        -with torch.no_grad():
        -    h = model[0](x)
        +h = model[0](x)
         F.cross_entropy(model[2](h.relu()), y).backward()
         opt.step()
        """,
    ),
    "straight through": (
        "dead",
        moves_every_weight,
        """
         class Quantise(nn.Module):
             def forward(self, h):
        -        return h.round()
        +        return h + (h.round() - h).detach()
         model[1] = Quantise()
         F.cross_entropy(model(x), y).backward()
         opt.step()
        """,
    ),
    "Use log_softmax in place of softmax": (
        "loss-input",
        is_cross_entropy,
        """
        -F.nll_loss(model(x).softmax(1), y)
        +F.nll_loss(model(x).log_softmax(1), y)
        """,
    ),
    "2 * y - 1": (
        "loss-target",
        lambda s: s.again(model=lambda x: 50 * x.sign()).result < 1e-3,
        """
         labels = (x[:, 0] > 0).float()
        -F.soft_margin_loss(model(x)[:, 0], labels)
        +F.soft_margin_loss(model(x)[:, 0], 2 * labels - 1)
        """,
    ),
    "log_target=True": (
        "loss-target",
        lambda s: abs(s.again(model=lambda x: x[:, :3]).result) < 1e-5,
        """
         student, teacher = model(x).log_softmax(1), x[:, :3].log_softmax(1)
        -F.kl_div(student, teacher, reduction="batchmean")
        +F.kl_div(student, teacher, reduction="batchmean", log_target=True)
        """,
    ),
    "dropout_p=p if self.training": (
        "dropout-in-eval",
        attends_causally,
        """
         class Net(nn.Module):
             def forward(self, h):
        -        p = 0.5
        +        p = 0.5 if self.training else 0.0
                 return F.scaled_dot_product_attention(h, h, h, dropout_p=p, is_causal=True)
         Net().eval()(h := words(ids))
        """,
    ),
    "after the model is final": (
        "not-optimized",
        lambda s: not torch.equal(s.model.weight, s.start),
        """
         model = nn.Linear(4, 3)
         start = model.weight.detach().clone()
        +opt = torch.optim.Adam(model.parameters(), lr=0.01)
         for _ in range(3):
             opt.zero_grad()
             F.cross_entropy(model(x), y).backward()
             opt.step()
        """,
    ),
    "Set each .grad to None": (
        "gradients-not-cleared",
        lambda s: trains_as_in_a_textbook(s, lambda weights: torch.optim.SGD(weights, lr=0.1)),
        """
         for _ in range(3):
             F.cross_entropy(model(x), y).backward()
             with torch.no_grad():
                 for w in model.parameters():
                     w -= 0.1 * w.grad
        +            w.grad = None
        """,
    ),
    "a generator is empty": (
        "clip-order",
        lambda s: torch.cat([w.grad.flatten() for w in s.model.parameters()]).norm() < 0.011,
        """
         weights = model.parameters()
         for _ in range(3):
             opt.zero_grad()
             F.cross_entropy(model(x), y).backward()
        -    nn.utils.clip_grad_norm_(weights, 0.01)
        +    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
             opt.step()
        """,
    ),
    "scaler.unscale_(optimizer)": (
        "clip-order",
        lambda s: has_gradients_of(s, lambda model: F.cross_entropy(model(s.x), s.y)),
        """
         scaler = torch.amp.GradScaler("cpu")
         scaler.scale(F.cross_entropy(model(x), y)).backward()
        +scaler.unscale_(opt)
         nn.utils.clip_grad_norm_(model.parameters(), 10.0)
         scaler.step(opt)
        """,
    ),
}


@pytest.mark.filterwarnings("ignore:None of the inputs", "ignore:`parameters` is an empty")
@pytest.mark.parametrize("words", FURTHER)
def test_a_fix_taken_at_its_word(words, tmp_path):
    kind, oracle, example = FURTHER[words]
    example = dedent(example).strip("\n")
    assert words in DOCS.finding_of(kind, tmp_path, example).fix
    assert_mended(kind, example, oracle, tmp_path)


@pytest.mark.parametrize("stretched", [{"backward"}, {"forward", "backward"}])
def test_a_busy_machine_does_not_cost_the_fix_for_a_slow_backward(
    stretched, monkeypatch, tmp_path, trimmed_heap
):
    monkeypatch.setattr("tracelab.profiler.timing._stretched_phases", lambda *_: stretched)
    finding = DOCS.finding_of("slow-expression", tmp_path)
    assert "in the backward pass" in DOCS.quote(finding) and "unbind()" in DOCS.quote(finding)
