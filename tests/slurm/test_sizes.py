"""Learned sizes and `update`, with calls that really take the memory. What is decided is tested in the model."""

import importlib
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
import uuid
from pathlib import Path

import pytest
import work
from support import PACKAGE, locally, on_login_node, on_slurm

import slurmfun
from slurmfun._provision import bundle


@pytest.fixture
def partition(shared_slurm):
    name = f"p{uuid.uuid4().hex[:8]}"

    def create(*settings):
        shared_slurm("scontrol", "create", f"PartitionName={name}", "Nodes=n[1-2]", *settings)
        return name

    yield create
    shared_slurm("scancel", "--partition", name)
    shared_slurm("scontrol", "update", f"PartitionName={name}", "State=INACTIVE")


@on_slurm
def test_jobs_grow_past_the_default_and_the_next_run_starts_there(cluster, partition):
    options = {"mem": "auto", "time": "auto", "partition": partition("DefMemPerNode=100", "DefaultTime=30")}
    run = cluster.map(work.hog, [130] * 7, [2] * 7, max_running=1, **options)
    assert run.result() == [130] * 7
    rows = run.stats().rows()
    # How many die before the driver has heard of the first depends on timing. The model counts those.
    assert (rows[0]["cause"], len(run.calls[-1].attempts)) == ("out of memory", 1)
    assert (rows[0]["mem"], rows[0]["time_limit"], rows[-1]["time_limit"]) == (100 << 20, 1800, 60)
    again = cluster.map(work.hog, [130], [2], **options)
    [row] = again.wait().stats().rows()
    assert (row["state"], row["time_limit"], row["max_rss"] / row["mem"] > 0.7) == ("finished", 60, True)


@on_login_node
def test_a_short_peak_of_several_children_is_counted(cluster, wrap):
    def with_children(_):
        code = "import time; ballast = b'x' * (100 << 20); time.sleep(1)"
        children = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(3)]
        assert [child.wait() for child in children] == [0] * 3
        return int(os.environ.get("SLURM_MEM_PER_NODE", 0))

    options = {"mem": "auto"}
    wrap("sacct", "echo 'Slurm accounting storage is disabled' >&2; exit 1")
    assert cluster.map(with_children, [0], **options).result() == [0]
    assert 300 < cluster.map(with_children, [0], **options).result()[0] < 700


@on_login_node
def test_growth_ends_at_the_partition_and_says_what_is_billed(cluster, partition, caplog):
    name = partition("DefMemPerCPU=50", "MaxMemPerCPU=50")
    error = cluster.map(work.hog, [450], mem="auto", partition=name).calls[0].exception()
    assert isinstance(error, slurmfun.OutOfMemoryError)
    assert f"(it had 400M). Partition {name} allows a job at most 400M" in str(error)
    assert "is given and billed for 2 CPUs, where it asks for 1" in caplog.text


@locally
def test_locally_auto_changes_nothing_and_update_works(cluster, stage, place):
    run = cluster.map(stage.hold, range(3), mem="auto", time="auto", size=float, max_running=1).submitted()
    run.update(time="10m")
    stage.open()
    assert (run.result(), stage.counts(3)) == ([0, 1, 2], [1, 1, 1])
    assert 600 in [row["time_limit"] for row in run.stats().rows()]
    assert not (place.workdir / ".histories").exists()


AS_A_USER = """
    import os, subprocess, slurmfun

    def asked(_):
        command = ["squeue", "--noheader", "--format=%P %l %m", "--jobs", os.environ["SLURM_JOB_ID"]]
        return subprocess.run(command, capture_output=True, text=True).stdout.splitlines()[0]

    for change in ({"mem": "300M", "time": "4m"}, {"time": "20m", "partition": "main", "cpus": 2}, {"time": "20m"}):
        run = slurmfun.map(asked, range(2), partition="closed", mem="200M", time="5m").submitted()
        before = [job.id for job in run.jobs]
        try:
            run.update(**{"partition": "short"} | change)
        except slurmfun.SubmitError as error:
            print(str(error).partition("refused: ")[2].partition(" (")[0])
            run.update(partition="main")
        print(set(run.result()), [call.job.id for call in run.calls] == before)
"""


def test_update_as_an_ordinary_user(own_slurm):
    slurm = own_slurm(accounting=False)
    slurm.directory.chmod(0o711)  # A test cluster is otherwise for root alone.
    for settings in slurm.directory.glob("*.conf"):
        settings.chmod(0o644)
    slurm("scontrol", "create", "PartitionName=closed", "Nodes=n1", "State=DOWN")
    with tempfile.TemporaryDirectory() as folder:
        shutil.chown(folder, "nobody")
        shutil.copytree(PACKAGE, f"{folder}/slurmfun")  # That user may not be able to reach this interpreter.
        for name in {*bundle._CARRIED} - {"slurmfun"}:
            shutil.copytree(Path(importlib.import_module(name).__file__).parent, f"{folder}/{name}")
        done = subprocess.run(
            ["/usr/bin/python3", "-c", textwrap.dedent(AS_A_USER)],
            user="nobody",
            group="nogroup",
            cwd=folder,
            env=slurm.environment | {"HOME": folder},
            capture_output=True,
            text=True,
            timeout=120,
        )
    assert done.stdout.splitlines() == [
        "{'short 4:00 300M'} True",
        "{'main 20:00 200M'} False",
        "Requested time limit is invalid",
        "{'main 5:00 200M'} True",
    ], done.stderr
