from typing import Generic, TypeVar

import pydantic

import slurmfun

T = TypeVar("T")


class Box(pydantic.BaseModel, Generic[T]):
    item: T


def double(box):
    return Box[int](item=str(2 * box.item)), type(box) is Box[int]


cluster = slurmfun.Cluster.local(workdir="/tmp/fixtures/runs")
print(cluster.map(double, [Box[int](item=21)], name="models").result())
