import lab
from lab import TABLE, UNSET

import slurmfun

TABLE["b"] = 20
TABLE["d"] = 40
del TABLE["c"]


class Plugin:
    def __init_subclass__(cls):
        lab.register(cls)


class Fast(Plugin):
    speed = 9


def look_up(key, plugin):
    return lab.look_up(key) * plugin.speed, TABLE is lab.TABLE, UNSET is lab.UNSET, dict(TABLE)


cluster = slurmfun.Cluster.local(workdir="/tmp/fixtures/runs", workers=1)
print(cluster.map(look_up, "bcd", [Fast()] * 3, name="table").result(return_exceptions=True))
