"""It was started twice, as `python make_service.py first` and then with `second`. The file /tmp/fixtures/hang was there."""

import os
import signal
import sys
import time

import slurmfun


def load(factor):
    global model
    model = factor
    print("loaded", flush=True)


def predict(x):
    while x == 4 and os.path.exists("/tmp/fixtures/hang"):
        time.sleep(0.1)
    return model // x


cluster = slurmfun.Cluster(workdir="/tmp/fixtures/service", python="python3", chdir="/", mem="200M", fs_timeout="1s")
executor = cluster.executor(
    name="service", if_exists="attach", workers=1, idle="5m", retries=1, initializer=load, initargs=[60]
)
if sys.argv[1] == "first":
    print([executor.submit(predict, 1).result(), executor.submit(predict, 0).exception()], flush=True)
else:
    print(executor.submit(predict, 3).result(), flush=True)
    for x in (4, 5):
        executor.submit(predict, x).call.run.submitted()
        time.sleep(1)
time.sleep(3)
os.kill(os.getpid(), signal.SIGKILL)
