"""It was started with HOME=/tmp/fixtures/home."""

import dataclasses
import json
import pathlib

import slurmfun


@dataclasses.dataclass
class Point:
    x: int
    y: int


def locate(x):
    print("locating", x)
    slurmfun.current().report(x=x)
    return Point(x, 6 // x)


facts = json.loads(pathlib.Path("/tmp/fixtures/cluster/cluster.json").read_text())
ssh = {"port": facts["ssh_port"], "client_keys": [facts["ssh_key"]], "known_hosts": facts["known_hosts"]}
with slurmfun.Cluster("127.0.0.1", ssh=ssh, python="python3", mem="200M", cache=True) as cluster:
    print(cluster.map(locate, [1, 2], name="whole").result())
    print(cluster.sweep(locate, {"x": [2, 3, 0]}, name="partly").result(return_exceptions=True))
    print(cluster.map(locate, [1, 3], name="reusing").result())
