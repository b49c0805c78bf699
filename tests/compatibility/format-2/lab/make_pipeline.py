"""The file /tmp/fixtures/hang was there."""

import dataclasses
import os
import signal
import time

import slurmfun


@dataclasses.dataclass
class Plant:
    height: int


def sow(number):
    slurmfun.current().report(sown=number)
    if number == 1 and slurmfun.current().attempt == 1:
        raise ValueError("the seed is dry")
    while number == 2 and os.path.exists("/tmp/fixtures/hang"):
        time.sleep(0.1)
    return Plant(number + 1)


def grow(plant):
    return Plant(10 * plant.height)


def harvest(plants):
    return [(type(plant) is Plant, plant.height) for plant in plants]


cluster = slurmfun.Cluster.local(workdir="/tmp/fixtures/pipeline", python="python3", chdir="/", workers=1)
sown = cluster.map(sow, range(4), name="sow", chunksize=1)
grown = cluster.map(grow, sown, name="grow", idle="1s")
cluster.options(name="harvest").submit(harvest, [grown.calls[index] for index in (0, 2, 3)])
print(grown.calls[0].result(), repr(grown.calls[1].exception()), flush=True)
time.sleep(5)
os.kill(os.getpid(), signal.SIGKILL)
