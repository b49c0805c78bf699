"""`Run.update`: changing the jobs that wait, in place or by submitting others."""

import time

import pytest
import work
from world import eventually, hog, this_job, with_and_without_ssh

import slurmfun
from slurmfun import OptionError, Retry, SubmitError

both_modes = pytest.mark.parametrize("workers", [None, 2])


def asked(x):
    job = this_job()
    return job.flags.get("partition", "main"), job.mem, job.time_limit, job.array.cpus


@pytest.fixture(autouse=True)
def full(slurm):
    slurm.partitions["full"] = {}
    slurm.full_partitions.add("full")


@with_and_without_ssh
@both_modes
def test_jobs_keep_their_place_where_slurm_allows_it(cluster, slurm, workers):
    run = cluster.map(asked, range(3), partition="full", mem="1G", time="10m", workers=workers).submitted()
    ids = slurm.queued(run)
    assert run.update(partition="short", mem="2G", time="4m") is run
    assert run.result() == [("short", 2048, 240, 1)] * 3
    assert [job.id for job in run.jobs] == ids
    assert not [words for words in slurm.calls("scancel") if not workers]


@both_modes
@pytest.mark.parametrize(("change", "expected"), [({"time": "20m"}, (1200, 1)), ({"cpus": 2}, (600, 2))])
def test_jobs_that_slurm_will_not_change_are_submitted_again(cluster, slurm, workers, change, expected):
    run = cluster.map(asked, range(3), partition="full", mem="1G", time="10m", workers=workers).submitted()
    old = slurm.queued(run)
    run.update(partition="main", **change)
    assert not set(old) & {job.id for job in slurm.live()}
    assert run.result() == [("main", 1024, *expected)] * 3


@pytest.mark.parametrize(("start", "partition", "limit"), [("1h", "short", 300), ("5", "main", 3600)])
def test_a_job_that_moves_gets_the_default_time_of_its_new_partition(cluster, slurm, start, partition, limit):
    slurm.partitions["full"] = {"DefaultTime": "60" if start == "1h" else start}
    run = cluster.map(asked, [0], partition="full").update(partition=partition)
    assert run.result() == [(partition, 500, limit, 1)]


def test_running_jobs_are_left_alone_and_their_retries_get_the_change(cluster, slurm, stage):
    def call(x):
        if stage.enter() == 1 and stage.wait(x) == 0:
            work.die()
        return asked(x)[1:3]

    run = cluster.map(call, range(4), mem="1G", time="10m", max_running=2, retries=1)
    eventually(lambda: stage.counts(4) == [1, 1, 0, 0])
    run.update(mem="2G", time="5m")
    stage.open()
    assert run.result() == [(2048, 300), (1024, 600), (2048, 300), (2048, 300)]


@both_modes
@pytest.mark.parametrize("moment", ["scontrol", "scancel"])
def test_a_job_that_starts_in_that_moment_runs_its_call_once(world, cluster, slurm, stage, workers, moment):
    def slow(x):
        stage.enter()
        time.sleep(100)
        return this_job().time_limit

    def start_first(argv, real):
        if argv[0] == "scancel" or "update" in argv:
            slurm.full_partitions.clear()
            slurm.schedule_soon()
            world.sleep(5)
        return real()

    run = cluster.map(slow, range(2), partition="full", time="10m", workers=workers).submitted()
    slurm.wrap(moment, start_first)
    run.update(time="20m")
    assert run.result() == [600 if moment == "scontrol" else 1200] * 2
    assert stage.counts(2) == [1, 1]


@both_modes
@pytest.mark.parametrize("request_number", range(0, 40, 2))
def test_a_driver_that_dies_at_any_point_loses_no_call(world, cluster, slurm, stage, workers, request_number):
    with world.script():
        id = cluster.map(stage.count, range(3), partition="full", time="10m", workers=workers).submitted().id
    with world.new_process() as other:
        run = cluster.attach(id)
        other.kill_at_request(request_number)
        other.start(lambda: run.update(time="20m"))
    world.sleep(30)
    other.kill()
    slurm.full_partitions.clear()
    slurm.schedule_soon()
    world.sleep(30)
    assert cluster.attach(id).result() == [0, 1, 2]
    assert stage.counts(3) == [1, 1, 1]


def test_a_refused_change_leaves_the_run_as_it_was(cluster, slurm, stage):
    run = cluster.map(asked, range(2), partition="full", time="10m").submitted()
    with pytest.raises(SubmitError, match=r"is as it was.*Requested time limit is invalid"):
        run.update(partition="short")
    with pytest.raises(SubmitError, match="Requested node configuration is not available"):
        run.update(mem="90G")
    assert not [words for words in slurm.calls("scontrol") if "update" in words]
    slurm.full_partitions.clear()
    slurm.schedule_soon()
    assert run.result() == [("full", 500, 600, 1)] * 2


def test_the_driver_in_another_process_makes_the_change(world, cluster, cli, slurm):
    run = cluster.map(asked, range(2), partition="full").submitted()
    assert "updated" in cli("update", run.id, "--partition", "main", "--mem", "1G")
    assert {job.flags["partition"] for job in slurm.jobs()} == {"main"}
    assert run.result() == [("main", 1024, 3600, 1)] * 2


@pytest.mark.parametrize("in_place", [True, False])
def test_a_follow_up_job_moves_too_and_obeys_the_change(world, cluster, cli, slurm, in_place):
    if not in_place:
        slurm.wrap("scontrol", lambda argv, real: (1, "", "denied") if "Partition=main" in argv else real())
    with world.script():
        first = cluster.map(abs, [-1], partition="full", unattended=True)
        second = cluster.map(asked, first, partition="full", unattended=True)
        ids = first.id, second.submitted().id
    for id in ids:
        cli("update", id, "--partition", "main", "--mem", "1G")
    world.until_queue_is_empty()
    [stage] = [run for run in cluster.runs() if run.id == ids[1]]
    assert stage.done()
    assert stage.result() == [("main", 1024, 3600, 1)]


def test_calls_that_a_submit_limit_holds_back_get_the_change(cluster, slurm):
    run = cluster.map(asked, range(12), partition="full", qos="tight").submitted()
    assert run.update(partition="main", cpus=2).result() == [("main", 1000, 3600, 2)] * 12


def test_resubmit_says_that_it_leaves_waiting_calls(cluster, caplog):
    run = cluster.map(abs, [-1, -2], partition="full").submitted()
    run.resubmit(run.calls, partition="main")
    assert "leaves 2 calls in the queue. run.update changes those" in caplog.text
    run.cancel()


@pytest.mark.parametrize(
    ("change", "words"),
    [({}, "needs something to change"), ({"workers": 2}, "not workers"), ({"nodes": 2}, "several tasks")],
)
def test_what_update_cannot_change_is_refused(cluster, change, words):
    run = cluster.map(abs, [-1], partition="full")
    with pytest.raises(OptionError, match=words):
        run.update(**change)
    run.cancel()


def test_a_retry_grows_only_as_far_as_the_partition_allows(cluster, slurm):
    slurm.partitions["capped"] = {"MaxMemPerNode": "300"}
    run = cluster.map(hog, [250, 350], partition="capped", mem="200M", retries=Retry(3, mem=2))
    fits, too_large = run.result(return_exceptions=True)
    assert (fits, type(too_large)) == (250, slurmfun.OutOfMemoryError)
    assert "(it had 300M). Partition capped allows a job at most 300M" in str(too_large)


def test_a_retry_that_outgrows_one_partition_goes_to_the_others(cluster, slurm):
    run = cluster.map(time.sleep, [400], partition=["main", "short"], time="4m", retries=Retry(1, time=2))
    assert run.result() == [None]
    assert slurm.job(run.calls[0].job).flags["partition"] == "main"


def refuse_dependencies(slurm):
    """Slurm does that once it has forgotten the job."""
    refusal = 1, "", "sbatch: error: Batch job submission failed: Job dependency problem"
    slurm.wrap("sbatch", lambda argv, real: refusal if "afterok:" in " ".join(argv) else real())


def test_new_jobs_do_not_name_a_dependency_that_has_been_met(world, cluster, slurm):
    other = slurm.add_foreign_jobs(seconds=10)
    run = cluster.map(asked, range(3), partition="full", dependency=f"afterok:{other}").submitted()
    world.sleep(1000)
    refuse_dependencies(slurm)
    assert run.update(partition="main", cpus=2).result() == [("main", 1000, 3600, 2)] * 3


def test_no_job_is_given_up_if_slurm_would_not_take_another(world, cluster, slurm, caplog):
    other = slurm.add_foreign_jobs(seconds=500)
    run = cluster.map(asked, range(3), dependency=f"afterok:{other}").submitted()
    refuse_dependencies(slurm)
    assert run.update(cpus=2).result() == [("main", 500, 3600, 1)] * 3
    assert "stay as they are, since Slurm would neither change nor replace them" in caplog.text


@pytest.mark.parametrize("change", [{"dependency": "afterok:99"}, {"qos": "closed"}])
def test_a_new_condition_or_queue_is_put_to_slurm_first(cluster, slurm, change):
    refuse_dependencies(slurm)
    run = cluster.map(abs, [-1], partition="full").submitted()
    with pytest.raises(SubmitError, match="is as it was"):
        run.update(**change)
    assert run.update(partition="main").result() == [1]


def test_a_job_that_is_requeued_later_gets_the_change(cluster, slurm, stage):
    run = cluster.map(lambda x: this_job().mem * stage.hold(1), range(3), mem="1G", max_running=2)
    eventually(lambda: stage.counts(2) == [1, 1])
    slurm.requeue_seconds = 120
    run.update(mem="2G")
    slurm.preempt(run.jobs[0])
    stage.open()
    assert run.result() == [2048, 1024, 2048]


def test_a_wider_list_of_partitions_reaches_jobs_that_learn_their_sizes(cluster, slurm):
    slurm.wrap("scontrol", lambda argv, real: (1, "", "denied") if "update" in argv else real())
    run = cluster.map(asked, [0], partition="full", mem="auto").submitted()
    assert run.update(partition="full,main").result()[0][0] == "full,main"


def test_the_command_says_when_new_jobs_need_a_driver(world, cluster, cli):
    with world.script():
        id = cluster.map(time.sleep, [500] * 8, time="10m", max_running=2).submitted().id
    world.sleep(30)
    assert f"no room yet for 6 calls. `slurmfun wait {id}` sends them" in cli("update", id, "--time", "20m")
    assert cluster.attach(id).result() == [None] * 8


def test_resubmit_checks_the_options_as_they_have_been_updated(cluster):
    run = cluster.map(abs, [-1], partition="full").update(time="auto")
    run.cancel()
    with pytest.raises(OptionError, match="cannot go with workers="):
        run.resubmit(workers=2)
