import dataclasses

import slurmfun


@dataclasses.dataclass
class Part:
    size: int


def cut(size):
    return Part(size)


def weigh(part):
    return 12 // part.size


def gather(first, *, parts):
    return first.size, [part.size for part in parts]


cluster = slurmfun.Cluster.local(workdir="/tmp/fixtures/runs", workers=1)
parts = cluster.map(cut, [3, 0, 4], name="cut")
weights = cluster.map(weigh, parts, name="weigh")
gathered = cluster.options(name="gather").submit(gather, parts.calls[2], parts=parts)
print(weights.result(return_exceptions=True), gathered.result())
