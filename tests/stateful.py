"""Random programs that keep state in many places, and read it back into their numbers."""

import array
import collections
import contextvars
import dataclasses
import functools
import random
import threading
import types
import weakref

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

# Each kind of state is a function that makes `advance`. That changes it and returns a number.


def in_a_nonlocal():
    count = 0

    def advance():
        nonlocal count
        count += 1
        return count

    return advance


def in_a_global():
    namespace = {"count": 0, "__name__": "a_script"}
    exec("def advance():\n global count\n count += 1\n return count", namespace)
    return namespace["advance"]


def behind_weak_references():
    key = nn.Identity()
    counts = weakref.WeakKeyDictionary({key: 0})
    key.counts, reference = counts, weakref.ref(counts)

    def advance():
        reference()[key] += 1
        return reference()[key]

    return advance


def in_a_thread_local():
    local = threading.local()

    def advance():
        local.count = getattr(local, "count", 0) + 1
        return local.count

    return advance


def in_a_context_variable():
    count = contextvars.ContextVar("count", default=0)

    def advance():
        count.set(count.get() + 1)
        return count.get()

    return advance


def in_an_array_under_a_tensor():
    numbers = np.zeros(2)
    shared = torch.from_numpy(numbers)

    def advance():
        numbers[:] += 1
        return shared.sum().item()

    return advance


def in_a_python_module():
    config = types.ModuleType("config")
    config.count = 0

    def advance():
        config.count += 1
        return config.count

    return advance


def in_a_class_attribute():
    class Base:
        count = 0

    class Child(Base):
        @classmethod
        def advance(cls):
            Base.count += 1
            return cls.count

    return Child().advance


def in_slots():
    @dataclasses.dataclass(slots=True)
    class Callable:
        count: int = 0

        def __call__(self):
            self.count += 1
            return self.count

    return Callable()


def in_a_default():
    def advance(seen=[]):  # noqa: B006
        seen.append(0)
        return len(seen)

    return advance


def in_a_function_attribute():
    def advance():
        advance.count = getattr(advance, "count", 0) + 1
        return advance.count

    return advance


def deep_inside():
    held = counter = collections.Counter()
    for level in range(40):
        held = [[held], {"next": held}, types.SimpleNamespace(next=held), (held,)][level % 4]
    del counter

    def advance(held):
        while not isinstance(held, collections.Counter):
            held = (
                held["next"] if isinstance(held, dict) else getattr(held, "next", None) or held[0]
            )
        held.update("a")
        return held["a"]

    return functools.partial(advance, held)


def in_an_order():
    recent = collections.OrderedDict.fromkeys(range(7))
    return lambda: recent.move_to_end(next(iter(recent))) or next(iter(recent))


def in_a_deque_and_a_set():
    window, seen = collections.deque([0], maxlen=3), set()
    return lambda: window.append(len(seen)) or seen.add(len(seen)) or sum(window)


def in_arrays():
    numbers, raw = np.zeros(3), array.array("i")
    return lambda: raw.append(1) or float(np.add(numbers, len(raw), out=numbers)[0])


def in_a_tensor():
    count = torch.zeros(())
    return lambda: count.add_(1) * 1


def in_a_growing_cache():
    cache = types.SimpleNamespace(keys=torch.ones(1))

    def advance():
        cache.keys = torch.cat([cache.keys, cache.keys[-1:] + 1])
        return cache.keys.mean()

    return advance


def in_own_generators():
    mine, numpys = torch.Generator().manual_seed(1), np.random.default_rng(2)
    others = random.Random(3), np.random.RandomState(4), numpys
    return lambda: torch.rand((), generator=mine) + sum(each.random() for each in others)


def in_the_global_generators():
    return lambda: torch.rand(()) + random.random() + np.random.rand()


KINDS = [
    *(in_a_nonlocal, in_a_global, in_a_python_module, in_a_class_attribute, in_slots, in_a_default),
    *(in_a_function_attribute, deep_inside, in_an_order, in_a_deque_and_a_set, in_arrays),
    *(in_a_tensor, in_a_growing_cache, in_own_generators, in_the_global_generators),
    *(behind_weak_references, in_a_thread_local, in_a_context_variable, in_an_array_under_a_tensor),
]


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, advance):
        ctx.advance = advance
        return x * (1 + advance() / 100)

    @staticmethod
    def backward(ctx, grad):
        return grad * (1 + ctx.advance() / 100), None


class Layer(nn.Module):
    """It uses one piece of state, from one of the places where PyTorch runs the user's code."""

    PLACES = ("forward", "forward hook", "gradient hook", "node hook", "backward hook")
    PLACES += ("function", "checkpoint", "reentrant checkpoint")

    def __init__(self, advance, place):
        super().__init__()
        self.linear, self.norm, self.place = nn.Linear(4, 4), nn.BatchNorm1d(4), place
        if place == "forward hook":
            self.linear.register_forward_hook(lambda m, given, out: out + advance() / 100)
        elif place == "backward hook":
            self.norm.register_full_backward_hook(lambda m, grads, _: (grads[0] + advance() / 100,))
        else:
            self.advance = advance

    def block(self, h):
        return (h + self.advance() / 100).tanh()

    def forward(self, x):
        h = self.norm(self.linear(x))
        if self.place == "gradient hook" and h.requires_grad:
            h.register_hook(lambda grad: grad + self.advance() / 100)
        elif self.place == "node hook" and h.requires_grad:
            h.grad_fn.register_prehook(lambda grads: (grads[0] + self.advance() / 100,))
        elif self.place == "function":
            h = Scaled.apply(h, self.advance)
        elif self.place.endswith("checkpoint"):
            h = checkpoint(self.block, h, use_reentrant=self.place != "checkpoint")
        return self.block(h) if self.place == "forward" else nn.functional.dropout(h, 0.1)


class Program:
    """Two of one seed are twins. `state` tells all that the program holds, and so uses it up."""

    def __init__(self, seed):
        rng = random.Random(seed)
        for set_seed in (torch.manual_seed, random.seed, np.random.seed):
            set_seed(seed)
        kinds = [KINDS[seed % len(KINDS)], *rng.sample(KINDS, 2)]
        self._advances = [kind() for kind in kinds]
        self.model = nn.Sequential(*(Layer(a, rng.choice(Layer.PLACES)) for a in self._advances))
        self.x = torch.randn(6, 4)

    def state(self):
        grads = [parameter.grad for parameter in self.model.parameters()]
        numbers = [torch.as_tensor(advance()) for advance in self._advances]
        drawn = torch.tensor([torch.rand(()), random.random(), np.random.rand()])
        return [self.model.state_dict(), grads, numbers, drawn]
