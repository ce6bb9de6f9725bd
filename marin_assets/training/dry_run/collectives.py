"""The collective operations of a compiled program, read from XLA's text of it."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

KINDS = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")

_COMPUTATION = re.compile(r"^(ENTRY|%\S+) [^\n]*\{\n(.*?)^\}", re.M | re.S)
_INSTRUCTION = re.compile(r"^ *(?:ROOT )?(%\S+) = (.*?) ([a-z][a-z-]*)\((.*)", re.M)
_NAME = re.compile(r"%[\w.-]+")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_IOTA = r"\[([\d,]+)\](?:T\(([\d,]+)\))?"


class Collective(NamedTuple):
    kind: str
    size: int
    """The bytes of its whole array, as one device sees that, times the turns of the loops that it is in."""
    crosses_hosts: bool


class Instruction(NamedTuple):
    result: str
    operation: str
    rest: str

    def attribute(self, name: str) -> list[str]:
        """The computations that it names so."""
        return _NAME.findall("".join(re.findall(rf"\b{name}=(\{{[^}}]*\}}|%[\w.-]+)", self.rest)))


def parse(program: str) -> dict[str, dict[str, Instruction]]:
    """The instructions of each computation, by name and in the order in which they run."""
    return {
        computation: {name: Instruction(*parts) for name, *parts in _INSTRUCTION.findall(body)}
        for computation, body in _COMPUTATION.findall(program)
    }


def find_collectives(program: str, hosts: Sequence[int], microbatches: int = 1) -> list[Collective]:
    """Those of one run of the program. `hosts` has the host of each device, in the mesh's order.

    Of branches, the one that sends most counts. So it is with the outermost loops whose length depends on the data:
    each takes the `microbatches` of one length.
    """
    computations = parse(program)

    def largest(choices: Iterator[list[Collective]]) -> list[Collective]:
        return max(choices, key=lambda found: sum(each.size for each in found), default=[])

    def visit(computation: str, turns: int) -> list[Collective]:
        instructions, found, open_loops = computations[computation], [], []
        for instruction in instructions.values():
            if (kind := instruction.operation.removesuffix("-start")) in KINDS:
                crosses = any(
                    len({hosts[device] for device in group}) > 1 for group in _groups(instruction.rest, len(hosts))
                )
                found.append(Collective(kind, turns * _size(instruction, instructions), crosses))
            elif instruction.operation == "while":
                trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', instruction.rest)
                if trips or computation != "ENTRY":
                    found += visit(instruction.attribute("body")[0], turns * (int(trips[1]) if trips else 1))
                else:
                    open_loops += instruction.attribute("body")
            elif instruction.operation == "conditional":
                branches = instruction.attribute("(?:branch_computations|true_computation|false_computation)")
                found += largest(visit(branch, turns) for branch in branches)
            elif instruction.operation in ("call", "fusion", "async-start"):
                found += visit(instruction.attribute("(?:calls|to_apply)")[0], turns)
        return found + largest(visit(body, microbatches) for body in open_loops)

    return visit("ENTRY", 1)


def array_shapes(text: str) -> list[tuple[int, list[int]]]:
    """The bits of an entry, and the shape, of each array whose type is in the text."""
    return [(int(bits or 8), json.loads(f"[{shape}]")) for bits, shape in _ARRAY.findall(text)]


def _bytes(types: str) -> int:
    return sum(bits * math.prod(shape) // 8 for bits, shape in array_shapes(types))


def _size(instruction: Instruction, beside: dict[str, Instruction]) -> int:
    given = sum(_bytes(beside[name].result) for name in _NAME.findall(instruction.rest.partition(")")[0]))
    if not instruction.operation.startswith("all-gather"):
        return given
    return _bytes(instruction.result) - given * instruction.operation.endswith(
        "-start"
    )  # A start repeats its operands.


def _groups(attributes: str, devices: int) -> list[list[int]]:
    """The devices that take part together. XLA lists them, or cuts them from a range, or names axes of a mesh."""
    if listed := re.search(r"(?:replica_groups|source_target_pairs)=(\{\{.*?\}\})", attributes):
        return json.loads(listed[1].replace("{", "[").replace("}", "]"))
    if cut := re.search(rf"replica_groups=\[(\d+),\d+\]<={_IOTA}", attributes):
        return _iota(cut[2], cut[3]).reshape(int(cut[1]), -1).tolist()
    if named := re.search(r"replica_groups=mesh\[(.*?)\](.*?)\{(.*?)\}", attributes):
        order = re.search(_IOTA, named[2])
        return _mesh_groups(named[1], _iota(*order.groups()) if order else np.arange(devices), named[3])
    return [list(range(devices))]


def _iota(shape: str, transposition: str | None) -> np.ndarray:
    sizes = json.loads(f"[{shape}]")
    numbers = np.arange(math.prod(sizes)).reshape(sizes)
    return (numbers.transpose(json.loads(f"[{transposition}]")) if transposition else numbers).ravel()


def _mesh_groups(mesh: str, order: np.ndarray, axes: str) -> list[list[int]]:
    """`'x':(2)4` is the part of size 4 of the axis x that comes after a part of size 2."""
    sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", mesh)}
    places = dict(zip(sizes, np.unravel_index(np.arange(len(order)), list(sizes.values())), strict=True))
    for name, before, size in re.findall(r"'(\w+)'(?::\((\d+)\)(\d+))?", axes):
        size = int(size or sizes[name])
        stride = sizes[name] // (int(before or 1) * size)
        places[name] = places[name] - places[name] // stride % size * stride
    first = np.ravel_multi_index(list(places.values()), list(sizes.values()))
    return [order[first == each].tolist() for each in np.unique(first)]
