"""A random program against itself with one mutation. Its eager outputs are the oracle."""

import base64
import copy
import gzip
import json
import random
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tracelab
from tracelab.cli import main

SIZE = 6
LAYERS = [
    *(lambda: nn.Linear(SIZE, SIZE),) * 3,
    lambda: nn.LayerNorm(SIZE),
    lambda: nn.Softmax(-1),
    *(nn.Tanh, nn.Sigmoid, nn.GELU, nn.Softplus),
]
UNARY = [torch.tanh, torch.sin, torch.sigmoid, F.silu, F.relu, torch.neg, torch.t, torch.flipud]
BINARY = [torch.add, torch.sub, torch.mul, torch.matmul]
WITH_CONSTANT = [torch.mul, torch.add, torch.roll]
OF_AN_OP = ("replace", "insert", "remove")
OF_OUTPUTS = ("swap outputs", "drop output", "other output", "rename output")
MUTATIONS = [*OF_AN_OP, "swap operands", "other operand", "constant", "weight", *OF_OUTPUTS]


@dataclass
class Line:
    """One op. An operand is the place of a value: the input, and then each line's result."""

    function: object
    operands: list
    constants: tuple = ()


class Program(nn.Module):
    """Its layers are numbered, so one that is inserted or removed renames all that follow."""

    def __init__(self, lines, outputs, as_dict):
        super().__init__()
        self.lines, self.outputs, self.as_dict = lines, outputs, as_dict
        self.layers = nn.ModuleList(n.function for n in lines if isinstance(n.function, nn.Module))

    def forward(self, x):
        values = [x]
        for line in self.lines:
            values.append(line.function(*(values[at] for at in line.operands), *line.constants))
        results = {name: values[at] for name, at in self.outputs.items()}
        return results if self.as_dict else tuple(results.values())


def random_line(rng, newest, kinds="lllubbc"):
    kind = rng.choice(kinds)
    if kind == "b":
        return Line(rng.choice(BINARY), [newest, rng.randint(0, newest)])
    if kind == "c":
        return Line(rng.choice(WITH_CONSTANT), [newest], (rng.randint(2, 3),))
    return Line(rng.choice(LAYERS)() if kind == "l" else rng.choice(UNARY), [newest])


def random_program(rng):
    lines = [random_line(rng, at) for at in range(rng.randint(3, 8))]
    lines[rng.randrange(len(lines))].function = None
    lines = [n if n.function else Line(LAYERS[0](), n.operands[:1]) for n in lines]
    outputs = {"mu": len(lines), "sigma": rng.randint(1, len(lines) - 1)}
    return Program(lines, outputs, rng.random() < 0.5)


def mutate(program, mutation, rng):
    """The new program and the index of the line to blame, or None if no line fits the mutation."""
    lines, outputs = copy.deepcopy(program.lines), dict(program.outputs)
    fits = {
        "swap operands": lambda line: len(line.operands) == 2,
        "constant": lambda line: line.constants,
        "weight": lambda line: hasattr(line.function, "weight"),
    }.get(mutation, lambda line: True)
    if not (places := [at for at, line in enumerate(lines) if fits(line)]):
        return None
    line = lines[at := rng.choice(places)]

    def renumber(new_place, later):
        for each in later:
            each.operands = list(map(new_place, each.operands))
        outputs.update({name: new_place(place) for name, place in outputs.items()})

    match mutation:
        case "replace":
            lines[at] = random_line(rng, at, "lluc")
        case "insert":
            renumber(lambda place: place + (place > at), lines[at + 1 :])
            lines.insert(at := at + 1, random_line(rng, at, "lluc"))
        case "remove":
            renumber(lambda place: place - (place > at), lines[at + 1 :])
            del lines[at]
        case "swap operands":
            line.operands.reverse()
        case "other operand":
            line.operands[-1] = rng.randint(0, at)
        case "constant":
            line.constants = (line.constants[0] + 2,)
        case "weight":
            line.function.weight.data[rng.randrange(SIZE)] += 1
        case "swap outputs":
            outputs = dict(zip(outputs, reversed(outputs.values())))
        case "drop output":
            del outputs[rng.choice(list(outputs))]
        case "other output":
            outputs["sigma"] = rng.randint(0, len(lines))
        case "rename output":
            outputs["logvar"] = outputs.pop("sigma")
    return Program(lines, outputs, program.as_dict), at


def are_close(first, second, tolerance):
    try:
        torch.testing.assert_close(first, second, rtol=tolerance, atol=tolerance)
    except AssertionError:
        return False
    return True


def unequal_programs(mutation, seed):
    rng = random.Random(f"{mutation} {seed}")
    torch.manual_seed(seed)
    x = torch.randn(SIZE, SIZE)
    while True:
        program = random_program(rng)
        if (mutated := mutate(program, mutation, rng)) is None:
            continue
        other, at = mutated
        # Where the op has a twin, it is open which of the two the mutation was about.
        works = [(repr(n.function), n.constants) for n in max(program.lines, other.lines, key=len)]
        has_twin = (
            mutation in OF_AN_OP[1:] and works[at] in works[at - 1 : at] + works[at + 1 :][:1]
        )
        is_linear = has_twin and "Linear" in works[at][0]
        if not are_close(program(x), other(x), 1e-2) and (is_linear or not has_twin):
            return program, other, at, x


def assert_one_answer(diff):
    """The view, the text and `first` name the same ops for the same reason."""
    verdict = json.loads(gzip.decompress(base64.b64decode(diff._view().content().payload)))["diff"]
    lines = str(diff).splitlines()
    if diff.first is None:
        assert verdict["first"] is None and not verdict.get("parting")
        assert "no difference" in lines[1] and "no difference" in repr(diff)
        return
    assert verdict["first"] == diff.first[0].index and verdict["parting"] == lines[1]
    assert diff.first.message.endswith(lines[1].partition(": ")[2].removesuffix("."))
    assert diff.first.message in repr(diff)


def assert_blamed(diff, mutation, at):
    first, second = diff.first
    assert_one_answer(diff)
    assert diff.first.reason != "gradient" and str(diff).startswith("The outputs differ")
    assert "forward passes" not in str(diff)
    if mutation in OF_OUTPUTS:
        assert diff.first.reason in ("output", "layout")
    elif mutation == "insert":
        assert second.index == at and "the first runs nothing" in diff.first.message
    elif mutation == "remove":
        assert first.index == at and "the second nothing" in diff.first.message
    else:
        assert (first.index, second.index) == (at, at)
        assert mutation != "weight" or diff.first.reason == "parameter"


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("mutation", MUTATIONS)
def test_one_mutation(mutation, seed, tmp_path):
    program, other, at, x = unequal_programs(mutation, seed)
    a, b = tracelab.trace(program, x), tracelab.trace(other, x)
    files = [str(t.save(tmp_path / name)) for t, name in ((a, "a"), (b, "b"))]
    loaded_a, loaded_b = map(tracelab.load, files)
    for match in ("structure", "values"):
        for diff in (a.diff(b, match=match), loaded_a.diff(loaded_b, match=match)):
            assert_blamed(diff, mutation, at)
        assert main(["diff", *files, "--match", match]) == 1
        same = a.diff(loaded_a, match=match)
        assert same.first is None
        assert_one_answer(same)
    rough = tracelab.load(a.save(tmp_path / "rough", tensors=False)).diff(b)
    assert_one_answer(rough)
    assert rough.first and "equal" not in str(rough) and "forward passes agree" not in str(rough)
