"""What is particular to jobs that are processes on this machine: their limits, and their lifetime."""

import os
import time

import pytest
import work
from support import eventually, locally

import slurmfun
from slurmfun import Continue, Retry, State, current


def test_without_slurm_work_runs_locally_unless_it_was_meant_for_a_cluster(without_slurm, scripts):
    done = scripts.run("assert list(slurmfun.map(abs, [-1])) + [slurmfun.submit(abs, -2).result()] == [1, 2]")
    assert (done.stdout, done.stderr.count("\n"), "at most 4 processes" in done.stderr) == ("", 1, True)
    with pytest.raises(slurmfun.OptionError, match=r"partition.*Cluster\.local\(\)"):
        slurmfun.map(abs, [1], partition="gpu")


@locally
@pytest.mark.quick
def test_local_jobs_keep_their_time_limit_and_fit_the_machine(cluster):
    with pytest.raises(slurmfun.TimeLimitError, match="time limit of 1s"):
        cluster.options(time="1s", partition="ignored").submit(time.sleep, 60).result()
    with pytest.raises(slurmfun.SubmitError, match="needs 4096 CPUs"):
        cluster.options(cpus=4096).submit(abs, 1).result()
    whole = len(os.sched_getaffinity(0))
    spans = sorted(cluster.map(lambda x: (time.time(), time.sleep(0.2), time.time()), range(2), cpus=whole))
    assert spans[0][2] <= spans[1][0]


@locally
def test_a_local_estimate_is_of_this_machine(cluster):
    assert cluster.estimate(cpus=1).runnable
    assert "this machine has" in cluster.estimate(mem="900T").reason


@locally
@pytest.mark.slow
def test_time_grows_up_to_the_cap(cluster):
    run = cluster.map(time.sleep, [1.5, 60], time="1s", retries=Retry(5, time=20, max_time="8s"))
    fits, too_long = run.result(return_exceptions=True)
    assert (fits, type(too_long), len(run.jobs)) == (None, slurmfun.TimeLimitError, 4)
    assert "limit of 8s" in str(too_long)


@locally
@pytest.mark.slow
def test_a_local_call_is_warned_before_its_time_limit(cluster):
    def until_warned():
        while current().attempt == 1:
            if current().stopping:
                raise Continue
            time.sleep(0.05)
        return current().stopping

    call = cluster.options(time="30s", checkpoint="28s").submit(until_warned)
    assert call.result() is False
    assert call.attempts[0].slurm_state == "COMPLETED"


@locally
@pytest.mark.slow
def test_the_time_limit_blames_only_a_call_that_had_the_job_to_itself(cluster, stage):
    run = cluster.map(lambda seconds: time.sleep(stage.count(seconds)), [0, 60, 0], workers=1, chunksize=3, time="6s")
    assert [type(item).__name__ for item in run.result(return_exceptions=True)] == [
        "NoneType",
        "TimeLimitError",
        "NoneType",
    ]
    assert stage.counts(3) == [1, 2, 1]


@locally
@pytest.mark.slow
def test_workers_that_all_die_are_not_replaced_for_ever(cluster):
    run = cluster.map(lambda x: work.die(), range(10_000), workers=2).wait()
    assert (len(run.failed), len(run.jobs) < 110) == (10_000, True)
    assert "100 workers died in a row with no call ending" in str(run.calls[4321].exception())


@locally
@pytest.mark.parametrize("workers", [None, 1])
def test_local_jobs_end_with_their_driver_and_attach_runs_the_rest(place, scripts, stage, workers):
    def alive(pid):
        return os.path.exists(f"/proc/{pid}/cwd")

    script = scripts.start(
        f"""
        stage = work.Stage({str(stage.path)!r})
        def step(x):
            (stage.path / f"pid-{{x}}").write_text(str(os.getpid()))
            return stage.hold(x) if x else stage.count(x)
        cluster.map(step, range(3), workers={workers}, max_running=1).result()
        """,
        place=place,
    )
    eventually(lambda: stage.runs(1))
    assert place.cluster.runs()[0].state == State.running
    pid = int((stage.path / "pid-1").read_text())
    assert alive(pid)
    script.kill()
    eventually(lambda: not alive(pid))
    stage.open()
    run = place.cluster.attach("step")
    assert run.result() == [0, 1, 2]
    eventually(lambda: not (run.path / "lease").exists(), 30)  # No accounting is awaited for the jobs that died.
    assert stage.counts(3) == [1, 2, 1]


@locally
def test_a_helper_that_dies_is_replaced(place, scripts):
    code = """
        cluster.submit(abs, 1).result()
        tasks = os.listdir("/proc/self/task")
        [helper] = [child for task in tasks for child in open(f"/proc/self/task/{task}/children").read().split()]
        os.kill(int(helper), 9)
        assert cluster.submit(abs, -2).result() == 2
        print("survived")
    """
    assert scripts.run(code, place=place).stdout == "survived\n"
