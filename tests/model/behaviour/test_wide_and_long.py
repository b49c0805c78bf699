"""Calls that save their state and go on."""

import time

import pytest
from world import eventually, this_job

import slurmfun
from slurmfun import Continue, current


def counting_to(target, stage):
    """A call that gets one step further in each attempt."""

    def count(x):
        saved = current().dir / f"rank-{current().rank}"
        reached = int(saved.read_text()) + 1 if saved.exists() else 1
        stage.enter(f"rank-{current().rank}")
        saved.write_text(str(reached))
        if reached < target:
            raise Continue
        return reached, current().attempt

    return count


def test_continue_runs_the_call_again_up_to_max_continues(cluster, stage):
    options = {"checkpoint": "10s", "time": "5m", "max_continues": 1}
    fits, endless = (cluster.map(counting_to(target, stage), [0], **options) for target in (2, 9))
    assert fits.result() == [(2, 2)]
    with pytest.raises(slurmfun.TimeLimitError, match="max_continues=1"):
        endless.result()
    assert stage.runs("rank-0") == 4


def test_a_retry_carries_on_the_count_of_attempts_and_continuations(cluster, stage):
    def step():
        stage.enter(current().attempt)
        raise ConnectionError if current().attempt == 2 else Continue

    options = {"checkpoint": "10s", "max_continues": 1, "retries": slurmfun.Retry(1, on=ConnectionError)}
    assert isinstance(cluster.options(**options).submit(step).exception(), slurmfun.TimeLimitError)
    assert stage.counts(5) == [0, 1, 1, 1, 0]


def test_the_driver_continues_a_call_where_jobs_cannot_requeue(cluster, slurm, stage):
    slurm.wrap("scontrol", lambda argv, real: (1, "", "") if argv[1] == "requeue" else real())
    run = cluster.map(counting_to(3, stage), [0], checkpoint="10s")
    assert (run.result(), len(run.jobs)) == ([(3, 3)], 3)


def test_preemption_is_not_counted_as_a_continuation(cluster, slurm, stage):
    def step():
        if stage.enter() > 1:
            return "resumed"
        while not current().stopping:
            time.sleep(0.5)
        raise Continue

    call = cluster.options(checkpoint="10s", max_continues=0).submit(step)
    eventually(lambda: stage.runs(0))
    slurm.preempt(call.run.jobs[0])
    assert call.result() == "resumed"


def test_a_call_that_saves_only_at_its_time_limit_is_continued_only_up_to_max_continues(cluster, stage):
    def step():
        if stage.enter() > 3:
            return "continued too often"
        while this_job().state == "RUNNING":
            time.sleep(1)
        raise Continue

    call = cluster.options(checkpoint="10s", time="1m", max_continues=2).submit(step)
    assert (type(call.exception()), stage.runs(0)) == (slurmfun.TimeLimitError, 3)
