"""Ending a wait never ends the work; what does end it; and what happens when the process does."""

import asyncio
from datetime import timedelta

import pytest
from world import Stage, eventually

import slurmfun
from slurmfun import State


def test_a_timeout_or_a_cancelled_task_leaves_the_jobs_alone(world, cluster, stage):
    async def give_up_and_then_wait():
        with pytest.raises(TimeoutError):
            await run.wait_async(0)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(run.result_async(), 5)
        stage.open()
        return await run

    run = cluster.map(stage.hold, [1]).submitted()
    for wait in (run.result, run.wait, run.calls[0].result, run.calls[0].exception, run.jobs[0].wait):
        with pytest.raises(slurmfun.WaitTimeoutError, match="goes on"):
            wait(timeout=timedelta(seconds=1))
    assert world.run_async(give_up_and_then_wait()) == [1]
    assert stage.counts(1) == [1]


@pytest.mark.parametrize("workers", [None, 2])
def test_cancel_stops_the_jobs_and_keeps_the_results(cluster, stage, workers):
    run = cluster.map(lambda x: stage.hold(x) if x else x, range(4), workers=workers, max_running=2)
    run.calls[0].result()
    eventually(lambda: stage.runs(1))
    run.cancel()
    assert [type(item) for item in run.result(return_exceptions=True)] == [int, *[slurmfun.JobCancelledError] * 3]
    assert (run.state, len(run.failed)) == (State.cancelled, 3)
    assert State.cancelled in {job.wait().state for job in run.jobs}
    assert stage.runs(3) == 0
    stage.open()
    assert run.resubmit().result() == [0, 1, 2, 3]


@pytest.mark.parametrize("workers", [None, 1])
def test_one_call_can_be_cancelled_running_or_queued(cluster, stage, workers):
    options = {"workers": 1, "chunksize": 4} if workers else {"max_running": 1}
    run = cluster.map(lambda x: stage.count(x) if x else stage.hold(x), range(4), stop_on_error=True, **options)
    eventually(lambda: run.calls[0].state == State.running)
    run.calls[2].cancel()
    run.calls[0].cancel()
    assert [call.state for call in run.wait().calls] == [State.cancelled, State.finished] * 2
    assert stage.runs(2) == 0
    stage.open()
    assert run.resubmit().result() == [0, 1, 2, 3]


def test_calls_cancelled_one_by_one_share_a_few_scancels(cluster, slurm):
    run = cluster.map(abs, range(500), hold=True).submitted()
    for call in run.calls[1:]:
        call.cancel()
    eventually(lambda: slurm.queued(run) == [run.jobs[0].id])
    assert 1 <= len(slurm.calls("scancel")) < 25


def test_an_iteration_outlasts_a_cancellation_that_is_taken_back(world, cluster, slurm, stage):
    async def collect():
        async for item in run:
            items.append(item)

    items, go = [], Stage("go")
    slurm.wrap("scancel", lambda argv, real: go.wait() or real())
    run = cluster.map(lambda x: x and stage.hold(x), range(3))
    collecting = world.process.loop.create_task(collect())
    eventually(lambda: items == [0] and stage.counts(3) == [0, 1, 1])
    run.cancel()
    eventually(lambda: run.done() and slurm.calls("scancel"))
    assert (run.state, collecting.done()) == (State.cancelled, False)
    run.resubmit(fn=abs)
    go.open()
    eventually(collecting.done)
    assert (collecting.exception(), items) == (None, [0, 1, 2])


def test_a_run_can_be_cancelled_and_resubmitted_before_it_is_even_stored(world, cluster, stage):
    run = cluster.map(stage.count, range(2))
    run.cancel()
    run.resubmit()
    assert not (world.workdir / run.id).exists()
    assert run.result() == [0, 1]
    assert stage.counts(2) == [1, 1]


def test_leaving_a_with_block_cancels_unless_detached(world, cluster, stage):
    async def enter_and_leave():
        async with second:
            await second.submitted_async()

    with cluster.map(stage.hold, [1]) as first:
        first.submitted()
    second = cluster.map(stage.hold, [2])
    world.run_async(enter_and_leave())
    with cluster.map(stage.hold, [3]) as third:
        third.detach()
    assert (first.state, second.state) == (State.cancelled, State.cancelled)
    stage.open()
    assert third.result() == [3]


def test_at_an_ordinary_exit_the_jobs_are_sent_and_run_on(world, cluster, slurm, stage):
    with world.script() as script:
        cluster.map(stage.hold, range(2), name="left")
    [run] = cluster.runs()
    assert "is still running; get its results with" in script.said.splitlines()[-1]
    assert script.said.endswith(f".attach({run.id!r})\n")
    assert len(slurm.queued(run)) == 2
    stage.open()
    assert run.result() == [0, 1]
