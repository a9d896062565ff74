"""Pins the private names in compat/hooks.py and compat/compiler.py."""

import torch
from torch import nn

from tracelab.compat import hooks
from tracelab.compat.compiler import is_torch_tracing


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
    seen = [is_torch_tracing()]
    torch.jit.trace(
        lambda x: seen.append(is_torch_tracing()) or x + 1, torch.ones(1), check_trace=False
    )
    assert seen == [False, True] and torch.cuda._initialized == torch.cuda.is_initialized()
