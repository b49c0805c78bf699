import dataclasses

import lab
from lab import TABLE

import slurmfun

STATE = {}


@dataclasses.dataclass
class Point:
    x: int
    y: int


def prepare(base):
    STATE["base"] = base
    lab.TABLE["e"] = 5


def shift(point, *, by):
    return Point(point.x + by, point.y + STATE["base"])


def divide(x):
    return STATE["base"] // x


def table():
    return dict(TABLE)


TABLE["a"] = 10
cluster = slurmfun.Cluster.local(workdir="/tmp/fixtures/runs")
with cluster.executor(name="pool", workers=1, keep=True, initializer=prepare, initargs=(60,)) as pool:
    futures = [pool.submit(shift, Point(1, 2), by=10), pool.submit(divide, 0), pool.submit(table)]
    print(list(pool.map(divide, [1, 2, 3], chunksize=2)), list(pool.map(divide, [4])))
    print([future.exception() or future.result() for future in futures])
