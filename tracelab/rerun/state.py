"""Checks that what the traced code could read, apart from its tensors' numbers, is as it was."""

from __future__ import annotations

import weakref
from collections import defaultdict
from functools import cached_property, partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from tracelab.capture.conditions import Conditions, Holder, Structure, ambient_modes
from tracelab.capture.modules import join
from tracelab.capture.observations import AUTOCAST_READERS, GRAD, GRAD_READERS
from tracelab.capture.portraits import (
    MISSING,
    Change,
    Digest,
    HeldTensor,
    Parts,
    Path,
    tensors_of,
)
from tracelab.capture.variables import Variable
from tracelab.compat import torch_internals as internals
from tracelab.compat.accesses import Access, Use
from tracelab.records import Stack, ValueRecord, source_of
from tracelab.rerun import guards
from tracelab.rerun.mentions import Mentions
from tracelab.tensors.nesting import ATOMS

_READING_ALL_ATTRIBUTES = ("vars", "asdict", "astuple", "__dict__")
_READING_ALL_BUFFERS = ("buffers", "named_buffers", "state_dict")


class State:
    """Each `check` method raises ReplayError, or returns nothing."""

    def __init__(self, conditions: Conditions) -> None:
        self.conditions = conditions
        self.run = conditions.run
        self.mentions = Mentions(conditions)
        # By the `id` of the weak reference, which still tells a tensor when that is gone.
        self._refs = [weakref.ref(tensor) for tensor in conditions.externals.values()]
        values = (self.run.values[index] for index in conditions.externals)
        self._values = dict(zip(map(id, self._refs), values, strict=True))

    def check_own_changes(self) -> None:
        """The traced code must not have changed what its next call would read."""
        conditions = self.conditions
        if conditions.obstacle:
            self._refuse(f"it {conditions.obstacle.reason}", conditions.obstacle.stack, fix="")
        for holder in conditions.holders:
            for change in holder.own_changes.values():
                self._check_own_change(holder, change)
        # The methods of a generator are written in C, and a seed may be the one that it had.
        if any("default_generator" in code.co_names for code in conditions.codes):
            access = self.mentions.own_read_of(("default_generator",))
            self._refuse("it may set torch's random state", self.mentions.stack_of(access), fix="")
        if conditions.drew_outside_torch:
            access = self.mentions.own_read_of(("random", "rng", "choice", "shuffle", "uniform"))
            stack = self.mentions.stack_of(access)
            self._refuse("it drew random numbers outside torch", stack, fix="")

    def check_later_changes(self) -> None:
        self._check_structure()
        self._check_modes()
        replaced: dict[int, Any] = {}
        for holder in self.conditions.holders:
            for change in holder.changes():
                if isinstance(change.old, HeldTensor):
                    replaced[id(change.old.ref)] = change.new
                ends = range(len(change.path) + 1)
                if not any(change.path[:end] in holder.own_changes for end in ends):
                    self._check_later_change(holder, change)
        self._check_ties()
        for read in self.conditions.outside_reads:
            tensor = replaced.get(id(read.tensor), read.tensor())
            if id(read.tensor) not in self._values and isinstance(tensor, Tensor):
                found = read.func(tensor, *read.args, **read.kwargs)
                guards.expect_read(found, read.result, *guards.read_labels(read.func, read.stack))

    def check_inputs(
        self, values: list[ValueRecord], names: list[str], given: list[Tensor]
    ) -> None:
        """An input that the code also reaches by another way must stay the same tensor."""
        for value, name, tensor in zip(values, names, given, strict=True):
            if self.conditions.externals.get(value.index) is tensor:
                continue
            for holder, path in self._places.get(value, ()):
                is_owned = value.role != "input" and isinstance(holder.source, nn.Module)
                if (access := self._read_of(holder, path)) or is_owned:
                    self._refuse(
                        f"the argument {name} was the same tensor as {_name(holder, path)}, "
                        "so the trace cannot tell them apart",
                        self._stack_near(holder, access),
                        fix="Trace again with a copy as the argument.",
                    )

    def _check_own_change(self, holder: Holder, change: Change) -> None:
        name, path = _name(holder, change.path), change.path
        if change.is_draw:
            stack = self._stack_near(holder, self._read_of(holder, change.path))
            self._refuse(f"it drew random numbers outside torch, from {name}", stack, fix="")
        if used := self._first_use(change.old):
            # `self.last = x` replaces an argument of the call before, which may be this one's too.
            is_argument = self._values[id(used[0])] in self._arguments
            if not is_argument or self.mentions.carried(*_last_name(holder, path)):
                self._refuse(f"it read {name} and then replaced it", used[1], fix="")
        if isinstance(change.old, HeldTensor):
            return  # A read of that tensor would be in the trace.
        if change.old is MISSING and path and not path[-1].is_attribute:
            access = self.mentions.read_of(*_last_name(holder, path), Use.PROBES)
        else:
            access = self.mentions.carried(*_last_name(holder, path))
        if access:
            self._refuse(
                f"it read {name} and then changed it, so its next call may do something else",
                self._stack_near(holder, access),
                fix="If only the first call changes it, trace again.",
            )

    def _check_later_change(self, holder: Holder, change: Change) -> None:
        path, old, new = change
        is_own = isinstance(holder.source, nn.Module) and len(path) == 1
        used = self._first_use(old)
        if isinstance(old, HeldTensor) and isinstance(new, Tensor):
            value = self._values.get(id(old.ref))
            if value is None or self.conditions.live_tensor(value) is new:
                return
            if is_own and value not in self.run.inputs and value.name != _name(holder, path):
                return  # It was tied to another module's.
            if value.role == "input" and (value in self._arguments or not self.run.signature):
                return  # The replay is given this tensor.
        access = self._read_of(holder, path)
        if is_own and old is MISSING and isinstance(new, Tensor):
            access = access or self.mentions.own_read_of(_READING_ALL_BUFFERS)
        is_parameter = is_own and isinstance(new, nn.Parameter)
        # A function knows what a partial binds by another name, so any such setting counts.
        is_bound = getattr(holder.portrait, "kind", None) is partial and type(old) in ATOMS
        is_forward = is_own and path[0].key == "forward"
        if access or (is_own and used) or is_parameter or is_bound or is_forward:
            stack = used[1] if used else self._stack_near(holder, access)
            self._refuse(f"{_name(holder, path)} {difference(old, new)}", stack)

    def _check_structure(self) -> None:
        conditions = self.conditions
        for path, (module, old) in conditions.modules.items():
            if (new := Structure.of(module)) == old:
                continue
            name, stack = path or "the model", self._call_stacks.get(path)
            if new.training != old.training:
                mode = "training" if old.training else "eval"
                self._refuse(f"it needs {name} to be in {mode} mode", stack)
            if new.children != old.children:
                self._refuse(f"the layers of {name} have changed since the trace", stack)
            if (new.kind, new.forward) != (old.kind, old.forward):
                self._refuse(f"the class of {name} has changed since the trace", stack)
            if path in self._call_stacks:
                self._refuse(f"the hooks of {name} have changed since the trace", stack)
        for name, (module, old) in conditions.bystanders.items():
            new = Structure.of(module)
            if new.children != old.children:
                self._refuse(f"the layers of {name} have changed since the trace", None)
            if new.training != old.training and (read := self.mentions.own_read_of(["training"])):
                self._refuse(
                    f"the training mode of {name} has changed", self.mentions.stack_of(read)
                )
        if self.run.calls and internals.global_hook_ids() != conditions.global_hooks:
            reason = "the hooks for all modules have changed since the trace"
            self._refuse(reason, self.run.calls[0].stack)

    def _check_modes(self) -> None:
        """The graph follows the caller's modes, unless the code's own course depends on them."""
        conditions, new = self.conditions, ambient_modes()
        old = conditions.modes
        if new[GRAD] != old[GRAD]:
            reason = f"it depends on the grad mode, which was {'on' if old[GRAD] else 'off'}"
            for stack in [
                *self._reads_by(GRAD_READERS),
                *conditions.bare_switches,
                *self._encoders,
            ]:
                self._refuse(reason, stack)
        for device in (new.keys() | old.keys()) - {GRAD}:
            if new.get(device) != old.get(device):
                reason = f"it depends on autocast, which was {old.get(device, 'off')} on {device}"
                for stack in self._reads_by(AUTOCAST_READERS):
                    self._refuse(reason, stack)
                # A block that names no dtype takes the one around it.
                for before, modes in conditions.switches:
                    if modes.get(device) not in (None, torch.get_autocast_dtype(device)):
                        if modes[device] == conditions.autocast_defaults.get(device):
                            self._refuse(reason, self._stack_at(before))

    def _reads_by(self, readers: tuple[str, ...]) -> list[Stack]:
        """Where the code took one of these functions from `torch`, or names an imported one."""
        conditions = self.conditions
        stacks = [stack for reader, stack in conditions.mode_reads.items() if reader in readers]
        for reader in readers:
            if any(reader in namespace for namespace in conditions.codes.values()):
                if access := self.mentions.read_of(reader, False):
                    stacks.append(self.mentions.stack_of(access))
        return stacks

    def _check_ties(self) -> None:
        """A tensor that several modules held is one value, so they must still agree."""
        for value, places in self._ties.items():
            tensor = self.conditions.live_tensor(value)
            for holder, path in places:
                other = getattr(holder.source, path[0].key, None)
                if other is not tensor and not self._is_as_good(value, tensor, other):
                    reason = f"{_name(holder, path)} was the same tensor as {value.name}"
                    self._refuse(reason, self._uses.get(value))

    def _is_as_good(self, value: ValueRecord, tensor: Tensor, other: Any) -> bool:
        """`model.double()` gives each module its own copy of a shared buffer."""
        if not isinstance(other, Tensor) or other.requires_grad or tensor.requires_grad:
            return False
        if (other.dtype, other.device) != (tensor.dtype, tensor.device):
            return False
        is_written = any(value.storage in op.writes for op in self.run.ops)
        return not is_written and torch.equal(other, tensor)

    def _read_of(self, holder: Holder, path: Path) -> Access | None:
        """Where the code reads the last name on the way to a place, if it reads all of them."""
        names = [step.key for step in path if step.is_attribute and not step.key.startswith("__")]
        found = [self.mentions.read_of(name, True) for name in names]
        if found[isinstance(holder.source, nn.Module) :] and not found[-1]:
            found[-1] = self.mentions.own_read_of(_READING_ALL_ATTRIBUTES)
        if isinstance(holder.source, Variable) and holder.name != "self":
            found.insert(0, self.mentions.read_of(holder.name, False))
        return found[-1] if found and all(found) else None

    def _first_use(self, portrait: Any) -> tuple[weakref.ref[Tensor], Stack] | None:
        """A tensor of the portrait that an op took, with the place of that op."""
        for _, ref in tensors_of(portrait):
            if (value := self._values.get(id(ref))) in self._uses:
                return ref, self._uses[value]
        return None

    def _stack_near(self, holder: Holder, access: Access | None) -> Stack:
        is_module = isinstance(holder.source, nn.Module)
        call = self._call_stacks.get(holder.name) if is_module else None
        return self.mentions.stack_of(access) or call

    def _stack_at(self, index: int) -> Stack:
        return self.run.ops[min(index, len(self.run.ops) - 1)].stack if self.run.ops else None

    def _refuse(self, reason: str, stack: Stack, fix: str = "Trace again.") -> NoReturn:
        guards.refuse(guards.where(stack if source_of(stack) else self._stack_at(0)), reason, fix)

    @cached_property
    def _arguments(self) -> set[ValueRecord]:
        return set(self.run.signature.values if self.run.signature else ())

    @cached_property
    def _uses(self) -> dict[ValueRecord, Stack]:
        """The first op that took each value, or None for one that was only returned."""
        returned: dict[ValueRecord, Stack] = dict.fromkeys(self.run.outputs)
        return returned | {value: op.stack for op in reversed(self.run.ops) for value in op.inputs}

    @cached_property
    def _call_stacks(self) -> dict[str, Stack]:
        return {call.module.path: call.stack for call in reversed(self.run.calls)}

    @cached_property
    def _encoders(self) -> list[Stack]:
        """With no gradients, torch's encoder skips padded positions and gives zeros there."""
        return [
            call.stack
            for call in self.run.calls
            if call.module.type == nn.TransformerEncoder.__name__
            and not call.training
            and "src_key_padding_mask" in call.input_names
        ]

    @cached_property
    def _places(self) -> dict[ValueRecord, list[tuple[Holder, Path]]]:
        """Where each tensor from outside was held when the trace began, and not replaced by it."""
        places = defaultdict(list)
        for holder in self.conditions.holders:
            for path, ref in tensors_of(holder.portrait):
                if (value := self._values.get(id(ref))) and path not in holder.own_changes:
                    places[value].append((holder, path))
        return places

    @cached_property
    def _ties(self) -> dict[ValueRecord, list[tuple[Holder, Path]]]:
        owned: dict[ValueRecord, list[tuple[Holder, Path]]] = {
            value: [(h, p) for h, p in places if isinstance(h.source, nn.Module) and len(p) == 1]
            for value, places in self._places.items()
            if value in self._uses and value not in self.run.inputs
        }
        return {value: places for value, places in owned.items() if len(places) > 1}


def _name(holder: Holder, path: Path) -> str:
    steps = "".join(map(str, path))
    is_module = isinstance(holder.source, nn.Module)
    return join(holder.name, steps[1:]) if is_module else holder.name + steps


def _last_name(holder: Holder, path: Path) -> tuple[str, bool]:
    """The last attribute on a path, or else the variable, and which of the two it is."""
    step = next((step for step in reversed(path) if step.is_attribute), None)
    return (step.key, True) if step else (holder.name, False)


def difference(old: Any, new: Any) -> str:
    if isinstance(old, Parts | Digest):
        return "has changed since the trace"
    if isinstance(old, HeldTensor) and isinstance(new, Tensor):
        return "is another tensor now"
    if isinstance(old, nn.Module) and isinstance(new, nn.Module):
        return "is another module now"
    was = "a tensor" if isinstance(old, HeldTensor) else f"{old!r:.60}"
    return f"was {was}, and now is {'a tensor' if isinstance(new, Tensor) else f'{new!r:.60}'}"
