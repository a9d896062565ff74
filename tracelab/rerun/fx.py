"""Turns a live trace into a frozen program: a torch.fx.GraphModule with guards on its tensors."""

from __future__ import annotations

import keyword
import operator
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from tracelab.capture.repeat.conditions import GRAD, Modes, RunConditions, entered
from tracelab.capture.repeat.guard_log import TensorHook, TensorRead
from tracelab.compat.hooks import has_backward_hooks
from tracelab.errors import ReplayError
from tracelab.facts.dataflow import Dataflow
from tracelab.facts.describe import HIDDEN_BY, value_text
from tracelab.ops import Kind, Tag, data_inputs, describe, has_tag, spec_of
from tracelab.ops.catalogue import draws_numbers, entry_of
from tracelab.records import OpRecord, Run, ValueRecord, map_arguments, one_line, sources_of
from tracelab.rerun import guards
from tracelab.rerun.guards import AGAIN, SYMBOLIC, where
from tracelab.rerun.interpreter import RunInterpreter

_DEEPEST_NAME = 100  # fx nests a call for each part of a name, and Python parses only 200.
_LITERALS = (bool, int, float, complex, str, type(None), type(...))
_TORCH_LITERALS = (torch.dtype, torch.device, torch.memory_format, torch.layout)


def replay_inputs(conditions: RunConditions) -> tuple[list[ValueRecord], list[str]]:
    """The tensors that a replay takes, with their names."""
    if signature := conditions.run.signature:
        return signature.values, signature.names
    values = [value for value in conditions.run.inputs if value.role == "input"]
    return values, [value.name or "input" for value in values]


def to_fx(conditions: RunConditions) -> fx.GraphModule:
    _refuse_if_unrepeatable(conditions)
    return _GraphBuilder(conditions).build()


def _refuse_if_unrepeatable(conditions: RunConditions) -> None:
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
            reason = "reads .grad, and the program of to_fx runs no backward pass"
        elif op.opaque not in (None, "function", "script") or op.func is None:
            reason = HIDDEN_BY[op.opaque or "unknown"]
        elif not op.inputs and spec_of(op).kind is Kind.IMPORT:
            is_shared = any(value.storage in written for value in op.outputs)
            if is_shared and not isinstance(op.args[0], list | tuple):
                reason = "shares an array that the run wrote to"
        if reason:
            guards.refuse(where(op.stack), f"{op.name} {reason}", "")
    for note in run.notes:
        if note.kind == "unseen" and note.source:
            raise ReplayError(f"The recorded ops depend on {note.source}. {note.message}")
    if state := _state_left_behind(run):
        guards.refuse(
            where(state.stack),
            f"it makes {value_text(run, state.outputs[0])} and keeps it for the next call, where "
            "the program would make it anew each time",
            "Run the code once, so that its state exists, and trace the next call.",
        )


def _state_left_behind(run: Run) -> OpRecord | None:
    """The op that made a tensor which the code keeps as state, and which the program would not.

    The program carries on only the state that it writes to in place. A tensor that the code keeps
    and does not return counts as other state if it was allocated and then written to, as a cache is
    on first use. So does any that was made from the data while a counter moves on in place.
    """
    flow, written = Dataflow(run), {storage for op in run.ops for storage in op.writes}
    returned = [*run.outputs, *(v for c in run.calls if c.parent is None for v in c.outputs)]
    outside = {value.storage for value in run.values if value.producer is None}
    kept = run.held - outside - {value.storage for value in returned}
    has_counter = any(
        value.storage in written & outside and value.role != "parameter" and not op.writes
        for op in (run.ops if kept else ())
        for value in op.inputs
        if not (run.signature and value in run.signature.values)
    )
    # The variables of a cell or of a block hold whatever it makes outside its modules.
    for op in (op for op in run.ops if op.call is not None or run.signature):
        for value in (each for each in op.outputs if each.storage in kept):
            is_allocated = value.storage in written and not data_inputs(op)
            if is_allocated or (has_counter and value in flow.from_data):
                return op
    return None


class _GraphBuilder(RunInterpreter):
    """Interprets the ops with fx nodes in place of tensors, and adds a guard for each read."""

    def __init__(self, conditions: RunConditions) -> None:
        super().__init__(conditions.run)
        self.conditions = conditions
        self.graph = fx.Graph()
        self.attributes: dict[str, Tensor] = {}
        self.last_write = {storage: op.index for op in self.run.ops for storage in op.writes}
        self.deferred = {index for block in self.run.checkpoints for index in block}
        self.reads = _reads_of_values(conditions)
        self.stride_sensitive = _stride_sensitive(self.run.ops, self.reads)

    def build(self) -> fx.GraphModule:
        run, graph, template = self.run, self.graph, self.conditions.template
        assert template is not None
        self._add_inputs()
        due: dict[int, list[Callable[[], None]]] = defaultdict(list)  # By the index of the next op.
        for value, read in self.reads:
            due[read.before].append(partial(self._add_read, value, read))
        for hook in self.conditions.hooks:
            due[hook.before].append(partial(self._add_hook, hook))
        for index in range(len(run.ops) + 1):
            for add_guard in due.get(index, ()):
                add_guard()
            self.run_ops(op for op in run.ops[index : index + 1] if op.opaque != "inlined")
        self._guard_backward_hooks()
        results = self.fetch_all(template.values)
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
            first = self.results.setdefault(value, node)
            if first is not node:
                both = f"{names[values.index(value)]} and {name}"
                self._guard(guards.expect_same, first, node, both)

    def load(self, value: ValueRecord) -> Any:
        if value.earlier is not None:  # A write that no op made has left it the same tensor.
            return self.fetch(self.run.values[value.earlier])
        # The name goes into generated code, so only harmless characters stay.
        name = re.sub(r"[^\w.]+", "_", value.name or "constant").strip("._")
        is_loose = value in self.run.inputs or hasattr(fx.GraphModule, name.split(".")[0])
        is_loose |= name.count(".") > _DEEPEST_NAME
        if is_loose or name in self.attributes or ".." in name or not name:
            name = f"constant{value.index}_{name.replace('.', '_')}"
        self.attributes[name] = self.conditions.live_tensor(value)
        return self.graph.get_attr(name)

    def fetch_all(self, nested: Any) -> Any:
        return map_arguments(nested, self._leaf)

    def _leaf(self, item: Any) -> Any:
        if isinstance(item, ValueRecord):
            return self.fetch(item)
        if type(item) is torch.Size:
            return tuple(item)
        if type(item) in _LITERALS or isinstance(item, _TORCH_LITERALS):
            return item
        return self.graph.call_function(_named(lambda: item, "constant"))

    def _call(self, func: Any, args: Any, kwargs: Any) -> fx.Node:
        args, name = tuple(args), getattr(func, "__name__", "")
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

    def _add_read(self, value: ValueRecord, read: TensorRead) -> None:
        found = self._call(read.func, *self.fetch_all(((value, *read.args), read.kwargs)))
        labels = guards.read_labels(read.func, read.stack)
        self._guard(guards.expect_read, found, self.fetch_all(read.result), *labels)

    def _add_hook(self, hook: TensorHook) -> None:
        value, place = hook.value, where(hook.stack)
        if value is None or self.run.first_version(value).producer is None:
            if hook.hook is not None:
                self._guard(guards.expect_no_gradient, place)
        elif hook.hook is None:
            self._guard(guards.retain_grad, self.fetch(value))
        else:
            self._guard(guards.watch_hook, *self.fetch_all((value, hook.hook, place)))

    def _guard_backward_hooks(self) -> None:
        for call in self.run.calls:
            module = self.conditions.modules.get(call.module.path)
            for value in call.outputs if module is not None and has_backward_hooks(module) else ():
                if self.run.first_version(value).producer is not None:
                    name = call.module.path or "the model"
                    self._guard(guards.forbid_backward, self.fetch(value), name, where(call.stack))

    def call(self, op: OpRecord, args: Sequence[Any], kwargs: dict[str, Any]) -> fx.Node:
        node = self._call(self._in_modes(op), args, kwargs)
        node.stack_trace = "".join(
            f'  File "{s.file}", line {s.line}, in {s._function}\n    {one_line(s.text, 200)}\n'
            for s in sources_of(op.stack)
        )
        calls = list(self.run.enclosing(op.call))[::-1]
        modules = [call.module for call in calls]
        node.meta["nn_module_stack"] = {each.path: (each.path, each.type) for each in modules}
        if metadata := {c.module.path: dict(c.metadata) for c in calls if c.metadata}:
            node.meta["metadata"] = metadata
        if op.result is not None and not op.outputs:
            labels = f"the result of {op.name}", where(op.stack)
            fix = SYMBOLIC if op.name == "item" else AGAIN
            self._guard(guards.expect, node, self.fetch_all(op.result), *labels, fix)
        return node

    def unpack(self, op: OpRecord, result: Any) -> list[Any]:
        parts = self._guard(guards.unpack, result, op.unpacked, where(op.stack))
        places = range(op.unpacked or 0)
        return [self.graph.call_function(operator.getitem, (parts, at)) for at in places]

    def bind(self, value: ValueRecord, result: Any) -> None:
        super().bind(value, result)
        op = self.run.producer(value)
        if op and value.same_as and spec_of(op).kind is not Kind.FLAG:
            is_written_later = self.last_write.get(value.storage, -1) > op.index
            flags = is_written_later, value.storage in self.stride_sensitive
            given = self.fetch(value.same_as)
            self._guard(guards.expect_untouched, result, given, *flags, where(op.stack))

    def modes_of(self, op: OpRecord) -> Modes:
        """Only those that were not the caller's. For the others the program takes its caller's."""
        modes, ambient = super().modes_of(op), self.conditions.modes
        if op.index in self.deferred:
            del modes[GRAD]
        return {key: setting for key, setting in modes.items() if setting != ambient.get(key)}

    def _in_modes(self, op: OpRecord) -> Any:
        modes = self.modes_of(op)
        assert op.func is not None
        if not modes or not op.outputs or any(value.role == "number" for value in op.outputs):
            return op.func
        return _named(entered(modes)(op.func), op.name)

    def _guard(self, guard: Callable[..., Any], *args: Any) -> fx.Node:
        return self.graph.call_function(guard, args)


def _reads_of_values(conditions: RunConditions) -> list[tuple[ValueRecord, TensorRead]]:
    """A tensor from outside becomes a value only when an op takes it, which may be after a read."""
    values = {id(t): conditions.run.values[index] for index, t in conditions.externals.items()}
    found = []
    for read in conditions.reads:
        subject = read.subject
        if value := subject if type(subject) is ValueRecord else values.get(id(subject())):
            found.append((value, read))
    return found


def _stride_sensitive(
    ops: Sequence[OpRecord], reads: list[tuple[ValueRecord, TensorRead]]
) -> set[int]:
    """The storages whose order in memory can change a result, as it does the mask of a dropout."""
    specs = ((value, entry_of(describe(read.func).qualified).spec) for value, read in reads)
    found = {value.storage for value, spec in specs if Tag.READS_STRIDES in spec.tags}
    for op in reversed(ops):
        hands_on = any(value.storage in found for value in op.outputs)
        hands_on = hands_on and not has_tag(op, Tag.MATRIX_PRODUCT)
        if hands_on or has_tag(op, Tag.READS_STRIDES) or draws_numbers(op):
            found.update(value.storage for value in op.inputs)
    return found


def _named(func: Callable[..., Any], name: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return func(*args, **kwargs)

    call.__name__ = call.__qualname__ = re.sub(r"\W", "_", name, flags=re.ASCII) or "call"
    return call
