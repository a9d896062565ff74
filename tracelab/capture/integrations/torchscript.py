"""Records a TorchScript call: the ops of its graph, and then one op that stands for the call.

The inner ops are read, not seen running. So their values have no shapes or contents, both
branches of an `if` show, and a loop's body shows once.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Generator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, jit, nn

from tracelab.capture.forward.modules import is_training
from tracelab.capture.forward.recorder import Recorder, listening
from tracelab.capture.patching import hub
from tracelab.compat import compiler
from tracelab.compat import torch_internals as internals
from tracelab.ops import Kind, OpInfo
from tracelab.ops.writes import every_argument
from tracelab.records import CallRecord, Document, KnownSites, Stack, ValueRecord
from tracelab.source.names import positional_names
from tracelab.tensors.nesting import tensors_in

_Operands = tuple[ValueRecord, ...]  # What one value of the graph holds, or was computed from.
_GraphWalk = Generator[Any, _Operands, _Operands]
_PLUMBING = ("prim::", "aten::__")
_LOCATION = re.compile(r'File "(?P<file>.*?)", line (?P<line>\d+)(?:, in (?P<function>.*))?')
_IN_TORCH = re.compile(r"[\\/]torch[\\/]nn[\\/]")


def _call_script(original: Any, script: Any, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    recorder = listening()
    if recorder is None:
        return original(script, *args, **kwargs)
    run, frame = recorder.writer.run, sys._getframe(1)
    state: list[Tensor] = []
    inputs: list[ValueRecord] = []
    with recorder.writer, internals.no_torch_function():
        stack = recorder.stack_at(frame)
        scope = recorder.stacks.scopes[-1]
        module = scope.module if isinstance(scope.module, jit.ScriptModule) else None
        state = [*module.parameters(), *module.buffers()] if module is not None else []
        inputs = [recorder.origins.entry(tensor).value for tensor in state]
        named = dict(zip(positional_names(script, len(args)), args, strict=True)) | kwargs
        arguments = [
            tuple(recorder.origins.entry(t).value for t in tensors_in(named.get(argument.name)))
            for argument in script.schema.arguments
        ]
        place = _CallSite(getattr(script, "owner", None), module, scope.call, stack)
        results = _Inliner(recorder).run(script, place, arguments)
        inputs += [value for value in results if value.role == "inlined"]
    info = OpInfo("script", Kind.COMPUTE, None, lambda a, k: every_argument(a, k) + state, "script")
    index = len(run.ops)
    try:
        return recorder.record(info, partial(original, script), args, kwargs, frame)
    finally:
        for op in run.ops[index : index + 1]:
            op.inputs += inputs


PATCHES = hub.SCRIPT_CALL.to(_call_script)


class _CallSite(NamedTuple):
    """The module, the recorded call and the stack to which a graph's ops belong."""

    owner: Any  # The C++ module, if this is a method.
    module: nn.Module | None
    call: CallRecord | None
    stack: Stack


class _Inliner:
    """Walks a graph once for each call of it. torch's inliner copies each callee into each of
    its callers in turn, which takes time quadratic in the depth."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.sites = KnownSites([])
        self._offsets: dict[str, int | None] = {}
        self._documents: dict[str, Document] = {}

    def run(self, script: Any, place: _CallSite, arguments: list[_Operands]) -> _Operands:
        # Generators stand in for recursion, so that deep nesting meets no limit.
        walks = [self._graph(script, place, arguments)]
        returned: Any = None
        while walks:
            try:
                walks.append(walks[-1].send(returned))
                returned = None
            except StopIteration as stop:
                walks.pop()
                returned = stop.value
        return returned  # type: ignore[no-any-return]

    def _graph(self, script: Any, place: _CallSite, arguments: list[_Operands]) -> _GraphWalk:
        graph = script.graph  # Its calls are not inlined.
        inputs = [value.unique() for value in graph.inputs()]
        modules = {} if place.owner is None else {inputs[0]: (place.owner, place.module)}
        return self._block(graph, place, dict(zip(inputs, arguments, strict=False)), modules)

    def _block(
        self, block: Any, place: _CallSite, values: dict[int, _Operands], modules: dict[int, Any]
    ) -> _GraphWalk:
        for node in block.nodes():
            kind = node.kind()
            inputs = [value.unique() for value in node.inputs()]
            arguments = [values.get(value, ()) for value in inputs]
            result = _joined(arguments)
            if kind == "prim::GetAttr" and inputs[0] in modules:
                owner, module = modules[inputs[0]]
                child = compiler.script_child(owner, node.s("name"))
                attribute = getattr(module, node.s("name"), None)
                if child is not None:
                    modules[node.output().unique()] = child, attribute
                elif isinstance(attribute, Tensor):
                    result = (self.recorder.origins.entry(attribute).value,)
            elif kind == "prim::CallMethod" and inputs[0] in modules:
                owner, module = modules[inputs[0]]
                result = yield self._method(node, place, owner, module, arguments)
            elif kind in ("prim::If", "prim::Loop"):
                ends = [] if kind == "prim::If" else [result]
                for branch in node.blocks():
                    carried = zip(list(branch.inputs())[1:], arguments[2:], strict=False)
                    values.update((value.unique(), each) for value, each in carried)
                    ends.append((yield self._block(branch, place, values, modules)))
                result = _joined(ends)
            elif name := _op_name(node):
                result = self._op(node, name, place, result)
            elif not kind.startswith(_PLUMBING):
                result = ()  # A size or a flag.
            values.update((value.unique(), result) for value in node.outputs())
        return _joined([values.get(value.unique(), ()) for value in block.outputs()])

    def _method(
        self, node: Any, around: _CallSite, owner: Any, module: Any, arguments: list[_Operands]
    ) -> _GraphWalk:
        writer = self.recorder.writer
        method = compiler.script_method(owner, node.s("name"))
        place = _CallSite(owner, module, around.call, self._stack(node, around))
        record = self.recorder.modules.records.get(id(module))
        if record is None or module is around.module or around.call is None:
            return (yield self._graph(method, place, arguments))
        call = writer.add_call(record, around.call, place.stack, is_training(module))
        call.inputs = list(_joined(arguments))
        call.input_names = positional_names(method, len(call.inputs))
        call.outputs = list((yield self._graph(method, place._replace(call=call), arguments)))
        call.args, call.result = tuple(range(len(call.inputs))), tuple(range(len(call.outputs)))
        call.end = len(writer.run.ops)
        return tuple(call.outputs)

    def _op(self, node: Any, name: str, place: _CallSite, inputs: _Operands) -> _Operands:
        writer = self.recorder.writer
        op = writer.add_op(name, place.call, self._stack(node, place), list(inputs))
        requires_grad = any(value.requires_grad for value in inputs)
        value = writer.add_value((), "unknown", torch.device("meta"), requires_grad, op.index)
        value.role = op.opaque = "inlined"
        op.args, op.outputs = inputs, [value]
        return (value,)

    def _stack(self, node: Any, place: _CallSite) -> Stack:
        text = node.sourceRange()
        if text not in self._offsets:
            self._offsets[text] = self._parse_range(text)
        offset = self._offsets[text]
        return place.stack if offset is None else (self.sites, offset, place.stack)

    def _parse_range(self, text: str) -> int | None:
        """TorchScript gives a range only as text: an excerpt, with tildes under the expression."""
        lines = text.splitlines()
        marker = next((i for i, line in enumerate(lines) if line.endswith("~ <--- HERE")), None)
        location = _LOCATION.search(text)
        if not marker or not location or _IN_TORCH.search(location["file"]):
            return None
        file, number = location["file"], int(location["line"])
        document = self._documents.setdefault(file, Document(file, {}))
        code = document.lines[number] = lines[marker - 1]
        bounds = lines[marker].index("~"), lines[marker].rindex("~") + 1
        start, end = (len(code.encode()[:at].decode(errors="ignore")) for at in bounds)
        self.sites.ranges.append(
            document.range(number, start, number, end, location["function"] or "")
        )
        return len(self.sites.ranges) - 1


def _joined(groups: list[_Operands]) -> _Operands:
    return tuple(dict.fromkeys(value for group in groups for value in group))


def _op_name(node: Any) -> str | None:
    """None for a node that makes no tensor, or only moves tensors about."""
    kind = node.kind()
    if not any("Tensor" in str(value.type()) for value in node.outputs()):
        return None
    if kind in ("prim::CallFunction", "prim::CallMethod", "prim::PythonOp"):
        named = next(node.inputs()).node() if kind == "prim::CallFunction" else node
        return str(named.s("name")) if named.hasAttribute("name") else "python"
    return None if kind.startswith(_PLUMBING) else str(kind.partition("::")[2])
