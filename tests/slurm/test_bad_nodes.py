"""Slurm keeps jobs from the nodes that slurmfun names. Which those are is tested in `tests/model/behaviour`."""

import os

import work
from support import eventually

import slurmfun


def dies_on_n1(_):
    return work.die() if (node := os.environ["SLURMD_NODENAME"]) == "n1" else node


def test_waiting_jobs_and_resubmissions_avoid_a_node_that_keeps_killing_jobs(own_slurm):
    slurm = own_slurm()
    run = slurmfun.map(dies_on_n1, range(4), hold=True, poll_interval=0.5).submitted()
    slurm("scontrol", "release", ",".join(job.id for job in run.jobs[:3]))
    eventually(lambda: slurm.show(run.jobs[3].id)["ExcNodeList"] == "n1")
    slurm("scontrol", "release", run.jobs[3].id)
    *errors, spared = run.result(return_exceptions=True)
    assert ([(" on n1" in str(error), error.job.nodes) for error in errors], spared) == ([(True, "n1")] * 3, "n2")
    assert run.resubmit([0]).calls[0].result() == "n2"
    assert not slurmfun.estimate(constraint="fast", exclude="n1").runnable  # So such a job would not avoid it.
