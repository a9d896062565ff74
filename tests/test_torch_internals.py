"""The private torch APIs that tracelab leans on. A failure here names what a new torch changed."""

import inspect
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.overrides import BaseTorchFunctionMode

from tracelab.compat import compiler, engine, hooks, operators, references
from tracelab.compat import torch_internals as internals
from tracelab.compat.references import is_held_by_python


def test_views_versions_and_storage():
    base = torch.ones(4)
    view = base[1:].add_(1)
    assert internals.is_view(view) and internals.base_of(view) is base
    assert internals.version_of(base) == 1
    assert internals.storage_address(view) == internals.storage_address(base.data)
    assert internals.storage_address(base) != internals.storage_address(base.clone())
    with pytest.raises(RuntimeError):
        internals.storage_address(base.to_sparse())
    assert internals.stored_elements(base.to_sparse()).tolist() == base.tolist()


@pytest.mark.parametrize(
    "hold", [torch.sin, lambda tensor: tensor[1:], lambda tensor: tensor.exp_()]
)
def test_held_by_python_tells_variables_from_autograd(hold):
    variables = [torch.ones(2, requires_grad=True) * 2]
    reference = weakref.ref(variables[0])
    assert is_held_by_python(reference)
    graph = hold(variables[0]).cos()
    assert is_held_by_python(reference)
    variables.clear()
    assert graph.grad_fn and not is_held_by_python(reference)
    assert not is_held_by_python(reference)


def test_when_counts_make_no_sense_every_live_tensor_counts_as_held(monkeypatch):
    monkeypatch.setattr(sys, "getrefcount", lambda _: 7)
    monkeypatch.setattr(references, "_unheld_count", references._unheld_count.__wrapped__)
    view = torch.ones(2)[1:]
    assert is_held_by_python(weakref.ref(view._base))


def test_the_stack_of_modes():
    class Special(BaseTorchFunctionMode):
        pass

    outer, inner, below = Special(), BaseTorchFunctionMode(), BaseTorchFunctionMode()
    stack = torch.overrides._get_current_function_mode_stack
    with outer, inner:
        internals.push_mode_below(below)
        assert internals.without_modes(Special, stack) == [below, inner]
        internals.remove_mode(below)
        assert stack() == [outer, inner] and internals.mode_count() == 2
        with internals.no_torch_function():
            assert not torch.overrides.has_torch_function((1,))
            with internals.with_torch_function():
                assert torch.overrides.has_torch_function((1,))


def test_transforms():
    def inside(row):
        assert internals.in_transform() and internals.is_wrapped(row) and internals.is_batched(row)
        assert internals.unwrapped(row).shape == (3, 2)
        with internals.no_transforms():
            assert not internals.is_wrapped(torch.ones(1))
        return row.sum()

    torch.vmap(torch.func.grad(inside))(torch.ones(3, 2))
    assert not internals.in_transform() and not internals.any_autocast()
    with torch.autocast("cpu"):
        assert internals.any_autocast()


def test_the_autograd_engine():
    leaf, events = torch.ones(1, requires_grad=True), []
    node = (result := leaf * 2).grad_fn

    def before(_):
        assert engine.current_node() is node and engine.graph_task() >= 0
        node.register_hook(lambda *_: events.append("a hook added just in time"))
        engine.after_backward(lambda: events.append("end"))

    node.register_prehook(before)
    leaf.register_post_accumulate_grad_hook(lambda _: events.append("accumulated"))
    result.backward()
    assert events == ["a hook added just in time", "accumulated", "end"]
    assert type(node.next_functions[0][0]) is engine.AccumulateGrad
    assert len(hooks.tables_of(leaf)[1]) == 1 and engine.graph_task() == -1
    assert internals.norms_of([torch.ones(4), torch.ones(9)]) == [2, 3]
    number = engine.next_node_number()
    assert engine.node_number(node) < number == engine.node_number((leaf * 2).grad_fn)


@pytest.mark.parametrize("bound_earlier", [False, True])
def test_a_patch_fires_for_every_way_to_apply_a_function(monkeypatch, bound_earlier):
    class Same(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x + 0)

    earlier, seen = Same.apply, []
    for owner in engine.APPLY_OWNERS:
        patch = classmethod(lambda cls, x: (seen.append(cls), engine.unpatched_apply(cls)(x))[1])
        monkeypatch.setattr(owner, "apply", patch, raising=False)
    if engine.APPLY_IS_NATIVE and bound_earlier:
        made = lambda context: seen.append(engine.function_of(context))  # noqa: E731
        monkeypatch.setattr(engine.FunctionContext, "__init__", made)
    (earlier if bound_earlier else Same.apply)(torch.ones(1))
    assert seen == [Same]


def test_modules_and_operators():
    norm = nn.BatchNorm1d(2)
    assert list(internals.own_parameters(norm)) == ["weight", "bias"]
    assert "running_mean" in internals.own_buffers(norm)
    assert internals.own_children(nn.Sequential(norm)) == {"0": norm}
    assert not hooks.has_pre_hooks(norm) and hooks.has_pre_hooks(nn.LazyLinear(1))
    stacks = []
    norm.register_forward_hook(lambda *_: stacks.extend(inspect.stack(0)))
    norm(torch.ones(2, 2))
    (frame,) = (each.frame for each in stacks if each.frame.f_code is internals.MODULE_CALL_CODE)
    assert frame.f_locals[frame.f_code.co_varnames[0]] is norm
    norm = nn.BatchNorm1d(2)
    (overload,) = operators.schemas_of(torch.ops.aten.add.out)
    assert [each[:2] for each in overload.arguments if each.is_written] == [("out", None)]
    assert overload in operators.schemas_of(torch.add) and "pointwise" in overload.tags
    assert overload.arguments[2] == ("alpha", None, False, "number", 1)
    assert not operators.schemas_of(torch.Tensor.sort)[0].arguments[0].is_written
    assert operators.schemas_of(torch.t)[0].is_view and not overload.is_view
    assert operators.count_flops(lambda: torch.ones(2, 3) @ torch.ones(3, 4)) == 48
    script = torch.jit.script(nn.Sequential(norm))
    assert isinstance(script.forward, compiler.SCRIPT_CALLABLES)
    child = compiler.script_child(script.forward.owner, "0")
    assert "prim::GetAttr" in str(compiler.script_method(child, "forward").graph)


def test_the_wrapper_of_compiled_code(monkeypatch):
    compiled = torch.compile(model := nn.Tanh(), backend="eager")
    assert compiler.uncompiled(compiled) is model and compiler.uncompiled(model) is None
    module, seen = compiler.eval_frame_module(), []
    choose = getattr(module, compiler.CHOOSE_CALLBACK)

    def listen(callback):
        if compiler.is_compile_wrapper(sys._getframe(1).f_code):
            seen.append(compiler.compiled_call(sys._getframe(1)))
        return choose(callback)

    monkeypatch.setattr(module, compiler.CHOOSE_CALLBACK, listen)
    torch.compile(function := lambda n: n, backend="eager")(3)
    assert seen == [(function, (3,), {})] and hasattr(module, compiler.SWITCH_COMPILER)
