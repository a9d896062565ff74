"""The rules of docs/architecture.md, checked on the source."""

import ast
import dataclasses
import graphlib
from pathlib import Path

import pytest
from example import training_trace

import tracelab

PACKAGE = Path(tracelab.__file__).parent
LAYERS = [
    *("compat", "records", "config", "errors", "tensors", "ops", "source", "capture", "facts"),
    *("hierarchy", "rerun", "checks", "differ", "watcher", "storage", "export", "display", "api"),
    *("scripts", "magic", "cli"),
    "__main__",
]
SOURCES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): (
        ast.parse(path.read_text())
    )
    for path in PACKAGE.rglob("*.py")
    if "static" not in path.parts and "labextension" not in path.parts
}


def imports_of(tree):
    """Every import, also those in a function or under TYPE_CHECKING."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "A relative import would escape these tests."
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield inner if inner in SOURCES else node.module


def import_graph(sources):
    """The top `__init__` only hands out the public names, so it is left out."""
    return {
        name: {other for other in imports_of(tree) if other.startswith("tracelab.")}
        for name, tree in sources.items()
        if name != "tracelab"
    }


def test_imports_point_down():
    for name, imported in import_graph(SOURCES).items():
        for other in imported:
            assert LAYERS.index(other.split(".")[1]) <= LAYERS.index(name.split(".")[1]), name


def test_imports_form_no_cycle():
    graphlib.TopologicalSorter(import_graph(SOURCES)).prepare()


def test_a_cycle_for_types_alone_would_be_seen():
    planted = ast.parse("if TYPE_CHECKING:\n    from tracelab.records.run import Run")
    with pytest.raises(graphlib.CycleError):
        graph = import_graph(SOURCES | {"tracelab.records.values": planted})
        graphlib.TopologicalSorter(graph).prepare()


def test_records_import_no_torch():
    for name, tree in SOURCES.items():
        if name.startswith("tracelab.records"):
            assert not [other for other in imports_of(tree) if other.startswith("torch")], name


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and len(name) > 1


def own_names():
    """The private names that tracelab itself defines as attributes."""
    names = {
        "_replace",
        "_fields",
        "_make",
        "_asdict",
        "_getframe",
        "_exit",
    }  # Python documents them.
    for node in (node for tree in SOURCES.values() for node in ast.walk(tree)):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            names.add(node.attr)
        elif isinstance(node, ast.ClassDef):
            for member in node.body:
                target = getattr(member, "target", None)
                names.add(getattr(member, "name", None) or getattr(target, "id", None))
    return names


def foreign_private_names(tree, own):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            # `self._modules` is ours, but `module._modules` is torch's.
            is_on_self = getattr(node.value, "id", None) in ("self", "cls")
            names = [] if is_on_self else [node.attr]
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr"):
            names = [arg.value for arg in node.args[1:2] if isinstance(arg, ast.Constant)]
        elif isinstance(node, ast.ImportFrom) and not node.module.startswith("tracelab"):
            names = [*node.module.split("."), *(alias.name for alias in node.names)]
        else:
            continue
        yield from (name for name in names if is_private(name) and name not in own)


def test_private_apis_are_used_only_in_compat():
    import torch

    own = own_names() - {*vars(torch.nn.Module()), *dir(torch.Tensor)}
    planted = "module._modules; getattr(x, '_base'); from torch._C import y; torch._ops.z"
    assert len(list(foreign_private_names(ast.parse(planted), own))) == 4
    for name, tree in SOURCES.items():
        if not name.startswith("tracelab.compat"):
            assert not list(foreign_private_names(tree, own)), name


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_run_is_frozen_when_its_recording_ends(is_loaded, tmp_path):
    t = training_trace()
    run = (tracelab.load(t.save(tmp_path / "t")) if is_loaded else t)._run
    assert run.ops and run.calls and run.events
    for field in dataclasses.fields(run):
        assert not isinstance(getattr(run, field.name), list | set), field.name
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(run, field.name, None)
    assert not hasattr(run.ops, "append")
