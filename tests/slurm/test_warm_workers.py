"""An executor with `workers=` keeps its jobs between calls, and replaces those that it loses."""

import asyncio
import concurrent.futures as futures
import importlib
import os
import random
import sys
import time

import pytest
import work
from support import eventually, locally, on_login_node, on_slurm

import slurmfun


def runs_in(place):
    return sorted(path.name for path in place.workdir.glob("[!.]*"))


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


def test_a_worker_leaves_when_idle_and_another_comes_for_the_next_call(place, cluster):
    with cluster.executor(workers=2, idle="1s") as executor:
        first = executor.submit(os.getpid).result()
        eventually(lambda: not is_alive(first) and not runs_in(place))
        assert executor.submit(os.getpid).result() != first
    assert runs_in(place) == []


@pytest.mark.parametrize("keep", [False, True])
def test_no_call_is_stranded_when_it_comes_just_as_the_last_worker_leaves(cluster, keep):
    pauses = random.Random(0)
    with cluster.executor(workers=1, idle="1s", keep=keep) as executor:
        for x in range(8):
            assert executor.submit(work.square, x).result(timeout=200) == x * x
            time.sleep(pauses.uniform(0.9, 1.3))


def test_a_crashed_worker_is_replaced_and_retries_apply(cluster, stage):
    with cluster.executor(workers=1, retries=1) as executor:
        first = executor.submit(work.job_id).result()
        second = executor.submit(lambda: work.die() if stage.enter("once") == 1 else work.job_id()).result()
        assert second != first
        assert isinstance(
            executor.submit(lambda: stage.enter("always") and work.die()).exception(), slurmfun.CrashError
        )
        assert (executor.submit(work.square, 2).result(), stage.runs("always")) == (4, 2)


@on_slurm
@pytest.mark.usefixtures("short_runs")
def test_a_worker_that_is_requeued_or_cancelled_loses_no_call(place, cluster, stage):
    with cluster.executor(workers=1) as executor:
        [job] = {executor.submit(work.job_id).result() for _ in range(10)}
        held = executor.submit(lambda: stage.wait(stage.enter("held")))
        eventually(lambda: stage.runs("held"))
        place.slurm("scontrol", "requeue", job)
        eventually(lambda: place.slurm.show(job)["JobState"] == "PENDING")
        place.slurm("scontrol", "update", f"JobId={job}", "StartTime=now")
        stage.open()
        assert held.result() == 2
        place.slurm("scancel", job := executor.submit(work.job_id).result())
        eventually(lambda: place.slurm.show(job)["JobState"] == "CANCELLED")
        assert executor.submit(work.job_id).result() != job


@on_login_node
def test_a_worker_near_its_time_limit_gives_way_to_a_new_one(place, cluster):
    def slow_job_id():
        time.sleep(1)
        return work.job_id()

    with cluster.executor(workers=1, time="1m") as executor:
        first = executor.submit(slow_job_id).result()
        eventually(lambda: executor.submit(slow_job_id).result() != first, 200)
    assert place.slurm.show(first)["JobState"] == "COMPLETED"


@pytest.mark.usefixtures("short_runs")
def test_short_calls_do_not_wait_behind_a_long_one(cluster, stage):
    with cluster.executor(workers=2, max_running=2) as executor:
        long, *short = [executor.submit(stage.wait, "long"), *(executor.submit(work.square, x) for x in range(300))]
        assert [future.result(timeout=200) for future in short] == [x * x for x in range(300)]
        assert [executor.submit(work.square, 2).result(timeout=200) for _ in range(10)] == [4] * 10
        assert not long.done()
        stage.open()
        assert long.result() == "long"


async def test_cancelling_stops_a_call_that_has_not_started_and_giving_up_a_wait_does_not(cluster, stage):
    async def wait_for(awaitable):
        return await awaitable

    async with cluster.executor(workers=1) as executor:
        running = executor.submit(stage.hold, 0)
        await asyncio.to_thread(eventually, running.running)
        by_future, by_task, waited_for = (executor.submit(stage.count, x) for x in (1, 2, 3))
        calls = [future.call for future in (by_future, by_task, waited_for)]
        tasks = [asyncio.create_task(wait_for(each)) for each in (running, by_task, waited_for.call)]
        await asyncio.sleep(0)
        assert by_future.cancel()
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        assert [each.cancelled() for each in (running, by_future, by_task, waited_for)] == [False, True, True, False]
        await asyncio.to_thread(eventually, lambda: [call.state for call in calls[:2]] == ["cancelled"] * 2)
        stage.open()
        assert (await running, await waited_for) == (0, 3)
    assert stage.counts(4) == [1, 0, 0, 1]


@locally
async def test_leaving_an_async_with_block_does_not_stop_the_event_loop(cluster, stage):
    async with cluster.executor(workers=1) as executor:
        future = executor.submit(stage.hold, 1)
        asyncio.get_running_loop().call_later(0.5, stage.open)
    assert future.result(timeout=0) == 1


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


@on_slurm
def test_workers_whose_driver_never_returns_leave_when_idle(place, scripts, stage):
    service = scripts.start(
        SERVICE.format(stage=str(stage.path), idle="3s") + "    os.kill(os.getpid(), 9)", place=place
    )
    pid, _ = service.stdout.readline().split()
    eventually(lambda: not is_alive(pid))
    eventually(lambda: not place.slurm.queued(*runs_in(place)))


@pytest.mark.usefixtures("short_runs")
def test_a_service_keeps_its_worker_while_its_old_runs_are_deleted(place, cluster):
    def request(x):
        print("request", x)
        return work.job_id(), slurmfun.current().dir.parents[1].name

    with cluster.executor(workers=1) as executor:
        jobs, runs = zip(*(executor.submit(request, x).result() for x in range(60)), strict=True)
        assert (len(set(jobs)), len(set(runs)) >= 8) == (1, True)
        eventually(lambda: len(runs_in(place)) <= 2)  # The one that has submitted the worker, and the latest.
        assert sum(path.read_text().count("request") for path in place.workdir.glob("*/logs/*/*")) < 20
    assert runs_in(place) == []


@on_login_node
@pytest.mark.usefixtures("short_runs")
def test_a_stale_view_of_the_disk_delays_calls_but_loses_none(place, mount, stage):
    """Each node has a cache of its own, as with NFS. That takes a second mount at the same path, for the jobs alone."""
    place.workdir.mkdir()
    caches = ["/usr/bin/bindfs", "-o", "attr_timeout=3,entry_timeout=3,negative_timeout=3", place.workdir]
    drivers_view, jobs_view = mount("driver", *caches), mount("jobs", *caches)
    (python := stage.path / "python").write_text(
        f"#!/bin/sh\nexec unshare --mount sh -c 'mount --bind {jobs_view} {drivers_view} && exec \"$@\"' - "
        f'{sys.executable} "$@"\n'
    )
    python.chmod(0o755)
    with place.cluster.executor(workers=2, workdir=drivers_view, python=str(python)) as executor:
        assert executor.submit(lambda: os.stat(drivers_view).st_dev).result() == jobs_view.stat().st_dev
        assert [executor.submit(stage.count, x).result() for x in range(10)] == list(range(10))
        assert list(executor.map(work.square, range(500))) == [x * x for x in range(500)]
    assert sum(path.stat().st_size for path in stage.path.glob("ran-*")) == 10


def test_a_futures_call_is_an_input_for_later_calls(cluster):
    with cluster.executor(workers=1) as executor:
        first = executor.submit(work.square, 2)
        second = executor.submit(work.square, first.call)
        assert cluster.submit(work.square, second.call).result() == 256
        assert isinstance(executor.submit(work.square, first).exception(), slurmfun.SerializationError)


@locally
def test_an_initializer_that_raises_fails_the_futures(cluster):
    with cluster.executor(workers=2, initializer=work.fail_on_odd, initargs=[1]) as executor:
        for _ in range(2):
            with pytest.raises(slurmfun.SetupError, match="odd: 1"):
                executor.submit(work.square, 2).result()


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
        for round in range(100):
            late = executor.submit(time.sleep, 0.01)
            following = executor.submit(lambda round: time.sleep(0.02) or stage.enter(round), round)
            time.sleep(pauses.uniform(0, 0.015))
            late.cancel()
            assert following.result() == 1
        assert executor.submit(os.getpid).result() == worker


@locally
@pytest.mark.usefixtures("short_runs")
def test_a_futures_call_is_an_input_even_when_its_run_is_gone(place, cluster):
    with cluster.executor(workers=2) as executor:
        first = [future for x in range(30) if (future := executor.submit(work.square, x)).result() >= 0]
        eventually(lambda: first[10].call.run.id not in runs_in(place))
        second = [executor.submit(work.square, future.call) for future in first]
        assert [future.result() for future in second] == [x**4 for x in range(30)]
