"""What a site does to a run: outages, wrappers and bad file systems."""

import logging
import time

import pytest
import work
from world import eventually, hog

import slurmfun
from slurmfun import State
from slurmfun._jobs.slurm.parsers import SEPARATOR
from slurmfun._run.journals import JournalReader

TIMED_OUT = "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation"


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


def test_a_controller_outage_changes_no_state_and_is_told_once(world, cluster, slurm, stage, caplog):
    run = cluster.map(lambda x: stage.hold(x) and work.die(), range(2))
    eventually(lambda: stage.counts(2) == [1, 1])
    slurm.go_down()
    asked = len(slurm.calls("squeue"))
    late = cluster.map(work.square, [3])
    eventually(lambda: len(slurm.calls("squeue")) >= asked + 4)
    assert [call.state for call in run.calls] == [State.running] * 2
    stage.open()
    assert run.calls[0].result() == 0  # Results need no controller.
    slurm.go_down(0)
    assert isinstance(run.calls[1].exception(), slurmfun.CrashError)
    assert (late.result(), len(late.jobs), stage.counts(2)) == ([9], 1, [1, 1])
    assert sum("stale" in words for words in warnings(caplog)) == 1


def test_an_accounting_outage_delays_only_the_statistics(cluster, slurm, stage, caplog):
    slurm.fail("sacct", "sacct: error: Problem talking to the database: Connection refused")
    run = cluster.map(lambda x: stage.count(x) and (hog(5), work.die()), range(2))
    fine, crashed = run.result(return_exceptions=True)
    assert (fine, "SIGKILL" in str(crashed), stage.counts(2)) == (0, True, [1, 1])
    eventually(lambda: len(slurm.calls("sacct")) > 1)
    assert run.jobs[1].stats.max_rss is None
    slurm.wrap("sacct", None)
    assert eventually(lambda: run.jobs[1].stats.max_rss) == 5 << 20
    assert ["accounting" in words for words in warnings(caplog)] == [True]


def test_a_site_without_accounting_is_asked_and_mentioned_once(cluster, slurm, caplog):
    slurm.has_accounting = False
    caplog.set_level(logging.INFO)
    for _ in range(2):
        run = cluster.map(lambda x: x or work.die(), range(2))
        assert "SIGKILL" in str(run.calls[0].exception())
        assert run.jobs[1].wait().state == State.finished
    assert (len(slurm.calls("sacct")), caplog.text.count("no accounting"), warnings(caplog)) == (1, 1, [])


@pytest.mark.parametrize("command", ["sbatch", "squeue", "sacct", "scancel"])
def test_a_command_that_is_stopped_at_its_deadline_is_tried_again(cluster, slurm, stage, command):
    def hang_once(argv, real):
        return real() if len(slurm.calls(command)) > 1 else time.sleep(60) or (None, "", "")

    slurm.wrap(command, hang_once)
    run = cluster.map(lambda x: stage.hold(x) if x else (stage.enter(), work.die()), range(2), stop_on_error=True)
    with pytest.raises(slurmfun.CrashError, match="SIGKILL"):
        run.result()
    assert run.jobs[1].wait().state == State.cancelled
    assert stage.runs(0) == 1
    eventually(lambda: len(slurm.calls(command)) > 1)


REPLIES = {
    "a time-out": lambda argv, real: real() and (1, "", TIMED_OUT),
    "a hidden id": lambda argv, real: real() and (1, "", ""),
    "silence": lambda argv, real: real() and (0, "", ""),
    "a bare number": lambda argv, real: (0, f"2026\n{real()[1]}", ""),
    "id;cluster": lambda argv, real: (0, f"{real()[1].strip()};model\n", ""),
    "submitting twice": lambda argv, real: real() and real(),
}


@pytest.mark.parametrize("reply", REPLIES)
def test_whatever_sbatch_replies_the_job_is_found(cluster, slurm, stage, reply):
    slurm.wrap("sbatch", REPLIES[reply])
    run = cluster.map(lambda x: stage.count(x) or work.die(), [1, 0])
    assert [type(item) for item in run.result(return_exceptions=True)] == [int, slurmfun.CrashError]
    assert (stage.counts(2), len(run.jobs), len(slurm.calls("sbatch"))) == ([1, 1], 2, 1)


def test_a_site_wrappers_own_refusal_is_final(cluster, slurm):
    slurm.fail("sbatch", "Project 12 is over budget")
    with pytest.raises(slurmfun.SubmitError, match="Project 12 is over budget"):
        cluster.submit(abs, 1).result()
    assert len(slurm.calls("sbatch")) == 1


def test_banners_with_digits_are_passed_over(cluster, slurm):
    def add_banners(argv, real):
        code, out, err = real()
        return code, "{0}{1}{0}".format("Maintenance on 12 May|13|14\n", out), "{0}{1}{0}".format("15 are down\n", err)

    for command in ("sbatch", "squeue", "sacct", "scontrol"):
        slurm.wrap(command, add_banners)
    run = cluster.map(lambda x: x or (hog(5), work.die()), [1, 0])
    assert "SIGKILL" in str(run.calls[1].exception())
    assert run.calls[0].result() == 1
    assert run.jobs[1].wait().stats.max_rss == 5 << 20
    assert all(slurm.calls(command) for command in ("sbatch", "squeue", "sacct"))


def test_a_job_that_a_cached_squeue_does_not_have_yet_is_not_given_up(cluster, slurm, stage):
    slurm.wrap("squeue", lambda argv, real: real() if len(slurm.calls("squeue")) > 3 else (0, "", ""))
    run = cluster.map(stage.count, [1], hold=True, poll_interval=1).submitted()
    eventually(lambda: run.jobs[0].reason == "JobHeldUser")
    assert (run.state, len(slurm.calls("squeue")) > 3) == (State.queued, True)


def test_an_old_accounting_row_under_the_same_id_is_not_taken(cluster, slurm):
    def answer(argv, real):
        id = argv[-1].removeprefix("--jobs=")
        old = "1 COMPLETED 0:0 1000 1000 2000 1000 16:40 9000000000 9000000000 1M 1M mem=9G 60 n9 old /old"
        # A job's row without its step's would be passed over, whatever its age.
        rows = f"{id} {old}\n{id}.batch {old}\n".replace(" ", SEPARATOR)
        return real() if len(slurm.calls("sacct")) > 1 else (0, rows, "")

    slurm.wrap("sacct", answer)
    call = cluster.submit(hog, 5)
    call.result()
    assert call.job.wait().stats.max_rss == 5 << 20
    assert len(slurm.calls("sacct")) > 1


@pytest.mark.parametrize("workers", [None, 1])
def test_a_result_that_becomes_visible_late_is_waited_for(cluster, slurm, stage, workers):
    slurm.journal_delay = 40
    run = cluster.map(stage.count, [7], workers=workers, poll_interval=1).submitted()
    eventually(lambda: run.jobs[0].slurm_state == "COMPLETED")
    with pytest.raises(TimeoutError):
        run.wait(timeout=20)
    assert (run.result(), stage.counts(1), len(run.jobs)) == ([7], [1], 1)


def test_a_dead_workers_records_are_found_although_a_stale_listing_hides_them(cluster, stage, monkeypatch):
    async def list_nothing(*_):
        stage.enter("listed")

    monkeypatch.setattr(JournalReader, "_list", list_nothing)
    run = cluster.map(lambda x: work.die() if stage.count(x) == 2 else x, range(4), workers=1, chunksize=4)
    assert [type(item) for item in run.result(return_exceptions=True)] == [int, int, slurmfun.CrashError, int]
    assert stage.counts(4) == [1, 1, 1, 1]
    assert stage.runs("listed")


@pytest.mark.parametrize("damage", ["cut", "zeroed"])
def test_a_torn_journal_means_not_yet_and_then_an_error(world, cluster, stage, damage):
    with world.script():
        cluster.map(lambda x: stage.hold("x" * 9000), range(2), fs_timeout="6s")
    stage.open()
    world.until_queue_is_empty()
    journals = sorted(world.workdir.glob("lambda-*/journals/0/*"))
    whole = journals[0].read_bytes()
    for journal in journals:
        journal.write_bytes(journal.read_bytes()[:4000] + b"\0" * 6000 * (damage == "zeroed"))
    run = cluster.attach("lambda")
    assert [call.done() for call in run.calls] == [False, False]
    journals[0].write_bytes(whole)
    healed, lost = run.result(return_exceptions=True)
    assert (healed, type(lost)) == ("x" * 9000, slurmfun.CrashError)
    assert run.resubmit().result() == ["x" * 9000] * 2
    assert stage.counts(2) == [1, 2]


@pytest.mark.parametrize("workers", [None, 2])
def test_a_work_directory_that_the_nodes_cannot_see(cluster, slurm, workers):
    def hide(argv, real):
        argv[:] = [word.replace("--output=", "--output=/absent") for word in argv]
        return real()

    slurm.wrap("sbatch", hide)
    errors = cluster.map(abs, range(2), workers=workers).result(return_exceptions=True)
    found = [(type(error), "can the nodes see" in str(error), "FAILED" in str(error)) for error in errors]
    assert found == [(slurmfun.SetupError, True, True)] * 2


def test_a_value_is_kept_when_slurm_says_out_of_memory_afterwards(cluster, slurm, caplog):
    slurm.reword("squeue", "COMPLETED", "OUT_OF_MEMORY")
    call = cluster.options(retries=slurmfun.Retry(1, mem=2)).submit(work.square, 3)
    assert call.result() == 9
    eventually(lambda: "is kept, but Slurm says that it ran out of memory" in caplog.text)
    assert (call.state, call.job.slurm_state, len(call.attempts)) == (State.finished, "OUT_OF_MEMORY", 1)


@pytest.mark.parametrize("fault", ["gone", "unreadable"])
def test_cancel_reaches_slurm_whatever_has_become_of_the_run_directory(cluster, slurm, stage, fault):
    run = cluster.map(stage.hold, [1])
    eventually(lambda: run.state == State.running)
    (run.path / "ledger").rename(run.path / "moved")
    if fault == "unreadable":
        (run.path / "ledger").symlink_to("ledger")
    run.cancel()
    eventually(lambda: not slurm.queued(run))
    assert slurm.job(run.jobs[0]).state == "CANCELLED"
