"""Real threads, signals, exits and forks. What ends a run is tested in `tests/model/behaviour`."""

import asyncio
import os
import signal
import sys
import threading
import time

import work
from support import eventually, on_login_node, on_slurm

from slurmfun import State


@on_login_node
def test_a_thread_that_a_call_leaves_behind_does_not_keep_its_job(cluster):
    def litter(patience):
        sys.modules["slurmfun._worker.runner"]._LINGER_SECONDS = patience
        threading.Thread(target=time.sleep, args=[600]).start()
        return patience

    run = cluster.map(litter, [0.1, 600], max_running=1)
    assert run.result() == [0.1, 600]
    left, lingering = run.jobs
    assert (left.wait().state, "has left running" in left.log()) == (State.finished, True)
    lingering.cancel()
    assert (lingering.wait().state, run.state) == (State.cancelled, State.finished)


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
def test_after_an_uncaught_exception_the_jobs_are_sent_and_run_on(place, scripts, stage):
    code = f"cluster.map(work.Stage({str(stage.path)!r}).hold, range(2), name='left'); 1 / 0"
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
