"""The circumstances in which a trace ran. A replay must know them, beside the ops."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn

from tracelab.capture.backup import GlobalRandom
from tracelab.capture.modules import is_training, join
from tracelab.capture.observations import GRAD, Modes, ModeSwitch, Obstacle, OutsideRead, TensorHook
from tracelab.capture.operations import autocast_state
from tracelab.capture.portraits import GENERATORS, Change, Painter, Path, changes
from tracelab.capture.recorder import Recorder
from tracelab.capture.results import Template
from tracelab.capture.source.names import positional_names
from tracelab.capture.variables import (
    Variable,
    functions_of,
    globals_of,
    helpers_of,
    users_functions,
    variables_of,
)
from tracelab.compat import torch_internals as internals
from tracelab.records import Run, Stack, ValueRecord
from tracelab.tensors.nesting import ATOMS, accessor, children, outline

_DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu")


class Structure(NamedTuple):
    """What decides which code a call of a module runs."""

    training: bool
    kind: type
    forward: Any
    children: list[tuple[str, nn.Module]]
    hooks: tuple[tuple[int, ...], ...]

    @staticmethod
    def of(module: nn.Module) -> Structure:
        kind, layers = type(module), list(internals.own_children(module).items())
        forward = vars(kind).get("forward")
        return Structure(is_training(module), kind, forward, layers, internals.hook_ids(module))


class ModuleState(NamedTuple):
    module: nn.Module
    structure: Structure  # At the end of the trace.


class Holder(NamedTuple):
    """Something that the code can read Python values from: a module, a variable or an argument."""

    name: str
    source: nn.Module | Variable
    portrait: Any  # From before the code used it.
    own_changes: dict[Path, Change]  # Those that the traced code made, with types in `new`.

    def changes(self) -> Iterable[Change]:
        source = self.source
        return changes(self.portrait, source.read() if isinstance(source, Variable) else source)


class Conditions:
    """Made when a trace starts, and completed by `read` when it ends. It holds the live model."""

    def __init__(self, run: Run, namespaces: Iterable[Mapping[str, Any]] = ()) -> None:
        self.run = run
        self.modes = ambient_modes()
        self.autocast_defaults = {kind: torch.get_autocast_dtype(kind) for kind in _DEVICE_TYPES}
        self.function: Any = None  # None for a cell or a block.
        self.functions: list[FunctionType] = []  # It, and the helpers that it names.
        self.arguments: dict[str, dict[str, Any]] = {}  # The outline of each, by its name.
        self.objects: dict[str, Holder] = {}  # The leaves of those that can change, by path.
        self.bound: list[Holder] = []  # Arguments that a replay uses and is not given again.
        self.template: Template | None = None  # None if the code did not reach its end.
        self.modules: dict[str, ModuleState] = {}  # By path.
        self.bystanders: dict[str, ModuleState] = {}  # In reach of the code, and never called.
        self.global_hooks: tuple[tuple[int, ...], ...] = ()
        self.holders: list[Holder] = []
        self.classes: set[type] = set()  # Of the objects in the holders.
        self.codes: dict[CodeType, Mapping[str, Any]] = {}  # The user's that ran, with globals.
        self.externals: dict[int, Tensor] = {}  # The tensors from outside, by value.
        self.outside_reads: list[OutsideRead] = []
        self.hooks: list[TensorHook] = []
        self.switches: list[ModeSwitch] = []
        self.bare_switches: list[Stack] = []
        self.mode_reads: dict[str, Stack] = {}
        self.obstacle: Obstacle | None = None
        self.drew_outside_torch = False
        self._in_reach: list[tuple[str, nn.Module]] = []
        self._held_functions: list[FunctionType] = []  # In attributes, in containers and as hooks.
        self.global_random = GlobalRandom()
        self._seed = torch.initial_seed()
        self._generators = [
            (generator, Painter().paint(generator))
            for namespace in namespaces
            for generator in list(namespace.values())
            if type(generator) in GENERATORS
        ]

    def read_call(self, function: Any, arguments: dict[str, Any]) -> None:
        """Note what the traced function is given, and what else it can reach, before it runs."""
        painter = Painter()
        self.function, self.functions = function, functions_of(function)
        self.arguments = {name: outline(item, name) for name, item in arguments.items()}
        for leaves in self.arguments.values():
            for path, leaf in leaves.items():
                if type(leaf) not in ATOMS and leaf is not Tensor:
                    self.objects[path] = self._hold(Variable(path, {path: leaf}), painter)
        # An op's record holds the very array that the trace was given, and `outline` only a copy.
        for name, item in arguments.items():
            for path, array in _arrays_in(item, name):
                self.bound.append(self._hold(Variable(path, {path: array}), painter))
        if isinstance(function, partial):
            names = positional_names(function.func, len(function.args))
            bound = dict(zip(names, function.args, strict=True)) | function.keywords
            self.bound += [self._hold(Variable(name, bound), painter) for name in bound]
        variables = {v.key: v for each in self.functions for v in variables_of(each)}
        owner = getattr(function, "__self__", function)
        if not isinstance(owner, nn.Module | FunctionType | partial):
            variables["self", 0] = Variable("self", {"self": owner})
        self.holders += [self._hold(variable, painter) for variable in variables.values()]
        self.classes |= painter.classes
        self._held_functions += painter.functions

    def read(self, recorder: Recorder) -> None:
        modules, observations = recorder.modules, recorder.operations.observations
        self.externals, self.codes = recorder.tracker.externals, recorder.stacks.user_codes
        self.outside_reads, self.hooks = observations.outside_reads, observations.hooks
        self.switches, self.mode_reads = observations.switches, observations.mode_reads
        self.bare_switches = list(observations.bare_switches.values())
        self.global_hooks = internals.global_hook_ids()
        for key, module in modules.live.items():
            path = modules.records[key].path
            self.modules[path] = ModuleState(module, Structure.of(module))
            portrait = modules.portraits.get(key) or Painter().paint_module(module)
            self.holders.append(Holder(path, module, portrait, {}))
        self.classes |= modules.painter.classes
        self._held_functions += modules.painter.functions
        for holder in self.holders:
            for change in holder.changes():
                holder.own_changes[change.path] = change._replace(new=type(change.new))
        self._add_hooks()
        self._add_other_globals()
        self._add_bystanders(modules.live.keys() | modules.wrappers.keys())

        self.drew_outside_torch = self.global_random.has_changed() or any(
            any(changes(portrait, generator)) for generator, portrait in self._generators
        )
        self.obstacle = observations.obstacle or observations.rewritten_array()
        if not self.obstacle and torch.initial_seed() != self._seed:
            self.obstacle = Obstacle("set torch's random state", None)
        if not self.obstacle and recorder.tracker.has_visitors:
            self.obstacle = Obstacle("brought offloaded weights to the device", None)

    def live_tensor(self, value: ValueRecord) -> Tensor:
        """What the model holds under this name now. `model.double()` replaces its buffers."""
        path, _, name = (value.name or "").rpartition(".")
        owner = None if value in self.run.inputs else self.modules.get(path)
        held = getattr(owner.module, name, None) if owner else None
        return held if isinstance(held, Tensor) else self.externals[value.index]

    def _hold(self, variable: Variable, painter: Painter) -> Holder:
        holder = Holder(variable.name, variable, painter.paint(variable.read()), {})
        self._in_reach += [(variable.name, module) for module in painter.modules]
        painter.modules.clear()
        return holder

    def _add_bystanders(self, known: set[int]) -> None:
        """The code can take a weight, a setting or a layer from a module that it never calls."""
        painter = Painter()
        for name, top in self._in_reach:
            for inner, module in top.named_modules() if id(top) not in known else ():
                if id(module) not in known:
                    known.add(id(module))
                    path = join(name, inner)
                    path += f"#{len(self.bystanders)}" if path in self.bystanders else ""
                    self.bystanders[path] = ModuleState(module, Structure.of(module))
                    self.holders.append(Holder(path, module, painter.paint_module(module), {}))
        self.classes |= painter.classes | {type(each.module) for each in self.bystanders.values()}

    def _add_hooks(self) -> None:
        """A hook can be an object, a method or a partial, and so have a state of its own."""
        painter = Painter()
        for state in self.modules.values():
            for hook in internals.forward_hooks(state.module):
                self.holders.append(self._hold(Variable("self", {"self": hook}), painter))
                self._held_functions += users_functions([vars(type(hook)).get("__call__")])
        self.classes |= painter.classes
        self._held_functions += painter.functions

    def _add_other_globals(self) -> None:
        """The variables of code that was found only as the trace ran."""
        if self.function is None:
            return  # A cell takes the tensors in its globals as inputs.
        held = users_functions(self._held_functions)
        codes = self.codes | {f.__code__: f.__globals__ for f in [*self.functions, *held]}
        kinds = {state.structure.kind for state in self.modules.values()}
        helpers = helpers_of(codes, kinds | self.classes)
        self.functions = [*self.functions, *held, *helpers]
        others = [each for item in self.codes.items() for each in globals_of(*item)]
        others += [each for helper in helpers for each in variables_of(helper)]
        # A library's containers are mostly caches, which change without harm.
        variables = [each for each in others if _is_simple(each.read())]
        variables += [each for function in held for each in variables_of(function)]
        known = {h.source.key for h in self.holders if isinstance(h.source, Variable)}
        for variable in {each.key: each for each in variables if each.key not in known}.values():
            portrait = Painter().paint(variable.read())
            self.holders.append(Holder(variable.name, variable, portrait, {}))


def _is_simple(obj: Any) -> bool:
    return type(obj) in ATOMS or type(obj) is FunctionType or isinstance(obj, Tensor)


def ambient_modes() -> Modes:
    """The grad mode, and the dtype of autocast for each type of device on which it is on."""
    states = map(autocast_state, _DEVICE_TYPES)
    return {GRAD: torch.is_grad_enabled(), **dict(filter(None, states))}


def _arrays_in(obj: Any, name: str, depth: int = 4) -> Iterator[tuple[str, Any]]:
    if type(obj) is numpy.ndarray:
        yield name, obj
    elif depth:
        for key, item in children(obj) or ():
            if type(item) not in ATOMS:
                yield from _arrays_in(item, name + accessor(obj, key), depth - 1)
