"""A short round of scripts/soak, and proof that each of its checks can fail."""

import functools
import importlib
import json
import os
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from support import ROOT, eventually

import slurmfun


@pytest.fixture
def soaks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "scripts"))
    names = ("checks", "driver", "maps", "work")
    return SimpleNamespace(**{name: importlib.import_module(f"soaks.{name}") for name in names})


@pytest.fixture
def its_cluster(soaks, own_slurm):
    return importlib.import_module("_private_cluster").PrivateCluster(own_slurm(accounting=False).directory)


@pytest.mark.long
@pytest.mark.timeout(900)  # The soak must get to report a hang itself, and to take its cluster down.
@pytest.mark.usefixtures("shared_slurm", "soaks")  # Where there is one test cluster, another can be started.
def test_a_short_soak_passes():
    command = [sys.executable, "-m", "soaks", "--seed", "1", "--faults", "12"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " 12 faults " in done.stdout
    assert "(0 folded)" not in done.stdout
    assert done.stdout.endswith("Every check passed.\n")


def test_wrong_repeated_and_overlapping_work_is_noticed(soaks, tmp_path, monkeypatch):
    (records := tmp_path / "records").mkdir()
    square = functools.partial(soaks.work.square, str(records))
    run = slurmfun.Cluster.local(workdir=tmp_path / "runs").map(functools.partial(square, 0), range(3), name="soak")

    def complaints(results):
        (tmp_path / "results.json").write_text(json.dumps(results))
        return list(soaks.checks.calls(tmp_path, 3, 1, set(), set()))

    first, second, third = results = run.result()
    assert complaints(results) == []
    assert complaints([first, second]) == ["there are 2 results for 3 calls"]
    assert complaints([first, (7, second[1]), (4, "never stored")]) == [f"call {i} has a wrong result" for i in (1, 2)]

    monkeypatch.setattr(slurmfun, "current", lambda: SimpleNamespace(job_id="by hand"))
    unstored = square(0, 1)
    assert "call 1 has a result that was never stored" in complaints([first, unstored, third])
    assert complaints([first, second, third]) == ["call 1 was computed again after its result was stored"]

    with ThreadPoolExecutor() as pool:
        while all(execution["alone"] for execution in soaks.work.executions(records, 1)):
            list(pool.map(square, [0.05, 0.05], [1, 1]))
    assert "call 1 ran in two jobs at once" in complaints(results)

    (tmp_path / "lost").touch()
    assert "a result was lost, although no journal was harmed" in complaints(results)

    (tmp_path / "runs/twin").mkdir()
    assert "there are 2 runs, and not 1" in complaints(results)


def test_a_thread_that_is_left_is_noticed(soaks):
    stop = threading.Event()
    threading.Thread(target=stop.wait, name="forgotten").start()
    left = soaks.driver.stray_threads()
    stop.set()
    assert "forgotten" in left


def test_leftovers_and_a_hang_are_noticed(soaks, its_cluster, tmp_path, monkeypatch):
    def leftovers(patience):
        jobs = soaks.checks.no_job_left(its_cluster, tmp_path, patience)
        return [text.partition(":")[0] for text in (*jobs, *soaks.checks.no_process_left(its_cluster, patience))]

    assert leftovers(0) == []
    with slurmfun.options(workdir=tmp_path / "runs").submit(os.system, f"touch {tmp_path}/began; sleep 600").run:
        eventually((tmp_path / "began").exists)
        assert leftovers(0) == ["jobs are left", "processes are left"]
    assert leftovers(90) == []

    its_cluster.run("scontrol", "update", "PartitionName=main", "State=DOWN")
    monkeypatch.setattr(soaks.maps, "_HANG_SECONDS", 10)
    stuck = soaks.maps.Map(its_cluster, tmp_path, 0, random.Random(0))
    assert stuck.see_through()[0].startswith("it hangs")
    assert "most recent call first" in (tmp_path / stuck.name / "driver.log").read_text()
