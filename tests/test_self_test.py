"""On a torch that is newer than those tested, tracelab checks itself once."""

import warnings

import pytest
import torch

import tracelab
from tracelab.capture import self_test
from tracelab.capture.backward import shares
from tracelab.capture.forward import functions


@pytest.fixture
def future_torch(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.99.0.dev20300101+cpu"))
    self_test.doubt.cache_clear()
    yield
    self_test.doubt.cache_clear()


def test_it_passes_here_and_leaves_no_mark(future_torch):
    state = torch.get_rng_state()
    with warnings.catch_warnings(), torch.no_grad(), torch.autocast("cpu"):
        warnings.simplefilter("error")
        t = tracelab.trace(torch.neg, torch.ones(1))
    assert self_test.doubt.cache_info().misses == 1
    assert not t.findings and len(t.ops) == 1 and tracelab.last() is t
    assert torch.equal(torch.get_rng_state(), state)


def lose_a_share(monkeypatch):
    monkeypatch.setattr(shares, "_add_up", lambda gradients: gradients[0].tensor)


def miss_custom_functions(monkeypatch):
    monkeypatch.setattr(functions, "PATCHES", [])


@pytest.mark.parametrize("spoil", [lose_a_share, miss_custom_functions])
def test_a_failure_warns_once_and_marks_every_trace(future_torch, monkeypatch, spoil):
    spoil(monkeypatch)
    with pytest.warns(RuntimeWarning, match=r"not tested with torch 2\.99") as caught:
        traces = [tracelab.trace(torch.neg, torch.ones(1)) for _ in range(2)]
    assert len(caught) == 1
    assert all("Do not trust the gradients" in t.findings[0].message for t in traces)
