import dataclasses

import slurmfun


@dataclasses.dataclass
class Square:
    area: int


def train(rate, seed):
    return rate / seed


def square(side):
    return Square(side * side)


cluster = slurmfun.Cluster.local(workdir="/tmp/fixtures/runs")
print(cluster.sweep(train, {"rate": [1, 2, 3], "seed": [0, 1, 2, 4]}, name="sweep").result(return_exceptions=True))
print(cluster.map(square, [1, 2], name="cached", cache=True, workers=1).result())
print(cluster.map(square, [2, 3], name="reusing", cache=True, workers=1).result())
