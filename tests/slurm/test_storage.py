"""Real file systems that are stale, hang, fill up or turn read-only, and damage that only a real process meets."""

import os
import shutil
import signal
import subprocess
import sys

import pytest
import work
from support import eventually, locally, on_login_node, over_ssh

from slurmfun import State

both_modes = pytest.mark.parametrize("workers", [None, 1])


@locally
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


@over_ssh
def test_classes_that_are_damaged_in_a_mirror_are_copied_again(place, scripts):
    code = """
        class Label:
            text = "class payload"
        with cluster:
            print((run := cluster.map(lambda x: (Label(), "value payload"), [0], name="payload").wait()).path)
    """
    mirror = scripts.run(code, place=place).stdout.strip()
    file = place.workdir / mirror / "editions/0/classes"
    whole = file.read_bytes()
    file.write_bytes(whole.replace(b"payload", b"pailoud"))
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
def test_a_damaged_archive_is_replaced(place, damage, cluster):
    cluster = place.cluster.options(python=[sys.executable, "-S"])  # This Python has no slurmfun of its own.
    assert cluster.submit(abs, -1).result() == 1
    [archive] = (place.workdir / ".packages").iterdir()
    whole = archive.read_bytes()
    flipped = whole.replace(b"_worker/main", b"_worker/mein")
    archive.write_bytes({"emptied": b"", "halved": whole[: len(whole) // 2], "flipped": flipped}[damage])
    assert cluster.submit(abs, -2).result() == 2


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
def test_a_read_only_directory_delays_a_retry(place, scripts, stage, second_view, caplog):
    view = second_view("/usr/bin/mount", "--bind")
    code = f"""
        stage = work.Stage({str(stage.path)!r})
        crash_once = lambda x: x if stage.wait(stage.enter()) > 1 else work.die()
        cluster.map(crash_once, [7], name="retried", retries=1)
    """
    scripts.run(code, place=place)
    eventually(lambda: stage.runs(0))
    place.slurm("mount", "-o", "remount,bind,ro", view)
    run = place.cluster.options(workdir=view).attach("retried")
    stage.open()
    eventually(lambda: "Read-only file system" in caplog.text)
    assert len(run.jobs) == 1
    place.slurm("mount", "-o", "remount,bind,rw", view)
    assert (run.result(), stage.counts(1)) == ([7], [2])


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
