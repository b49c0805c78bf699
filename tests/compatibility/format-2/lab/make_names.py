import dataclasses
import typing

import slurmfun

LIMITS = [1, 2, 3]
NESTED = {"limits": LIMITS}
FACTOR = 7


class Label(str):
    pass


@dataclasses.dataclass
class Entry:
    label: "Label"


def total():
    return FACTOR * sum(LIMITS)


def is_shared():
    return NESTED["limits"] is LIMITS


def hints():
    return {name: cls.__name__ for name, cls in typing.get_type_hints(Entry).items()}


def by_name(name):
    return globals()[name]()


def unmentioned(name):
    import pickle

    return pickle.loads(f"c__main__\n{name}\n.".encode())()


cluster = slurmfun.Cluster.local(workdir="/tmp/fixtures/runs", workers=1)
print(cluster.map(by_name, ["total", "is_shared", "hints", "absent"], name="globals").result(return_exceptions=True))
print(cluster.map(unmentioned, ["total", "is_shared", "hints"], name="unmentioned").result())
