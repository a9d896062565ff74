"""The hierarchy, its costs, and the formats of other tools."""

import random
import re
from xml.etree import ElementTree

import pygraphviz
import pytest
import torch
from example import example_trace, training_trace
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import tracelab
from tracelab.hierarchy.grouping import repeats_in
from tracelab.hierarchy.picture import first_open, visible
from tracelab.hierarchy.tree import Hierarchy
from tracelab.storage.view.documents import packed_summary
from tracelab.storage.view.index import RunIndex

HOSTILE = ['<img onerror="x" src=x>', 'a"];b', "</script>", "back\\slash\\N &amp; {x}"]


def labels(graph):
    svg = pygraphviz.AGraph(string=graph.source).draw(format="svg", prog="dot")
    texts = ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")
    return [" ".join(text.text.split()) for text in texts]


def test_graphviz_opens_to_a_depth():
    t = example_trace()
    assert "Example (3, 4), ()" in labels(t.to_graphviz(depth=0))
    assert {"body: Sequential (3, 4)", "Linear ×6"} <= set(labels(t.to_graphviz(depth=1)))
    assert "0: Linear (3, 4)" in labels(t.to_graphviz(depth=2))
    with pytest.raises(ValueError, match="depth"):
        t.to_graphviz(depth=-1)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_training_loop_reads_batch_model_loss_backward_update(accumulate):
    t = training_trace(3, accumulate)
    words = ["Sequential.__init__", *["batch", "0", "1", "2", "loss", "backward"] * accumulate]
    words += ["Adam.step", "Adam.zero_grad"]
    tree = Hierarchy(t._run)
    opened = first_open(tree)
    shown, links = visible(tree, lambda node: node.id in opened)
    assert [node.label for node in shown if node.kind != "output"] == words
    edges = {(link.source.label, link.target.label): link.value for link in links}
    assert edges["loss", "backward"] and edges["backward", "Adam.step"] is None
    assert ("Sequential.__init__", "0") not in edges  # Weights have no edges.
    assert {"step ×3", "Adam.step: 4 tensors, lr 0.01"} <= set(labels(t.to_graphviz()))
    assert re.search("3 steps.*batch.*Tanh.*loss.*backward.*Adam.step: 4", str(t), re.DOTALL)
    for kind in ("op", "call", "event"):
        for index in tree.root.span(kind):
            assert tree.path_to(kind, index)[-1].ref == index


def test_a_model_that_is_built_in_the_trace_still_shows():
    t = tracelab.trace(lambda x: nn.Sequential(nn.Linear(2, 3), nn.ReLU())(x), torch.ones(2))
    shown = labels(t.to_graphviz())
    assert {"0: Linear (3,)", "1: ReLU (3,)"} <= set(shown)
    assert not [label for label in shown if "uniform_" in label]


def test_names_stay_text_in_dot_fx_and_tensorboard(tmp_path):
    model, x = nn.Sequential(), torch.ones(2)
    for name in HOSTILE:
        model.add_module(name, nn.Linear(2, 2))
    t = tracelab.trace(model, x)
    assert {f"{name}: Linear (2,)" for name in HOSTILE} <= set(labels(t.to_graphviz()))
    assert torch.equal(t.to_fx()(x), model(x))
    t.to_tensorboard(tmp_path)
    assert "Sequential/a_b/linear" in {
        n.name for n in EventAccumulator(str(tmp_path)).Reload().Graph().node
    }


def test_tensorboard_reads_scopes_inputs_and_outputs(tmp_path):
    example_trace().to_tensorboard(tmp_path)
    graph = EventAccumulator(str(tmp_path)).Reload().Graph()
    nodes = {node.name: node for node in graph.node}
    assert len(nodes) == len(graph.node)
    assert all(source.partition(":")[0] in nodes for node in graph.node for source in node.input)
    assert nodes["Example/body/0/linear"].input[:2] == ["input/x", "Example/body/0/weight"]
    output = nodes["output/output_all"]
    assert output.input == ["Example/add"]
    assert [dim.size for dim in output.attr["_output_shapes"].list.shape[0].dim] == [3, 4]


def test_flops_equal_torchs_counter():
    def function(x):
        h = nn.ConvTranspose2d(4, 2, 2)(nn.Conv2d(2, 4, 3, groups=2)(x))
        h = nn.Linear(7, 5)(h)
        return torch.nn.functional.scaled_dot_product_attention(h, h, h) @ h.mT

    with torch.device("meta"):
        x = torch.randn(3, 2, 8, 8)
        with FlopCounterMode(display=False) as counter:
            function(x)
        t = tracelab.trace(function, x, backward=False)
    assert sum(op.flops for op in t.ops) == counter.get_total_flops() > 0


@pytest.mark.parametrize("seed", range(20))
def test_repeats_really_repeat_and_a_planted_one_is_found(seed):
    rng = random.Random(seed)
    body = [9, *rng.choices(range(3), k=rng.randrange(6))]
    keys = [*rng.choices(range(3), k=20), 7, *body * 5, 8]
    found = list(repeats_in(keys))
    for start, period, times in found:
        assert keys[start : start + period * times] == keys[start : start + period] * times
    assert found[-1] == (21, len(body), 5)


@pytest.mark.parametrize("is_regular", [True, False])
def test_a_big_run_has_a_small_picture_a_bounded_summary_and_a_path_to_every_op(is_regular):
    rng, layers = random.Random(0), [nn.Tanh(), nn.Identity(), nn.Linear(2, 2), torch.sin]

    def function(x):
        for step in range(6000):
            x = layers[step % 4 if is_regular else rng.randrange(4)](x)
        return x

    run = tracelab.trace(function, torch.ones(2))._run
    tree = Hierarchy(run)
    opened = first_open(tree)
    assert len(visible(tree, lambda node: node.id in opened)[0]) <= 30
    for kind, records in (("op", run.ops), ("call", run.calls)):
        for index in rng.sample(range(len(records)), 50):
            path = tree.path_to(kind, index)
            assert (path[-1].kind, path[-1].ref) == (kind, index)
            assert all(len(tree.children(node)) <= 42 for node in path)
    assert len(packed_summary(RunIndex(run))) <= 220_000
