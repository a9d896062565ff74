"""Explains a tensor that no recorded op made: an input, a parameter, or unseen work."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from tracelab.capture.backward.graph import OUTSIDE, GradFn, walk
from tracelab.capture.forward.modules import Modules, join
from tracelab.capture.forward.stacks import user_frames
from tracelab.capture.options import Options
from tracelab.capture.training.events import Events
from tracelab.capture.values.entries import Entry
from tracelab.capture.values.tracker import Tracker
from tracelab.compat import engine
from tracelab.compat import torch_internals as internals
from tracelab.records import CallRecord, OpRecord, Role, ValueRecord, source_of
from tracelab.source.names import closures_in, index_names, variable_name
from tracelab.source.surroundings import feeds_legacy_constructor
from tracelab.tensors.layouts import address_of
from tracelab.tensors.nesting import tensors_in
from tracelab.tensors.references import TensorReference, reference_to


class _GradRead(NamedTuple):
    """A gradient that the code read from `owner.grad`, and may yet use in an op."""

    grad: TensorReference
    owner: Tensor


class _ThreadCall(NamedTuple):
    """A result of a module call that another thread made, where no op was recorded."""

    result: TensorReference
    module: nn.Module
    inputs: list[Tensor]


class Origins:
    """Gives every tensor an entry. One that the tracker has not met gets the best known origin."""

    def __init__(
        self,
        tracker: Tracker,
        modules: Modules,
        events: Events,
        namespaces: list[Mapping[str, Any]],
        options: Options,
    ) -> None:
        self.tracker = tracker
        self.modules = modules
        self.events = events
        self.writer = tracker.writer
        self.stacks = tracker.stacks
        self.options = options
        self.expects_unknown_inputs = options.is_partial  # If set, those get no note.
        self.unexplained: set[int] = set()  # Inputs that another run may well make anew.
        self.first_node = 0  # No autograd node with a lower number leads into the trace.
        self._compiled_inputs: list[ValueRecord] | None = None  # Set by a compiled call.
        self._renameable: set[ValueRecord] = set()  # Inputs known by their variables only.
        # The namespaces are copied, so that they show what existed before the trace.
        self._before = [dict(namespace) for namespace in namespaces]
        self._originals = {id(namespace) for namespace in namespaces}
        self._closures: list[dict[str, Any]] | None = None  # Those of their functions.
        self._indexes: dict[int, dict[int, str]] = {}
        self._grads: dict[int, _GradRead] = {}
        self._from_threads: dict[int, _ThreadCall] = {}
        self._stand_ins: list[Tensor] = []
        self.exported: list[ValueRecord] = []  # Values that went to NumPy, and have not come back.
        self._read_outs: dict[object, OpRecord] = {}  # The newest of each line.

    def entry(self, tensor: Tensor) -> Entry:
        """The up-to-date entry of any tensor."""
        return self.tracker.current(tensor) or self.explain(tensor)

    def entering(self, tensor: Tensor, name: str) -> Entry:
        """The entry of an argument, which takes the name of the parameter if it is an input."""
        entry = self.tracker.current(tensor) or self.explain(tensor, name)
        if entry.value in self._renameable:
            self._renameable.remove(entry.value)
            entry.value.name = name
        return entry

    def read_parameters(self, call: CallRecord, module: nn.Module) -> None:
        """Note the version of each of the module's own parameters that this call had."""
        for name, parameter in internals.own_parameters(module).items():
            if parameter is None or name in call.parameters:
                continue
            if self.tracker.find(parameter) or self.modules.owner(parameter):
                value = self.entry(parameter).value.original
                call.parameters[name] = call.module.parameters[name] = value

    def expect_view_of(self, stand_in: Tensor) -> None:
        """The user holds a tensor that we have not seen. It is the value that `stand_in` is."""
        self._stand_ins.append(stand_in)

    def also_before(self, namespace: dict[str, Any]) -> None:
        """Count what a root's arguments hold, such as a cache object, as outside the trace."""
        if namespace and len(self._before) < 16:
            self._before.append(namespace)

    def note_thread_call(self, module: nn.Module, inputs: Any, result: Any) -> None:
        for tensor in tensors_in(result):
            self._from_threads[id(tensor)] = _ThreadCall(
                reference_to(tensor), module, tensors_in(inputs)
            )

    def note_compiled_call(self, inputs: list[Tensor]) -> None:
        """Code that stays compiled is about to run. A new tensor with a graph is its result."""
        self._compiled_inputs = [self.entry(tensor).value for tensor in inputs]

    def note_grad(self, owner: Tensor, grad: Tensor) -> None:
        """Reading `.grad` becomes an op only if the gradient is used. `zero_grad` just looks."""
        self._grads[id(grad)] = _GradRead(reference_to(grad), owner)

    def note_read_out(self, op: OpRecord) -> None:
        """An op has handed numbers to Python or NumPy, from where they may come back unseen."""
        if op.opaque or any(value.requires_grad for value in op.inputs):
            self._read_outs[op.stack] = op

    def note_new_leaf(self, leaf: Tensor, given: Any) -> None:
        """`Variable(x)` and `Parameter(x)` reach no mode. This records one that drops a graph."""
        if isinstance(given, Tensor) and engine.node_of(given) and self.tracker.find(given):
            if leaf is not given and not self.events.open and not self.tracker.find(leaf):
                self._made_by("alias", None, leaf, [given])

    def forget_grads(self) -> None:
        """Stop tracking the gradients that were read, since a pass will add to them in place."""
        for ref, _ in self._grads.values():
            if (grad := ref()) is not None and (entry := self.tracker.find(grad)):
                self.tracker.store.preserve(entry.storage)
                self.tracker.forget(grad)

    def explain(self, tensor: Tensor, argument: str | None = None) -> Entry:
        """Make the first entry of a tensor. `argument` is the parameter that it enters through."""
        if owned := self.modules.owner(tensor):
            return self.tracker.add_outside(tensor, *owned)
        if self._stand_ins and (entry := self._claim_stand_in(tensor)):
            return entry
        if (read := self._grads.get(id(tensor))) and read.grad() is tensor:
            return self._made_by("grad", None, tensor, [read.owner])
        if internals.is_wrapped(tensor):
            return self._made_by("transform", "torch.func", tensor, [internals.unwrapped(tensor)])
        if (wrapper := self.tracker.wrappers.get(address_of(tensor))) is not None:
            return self._made_by("transform", "torch.func", tensor, [wrapper])
        if (call := self._from_threads.get(id(tensor))) and call.result() is tensor:
            path = self.modules.records[id(call.module)].path
            sources = [*call.inputs, *call.module.parameters()]
            return self._made_by(f"{path or 'model'} (thread)", "thread", tensor, sources)

        label = self.events.open and self.events.open.label
        if label and label.role == "buffer" and not isinstance(tensor, nn.Parameter):
            return self.tracker.add_outside(tensor, *label)

        at_top = len(self.stacks.scopes) == 1
        upstream, reaches_trace = self._upstream(tensor)
        if upstream and self._compiled_inputs is not None:
            made_from = list(dict.fromkeys([*self._compiled_inputs, *self._values_of(upstream)]))
            return self._made_by("compiled", "compiled", tensor, made_from)
        if self._read_outs and not upstream and (entry := self._from_legacy_constructor(tensor)):
            return entry
        if argument and at_top and not reaches_trace:
            return self._input(tensor, argument)
        if not reaches_trace and (found := self._in_modules(tensor)):
            return self.tracker.add_outside(tensor, *found)
        if not reaches_trace and (name := self._in_namespaces(tensor)):
            return self._input(tensor, argument or name, renameable=not argument)
        if engine.node_of(tensor) is not None and (reaches_trace or not at_top):
            return self._made_by("unseen", "unknown", tensor, upstream)
        if aliased := self._same_memory(tensor):
            return self._made_by("alias", None, tensor, aliased)
        return self._input(tensor, label.name) if label else self._unknown_input(tensor, argument)

    def _from_legacy_constructor(self, tensor: Tensor) -> Entry | None:
        """`torch.FloatTensor(array)` reaches no mode, so only the source shows what went in."""
        self._read_outs = {
            line: op
            for line, op in self._read_outs.items()
            if feeds_legacy_constructor(op.stack, is_direct=not op.opaque)
        }
        if not self._read_outs or not tensor.is_floating_point() or self._in_modules(tensor):
            return None
        if self._in_namespaces(tensor) or isinstance(tensor, nn.Parameter):
            return None
        reads, self._read_outs = list(self._read_outs.values()), {}
        sources = [value for op in reads for value in op.inputs]
        self.exported = [value for value in self.exported if value not in sources]
        entry = self._made_by("Tensor", reads[0].opaque or "unknown", tensor, sources)
        if reads[0].opaque:
            self.tracker.expose(entry)
        else:  # The read stands inside the constructor's call, which is a better place.
            self.writer.run.ops[-1].stack = reads[0].stack
        return entry

    def _claim_stand_in(self, tensor: Tensor) -> Entry | None:
        node = engine.node_of(tensor)
        note = node and self.tracker.notes.find(node)
        edge = note.edge(tensor.output_nr) if note else None
        for place, stand_in in reversed(list(enumerate(self._stand_ins))):
            is_alike = address_of(stand_in) == address_of(tensor) and stand_in.shape == tensor.shape
            if is_alike and (entry := self.tracker.find(stand_in)) and entry.edge is edge:
                del self._stand_ins[place]
                return self.tracker.add_stand_in(tensor, entry)
        return None

    def _input(self, tensor: Tensor, name: str, renameable: bool = False) -> Entry:
        role: Role = "parameter" if isinstance(tensor, nn.Parameter) else "input"
        entry = self.tracker.add_outside(tensor, role, name)
        self.writer.inputs.append(entry.value)
        if renameable:
            self._renameable.add(entry.value)
        return entry

    def _unknown_input(self, tensor: Tensor, argument: str | None) -> Entry:
        if tensor.is_meta and not argument:  # It has no contents to account for.
            return self.tracker.add_outside(tensor, "buffer", "placeholder")
        frames = list(user_frames(sys._getframe(), self.stacks.scopes[0].frame))
        is_weight = isinstance(tensor, nn.Parameter)  # There are many, and their module names them.
        depths = (0,) if is_weight or not self.options.searches_objects else (0, 2)
        name = argument or variable_name(tensor, frames, depths) or "tensor"
        entry = self._input(tensor, name, renameable=not argument)
        # What a running function closes over was there before that function began.
        is_old = any(name in frame.f_code.co_freevars for frame in frames)
        if not (is_weight or is_old):
            self.unexplained.add(entry.value.index)
        if not (self.expects_unknown_inputs or is_weight or is_old):
            message = (
                f"No recorded op made {name if name != 'tensor' else 'a tensor here'}. It comes "
                "from before the trace, or from code that tracelab cannot see: another thread, "
                "NumPy or a C++ extension."
            )
            source = source_of(self.stacks.read(sys._getframe()))
            self.writer.note("unseen", message, source=source)
        return entry

    def _made_by(self, name: str, opaque: str | None, tensor: Tensor, sources: list[Any]) -> Entry:
        op = self.tracker.add_unseen_op(name, self._values_of(sources), opaque)
        entry = self.tracker.add(tensor, op.index)
        op.outputs.append(entry.value)
        return entry

    def _values_of(self, sources: list[Any]) -> list[ValueRecord]:
        return [self.entry(s).value if isinstance(s, Tensor) else s for s in sources]

    def _upstream(self, tensor: Tensor) -> tuple[list[Any], bool]:
        """What autograd says a tensor was made from, and whether the trace made any of that."""
        run, notes, root = self.writer.run, self.tracker.notes, engine.node_of(tensor)
        if root is None or not (run.ops or self._compiled_inputs is not None):
            return [], False

        def is_source(node: GradFn) -> bool:
            if type(node) is engine.AccumulateGrad:
                return True
            note = notes.find(node)
            return bool(note and note.has_values()) or engine.node_number(node) < self.first_node

        sources: list[Any] = []
        reaches_trace = False
        for node, output_nr in walk([root], is_source):
            if type(node) is engine.AccumulateGrad:
                sources.append(node.variable)
            elif notes.is_own(node) and (note := notes.find(node)):
                edge = note.edge(output_nr)
                sources += [run.values[index] for index in (edge.stands_for or edge).values[-1:]]
                reaches_trace |= note.op != OUTSIDE
        return sources, reaches_trace

    def _same_memory(self, tensor: Tensor) -> list[Tensor]:
        """A known tensor in the same storage. No mode sees `nn.Parameter(x)` make an alias of x."""
        address = address_of(tensor)
        if address is not None and self.tracker.storage_at(address):
            for entry in self.tracker.entries.values():
                if (other := entry()) is not None and address_of(other) == address:
                    return [other]
        return []

    def _in_modules(self, tensor: Tensor) -> tuple[Role, str] | None:
        modules = self.modules
        for scope in reversed(self.stacks.scopes):
            if scope.module is None or scope.call is None:
                continue
            for depth in (1, 3):
                if name := index_names({"": scope.module}, depth).get(id(tensor)):
                    # `nn.Parameter(...).to(device)` is no parameter any more, but was meant as one.
                    node = engine.node_of(tensor)
                    is_weight = "ToCopy" in node.name() if node else tensor.requires_grad
                    role: Role = "parameter" if is_weight else "buffer"
                    return modules.owner(tensor) or (role, join(scope.call.module.path, name[1:]))
        return None

    def _in_namespaces(self, tensor: Tensor) -> str | None:
        for variables in self._before:
            for name, obj in variables.items():
                if obj is tensor and not name.startswith("_"):
                    return name
        for namespace in self._namespaces() if self.options.searches_objects else ():
            if id(namespace) not in self._indexes:
                self._indexes[id(namespace)] = index_names(namespace)
            if found := self._indexes[id(namespace)].get(id(tensor)):
                return found
        return None

    def _namespaces(self) -> Iterator[Mapping[str, Any]]:
        yield from self._before
        if self._closures is None:
            self._closures = [each for space in self._before for each in closures_in(space)]
        yield from self._closures
        for frame in user_frames(sys._getframe(), self.stacks.scopes[0].frame):
            if id(frame.f_globals) not in self._originals:
                yield frame.f_globals
