"""Shapes with their names, and the one axis that `labels=` goes on."""

import base64
import gzip
import json
import random

import pytest
import sized_models
import torch
import torch.nn.functional as F
from torch import nn

import tracelab
from tracelab.display.answers.trace import Answers
from tracelab.facts.axes.labels import labelled_axis
from tracelab.storage import codec
from tracelab.storage.schema import protocol

WORDS = ["a", "b", "c", "d"]
ALL = range(4)


def labels_of(t, value):
    return labelled_axis(t._run).along(value._record)


def summary_of(answers, **options):
    return json.loads(gzip.decompress(base64.b64decode(answers.summary(**options))))


def attend(x):
    return (x @ x.mT).softmax(-1) @ x


def traced(make, attention="eager", sizes=sized_models.EQUAL, labels=WORDS):
    model, inputs = make(sizes, attention)
    return tracelab.trace(model, (), inputs, keep="shapes", backward=False, labels=labels)


def test_print_names_the_axes_and_repr_keeps_plain_sizes():
    model = nn.Sequential(nn.Conv2d(3, 2, 3), nn.Flatten(), nn.Linear(8, 5))
    t = tracelab.trace(model, torch.ones(2, 3, 4, 4))
    assert "(batch 2, chan 2, height 2, width 2)" in str(t) and "(batch 2, feat 5)" in str(t)
    assert "(2, 5)" in repr(t["2"].outputs[0])
    assert " (2, 3)" in str(tracelab.trace(torch.neg, torch.ones(2, 3)))


def test_an_op_that_hands_its_input_on_has_a_gradient_with_axes():
    layer = nn.Linear(4, 4)
    t = tracelab.trace(lambda x: (y := layer(x)).contiguous() * y, torch.ones(4, 4))
    assert t.ops[1].grad_output[0].axes == ("batch", "features")


def test_the_users_names_stand_for_the_roles():
    def mix(x):
        B, T, C = x.shape
        return attend(x).reshape(B * T, C)

    t = tracelab.trace(mix, torch.ones(2, 4, 3))
    assert "(B 2, T 4, T 4)" in str(t) and "(B*T 8, C 3)" in str(t)
    document = summary_of(Answers(t._run, lambda: t))
    keys = document["values"][str(t._run.inputs[0].index)]["axes"]
    assert document["dimensions"][str(keys[1])][:3] == ["sequence", "T", "T"]


def test_a_later_piece_numbers_its_dimensions_as_the_summary_does():
    t = traced(sized_models.gpt2, "sdpa")
    answers = Answers(t._run, lambda: t)
    first = summary_of(answers, most_nodes=0)["dimensions"]
    op = next(op for op in t.ops if op.name == "scaled_dot_product_attention")
    piece = codec.loads(codec.dumps(answers.answer(protocol.RevealRequest("op", op.index)).row))
    table = piece["dimensions"]
    assert first.keys() & table.keys() and all(first.get(k, row) == row for k, row in table.items())
    node = next(row for row in piece["nodes"].values() if row["ops"] == [op.index, op.index + 1])
    weights = [table[str(key)] for key in node["attentions"][0]["axes"]]
    assert [(row[0], row[-1]) for row in weights] == [
        *(("batch", None), ("heads", None), ("sequence", 0), ("sequence", 0))
    ]


@pytest.mark.parametrize("make", [sized_models.gpt2, sized_models.t5, sized_models.lstm])
def test_with_equal_sizes_the_labels_go_where_a_run_with_distinct_sizes_has_their_length(make):
    equal = traced(make)
    distinct = traced(make, sizes=sized_models.DISTINCT, labels=list("abcdefg"))
    found = 0
    for ours, theirs in zip(equal.calls, distinct.calls, strict=True):
        for value, twin in zip(ours.outputs, theirs.outputs, strict=True):
            expected = [ALL if size == 7 else None for size in twin.shape]
            assert labels_of(equal, value) == expected, ours
            found += ALL in expected
    assert found > 2


def test_a_slice_has_its_own_labels_also_where_a_loss_pairs_it_with_another():
    embed = nn.Embedding(4, 4)

    def shifted(tokens):
        inputs, targets = tokens[:, :-1], tokens[:, 1:]
        logits = attend(embed(inputs))
        return logits, targets, F.cross_entropy(logits.transpose(1, 2), targets, reduction="none")

    t = tracelab.trace(shifted, torch.randint(4, (4, 4)), labels=WORDS)
    logits, targets, losses = (t.ops[at].outputs[0] for at in (-3, 1, -1))
    assert labels_of(t, logits) == labels_of(t, logits.grad) == [None, range(3), None]
    assert labels_of(t, targets) == [None, range(1, 4)]
    assert labels_of(t, losses) == [None, None]


def test_a_label_always_names_the_position_that_its_numbers_came_from():
    rng, named = random.Random(0), 0
    moves = [
        lambda x, a, b: x[:, a:],
        lambda x, a, b: x[..., : b or None, :],
        lambda x, a, b: x[None, :, a:][0],
        lambda x, a, b: x[:, ::2],
        lambda x, a, b: x.narrow(1, -x.size(1) // 2, 1),
        lambda x, a, b: x.transpose(0, 1).clone()[a:].transpose(0, 1),
        lambda x, a, b: x.flatten(0, 1).unflatten(0, x.shape[:2]),
        lambda x, a, b: x.flip(0, 1),
        lambda x, a, b: torch.flip(x, [2]),
        lambda x, a, b: x.roll(1, dims=1),
        lambda x, a, b: x.roll(6),
        lambda x, a, b: x[:, torch.randperm(x.size(1))],
        lambda x, a, b: x.index_select(1, torch.randperm(x.size(1))),
        lambda x, a, b: x.sort(1, descending=True).values,
        lambda x, a, b: torch.cat([x[:, 1:], x[:, :1]], 1),
        lambda x, a, b: F.pad(x, (0, 0, 1, -1)),
        lambda x, a, b: F.pad(x, (0, 0, 0, 1))[:, 1:],
    ]

    def wander(x):
        attend(x)
        for move in rng.choices(moves, k=3):
            x = move(x, rng.randrange(2), -rng.randrange(2)) if x.size(1) > 1 else x
        return x + 0

    for _ in range(80):
        x = torch.arange(6.0)[:, None].expand(6, 6, 6).clone()
        t = tracelab.trace(wander, x, backward=False, labels=list("abcdef"))
        first, stretch, last = labels_of(t, t.ops[-1].outputs[0])
        assert first is last is None
        assert not stretch or t.output[0, :, 0].tolist() == list(stretch), str(t)
        named += bool(stretch)
    assert named > 8


ORDER = torch.tensor([1, 0, 3, 2])
PICKS = {
    "list": lambda x: x[:, [1, 0, 3, 2]],
    "given": lambda x: x[:, ORDER],
    "counted down": lambda x: x.index_select(1, torch.arange(3, -1, -1)),
    "rolled": lambda x: x[:, torch.arange(4).roll(1)],
    "gather": lambda x: x.gather(1, 3 - x.long()),
    "take_along_dim": lambda x: x.take_along_dim(3 - x.long(), 1),
    "in order": lambda x: x[:, torch.arange(4)],
}


@pytest.mark.parametrize("name", PICKS)
def test_positions_that_an_index_puts_in_another_order_have_no_labels(name):
    def run(x):
        attend(x)
        return (picked := PICKS[name](x)), picked + x

    t = tracelab.trace(run, torch.arange(4.0)[:, None].repeat(2, 1, 3), labels=WORDS)
    is_in_order = t.output[0][0, :, 0].tolist() == list(ALL)
    assert labels_of(t, t.ops[-1].inputs[0])[1] == (ALL if is_in_order else None)


def test_a_causal_attention_has_the_labels_on_its_keys_too():
    q, k, v = torch.randn(3, 4, 4, 4, 4)
    t = tracelab.trace(F.scaled_dot_product_attention, (q, k, v), {"is_causal": True}, labels=WORDS)
    assert [labels_of(t, value) for value in t.inputs] == [[None, None, ALL, None]] * 3


def test_a_loaded_trace_has_its_labels_in_the_same_places(tmp_path):
    t = tracelab.trace(
        lambda x: attend(x)[:, 1:], torch.ones(4, 4, 4).requires_grad_(), labels=WORDS
    )
    loaded = tracelab.load(t.save(tmp_path / "run"))
    assert labels_of(loaded, loaded.ops[-1].outputs[0].grad) == [None, range(1, 4), None]


def test_without_a_known_sequence_only_a_single_axis_without_a_role_takes_them():
    t = tracelab.trace(lambda x: x @ x.T, torch.ones(4, 3), labels=WORDS)
    assert labels_of(t, t.ops[-1].outputs[0]) == [ALL, ALL] and not t.findings
    for fn, x in [(torch.neg, torch.ones(4, 4)), (nn.Linear(3, 3), torch.ones(4, 3))]:
        t = tracelab.trace(fn, x, labels=WORDS)
        assert labels_of(t, t.ops[-1].outputs[0]) == [None, None]
        assert "The labels are not shown" in t.findings[-1].message


@pytest.mark.parametrize("count", [2, 3, 5])
def test_labels_of_the_wrong_length_raise_and_leave_the_trace(count):
    layer = nn.Linear(5, 5)

    def shifted(x):
        return attend(layer(x))[:, :-1].sum()

    with pytest.raises(ValueError, match=f"{count} labels, but the sequence has length 4"):
        tracelab.trace(shifted, torch.ones(2, 4, 5), labels=["a"] * count)
    assert tracelab.last().output.shape == () and tracelab.last().ops[0].grad_output[0]
    with pytest.raises(ValueError, match="length 4"), tracelab.record(labels=["a"] * count) as t:
        shifted(torch.ones(2, 4, 5))
    assert t.ops[-1].name == "sum"


def test_a_sweep_has_the_labels_only_along_the_sequence():
    t = tracelab.trace(attend, torch.randn(4, 4, 4), labels=WORDS)
    columns = [t.sweep(t.ops[-1], 0, torch.sum, dim=dim)._plot.columns for dim in (0, -2, 2)]
    assert columns == [[], WORDS, []]
