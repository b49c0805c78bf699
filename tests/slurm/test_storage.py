"""Files that are late, lost or damaged, and file systems that hang, fill up or turn read-only."""

import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import work
from support import eventually, locally, on_login_node, over_ssh

import slurmfun
from slurmfun import State

both_modes = pytest.mark.parametrize("workers", [None, 1])


def finish_elsewhere(scripts, place, stage, calls=2, **options):
    """Another process runs the map to its end, so that this one knows only what is on the disk."""
    code = f"""
        stage = work.Stage({str(stage.path)!r})
        cluster.map(lambda x: stage.count(f"value {{x}};"), range({calls}), name="done", **{options!r}).wait().stats()
    """
    scripts.run(code, place=place, env={"HOME": str(stage.path)})
    [root] = place.workdir.glob("done-*")
    return root


def journal_with(root, text):
    [journal] = [path for path in root.glob("journals/*/*") if text in path.read_bytes()]
    return journal


@both_modes
def test_a_finished_run_opens_without_its_journals(place, scripts, stage, workers):
    code = f"cluster.map(work.fail_on_odd, [0, 2, 4], name='done', workers={workers}).wait().stats()"
    scripts.run(code, place=place, env={"HOME": str(stage.path)})
    [root] = place.workdir.glob("done-*")
    shutil.rmtree(root / "journals")
    for run in (place.cluster.runs()[0], place.cluster.attach("done")):
        assert (run.state, [call.elapsed is not None for call in run.calls]) == (State.finished, [True] * 3)
        assert (run.jobs[0].stats.max_rss > 0, sum(row["calls_run"] for row in run.stats().rows())) == (True, 3)


@on_login_node
def test_results_are_recorded_even_if_the_script_exits_before_its_jobs(place, scripts):
    code = """
        import threading
        linger = lambda x: threading.Thread(target=time.sleep, args=[100]).start() or x
        assert cluster.map(linger, [7], name="brief").result() == [7]
    """
    scripts.run(code, place=place)
    [root] = place.workdir.glob("brief-*")
    shutil.rmtree(root / "journals")
    [run] = place.cluster.runs()
    assert (run.state, place.slurm.queued(run)) == (State.finished, [run.jobs[0].id])
    run.jobs[0].cancel()


@both_modes
def test_a_journal_that_is_late_is_waited_for(place, scripts, stage, workers):
    journal = journal_with(finish_elsewhere(scripts, place, stage, workers=workers), b"value 1;")
    hidden = journal.rename(stage.path / "hidden")
    run = place.cluster.attach("done")
    for wait in (run.result, run.calls[1].result):
        with pytest.raises(slurmfun.WaitTimeoutError, match="cannot be read yet"):
            wait(timeout=0.1)
    hidden.rename(journal)
    assert (run.result(), stage.counts(2)) == (["value 0;", "value 1;"], [1, 1])


@pytest.mark.parametrize("damage", ["deleted", "flipped"])
def test_a_lost_result_fails_its_call_alone_and_can_be_resubmitted(place, scripts, stage, damage):
    workers = 1 if damage == "flipped" else None
    root = finish_elsewhere(scripts, place, stage, 3, workers=workers, chunksize=workers and 3, fs_timeout="1s")
    journal = journal_with(root, b"value 1;")
    journal.write_bytes(journal.read_bytes().replace(b"value 1;", b"value 7;"))
    if damage == "deleted":
        journal.unlink()
    run = place.cluster.attach("done")
    first, lost, last = run.result(return_exceptions=True)
    assert (first, type(lost), last) == ("value 0;", slurmfun.CrashError, "value 2;")
    assert f"{journal} is missing or damaged" in str(lost)
    assert scripts.run("print(len(cluster.attach('done').failed))", place=place).stdout == "1\n"
    assert (run.resubmit().result(), stage.counts(3)) == (["value 0;", "value 1;", "value 2;"], [1, 2, 1])


@locally
def test_a_result_that_comes_back_after_it_was_given_up_is_not_lost(place, scripts, stage):
    journal = journal_with(finish_elsewhere(scripts, place, stage, fs_timeout="1s"), b"value 1;")
    hidden = journal.rename(stage.path / "hidden")
    with pytest.raises(slurmfun.CrashError, match="missing or damaged"):
        (run := place.cluster.attach("done")).result()
    hidden.rename(journal)
    done = scripts.run("print(cluster.attach('done').resubmit().result())", place=place)
    assert (done.stdout, stage.counts(2)) == ("['value 0;', 'value 1;']\n", [1, 1])
    assert place.cluster.attach("done").result() == run.result() == ["value 0;", "value 1;"]


@locally
def test_each_late_journal_gets_its_own_wait(place, scripts, stage):
    root = finish_elsewhere(scripts, place, stage, fs_timeout="2s")
    run = place.cluster.attach("done")
    for index in (0, 1, 0):
        hidden = (journal := journal_with(root, b"value %d;" % index)).rename(stage.path / "hidden")
        with pytest.raises(slurmfun.WaitTimeoutError):
            run.calls[index].result(timeout=0)
        hidden.rename(journal)
        assert run.calls[index].result() == f"value {index};"
        time.sleep(1.1)  # The three delays together span more than `fs_timeout`.


@locally
def test_a_second_outage_gets_a_new_wait(place, scripts, stage):
    journals = finish_elsewhere(scripts, place, stage, fs_timeout="1s") / "journals"
    run = place.cluster.attach("done")
    for index in (0, 1):
        hidden = journals.rename(stage.path / "hidden")
        with pytest.raises(slurmfun.WaitTimeoutError):
            run.calls[index].result(timeout=0)
        hidden.rename(journals)
        assert run.calls[index].result() == f"value {index};"
        time.sleep(1.1)


@locally
def test_intact_records_after_a_damaged_one_do_not_prolong_the_wait(cluster):
    run = cluster.map(lambda x: f"value {x};" if x < 2 else 1 / 0, range(3), workers=1, chunksize=1, fs_timeout="1s")
    run.wait().stats()
    journal = journal_with(run.path, b"value 1;")
    journal.write_bytes(journal.read_bytes().replace(b"value 1;", b"value 7;"))
    results = run.result(timeout=60, return_exceptions=True)
    assert list(map(type, results)) == [str, slurmfun.CrashError, ZeroDivisionError]


@locally
def test_a_damaged_large_value_and_a_lost_exception_are_named(place):
    run = place.cluster.map(lambda x: b"large" * (1 << 20) if x else 1 / 0, range(2), fs_timeout="1s").wait()
    run.stats()
    journal_with(run.path, b"ZeroDivisionError").unlink()
    with open(journal_with(run.path, b"large"), "r+b") as file:
        file.seek(1 << 20)
        file.write(b"?")
    raised, lost = run.result(return_exceptions=True)
    assert (type(raised), str(raised)) == (slurmfun.RemoteError, "ZeroDivisionError: division by zero")
    assert (type(lost), "missing or damaged" in str(lost)) == (slurmfun.CrashError, True)


@locally
@pytest.mark.parametrize("number", [0, 1])
@pytest.mark.parametrize("damage", ["missing", "repeated", "cut", "altered"])
def test_a_damaged_ledger_is_named(place, tmp_path, number, damage):
    run = place.cluster.map(abs, [-7], name="gap").wait()
    run.stats()
    entry = shutil.copytree(run.path, tmp_path / "copy" / run.id, symlinks=True) / f"ledger/{number:06}.json"
    data = entry.read_bytes()
    entry.write_bytes(
        {
            "repeated": entry.with_name(f"{number + 1:06}.json").read_bytes(),
            "altered": data.replace(b'"calls": [0, 1]', b'"calls": [0, 0]'),
        }.get(damage, data[: len(data) // 2])
    )
    assert entry.read_bytes() != data
    if damage == "missing":
        entry.unlink()
    with pytest.raises(slurmfun.SlurmfunError, match=f"ledger.*{entry}"):
        place.cluster.options(workdir=tmp_path / "copy").attach("gap")
    assert entry.exists() == (damage != "missing")


@over_ssh
@pytest.mark.parametrize("pattern", ["journals/*/*", "ledger/000001.json", "manifest.json", "editions/0/classes"])
def test_what_is_damaged_in_a_mirror_is_copied_again(place, scripts, pattern):
    code = """
        class Label:
            text = "class payload"
        with cluster:
            print((run := cluster.map(lambda x: (Label(), "value payload"), [0], name="payload").wait()).path)
    """
    mirror = scripts.run(code, place=place).stdout.strip()
    [file] = (place.workdir / mirror).glob(pattern)
    whole = file.read_bytes()
    file.write_bytes(whole.replace(b"payload", b"pailoud").replace(b"[0, 1]", b"[0, 0]"))
    assert file.read_bytes() != whole
    code = f"""
        with cluster:
            [(label, value)] = (run := cluster.attach({os.path.basename(mirror)!r})).result()
            print(run.name, label.text, value)
    """
    assert scripts.run(code, place=place).stdout == "payload class payload value payload\n"
    assert file.read_bytes() == whole


@locally
@pytest.mark.parametrize("damage", ["emptied", "halved", "flipped"])
def test_a_damaged_archive_is_replaced(place, damage):
    cluster = place.cluster.options(python=[sys.executable, "-S"])  # This Python has no slurmfun of its own.
    assert cluster.submit(abs, -1).result() == 1
    [archive] = (place.workdir / ".packages").iterdir()
    whole = archive.read_bytes()
    flipped = whole.replace(b"_worker/main", b"_worker/mein")
    archive.write_bytes({"emptied": b"", "halved": whole[: len(whole) // 2], "flipped": flipped}[damage])
    assert cluster.submit(abs, -2).result() == 2


@locally
def test_clean_removes_what_a_killed_process_has_left_once_it_is_old(place, cli, scripts):
    code = """
        from slurmfun._run.directory import RunDirectory
        write = RunDirectory.write
        async def write_and_die(*arguments): os.kill(await write(*arguments) or os.getpid(), 9)
        RunDirectory.write = write_and_die
        cluster.map(len, ["left behind"]).wait()
    """
    assert [scripts.start(code, place=place).wait() for _ in range(2)] == [-signal.SIGKILL] * 2
    old, young = place.workdir.glob(".draft-*")
    for path in (old, *old.rglob("*")):
        os.utime(path, (0, time.time() - 86400))
    assert f"{old} was left" in cli("clean", "--older-than=1s", "--dry-run")
    assert "0 runs and 1 leftover folder" in cli("clean", "--older-than=1s", "--yes")
    assert (old.exists(), (young / "arguments").exists()) == (False, True)


@pytest.fixture
def second_view(place, mount):
    """The work directory through a mount that only the driver uses. Its jobs are started through the real path."""
    place.workdir.mkdir()
    return lambda *command: mount("view", *command, place.workdir)


@on_login_node
def test_a_worker_is_not_judged_by_a_cached_view_of_its_journal(place, scripts, stage, second_view):
    view = second_view("/usr/bin/bindfs", "-o", "attr_timeout=100,entry_timeout=100")
    code = f"""
        stage = work.Stage({str(stage.path)!r})
        step = lambda x: stage.hold(x) if x == 0 else work.die() if stage.count(x) == 3 else x
        cluster.map(step, range(4), name="stale", workers=1, chunksize=4)
    """
    scripts.run(code, place=place)
    eventually(lambda: stage.runs(0))
    run = place.cluster.options(workdir=view).attach("stale")
    assert run.calls[0].state == State.running
    stage.open()
    assert ([call.index for call in run.wait().failed], stage.counts(4)) == ([3], [1] * 4)


@on_login_node
@pytest.mark.parametrize("lasts", [False, True])
def test_a_read_only_directory_delays_submissions_for_fs_timeout(place, scripts, stage, second_view, caplog, lasts):
    view = second_view("/usr/bin/mount", "--bind")
    code = f"""
        stage = work.Stage({str(stage.path)!r})
        crash_once = lambda x: x if stage.wait(stage.enter()) > 1 else work.die()
        cluster.map(crash_once, [7], name="retried", retries=1, fs_timeout={"2s" if lasts else "10m"!r})
    """
    scripts.run(code, place=place)
    eventually(lambda: stage.runs(0))
    place.slurm("mount", "-o", "remount,bind,ro", view)
    run = place.cluster.options(workdir=view).attach("retried")
    stage.open()
    eventually(lambda: "Read-only file system" in caplog.text)
    if lasts:
        with pytest.raises(slurmfun.SubmitError, match=r"cannot write to the run directory.*Read-only"):
            run.result()
        with pytest.raises(slurmfun.SubmitError, match="Read-only"):
            run.resubmit().wait()
    else:
        eventually(lambda: run.state == State.queued)
        assert len(run.jobs) == 1
    place.slurm("mount", "-o", "remount,bind,rw", view)
    assert (run.resubmit().result(), stage.counts(1)) == ([7], [2])


@locally
def test_a_run_ends_when_the_inodes_are_used_up(place, mount):
    disk = mount("small", "/usr/bin/mount", "-t", "tmpfs", "-o", "nr_inodes=300", "tmpfs")

    def use_them_up(x):
        for number in range(300):
            try:
                (disk / str(number)).touch()
            except OSError:
                work.die()

    run = place.cluster.map(use_them_up, range(3), workers=1, chunksize=3, workdir=disk / "runs", fs_timeout="1s")
    assert ["No space left" in str(error) for error in run.result(return_exceptions=True)] == [True] * 3


@on_login_node
def test_a_cancellation_reaches_slurm_while_the_file_system_hangs(place, scripts, stage, tmp_path):
    scripts.run(f"cluster.map(work.Stage({str(stage.path)!r}).hold, range(2), name='hung')", place=place)
    eventually(lambda: stage.counts(2) == [1, 1])
    (view := tmp_path / "view").mkdir()
    bindfs = subprocess.Popen(["/usr/bin/bindfs", "-f", place.workdir, view])
    try:
        eventually(view.is_mount)
        run = place.cluster.options(workdir=view).attach("hung")
        entries = sorted((place.workdir / run.id).glob("ledger/*.json"))
        bindfs.send_signal(signal.SIGSTOP)
        run.calls[1].cancel()
        eventually(lambda: place.slurm.queued(run) == [run.jobs[0].id])
        assert sorted((place.workdir / run.id).glob("ledger/*.json")) == entries
        bindfs.send_signal(signal.SIGCONT)
        stage.open()
        assert [call.state for call in run.wait().calls] == [State.finished, State.cancelled]
        run.stats()
    finally:
        bindfs.send_signal(signal.SIGCONT)
        subprocess.run(["/usr/bin/umount", "--lazy", view], check=True)
        bindfs.terminate()
        bindfs.wait()
