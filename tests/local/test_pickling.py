"""What scripts really define, and how it gets to a job and back."""

import dataclasses
import enum
import json
import os
import ssl
import subprocess
import sys
import textwrap

import pytest
from support import locally

import slurmfun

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


@locally
def test_a_function_and_its_classes_share_their_globals_as_they_were_at_each_submit(place, scripts):
    code = """
        SCALE = 1
        class Model:
            rate = 0
            def predict(self): return SCALE, self.rate
        def fit(model, scale):
            global SCALE
            SCALE = scale
            return model.predict()
        print(cluster.submit(fit, Model(), 5).result())
        with cluster.executor(workers=1) as executor:
            futures = [setattr(Model, "rate", rate) or executor.submit(fit, Model(), 5) for rate in (1, 2, 1)]
        print(*(future.result() for future in futures))
    """
    assert scripts.run(code, place=place).stdout == "(5, 0)\n(5, 1) (5, 2) (5, 1)\n"


@locally
@pytest.mark.parametrize("workers", [None, 1])
def test_a_submission_has_its_classes_as_they_were_and_whatever_becomes_of_them(place, scripts, workers):
    code = f"""
        import threading
        class Defaults:
            rate, known = 1, {{}}
            def __init_subclass__(cls): Defaults.known[cls.name] = cls
        class Trial(Defaults):
            name = "trial"
        class Score: pass
        look = lambda: (Defaults.known["trial"].rate, Score())
        with cluster.executor(workers={workers}, keep=True, name="kept") as executor:
            futures = [executor.submit(look)]
            Trial.rate = 2
            futures.append(executor.submit(look))
            del Trial.rate
            futures.append(executor.submit(look))
            Trial.lock = threading.Lock()
        print([(rate, type(score) is Score) for rate, score in (future.result() for future in futures)])
    """
    assert scripts.run(code, place=place).stdout == "[(1, True), (2, True), (1, True)]\n"
    assert type(place.cluster.attach("kept").result()[-1][1]).__name__ == "Score"


@locally
def test_an_edited_named_tuple_gets_its_fields_by_name(place, scripts):
    code = """
        import typing
        class Point(typing.NamedTuple):
            x: int
            y: int
        run = cluster.map(lambda point: 1 / 0, [Point(x=1, y=2)]).wait()
        class Point(typing.NamedTuple):
            y: int
            x: int
        print(run.resubmit(fn=lambda point: (point.x, point.y)).result())
    """
    assert scripts.run(code, place=place).stdout == "[(1, 2)]\n"


@locally
def test_each_job_has_its_own_global_random_generators(cluster):
    from random import gauss, seed

    from numpy import random
    from numpy.random import normal

    def draw(x):
        unseeded = gauss(0, 1), normal()
        seed(x), random.seed(x)
        return unseeded, (gauss(0, 1), normal())

    (first, seeded), (second, _) = cluster.map(draw, [7, 8]).result()
    assert (set(first) & set(second), seeded) == (set(), draw(7)[1])


@locally
def test_a_forked_child_exits_as_it_would_in_plain_python(cluster):
    def fork(ending):
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) if (child := os.fork()) else ending()

    assert cluster.map(fork, [lambda: sys.exit(3), lambda: 1 / 0, lambda: None], workers=1).result() == [3, 1, 0]


@locally
def test_an_enum_that_would_come_out_different_is_refused(cluster):
    class Axis(bytes, enum.Enum):
        def __new__(cls, code):
            member = bytes.__new__(cls, [code])
            member._value_ = code
            return member

        X = 3

    with pytest.raises(slurmfun.SerializationError, match="members of Axis differ from their values"):
        cluster.submit(bytes, Axis.X)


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


@locally
@pytest.mark.parametrize("how", ["raised", "returned", "in a group"])
def test_an_exception_with_its_own_constructor_arrives_whole(cluster, how):
    class Gone(FileNotFoundError):
        def __init__(self, path):
            super().__init__(2, "gone", path)

    class Slotted(Exception):
        __slots__ = ("code",)

        def __init__(self, code, detail):
            super().__init__(f"{code}: {detail}")
            self.code = code

    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        code: int

    class Expired(ssl.SSLError):
        def __init__(self, host):
            super().__init__(1, f"{host} has expired")

    class Both(ValueError, OSError):
        def __init__(self, code, detail):
            super().__init__(f"{code}: {detail}")

    class Quiet(OSError):
        def __init__(self, *args):
            self.args, self.errno, self.strerror = args, 5, "set by hand"

    def make(at):
        own = [Gone("a.txt"), Slotted(7, "seven"), Frozen(1), Expired("login"), Both(1, "one"), Quiet(1)]
        return [*own, subprocess.CalledProcessError(returncode=1, cmd="false"), json.JSONDecodeError("bad", "{", 1)][at]

    def send(at):
        if how == "returned":
            return make(at)
        raise ExceptionGroup("several", [make(at)]) if how == "in a group" else make(at)

    def facts(error):
        return type(error), str(error), *(getattr(error, name, None) for name in ("errno", "filename", "code"))

    errors = cluster.map(send, range(8), workers=1).result(return_exceptions=True)
    assert slurmfun.RemoteError not in map(type, errors)
    errors = [error.exceptions[0] if how == "in a group" else error for error in errors]
    assert list(map(facts, errors)) == [facts(make(at)) for at in range(8)]
