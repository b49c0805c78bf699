"""Random values for testing fingerprints. As a program, it prints the recipe and the fingerprint of each.

A recipe says what a value is. Building it makes the choices that must not count: which objects are shared, the order in
which a set is filled, and how an array lies in memory. The alphabets are tiny, so that many recipes are nearly alike.
"""

import collections
import dataclasses
import enum
import json
import random
import sys
from pathlib import Path

import numpy
import pandas

from slurmfun._fingerprints import Fingerprinter

ATOMS = [
    *(
        "0",
        "1",
        "1.0",
        "True",
        "False",
        "0.0",
        "-0.0",
        "float('nan')",
        "None",
        "1j",
        "2**70",
        "''",
        "'1'",
        "'a'",
        "b'a'",
    ),
    *("'\\ud800'", "Path('a')", "Colour.RED", "Colour.BLUE", "range(1)", "numpy.float32(1)", "numpy.float64(1)"),
    *("numpy.longdouble(1)", "numpy.longdouble(1) / 3", "numpy.int64(1)", "len", "abs", "Point", "Pair"),
]
DTYPES = ["u1", "i1", "?", "<i4", ">i4", "f4", "f8", "g", "c16", "U2", "S2", "M8[s]", "m8[s]", "M8[D]", "O", "padded"]
SHAPES = [(), (0,), (0, 2), (1,), (4,), (2, 2), (1, 4), (4, 1), (2, 1, 2)]
COLUMNS = ["int64", "float64", "object", "category", "string", "Int64"]


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


@dataclasses.dataclass
class Point:
    x: object
    y: object = 0


Pair = collections.namedtuple("Pair", "x y")


class Vertex:
    pass


def recipe(rng, depth=3):
    kind = rng.choice(["atom", "array", "frame", "set", "graph", *["container"] * 2 * depth])
    bits = tuple(rng.randrange(2) for _ in range(4))
    if kind == "atom":
        return kind, rng.choice(ATOMS)
    if kind == "array":
        shape = rng.choice(SHAPES)
        return kind, rng.choice(DTYPES), shape, bits[: numpy.prod(shape, dtype=int)]
    if kind == "frame":
        return kind, rng.choice(["ab", "ba"]), rng.choice(COLUMNS), rng.choice(COLUMNS[:2]), bits, rng.randrange(2)
    if kind == "set":
        return (
            kind,
            rng.choice(["set", "frozenset"]),
            tuple(sorted(rng.sample(["a", "b", "c", "1", "xy"], 2 + bits[0]))),
        )
    if kind == "graph":  # A ring with some more edges.
        return kind, tuple(tuple(sorted({(at + 1) % 3, rng.randrange(3)})) for at in range(3)), rng.randrange(3)
    maker = rng.choice(["list", "tuple", "dict", "deque", "Point", "Pair", "cycle"])
    return (
        kind,
        maker,
        tuple(recipe(rng, rng.randrange(depth)) for _ in range(rng.randint(1, 2) if maker != "Pair" else 2)),
    )


def build(recipe, rng, made):
    # An object that is part of a cycle is the only one in its place, so sharing makes no difference to any.
    if recipe not in made or rng.random() < 0.5:
        made[recipe] = globals()[f"build_{recipe[0]}"](rng, made, *recipe[1:])
    return made[recipe]


def build_atom(rng, made, text):
    return eval(text, {"Path": Path, **globals()})


def build_array(rng, made, name, shape, bits):
    dtype = numpy.dtype([("a", "u1"), ("b", "f8")], align=True) if name == "padded" else numpy.dtype(name)
    size = 2 * len(bits) + 2
    memory = (
        numpy.empty(size, "O")
        if name == "O"
        else numpy.frombuffer(bytearray(rng.randbytes(size * dtype.itemsize)), dtype)
    )
    flat = rng.choice([memory[: len(bits)], memory[1::2][: len(bits)], memory[::-1][: len(bits)]])
    array = flat.reshape(shape, order=rng.choice("CF"))
    array[...] = numpy.array(bits, dtype=int).reshape(shape)
    return array


def build_frame(rng, made, names, first, second, bits, start):
    index = pandas.RangeIndex(start, start + 2)
    columns = {names[0]: pandas.Series(bits[:2], index).astype(first), names[1]: pandas.Series(bits[2:], index, second)}
    frame = pandas.DataFrame(columns)
    if rng.random() < 0.5:  # Then each column has a block of its own.
        frame = frame[[names[0]]].copy()
        frame[names[1]] = columns[names[1]]
    if rng.random() < 0.5:  # This fills caches inside the frame.
        repr(frame), frame.index.is_unique, frame.columns.is_unique, frame.isna()
    return frame


def build_set(rng, made, cls, items):
    return {"set": set, "frozenset": frozenset}[cls](rng.sample(items, len(items)))


def build_graph(rng, made, edges, entry):
    vertices = rng.sample([Vertex() for _ in edges], len(edges))
    for number, (vertex, targets) in enumerate(zip(vertices, edges, strict=True)):
        vertex.number, vertex.neighbours = number, {vertices[each] for each in rng.sample(targets, len(targets))}
    return vertices[entry]


def build_container(rng, made, maker, recipes):
    items = [build(each, rng, made) for each in recipes]
    if maker == "cycle":
        items.append({"parent": items})
        return items
    if maker in ("Point", "Pair"):
        return globals()[maker](*items) if maker == "Pair" else Point(items)
    return {"list": list, "tuple": tuple, "deque": collections.deque, "dict": lambda x: dict(enumerate(x))}[maker](
        items
    )


def fingerprint(value):
    fingerprinter = Fingerprinter(counts_code=True)
    fingerprinter.add_call((value,))
    return fingerprinter.calls.hex()


if __name__ == "__main__":
    recipes, choices = random.Random(sys.argv[1]), random.Random(sys.argv[2])
    chosen = [recipe(recipes) for _ in range(int(sys.argv[3]))]
    choices.shuffle(chosen)
    json.dump([(repr(each), fingerprint(build(each, choices, {}))) for each in chosen], sys.stdout)
