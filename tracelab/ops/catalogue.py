"""The registry of ops, and the questions that can be asked about a recorded op."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from tracelab.records import OpRecord, ValueRecord

F = TypeVar("F", bound=Callable[..., Any])
METHOD, FUNCTIONAL = "torch.Tensor", "torch.nn.functional"
EVERYWHERE = ("torch", METHOD, FUNCTIONAL, "torch.special", "torch.linalg", "aten")
_OTHER_SPELLINGS = {"dim": "axis", "keepdim": "keepdims", "input": "self", "training": "train"}


class Kind(enum.IntEnum):
    """How the recorder treats a call."""

    COMPUTE = 0  # An op, if it returns or writes a tensor.
    EXTRACT = 1  # Hands the contents to Python: item, tolist, bool.
    EXPORT = 2  # Hands the memory to another library.
    FLAG = 3  # Changes requires_grad, not the contents.
    IMPORT = 4  # Makes a tensor of memory that another library can write to.
    IGNORE = 5  # This and the kinds below it are never recorded as plain ops.
    SIZE = 6
    BACKWARD = 7
    GRAD = 8
    OPEN = 9  # Written in Python, and worth seeing step by step.
    RETAIN = 10
    GET_GRAD = 11
    HOOK = 12
    POINTER = 13  # Hands out the address of the memory.


class Tag(enum.Enum):
    """What an op does, as far as the checks and the explorer care."""

    KEEPS_NUMBERS = "It hands on its first input's numbers, in another shape, order or dtype."
    RESHAPES = "It keeps the order of the elements, and gives them another shape."
    PERMUTES = "It puts the axes in another order."
    ADDS_AXIS = "It adds axes of size 1, or repeats along them."
    SELECTS = "Its result is a part of its first input."
    JOINS = "It puts its inputs side by side."
    DETACHES = "Its result has the same numbers, and no place in the graph."
    READS_OUT = "It hands numbers to Python."
    IGNORES_FIRST = "It takes only a shape or a dtype from its first input."
    IGNORES_SECOND = "It takes only a shape or a dtype from its second input."
    UNINITIALISED = "Its result holds whatever was in memory."
    REBINDS = "It points a tensor at other memory, and writes to none."
    RANDOM = "It draws random numbers."
    ELEMENTWISE = "Each result depends on the inputs at one position, after broadcasting."
    ARITHMETIC = "It combines two numbers into one."
    COMPARISON = "Its result says yes or no."
    DISCRETE = "It picks indices or rounds, so no gradient passes."
    MASKS = "It replaces some elements, as a mask says."
    ACTIVATION = "It is a non-linearity between layers."
    SATURATES = "Its slope is 0, or rounds to 0, over a part of its range."
    SINGULAR = "It or its slope is infinite at some finite input."
    PROBABILITIES = "Its results lie between 0 and 1, and are meant as probabilities."
    LOG_PROBABILITIES = "Its results are logarithms of probabilities."
    REDUCTION = "It combines the elements along some axes."
    MATRIX_PRODUCT = "It multiplies and sums along an axis."
    CONVOLUTION = "It slides a kernel over its input."
    ATTENTION = "It is attention in one kernel."
    RECURRENT = "It runs a recurrent network over a sequence."
    EMBEDDING = "It looks up rows of a table."
    POOLING = "It reduces windows of its input."
    NORMALISES = "It scales its input by the input's own statistics."
    DROPOUT = "It zeroes elements at random while training."
    LOSS = "It compares a prediction with a target."
    FUSED = "It is a whole layer in one inference kernel."


@dataclass(eq=False, slots=True)
class OpSpec:
    """One op, under all its spellings: function, method, operator, and in place."""

    name: str
    tags: frozenset[Tag] = frozenset()
    kind: Kind = Kind.COMPUTE
    writes: Callable[..., Any] | None = None
    flops: Callable[..., Any] | None = None
    shapes: Callable[..., Any] | None = None
    derivative: Callable[..., Any] | None = None


@dataclass(frozen=True, slots=True)
class Entry:
    """One spelling. The order of the parameters can differ between an op's spellings."""

    spec: OpSpec
    parameters: tuple[str, ...]


CATALOGUE: dict[str, Entry] = {}  # By qualified name, such as "torch.Tensor.add_".
SPECS: dict[str, OpSpec] = {}  # By the op's usual name.
_UNKNOWN = Entry(OpSpec(""), ("input",))


def define(
    names: str,
    parameters: str = "input",
    *tags: Tag,
    kind: Kind = Kind.COMPUTE,
    homes: Iterable[str] = EVERYWHERE,
) -> None:
    """Add ops that are alike. In `names`, "sub=subtract=__isub__" is one op with three names."""
    for spellings in names.split():
        name, *others = spellings.split("=")
        spec = SPECS.setdefault(name, OpSpec(name, frozenset(tags), kind))
        entry = Entry(spec, tuple(parameters.split()))
        for spelling in (name, *others):
            for home in homes:
                CATALOGUE[f"{home}.{spelling}"] = entry
                if kind is Kind.COMPUTE:
                    CATALOGUE.setdefault(f"{home}.{spelling}_", entry)


def rule(field: str, names: str) -> Callable[[F], F]:
    """A decorator that makes a function the `flops`, say, of these ops."""

    def register(function: F) -> F:
        for name in names.split():
            setattr(SPECS[name], field, function)
        return function

    return register


def entry_of(qualified: str) -> Entry:
    return CATALOGUE.get(qualified, _UNKNOWN)


def spec_of(op: OpRecord) -> OpSpec:
    """An op that the catalogue lacks has no name, no tags and no rules."""
    return CATALOGUE.get(op.qualified, _UNKNOWN).spec


def has_tag(op: OpRecord | None, *tags: Tag) -> bool:
    """Whether an op has any of these tags."""
    return op is not None and not spec_of(op).tags.isdisjoint(tags)


def find_argument(entry: Entry, args: Any, kwargs: Any, name: str, default: Any = None) -> Any:
    if name in entry.parameters and (position := entry.parameters.index(name)) < len(args):
        return args[position]
    named = kwargs or {}
    return named.get(name, named.get(_OTHER_SPELLINGS.get(name), default))


def argument(op: OpRecord, name: str, default: Any = None) -> Any:
    """An argument by the name of its parameter, whether it was passed by position or by name."""
    return find_argument(entry_of(op.qualified), op.args, op.kwargs, name, default)


def operand(op: OpRecord, name: str = "input") -> ValueRecord | None:
    """An argument, if it is a tensor."""
    found = argument(op, name)
    return found if isinstance(found, ValueRecord) else None


def data_inputs(op: OpRecord) -> list[ValueRecord]:
    """The inputs whose numbers matter. `zeros_like(x)` reads only a shape."""
    tags = spec_of(op).tags
    if Tag.IGNORES_SECOND in tags:
        return op.inputs[:1]
    return op.inputs[1:] if Tag.IGNORES_FIRST in tags else op.inputs
