"""Records a TorchScript call as one op, and reads the ops inside it from its graph."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import jit

from tracelab.capture import torch_internals as internals
from tracelab.capture.modules import join
from tracelab.capture.names import positional_names
from tracelab.capture.ops import Kind, OpInfo, every_argument
from tracelab.capture.structure import tensors_in
from tracelab.records import Document, InnerOp, SourceRange

if TYPE_CHECKING:
    from tracelab.capture.recorder import Recorder

Sources = tuple[int, ...]  # The inner ops, or ~inputs, that a graph value comes from.
_PLUMBING = ("prim::", "aten::__", "aten::format")
_LOCATION = re.compile(r'File "(?P<file>.*?)", line (?P<line>\d+)(?:, in (?P<function>.*))?')


def record_script(
    recorder: Recorder, script: Any, call: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    __tracebackhide__ = True
    run = recorder.run
    module = recorder.stacks.scopes[-1].module
    owner = getattr(script, "owner", None)
    with internals.no_torch_function():
        state = [*module.parameters(), *module.buffers()] if isinstance(module, jit.ScriptModule) else []
        used = [recorder.tracker.entry(tensor).value for tensor in state]
    info = OpInfo(script.name, Kind.COMPUTE, None, lambda a, k: every_argument(a, k) + state)
    result = recorder.record(info, partial(call, script), args, kwargs, sys._getframe(2), "script")
    if not run.truncated:
        op = run.ops[-1]
        op.inputs += used
        named = dict(zip(positional_names(script, len(args)), args, strict=True)) | kwargs
        places = iter(range(len(op.inputs)))
        passed = {name: tuple(~next(places) for _ in tensors_in(a)) for name, a in named.items()}
        names = [argument.name for argument in script.schema.arguments]
        op.inner = Inliner().run(script, owner, [passed.get(name, ()) for name in names])
    return result


class Inliner:
    """Walks each graph once for each call of it. TorchScript's own inliner copies every
    callee into every caller, which takes time quadratic in the depth."""

    def __init__(self) -> None:
        self.ops: list[InnerOp] = []
        self._documents: dict[str, Document] = {}
        self._ranges: dict[str, SourceRange | None] = {}

    def run(self, script: Any, owner: Any, arguments: list[Sources]) -> list[InnerOp]:
        # Generators stand in for recursion, so that deep nesting meets no limit.
        frames = [self._graph(internals.script_graph(script), owner, "", arguments)]
        returned: Any = None
        while frames:
            try:
                frames.append(frames[-1].send(returned))  # type: ignore[attr-defined]
                returned = None
            except StopIteration as stop:
                frames.pop()
                returned = stop.value
        return self.ops

    def _graph(self, graph: Any, owner: Any, scope: str, arguments: list[Sources]) -> Iterator[Any]:
        inputs = [value.unique() for value in graph.inputs()]
        sources = dict(zip(inputs, arguments, strict=False))
        modules = {inputs[0]: (owner, scope)} if owner is not None else {}
        return self._block(graph, scope, sources, modules)

    def _block(
        self, block: Any, scope: str, sources: dict[int, Sources], modules: dict[int, Any]
    ) -> Any:
        for node in block.nodes():
            kind = node.kind()
            inputs = [value.unique() for value in node.inputs()]
            arguments = [sources.get(value, ()) for value in inputs]
            result = tuple(dict.fromkeys(source for each in arguments for source in each))
            if kind == "prim::GetAttr" and inputs[0] in modules:
                parent, path = modules[inputs[0]]
                if (child := internals.script_child(parent, node.s("name"))) is not None:
                    modules[node.output().unique()] = child, join(path, node.s("name"))
            elif kind == "prim::CallMethod" and inputs[0] in modules:
                child, path = modules[inputs[0]]
                graph = internals.script_graph(internals.script_method(child, node.s("name")))
                result = yield self._graph(graph, child, path, arguments)
            elif kind in ("prim::CallFunction", "prim::CallMethod", "prim::PythonOp"):
                result = self._add(node, _callee(node), scope, result)
            elif kind in ("prim::If", "prim::Loop"):
                result = () if kind == "prim::If" else result
                for branch in node.blocks():
                    carried = zip(list(branch.inputs())[1:], arguments[2:], strict=False)
                    sources.update((value.unique(), each) for value, each in carried)
                    result += yield self._block(branch, scope, sources, modules)
            elif not kind.startswith(_PLUMBING) and _makes_tensor(node):
                result = self._add(node, kind.partition("::")[2], scope, result)
            sources.update((value.unique(), result) for value in node.outputs())
        returned = (source for value in block.outputs() for source in sources.get(value.unique(), ()))
        return tuple(dict.fromkeys(returned))

    def _add(self, node: Any, name: str, scope: str, after: Sources) -> Sources:
        text = node.sourceRange()
        if text not in self._ranges:
            self._ranges[text] = self._parse_range(text)
        self.ops.append(InnerOp(name, scope, self._ranges[text], after))
        return (len(self.ops) - 1,)

    def _parse_range(self, text: str) -> SourceRange | None:
        """TorchScript gives a range only as text: an excerpt, with tildes under the expression."""
        lines = text.splitlines()
        marker = next((i for i, line in enumerate(lines) if line.endswith("~ <--- HERE")), None)
        location = _LOCATION.search(text)
        if not marker or not location:
            return None
        file, number = location["file"], int(location["line"])
        document = self._documents.setdefault(file, Document(file, {}))
        code = lines[marker - 1]
        document.lines[number] = code
        start, end = lines[marker].index("~"), lines[marker].rindex("~") + 1
        start, end = (len(code.encode()[:at].decode(errors="ignore")) for at in (start, end))
        return document.range(number, start, number, end, location["function"] or "")


def _callee(node: Any) -> str:
    constant = next(node.inputs()).node() if node.kind() == "prim::CallFunction" else node
    return str(constant.s("name")) if constant.hasAttribute("name") else "python"


def _makes_tensor(node: Any) -> bool:
    return any("Tensor" in str(value.type()) for value in node.outputs())
