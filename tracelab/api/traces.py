"""The Trace: one recorded run."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, final

from tracelab.api import what_if
from tracelab.api.findings import Finding, raise_for
from tracelab.api.handles import Call, Displayed, Op, Owner, Value
from tracelab.api.steps import Step
from tracelab.api.tables import to_pandas
from tracelab.api.terms import Term
from tracelab.api.what_if import Sweep
from tracelab.capture.forward.modules import matches
from tracelab.checks.runner import findings_of
from tracelab.compat.collector import without_collector
from tracelab.config import JsonDict, suggest
from tracelab.display.text import trace as trace_text
from tracelab.display.text.encoding import for_stdout
from tracelab.errors import ReplayError
from tracelab.facts.loop.steps import steps_of
from tracelab.facts.losses.terms import losses_in
from tracelab.records import Run
from tracelab.rerun.what_if import Rerun, rerun
from tracelab.tensors.seals import reading_once

if TYPE_CHECKING:
    import graphviz
    from torch.fx import GraphModule

    from tracelab.api.diff import Diff
    from tracelab.capture.session import Session
    from tracelab.differ.values.compared_run import Select
    from tracelab.display.views import View


FilePath = str | os.PathLike[str]


@final
class Trace(Displayed):
    """One recorded run. Get one from `%trace -o`, `trace`, `record`, `last` or `load`."""

    def __init__(self, run: Run, session: Session | None = None) -> None:
        self._owner = Owner(run, self, session)
        _traces[run] = weakref.ref(self)
        self._run = run
        self._session = session
        self._lists: dict[str, list[Any]] = {}
        self.output: Any = None
        """What the traced code returned. None for a block, and for a trace from a file."""
        self.error: BaseException | None = None
        """The exception that ended the traced code, if one did."""
        self.control: Trace | None = None
        """For a rerun: the same run without its edits. That is the trace that it came from, or a
        new one if the weights have changed since."""

    @classmethod
    def _load(cls, run: Run) -> Trace:
        trace = cls(run)
        for failure in run.failures:
            if failure.during != "probe":  # A file cannot name a class to instantiate.
                trace.error = RuntimeError(f"{failure.type}: {failure.message}")
        return trace

    @property
    def ops(self) -> list[Op]:
        """Every op, in run order."""
        return self._handles("ops", Op, self._run.ops)

    @property
    def calls(self) -> list[Call]:
        """Every module call, in the order in which they began."""
        return self._handles("calls", Call, self._run.calls)

    @property
    def inputs(self) -> list[Value]:
        """The tensors that came from outside, apart from those that modules own."""
        return [Value._of(self._owner, value) for value in self._run.inputs]

    @property
    def steps(self) -> list[Step]:
        """The turns of the training loop. It is empty if the code ran no backward() or update."""
        return self._handles("steps", Step, steps_of(self._run))

    @property
    def terms(self) -> list[Term]:
        """The summands of every loss that the code differentiated, or else of those it returned."""
        return Term._in(self._owner, losses_in(self._owner.dataflow()))

    @property
    def findings(self) -> list[Finding]:
        """What is wrong or worth knowing, the most serious first."""
        return [Finding._of(self._owner, finding) for finding in findings_of(self._run)]

    @property
    def gradients(self) -> str | None:
        """ "backward" for your own pass, "probe" for tracelab's trial pass, or else None."""
        return self._run.gradients.kind

    @property
    def metadata(self) -> dict[str, Any]:
        """Your own notes, with the torch version, device, time and training mode.

        Raises TypeError for an item that JSON cannot hold.
        """
        return self._run.metadata

    @metadata.setter
    def metadata(self, items: dict[str, Any]) -> None:
        checked = JsonDict(items)
        self._run.metadata.clear()
        self._run.metadata.update(checked)

    def __getitem__(self, key: str | tuple[str, int]) -> Call:
        """`t["encoder.0"]` is that module's first call, and `t["cell", 2]` is its third.

        Raises KeyError if no such module ran, and IndexError if it ran less often.
        """
        path, nth = key if isinstance(key, tuple) and len(key) == 2 else (key, 0)
        if not isinstance(path, str) or not isinstance(nth, int):
            raise TypeError(f'Index a trace as t["path"] or t["path", n], not with {key!r}.')
        calls = [call for call in self._run.calls if call.module.path == path]
        if not calls:
            raise KeyError(self._why_no_call(path))
        if not -len(calls) <= nth < len(calls):
            last = len(calls) - 1
            raise IndexError(f"{path!r} has calls 0 to {last}, so there is no call {nth}.")
        return Call._of(self._owner, calls[nth])

    def find(self, pattern: str) -> list[Call]:
        """The calls whose paths match a glob such as "h.*.attn", in run order."""
        if not isinstance(pattern, str):
            raise TypeError(f'find needs a path or a glob, such as "h.*.attn", not {pattern!r}.')
        paths = {module.path for module in self._run.modules if matches(module.path, (pattern,))}
        return [call for call in self.calls if call.path in paths]

    def __contains__(self, path: object) -> bool:
        """Whether a module with this path ran."""
        return any(call.module.path == path for call in self._run.calls)

    __iter__ = None

    def backward(self) -> None:
        """Run a trial backward pass now. It leaves `.grad`, buffers and the random state alone.

        Raises RuntimeError if no output needs gradients, or if the trace was loaded.
        """
        probe = self._live("run a backward pass").probe
        if probe is None:
            raise RuntimeError("There is no output to start from: the run did not reach its end.")
        if not probe.run():
            raise RuntimeError(
                "No output needs gradients. Trace outside torch.no_grad(), with parameters or "
                "inputs that require grad."
            )

    def check(self, ignore: str | Iterable[str] = ()) -> None:
        """Raise AssertionError if there is an error or a warning. For use in tests."""
        __tracebackhide__ = True
        raise_for(self.findings, ignore)

    def diff(
        self,
        other: Trace,
        *,
        rtol: float | None = None,
        atol: float | None = None,
        match: str = "structure",
        select: Select | tuple[Select, Select] | None = None,
    ) -> Diff:
        """Find where two runs part.

        rtol, atol: how far numbers may differ. The defaults depend on the dtype.
        match: "structure" pairs ops by module path, for two runs of much the same code. "values"
            pairs them by their numbers, for two implementations.
        select: with "values", picks the part of each tensor to compare. Or one for each run.
            A sample of a batch, or some positions of a sequence, are lined up without it.

        Raises ValueError if "values" finds no output with a kept tensor, or if `select` fits none.
        """
        from tracelab.api.diff import Diff

        if not isinstance(other, Trace):
            raise TypeError(
                f"diff needs a Trace, not a {type(other).__name__}. For a file, load it first."
            )
        with reading_once(), without_collector():
            return Diff(self._owner, other._owner, rtol, atol, match, select)

    def rerun(self, edits: Mapping[Any, Any]) -> Trace:
        """Run the code again with some values changed, and return the new Trace.

        edits: for each target a function of its tensor, a number, a tensor, or a Value of another
            trace. A target is the Value of an op's result, an input or a parameter. An Op or a Call
            stands for its first output, and `op.attention` for the weights inside a fused op.

        The run starts from the state that the trace started from, and leaves weights, buffers,
        `.grad`, the random state and your variables as they were. Raises RuntimeError if the code
        cannot safely run again, if a run with no edit does not repeat the trace, or if an edit is
        never reached. Raises ValueError for an edit of another shape.
        """
        __tracebackhide__ = True
        session = self._live("run again")
        done = rerun(session, what_if.edits_of(session, edits))
        what_if.warn_of(done.note)
        trace = _trace_of_rerun(done)
        trace.control = _trace_of_rerun(done.control) if done.control else self
        return trace

    def sweep(
        self,
        values: Iterable[Value | Op | Call],
        edit: Any,
        metric: Callable[[Any], Any],
        *,
        dim: int | None = None,
    ) -> Sweep:
        """Make one edited run for each value, without recording, and measure each.

        edit: as for `rerun`. Also a list with one for each value, or another Trace to patch from.
        metric: a function from the run's output to one number.
        dim: edit one slice along this axis at a time, such as a position or a head.

        An interrupt keeps what is done. It raises as `rerun` does.
        """
        __tracebackhide__ = True
        return what_if.sweep(self._live("run again"), values, edit, metric, dim)

    @reading_once()
    def save(self, path: FilePath, *, tensors: bool | Literal["activations"] = True) -> Path:
        """Write a trace file. `{rank}` in the path becomes this process's rank.

        tensors: "activations" leaves out the weights and their gradients, and False all tensors.
            Their statistics stay. From 100 MB on, it prints the size, and what these would save.

        Raises OSError if it cannot be written. A file that was there then stays whole.
        """
        from tracelab.storage import archive, file

        file.save(target := archive.expand(path), self._run, tensors)
        return target

    def to_html(self, path: FilePath) -> Path:
        """Write the explorer as one file that works offline. Raises OSError if it cannot."""
        from tracelab.display.page import write_page

        return write_page(self._run, path)

    def to_graphviz(self, depth: int | None = None) -> graphviz.Digraph:
        """The graph, with modules open to `depth`. The default is the explorer's first picture.

        Raises ValueError for a negative depth.
        """
        from tracelab.export.dot import to_graphviz

        return to_graphviz(self._run, depth)

    def to_tensorboard(self, logdir: FilePath) -> None:
        """Write the graph for TensorBoard's Graphs page.

        Raises ImportError without the `tensorboard` extra.
        """
        from tracelab.export.tensorboard import write_graph

        write_graph(self._run, logdir)

    def to_pandas(self, rows: str = "calls") -> Any:
        """A DataFrame with a row for each module call, or with "ops" for each op.

        With "events" it has one for each fetch of a batch, backward(), update and their like.

        Raises ImportError without pandas, and ValueError for other `rows`.
        """
        return to_pandas(self._owner, rows)

    def to_fx(self) -> GraphModule:
        """The recorded ops as a frozen program, which shares the model's parameters.

        Raises ReplayError if the trace has work that is no op, such as NumPy's.
        """
        from tracelab.rerun.fx import to_fx

        return to_fx(self._live("be replayed", ReplayError).conditions)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the real code once more, on these arguments, and return its result.

        Raises ReplayError at the line where it runs another op than the trace has. Shapes and
        numbers may differ.
        """
        __tracebackhide__ = True
        from tracelab.rerun.replay import replay

        return replay(self._live("be replayed", ReplayError), args, kwargs)

    def _live(self, action: str, error: type[Exception] = RuntimeError) -> Session:
        if self._session is None:
            raise error(f"A loaded trace holds no model and no code, so it cannot {action}.")
        return self._session

    def _why_no_call(self, path: str) -> str:
        paths = [call.module.path for call in self._run.calls]
        if any(module.path == path for module in self._run.modules):
            child = next((each for each in paths if each.startswith(f"{path}.")), None)
            hint = f" Its child {child!r} was." if child else ""
            return f"The module {path!r} was never called.{hint}"
        ending = min((each for each in paths if each.endswith(f".{path}")), default=None)
        hint = f" Did you mean {ending!r}?" if ending else suggest(path, set(paths))
        return f"No module {path!r} ran in this trace.{hint}"

    def _handles(self, name: str, kind: Any, records: Sequence[Any]) -> list[Any]:
        if len(self._lists.get(name, ())) != len(records) or not records:
            self._lists[name] = [kind._of(self._owner, record) for record in records]
        return self._lists[name]

    def __repr__(self) -> str:
        return for_stdout(f"<Trace {trace_text.headline(self._run)}>")

    def __str__(self) -> str:
        return for_stdout(trace_text.report(self._run).text)

    def _view(self) -> View:
        from tracelab.display.answers.what_if import TraceLookup
        from tracelab.display.views import TraceView

        return TraceView(self._run, TraceLookup(trace_of, _session_of, partial(list, _traces)))


_traces: weakref.WeakKeyDictionary[Run, weakref.ref[Trace]] = weakref.WeakKeyDictionary()


def _trace_of_rerun(done: Rerun) -> Trace:
    trace = Trace(done.session.run, done.session)
    trace.output = done.result
    return trace


def trace_of(run: Run) -> Trace:
    """The Trace that the user has of a run, or a new one."""
    known = _traces.get(run)
    return (known and known()) or Trace(run)


def _session_of(run: Run) -> Session | None:
    return trace_of(run)._session
