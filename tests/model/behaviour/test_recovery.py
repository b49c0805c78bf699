"""Attaching after the driver has died, sharing a run between processes, and not doubling work."""

import os

import pytest
import work
from world import eventually, hog

import slurmfun
from slurmfun import State
from slurmfun._run.lease import Lease

here_and_over_ssh = pytest.mark.parametrize("host", [None, "host"])


def start_driver(world, function, arguments, **options):
    driver = world.new_process()
    driver.start(lambda: world.cluster.map(function, arguments, **{"name": "job"} | options).wait())
    return driver


@here_and_over_ssh
@pytest.mark.parametrize("workers", [None, 3])
def test_attach_adopts_live_jobs_after_the_driver_is_killed(world, stage, workers, host):
    driver = start_driver(world, stage.hold, range(3), workers=workers)
    eventually(lambda: stage.counts(3) == [1, 1, 1])
    driver.kill()
    run = world.new_cluster(host).attach("job")
    assert (run.state, len(run.jobs)) == (State.running, 3)
    stage.open()
    assert run.result() == [0, 1, 2]
    assert (stage.counts(3), len(run.jobs)) == ([1, 1, 1], 3)


@pytest.mark.parametrize("moment", ["before sbatch", "before the id is noted", "and the job still waits"])
def test_a_driver_killed_around_sbatch_loses_and_doubles_nothing(world, cluster, slurm, stage, moment):
    def kill_driver(argv, real):
        slurm.wrap("sbatch", None)
        argv[1:1] = ["--begin=now+3600"] * ("waits" in moment)
        reply = (1, "", "") if moment == "before sbatch" else real()
        driver.kill()
        return reply

    slurm.wrap("sbatch", kill_driver)
    driver = start_driver(world, stage.count, range(3))
    eventually(lambda: not driver.is_alive)
    if moment == "before the id is noted":
        world.until_queue_is_empty()
    run = cluster.attach("job").submitted()
    if "waits" in moment:
        slurm("scontrol", "update", f"JobId={run.jobs[0].id.partition('_')[0]}", "StartTime=now")
    assert run.result() == [0, 1, 2]
    assert stage.counts(3) == [1, 1, 1]
    assert len(slurm.calls("sbatch")) == 1 + (moment == "before sbatch")


def test_what_jobs_stored_before_their_id_was_noted_is_found(world, cluster, slurm, stage):
    drivers = []
    slurm.wrap("sbatch", lambda argv, real: (real(), drivers[-1].kill())[0])
    for name in ("attached", "seen"):
        drivers.append(start_driver(world, lambda x: stage.hold(x) if x == 2 else x, range(3), name=name, workers=1))
        eventually(lambda: stage.runs(2) == len(drivers))
    run = cluster.attach("attached")
    assert [call.state for call in run.calls] == [State.finished, State.finished, State.running]
    [job] = cluster.runs()[1].jobs
    stage.open()
    assert (run.result(), job.wait().state) == ([0, 1, 2], State.finished)


def test_a_job_that_appears_after_it_was_given_up_runs_nothing(cluster, slurm, stage):
    def put_off(argv, real):
        slurm.wrap("sbatch", None)
        late.append(real)
        return 1, "", "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation"

    late = []
    slurm.wrap("sbatch", put_off)
    run = cluster.map(stage.hold, range(2))
    eventually(lambda: stage.counts(2) == [1, 1])
    _, ghost, _ = late[0]()
    assert [job.state for job in cluster.wait_for_jobs([ghost])] == [State.finished]
    stage.open()
    assert run.result() == [0, 1]
    assert stage.counts(2) == [1, 1]


@pytest.mark.parametrize("accounting", [True, False])
def test_attach_works_after_slurm_has_forgotten_the_jobs(world, cluster, slurm, stage, accounting):
    def exceed():
        print("slurmstepd: error: Detected 1 oom-kill event(s) in StepId=1.batch.")
        hog(400)

    slurm.has_accounting = accounting
    with world.script():
        fates = [str, work.die, exceed, lambda: 1 / 0]
        cluster.map(lambda x: fates[stage.hold(x)](), range(4), name="old", mem="150M", fs_timeout="2s")
    stage.open()
    eventually(lambda: not slurm.jobs())
    [seen] = cluster.runs()
    assert [call.state for call in seen.calls] == [State.finished, *[State.failed] * 3]
    run = cluster.attach("old")
    fine, killed, too_large, raised = run.result(return_exceptions=True)
    assert (fine, type(killed), type(too_large)) == ("", slurmfun.CrashError, slurmfun.OutOfMemoryError)
    assert type(raised) is ZeroDivisionError
    assert ("SIGKILL" if accounting else "no longer knows") in str(killed)
    assert run.jobs[0].wait().state == State.finished
    assert run.resubmit(fn=str).result() == ["", "1", "2", "3"]


@pytest.mark.parametrize("workers", [None, 2])
def test_a_second_process_watches_and_takes_over(world, cluster, stage, workers):
    def crash_once(x):
        return stage.hold(x) if stage.runs(x) or x else (stage.hold(x), work.die())

    driver = start_driver(world, crash_once, range(2), retries=1, workers=workers)
    eventually(lambda: stage.counts(2) == [1, 1])
    run = cluster.attach("job")
    lease = (run.path / "lease").read_text()
    run.calls[1].cancel()
    eventually(lambda: run.calls[1].job.state == State.cancelled)
    assert (run.path / "lease").read_text() == lease
    driver.kill()
    stage.open()
    assert run.calls[0].result() == 0
    assert stage.counts(2) == [2, 1]


@here_and_over_ssh
def test_an_old_handle_minds_what_another_process_has_resubmitted(world, slurm, host):
    cluster = world.new_cluster(host)
    runs = [cluster.map(work.fail_on_odd, [1], name=name) for name in ("deleted", "cancelled")]
    eventually(lambda: not any(run._ref.view.following or not run.done() for run in runs))
    with world.script():
        for run in cluster.runs():
            run.resubmit(hold=True).submitted()
    with pytest.raises(slurmfun.SlurmfunError, match="under way"):
        runs[0].delete()
    runs[1].cancel()
    assert (runs[1].wait().state, len(slurm.queued(runs[0]))) == (State.cancelled, 1)
    eventually(lambda: not slurm.queued(runs[1]))
    looked_at = cluster.runs()[1]
    runs[1].resubmit()
    with pytest.raises(slurmfun.SlurmfunError, match="under way"):
        looked_at.delete()


def test_a_run_is_not_deleted_before_its_jobs_are_cancelled(cluster, slurm):
    slurm.fail("scancel", "scancel: error: Unable to contact slurm controller")
    run = cluster.map(abs, [1], hold=True).submitted()
    run.cancel()
    with pytest.raises(slurmfun.ConnectError, match="so it is kept"):
        run.delete()
    slurm.wrap("scancel", None)
    run.jobs[0].wait()
    run.delete()
    assert (slurm.queued(run), run.path.exists()) == ([], False)


def test_three_drivers_at_once_are_harmless(world, cluster, stage, monkeypatch):
    async def take(self, *, keep_free):  # It is as if the lease had failed.
        return stage.enter(f"drives-{os.getpid()}") > 0

    def crash_once(x):
        return x if stage.wait(stage.enter()) > 1 else work.die()

    def drive():
        run = cluster.map(crash_once, range(6), name="job", if_exists="attach", retries=1, max_running=3).submitted()
        stage.enter("attached")
        results.append(run.result())

    monkeypatch.setattr(Lease, "take", take)
    results, drivers = [], [world.new_process() for _ in range(3)]
    for driver in drivers:
        driver.start(drive)
    eventually(lambda: stage.runs("attached") == 3 and all(stage.runs(f"drives-{each.pid}") for each in drivers))
    stage.open()
    eventually(lambda: len(results) == 3)
    assert results == [[0, 1, 2, 3, 4, 5]] * 3
    assert stage.counts(6) == [2] * 6
    assert len(cluster.runs()) == 1


@here_and_over_ssh
def test_if_exists_keeps_a_rerun_from_doubling_the_work(world, stage, host):
    cluster = world.new_cluster(host).options(name="fits é")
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
    assert world.new_cluster(host).options(if_exists="new").submit(abs, -5).result() == 5


def leave_a_run_to_crash(world, stage, **options):
    with world.script():
        world.cluster.map(lambda x: (stage.hold(x), work.die()), [-1], **options)
    stage.open()
    world.until_queue_is_empty()


def test_runs_only_looks(world, cluster, slurm, stage):
    leave_a_run_to_crash(world, stage, retries=1)
    [root] = world.workdir.glob("lambda-*")
    before = sorted(root.rglob("*"))
    [run] = cluster.runs()
    world.sleep(30)
    assert (run.state, run.done(), sorted(root.rglob("*"))) == (State.queued, False, before)
    assert len(slurm.calls("sbatch")) == 1
    assert isinstance(run.calls[0].exception(), slurmfun.CrashError)
    assert stage.counts(1) == [2]


@pytest.mark.parametrize("slurm_answers", [True, False])
def test_a_failure_that_was_only_looked_at_can_be_resubmitted(world, cluster, slurm, stage, slurm_answers):
    leave_a_run_to_crash(world, stage)
    [run] = eventually(lambda: [run for run in cluster.runs() if run.failed])
    if not slurm_answers:
        slurm.fail("squeue", "")
    entries, asked = os.listdir(run.path / "ledger"), len(slurm.calls("squeue"))
    run.resubmit(fn=abs)
    eventually(lambda: os.listdir(run.path / "ledger") != entries)
    eventually(lambda: slurm_answers or len(slurm.calls("squeue")) > asked)
    slurm.wrap("squeue", None)
    assert run.result() == [1]


def test_cancelling_a_run_that_was_seen_to_fail_keeps_the_cause(world, cluster, stage):
    leave_a_run_to_crash(world, stage)
    [run] = eventually(lambda: [run for run in cluster.runs() if run.failed])
    with run:
        pass
    for handle in (run, cluster.attach(run.id)):
        assert isinstance(handle.calls[0].exception(), slurmfun.CrashError)


@here_and_over_ssh
def test_only_the_owner_can_plant_a_pickle(world, monkeypatch, host):
    monkeypatch.setenv("SECRET_TOKEN", "hunter2-hunter2")
    run = world.new_cluster(host).map(work.square, [2])
    assert run.result() == [4]
    run.stats()
    root = world.workdir / run.id
    assert {path.stat().st_mode & 0o777 for path in (root, run.path, world.workdir / ".packages")} == {0o700}
    assert not any(
        b"hunter2" in path.read_bytes() for path in root.rglob("*") if path.is_file() and path.suffix != ".py"
    )
    root.chmod(0o770)
    with pytest.raises(slurmfun.SlurmfunError, match="others can write"):
        world.new_cluster(host).attach("square")
    if os.getuid() == 0:
        root.chmod(0o700)
        os.chown(root, 65534, -1)
        with pytest.raises(slurmfun.SlurmfunError, match="another user"):
            world.new_cluster(host).attach("square")


@here_and_over_ssh
def test_a_run_deleted_by_hand_ends_the_wait(world, stage, host):
    run = world.new_cluster(host).map(stage.hold, [1])
    eventually(lambda: stage.runs(0))
    (world.workdir / run.id).rename(world.workdir / "elsewhere")
    with pytest.raises(slurmfun.RunNotFoundError, match="deleted"):
        run.result()
