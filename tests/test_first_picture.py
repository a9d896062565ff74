"""What the explorer is sent: the first picture, its statistics, and the snapshot after it."""

import base64
import gzip
import json
import math
import threading
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from kernel import running_kernel
from torch import nn

import tracelab
from tracelab.compat import threads
from tracelab.display.answers import offered_edits
from tracelab.display.widget import MIME
from tracelab.storage.schema.protocol import EditRow, SubjectRow
from tracelab.storage.view.documents import whole_document
from tracelab.storage.view.index import RunIndex
from tracelab.storage.view.numbers import rule_view
from tracelab.tensors import seals
from tracelab.tensors.raw import PLAIN_DTYPES, to_bytes
from tracelab.tensors.stats import BINS, summarise, summarise_packed


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def test_only_this_thread_loses_its_helpers_and_only_meanwhile(three_threads):
    seen = []

    @threads.on_one_thread
    def work():
        seen.append(torch.get_num_threads())
        other = threading.Thread(target=lambda: seen.append(torch.get_num_threads()))
        other.start()
        other.join()
        raise KeyboardInterrupt

    before = torch.__config__.parallel_info()
    with pytest.raises(KeyboardInterrupt):
        work()
    assert seen == [1, 3]
    assert torch.__config__.parallel_info() == before
    if torch.backends.mkl.is_available():
        inside = threads.on_one_thread(torch.__config__.parallel_info)()
        assert "mkl_get_max_threads() : 1\n" in inside


def test_statistics_do_not_depend_on_the_number_of_threads(three_threads):
    x = torch.randn(700_001)
    with_three = summarise([x])
    torch.set_num_threads(1)
    assert summarise([x]) == with_three


@pytest.mark.parametrize("seed", range(4))
def test_statistics_and_histograms_of_a_mixed_batch_are_torchs(seed):
    torch.manual_seed(seed)
    tensors = []
    for count in (2, 7, 7, 2048, 2049, 5000, 5000, 65_535, 300_000):
        for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.int32):
            x = (torch.randn(count) * 50).clamp(min=0 if seed % 2 else -100).to(dtype)
            if x.is_floating_point() and count > 2 and torch.rand(()) < 0.5:
                spoilers = torch.tensor([math.nan, math.inf, -math.inf], dtype=dtype)
                x[torch.randperm(count)[:3]] = spoilers
            tensors.append(x)
    for x, stats in zip(tensors, summarise(tensors), strict=True):
        finite = x[x.isfinite()].double()
        assert (stats.min, stats.max) == (finite.min(), finite.max())
        assert stats.norm == pytest.approx(finite.norm().item(), rel=1e-5)
        assert (stats.nan, stats.inf) == (x.isnan().sum(), x.isinf().sum())
        assert stats.zeros == (x == 0).sum()
        if len(x) < 65_536 and stats.min < stats.max:
            bins = ((finite - stats.min) / (stats.max - stats.min) * BINS).long()
            expected = bins.clamp(max=BINS - 1).bincount(minlength=BINS)
            assert list(stats._histogram) == expected.tolist()


@pytest.mark.parametrize("dtype", sorted(PLAIN_DTYPES, key=str))
def test_small_copies_have_the_same_statistics_as_bytes_and_as_tensors(dtype):
    torch.manual_seed(0)
    matrix = (torch.randn(700, 100) * 20).relu()
    matrix[1] = 0
    if dtype.is_floating_point:
        matrix[2], matrix[3, :3] = math.nan, torch.tensor([math.nan, math.inf, -math.inf])
    rows = matrix.to(dtype).unbind()
    assert summarise_packed([to_bytes(row)[0] for row in rows], dtype) == summarise(rows)


def test_an_output_verifies_each_checksum_at_most_once(monkeypatch):
    model = nn.Sequential(nn.Linear(200, 200), nn.Tanh(), nn.Linear(200, 200))
    t = tracelab.trace(model, torch.randn(200, 200))
    view, read, checksum = t._view(), Counter(), seals.checksum
    monkeypatch.setattr(seals, "checksum", lambda x: read.update([x.data_ptr()]) or checksum(x))
    view.content()
    assert set(read.values()) == {1}


def test_a_large_trace_shows_its_first_picture_and_then_saves_the_whole_snapshot(tmp_path):
    def document(content):
        return json.loads(gzip.decompress(base64.b64decode(content["data"][MIME]["payload"])))

    with running_kernel(tmp_path) as kernel:
        messages = kernel.run(
            "import torch, tracelab\nfrom torch import nn\n"
            "blocks = [nn.Sequential(nn.Identity(), nn.Softsign()) for _ in range(20)]\n"
            "display(tracelab.trace(nn.Sequential(*blocks), torch.ones(2**19), backward=False))"
        )
    first, last = (document(content) for kind, content in messages if "display_data" in kind)
    assert (first["complete"], last["complete"]) == (False, True)
    assert first["open"] == last["open"] and len(first["values"]) < len(last["values"])
    assert all(last["values"][key] == row for key, row in first["values"].items())
    assert all("stats" in row for row in last["values"].values())


def test_a_rule_is_shared_only_by_ops_that_have_the_same_one():
    def function(x, fixed):
        for turn in range(20):
            y = x * (fixed if turn % 2 else x) + x[: 1 + turn % 2 * 2]
            x = y.softmax(turn % 2) ** (turn % 3) + y.sum(turn % 2)
        return x

    run = tracelab.trace(function, (torch.rand(3, 3, requires_grad=True), torch.rand(3, 3)))._run
    shown = {at: row.rule for at, row in whole_document(RunIndex(run)).ops.items() if row.autograd}
    assert shown == {at: rule_view(run, run.ops[at], with_numbers=True) for at in shown}
    assert len(list(filter(None, shown.values()))) > 60


@pytest.mark.parametrize("kind", ["zero", "mean", "scale", "noise", "patch"])
def test_an_offered_edit_and_its_copied_code_do_what_their_name_says(kind):
    x, other = torch.randn(3, 4), torch.randn(3, 4)
    part, expected = x[1:, :2], x.clone()
    noise = torch.randn(2, 2, generator=torch.Generator().manual_seed(0))
    expected[1:, :2] = {
        "zero": 0,
        "mean": part.clone().mean(),
        "scale": -2 * part,
        "noise": part + -2 * x.std(correction=0) * noise,
        "patch": other[1:, :2],
    }[kind]
    edit = EditRow(SubjectRow(0), kind, -2.0, starts=[1, 0], counts=[2, 2])
    is_patch = kind == "patch"
    names = {"torch": torch, "t": SimpleNamespace(rerun=dict), "v": other}
    exec(offered_edits.code_of(edit, "t", "0", "v" if is_patch else None), names)
    for function in (names["edit"], offered_edits.function_of(edit, other if is_patch else None)):
        assert torch.equal(function(x.clone()), expected)
