"""What a real site does to a run: outages, wrappers, odd environments and bad file systems."""

import logging
import os
import shutil
import subprocess
import time

import pytest
import work
from support import eventually, on_login_node, on_slurm

import slurmfun
from slurmfun import State


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


def test_outages_of_the_controller_and_of_accounting_are_known_by_slurms_words(own_slurm, caplog, wrap):
    slurm = own_slurm("MessageTimeout=2")
    wrap("sbatch")
    run = slurmfun.map(lambda x: (time.sleep(2), work.die()), [0], hold=True, poll_interval=0.5).submitted()
    slurm.daemon("stop", "slurmctld")
    late = slurmfun.map(work.square, [3])
    eventually(lambda: "stale" in caplog.text and len(wrap.calls("sbatch")) > 2)
    assert run.state == State.queued
    slurm.daemon("start", "slurmctld")
    slurm.daemon("stop", "slurmdbd")
    slurm("scontrol", "release", run.jobs[0].id)
    assert "SIGKILL" in str(run.calls[0].exception())
    assert (late.result(), len(late.jobs)) == ([9], 1)
    eventually(lambda: any("accounting" in words for words in warnings(caplog)))


def test_a_site_without_accounting_has_the_workers_figures(own_slurm, caplog):
    own_slurm(accounting=False)
    caplog.set_level(logging.INFO)
    [row] = slurmfun.map(work.hog, [50], [1], gres="gpu:2", poll_interval=0.5).wait().stats().rows()
    assert row["max_rss"] > 50 << 20
    assert (row["gpus"], row["gpu_hours"], row["gpu_mem"]) == (2, pytest.approx(2 * row["elapsed"] / 3600), None)
    assert (caplog.text.count("no accounting"), warnings(caplog)) == (1, [])


@on_login_node
def test_a_command_that_hangs_meets_its_deadline(cluster, wrap, monkeypatch):
    monkeypatch.setenv("SLURMFUN_COMMAND_TIMEOUT", "3")
    wrap("squeue", "[ $call = 1 ] && exec sleep 600")
    assert "SIGKILL" in str(cluster.submit(work.die).exception())
    assert len(wrap.calls("squeue")) > 1


@on_login_node
def test_queries_go_to_the_cluster_that_took_the_job(cluster, wrap):
    wrap("sbatch", 'echo "$($real --hold "$@");elsewhere"; exit')
    for command in ("squeue", "scancel", "scontrol"):
        wrap(command, 'set -- "${@/#--clusters=elsewhere/--clusters=test}"')
    run = cluster.map(abs, [1]).submitted()
    eventually(lambda: run.jobs[0].reason == "JobHeldUser")
    run.cancel()
    assert run.jobs[0].wait().state == State.cancelled
    for calls in (wrap.calls("squeue")[-2:], wrap.calls("scancel")):
        assert {"--clusters=elsewhere" in call for call in calls} == {True}


@on_login_node
def test_the_users_slurm_variables_change_nothing(place, stage, monkeypatch):
    variables = {
        "SQUEUE_STATES": "CD",
        "SQUEUE_NAMES": "other",
        "SQUEUE_FORMAT": "%u",
        "SQUEUE_PARTITION": "short",
        "SACCT_FORMAT": "User",
        "SCANCEL_INTERACTIVE": "1",
        "SCANCEL_STATE": "SUSPENDED",
        "SBATCH_WAIT": "1",
        "SLURM_TIME_FORMAT": "relative",
        "SBATCH_OUTPUT": "/dev/null",
        "SBATCH_ERROR": "/dev/null",
        "SBATCH_ARRAY_INX": "5-9",
        "SBATCH_EXPORT": "NONE",
        "SLURM_RESTART_COUNT": "3",
        "SBATCH_PARTITION": "short",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    run = place.cluster.map(lambda x: stage.hold(x) if x else os.environ["SLURM_JOB_PARTITION"], range(2))
    assert run.calls[0].result() == "short"
    assert run.jobs[0].wait().stats.queue_wait.total_seconds() < 3600
    eventually(lambda: run.jobs[1].slurm_state == "RUNNING")
    run.cancel()
    assert run.jobs[1].wait().state == State.cancelled
    assert "CANCELLED" in run.jobs[1].log()


@on_slurm
def test_map_works_from_inside_a_job(place):
    def outer(workdir):
        inner = slurmfun.Cluster(workdir=workdir, mem="200M", ntasks=2, launch="srun", poll_interval=1)
        call = inner.submit(lambda: (slurmfun.current().rank, work.square(3)))
        import tenacity  # noqa: F401  (What a nested map needs when Slurm falters travels too.)

        return call.by_rank(), call.job.id != slurmfun.current().job_id

    call = place.cluster.options(mem_per_cpu="300M", cpus=2).submit(outer, str(place.workdir))
    assert call.result() == ([(0, 9), (1, 9)], True)


@on_login_node
def test_a_result_that_becomes_visible_late_is_waited_for(place, mount, scripts, stage, tmp_path):
    """The driver sees the run through a cache that remembers missing files, as an NFS client does."""
    place.workdir.mkdir()
    timeouts = "attr_timeout=8,entry_timeout=8,negative_timeout=600"
    stale = mount("stale", "/usr/bin/bindfs", "-o", timeouts, place.workdir)
    scripts.run(f"cluster.map(work.Stage({str(stage.path)!r}).count, [7], hold=True)", place=place)
    run = place.cluster.options(workdir=stale).attach("count")
    job = run.jobs[0]
    journal = f"{run.id}/journals/0/{job.id}.0.0"
    assert not (stale / journal).exists()
    place.slurm("scontrol", "release", job.id)
    eventually(lambda: job.slurm_state == "COMPLETED")
    with pytest.raises(TimeoutError):
        run.wait(timeout=2)
    assert ((place.workdir / journal).exists(), (stale / journal).exists()) == (True, False)
    # This empties the cache. FUSE refuses it through the newer system calls that mount would use.
    remount = ["/usr/bin/mount", "--internal-only", "-o", "remount", stale]
    subprocess.run(remount, check=True, env={"LIBMOUNT_FORCE_MOUNT2": "always"})
    assert (run.result(), stage.counts(1), len(run.jobs)) == ([7], [1], 1)


@on_slurm
def test_a_full_disk_is_named_and_nothing_is_lost(place, mount, stage):
    disk = mount("small", "/usr/bin/mount", "-t", "tmpfs", "-o", "size=6m", "tmpfs")
    cluster = place.cluster.options(workdir=disk, fs_timeout="2s")
    with pytest.raises(slurmfun.SubmitError, match="No space left"):
        cluster.submit(len, bytes(8 << 20)).result()
    assert os.listdir(disk) == [".packages"]

    run = cluster.map(lambda x: bytes(stage.hold(x)) if x else x, [0, 100_000])
    run.submitted().jobs[0].wait()
    eventually(lambda: stage.runs(1))
    with pytest.raises(OSError, match="No space left"):
        (disk / "filler").write_bytes(bytes(8 << 20))
    stage.open()
    fine, unstored = run.result(return_exceptions=True)
    assert (fine, type(unstored), "disk full" in str(unstored)) == (0, slurmfun.CrashError, True)
    (disk / "filler").unlink()
    assert run.resubmit().result() == [0, bytes(100_000)]
    assert place.new_cluster().options(workdir=disk).runs()[0].state == State.finished


@on_login_node
def test_a_worker_waits_for_a_full_disk_to_clear(place, mount, stage):
    disk = mount("small", "/usr/bin/mount", "-t", "tmpfs", "-o", "size=6m", "tmpfs")
    call = place.cluster.options(workdir=disk).submit(
        lambda: (stage.hold(0), stage.enter("returning"), bytes(100_000))[2]
    )
    eventually(lambda: stage.runs(0))
    with pytest.raises(OSError, match="No space left"):
        (disk / "filler").write_bytes(bytes(8 << 20))
    stage.open()
    eventually(lambda: stage.runs("returning"))
    with pytest.raises(TimeoutError):
        call.result(timeout=2)
    (disk / "filler").unlink()
    assert call.result() == bytes(100_000)


@on_login_node
def test_a_work_directory_that_the_nodes_cannot_see(place, scripts):
    place.workdir.mkdir()
    private = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs tmpfs {place.workdir} && exec "$@"', "sh"]
    code = "print(*map(repr, cluster.map(abs, range(2)).result(return_exceptions=True)), sep='\\n')"
    for line in (lines := scripts.run(code, place=place, prefix=private).stdout.splitlines()):
        assert line.startswith("SetupError")
        assert "can the nodes see" in line
        assert "FAILED" in line
    assert len(lines) == 2


def test_logs_that_are_missing_huge_or_not_text(cluster, caplog):
    def write_log(kind):
        if kind == "huge":
            os.truncate(1, 1 << 30)
            os.write(1, b"\nthe end\n")
        elif kind == "binary":
            os.write(1, b"caf\xe9 \x1b]0;title\x07 \x1b[31mred\n")
        else:
            os.unlink(os.readlink("/proc/self/fd/1"))
        work.die()

    run = cluster.map(write_log, ["huge", "binary", "missing"])
    huge, binary, missing = run.result(return_exceptions=True)
    assert all("SIGKILL" in str(error) for error in (huge, binary, missing))
    assert huge.log_tail.endswith("\nthe end\n")
    assert len(huge.log_tail) < 100_000
    assert huge.job.log(tail=1) == "the end\n"
    assert binary.job.log().startswith("caf\ufffd \x1b]0;title")
    assert (missing.log_tail, missing.job.log(), missing.job.log(tail=5)) == ("", "", "")
    eventually(lambda: "]0;title" in caplog.text)
    assert "]0;title" in "".join(binary.__notes__)
    assert "\x1b" not in caplog.text + "".join(binary.__notes__)


def test_user_text_stays_text(place, tmp_path):
    text = 'it\'s "é" 100%j $(touch planted) `touch planted`; |~| #SBATCH hetjob *'
    (there := tmp_path / text).mkdir()
    options = {
        "name": text,
        "workdir": there / "runs",
        "chdir": there,
        "comment": f"{text}\nmore",
        "env": {"TEXT": text},
    }
    run = place.cluster.map(
        lambda x: (x, os.environ["TEXT"], os.getcwd()) if x else work.die(), [f"{text}\n", ""], **options
    )
    assert run.calls[0].result() == (f"{text}\n", text, str(there))
    assert "SIGKILL" in str(run.calls[1].exception())
    assert place.new_cluster().options(workdir=there / "runs").attach(text).id == run.id
    assert list(tmp_path.rglob("planted")) == []
    if place.slurm:
        shown = place.slurm("squeue", "--noheader", "--states=all", "--format=%j,%k", f"--jobs={run.jobs[0].id}")
        assert shown == f"{text},{text}\nmore"


@on_login_node
def test_a_launcher_that_pipes_the_output(cluster):
    run = cluster.map(work.fail_on_odd, range(2), setup="exec > >(/usr/bin/cat) 2>&1")
    fine, failed = run.result(return_exceptions=True)
    assert (fine, "| ValueError: odd: 1" in failed.__notes__[0]) == (0, True)


def test_jobs_that_get_our_ids_after_the_controller_has_lost_its_state_are_left_alone(own_slurm, wrap, tmp_path):
    slurm = own_slurm("MessageTimeout=2")
    (script := tmp_path / "job.sh").write_text("#!/bin/sh\n")
    held = slurmfun.options(job_name="same", hold=True, poll_interval=0.5)
    cancelled, watched = (held.options(fs_timeout="1s").map(abs, [1]).submitted() for _ in range(2))
    job = held.sbatch(script).submitted()
    stage = slurmfun.map(abs, [1], after=job).submitted()
    ours = [cancelled.jobs[0], watched.jobs[0], job]
    eventually(lambda: {each.reason for each in ours} == {"JobHeldUser"})

    wrap("scancel")
    wrap("squeue", "exit 1")  # So the process learns of the loss only once the ids have been given out again.
    slurm.daemon("stop", "slurmctld")
    shutil.rmtree(slurm.directory / "state")
    (slurm.directory / "state").mkdir()
    slurm.daemon("start", "slurmctld")
    sbatch = "sbatch", "--parsable", "--hold", "--job-name=same", "--output=/dev/null"
    others = [slurm(*sbatch, "--array=0", script) + "_0" for _ in range(2)] + [slurm(*sbatch, script)]
    assert others == [each.id for each in ours]
    cancelled.cancel()
    job.cancel()
    wrap("squeue")

    assert isinstance(watched.calls[0].exception(), slurmfun.JobError)
    assert isinstance(stage.calls[0].exception(), slurmfun.DependencyError)
    assert (wrap.calls("scancel"), slurm("squeue", "--noheader", "--format=%T").split()) == ([], ["PENDING"] * 3)
