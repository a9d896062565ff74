"""Finds all that some code can change: whatever it can reach from the objects that it is given.

The walk has no limit of depth. It goes through containers, attributes, slots, closures and classes,
and from the user's functions to the globals that they name. It stops where the program meets the
outside world, at what holds a file, a socket or a thread. To rewind those would do harm of its own.
"""

from __future__ import annotations

import dis
import io
import math
import random
import socket
import sys
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache, partial
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any, Literal, NamedTuple

import numpy
import torch
from torch import Tensor, jit, nn

from tracelab.capture.state import parts
from tracelab.capture.state.parts import Access, Part, Variable
from tracelab.compat import engine, hooks
from tracelab.compat import torch_internals as internals
from tracelab.tensors.nesting import ATOMS

Home = Literal["user", "library", "runtime", "closed"]
Visit = Callable[[Any], None]

_TABLES = frozenset({dict, OrderedDict, list, set})
_QUICK_WIDEST, _QUICK_MOST = 2_000, 50_000
_LEAVES = ATOMS | {complex, range, object, torch.dtype, torch.device, torch.Size}
# Their objects serve the whole process, or mirror something outside it, as a widget does.
_CLOSED_PACKAGES = frozenset(
    "tracelab logging threading multiprocessing asyncio concurrent "
    "IPython ipykernel traitlets marimo _pytest tqdm matplotlib".split()
)
_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition)
_OS_RESOURCES = frozenset({threading.Thread, io.IOBase, io.TextIOWrapper, socket.socket, *_LOCKS})
_NAMING = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "STORE_NAME", "DELETE_NAME")
# Immutable classes, and the attributes through which their objects lead to others.
_LINKS: dict[type, tuple[str, ...]] = {
    MethodType: ("__self__", "__func__"),
    BuiltinMethodType: ("__self__",),
    MethodWrapperType: ("__self__",),
    partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


class Reach:
    """`parts` has the present contents of all that is in reach, apart from tensors and arrays.

    A quick walk leaves out the items of a very large container, and the farthest of many objects.
    """

    def __init__(self, roots: Iterable[Any], is_quick: bool = False) -> None:
        self.parts: list[Part] = []
        self.empty: list[Any] = []  # Every module has a dozen empty tables. They need no part.
        self.tensors: list[Tensor] = []
        self.arrays: list[numpy.ndarray[Any, Any]] = []
        self._widest = _QUICK_WIDEST if is_quick else math.inf
        self._seen: dict[object, Any] = {}  # It holds each object, so that no `id` is used twice.
        self._waiting: deque[Any] = deque()
        self._walk(roots, _QUICK_MOST if is_quick else math.inf)

    def _walk(self, roots: Iterable[Any], most: float) -> None:
        waiting, seen = self._waiting, self._seen
        visits: dict[type, list[Visit]] = {}
        waiting.extend(roots)
        while waiting and len(seen) < most:
            obj = waiting.popleft()
            kind = type(obj)
            if kind in _LEAVES:
                continue
            if kind in _TABLES and not obj:
                self.empty.append(obj)
                continue
            key = (id(obj.namespace), obj.name) if kind is Variable else id(obj)
            if key not in seen:
                seen[key] = obj
                if kind not in visits:
                    visits[kind] = self._visits_for(kind)
                for visit in visits[kind]:
                    visit(obj)

    def _visits_for(self, kind: type) -> list[Visit]:
        if kind is Variable:
            return [partial(self._save, parts.VARIABLE)]
        if kind is FunctionType:
            return [self._visit_function]
        if issubclass(kind, ModuleType):
            return [self._visit_python_module]
        if issubclass(kind, type):
            return [self._visit_class]
        if issubclass(kind, Tensor):
            return [self._visit_tensor]
        if issubclass(kind, (io.IOBase, random.SystemRandom, *weakref.ProxyTypes)):
            return []
        if any(home_of(base.__module__) == "closed" for base in kind.__mro__):
            return [self._visit_closed]
        found: list[Visit] = [
            partial(self._follow_links, names)
            for base, names in _LINKS.items()
            if issubclass(kind, base)
        ]
        if access := next((a for b, a in parts.BY_BASE.items() if issubclass(kind, b)), None):
            found.append(partial(self._save, access))
        elif issubclass(kind, numpy.ndarray):
            found.append(self.arrays.append)
        elif issubclass(kind, tuple | frozenset):
            base: Any = tuple if issubclass(kind, tuple) else frozenset
            found.append(lambda items: self._follow(tuple(base.__iter__(items))))
        elif kind is MappingProxyType:
            found.append(lambda proxy: self._follow(tuple(proxy.values())))
        elif issubclass(kind, weakref.ref):
            found.append(lambda reference: self._waiting.append(weakref.ref.__call__(reference)))
        elif issubclass(kind, threading.local):
            return [lambda local: self._waiting.append(_attributes_of(local, threading.local))]
        elif hasattr(kind, "__next__") and not isinstance(kind.__next__, FunctionType):
            return [self._visit_native_iterator]
        if issubclass(kind, jit.ScriptModule):  # Its tensors are attributes of a C++ object.
            found.append(lambda script: self._follow((*script.parameters(), *script.buffers())))
        if kind not in parts.BY_BASE and (kind.__dictoffset__ or hasattr(kind, "__slots__")):
            found.append(partial(self._visit_instance, parts.instance_access(kind)))
        return found

    def _save(self, access: Access, owner: Any) -> None:
        contents = access.read(owner)
        self.parts.append(Part(owner, access, contents))
        if contents and not access.is_by_value:
            self._follow(contents)

    def _follow(self, items: tuple[Any, ...]) -> None:
        if len(items) <= self._widest:
            self._waiting.extend([item for item in items if type(item) not in _LEAVES])

    def _follow_links(self, names: tuple[str, ...], obj: Any) -> None:
        self._waiting.extend(getattr(obj, name) for name in names)

    def _visit_instance(self, access: Access, obj: Any) -> None:
        attributes = _attributes_of(obj)
        if attributes and _holds_os_resource(obj, attributes):
            self._visit_closed(obj)
        else:
            self._save(access, obj)
            self._waiting.append(attributes)

    def _visit_closed(self, obj: Any) -> None:
        if parts.is_iterator(obj):
            self._save(parts.ITERATOR, obj)

    def _visit_native_iterator(self, iterator: Any) -> None:
        self._save(parts.ITERATOR, iterator)
        self._waiting.extend(parts.inner_iterators(iterator))

    def _visit_tensor(self, tensor: Tensor) -> None:
        self.tensors.append(tensor)
        self._waiting.extend([_attributes_of(tensor), *hooks.tables_of(tensor)])
        # A custom Function's context holds Python objects, such as a checkpoint's arguments.
        # To ask a view for its node might make a new one.
        if not internals.is_view(tensor) and isinstance(tensor.grad_fn, engine.FunctionContext):
            self._waiting.append(tensor.grad_fn)

    def _visit_function(self, function: FunctionType) -> None:
        """A library's globals are its own caches and registries, so only the user's count."""
        home = home_of(function.__globals__.get("__name__"))
        if home == "closed":
            return
        held = function.__defaults__, function.__kwdefaults__, vars(function)
        self._waiting.extend([*(function.__closure__ or ()), *held])
        if home == "user":
            variables, imported = names_in(function.__code__)
            self._waiting.extend(Variable(function.__globals__, name) for name in variables)
            self._waiting.extend(map(sys.modules.get, imported))

    def _visit_class(self, kind: type) -> None:
        home = home_of(kind.__module__)
        if home in ("user", "library"):
            self.parts.append(part := Part.of(kind, parts.CLASS))
            # A library's methods lead only to its own globals, which are not followed.
            members = (m for m in part.contents if home == "user" or not callable(m))
            self._waiting.extend([*kind.__bases__, *members])

    def _visit_python_module(self, module: ModuleType) -> None:
        namespace = _attributes_of(module) or {}
        if home_of(namespace.get("__name__")) == "user":
            self._waiting.extend(Variable(namespace, n) for n in list(namespace) if n[:2] != "__")


def globals_in_reach(roots: Iterable[Any], namespace: dict[str, Any]) -> set[str]:
    """The names in a namespace that the functions in reach of `roots` read or set."""
    owners = (part.owner for part in Reach(roots, is_quick=True).parts)
    return {each.name for each in owners if type(each) is Variable and each.namespace is namespace}


class Names(NamedTuple):
    """The global variables and the modules that a code object names, at any depth."""

    variables: frozenset[str]  # Those outside the code, which it reads or sets.
    imported: frozenset[str]


@lru_cache(4096)
def names_in(code: CodeType) -> Names:
    steps = list(dis.get_instructions(code)) if code.co_names else []
    variables = frozenset(step.argval for step in steps if step.opname in _NAMING)
    imported = frozenset(step.argval for step in steps if step.opname == "IMPORT_NAME")
    inner = [names_in(each) for each in code.co_consts if type(each) is CodeType]
    return Names(variables.union(*(v for v, _ in inner)), imported.union(*(i for _, i in inner)))


def home_of(module_name: Any) -> Home:
    """Whose code a Python module is. The runtime is Python itself, torch and NumPy."""
    name = module_name if type(module_name) is str else ""
    package = name.partition(".")[0]
    if package in _CLOSED_PACKAGES:
        return "closed"
    if package in sys.stdlib_module_names or package in ("torch", "numpy"):
        return "runtime"
    file = str((_attributes_of(sys.modules.get(name)) or {}).get("__file__"))
    return "library" if "site-packages" in file or "dist-packages" in file else "user"


def _attributes_of(obj: Any, base: Any = object) -> dict[str, Any] | None:
    try:
        found = base.__getattribute__(obj, "__dict__")
    except Exception:
        return None
    return found if isinstance(found, dict) else None


def _holds_os_resource(obj: Any, attributes: dict[str, Any]) -> bool:
    """Whether it holds a thread, or is a library's object that holds a lock, file or socket."""
    if issubclass(type(obj), nn.Module):
        return False
    kinds = set(map(type, attributes.values()))
    if any(issubclass(kind, threading.Thread) for kind in kinds):
        return True
    return home_of(type(obj).__module__) != "user" and not _OS_RESOURCES.isdisjoint(kinds)
