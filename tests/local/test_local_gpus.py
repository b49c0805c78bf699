"""Local jobs share this machine's GPUs."""

import os
import time

import pytest
from support import eventually

import slurmfun


def visible(*_):
    return os.environ.get("CUDA_VISIBLE_DEVICES")


@pytest.fixture
def local(monkeypatch, without_slurm):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(8))
    monkeypatch.setattr("slurmfun._jobs.site._shared", {})  # The new scheduler has those eight CPUs.
    return slurmfun.Cluster.local()


def test_no_two_jobs_get_the_same_gpu(local, stage, monkeypatch):
    def hold(_):
        stage.enter(visible())
        stage.wait()
        return visible()

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4, 6,GPU-8f2a")
    pair = local.map(hold, [0], gres="gpu:a100:2")
    eventually(lambda: stage.runs("4,6"))
    # Without Slurm the top-level functions have a scheduler of their own, which must not hand out the same GPUs.
    singles = slurmfun.map(hold, range(3), gpus=1)
    eventually(lambda: stage.runs("GPU-8f2a"))
    assert local.submit(visible).result() == "4, 6,GPU-8f2a"
    assert [call.state for call in singles.calls] == ["running", "queued", "queued"]
    stage.open()
    assert (pair.result(), set(singles.result()) <= {"4", "6", "GPU-8f2a"}) == (["4,6"], True)


def test_a_job_that_dies_gives_its_gpu_back(local, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    run = local.map(lambda x: visible() if x else time.sleep(60), [0, 1], gpus=1, per_call=[{"time": "1s"}, {}])
    too_long, second = run.result(return_exceptions=True)
    assert (type(too_long), second) == (slurmfun.TimeLimitError, "3")


def test_gpus_are_found_with_nvidia_smi_and_a_lack_of_them_stops_nothing(local, tmp_path, caplog):
    assert local.options(gpus=1).submit(visible).result() is None
    tool = tmp_path / "tools/nvidia-smi"
    tool.write_text("#!/bin/sh\necho 'GPU 0: Fake (UUID: GPU-a)'; echo 'GPU 1: Fake (UUID: GPU-b)'\n")
    tool.chmod(0o755)
    assert local.map(visible, range(2), gpus=4).result() == ["0,1", "0,1"]
    assert caplog.text.count("ask for 4 GPUs, and get the 2 GPUs of this machine") == 1
