"""What scripts really define reaches a job in each of the three places."""

import textwrap

CLASSES = """
import abc, collections, dataclasses, enum, typing
class Named(typing.NamedTuple):
    a: int
    def twice(self): return 2 * self.a
class Extended(Named):
    __slots__ = ()
class Plain(collections.namedtuple("Plain", "a")):
    __slots__ = ()
    twice = Named.twice
class Base(abc.ABC):
    __slots__ = ()
    def twice(self): return 2 * self.a
@dataclasses.dataclass(frozen=True, slots=True)
class Slotted(Base):
    a: int
@dataclasses.dataclass
class Box(Base, typing.Generic[typing.AnyStr]):
    a: int
class Planet(enum.Enum):
    EARTH = (1, "blue")
    def __init__(self, a, colour): self.a = a
    def twice(self): return 2 * self.a
class Access(enum.Flag):
    NONE, READ, WRITE, BOTH = range(4)
    def twice(self): return len(Access.__members__) // 2 if self.name == "BOTH" else None
class Stuff(enum.Enum):
    STEEL = IRON = Base.__new__(type("Material", (Base,), {}))
    def twice(self): return 2 * (Stuff.IRON is self)
class Vector(typing.NamedTuple):
    a: typing.NewType("Metres", int)
    def twice(self): return 2 * (self == UNIT)
@dataclasses.dataclass(frozen=True)
class Cell:
    a: int
    def twice(self): return (self in WALLS) * COSTS[self] * (dataclasses.fields(self)[0].default is dataclasses.MISSING)
UNIT, WALLS, COSTS = Vector(1), {Cell(1)}, {Cell(1): 2}
kinds = [Named, Extended, Plain, Slotted, Box, Vector, Cell]
kinds += [lambda a: Planet.EARTH, lambda a: Access.BOTH, lambda a: Stuff.IRON]
"""


def program(*parts):
    return "\n".join(map(textwrap.dedent, parts))


def test_every_kind_of_class_goes_both_ways(place, scripts):
    code = """
        values = [kind(1) for kind in kinds]
        assert cluster.map(lambda x: (x, x.twice()), values, workers=1).result() == [(x, 2) for x in values]
        assert cluster.map(lambda at: kinds[at](1), range(len(kinds)), workers=1).result() == values
        with cluster.executor(workers=1) as executor:
            assert list(executor.map(lambda x: (x, x.twice()), values)) == [(x, 2) for x in values]
        def define(x):
            class Inner(typing.NamedTuple):
                a: int
            return Inner(x)
        print(cluster.submit(define, 1).result())
    """
    assert scripts.run(program(CLASSES, code), place=place).stdout == "Inner(a=1)\n"


def test_a_call_can_start_a_process_pool_in_any_way(place, scripts):
    code = """
        import dataclasses, functools, multiprocessing
        @dataclasses.dataclass
        class Cell:
            x: int
        def logged(function):
            return functools.wraps(function)(lambda cell: function(cell))
        @logged
        def square(cell): return Cell(cell.x ** 2)
        def same(cell): return cell
        also_same = logged(same)
        def spread(method):
            with multiprocessing.get_context(method).Pool(1) as pool:
                return pool.map(square, pool.map(same, [also_same(Cell(2)), Cell(3)]))
        methods = ["fork", "spawn", "forkserver"]
        assert cluster.map(spread, methods, workers=1).result() == [[Cell(4), Cell(9)]] * 3
        print(cluster.executor().submit(spread, "fork").result())
    """
    assert scripts.run(code, place=place).stdout == "[Cell(x=4), Cell(x=9)]\n"
