import abc
import dataclasses
import enum
import functools
import os
import weakref
from typing import NamedTuple

import numpy

import slurmfun


class Unit(enum.Enum):
    METRE = "m", 1
    MILE = "mi", 1609

    def __init__(self, symbol, metres):
        self.symbol, self.metres = symbol, metres


class Access(enum.Flag):
    READ = 1
    WRITE = 2
    RUN = 4


class Span(NamedTuple):
    low: int
    high: int


@dataclasses.dataclass(frozen=True, slots=True)
class Sample:
    number: int
    unit: Unit
    access: Access
    span: Span


@dataclasses.dataclass
class Reading:
    sample: Sample
    metres: int
    notes: dict = dataclasses.field(default_factory=dict)


class Shape(abc.ABC):
    @abc.abstractmethod
    def area(self): ...


@Shape.register
class Square:
    side = 4


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Config(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class BadSample(Exception):
    def __init__(self, number, *, reason):
        super().__init__(f"sample {number} is {reason}")
        self.number = number


def counter(count):
    def add(step):
        nonlocal count
        count += step

    def read():
        return count

    return add, read


def times(factor):
    return lambda x: factor * x


@functools.lru_cache(maxsize=7)
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


add, read = counter(100)
GRID = numpy.arange(6).reshape(2, 3)
COLUMN = GRID[:, 1]
SQUARE = Square()
LIVE = weakref.WeakSet([SQUARE])
WRAPPED, CONFIG, NOTHING, ENVIRON = Wrapper("text"), Config(rate=2), object(), os.environ


def measure(sample, scale, default=NOTHING, *, offset=5):
    if sample.number == 1:
        raise BadSample(sample.number, reason="wet")
    if sample.number == 2:
        raise KeyError(sample.unit)
    add(sample.number)
    GRID[1, 1] = 40 + sample.number
    CONFIG.seed = sample.number
    notes = {
        "count": read(),
        "column": COLUMN.tolist(),
        "live": [each is SQUARE for each in LIVE],
        "is_shape": isinstance(SQUARE, Shape),
        "wrapped": WRAPPED.upper(),
        "config": dict(CONFIG),
        "is_default": default is NOTHING,
        "is_environ": ENVIRON is os.environ,
        "fibonacci": (fibonacci(10), fibonacci.cache_info().maxsize),
        "is_member": sample.unit is Unit[sample.unit.name],
    }
    return Reading(sample, scale(sample.unit.metres) + offset, notes)


samples = [Sample(n, Unit.MILE if n else Unit.METRE, Access.READ | Access.RUN, Span(n, n + 2)) for n in range(4)]
cluster = slurmfun.Cluster.local(workdir="/tmp/fixtures/runs")
print(cluster.map(measure, samples, [times(n + 2) for n in range(4)], name="study").result(return_exceptions=True))
