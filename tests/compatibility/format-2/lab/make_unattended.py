"""The file /tmp/fixtures/hang was there."""

import os
import time

import slurmfun


def measure(number):
    print("measuring", number, flush=True)
    while number == 2 and os.path.exists("/tmp/fixtures/hang"):
        time.sleep(0.1)
    return 10 * number


def label(value):
    return f"{value} mm"


cluster = slurmfun.Cluster(workdir="/tmp/fixtures/unattended", python="python3", chdir="/", mem="200M", unattended=True)
measured = cluster.map(measure, [1, 2], name="measure", retries=1, fs_timeout="1s")
labelled = cluster.map(label, measured, name="label")
print(labelled.calls[0].result(), labelled.calls[0].job.wait())
time.sleep(5)
