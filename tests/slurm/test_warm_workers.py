"""Warm workers as real processes: their modules, their caches of the disk, and services that are restarted."""

import concurrent.futures as futures
import importlib
import os
import random
import sys
import time

import pytest
import work
from support import eventually, locally, on_login_node, on_slurm


def is_alive(pid):
    return os.path.exists(f"/proc/{pid}")


@pytest.fixture
def short_runs(monkeypatch):
    """An executor moves on to a new run after a few calls, and not after hundreds."""
    monkeypatch.setattr("slurmfun._api.executor.executor_run._GROUPS_IF_NOT_KEPT", 4)


async def test_one_initialized_worker_serves_call_after_call(place, cluster, stage):
    async with cluster.executor(workers=1, initializer=stage.enter, initargs=["started"]) as executor:
        pids = {await executor.submit(os.getpid) for _ in range(5)}
        future = executor.submit(work.square, 3)
        assert isinstance(future, futures.Future)
        assert (await future, await future.call, future.call.index) == (9, 9, 5)
        with pytest.raises(ValueError, match="odd: 1"):
            await executor.submit(work.fail_on_odd, 1)
        assert {await executor.submit(os.getpid)} == pids
    assert stage.runs("started") == 1
    eventually(lambda: not is_alive(*pids))


@locally
def test_a_redefined_function_runs_in_its_new_form_in_the_same_worker(place, scripts):
    code = """
        def load():
            global model
            model = [os.getpid()]
        def predict(): return "old", SCALE, model[0]
        with cluster.executor(workers=1, initializer=load) as executor:
            SCALE = 1
            first = executor.submit(predict).result()
            def predict(): return "new", SCALE, model[0]
            SCALE = 2
            second = executor.submit(predict).result()
        print(*first[:2], *second[:2], first[2] == second[2])
    """
    assert scripts.run(code, place=place).stdout == "old 1 new 2 True\n"


@locally
@pytest.mark.usefixtures("short_runs")
@pytest.mark.parametrize("calls_before", [1, 4, 6])
def test_after_a_module_is_reloaded_no_worker_runs_the_old_code(cluster, tmp_path, monkeypatch, calls_before):
    (path := tmp_path / "edited.py").write_text("def version(): return 'old'")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "edited", raising=False)
    edited = importlib.import_module("edited")
    with cluster.executor(workers=2) as executor:
        assert {executor.submit(edited.version).result() for _ in range(calls_before)} == {"old"}
        path.write_text("def version(): return 'newer'")
        importlib.reload(edited)
        assert {executor.submit(edited.version).result() for _ in range(8)} == {"newer"}
    del sys.modules["edited"]


SERVICE = """
    class Model:
        names = ["a", "b", "c"]
    def load():
        global model
        model = Model(), stage.enter("started"), "x" in {{"x", "y", "z"}}
    def where(): return os.getpid(), model[1]
    stage = work.Stage({stage!r})
    executor = cluster.executor(workers=1, initializer=load, name="service", if_exists="attach", idle={idle!r})
    print(*executor.submit(where).result())
"""


@on_slurm
def test_a_killed_service_finds_its_worker_and_its_results_again(place, scripts, stage):
    service = SERVICE.format(stage=str(stage.path), idle="4m")
    first = scripts.start(
        f"{service}    call = executor.submit(stage.hold, 7).call; print(call.run.id, call.index); time.sleep(240)",
        place=place,
    )
    worker, (run, index) = first.stdout.readline(), first.stdout.readline().split()
    eventually(lambda: stage.runs(1))
    scripts.stop_all()
    stage.open()
    second = scripts.run(f"{service}    print(cluster.attach({run!r}).calls[{index}].result())", place=place)
    assert (second.stdout, stage.runs("started"), stage.runs(1)) == (f"{worker}7\n", 1, 1)
    eventually(lambda: not is_alive(worker.split()[0]))


@on_login_node
@pytest.mark.usefixtures("short_runs")
def test_a_stale_view_of_the_disk_delays_calls_but_loses_none(place, mount, stage):
    """Each node has a cache of its own, as with NFS. That takes a second mount at the same path, for the jobs alone."""
    place.workdir.mkdir()
    caches = ["/usr/bin/bindfs", "-o", "attr_timeout=1,entry_timeout=1,negative_timeout=1", place.workdir]
    drivers_view, jobs_view = mount("driver", *caches), mount("jobs", *caches)
    (python := stage.path / "python").write_text(
        f"#!/bin/sh\nexec unshare --mount sh -c 'mount --bind {jobs_view} {drivers_view} && exec \"$@\"' - "
        f'{sys.executable} "$@"\n'
    )
    python.chmod(0o755)
    with place.cluster.executor(workers=2, workdir=drivers_view, python=str(python)) as executor:
        assert executor.submit(lambda: os.stat(drivers_view).st_dev).result() == jobs_view.stat().st_dev
        assert [executor.submit(stage.count, x).result() for x in range(6)] == list(range(6))
        assert list(executor.map(work.square, range(100))) == [x * x for x in range(100)]
    assert sum(path.stat().st_size for path in stage.path.glob("ran-*")) == 6


@on_login_node
def test_a_restarted_service_never_confuses_the_objects_of_its_initializer(place, scripts):
    code = """
        LANGUAGES, DEFAULT = {"english", "german", "french", "dutch"}, "english"
        def load(): return len(LANGUAGES)
        executor = cluster.executor(workers=1, initializer=load, name="service", if_exists="attach", idle="20s")
        print(executor.submit(lambda: DEFAULT).result())
        os.kill(os.getpid(), 9)
    """
    for seed in "1", "2", "3":
        assert scripts.start(code, place=place, env={"PYTHONHASHSEED": seed}).communicate()[0] == "english\n"
        scripts.stop_all()


@locally
def test_a_cancellation_that_comes_too_late_costs_no_worker_and_repeats_no_call(cluster, stage):
    pauses = random.Random(0)
    with cluster.executor(workers=1) as executor:
        worker = executor.submit(os.getpid).result()
        for round in range(20):
            late = executor.submit(time.sleep, 0.01)
            following = executor.submit(lambda round: time.sleep(0.02) or stage.enter(round), round)
            time.sleep(pauses.uniform(0, 0.015))
            late.cancel()
            assert following.result() == 1
        assert executor.submit(os.getpid).result() == worker
