"""Deleting runs that others need or that are damaged, and services that are killed at the worst moment."""

import time

import pytest
from world import eventually

import slurmfun
from slurmfun import SlurmfunError


def test_a_stage_that_begins_while_the_jobs_leave_keeps_its_input(world, cluster, slurm, stage):
    slurm.jobs_ignore_sigterm, slurm.kill_wait = True, 20
    first = cluster.map(lambda x: x and stage.hold(x), [0, 1], name="first")
    eventually(lambda: stage.runs(1) and first.calls[0].done())
    first.cancel()
    first.wait()
    later = world.new_process()
    world.after(5, later.start, lambda: cluster.options(hold=True).submit(str, cluster.attach("first").calls[0]))
    with pytest.raises(SlurmfunError, match="needs the results of run"):
        first.delete()
    assert first.calls[0].result() == 0


def test_a_mark_that_comes_after_the_last_check_keeps_the_run(world, cluster, stage):
    first = cluster.map(abs, [-1], name="first").wait()
    world.delay_request = lambda name, calls: 10 * (name == "remove_unless_marked")
    later = world.new_process()
    first.stats()
    world.after(5, later.start, lambda: cluster.map(stage.hold, cluster.attach("first")))
    with pytest.raises(SlurmfunError, match="needs the results of run"):
        first.delete()


def test_a_pipeline_keeps_its_input_and_is_revived_after_its_work_directory_has_moved(world, cluster, slurm, stage):
    with world.script():
        first = cluster.map(lambda x: x / (stage.enter() + x - 1), [0, 1], name="first").wait()
        cluster.map(str, first, name="failed").wait().stats()
        cluster.options(name="waiting", hold=True).submit(str, first.calls[1])
    moved = world.new_cluster(workdir=world.workdir.rename(world.folder / "moved"))
    with pytest.raises(SlurmfunError, match=r"run waiting-.* needs the results"):
        moved.attach("first").delete()
    with world.script():
        moved.attach("first").resubmit().wait()
    assert moved.attach("failed").result() == ["0.0", "1.0"]


DAMAGE = {
    "a purged entry": lambda root: (root / "ledger/000000.json").unlink(),
    "a damaged entry": lambda root: (root / "ledger/000001.json").write_text("{"),
    "a damaged manifest": lambda root: (root / "manifest.json").write_text(""),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_run_does_not_block_its_name_and_can_be_removed(world, cluster, cli, caplog, damage):
    with world.script():
        root = cluster.map(abs, [-1], name="nightly").wait().path
    DAMAGE[damage](root)
    assert cluster.map(abs, [-2], name="nightly").result() == [2]
    assert f"`slurmfun rm {root.name}` deletes what is left" in caplog.text
    assert (cli("rm", root.name).strip(), root.exists()) == (f"{root.name}: deleted", False)


def test_a_damaged_run_stays_while_it_has_jobs_or_is_needed(world, cluster, slurm, cli, stage):
    with world.script():
        first = cluster.map(stage.hold, [1])
        cluster.map(str, first, name="second")
    DAMAGE["a purged entry"](first.path)
    assert "it still has jobs" in cli.error("rm", first.path.name)
    stage.open()
    world.until_queue_is_empty()
    assert "has not ended and needs the results" in cli.error("rm", first.path.name)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_stage_keeps_its_input_until_it_is_removed(world, cluster, cli, damage):
    with world.script():
        first = cluster.map(abs, [-1]).wait()
        later = cluster.map(str, first, hold=True).submitted()
        while not later.jobs:
            world.sleep(1)
        job = later.jobs[0].id
    DAMAGE[damage](later.path)
    assert f"`slurmfun rm {later.id}`" in cli.error("rm", first.id)
    cli("cancel", job)
    world.until_queue_is_empty()
    cli("rm", later.id)
    assert cli("rm", first.id).strip() == f"{first.id}: deleted"


def test_the_refusal_to_remove_a_damaged_input_names_a_way_out(world, cluster, cli, stage):
    with world.script():
        first = cluster.map(stage.hold, [1])
        later = cluster.map(str, first)
    stage.open()
    world.until_queue_is_empty()
    DAMAGE["a damaged manifest"](first.path)
    assert f"`slurmfun cancel {later.id}`" in cli.error("rm", first.id)
    cli("cancel", later.id)
    assert cli("rm", first.id).strip() == f"{first.id}: deleted"


def test_deleting_waits_a_bounded_time_for_a_job_that_will_not_die(world, cluster, slurm, stage):
    slurm.jobs_ignore_sigterm, slurm.kill_wait = True, 900
    with world.new_process():
        run = cluster.map(stage.hold, [1], name="stubborn")
        eventually(lambda: stage.runs(0))
        run.cancel()
        run.wait()
    began = world.now
    cluster.attach("stubborn").delete()
    assert world.now - began < 120


def test_clean_goes_on_past_a_run_that_a_stage_has_just_begun_to_need(world, cluster, cli):
    with world.script():
        needed, other = (cluster.map(abs, [-1], name=name).wait() for name in ("needed", "other"))
    world.until_queue_is_empty()
    world.delay_request = lambda name, calls: 10 * (name == "remove_unless_marked")
    world.after(5, world.new_process().start, lambda: cluster.map(str, cluster.attach("needed"), hold=True))
    done = cli.run("clean", "--older-than", "0s", "--yes")
    assert ("Deleted 1 run" in done.stdout, "needs the results" in done.stderr) == (True, True)
    assert (needed.path.exists(), other.path.exists()) == (True, False)


def serve(cluster, requests):
    executor = cluster.executor(name="service", if_exists="attach", workers=1, idle="10m")
    return [executor.submit(abs, -number).result() for number in range(requests)]


def test_the_runs_of_a_killed_service_can_be_cleaned_once_its_workers_have_left(world, cluster, cli):
    world.fill_executors_runs_after(2)
    with world.new_process() as service:
        serve(cluster, 3)
        service.kill()
    world.until_queue_is_empty()
    assert len(cluster.runs()) == 2
    cli("clean", "--older-than", "1s", "--yes")
    assert cluster.runs() == []


def test_clean_leaves_the_run_whose_workers_serve_a_restarted_service(world, cluster, cli):
    with world.new_process() as service:
        serve(cluster, 1)
        service.kill()
    world.sleep(5)
    with world.script():
        other = cluster.map(abs, [-1], name="other").wait()
    with world.new_process() as restarted:
        serve(cluster, 1)
    world.sleep(30)
    restarted.kill()
    world.sleep(30)
    assert [entry["id"] for entry in cli.json("clean", "--older-than", "0s", "--dry-run")] == [other.id]
    cli("clean", "--older-than", "0s", "--yes")
    assert [run.name for run in cluster.runs()] == ["service", "service"]


@pytest.mark.parametrize("broken", ["executor_runs.ExecutorRuns.send", "executor_run.named_by_after"])
def test_a_service_that_fails_after_its_restart_still_dismisses_its_workers(world, cluster, slurm, monkeypatch, broken):
    with world.new_process() as service:
        serve(cluster, 1)
        service.kill()
    monkeypatch.setattr(f"slurmfun._api.executor.{broken}", lambda *_: 1 / 0)
    with cluster.executor(name="service", if_exists="attach", workers=1, idle="10m") as executor:
        assert isinstance(executor.submit(abs, -1).exception(), ZeroDivisionError)
    world.sleep(60)
    assert slurm.live() == []


def test_an_unexpected_error_in_a_hand_over_is_logged(world, cluster, monkeypatch, caplog):
    world.fill_executors_runs_after(2)
    monkeypatch.setattr("slurmfun._core.between.hand_over.can_adopt", lambda *_: 1 / 0)
    with cluster.executor(workers=1) as executor:
        assert [executor.submit(abs, -number).result() for number in range(3)] == [0, 1, 2]
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("target", ["file", "file/folder"])
def test_downloading_onto_a_file_says_what_is_in_the_way(world, cluster, target):
    (file := world.folder / "file").write_text("mine")
    call = cluster.map(abs, [1]).wait().calls[0]
    with pytest.raises(SlurmfunError, match=f"{file} is a file"):
        call.download(world.folder / target)
    assert file.read_text() == "mine"


@pytest.mark.parametrize("requests_later", range(1, 8))
@pytest.mark.parametrize("event", ["PassedOn", "Adopted", "Closed"])
def test_a_service_that_is_killed_in_a_hand_over_answers_soon_after_its_restart(world, cluster, event, requests_later):
    def doom(process, request, arguments):
        if request == "create" and f'"{event}"'.encode() in arguments[2]:
            world.before_disk.remove(doom)
            process.kill_at_request(requests_later)

    world.fill_executors_runs_after(2)
    world.before_disk.append(doom)
    with world.new_process() as service:
        serve(cluster, 5)
    assert not service.is_alive
    began = world.now
    assert (serve(cluster, 2), world.now - began < 60) == ([0, 1], True)


def test_a_script_with_all_of_its_results_ends_in_silence(world, cluster, slurm):
    """Its driver is still busy with the ends of its jobs when it leaves."""
    slurm.wrap("squeue", lambda argv, real: time.sleep(0.4) or real())
    with world.script() as script:
        cluster.map(abs, range(4)).result()
        world.delay_request = lambda name, calls: 40
    assert "did not answer" not in script.said


def test_a_cancellation_that_slurm_has_not_answered_is_told_at_exit(world, cluster, slurm):
    with world.script() as script:
        run = cluster.map(abs, [1], hold=True).submitted()
        slurm.go_down()
        run.cancel()
    assert "Slurm did not answer, so some jobs may be left" in script.said


def test_runs_that_are_held_alike_share_a_warning_until_they_end(world, cluster, caplog):
    calls = [cluster.options(hold=True).submit(abs, x) for x in range(3)]
    world.sleep(60)
    assert caplog.text.count("is held") == 1
    for call in calls:
        call.cancel()
    world.sleep(60)
    cluster.options(hold=True).submit(abs, 1)
    world.sleep(60)
    assert caplog.text.count("is held") == 2


@pytest.mark.parametrize("broken", ["deliver", "send", "finish"])
def test_an_unexpected_error_in_an_executors_thread_fails_its_futures_and_no_later_ones(cluster, monkeypatch, broken):
    with cluster.executor() as executor:
        with monkeypatch.context() as patch:
            patch.setattr(f"slurmfun._api.executor.executor_runs.ExecutorRuns.{broken}", lambda *_, **__: 1 / 0)
            assert isinstance(executor.submit(abs, -1).exception(), ZeroDivisionError)
        assert executor.submit(abs, -2).result() == 2
    assert all(isinstance(run, slurmfun.Run) and run.wait().done() for run in cluster.runs())
