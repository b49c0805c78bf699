"""Attaching after the driver has died, sharing a run between processes, and not doubling work."""

import os
import signal

import pytest
import work
from support import eventually, on_login_node, on_slurm, over_ssh

import slurmfun
from slurmfun import State


def start_driver(scripts, place, stage, call="hold", options="", then="run.result()"):
    code = f"""
        run = cluster.map(work.Stage({str(stage.path)!r}).{call}, range(3), name="job", {options})
        {then}
    """
    return scripts.start(code, place=place)


@on_slurm
@pytest.mark.parametrize("options", ["", "workers=3"])
def test_attach_adopts_live_jobs_after_kill_9(place, scripts, stage, options):
    driver = start_driver(scripts, place, stage, options=options)
    eventually(lambda: stage.counts(3) == [1, 1, 1])
    assert driver.poll() is None
    driver.kill()
    run = place.cluster.attach("job")
    assert (run.state, len(run.jobs)) == (State.running, 3)
    stage.open()
    assert run.result() == [0, 1, 2]
    assert (stage.counts(3), len(run.jobs)) == ([1, 1, 1], 3)


@on_login_node
@pytest.mark.parametrize(
    "fault",
    [
        pytest.param("kill_driver; exit 1", id="before sbatch"),
        pytest.param('$real "$@"; kill_driver; exit', id="before the id is noted"),
        pytest.param('$real --begin=now+3600 "$@"; kill_driver; exit', id="and the job still waits"),
    ],
)
def test_a_driver_killed_around_sbatch_loses_and_doubles_nothing(place, scripts, stage, wrap, fault):
    # The wrapper's parent is the helper, and the helper's is the driver.
    wrap("sbatch", f"kill_driver() {{ kill -9 $(cut -d' ' -f4 /proc/$PPID/stat); }}\n[ $call = 1 ] && {{ {fault}; }}")
    assert start_driver(scripts, place, stage, "count").wait() == -signal.SIGKILL
    run = place.cluster.attach("job").submitted()
    if "--begin" in fault:
        place.slurm("scontrol", "update", f"JobId={run.jobs[0].id.partition('_')[0]}", "StartTime=now")
    assert run.result() == [0, 1, 2]
    assert stage.counts(3) == [1, 1, 1]
    assert len(wrap.calls("sbatch")) == 1 + ("$real" not in fault)


@on_login_node
def test_what_jobs_stored_before_their_id_was_noted_is_found(place, scripts, stage, wrap):
    wrap("sbatch", "$real \"$@\"; kill -9 $(cut -d' ' -f4 /proc/$PPID/stat); exit")
    for name in ("attached", "seen"):
        code = f"""
            stage = work.Stage({str(stage.path)!r})
            step = lambda x: stage.enter({name!r}) and stage.wait(x) if x == 2 else x
            cluster.map(step, range(3), name={name!r}, workers=1).wait()
        """
        assert scripts.start(code, place=place).wait() == -signal.SIGKILL
    eventually(lambda: stage.runs("attached") and stage.runs("seen"))
    run = place.cluster.attach("attached")
    assert [call.state for call in run.calls] == [State.finished, State.finished, State.running]
    [job] = place.cluster.runs()[1].jobs
    stage.open()
    assert (run.result(), job.wait().state) == ([0, 1, 2], State.finished)


@on_login_node
def test_a_job_that_appears_after_it_was_given_up_runs_nothing(place, stage, wrap, tmp_path):
    late = tmp_path / "late"
    error = "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation"
    wrap("sbatch", f"[ $call = 1 ] && {{ printf '%q ' $real \"$@\" > {late}; echo '{error}' >&2; exit 1; }}")
    run = place.cluster.map(stage.hold, range(2))
    eventually(lambda: stage.counts(2) == [1, 1])
    ghost = place.slurm("bash", late)
    assert [job.state for job in place.cluster.wait_for_jobs([ghost])] == [State.finished]
    stage.open()
    assert run.result() == [0, 1]
    assert stage.counts(2) == [1, 1]


@pytest.mark.parametrize("accounting", [True, False])
def test_attach_works_after_slurm_has_forgotten_the_jobs(own_slurm, scripts, stage, accounting):
    slurm = own_slurm("MinJobAge=2", accounting=accounting)
    fates = f"""
        stage = work.Stage({str(stage.path)!r})
        fate = lambda x: [str, work.die, lambda: work.hog(400, 60), lambda: 1 / 0][stage.hold(x)]()
        slurmfun.map(fate, range(4), name="old", mem="150M", fs_timeout="2s")
    """
    scripts.run(fates)
    stage.open()
    eventually(lambda: not slurm("squeue", "--noheader", "--states=all"), 150)
    [seen] = slurmfun.runs()
    assert [call.state for call in seen.calls] == [State.finished, *[State.failed] * 3]
    run = slurmfun.attach("old")
    fine, killed, too_large, raised = run.result(return_exceptions=True)
    assert (fine, type(killed), type(too_large)) == ("", slurmfun.CrashError, slurmfun.OutOfMemoryError)
    assert type(raised) is ZeroDivisionError
    assert ("SIGKILL" if accounting else "no longer knows") in str(killed)
    assert run.jobs[0].wait().state == State.finished
    assert run.resubmit(fn=str).result() == ["", "1", "2", "3"]


@pytest.mark.parametrize("options", ["", "workers=2"])
def test_a_second_process_watches_and_takes_over(place, scripts, stage, options):
    code = f"""
        stage = work.Stage({str(stage.path)!r})
        crash_once = lambda x: stage.hold(x) if stage.runs(x) or x else (stage.hold(x), work.die())
        cluster.map(crash_once, range(2), name="job", retries=1, {options}).result()
    """
    driver = scripts.start(code, place=place)
    eventually(lambda: stage.counts(2) == [1, 1])
    run = place.cluster.attach("job")
    lease = (place.workdir / run.id / "lease").read_text()
    run.calls[1].cancel()
    eventually(lambda: run.calls[1].job.state == State.cancelled)
    assert (place.workdir / run.id / "lease").read_text() == lease
    driver.kill()
    assert driver.wait() == -signal.SIGKILL
    stage.open()
    assert run.calls[0].result() == 0
    assert stage.counts(2) == [2, 1]


@on_slurm
def test_an_old_handle_minds_what_another_process_has_resubmitted(place, scripts):
    runs = [place.cluster.map(work.fail_on_odd, [1], name=name) for name in ("deleted", "cancelled")]
    eventually(lambda: not any(run._ref.view.following or not run.done() for run in runs))
    scripts.run("[run.resubmit(hold=True).submitted() for run in cluster.runs()]", place=place)
    with pytest.raises(slurmfun.SlurmfunError, match="under way"):
        runs[0].delete()
    runs[1].cancel()
    assert (runs[1].wait().state, len(place.slurm.queued(runs[0]))) == (State.cancelled, 1)
    eventually(lambda: not place.slurm.queued(runs[1]))
    looked_at = place.cluster.runs()[1]
    runs[1].resubmit()
    with pytest.raises(slurmfun.SlurmfunError, match="under way"):
        looked_at.delete()


@on_login_node
def test_a_run_is_not_deleted_before_its_jobs_are_cancelled(place, wrap, monkeypatch):
    monkeypatch.setattr("slurmfun._workspace.deleting._JOBS_LEAVE_SECONDS", 1)
    wrap("scancel", "echo 'scancel: error: Unable to contact slurm controller' >&2; exit 1")
    run = place.cluster.map(abs, [1], hold=True).submitted()
    run.cancel()
    with pytest.raises(slurmfun.ConnectError, match="so it is kept"):
        run.delete()
    wrap("scancel")
    run.jobs[0].wait()
    run.delete()
    assert (place.slurm.queued(run), run.path.exists()) == ([], False)


@on_login_node
def test_two_drivers_at_once_are_harmless(place, scripts, stage):
    code = f"""
        from slurmfun._run.lease import Lease
        stage = work.Stage({str(stage.path)!r})
        async def take(self): return stage.enter(f"drives-{{os.getpid()}}") > 0  # As if the lease had failed.
        Lease.take = take
        crash_once = lambda x: x if stage.wait(stage.enter()) > 1 else work.die()
        run = cluster.map(crash_once, range(6), name="job", if_exists="attach", retries=1, max_running=3).submitted()
        stage.enter("attached")
        print(run.result())
    """
    drivers = [scripts.start(code, place=place) for _ in range(3)]
    eventually(lambda: stage.runs("attached") == 3)
    assert all(stage.runs(f"drives-{driver.pid}") for driver in drivers)
    stage.open()
    assert [driver.communicate()[0] for driver in drivers] == ["[0, 1, 2, 3, 4, 5]\n"] * 3
    assert stage.counts(6) == [2] * 6
    assert len(place.cluster.runs()) == 1


def test_if_exists_keeps_a_rerun_from_doubling_the_work(place, stage):
    cluster = place.cluster.options(name="fits é")
    first = cluster.map(stage.hold, [1]).submitted()
    refused = cluster.map(stage.hold, [1])
    with pytest.raises(slurmfun.RunExistsError, match=first.id):
        refused.submitted()
    assert (refused.state, refused.done(), len(refused.failed)) == (State.failed, True, 1)
    attached = cluster.map(stage.hold, [1], if_exists="attach").submitted()
    with cluster.map(stage.hold, [1], if_exists="attach").detach() as detached:
        detached.submitted()
    assert (attached.id, attached.jobs) == (first.id, first.jobs)
    assert cluster.map(abs, [-2], name="fits-é").result() == [2]
    another = cluster.map(abs, [-3], if_exists="new")
    assert another.result() == [3]
    stage.open()
    assert attached.result() == first.result() == [1]
    assert cluster.attach(" fits é ").id == another.id
    assert cluster.map(abs, [-3], if_exists="attach").result() == [3]
    assert cluster.map(abs, [-4]).result() == [4]
    assert [run.name for run in cluster.runs()] == ["fits é", "fits-é", "fits é", "fits é"]
    assert stage.counts(1) == [1]
    assert place.cluster.options(if_exists="new").submit(abs, -5).result() == 5


@on_login_node
def test_runs_only_looks(place, scripts, stage, wrap):
    code = f"cluster.map(lambda x: (work.Stage({str(stage.path)!r}).hold(x), work.die()), [1], retries=1)"
    scripts.run(code, place=place)
    stage.open()
    [root] = place.workdir.glob("lambda-*")
    eventually(lambda: root.name not in place.slurm("squeue", "--format=%o"))
    before = sorted(root.rglob("*"))
    wrap("sbatch")
    [run] = place.cluster.runs()
    assert (run.state, run.done(), sorted(root.rglob("*")), wrap.calls("sbatch")) == (State.queued, False, before, [])
    assert isinstance(run.calls[0].exception(), slurmfun.CrashError)
    assert stage.counts(1) == [2]


@on_login_node
@pytest.mark.parametrize("slurm_answers", [True, False])
def test_a_failure_that_was_only_looked_at_can_be_resubmitted(place, scripts, stage, wrap, slurm_answers):
    scripts.run(f"cluster.map(lambda x: (work.Stage({str(stage.path)!r}).wait(), work.die()), [-1])", place=place)
    stage.open()
    [run] = eventually(lambda: [run for run in place.cluster.runs() if run.failed])
    if not slurm_answers:
        wrap("squeue", "exit 1")
    entries = os.listdir(run.path / "ledger")
    run.resubmit(fn=abs)
    eventually(lambda: os.listdir(run.path / "ledger") != entries)
    eventually(lambda: slurm_answers or wrap.calls("squeue"))
    wrap("squeue")
    assert run.result() == [1]


@on_login_node
def test_cancelling_a_run_that_was_seen_to_fail_keeps_the_cause(place, scripts, stage):
    scripts.run(f"cluster.map(lambda x: (work.Stage({str(stage.path)!r}).wait(), work.die()), [1])", place=place)
    stage.open()
    [run] = eventually(lambda: [run for run in place.cluster.runs() if run.failed])
    with run:
        pass
    for handle in (run, place.cluster.attach(run.id)):
        assert isinstance(handle.calls[0].exception(), slurmfun.CrashError)


@over_ssh
def test_a_driver_that_gives_up_lets_another_take_over(place):
    run = place.cluster.map(work.fail_on_odd, [1]).wait()
    with pytest.raises(slurmfun.SetupError):
        run.resubmit(python="/no/python").wait()
    eventually(lambda: not (place.workdir / run.id / "lease").exists(), 60)  # It would last for 90 s.
    assert place.new_cluster().attach(run.id).resubmit(fn=abs).result() == [1]


def test_only_the_owner_can_plant_a_pickle(place, monkeypatch):
    monkeypatch.setenv("SECRET_TOKEN", "hunter2-hunter2")
    run = place.cluster.map(work.square, [2])
    assert run.result() == [4]
    run.stats()
    root = place.workdir / run.id
    assert {path.stat().st_mode & 0o777 for path in (root, run.path, place.workdir / ".packages")} == {0o700}
    assert not any(
        b"hunter2" in path.read_bytes() for path in root.rglob("*") if path.is_file() and path.suffix != ".py"
    )
    root.chmod(0o770)
    with pytest.raises(slurmfun.SlurmfunError, match="others can write"):
        place.new_cluster().attach("square")
    if os.getuid() == 0:
        root.chmod(0o700)
        os.chown(root, 65534, -1)
        with pytest.raises(slurmfun.SlurmfunError, match="another user"):
            place.new_cluster().attach("square")


def test_a_run_deleted_by_hand_ends_the_wait(place, stage):
    run = place.cluster.map(stage.hold, [1])
    eventually(lambda: stage.runs(0))
    (place.workdir / run.id).rename(place.workdir / "elsewhere")
    with pytest.raises(slurmfun.RunNotFoundError, match="deleted"):
        run.result()
