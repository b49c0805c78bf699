"""An executor with `workers=` keeps its jobs between calls, and replaces those that it loses."""

import asyncio
import time

import pytest
import work
from world import eventually, with_and_without_ssh

import slurmfun


def runs_in(world):
    return sorted(path.name for path in world.workdir.glob("[!.]*"))


@pytest.fixture
def short_runs(world):
    """An executor moves on to a new run after a few calls, and not after hundreds."""
    world.fill_executors_runs_after(4)


@with_and_without_ssh
def test_a_worker_leaves_when_idle_and_another_comes_for_the_next_call(world, cluster, slurm):
    with cluster.executor(workers=2, idle="30s") as executor:
        first = executor.submit(work.job_id).result()
        world.sleep(25)
        assert slurm.job(first).state == "RUNNING"
        eventually(lambda: slurm.job(first).state == "COMPLETED" and not runs_in(world))
        assert executor.submit(work.job_id).result() != first
    assert runs_in(world) == []


@with_and_without_ssh
@pytest.mark.parametrize("keep", [False, True])
def test_no_call_is_stranded_when_it_comes_just_as_the_last_worker_leaves(world, cluster, keep):
    with cluster.executor(workers=1, idle="1s", keep=keep) as executor:
        for x in range(16):
            assert executor.submit(work.square, x).result(timeout=200) == x * x
            world.sleep(0.1 * x)


@with_and_without_ssh
def test_a_crashed_worker_is_replaced_and_retries_apply(cluster, stage):
    with cluster.executor(workers=1, retries=1) as executor:
        first = executor.submit(work.job_id).result()
        second = executor.submit(lambda: work.die() if stage.enter("once") == 1 else work.job_id()).result()
        assert second != first
        assert isinstance(
            executor.submit(lambda: stage.enter("always") and work.die()).exception(), slurmfun.CrashError
        )
        assert (executor.submit(work.square, 2).result(), stage.runs("always")) == (4, 2)


@with_and_without_ssh
@pytest.mark.usefixtures("short_runs")
def test_a_worker_that_is_requeued_or_cancelled_loses_no_call(cluster, slurm, stage):
    with cluster.executor(workers=1) as executor:
        [job] = {executor.submit(work.job_id).result() for _ in range(10)}
        held = executor.submit(lambda: stage.wait(stage.enter("held")))
        eventually(lambda: stage.runs("held"))
        slurm("scontrol", "requeue", job)
        eventually(lambda: slurm.job(job).state == "PENDING")
        slurm("scontrol", "update", f"JobId={job}", "StartTime=now")
        stage.open()
        assert held.result() == 2
        slurm("scancel", job := executor.submit(work.job_id).result())
        eventually(lambda: slurm.job(job).state == "CANCELLED")
        assert executor.submit(work.job_id).result() != job


def test_a_worker_near_its_time_limit_gives_way_to_a_new_one(cluster, slurm):
    def slow_job_id():
        time.sleep(3)
        return work.job_id()

    with cluster.executor(workers=1, time="1m") as executor:
        first = executor.submit(slow_job_id).result()
        eventually(lambda: executor.submit(slow_job_id).result() != first)
    assert slurm.job(first).state == "COMPLETED"


@with_and_without_ssh
@pytest.mark.usefixtures("short_runs")
def test_short_calls_do_not_wait_behind_a_long_one(cluster, stage):
    with cluster.executor(workers=2, max_running=2) as executor:
        long, *short = [executor.submit(stage.wait, "long"), *(executor.submit(work.square, x) for x in range(100))]
        assert [future.result(timeout=200) for future in short] == [x * x for x in range(100)]
        assert [executor.submit(work.square, 2).result(timeout=200) for _ in range(10)] == [4] * 10
        assert not long.done()
        stage.open()
        assert long.result() == "long"


@with_and_without_ssh
def test_cancelling_stops_a_call_that_has_not_started_and_giving_up_a_wait_does_not(world, cluster, stage):
    async def until(condition):
        while not condition():
            await asyncio.sleep(0.25)

    async def main():
        async def wait_for(awaitable):
            return await awaitable

        async with cluster.executor(workers=1) as executor:
            running = executor.submit(stage.hold, 0)
            await until(running.running)
            by_future, by_task, waited_for = (executor.submit(stage.count, x) for x in (1, 2, 3))
            calls = [future.call for future in (by_future, by_task, waited_for)]
            tasks = [asyncio.create_task(wait_for(each)) for each in (running, by_task, waited_for.call)]
            await asyncio.sleep(0)
            assert by_future.cancel()
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            assert [each.cancelled() for each in (running, by_future, by_task, waited_for)] == [
                False,
                True,
                True,
                False,
            ]
            await until(lambda: [call.state for call in calls[:2]] == ["cancelled"] * 2)
            stage.open()
            assert (await running, await waited_for) == (0, 3)
        assert stage.counts(4) == [1, 0, 0, 1]

    world.run_async(main())


def test_leaving_an_async_with_block_does_not_stop_the_event_loop(world, cluster, stage):
    async def main():
        async with cluster.executor(workers=1) as executor:
            future = executor.submit(stage.hold, 1)
            asyncio.get_running_loop().call_later(30, stage.open)
        assert future.result(timeout=0) == 1

    world.run_async(main())


def start_service(cluster, stage, idle):
    return cluster.executor(
        workers=1, initializer=stage.enter, initargs=["started"], name="service", if_exists="attach", idle=idle
    )


@with_and_without_ssh
def test_a_killed_service_finds_its_worker_and_its_results_again(world, cluster, slurm, stage):
    with world.new_process() as first:
        executor = start_service(cluster, stage, idle="4m")
        worker, call = executor.submit(work.job_id).result(), executor.submit(stage.hold, 7).call
        run, index = call.run.id, call.index
        eventually(lambda: stage.runs(1))
    first.kill()
    stage.open()
    with world.script():
        executor = start_service(cluster, stage, idle="4m")
        assert (executor.submit(work.job_id).result(), cluster.attach(run).calls[index].result()) == (worker, 7)
    assert (stage.runs("started"), stage.runs(1)) == (1, 1)
    world.sleep(60)
    assert slurm.live() == []


def test_workers_whose_driver_never_returns_leave_when_idle(world, cluster, slurm, stage):
    with world.new_process() as service:
        executor = start_service(cluster, stage, idle="30s")
        worker = executor.submit(work.job_id).result()
    service.kill()
    world.sleep(20)
    assert slurm.job(worker).state == "RUNNING"
    world.sleep(60)
    assert (slurm.job(worker).state, slurm.live()) == ("COMPLETED", [])


@with_and_without_ssh
@pytest.mark.usefixtures("short_runs")
def test_a_service_keeps_its_worker_while_its_old_runs_are_deleted(world, cluster):
    def request(x):
        print("request", x)
        return work.job_id(), slurmfun.current().dir.parents[1].name

    with cluster.executor(workers=1) as executor:
        jobs, runs = zip(*(executor.submit(request, x).result() for x in range(40)), strict=True)
        assert (len(set(jobs)), len(set(runs)) >= 8) == (1, True)
        eventually(lambda: len(runs_in(world)) <= 2)  # The one that has submitted the worker, and the latest.
        assert sum(path.read_text().count("request") for path in world.workdir.glob("*/logs/*/*")) < 20
    assert runs_in(world) == []


@with_and_without_ssh
def test_a_futures_call_is_an_input_for_later_calls(cluster):
    with cluster.executor(workers=1) as executor:
        first = executor.submit(work.square, 2)
        second = executor.submit(work.square, first.call)
        assert cluster.submit(work.square, second.call).result() == 256
        assert isinstance(executor.submit(work.square, first).exception(), slurmfun.SerializationError)


def test_an_initializer_that_raises_fails_the_futures(cluster):
    with cluster.executor(workers=2, initializer=work.fail_on_odd, initargs=[1]) as executor:
        for _ in range(2):
            with pytest.raises(slurmfun.SetupError, match="odd: 1"):
                executor.submit(work.square, 2).result()


def test_a_cancellation_that_comes_too_late_costs_no_worker_and_repeats_no_call(world, cluster, stage):
    with cluster.executor(workers=1) as executor:
        worker = executor.submit(work.job_id).result()
        for round in range(15):
            late = executor.submit(lambda: time.sleep(0.5))
            following = executor.submit(lambda round: time.sleep(1) or stage.enter(round), round)
            world.sleep(round / 10)
            late.cancel()
            assert following.result() == 1
        assert executor.submit(work.job_id).result() == worker


@pytest.mark.usefixtures("short_runs")
def test_a_futures_call_is_an_input_even_when_its_run_is_gone(world, cluster):
    with cluster.executor(workers=2) as executor:
        first = [future for x in range(20) if (future := executor.submit(work.square, x)).result() >= 0]
        eventually(lambda: first[10].call.run.id not in runs_in(world))
        second = [executor.submit(work.square, future.call) for future in first]
        assert [future.result() for future in second] == [x**4 for x in range(20)]
