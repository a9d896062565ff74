"""Turns a live trace into a frozen program: a torch.fx.GraphModule with guards on its tensors."""

from __future__ import annotations

import keyword
import operator
import re
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, fx

from tracelab.capture.conditions import GRAD, Conditions, Modes
from tracelab.capture.observations import TensorHook
from tracelab.capture.operations import device_type_of
from tracelab.checks.coverage import HIDDEN_BY
from tracelab.compat.hooks import has_backward_hooks
from tracelab.errors import ReplayError
from tracelab.ops import Kind, Tag, argument, describe, has_tag, spec_of
from tracelab.records import OpRecord, SizeRead, Stack, ValueRecord, one_line, sources_of
from tracelab.rerun import guards
from tracelab.rerun.guards import AGAIN, SYMBOLIC, where

_STRIDE_READERS = ("stride", "is_contiguous", "storage_offset", "as_strided", "dim_order")
_DEEPEST_NAME = 100  # fx nests a call for each part of a name, and Python parses only 200.
_LITERALS = (bool, int, float, complex, str, type(None), type(...))
_TORCH_LITERALS = (torch.dtype, torch.device, torch.memory_format, torch.layout)


def replay_inputs(conditions: Conditions) -> tuple[list[ValueRecord], list[str]]:
    """The tensors that a replay takes, with their names."""
    if signature := conditions.run.signature:
        return signature.values, signature.names
    values = [value for value in conditions.run.inputs if value.role == "input"]
    return values, [value.name or "input" for value in values]


def to_fx(conditions: Conditions) -> fx.GraphModule:
    _refuse_if_unrepeatable(conditions)
    return _Builder(conditions).build()


def _refuse_if_unrepeatable(conditions: Conditions) -> None:
    run = conditions.run
    if conditions.template is None:
        raise ReplayError("This trace cannot be replayed: its recording did not reach the end.")
    if obstacle := conditions.obstacle:
        guards.refuse(where(obstacle.stack), f"it {obstacle.reason}", "")
    written = {storage for op in run.ops for storage in op.writes}
    for op in run.ops:
        reason = None
        if op.opaque == "inlined":
            continue
        if op.error:
            reason = "raised an exception, which the code caught"
        elif isinstance((op.kwargs or {}).get("generator"), torch.Generator):
            reason = "draws from a generator of its own, which the code may have seeded"
        elif spec_of(op).kind is Kind.GET_GRAD:
            reason = "reads .grad, and a replay runs no backward pass"
        elif op.opaque not in (None, "function", "script") or op.func is None:
            reason = HIDDEN_BY[op.opaque or "unknown"]
        elif not op.inputs and spec_of(op).kind is Kind.IMPORT:
            if any(v.storage in written for v in op.outputs) and not isinstance(
                op.args[0], list | tuple
            ):
                reason = "shares an array that the run wrote to"
        if reason:
            raise ReplayError(f"The trace is pinned by {where(op.stack)}: {op.name} {reason}.")
    for note in run.notes:
        if note.kind == "unseen" and note.source:
            raise ReplayError(f"The trace is pinned by {note.source}. {note.message}")


class _Builder:
    def __init__(self, conditions: Conditions) -> None:
        self.conditions = conditions
        self.run = conditions.run
        self.graph = fx.Graph()
        self.nodes: dict[int, fx.Node] = {}
        self.attributes: dict[str, Tensor] = {}
        self.last_write = {storage: op.index for op in self.run.ops for storage in op.writes}
        self.deferred = {index for block in self.run.checkpoints for index in block}
        self.reads = [*_early_reads(conditions), *self.run.size_reads]
        self.stride_sensitive = _stride_sensitive(self.run.ops, self.reads)

    def build(self) -> fx.GraphModule:
        run, graph, template = self.run, self.graph, self.conditions.template
        assert template is not None
        self._add_inputs()
        reads, hooks = defaultdict(list), defaultdict(list)
        for read in self.reads:
            reads[read.before].append(read)
        for hook in self.conditions.hooks:
            hooks[hook.before].append(hook)
        for index in range(len(run.ops) + 1):
            for read in reads.get(index, ()):
                self._add_pin(read)
            for hook in hooks.get(index, ()):
                self._add_hook(hook)
            if index < len(run.ops) and run.ops[index].opaque != "inlined":
                self._add_op(run.ops[index])
        self._guard_backward_hooks()
        results = [self._node(value) for value in template.values]
        if template.is_bare and results:
            graph.output(results[0])
        else:
            graph.output(graph.call_function(_named(template.build, "build_output"), (results,)))
        module = fx.GraphModule(self.attributes, graph, class_name="Traced")
        module.meta.update(run.metadata)
        return module

    def _add_inputs(self) -> None:
        values, names = replay_inputs(self.conditions)
        taken = {"self", "torch", "operator", "tracelab", "getattr", "slice"}
        placeholders = []
        for name in names:
            name = re.sub(r"\W+", "_", name).strip("_") or "input"
            while name in taken or keyword.iskeyword(name) or not name.isidentifier():
                name = f"{name}_" if name.isidentifier() else f"input_{len(taken)}"
            taken.add(name)
            placeholders.append(self.graph.placeholder(name))
        for value, name, node in zip(values, names, placeholders, strict=True):
            first = self.nodes.setdefault(value.index, node)
            if first is not node:
                both = f"{names[values.index(value)]} and {name}"
                self.graph.call_function(guards.expect_same, (first, node, both))

    def _node(self, value: ValueRecord) -> fx.Node:
        while value.index not in self.nodes and value.earlier is not None:
            value = self.run.values[value.earlier]  # Written in place: it is the same tensor.
        if value.index not in self.nodes:
            # The name goes into generated code, so only harmless characters stay.
            name = re.sub(r"[^\w.]+", "_", value.name or "constant").strip("._")
            is_loose = value in self.run.inputs or hasattr(fx.GraphModule, name.split(".")[0])
            is_loose |= name.count(".") > _DEEPEST_NAME
            if is_loose or name in self.attributes or ".." in name or not name:
                name = f"constant{value.index}_{name.replace('.', '_')}"
            self.attributes[name] = self.conditions.live_tensor(value)
            self.nodes[value.index] = self.graph.get_attr(name)
        return self.nodes[value.index]

    def _argument(self, item: Any) -> Any:
        if isinstance(item, ValueRecord):
            return self._node(item)
        if type(item) in (list, tuple, torch.Size):
            return (list if isinstance(item, list) else tuple)(map(self._argument, item))
        if type(item) is dict:
            return {key: self._argument(each) for key, each in item.items()}
        if isinstance(item, slice):
            return slice(*self._argument([item.start, item.stop, item.step]))
        if type(item) in _LITERALS or isinstance(item, _TORCH_LITERALS):
            return item
        return self.graph.call_function(_named(lambda: item, "constant"))

    def _call(self, func: Any, args: Any, kwargs: Any) -> fx.Node:
        args, kwargs = self._argument(args), self._argument(kwargs or {})
        name = getattr(func, "__name__", "")
        if name == "__get__":
            return self.graph.call_function(getattr, (args[0], describe(func).name))
        if name in ("__getitem__", "__setitem__"):
            return self.graph.call_function(getattr(operator, name), args)
        if getattr(Tensor, name, None) is func and args and isinstance(args[0], fx.Node):
            return self.graph.call_method(name, args, kwargs)
        # fx writes a function of torch by its name, so that name must lead back to it.
        home = sys.modules.get(getattr(func, "__module__", None) or "")
        if getattr(home, name, None) is not func or isinstance(func, type):
            func = _named(func, name)
        return self.graph.call_function(func, args, kwargs)

    def _add_pin(self, read: SizeRead) -> None:
        found = self._call(read.func, (read.value, *read.args), read.kwargs)
        labels = guards.read_labels(read.func, read.stack)
        self.graph.call_function(guards.expect_read, (found, self._argument(read.result), *labels))

    def _add_hook(self, hook: TensorHook) -> None:
        value, place = hook.value, where(hook.stack)
        if value is None or self.run.first_version(value).producer is None:
            if hook.hook is not None:
                self.graph.call_function(guards.expect_no_gradient, (place,))
        elif hook.hook is None:
            self.graph.call_function(guards.retain_grad, (self._node(value),))
        else:
            arguments = (self._node(value), self._argument(hook.hook), place)
            self.graph.call_function(guards.watch_hook, arguments)

    def _guard_backward_hooks(self) -> None:
        for call in self.run.calls:
            module = self.conditions.modules.get(call.module.path)
            for value in call.outputs if module is not None and has_backward_hooks(module) else ():
                if self.run.first_version(value).producer is not None:
                    name = call.module.path or "the model"
                    arguments = (self._node(value), name, where(call.stack))
                    self.graph.call_function(guards.forbid_backward, arguments)

    def _expect(self, found: fx.Node, recorded: Any, what: str, stack: Stack, fix: str) -> None:
        arguments = (found, self._argument(recorded), what, where(stack), fix)
        self.graph.call_function(guards.expect, arguments)

    def _add_op(self, op: OpRecord) -> None:
        node = self._call(self._in_context(op), op.args, op.kwargs)
        node.stack_trace = "".join(
            f'  File "{s.file}", line {s.line}, in {s._function}\n    {one_line(s.text, 200)}\n'
            for s in sources_of(op.stack)
        )
        calls = list(self.run.enclosing(op.call))[::-1]
        node.meta["nn_module_stack"] = {
            c.module.path: (c.module.path, c.module.type) for c in calls
        }
        if metadata := {c.module.path: dict(c.metadata) for c in calls if c.metadata}:
            node.meta["metadata"] = metadata
        fresh = [value for value in op.outputs if value.earlier is None]
        if op.result is not None and not op.outputs:
            fix = SYMBOLIC if op.name == "item" else AGAIN
            self._expect(node, op.result, f"the result of {op.name}", op.stack, fix)
        elif spec_of(op).kind is Kind.FLAG:
            self.nodes[fresh[0].index] = self._node(op.inputs[0])
        elif op.unpacked is not None:
            parts = self.graph.call_function(guards.unpack, (node, op.unpacked, where(op.stack)))
            for place, value in enumerate(fresh):
                self._bind(op, value, self.graph.call_function(operator.getitem, (parts, place)))
        elif fresh:
            self._bind(op, fresh[0], node)
        for value in op.outputs:
            if value.earlier is not None:
                self.nodes[value.index] = self._node(self.run.values[value.earlier])

    def _bind(self, op: OpRecord, value: ValueRecord, node: fx.Node) -> None:
        self.nodes[value.index] = node
        if value.same_as:
            written_later = self.last_write.get(value.storage, -1) > op.index
            given, strides_matter = (
                self._node(value.same_as),
                value.storage in self.stride_sensitive,
            )
            arguments = (node, given, written_later, strides_matter, where(op.stack))
            self.graph.call_function(guards.expect_untouched, arguments)

    def _in_context(self, op: OpRecord) -> Any:
        """The op's function, under its grad mode and autocast where those were not the caller's."""
        func, ambient = op.func, self.conditions.modes
        assert func is not None
        modes: Modes = {}
        if op.grad_enabled != ambient[GRAD] and op.index not in self.deferred:
            modes[GRAD] = op.grad_enabled
        device, dtype = op.autocast or (device_type_of(op.inputs), None)
        if dtype != ambient.get(device):
            modes[device] = dtype
        if not modes or not op.outputs or any(value.role == "number" for value in op.outputs):
            return func

        def in_context(*args: Any, **kwargs: Any) -> Any:
            with ExitStack() as stack:
                for key, setting in modes.items():
                    if key == GRAD:
                        stack.enter_context(torch.set_grad_enabled(setting))
                    else:
                        stack.enter_context(torch.autocast(key, setting, setting is not None))
                return func(*args, **kwargs)

        return _named(in_context, op.name)


def _early_reads(conditions: Conditions) -> list[SizeRead]:
    """The reads from tensors that became values only later, when an op took them."""
    values = {id(t): conditions.run.values[index] for index, t in conditions.externals.items()}
    reads = conditions.outside_reads
    return [read.of(values[id(read.tensor())]) for read in reads if id(read.tensor()) in values]


def _stride_sensitive(ops: list[OpRecord], reads: list[SizeRead]) -> set[int]:
    """The storages whose order in memory can change a result, as it does the mask of a dropout."""
    found = {read.value.storage for read in reads if describe(read.func).name in _STRIDE_READERS}
    for op in reversed(ops):
        is_idle = has_tag(op, Tag.DROPOUT) and not (
            argument(op, "training", True) and argument(op, "p", 0.5)
        )
        hands_on = any(value.storage in found for value in op.outputs)
        if (
            op.name in _STRIDE_READERS
            or (has_tag(op, Tag.RANDOM) and not is_idle)
            or (hands_on and not has_tag(op, Tag.MATRIX_PRODUCT))
        ):
            found.update(value.storage for value in op.inputs)
    return found


def _named(func: Callable[..., Any], name: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return func(*args, **kwargs)

    call.__name__ = call.__qualname__ = re.sub(r"\W", "_", name, flags=re.ASCII) or "call"
    return call
