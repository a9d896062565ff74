"""Gives each module its path, and each parameter and buffer its name."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor, nn

from tracelab.capture.forward.stacks import user_frames
from tracelab.capture.integrations.wrappers import type_name, wrapped_by
from tracelab.capture.writer import Writer
from tracelab.compat import torch_internals as internals
from tracelab.compat.python import locals_of
from tracelab.records import ModuleRecord, Role
from tracelab.source.definitions import Definition
from tracelab.source.names import index_names, variable_name
from tracelab.source.sightings import Look
from tracelab.source.traits import Traits


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def matches(path: str, globs: tuple[str, ...]) -> bool:
    return any(path == glob or fnmatchcase(path, glob) for glob in globs)


class Ownership(NamedTuple):
    """The first module that was seen to hold a parameter or a buffer, and under which name."""

    tensor: Tensor  # Held, so that no other tensor gets its `id`.
    role: Role
    module: ModuleRecord
    name: str


class Modules:
    """Every module of every model that the trace has met, by its `id`.

    The first model has the path "", and each further one is named after its variable.
    """

    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        self.records: dict[int, ModuleRecord] = {}
        self.wrappers: dict[int, nn.Module] = {}
        self.live: dict[int, nn.Module] = {}  # Held, so that no id is used twice.
        self.owners: dict[int, Ownership] = {}
        self.roots: list[nn.Module] = []
        self._look = Look()
        self._outdated: set[type] = set()
        self._paths: set[str] = set()
        self._stateless: dict[int, dict[ModuleRecord, ModuleRecord]] = {}  # By id, then caller.

    def knows(self, module: nn.Module) -> bool:
        return id(module) in self.records or id(module) in self.wrappers

    def record_of(self, module: nn.Module, around: ModuleRecord | None) -> ModuleRecord | None:
        """A module with no name and no state gets a path inside each module that calls it."""
        record, by_caller = self.records.get(id(module)), self._stateless.get(id(module))
        if record is None or by_caller is None or around is None:
            return record
        if around not in by_caller:
            path = self._unique(join(around.path, f"<{type(module).__name__}>"))
            by_caller[around] = replace(record, path=path, root=around.root)
            self._paths.add(path)
            self.writer.modules.append(by_caller[around])
        return by_caller[around]

    def with_records(self) -> Iterator[tuple[nn.Module, ModuleRecord]]:
        """A stateless module comes once for each of its paths."""
        for key, module in self.live.items():
            for record in self._stateless.get(key, {}).values() or [self.records[key]]:
                yield module, record

    def meet(
        self, module: nn.Module, parent: nn.Module | None, frame: FrameType, stop: FrameType | None
    ) -> None:
        """Place a module that has no path yet."""
        frames = list(user_frames(frame, stop))
        caller = (frames[0].f_code, frames[0].f_lineno) if frames else None
        if parent is not None:
            self._adopt_unregistered(module, parent, frames, caller)
            return
        # In `model.generate(x)` the root is the model, whichever child runs first.
        for outer in reversed(frames):
            owner = locals_of(outer).get("self")
            if isinstance(owner, nn.Module) and any(m is module for m in owner.modules()):
                self.adopt_root(owner, outer.f_back)
                self._adopt_new_children(owner)
                return
        self.adopt_root(module, frame)

    def adopt_root(self, module: nn.Module, frame: FrameType | None, name: str = "") -> None:
        if self.knows(module):
            return
        frames = list(user_frames(frame))[:3]
        name = name or variable_name(module, frames) or type(module).__name__.lower()
        caller = (frames[0].f_code, frames[0].f_lineno) if frames else None
        holds_first = bool(self.roots) and any(m is self.roots[0] for m in module.modules())
        path = self._unique(name) if self.roots and not holds_first else ""
        definition = Definition(self._traits(module), name, caller=caller)
        root = 0 if holds_first else len(self.roots)
        self.roots.insert(root, module)
        self._adopt(module, path, definition, root, registered=True, again=holds_first)

    def _adopt_new_children(self, parent: nn.Module) -> None:
        """Children can be added or swapped while the model runs."""
        for holder in parent.modules():
            record = self.records.get(id(holder))
            for name, child in internals.own_children(holder).items() if record else ():
                if record and child is not None and id(child) not in self.records:
                    definition = Definition(self._traits(child), name, record.define)  # type: ignore[arg-type]
                    path = join(record.path, name)
                    self._adopt(child, path, definition, record.root, record.registered)

    def _adopt_unregistered(
        self, module: nn.Module, parent: nn.Module, frames: list[FrameType], caller: Any
    ) -> None:
        self._adopt_new_children(parent)
        if self.knows(module):
            return
        around = self.records[id(parent)]
        name = index_names({"": parent}, 3).get(id(module), "").removeprefix(".")
        is_model = not name and next(module.parameters(), None) is not None
        if is_model and frames and id(module) in index_names(frames[0].f_globals, 0):
            self.adopt_root(module, frames[0])  # A global model, used by this one.
            return
        definition = Definition(self._traits(module), name, around.define, caller)  # type: ignore[arg-type]
        if not name:
            definition = Definition(self._traits(module), "", caller=caller)
        path = self._unique(join(around.path, name or f"<{type(module).__name__}>"))
        self._adopt(module, path, definition, around.root, registered=False)
        has_state = is_model or next(module.buffers(), None) is not None
        if not name and not has_state and not internals.own_children(module):
            if record := self.records.get(id(module)):
                self._stateless[id(module)] = {around: record}

    def _adopt(
        self,
        top: nn.Module,
        top_path: str,
        top_definition: Definition,
        root: int,
        registered: bool,
        again: bool = False,
    ) -> None:
        waiting = [(top, top_path, top_definition)]
        seen = set()
        slots: dict[int, tuple[str, ...]] = {}
        while waiting:
            module, path, definition = waiting.pop()
            if id(module) in seen or (id(module) in self.records and not again):
                continue
            seen.add(id(module))
            if (inner := wrapped_by(module)) is not None:
                self.wrappers[id(module)] = module
                waiting.append(
                    (
                        inner,
                        path,
                        Definition(self._traits(inner), definition.name, definition.parent),
                    )
                )
                continue
            if id(module) not in self.records:
                self.records[id(module)] = ModuleRecord(path, "", registered=registered, root=root)
                self.writer.modules.append(self.records[id(module)])
                self.live[id(module)] = module
            record = self.records[id(module)]
            record.path, record.define, record.slots = path, definition, slots.get(id(module), ())
            self._paths.add(path)
            self.read(module)
            slots |= _repeated_children(module, path)
            for name, child in reversed(list(internals.own_children(module).items())):
                if child is not None:
                    waiting.append(
                        (child, join(path, name), Definition(self._traits(child), name, definition))
                    )

    def read(self, module: nn.Module) -> None:
        """Note a module's class and tensors. Lazy and sharded modules change them as they run."""
        record = self.records[id(module)]
        record.type = type_name(module)
        parameters = [(k, p) for k, p in internals.own_parameters(module).items() if p is not None]
        for name, parameter in parameters:
            self.owners.setdefault(id(parameter), Ownership(parameter, "parameter", record, name))
        for name, buffer in internals.own_buffers(module).items():
            if buffer is not None:
                self.owners.setdefault(id(buffer), Ownership(buffer, "buffer", record, name))
        if parameters:
            record.trainable = tuple(name for name, p in parameters if p.requires_grad)
            own = (p for _, p in parameters if self.owners[id(p)].module is record)
            record.parameter_count = sum(parameter.numel() for parameter in own)

    def owner(self, tensor: Tensor) -> tuple[Role, str] | None:
        found = self.owners.get(id(tensor))
        return found and (found.role, join(found.module.path, found.name))

    def _traits(self, module: nn.Module) -> Traits:
        if type(module) not in self._outdated and self._look.has_changed(module):
            self._outdated.add(type(module))
            self.writer.note(
                "old-model",
                f"The class {type(module).__name__} has changed since this model was made.",
                "To run the class as it is now, make the model again.",
            )
        return Traits.of(module, self._look)

    def _unique(self, path: str) -> str:
        candidate, number = path, 1
        while candidate in self._paths:
            number += 1
            candidate = f"{path}#{number}"
        return candidate


def _repeated_children(module: nn.Module, path: str) -> dict[int, tuple[str, ...]]:
    """For each module that fills several slots of a container, by its `id`, their paths."""
    if not isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict):
        return {}
    paths: dict[int, tuple[str, ...]] = {}
    for name, child in internals.own_children(module).items():
        paths[id(child)] = (*paths.get(id(child), ()), join(path, name))
    return {key: names for key, names in paths.items() if len(names) > 1}


def is_training(module: nn.Module) -> bool:
    """A frozen script module has no such flag."""
    return bool(getattr(module, "training", False))
