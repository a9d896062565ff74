"""Trace files: whole round trips, atomic saves, and hostile input."""

import dataclasses
import json
import os
import random
import re
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from example import example_trace, training_trace
from oracle import assert_bit_equal
from torch import nn

import tracelab
from tracelab.checks.runner import experiments_of, findings_of
from tracelab.facts.describe import bytes_text
from tracelab.facts.loop.steps import steps_of
from tracelab.records import FindingRecord, Place, Run, ValueRecord, sources_of
from tracelab.storage import file
from tracelab.storage.schema import typescript

FIXTURES = Path(__file__).parent / "fixtures"


def facts(t):
    def value(v):
        return v and (v.name, v.shape, v.dtype, v.device, v.stats, v.grad and v.grad.stats)

    def nested(item):
        if isinstance(item, dict):
            return {key: nested(each) for key, each in item.items()}
        return type(item)(map(nested, item)) if isinstance(item, list | tuple) else value(item)

    return [
        [(o.name, o.module, o.source, o.stack, nested([o.inputs, o.outputs])) for o in t.ops],
        [(c.path, c.type, c.source, c.definition, c.metadata, len(c.ops)) for c in t.calls],
        [nested([c.grad_input, c.grad_kwargs, c.grad_output, c.parameters]) for c in t.calls],
        [(f.kind, f.severity, f.message, f.source, f.module) for f in t.findings],
        [nested(t.inputs), t.metadata, t.gradients, str(t)],
    ]


def test_a_round_trip_keeps_everything(tmp_path):
    t = example_trace()
    loaded = tracelab.load(t.save(tmp_path / "run.tracelab"))
    again = tracelab.load(loaded.save(tmp_path / "run.tracelab"))
    bare = tracelab.load(t.save(tmp_path / "bare.tracelab", tensors=False))
    assert facts(t) == facts(loaded) == facts(again) == facts(bare)
    assert torch.equal(again["body.0"].grad_output[0].tensor, t["body.0"].grad_output[0].tensor)
    assert bare.inputs[0].tensor is None
    assert zipfile.ZipFile(tmp_path / "bare.tracelab").namelist() == ["trace.json", "view.json"]
    with pytest.raises(tracelab.ReplayError, match="no model and no code"):
        loaded(torch.ones(3, 4))


def test_a_large_file_says_its_size_and_how_to_save_less(tmp_path, capsys, monkeypatch):
    words, head = nn.Embedding(2000, 64), nn.Linear(64, 2000, bias=False)
    head.weight = words.weight
    t = tracelab.trace(nn.Sequential(words, head), torch.tensor([3, 5]), keep="all")
    t.save(tmp_path / "quiet")
    assert not capsys.readouterr().err
    monkeypatch.setattr(file, "_LARGE_FILE", 2**20)
    whole = t.save(tmp_path / "whole").stat().st_size
    # The weight, its gradient, and that gradient's two parts, but no transposed copy of a part.
    assert whole == pytest.approx(4 * head.weight.nbytes, rel=0.05)
    said = capsys.readouterr().err
    less = t.save(tmp_path / "less", tensors="activations")
    assert f"Saved {bytes_text(whole)}" in said and not capsys.readouterr().err
    promised = float(re.search(r'"activations".* writes ([\d.]+) KB', said)[1]) * 1024
    assert promised == pytest.approx(less.stat().st_size, rel=0.05) and promised < whole / 20
    loaded = tracelab.load(less)
    assert facts(loaded) == facts(t) and loaded["0"].parameters["weight"].tensor is None
    assert torch.equal(loaded["0"].grad_output[0].tensor, t["0"].grad_output[0].tensor)
    with pytest.raises(ValueError, match="'activations', not 'weights'"):
        t.save(tmp_path / "bad", tensors="weights")


def test_every_kind_of_tensor_survives(tmp_path):
    dtypes = [torch.bool, torch.uint8, torch.bfloat16, torch.float8_e4m3fn, torch.cdouble]
    tensors = [torch.randn(3, 2).abs().to(dtype).T for dtype in dtypes]
    tensors += [torch.empty(0, 2), torch.tensor(torch.nan), torch.ones(1).expand(5)]
    tensors += [torch.eye(3).to_sparse_csr()]
    t = tracelab.trace(lambda *tensors: None, tensors)
    for value, tensor in zip(tracelab.load(t.save(tmp_path / "all")).inputs, tensors, strict=True):
        assert (value.tensor.dtype, value.tensor.layout) == (tensor.dtype, tensor.layout)
        assert_bit_equal(value.tensor.to_dense().cfloat(), tensor.to_dense().cfloat())


def test_a_failed_run_keeps_its_error(tmp_path):
    with pytest.raises(RuntimeError):
        tracelab.trace(nn.Linear(2, 2), torch.ones(3))
    loaded = tracelab.load(tracelab.last().save(tmp_path / "failed"))
    assert "cannot be multiplied" in str(loaded.error)
    assert loaded.findings[0].op is loaded.ops[0]


def test_the_fixtures_of_format_version_1_open_whole():
    """Never write these files again: they stand for what users have saved."""
    t = tracelab.load(FIXTURES / "v1.tracelab")
    assert [op.name for op in t.ops] == [op.name for op in example_trace().ops]
    assert t["body.0"].definition.text == "nn.Linear(4, 4)"
    assert t["body"].metadata == {"note": "é"} and t.metadata["run"] == 7
    assert [f.kind for f in t.findings] == ["unused"]
    layer = t["body.0"]
    expected = layer.grad_output[0].tensor.T @ layer.inputs[0].tensor
    torch.testing.assert_close(layer.parameters["weight"].grad.tensor, expected)
    assert layer.parameters["weight"].grad.stats.norm == pytest.approx(expected.norm().item())
    w = tracelab.load(FIXTURES / "v1-watch.tracelab")
    assert (w.steps, w.failure_step, w.failure.findings[0].kind) == ([0, 2], 3, "non-finite")
    assert w.history["0"]["grad_output"][1] == w[2]["0"].grad_output[0].stats.norm


def test_a_version_1_file_gets_the_catalogue_and_the_shares_that_are_certain():
    old, new = tracelab.load(FIXTURES / "v1.tracelab"), example_trace()
    assert [op.flops for op in old.ops] == [op.flops for op in new.ops]
    assert old.ops[0].flops
    known = 0
    for loaded, live in zip(old.ops, new.ops, strict=True):
        for share, truth in zip(loaded.grad_input, live.grad_input, strict=True):
            if share is not None:
                torch.testing.assert_close(share.tensor, truth.tensor)
                known += 1
    assert known > 12
    assert old["cell"].ops[0].grad_input[1] is None  # Six calls share this weight.


def plain(item, is_owned=False):
    """Records as data that can be compared. A value that is only referred to is its index."""
    if isinstance(item, ValueRecord) and not is_owned:
        return "value", item.index
    if dataclasses.is_dataclass(item) and not isinstance(item, tracelab.SourceRange):
        # Code stays behind, and a loaded value has the name that its variable had.
        left_out = "func define made_at contents size_reads gradients _first_versions".split()
        fields = {f.name: getattr(item, f.name) for f in dataclasses.fields(item)}
        if isinstance(item, ValueRecord):
            fields |= {"name": None, "shape": tuple(item.shape), "stats": item.stats}
        if isinstance(item, Run):
            fields |= {name: tuple(fields[name]) for name in ("ops", "values", "labels")}
            del fields["revision"]
        if "stack" in fields:
            fields["stack"] = sources_of(fields["stack"])
        owns = not hasattr(item, "stack")
        return {k: plain(v, owns and k == "values") for k, v in fields.items() if k not in left_out}

    if isinstance(item, dict):
        return {key: plain(each) for key, each in item.items()}
    if isinstance(item, list | tuple):
        return type(item), [plain(each, is_owned) for each in item]
    return {plain(each) for each in item} if isinstance(item, set | frozenset) else item


def awkward_trace():
    def function(x):
        with torch.autocast("cpu"):
            h = x @ x.mT
        first, _ = h.to(torch.device("cpu"), torch.float64)[..., :2, None].unbind()
        kept = first.reshape(torch.Size([2])).contiguous(memory_format=torch.contiguous_format)
        return nn.Dropout(0)(kept).clamp(max=torch.inf) * kept.sum().item(), x * 1j

    return tracelab.trace(function, torch.randn(2, 3, requires_grad=True))


@pytest.mark.parametrize("make", [example_trace, training_trace, awkward_trace])
def test_every_field_of_every_record_survives(tmp_path, make):
    t = make()
    before = t._run
    first = before.ops[0]
    place = Place(sources_of(first.stack)[-1], "the start")
    own = FindingRecord("mine", "note", "a", "b", 0, "c", place.source, "d", (place,), (1,), 0)
    done = experiments_of(before)
    before = dataclasses.replace(before, findings=(*findings_of(before), own), experiments=done)
    after = tracelab.load(tracelab.Trace(before).save(tmp_path / "run"))._run
    assert plain(after) == plain(before) and steps_of(after) == steps_of(before)
    assert plain(after.gradients.passes) == plain(before.gradients.passes) != plain([])


def test_text_that_is_not_unicode_survives(tmp_path):
    t = example_trace()
    t.metadata["path"] = os.fsdecode(b"caf\xe9")
    assert tracelab.load(t.save(tmp_path / "run")).metadata == t.metadata


def test_kinds_fields_and_sections_of_a_later_release_load(tmp_path):
    def add_novelties(members):
        manifest = json.loads(members["trace.json"])
        manifest["forecasts"] = [{"rain": True}]
        manifest["findings"] = [{"kind": "novel", "severity": "error", "headline": "Hm.", "x": 1}]
        manifest["events"][0] |= {"kind": "compile", "seconds": 2}
        manifest["ops"][0]["stream"] = 7
        manifest["sites"][0].append("more")
        return members | {"trace.json": json.dumps(manifest), "view.json": "never read"}

    t = tracelab.load(rewritten(tmp_path / "later", add_novelties, "v2.tracelab"))
    assert [finding.kind for finding in t.findings] == ["novel"]
    assert "3 steps" in str(t) and "Hm." in str(t)


def test_the_fixtures_of_format_version_2_open_whole():
    """Never write these files again: they stand for what users have saved."""
    t = tracelab.load(FIXTURES / "v2.tracelab")
    assert [len(step.updates) for step in t.steps] == [1, 1, 1]
    assert t["0"].definition.text == "nn.Linear(5, 6)"
    for nth in range(3):
        layer = t["0", nth]
        expected = layer.grad_output[0].tensor.T @ layer.inputs[0].tensor
        torch.testing.assert_close(layer.parameters["weight"].grad.tensor, expected)
        torch.testing.assert_close(layer.ops[0].grad_input[1].tensor, expected)
    w = tracelab.load(FIXTURES / "v2-watch.tracelab")
    assert (w.steps, w.failure_step, w.failure.findings[0].kind) == ([0, 2], 3, "non-finite")
    assert w.history["0"]["grad_output"][1] == w[2]["0"].grad_output[0].stats.norm


def test_the_explorers_types_are_those_of_the_schema():
    generated = Path(__file__).parents[1] / "labextension/src/document/schema.ts"
    assert generated.read_text() == typescript.generate(), typescript.__doc__


@pytest.mark.parametrize("failure", [OSError("disk full"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file_whole(tmp_path, monkeypatch, failure):
    def fail(value):
        raise failure

    t = example_trace()
    before = t.save(tmp_path / "run.tracelab").read_bytes()
    monkeypatch.setattr(file, "member_of", fail)
    with pytest.raises(type(failure)):
        t.save(tmp_path / "run.tracelab")
    t.metadata["notes"] = []
    t.metadata["notes"].append(object())
    with pytest.raises(TypeError, match="'notes'"):
        t.save(tmp_path / "run.tracelab")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


@pytest.fixture
def windows_rules(monkeypatch):
    """Simulates one rule of Windows, from Linux's list of open files: none can be replaced."""
    if not os.path.isdir("/proc/self/fd"):
        pytest.skip("needs /proc")
    replace = os.replace

    def replace_unless_open(source, target):
        if {str(source), str(target)} & open_files():
            raise PermissionError(13, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_unless_open)


def open_files():
    return {os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")}


def tensors(t):
    values = [value for op in t.ops for value in (*op.inputs, *op.outputs)]
    found = [value.tensor for value in values + [v.grad for v in values if v.grad]]
    assert any(tensor is not None for tensor in found)
    return found


@pytest.mark.parametrize("name", ["v1.tracelab", "v1-watch.tracelab"])
def test_a_loaded_file_is_closed_and_can_be_saved_over(tmp_path, windows_rules, name):
    def tensors_in(loaded):
        return tensors(loaded.failure if isinstance(loaded, tracelab.Watch) else loaded)

    path = Path(shutil.copy(FIXTURES / name, tmp_path))
    loaded = tracelab.load(path)
    expected = tensors_in(loaded)
    assert str(path) not in open_files()
    for _ in range(2):
        loaded.save(path)
        for each in (loaded, tracelab.load(path)):
            torch.testing.assert_close(tensors_in(each), expected, rtol=0, atol=0, equal_nan=True)
    assert list(tmp_path.iterdir()) == [path]


def test_a_file_that_another_program_holds_is_left_whole(tmp_path, windows_rules):
    path = example_trace().save(tmp_path / "run.tracelab")
    before = path.read_bytes()
    with path.open("rb"), pytest.raises(PermissionError, match="another program has it open"):
        example_trace().save(path, tensors=False)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [before]


def doubling(number):
    return tracelab.trace(lambda x: x * 2, torch.full((3,), number), backward=False)


@pytest.mark.parametrize("with_tensors", [True, False])
def test_a_loaded_trace_keeps_its_tensors_when_tracelab_saves_over_them(tmp_path, with_tensors):
    old = tracelab.load(doubling(1.0).save(tmp_path / "run"))
    doubling(5.0).save(tmp_path / "run", tensors=with_tensors)
    assert old.ops[0].outputs[0].tensor.tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda path, other: other.replace(path), "replaced"),
        (lambda path, other: path.write_bytes(other.read_bytes() + b" "), "replaced"),
        (lambda path, other: path.write_text("a,b"), "replaced"),
        (lambda path, other: path.unlink(), "moved or deleted"),
    ],
)
def test_a_loaded_trace_never_gives_the_tensors_of_another_file(
    tmp_path, monkeypatch, change, cause
):
    path, other = doubling(1.0).save(tmp_path / "run"), doubling(5.0).save(tmp_path / "other")
    original = path.read_bytes()
    monkeypatch.chdir(tmp_path)
    value = tracelab.load("run").ops[0].outputs[0]
    monkeypatch.chdir(FIXTURES)
    change(path, other)
    with pytest.raises(ValueError, match=f"run was {cause} after it was loaded"):
        assert value.tensor
    assert value.stats.mean == 2
    path.write_bytes(original)
    assert value.tensor.tolist() == [2, 2, 2]


def rewritten(path, change, name="v1.tracelab"):
    """A copy of the fixture, with its members passed through `change`."""
    with zipfile.ZipFile(FIXTURES / name) as source:
        members = {name: source.read(name) for name in source.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as target:
        for name, data in change(members).items():
            target.writestr(name, data)
    return path


def with_manifest(data):
    return lambda path: rewritten(path, lambda members: members | {"trace.json": data})


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: path.write_bytes(b""), "empty"),
        (lambda path: path.write_text("a,b"), "no zip archive"),
        (lambda path: path.mkdir(), "a folder"),
        (lambda path: torch.save(torch.ones(1), path), "has no trace.json"),
        (lambda path: path.write_bytes((FIXTURES / "v1.tracelab").read_bytes()[:-99]), "cut short"),
        (with_manifest('{"format": "tracelab", "version": 3}'), "newer tracelab"),
        (with_manifest('{"format": "tracelab", "version": 2}'), "missing required field `title`"),
        (with_manifest('{"format": "tracelab", "version": 1}'), "field 'title' is missing"),
        (with_manifest('{"traceEvents": []}'), "another format"),
        (with_manifest("[" * 100_000), "damaged"),
        (with_manifest(" " * 2**25), "past the limit"),
    ],
)
def test_a_bad_file_gets_a_value_error_that_names_it_and_the_cause(tmp_path, write, cause):
    write(tmp_path / "bad.tracelab")
    with pytest.raises(ValueError, match=f"bad.tracelab.*{cause}"):
        tracelab.load(tmp_path / "bad.tracelab")


def test_tensors_load_lazily(tmp_path):
    def spoil(members):
        return members | {"tensors/0.safetensors": b"not safetensors"}

    t = tracelab.load(rewritten(tmp_path / "lazy.tracelab", spoil))
    assert t.ops[0].outputs[0].tensor is not None
    with pytest.raises(ValueError, match=r"lazy\.tracelab is damaged"):
        assert t.inputs[0].tensor


def mutate_json(rng, members):
    manifest = json.loads(members["trace.json"])
    holder = manifest
    while True:
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not isinstance(holder[key], dict | list) or not holder[key] or rng.random() < 0.1:
            break
        holder = holder[key]
    holder[key] = rng.choice([None, -1, 0, 1, 3, 10**30, 1.5, "x", "os.system", [], [0], {}, True])
    return members | {"trace.json": json.dumps(manifest)}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", ["v1.tracelab", "v2.tracelab"])
def test_fuzzed_files_load_and_work_or_raise_value_error(tmp_path, name, seed):
    rng, path, refused = random.Random(seed), tmp_path / "fuzzed.tracelab", 0
    for attempt in range(150):
        if attempt % 3:
            rewritten(path, lambda members: mutate_json(rng, members), name)
        else:
            data = bytearray((FIXTURES / name).read_bytes())
            for _ in range(3):
                data[rng.randrange(len(data))] = rng.randrange(256)
            path.write_bytes(data)
        try:
            t = tracelab.load(path)
            facts(t), t.to_graphviz(), t.diff(t), t.save(tmp_path / "again")
        except ValueError as error:
            assert "fuzzed.tracelab" in str(error)
            refused += 1
    assert 30 < refused < 150
