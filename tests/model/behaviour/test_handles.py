"""A handle shows the run as it is, and a request acts on the run as it is when its turn comes."""

import os
import pickle

import pytest
import work
from world import Stage, eventually, with_and_without_ssh

import slurmfun
from slurmfun import State


@with_and_without_ssh
def test_an_old_handle_sees_and_keeps_what_another_process_has_corrected(world, cluster):
    run = cluster.map(lambda x: x / 0, [1, 2, 3], name="fits").wait()
    run.stats()
    with world.script():
        cluster.attach("fits").resubmit([0], fn=lambda x: x * 10, env={"FIXED": "yes"}).wait().stats()
    assert run.calls[0].result() == 10
    with world.script():
        fixed = cluster.attach("fits").resubmit(
            [1], fn=lambda x: x * 100 * len(os.environ["FIXED"]), env={"FIXED": "yes"}
        )
        fixed.wait().stats()
    assert run.resubmit(mem="200M").result() == [10, 600, 900]


@with_and_without_ssh
def test_resubmitting_straight_after_if_exists_attach_runs_the_runs_latest_function(world, cluster):
    with world.script():
        cluster.map(len, [1, 2], name="fits").wait().resubmit([0], fn=lambda x: x * 10).wait()
    run = cluster.map(len, [1, 2], name="fits", if_exists="attach").resubmit()
    assert run.result() == [10, 20]


def test_all_handles_of_a_run_agree(cluster, stage):
    run = cluster.map(lambda x: stage.wait(stage.enter()) > 1 or 1 / 0, [0], name="one").submitted()
    listed, attached = cluster.runs()[0], cluster.attach("one")
    stage.open()
    assert (run.wait().state, listed.state, attached.state) == (State.failed,) * 3
    listed.resubmit()
    assert (run.done(), attached.result(), run.state) == (False, [True], State.finished)
    attached.delete()
    with pytest.raises(slurmfun.RunNotFoundError, match="deleted"):
        listed.result()


@with_and_without_ssh
def test_stop_on_error_outlasts_a_resubmission(cluster, stage):
    def step(x):
        return 1 / stage.hold(x) if x == 0 else stage.enter() and Stage("never").wait()

    run = cluster.map(step, range(3), stop_on_error=True)
    eventually(lambda: stage.runs(0))
    run.calls[2].cancel()
    run.resubmit([2]).submitted()
    assert run.calls[2].state != State.cancelled
    stage.open()
    with pytest.raises(ZeroDivisionError):
        run.result()
    assert [call.state for call in run.calls] == [State.failed, State.cancelled, State.cancelled]


@with_and_without_ssh
def test_an_earlier_failure_does_not_stop_a_resubmission(world, cluster, stage):
    with world.script():
        run = cluster.map(lambda x: 1 / 0, range(2), name="fits", workers=1).wait()
        run.resubmit([1], fn=stage.hold, stop_on_error=True).submitted()
    run = cluster.attach("fits")
    stage.open()
    assert run.calls[1].result() == 1


@with_and_without_ssh
def test_a_worker_stays_in_its_call_when_another_call_is_resubmitted_without_workers(cluster, stage):
    run = cluster.map(lambda x: stage.hold(x) if x else 1 / 0, range(2), workers=1)
    eventually(lambda: run.calls[1].state == State.running)
    assert run.resubmit([0], fn=str, workers=None).calls[0].result() == "0"
    assert (run.calls[1].state, run.calls[1].job) == (State.running, run.jobs[0])


def test_workers_wait_for_the_whole_array_and_a_retry_keeps_singleton(cluster, slurm, stage):
    before = slurm.add_foreign_jobs(2, seconds=5)
    assert cluster.map(abs, range(2), workers=1, dependency=f"aftercorr:{before}").result() == [0, 1]
    run = cluster.map(lambda x: stage.enter() > 1 or work.die(), [0], retries=1, dependency="singleton", name=before)
    assert run.result() == [True]
    dependencies = [word for call in slurm.calls("sbatch") for word in call.split() if word.startswith("--dependency")]
    assert dependencies == [f"--dependency=afterok:{before}", *["--dependency=singleton"] * 2]


def test_a_map_whose_name_is_taken_says_so_without_a_wait(world, cluster, stage, caplog):
    first = cluster.map(stage.hold, [1], name="fits").submitted()
    refused = cluster.map(stage.hold, [1], name="fits")
    advice = f".attach({first.id!r})"
    assert (refused.state, advice in caplog.text, advice in repr(refused)) == (State.failed, True, True)
    assert "has not finished" in refused._repr_html_()
    with world.script() as script:
        cluster.map(abs, [1], name="fits")
    assert advice in script.said
    first.cancel()
    assert cluster.map(abs, [-1], name="fits").result() == [1]


def test_errors_can_be_pickled_and_a_calls_own_timeout_is_not_the_waits(cluster):
    def time_out(kind):
        raise kind("inside the call")

    plain, nested = cluster.map(time_out, [TimeoutError, slurmfun.WaitTimeoutError]).result(return_exceptions=True)
    assert (type(plain), type(nested), nested.type_name) == (TimeoutError, slurmfun.RemoteError, "WaitTimeoutError")
    assert "in time_out" in str(pickle.loads(pickle.dumps(plain.__cause__)))


def test_a_jobs_hash_is_known_before_its_id_and_never_changes(cluster, slurm, stage, tmp_path):
    slurm.wrap("sbatch", lambda argv, real: stage.wait() or real())
    (tmp_path / "job.sh").write_text("#!/bin/sh\n")
    first, second = cluster.sbatch("job.sh"), cluster.sbatch("job.sh")
    jobs = {first: "first", second: "second"}
    assert (len(jobs), "being submitted" in repr(first)) == (2, True)
    stage.open()
    assert (jobs[first.wait()], jobs[cluster.job(second.id)]) == ("first", "second")


def test_what_an_inspection_found_is_checked_again_when_the_run_is_opened(world, cluster, slurm, stage):
    with world.script():
        cluster.map(lambda x: x if stage.wait(stage.enter()) > 1 else work.die(), [42], name="requeued")
    stage.open()
    [seen] = eventually(lambda: [run for run in cluster.runs() if run.failed])
    slurm("scontrol", "requeue", seen.jobs[0].id)
    assert (cluster.attach("requeued").result(), seen.state, len(seen.jobs)) == ([42], State.finished, 1)
