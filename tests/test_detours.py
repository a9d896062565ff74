"""An edge passes through a module that returns its input only if the code does.

The oracle is a twin in which every such module returns a copy, so that dataflow alone tells.
"""

import pytest
import torch
from torch import nn

import tracelab
from tracelab.hierarchy.picture import visible
from tracelab.hierarchy.tree import Hierarchy


def nested(m, x):
    return x + m.a(m.same(x))


def beside_an_argument(m, x):
    return torch.add(m.same(x), m.a(x)) * x


def renamed(m, x):
    h = m.same(x)
    return m.a(h) + m.b(x) + h


def residual_before(m, x):
    residual = x
    x = m.same(x)
    x = m.a(x)
    return x + residual


def residual_after(m, x):
    x = m.same(x)
    residual = x
    x = m.a(x)
    return x + residual


def shortcut_first(m, x):
    identity = m.same(x)
    out = m.b(m.a(x))
    out += identity
    return out


def shortcut_last(m, x):
    out = m.b(m.a(x))
    out += m.same(x)
    return out


def inside_a_module(m, x):
    return m.inner(x) + m.b(x) + x


def in_a_loop(m, x):
    for _ in range(2):
        x = x + m.a(m.same(x))
        x = m.same(x)
    return m.b(x)


FORWARDS = [
    *(nested, beside_an_argument, renamed, residual_before, residual_after),
    *(shortcut_first, shortcut_last, inside_a_module, in_a_loop),
]


class Copy(nn.Module):
    def forward(self, x):
        return x.clone()


class Cast(nn.Module):
    def forward(self, x):
        return x.float().contiguous()


class Net(nn.Module):
    def __init__(self, kind, body):
        super().__init__()
        self.first, self.a, self.b = (nn.Linear(2, 2) for _ in range(3))
        self.same, self.inner, self.body = kind(), nn.Sequential(kind(), nn.Tanh()), body

    def forward(self, x):
        return self.body(self, self.first(x))


def edges(kind, body):
    tree = Hierarchy(tracelab.trace(Net(kind, body).eval(), torch.ones(2))._run)
    shown, links = visible(tree, lambda node: node.id == "c0")
    return {(shown.index(link.source), shown.index(link.target)) for link in links}


@pytest.mark.parametrize("kind", [nn.Dropout, Cast])
@pytest.mark.parametrize("body", FORWARDS)
def test_the_edges_are_those_of_a_twin_that_copies(body, kind):
    assert edges(kind, body) == edges(Copy, body)
