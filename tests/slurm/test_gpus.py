"""GPUs on the real Slurm, which has two fake ones on each node."""

import os
import time

import pytest
from support import eventually, on_login_node

import slurmfun
from slurmfun import Continue, current


def given(*_):
    return os.environ["SLURMD_NODENAME"], tuple(os.environ["CUDA_VISIBLE_DEVICES"].split(","))


def test_each_job_worker_and_rank_sees_its_own_gpus(own_slurm, stage):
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


def test_the_gpus_of_one_process_are_on_one_node(own_slurm, stage):
    own_slurm()
    cluster = slurmfun.Cluster(poll_interval=1)
    for options in ({}, {"workers": 1}, {"launch": "once"}):
        with pytest.raises(slurmfun.SubmitError, match="asked for on one node"):
            cluster.map(given, [0], gpus=3, **options).result()
    assert [cluster.estimate(gpus=count).runnable for count in (2, 3)] == [True, False]
    wide = cluster.options(gpus=4, nodes=2, launch="once").submit(given)
    assert (wide.result(), wide.job.wait().nodes) == (("n1", ("0", "1")), "n[1-2]")
    # One GPU is free on each node, which Slurm would gladly add up.
    holders = cluster.map(stage.hold, range(2), gpus=1, per_call=[{"nodelist": "n1"}, {"nodelist": "n2"}])
    eventually(lambda: stage.counts(2) == [1, 1])
    pair = cluster.options(gpus=2).submit(given)
    eventually(lambda: pair.done() or (pair.job and pair.job.reason == "Resources"))
    stage.open()
    assert (holders.result(), pair.result()[1]) == ([0, 1], ("0", "1"))


@on_login_node
def test_the_report_has_gpu_hours_over_all_starts_and_what_the_site_measures(cluster, wrap):
    """Fake GPUs have no memory to measure, so the figures that Slurm 23.02 adds are put into the real answer."""
    wrap(
        "sacct",
        r"""$real "$@" | sed -E '/^[0-9_]+\.batch/s,(cpu=[0-9]+:),gres/gpumem=1536M\,gres/gpuutil=150\,\1,'; exit""",
    )

    def train(_):
        time.sleep(4 if current().attempt == 1 else 2)
        if current().attempt == 1:
            raise Continue

    report = cluster.map(train, [0], gpus=2, checkpoint="10s").wait().stats()
    [row] = report.rows()
    assert (row["gpus"], row["gpu_mem"], row["gpu_util"]) == (2, 1536 << 20, 150)
    assert row["gpu_hours"] * 3600 >= 2 * (row["elapsed"] + 4) - 0.01
    lines = {line.split("  ")[0]: line.split() for line in str(report).splitlines()}
    assert (lines["GPUs"][1:], lines["GPU memory"][2:]) == (["2", "1.5", "1.5", "75%"], ["1.5G", "1.5G"])
    assert f"GPU hours: {row['gpu_hours']:.4f}" in str(report)
    assert "GPU" not in str(cluster.map(abs, [0]).wait().stats())


def test_gpu_hours_need_no_accounting(own_slurm):
    own_slurm(accounting=False)
    [row] = slurmfun.map(time.sleep, [1], gres="gpu:2").wait().stats().rows()
    assert (row["gpus"], row["gpu_hours"], row["gpu_mem"]) == (2, pytest.approx(2 * row["elapsed"] / 3600), None)
