"""Slurm's own words for a site's limits. What follows from them is tested in `tests/model/behaviour`."""

import itertools

import pytest
import work
from support import eventually, on_login_node

import slurmfun
from slurmfun import State


def arrays(run):
    return [len(list(jobs)) for _, jobs in itertools.groupby(run.jobs, lambda job: job.id.partition("_")[0])]


def test_refusals_that_last_are_told_from_limits_that_work_can_be_fed_in_under(own_slurm):
    slurm, cluster = own_slurm(), slurmfun.Cluster(poll_interval=0.5)
    with pytest.raises(slurmfun.SubmitError, match="QOSMaxWallDurationPerJobLimit"):
        cluster.map(abs, range(9), qos="strict", time="1h").submitted()
    with pytest.raises(slurmfun.SubmitError, match="QOSMaxSubmitJobPerUserLimit"):
        cluster.map(abs, range(9), qos="closed").result()

    run = cluster.map(abs, range(6), qos="tight")
    assert (run.result(), max(arrays(run)) <= 5) == (list(range(6)), True)
    slurm("sacctmgr", "--immediate", "modify", "user", slurm.facts["ssh_user"], "set", "MaxSubmitJobs=2")
    eventually(lambda: "MaxSubmitJobs=2" in slurm("scontrol", "show", "assoc_mgr"))
    run = cluster.map(abs, range(3))
    assert (run.result(), max(arrays(run)) <= 2) == ([0, 1, 2], True)

    slurm("scontrol", "update", "PartitionName=main", "State=DRAIN")
    with pytest.raises(slurmfun.SubmitError, match="inactive or drain"):
        cluster.map(abs, [1]).result()


def test_work_is_fed_in_under_max_job_count(own_slurm):
    own_slurm("MaxJobCount=4", "MinJobAge=2", accounting=False)
    run = slurmfun.map(abs, range(5), poll_interval=0.5)
    assert (run.result(), max(arrays(run)) <= 4) == (list(range(5)), True)


@pytest.mark.parametrize(
    ("setting", "parts"),
    [
        ("MaxArraySize=2", [2, 1]),
        ("SchedulerParameters=max_array_tasks=2,batch_sched_delay=0", [2, 1]),
        ("MaxArraySize=0", [1, 1, 1]),
    ],
)
def test_a_cap_on_arrays_and_a_site_without_them(own_slurm, setting, parts):
    own_slurm(setting, accounting=False)
    run = slurmfun.map(work.fail_on_odd, [0, 1, 2])
    assert [type(item) for item in run.result(return_exceptions=True)] == [int, ValueError, int]
    assert arrays(run) == parts
    assert "odd: 1" in run.calls[1].job.log()


@on_login_node
def test_the_throttle_of_an_array_is_raised_when_another_has_ended(place, stage):
    per_call = [{"mem": "100M"}, *[{"mem": "101M"}] * 3]
    run = place.cluster.map(lambda x: x and stage.hold(x), range(4), per_call=per_call, max_running=2)
    eventually(lambda: stage.counts(4) == [0, 1, 1, 0])
    assert place.slurm.show(run.calls[3].job.id)["ArrayTaskThrottle"] == "2"


@on_login_node
def test_a_job_that_can_never_start_gets_a_warning_with_the_reason(cluster, caplog):
    run = cluster.map(abs, range(3), qos="brief", time="1h")
    eventually(lambda: "can never start as submitted: QOSMaxWallDurationPerJobLimit" in caplog.text)
    assert (run.state, run.jobs[0].reason) == (State.queued, "QOSMaxWallDurationPerJobLimit")
