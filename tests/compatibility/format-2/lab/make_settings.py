"""It was started as `python make_settings.py --seed 7`."""

import decimal
import logging
import multiprocessing
import sys

import slurmfun

decimal.setcontext(decimal.Context(prec=5, rounding=decimal.ROUND_DOWN))
sys.setrecursionlimit(4321)
sys.set_int_max_str_digits(5000)
logging.basicConfig(level=logging.INFO, format="%(levelname)s from %(name)s: %(message)s")
logging.getLogger("noisy").setLevel(logging.ERROR)


def settings():
    return str(decimal.Decimal(2) / 3), sys.argv[1:], sys.getrecursionlimit(), sys.get_int_max_str_digits()


def logging_settings():
    record = logging.makeLogRecord({"name": "lab", "levelname": "INFO", "msg": "hello"})
    return logging.root.level, logging.getLogger("noisy").level, [each.format(record) for each in logging.root.handlers]


def report(where):
    if where == "call":
        return settings()
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(logging_settings)


cluster = slurmfun.Cluster.local(workdir="/tmp/fixtures/runs", workers=1)
print(cluster.map(report, ["call", "child"], name="settings").result())
