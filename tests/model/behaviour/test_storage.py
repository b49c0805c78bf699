"""Files that are late, lost or damaged, and a directory that turns read-only."""

import asyncio
import errno
import os
import shutil
import time

import pytest
import work
from world import eventually, with_and_without_ssh

import slurmfun
from slurmfun import State
from slurmfun._run.directory import RunDirectory

both_modes = pytest.mark.parametrize("workers", [None, 1])


def finish_elsewhere(world, cluster, stage, calls=2, **options):
    """Another process, with a mirror of its own, runs the map to its end. This one knows only what is on the disk."""
    with world.script(HOME=str(world.folder)):
        run = cluster.map(lambda x: stage.count(f"value {x};"), range(calls), name="done", **options)
        run.wait().stats()
        return world.workdir / run.id


def journal_with(root, text):
    [journal] = [path for path in root.glob("journals/*/*") if text in path.read_bytes()]
    return journal


@with_and_without_ssh
@both_modes
def test_a_journal_that_is_late_is_waited_for(world, cluster, stage, workers):
    journal = journal_with(finish_elsewhere(world, cluster, stage, workers=workers), b"value 1;")
    hidden = journal.rename(world.folder / "hidden")
    run = cluster.attach("done")
    for wait in (run.result, run.calls[1].result):
        with pytest.raises(slurmfun.WaitTimeoutError, match="cannot be read yet"):
            wait(timeout=0.1)
    hidden.rename(journal)
    assert (run.result(), stage.counts(2)) == (["value 0;", "value 1;"], [1, 1])


@with_and_without_ssh
@pytest.mark.parametrize("damage", ["deleted", "flipped"])
def test_a_lost_result_fails_its_call_alone_and_can_be_resubmitted(world, cluster, stage, damage):
    workers = 1 if damage == "flipped" else None
    root = finish_elsewhere(world, cluster, stage, 3, workers=workers, chunksize=workers and 3, fs_timeout="1s")
    journal = journal_with(root, b"value 1;")
    journal.write_bytes(journal.read_bytes().replace(b"value 1;", b"value 7;"))
    if damage == "deleted":
        journal.unlink()
    run = cluster.attach("done")
    first, lost, last = run.result(return_exceptions=True)
    assert (first, type(lost), last) == ("value 0;", slurmfun.CrashError, "value 2;")
    assert f"{journal} is missing or damaged" in str(lost)
    with world.script():
        assert len(cluster.attach("done").failed) == 1
    assert (run.resubmit().result(), stage.counts(3)) == (["value 0;", "value 1;", "value 2;"], [1, 2, 1])


def test_a_result_that_comes_back_after_it_was_given_up_is_not_lost(world, cluster, stage):
    journal = journal_with(finish_elsewhere(world, cluster, stage, fs_timeout="1s"), b"value 1;")
    hidden = journal.rename(world.folder / "hidden")
    with pytest.raises(slurmfun.CrashError, match="missing or damaged"):
        (run := cluster.attach("done")).result()
    hidden.rename(journal)
    with world.script():
        assert cluster.attach("done").resubmit().result() == ["value 0;", "value 1;"]
    assert stage.counts(2) == [1, 1]
    assert cluster.attach("done").result() == run.result() == ["value 0;", "value 1;"]


def test_each_late_journal_gets_its_own_wait(world, cluster, stage):
    root = finish_elsewhere(world, cluster, stage, fs_timeout="2s")
    run = cluster.attach("done")
    for index in (0, 1, 0):
        hidden = (journal := journal_with(root, b"value %d;" % index)).rename(world.folder / "hidden")
        with pytest.raises(slurmfun.WaitTimeoutError):
            run.calls[index].result(timeout=0)
        hidden.rename(journal)
        assert run.calls[index].result() == f"value {index};"
        world.sleep(1.1)  # The three delays together span more than `fs_timeout`.


def test_a_second_outage_gets_a_new_wait(world, cluster, stage):
    journals = finish_elsewhere(world, cluster, stage, fs_timeout="1s") / "journals"
    run = cluster.attach("done")
    for index in (0, 1):
        hidden = journals.rename(world.folder / "hidden")
        with pytest.raises(slurmfun.WaitTimeoutError):
            run.calls[index].result(timeout=0)
        hidden.rename(journals)
        assert run.calls[index].result() == f"value {index};"
        world.sleep(1.1)


def test_intact_records_after_a_damaged_one_do_not_prolong_the_wait(cluster):
    run = cluster.map(lambda x: f"value {x};" if x < 2 else 1 / 0, range(3), workers=1, chunksize=1, fs_timeout="1s")
    run.wait().stats()
    journal = journal_with(run.path, b"value 1;")
    journal.write_bytes(journal.read_bytes().replace(b"value 1;", b"value 7;"))
    results = run.result(timeout=60, return_exceptions=True)
    assert list(map(type, results)) == [str, slurmfun.CrashError, ZeroDivisionError]


def test_a_damaged_large_value_and_a_lost_exception_are_named(cluster):
    run = cluster.map(lambda x: b"large" * (1 << 20) if x else 1 / 0, range(2), fs_timeout="1s").wait()
    run.stats()
    journal_with(run.path, b"ZeroDivisionError").unlink()
    with open(journal_with(run.path, b"large"), "r+b") as file:
        file.seek(1 << 20)
        file.write(b"?")
    raised, lost = run.result(return_exceptions=True)
    assert (type(raised), str(raised)) == (slurmfun.RemoteError, "ZeroDivisionError: division by zero")
    assert (type(lost), "missing or damaged" in str(lost)) == (slurmfun.CrashError, True)


@pytest.mark.parametrize("number", [0, 1])
@pytest.mark.parametrize("damage", ["missing", "repeated", "cut", "altered"])
def test_a_damaged_ledger_is_named(cluster, tmp_path, number, damage):
    run = cluster.map(abs, [-7], name="gap").wait()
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
        cluster.options(workdir=tmp_path / "copy").attach("gap")
    assert entry.exists() == (damage != "missing")


@pytest.mark.parametrize("pattern", ["journals/*/*", "ledger/000001.json", "manifest.json"])
def test_what_is_damaged_in_a_mirror_is_copied_again(world, pattern):
    with world.script(), world.new_cluster("host") as remote:
        mirror = remote.map(lambda x: "value payload", [0], name="payload").wait().path
    [file] = mirror.glob(pattern)
    whole = file.read_bytes()
    file.write_bytes(whole.replace(b"payload", b"pailoud").replace(b"[0, 1]", b"[0, 0]"))
    assert file.read_bytes() != whole
    with world.script(), world.new_cluster("host") as remote:
        run = remote.attach(mirror.name)
        assert (run.name, run.result()) == ("payload", ["value payload"])
    assert file.read_bytes() == whole


def test_clean_removes_what_a_killed_process_has_left_once_it_is_old(world, cluster, cli, monkeypatch):
    async def write_and_die(*arguments):
        await write(*arguments)
        world.clock.process.kill()
        await asyncio.Future()

    write = RunDirectory.write
    with monkeypatch.context() as patch:
        patch.setattr(RunDirectory, "write", write_and_die)
        for _ in range(2):
            with world.new_process() as process:
                cluster.map(len, ["left behind"]).wait()
            assert not process.is_alive
    old, young = world.workdir.glob(".draft-*")
    for draft, age in (old, 86400), (young, 10):
        for path in (draft, *draft.rglob("*")):
            os.utime(path, (0, time.time() - age))
    assert f"{old} was left" in cli("clean", "--older-than=1s", "--dry-run")
    assert "0 runs and 1 leftover folder" in cli("clean", "--older-than=1s", "--yes")
    assert (old.exists(), (young / "arguments").exists()) == (False, True)


@pytest.mark.parametrize("lasts", [False, True])
def test_a_read_only_directory_delays_submissions_for_fs_timeout(world, cluster, stage, caplog, lasts):
    def refuse_to_write(process, request, arguments):
        if request in ("write", "create", "replace"):
            raise OSError(errno.EROFS, "Read-only file system")

    def crash_once(x):
        return x if stage.wait(stage.enter()) > 1 else work.die()

    with world.script():
        cluster.map(crash_once, [7], name="retried", retries=1, fs_timeout="20s" if lasts else "10m")
    eventually(lambda: stage.runs(0))
    world.before_disk.append(refuse_to_write)
    run = cluster.attach("retried")
    stage.open()
    eventually(lambda: "Read-only file system" in caplog.text)
    if lasts:
        with pytest.raises(slurmfun.SubmitError, match=r"cannot write to the run directory.*Read-only"):
            run.result()
        with pytest.raises(slurmfun.SubmitError, match="Read-only"):
            run.resubmit().wait()
    else:
        eventually(lambda: run.state == State.queued)
        world.sleep(120)
        assert (run.state, len(run.jobs)) == (State.queued, 1)
    world.before_disk.clear()
    assert (run.resubmit().result(), stage.counts(1)) == ([7], [2])
