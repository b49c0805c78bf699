"""Ways in which real sites differ from a tidy cluster: their commands, their accounting and their file systems."""

import os
import re
import time

import pytest
import work
from support import eventually, locally, on_login_node

import slurmfun
from slurmfun import current

FAILED = "sbatch: error: Batch job submission failed:"


@on_login_node
def test_a_script_with_arguments_is_found_when_the_reply_is_lost(cluster, wrap, tmp_path):
    wrap(
        "sbatch", f"""$real "$@" >{tmp_path}/id; echo '{FAILED} Socket timed out on send/recv operation' >&2; exit 1"""
    )
    (script := tmp_path / "job.sh").write_text('#!/bin/sh\necho "$2"\n')
    job = cluster.sbatch(script, "one", "two words").wait()
    assert (job.id, job.log()) == ((tmp_path / "id").read_text().strip(), "two words\n")


@on_login_node
def test_only_the_variable_that_makes_sbatch_wait_is_dropped(cluster, monkeypatch):
    monkeypatch.setenv("SBATCH_WAIT", "1")
    monkeypatch.setenv("SBATCH_WAIT_ALL_NODES", "1")
    assert cluster.map(os.getenv, ["SBATCH_WAIT", "SBATCH_WAIT_ALL_NODES"]).result() == [None, "1"]


@on_login_node
@pytest.mark.parametrize("fault", ["a small MaxArraySize", "a wrapper that drops variables"])
def test_waiting_tasks_are_seen_whatever_the_login_node_has(place, wrap, tmp_path, fault):
    conf = (place.slurm.directory / "slurm.conf").read_text()
    (tmp_path / "slurm.conf").write_text(re.sub(r"MaxArraySize=\d+", "MaxArraySize=4", conf))
    wrap("squeue", f"export SLURM_CONF={tmp_path}/slurm.conf" if "Size" in fault else "unset SLURM_BITSTR_LEN")
    run = place.cluster.map(abs, range(90), hold=True).submitted()
    # The gaps make the list of the waiting tasks too long for squeue's usual limit.
    cancelled = [index for index in range(90) if index % 3 == 1]
    for index in cancelled:
        run.calls[index].cancel()
    asked = len(wrap.calls("squeue"))
    eventually(lambda: len(wrap.calls("squeue")) > asked + 6)
    waiting = [job for index, job in enumerate(run.jobs) if index not in cancelled]
    assert [(job.slurm_state, job.reason) for job in waiting] == [("PENDING", "JobHeldUser")] * 60


def test_a_reason_that_is_a_sentence_gets_its_warning(own_slurm, caplog):
    own_slurm("EnforcePartLimits=NO", "PartitionName=short Nodes=n[1-2] AllowQos=tight")
    with slurmfun.map(abs, [1], partition="short", poll_interval=1):
        eventually(lambda: re.search("can never start as submitted: .*QOS", caplog.text))


def advised_mib(report):
    return int(re.search(r'use mem="(\d+)M"', str(report))[1])


@on_login_node
def test_accounting_has_the_peak_of_memory_of_a_start_that_was_requeued(place, stage):
    def train(_):
        if current().attempt == 1:
            stage.hold(work.hog(300, 3))

    run = place.cluster.map(train, [0], mem="1G")
    eventually(lambda: stage.runs(0))
    place.slurm("scontrol", "requeue", run.jobs[0].id)
    report = run.wait().stats()
    assert (report.rows()[0]["max_rss"] > 300 << 20, 360 <= advised_mib(report) < 500) == (True, True)


@on_login_node
def test_advice_on_memory_does_not_count_cached_files(cluster, wrap):
    """With cgroup v2, MaxRSS grows to the limit in a job that reads files. Here the real answer is reworded."""
    wrap("sacct", r"""$real "$@" | awk -F'\037' -v OFS='\037' '/^[0-9_]+\.batch/ { $10 = "900M|" } 1'; exit""")

    def read(with_a_child):
        with open("/dev/zero", "rb") as file:
            for _ in range(600):
                file.read(1 << 20)
        return with_a_child and os.system("true")

    runs = [cluster.map(read, [flag], mem="900M") for flag in (False, True)]
    alone, parent = (run.wait().stats() for run in runs)
    assert (alone.rows()[0]["max_rss"], advised_mib(alone)) == (900 << 20, 100)
    assert (advised_mib(parent) > 900, "may include cached files" in str(parent)) == (True, True)


@locally
@pytest.mark.parametrize("workers", [None, 1])
@pytest.mark.parametrize("size", [10, 1 << 20])
def test_records_that_a_failed_fsync_has_dropped_are_written_again(place, scripts, workers, size):
    def like_nfs_with_a_full_disk(x):
        def fsync(file):
            os.fsync = real
            os.ftruncate(file, 0)
            raise OSError(122, "Disk quota exceeded")

        real, os.fsync = os.fsync, fsync
        return b"x" * size

    run = place.cluster.map(like_nfs_with_a_full_disk, [0], workers=workers).submitted()
    assert run.jobs[0].wait().state == "finished"
    assert scripts.run(f"print(len(cluster.attach({run.id!r}).result()[0]))", place=place).stdout == f"{size}\n"


@locally
def test_a_write_that_fails_only_after_a_sync_has_passed_it_is_made_again(cluster):
    def like_a_slow_file_server(x):
        def write(file, data):
            os.write = real
            time.sleep(2.5)
            raise OSError(28, "No space left on device")

        real = os.write
        os.write = write if x == 1 else real
        return x

    assert cluster.map(like_a_slow_file_server, range(3), workers=1, chunksize=3).result() == [0, 1, 2]


@locally
def test_modest_results_do_not_cost_a_sync_each(cluster):
    def produce(x):
        if x == 0:
            real, os.syncs = os.fsync, []
            os.fsync = lambda file: os.syncs.append(real(file))
        return len(os.syncs), b"x" * 100_000

    assert cluster.map(produce, range(500), workers=1).result()[-1][0] < 100
