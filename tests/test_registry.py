"""What a new check is built from: its decorator, and the two walks of the dataflow."""

import pytest
import torch
from torch.nn import functional as F

import tracelab
from tracelab.checks import registry
from tracelab.checks.report import report
from tracelab.facts.dataflow import Dataflow
from tracelab.ops import Tag, is_op


def test_a_decorator_is_all_that_a_check_needs(monkeypatch):
    monkeypatch.setitem(registry.KINDS, "steep", None)  # So that the kind goes after the test.
    del registry.KINDS["steep"]
    with pytest.raises(ValueError, match="not a kind"):
        tracelab.settings.ignore = "steep"

    @registry.check("steep", rank=1, explains=["broadcast"])
    def steep(flow):
        for op in flow.named("erfinv"):
            yield report(op, "It is steep.")

    def kinds(**options):
        t = tracelab.trace(lambda x: x / x.erfinv().sum(1), torch.rand(3, 3), **options)
        return [finding.kind for finding in t.findings]

    assert kinds() == ["steep"] and kinds(ignore="steep") == ["broadcast"]
    with pytest.raises(ValueError, match="has a rank already"):
        registry.check("steep", rank=2)


def test_each_kind_has_a_rank_of_its_own_and_explains_real_kinds():
    kinds = registry.KINDS
    assert len({kind.rank for kind in kinds.values()}) == len(kinds)
    assert {n for kind in kinds.values() for n in kind.explains + kind.explains_there} <= {*kinds}
    assert {check.kind for check in registry.CHECKS.values()} <= {*kinds}


@pytest.mark.parametrize(
    ("through", "producer", "consumers"),
    [
        (None, "t", ["view", "zeros_like"]),
        (Tag.KEEPS_NUMBERS, "dropout", ["dropout"]),
        ((Tag.KEEPS_NUMBERS, Tag.DROPOUT), "exp", ["mul"]),
        (lambda op: is_op(op, "view", "dropout"), "t", ["t"]),
    ],
)
def test_a_walk_looks_through_what_it_is_told_to(through, producer, consumers):
    def function(x):
        first = x.exp()
        last = F.dropout(first.view(3, 2)).t()
        return last * last, torch.zeros_like(first)

    flow = Dataflow(tracelab.trace(function, torch.ones(6))._run)
    first, last = (flow.named(name)[0].outputs[0] for name in ("exp", "t"))
    assert flow.producer(last, through).name == producer
    assert [op.name for op in flow.consumers(first, through)] == consumers
