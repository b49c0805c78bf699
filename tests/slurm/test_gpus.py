"""GPUs on the real Slurm, which has two fake ones on each node."""

import os
import time

import pytest
from support import eventually

import slurmfun


def given(*_):
    return os.environ["SLURMD_NODENAME"], tuple(os.environ["CUDA_VISIBLE_DEVICES"].split(","))


def test_each_job_worker_and_rank_sees_its_own_gpus_and_those_of_one_process_are_on_one_node(own_slurm, stage):
    own_slurm()
    cluster = slurmfun.Cluster(poll_interval=1)
    every = [(node, (gpu,)) for node in ("n1", "n2") for gpu in "01"]

    def together(label):
        stage.enter(label)
        while stage.runs(label) < 4:
            time.sleep(0.05)
        return given()

    assert sorted(cluster.map(together, ["jobs"] * 4, gpus=1)) == every
    assert sorted(cluster.map(together, ["workers"] * 4, gpus=1, workers=4)) == every
    ranks = cluster.options(nodes=2, ntasks_per_node=2, launch="srun")
    assert sorted(ranks.options(gpus_per_task=1, gpu_bind="single:1").submit(given).by_rank()) == every
    assert [gpus for _, gpus in ranks.options(gpus_per_node=2).submit(given).by_rank()] == [("0", "1")] * 4
    for options in ({}, {"workers": 1}, {"launch": "once"}):
        with pytest.raises(slurmfun.SubmitError, match="asked for on one node"):
            cluster.map(given, [0], gpus=3, **options).result()
    assert [cluster.estimate(gpus=count).runnable for count in (2, 3)] == [True, False]
    wide = cluster.options(gpus=4, nodes=2, launch="once").submit(given)
    assert (wide.result(), wide.job.wait().nodes) == (("n1", ("0", "1")), "n[1-2]")
    assert wide.run.stats().rows()[0]["gpus"] == 4
    # One GPU is free on each node, which Slurm would gladly add up.
    holders = cluster.map(stage.hold, range(2), gpus=1, per_call=[{"nodelist": "n1"}, {"nodelist": "n2"}])
    eventually(lambda: stage.counts(2) == [1, 1])
    pair = cluster.options(gpus=2).submit(given)
    eventually(lambda: pair.done() or (pair.job and pair.job.reason == "Resources"))
    stage.open()
    assert (holders.result(), pair.result()[1]) == ([0, 1], ("0", "1"))
