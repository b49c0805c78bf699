"""Slurm's verdict on a job outranks the exception that the end of the job has caused in its call."""

import subprocess
import time

import pytest
from world import Stage, eventually, this_job

import slurmfun
from slurmfun import Retry, State, current

SHAPES = {"alone": {}, "worker": {"workers": 1}, "checkpoint": {"checkpoint": "10s"}}
KEPT = "is kept, but Slurm says that it ran out of memory"
each_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=list(SHAPES))


@pytest.fixture(autouse=True)
def jobs_handle_sigterm(slurm):
    slurm.jobs_ignore_sigterm = True


def train(label, kind=RuntimeError):
    """In its first attempt it answers the end of its job with an exception, as training libraries do."""
    if current().attempt == 1:
        Stage().enter(label)
        while this_job().state == "RUNNING":
            time.sleep(1)
        raise kind("told to stop")
    return "trained"


def started(cluster, kind=RuntimeError, **options):
    before = Stage().runs("x")
    run = cluster.map(train, ["x"], [kind], **options)
    eventually(lambda: Stage().runs("x") > before)
    return run


def assert_caused_by_the_handler(run, kind):
    error = run.calls[0].exception()
    assert (type(error), type(error.__cause__), str(error.__cause__)) == (kind, RuntimeError, "told to stop")
    assert "in train" in str(error.__cause__.__cause__)


@each_shape
def test_preemption_runs_the_call_again(cluster, slurm, shape):
    run = started(cluster, **shape)
    slurm.preempt(run.jobs[0])
    assert run.result() == ["trained"]
    assert "told to stop" in run.jobs[0].log()


@pytest.mark.parametrize("workers", [None, 1])
def test_preemption_is_the_error_where_the_job_is_not_requeued(cluster, slurm, workers):
    ended = started(cluster, no_requeue=True, workers=workers)
    retried = started(cluster, SystemExit, no_requeue=True, workers=workers, retries=1)
    for run in (ended, retried):
        slurm.preempt(run.jobs[0])
    assert_caused_by_the_handler(ended, slurmfun.PreemptedError)
    assert retried.result() == ["trained"]


@each_shape
def test_the_time_limit_is_the_error(cluster, shape):
    assert_caused_by_the_handler(started(cluster, time="1m", **shape), slurmfun.TimeLimitError)


def test_the_time_limit_is_retried_although_the_call_has_raised(cluster):
    run = started(cluster, time="1m", retries=Retry(1, time=2))
    assert (run.result(), len(run.jobs)) == (["trained"], 2)


@each_shape
def test_scancel_outranks_the_exception_and_is_not_retried_as_one(cluster, slurm, shape):
    run = started(cluster, retries=Retry(1, on=RuntimeError), **shape)
    slurm("scancel", run.jobs[0].id)
    assert_caused_by_the_handler(run, slurmfun.JobCancelledError)


def test_a_requeue_and_a_verdict_need_no_driver(world, cluster, slurm, stage):
    with world.script():
        shapes = {"alone": None, "worker": 1, "cancelled": None}
        runs = [started(cluster, SystemExit, name=name, workers=workers) for name, workers in shapes.items()]
        alone, worker, cancelled = (run.jobs[0].id for run in runs)
    slurm("scontrol", "requeue", f"{alone},{worker}")
    slurm("scancel", cancelled)
    world.until_queue_is_empty()
    assert len(world.attempts) == 5
    assert [cluster.attach(name).result() for name in ("alone", "worker")] == [["trained"]] * 2
    error = cluster.attach("cancelled").calls[0].exception()
    assert (type(error), error.__cause__.type_name) == (slurmfun.JobCancelledError, "SystemExit")


@pytest.mark.parametrize("workers", [None, 1])
def test_an_ordinary_exception_needs_no_word_from_slurm_and_stays_the_calls_own(world, cluster, slurm, workers):
    slurm.linger_seconds = 600
    slurm.fail("squeue", "")
    run = cluster.map(int, ["a mistake"], workers=workers)
    assert type(run.calls[0].exception()) is ValueError
    assert slurm.job(run.jobs[0]).state == "RUNNING"
    slurm("scancel", run.jobs[0].id)
    slurm.wrap("squeue", None)
    assert run.jobs[0].wait().state == State.cancelled
    with world.script():
        assert type(cluster.attach(run.id).calls[0].exception()) is ValueError


@pytest.mark.parametrize("workers", [None, 1])
def test_an_exception_is_the_calls_own_if_slurm_has_not_ended_the_job(cluster, stage, workers):
    def step(x):
        if stage.enter() <= x:
            print(f"slurmstepd: error: *** STEP {this_job().raw_id}.0 ON n1 CANCELLED AT 2033-05-18T03:33:20 ***")
            return 1 / 0
        return x

    options = {"workers": workers, "chunksize": workers and 4, "retries": Retry(1, on=ArithmeticError)}
    run = cluster.map(step, [0, 1, 2, 0], **options)
    results = run.result(return_exceptions=True)
    assert ([type(each) for each in results], stage.counts(4)) == ([int, int, ZeroDivisionError, int], [1, 2, 2, 1])
    assert sum(row["calls_run"] for row in run.stats().rows()) == 6


def align(_):
    if this_job().array.mem < 400:
        raise subprocess.CalledProcessError(-9, "aligner")
    return "aligned"


@each_shape
def test_a_child_that_is_killed_for_memory_is_a_lack_of_memory(cluster, slurm, shape):
    for command in ("squeue", "sacct"):
        slurm.reword(command, "FAILED", "OUT_OF_MEMORY")
    options = shape | {"mem": "200M"}
    plain, retried = cluster.map(align, [0], **options), cluster.map(align, [0], retries=Retry(1, mem=2), **options)
    error = plain.calls[0].exception()
    assert (type(error), type(error.__cause__)) == (slurmfun.OutOfMemoryError, subprocess.CalledProcessError)
    assert retried.result() == ["aligned"]


def test_children_that_are_killed_for_other_reasons_cost_one_worker_at_most(cluster):
    run = cluster.map(align, range(6), workers=1, mem="200M")
    assert [type(error) for error in run.result(return_exceptions=True)] == [subprocess.CalledProcessError] * 6
    assert len(run.jobs) == 2


def test_a_kept_result_has_its_warning_wherever_the_run_is_shown(world, cluster, slurm, cli):
    slurm.linger_seconds = 600
    with world.script() as first:
        run = cluster.map(abs, [7], name="align", mem="300M")
        assert run.result() == [7]
        job = run.jobs[0].id
    slurm.end(job, "OUT_OF_MEMORY")
    assert KEPT not in first.said
    assert KEPT in cli("status", "align")
    assert 'try mem="600M"' in (stats := cli("stats", "align"))
    assert KEPT in stats
    for _ in range(2):  # The second time, the ledger has the job's end.
        with world.script() as script:
            assert cluster.attach("align").result() == [7]
        assert script.said.count(KEPT) == 1
    run = cluster.attach("align")
    shown = [cli("ls"), cli("wait", "align"), *cli.json("status", "align")["warnings"], repr(run), run._repr_html_()]
    assert [KEPT in text for text in shown] == [True] * 5
    assert (run.state, run.stats().rows()[0]["cause"]) == (State.finished, "out of memory")
