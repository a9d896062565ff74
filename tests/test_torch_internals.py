"""The private torch APIs that tracelab leans on. A failure here names what a new torch changed."""

import inspect
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.overrides import BaseTorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from tracelab.compat import (
    collectives,
    compiler,
    dynamo_log,
    engine,
    hooks,
    operators,
    profiler,
    references,
    threads,
)
from tracelab.compat import torch_internals as internals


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
    assert references.is_held_by_python(reference)
    graph = hold(variables[0]).cos()
    assert references.is_held_by_python(reference)
    variables.clear()
    assert graph.grad_fn and not references.is_held_by_python(reference)
    assert not references.is_held_by_python(reference)


def test_when_counts_make_no_sense_every_live_tensor_counts_as_held(monkeypatch):
    monkeypatch.setattr(sys, "getrefcount", lambda _: 7)
    monkeypatch.setattr(references, "_unheld_count", references._unheld_count.__wrapped__)
    view = torch.ones(2)[1:]
    assert references.is_held_by_python(weakref.ref(view._base))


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


def test_dynamos_log_its_stack_and_its_record_of_compiled_code():
    def function(x):
        return -x if (x + 1).sum() > 0 else x

    with dynamo_log.compilations() as events:
        torch.compile(function, backend="eager")(torch.ones(2))
    assert [(each.kind, each.stack[0].code) for each in events] == [("break", function.__code__)]
    earlier = dynamo_log.EarlierCode(events)
    earlier.begin_compiled(function)
    earlier.end_compiled()
    assert events[-1].kind == "unheard"
    with torch.compiler.set_stance("force_eager"):
        inside = lambda: compiler.is_in_compiled_code(sys._getframe())  # noqa: E731
        assert torch.compile(inside, backend="eager")() and not inside()


def test_the_tables_of_a_tensors_hooks():
    x = torch.ones(2, requires_grad=True)
    assert hooks.tables_of(x) == (None, None)
    x.register_hook(abs)
    x.register_post_accumulate_grad_hook(print)
    assert [list(table.values()) for table in hooks.tables_of(x)] == [[abs], [print]]


def test_the_hooks_of_a_node():
    node = torch.ones(2, requires_grad=True).sin().grad_fn
    node.register_prehook(abs)
    node.register_hook(print)
    assert hooks.on_node(node) == hooks.on_node(node) == [abs, print]


def test_the_hooks_of_modules():
    layer = nn.Tanh()
    assert not hooks.has_backward_hooks(layer)
    with layer.register_full_backward_pre_hook(print):
        assert hooks.has_backward_hooks(layer)
    with nn.modules.module.register_module_forward_hook(print):
        assert any(print in table.values() for table in hooks.global_tables())


def test_the_unpack_hook_around_the_caller():
    assert not hooks.ambient_unpack_hook()
    with torch.autograd.graph.saved_tensors_hooks(abs, print):
        assert hooks.ambient_unpack_hook() is (print if torch.__version__ >= "2.8" else None)


def test_torchs_own_tracing_is_noticed():
    seen = [compiler.is_torch_tracing()]
    torch.jit.trace(
        lambda x: seen.append(compiler.is_torch_tracing()) or x + 1,
        torch.ones(1),
        check_trace=False,
    )
    assert seen == [False, True] and torch.cuda._initialized == torch.cuda.is_initialized()


def test_the_state_of_tracing_and_of_the_compiler():
    seen = [compiler.is_jit_tracing()]
    note = lambda x: seen.append(compiler.is_jit_tracing()) or x + 1  # noqa: E731
    torch.jit.trace(note, torch.ones(1), check_trace=False)
    assert seen == [False, True]
    assert torch.device(internals.custom_backend_name()).type == internals.custom_backend_name()
    assert compiler.eval_frame_module() is sys.modules[compiler.EVAL_FRAME]
    assert compiler.is_compiler_loaded()
    before = compiler.compiler_stance()
    with torch.compiler.set_stance("force_eager"):
        assert compiler.compiler_stance() == compiler.eager_stance(before)
        compiler.set_compiler_stance(before)
        assert compiler.compiler_stance() is before
    assert compiler.needs_compiler(torch.cond.__globals__["__name__"])
    assert not compiler.needs_compiler(nn.Linear.__module__)


def test_modes_can_be_pushed_replaced_and_avoided():
    first, second = BaseTorchFunctionMode(), BaseTorchFunctionMode()
    try:
        internals.push_mode(first)
        assert internals.modes() == [first]
        internals.set_modes([second, first])
        assert torch.overrides._get_current_function_mode_stack() == [second, first]
    finally:
        internals.set_modes([])
    x = torch.ones(2, 2)
    with FlopCounterMode(display=False) as counter, torch.autocast("cpu"):
        assert internals.unobserved(torch.mm)(x, x).dtype == torch.float32
        assert internals.without_dispatch_modes(internals.dispatch_mode_count) == 0
        assert internals.dispatch_mode_count() == 1 and counter.get_total_flops() == 0
    with torch.inference_mode(), internals.outside_inference_mode():
        assert not torch.ones(1).is_inference()


def test_a_switch_of_modes_that_was_interrupted_is_finished():
    def interrupt(frame, event, called):
        if event == "c_return" and called is next:
            raise KeyboardInterrupt

    with BaseTorchFunctionMode() as mode:
        switch = torch.overrides._pop_mode_temporarily()
        with pytest.raises(KeyboardInterrupt) as raised:
            sys.setprofile(interrupt)  # Python removes it when it raises.
            switch.__enter__()
        assert internals.modes() == []
        internals.finish_mode_switches(raised.value)
        assert internals.modes() == [mode]


def test_the_memory_behind_a_tensor():
    x = torch.tensor([0.0, 2.0])
    internals.set_version(x, 7)
    assert internals.version_of(x) == 7
    assert [part.tolist() for part in internals.plain_parts(x.to_sparse())] == [[[1]], [2.0]]
    can_tell = torch.__version__ >= "2.7" or torch.version.cuda is not None
    assert references.is_memory_shared([x]) != can_tell
    alias = x.detach()
    assert references.is_memory_shared([x])
    assert references.is_memory_shared([x, alias]) != can_tell


def test_arithmetic_can_run_on_one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert threads.on_one_thread(torch.get_num_threads)() == 1 or sys.platform != "linux"
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)


def test_the_names_of_operators():
    functions = [torch.add, torch.Tensor.add, torch.ops.aten.add.out, torch.linalg.norm]
    names = [operators.qualified_name(each, each.__name__) for each in functions]
    assert names == ["torch.add", "torch.Tensor.add", "aten.add", "torch.linalg.norm"]
    assert [operators.is_operator(each) for each in functions] == [False, False, True, False]
    assert operators.schemas_named("aten::add") == operators.schemas_of(torch.ops.aten.add) != ()


def test_the_parts_of_a_training_loop(monkeypatch):
    model, seen = nn.Linear(1, 1), []
    assert vars(model).keys() >= set(internals.MODULE_TABLES)
    assert internals.wrapped_child(checkpoint_wrapper(model)) is model
    assert internals.wrapped_child(nn.Sequential(model)) is None
    assert isinstance(iter(torch.utils.data.DataLoader([0])), internals.DataLoaderIterator)
    monkeypatch.setattr(
        torch.optim.Optimizer, internals.PREPARE_OPTIMIZER, lambda o: seen.append(o)
    )
    optimizer = torch.optim.SGD(model.parameters())
    monkeypatch.undo()
    assert seen == [optimizer]

    class Scheduler(torch.optim.lr_scheduler.LRScheduler):
        def step(self):
            seen.append(internals.is_being_constructed(self))
            super().step()

        def get_lr(self):
            return [0.1]

    scheduler = Scheduler(optimizer)
    optimizer.step()
    scheduler.step()
    assert seen[1:] == [True, False]


def test_every_pass_goes_through_one_function(monkeypatch):
    x, seen = torch.ones(1, requires_grad=True), []
    y = x * 2
    assert not hooks.has_hooks(y)
    y.register_hook(lambda _: seen.append(engine.is_partial_pass()))
    assert hooks.has_hooks(y)
    assert engine.gradients_of([y], [x], [torch.ones(1)]) == (2,) and x.grad is None
    run = getattr(torch.autograd, engine.RUN_ENGINE)
    retaining = lambda *args, **kwargs: run(*engine.retaining_graph(args), **kwargs)  # noqa: E731
    monkeypatch.setattr(torch.autograd, engine.RUN_ENGINE, retaining)
    torch.autograd.grad(y, x)
    y.backward()  # It would raise if the pass before had freed the graph.
    assert seen == [True, True, False]


def test_a_node_tells_of_a_write_to_what_it_saved():
    result = torch.ones(1, requires_grad=True).exp()
    node = result.grad_fn
    assert engine.error_in_saved_tensors(node) is None
    result.add_(1)
    assert "inplace" in str(engine.error_in_saved_tensors(node))


def test_a_views_new_node_is_numbered_when_it_is_used():
    base = torch.ones(2, requires_grad=True) * 2
    view = base[:1]
    base.add_(1)
    node = engine.node_of(view)
    assert engine.is_early(node)
    number = engine.next_node_number()
    engine.number_as_new(node)
    assert engine.node_number(node) == number == engine.next_node_number() - 1


def test_torchs_own_calls_after_a_custom_forward_are_recognised():
    seen = []

    class Same(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x)

    class Mode(BaseTorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(engine.is_wrapping_outputs(func, args))
            return func(*args)

    x = torch.ones(1, requires_grad=True)
    with Mode():
        engine.unpatched_apply(Same)(x)
        x.view_as(x)
    *torchs, users = seen
    assert torchs and all(torchs) and not users


@pytest.fixture
def mesh(monkeypatch):
    """Rank 0 of two, in a group whose collectives do nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    c10d, seen = torch.distributed.distributed_c10d, []
    update = getattr(c10d, collectives.SET_DEFAULT_GROUP)
    monkeypatch.setattr(c10d, collectives.SET_DEFAULT_GROUP, lambda g: (seen.append(g), update(g)))
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        assert seen == [torch.distributed.group.WORLD]
        yield torch.distributed.init_device_mesh("cpu", (2,))
    finally:
        torch.distributed.destroy_process_group()


def test_the_shard_of_a_distributed_tensor(mesh):
    from torch.distributed.tensor import DTensor, Shard

    whole = DTensor.from_local(local := torch.ones(3), mesh, [Shard(0)])
    assert internals.is_sharded(whole) and not internals.is_sharded(local)
    assert internals.shard_text(whole) == "rank 0's shard of 3"
    assert internals.on_shards(torch.add, whole, whole).to_local().tolist() == [2, 2, 2]


def test_collectives(mesh):
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    methods = vars(torch.distributed.ProcessGroup)
    found = {name for method, name in collectives.COLLECTIVES.items() if method in methods}
    assert found == set(collectives.COLLECTIVES.values())
    reduce = torch.ops._c10d_functional.all_reduce
    assert operators.qualified_name(reduce, "").startswith(collectives.COLLECTIVE_OPERATORS)
    result = AsyncCollectiveTensor(reduce(torch.ones(1), "sum", mesh.get_group().group_name))
    assert collectives.is_arriving(result) and not collectives.are_functional_collectives_done()
    result.trigger_wait()
    assert not collectives.is_arriving(result) and collectives.are_functional_collectives_done()


def test_what_a_node_has_saved_is_read_without_unpacking_it():
    x, index = torch.ones(3, requires_grad=True), torch.tensor([0])
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, pytest.fail):
        packed = x.sin()
    picked = x[index]
    assert engine.SHOWS_SAVED or torch.__version__ < "2.10"
    assert [t.dtype for t in engine.saved_by(packed.grad_fn)] == [torch.half] * engine.SHOWS_SAVED
    assert engine.saved_by(picked.grad_fn) == [index] * engine.SHOWS_SAVED
    picked.backward()
    assert engine.saved_by(picked.grad_fn) == []


def test_tensors_without_numbers():
    with torch._subclasses.FakeTensorMode():
        fake = nn.Parameter(torch.ones(2))
    assert fake.is_cpu and internals.has_no_numbers(fake)
    assert internals.has_no_numbers(torch.ones(2, device="meta"))
    assert not internals.has_no_numbers(torch.ones(2))


def test_whether_the_function_backward_reaches_a_mode():
    seen, loss = [], torch.ones(1, requires_grad=True).sum()

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return func(*args, **kwargs or {})

    with Mode():
        torch.autograd.backward(loss)
    assert ("backward" in seen) == engine.BACKWARD_REACHES_MODES


def test_the_profiler_reports_marks_nodes_and_each_block():
    x = torch.ones(100, requires_grad=True)
    with profiler.memory_events() as events:
        profiler.mark(7)
        y = x.exp()
        saved = profiler.saved_tensors_of(y.grad_fn)
        y.sum().backward()
        assert profiler.is_profiling()
    address = profiler.storage_identity(y.untyped_storage())
    assert events[0][:2] == ("mark", 7) and events[1][:5] == (
        "allocation",
        address,
        400,
        "cpu",
        True,
    )
    assert ("node", engine.node_number(y.grad_fn)) in [event[:2] for event in events]
    assert [each.data_ptr() for each in saved] == [address] * (torch.__version__ >= "2.7")
    assert not profiler.is_profiling()


def test_a_swap_asks_the_tensor_for_its_count_of_uses():
    weight, other = nn.Parameter(torch.ones(2)), nn.Parameter(torch.zeros(2))
    loss = weight.square().sum()
    with pytest.raises(RuntimeError, match="use_count"):
        torch.utils.swap_tensors(weight, other)
    with internals.as_if_in_no_graph(weight, other):
        torch.utils.swap_tensors(weight, other)
    assert not weight.any() and vars(weight) == vars(other) == {}
    with pytest.raises(RuntimeError, match="poisoned"):
        loss.backward()
