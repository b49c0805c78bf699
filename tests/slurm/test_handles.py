"""A handle shows the run as it is, and a request acts on the run as it is when its turn comes."""

import pickle
import sys

import pytest
import work
from support import eventually, locally, on_login_node

import slurmfun
from slurmfun import State


def test_an_old_handle_sees_and_keeps_what_another_process_has_corrected(place, scripts):
    run = place.cluster.map(lambda x: x / 0, [1, 2, 3], name="fits").wait()
    run.stats()
    fix = "cluster.attach('fits').resubmit([{}], fn=lambda x: x * {}, env={{'FIXED': 'yes'}}).wait().stats()"
    scripts.run(fix.format(0, 10), place=place)
    assert run.calls[0].result() == 10
    scripts.run(fix.format(1, "100 * len(os.environ['FIXED'])"), place=place)
    assert run.resubmit(mem="200M").result() == [10, 600, 900]


def test_resubmitting_straight_after_if_exists_attach_runs_the_runs_latest_function(place, scripts):
    code = "cluster.map(len, [1, 2], name='fits').wait().resubmit([0], fn=lambda x: x * 10).wait()"
    scripts.run(code, place=place)
    run = place.cluster.map(len, [1, 2], name="fits", if_exists="attach").resubmit()
    assert run.result() == [10, 20]


@locally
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


@on_login_node
def test_a_resubmission_never_goes_to_an_unexpected_scheduler_in_silence(place, wrap, caplog):
    local = slurmfun.Cluster.local(workdir=place.workdir)
    place.cluster.map(work.fail_on_odd, [1], name="slurm").wait()
    local.map(work.fail_on_odd, [1], name="local").wait()
    wrap("sbatch")
    for run in (local.attach("slurm"), local.runs()[0]):
        with pytest.raises(slurmfun.OptionError, match="started on Slurm"):
            run.resubmit(fn=abs)
    assert place.cluster.attach("local").resubmit(fn=abs).result() == [1]
    assert ("started in local processes" in caplog.text, wrap.calls("sbatch")) == (True, [])


def test_stop_on_error_outlasts_a_resubmission(cluster, stage):
    def step(x):
        return 1 / stage.hold(x) if x == 0 else stage.enter() and work.Stage(stage.path / "never").wait()

    run = cluster.map(step, range(3), stop_on_error=True)
    eventually(lambda: stage.runs(0))
    run.calls[2].cancel()
    run.resubmit([2]).submitted()
    assert run.calls[2].state != State.cancelled
    stage.open()
    with pytest.raises(ZeroDivisionError):
        run.result()
    assert [call.state for call in run.calls] == [State.failed, State.cancelled, State.cancelled]


def test_an_earlier_failure_does_not_stop_a_resubmission(place, scripts, stage):
    code = f"""
        run = cluster.map(lambda x: 1 / 0, range(2), name="fits", workers=1).wait()
        run.resubmit([1], fn=work.Stage({str(stage.path)!r}).hold, stop_on_error=True).submitted()
    """
    scripts.run(code, place=place)
    run = place.cluster.attach("fits")
    stage.open()
    assert run.calls[1].result() == 1


def test_a_worker_stays_in_its_call_when_another_call_is_resubmitted_without_workers(cluster, stage):
    run = cluster.map(lambda x: stage.hold(x) if x else 1 / 0, range(2), workers=1)
    eventually(lambda: run.calls[1].state == State.running)
    assert run.resubmit([0], fn=str, workers=None).calls[0].result() == "0"
    assert (run.calls[1].state, run.calls[1].job) == (State.running, run.jobs[0])


def test_each_call_waits_for_its_own_task_of_an_aftercorr_dependency(own_slurm, stage):
    slurm = own_slurm()
    before = slurm("sbatch", "--parsable", "--hold", "--array=0-7", "--output=/dev/null", "--wrap=true")
    run = slurmfun.map(stage.count, range(8), qos="tight", dependency=f"aftercorr:{before}", poll_interval=0.5)
    slurm("scontrol", "release", f"{before}_[0-2,6]")
    assert [run.calls[index].result() for index in (0, 1, 2, 6)] == [0, 1, 2, 6]
    eventually(lambda: [job.reason for job in run.jobs].count("Dependency") == 4)
    assert (stage.counts(8), len({job.id.partition("_")[0] for job in run.jobs}) > 1) == (
        [1, 1, 1, 0, 0, 0, 1, 0],
        True,
    )
    slurm("scontrol", "release", f"{before}_[3-5,7]")
    assert run.result() == list(range(8))


@on_login_node
def test_workers_wait_for_the_whole_array_and_a_retry_keeps_singleton(place, stage, wrap):
    wrap("sbatch")
    before = place.slurm("sbatch", "--parsable", "--array=0-1", "--output=/dev/null", "--wrap=true")
    assert place.cluster.map(abs, range(2), workers=1, dependency=f"aftercorr:{before}").result() == [0, 1]
    run = place.cluster.map(
        lambda x: stage.enter() > 1 or work.die(), [0], retries=1, dependency="singleton", name=before
    )
    assert run.result() == [True]
    dependencies = [word for call in wrap.calls("sbatch") for word in call.split() if word.startswith("--dependency")]
    assert dependencies == [f"--dependency=afterok:{before}", *["--dependency=singleton"] * 2]


@on_login_node
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_of_multiprocessing_sends_its_work_before_it_ends(place, scripts, method):
    code = f"""
        import multiprocessing
        def start():
            cluster.map(abs, [-7], name="mapped")
            cluster.executor().submit(abs, -8).add_done_callback(lambda future: print(future.result()))
        if __name__ == "__main__":
            (child := multiprocessing.get_context({method!r}).Process(target=start)).start()
            child.join()
    """
    assert scripts.run(code, place=place).stdout == "8\n"
    [run] = place.cluster.runs()
    assert (run.name, len(run.jobs), run.result()) == ("mapped", 1, [7])


@locally
def test_a_map_whose_name_is_taken_says_so_without_a_wait(place, scripts, stage, caplog):
    first = place.cluster.map(stage.hold, [1], name="fits").submitted()
    refused = place.cluster.map(stage.hold, [1], name="fits")
    advice = f".attach({first.id!r})"
    assert (refused.state, advice in caplog.text, advice in repr(refused)) == (State.failed, True, True)
    assert "has not finished" in refused._repr_html_()
    assert advice in scripts.run("cluster.map(abs, [1], name='fits')", place=place).stderr
    first.cancel()
    assert place.cluster.map(abs, [-1], name="fits").result() == [1]


@locally
def test_per_call_may_be_any_sequence_and_the_interpreters_path_may_hold_an_equals_sign(cluster, tmp_path):
    (tmp_path / "v=1").symlink_to(sys.prefix)
    python = tmp_path / "v=1/bin/python"
    assert (
        cluster.map(lambda x: sys.executable, [0, 1], per_call=({"mem": "200M"}, {}), python=python).result()
        == [str(python)] * 2
    )
    with_variable = cluster.options(python=f"GREETING='a b' {python} -B")
    assert with_variable.submit(lambda: __import__("os").environ["GREETING"]).result() == "a b"


@locally
def test_errors_can_be_pickled_and_a_calls_own_timeout_is_not_the_waits(cluster):
    def time_out(kind):
        raise kind("inside the call")

    plain, nested = cluster.map(time_out, [TimeoutError, slurmfun.WaitTimeoutError]).result(return_exceptions=True)
    assert (type(plain), type(nested), nested.type_name) == (TimeoutError, slurmfun.RemoteError, "WaitTimeoutError")
    assert "in time_out" in str(pickle.loads(pickle.dumps(plain.__cause__)))


@on_login_node
def test_a_jobs_hash_is_known_before_its_id_and_never_changes(cluster, wrap, tmp_path):
    wrap("sbatch", f"until [ -e {tmp_path}/go ]; do sleep 0.05; done")
    (tmp_path / "job.sh").write_text("#!/bin/sh\n")
    first, second = cluster.sbatch("job.sh"), cluster.sbatch("job.sh")
    jobs = {first: "first", second: "second"}
    assert (len(jobs), "being submitted" in repr(first)) == (2, True)
    (tmp_path / "go").touch()
    assert (jobs[first.wait()], jobs[cluster.job(second.id)]) == ("first", "second")


@on_login_node
def test_what_an_inspection_found_is_checked_again_when_the_run_is_opened(place, scripts, stage):
    code = f"""
        stage = work.Stage({str(stage.path)!r})
        cluster.map(lambda x: x if stage.wait(stage.enter()) > 1 else work.die(), [42], name="requeued")
    """
    scripts.run(code, place=place)
    stage.open()
    [seen] = eventually(lambda: [run for run in place.cluster.runs() if run.failed])
    place.slurm("scontrol", "requeue", seen.jobs[0].id)
    assert (place.cluster.attach("requeued").result(), seen.state, len(seen.jobs)) == ([42], State.finished, 1)
