"""Ending a wait never ends the work; what does end it; and what happens when the process does."""

import asyncio
import os
import signal
import sys
import threading
import time
from datetime import timedelta

import pytest
import work
from support import eventually, on_login_node, on_slurm

import slurmfun
from slurmfun import State


async def test_a_timeout_or_a_cancelled_task_leaves_the_jobs_alone(cluster, stage):
    run = await cluster.map(stage.hold, [1]).submitted_async()
    for wait in (run.result, run.wait, run.calls[0].result, run.calls[0].exception, run.jobs[0].wait):
        with pytest.raises(slurmfun.WaitTimeoutError, match="goes on"):
            wait(timeout=timedelta(seconds=0.05))
    with pytest.raises(TimeoutError):
        await run.wait_async(0)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(run.result_async(), 0.05)
    stage.open()
    assert await run == [1]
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


def test_a_thread_that_a_call_leaves_behind_does_not_keep_its_job(cluster):
    def litter(patience):
        sys.modules["slurmfun._worker.main"]._LINGER_SECONDS = patience
        threading.Thread(target=time.sleep, args=[600]).start()
        return patience

    run = cluster.map(litter, [0.1, 600], max_running=1)
    assert run.result() == [0.1, 600]
    left, lingering = run.jobs
    assert (left.wait().state, "has left running" in left.log()) == (State.finished, True)
    lingering.cancel()
    assert (lingering.wait().state, run.state) == (State.cancelled, State.finished)


@on_login_node
def test_calls_cancelled_one_by_one_share_a_few_scancels(place, wrap):
    wrap("scancel")
    run = place.cluster.map(abs, range(500), hold=True).submitted()
    for call in run.calls[1:]:
        call.cancel()
    eventually(lambda: place.slurm.queued(run) == [run.jobs[0].id])
    assert 1 <= len(wrap.calls("scancel")) < 25


@on_login_node
async def test_an_iteration_outlasts_a_cancellation_that_is_taken_back(cluster, stage, wrap, tmp_path):
    async def collect():
        return [item async for item in results]

    wrap("scancel", f"until [ -e {tmp_path}/go ]; do sleep 0.05; done")
    run = cluster.map(lambda x: x and stage.hold(x), range(3))
    results = aiter(run)
    assert await anext(results) == 0
    collecting = asyncio.ensure_future(collect())
    await asyncio.to_thread(eventually, lambda: stage.counts(3) == [0, 1, 1])
    run.cancel()
    await asyncio.to_thread(eventually, lambda: run.done() and wrap.calls("scancel"))
    assert (run.state, collecting.done()) == (State.cancelled, False)
    run.resubmit(fn=abs)
    (tmp_path / "go").touch()
    assert await collecting == [1, 2]


def test_a_run_can_be_cancelled_and_resubmitted_before_it_is_even_stored(place, tmp_path):
    """Storing takes only moments, so the race is run until it is won."""
    for attempt in range(20):
        stage = work.Stage(tmp_path / f"stage-{attempt}")
        run = place.cluster.map(stage.count, range(2))
        run.cancel()
        run.resubmit()
        if in_time := not (place.workdir / run.id).exists():
            break
    assert in_time
    assert run.result() == [0, 1]
    assert stage.counts(2) == [1, 1]


async def test_leaving_a_with_block_cancels_unless_detached(cluster, stage):
    with cluster.map(stage.hold, [1]) as first:
        first.submitted()
    async with cluster.map(stage.hold, [2]) as second:
        await second.submitted_async()
    with cluster.map(stage.hold, [3]) as third:
        third.detach()
    assert (first.state, second.state) == (State.cancelled, State.cancelled)
    stage.open()
    assert third.result() == [3]


@on_slurm
def test_ctrl_c_cancels_what_the_script_submitted_unless_detached(place, scripts, stage, wrap):
    wrap("scancel")
    script = scripts.start(
        f"""
        stage = work.Stage({str(stage.path)!r})
        kept = cluster.map(stage.wait, [1], name="kept").detach().submitted()
        run = cluster.map(stage.hold, range(40), name="doomed", max_running=2).submitted()
        print(run.id)
        run.result()
        """,
        place=place,
    )
    doomed = script.stdout.readline().strip()
    eventually(lambda: stage.runs(0))
    os.killpg(script.pid, signal.SIGINT)
    _, said = script.communicate()
    assert "KeyboardInterrupt" in said
    assert place.slurm.queued(doomed) == []
    assert len(wrap.calls("scancel")) == (place.kind == "slurm")
    assert place.cluster.attach("doomed").state == State.cancelled
    stage.open()
    assert place.cluster.attach("kept").result() == [1]


@on_slurm
@pytest.mark.parametrize("ending", ["pass", "1 / 0"])
def test_at_any_other_exit_the_jobs_are_sent_and_run_on(place, scripts, stage, ending):
    code = f"cluster.map(work.Stage({str(stage.path)!r}).hold, range(2), name='left'); {ending}"
    out, said = scripts.start(code, place=place).communicate()
    [run] = place.cluster.runs()
    assert out == ""
    assert "is still running; get its results with" in said.splitlines()[-1]
    assert said.endswith(f".attach({run.id!r})\n")
    assert len(place.slurm.queued(run)) == 2
    stage.open()
    assert run.result() == [0, 1]


@on_login_node
def test_ctrl_c_during_sbatch_still_leaves_no_job(place, scripts, stage, wrap, tmp_path):
    wrap("sbatch", f"touch {tmp_path}/submitting; until [ -e {tmp_path}/go ]; do sleep 0.05; done")
    script = scripts.start(f"cluster.map(work.Stage({str(stage.path)!r}).hold, range(2)).result()", place=place)
    eventually((tmp_path / "submitting").exists)
    os.killpg(script.pid, signal.SIGINT)
    assert any("its jobs are cancelled" in line for line in script.stderr)
    (tmp_path / "go").touch()
    script.communicate()
    [run] = place.cluster.runs()
    assert (len(run.jobs), run.state, place.slurm.queued(run)) == (2, State.cancelled, [])


def test_a_forked_child_has_a_loop_of_its_own(place, scripts, stage):
    code = f"""
        run = cluster.map(work.Stage({str(stage.path)!r}).hold, [1]).submitted()
        if (child := os.fork()) == 0:
            assert cluster.map(work.square, [3]).result() == [9]
            try:
                run.result()
            except slurmfun.SlurmfunError as error:
                print(error)
            sys.exit(0)
        assert os.waitpid(child, 0)[1] == 0
        work.Stage({str(stage.path)!r}).open()
        assert run.result() == [1]
    """
    assert "belongs to the parent process" in scripts.run(code, place=place).stdout


@on_login_node
async def test_a_slow_sbatch_does_not_hold_up_the_loop(cluster, wrap, tmp_path):
    """sbatch cannot finish until this loop has run, so a blocked loop would never see a result."""
    wrap("sbatch", f"touch {tmp_path}/waiting; until [ -e {tmp_path}/go ]; do sleep 0.05; done")
    waiting = asyncio.ensure_future(cluster.map(work.square, [3]))
    while not (tmp_path / "waiting").exists():
        await asyncio.sleep(0.01)
    assert not waiting.done()
    (tmp_path / "go").touch()
    assert await waiting == [9]
