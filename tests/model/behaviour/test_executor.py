"""`cluster.executor()` keeps the promises of `concurrent.futures.Executor`."""

import concurrent.futures as futures
import functools
import gc
import operator
import os
import threading

import pytest
import work
from world import Stage, eventually, with_and_without_ssh

import slurmfun


def runs_in(world):
    return sorted(path.name for path in world.workdir.glob("[!.]*"))


def test_200_submissions_cost_a_handful_of_sbatch_calls(cluster, slurm):
    with cluster.executor(workers=2) as executor:
        submitted = [executor.submit(functools.partial(operator.mul, x), x) for x in range(200)]
    assert [future.result() for future in submitted] == [x * x for x in range(200)]
    assert 1 <= len(slurm.calls("sbatch")) <= 5


@pytest.mark.parametrize(("calls", "pause", "arrays"), [(10, 0.1, 1), (3, 1, 3), (40, 0.2, 2)])
def test_calls_that_come_close_together_share_an_sbatch_and_wait_five_seconds_at_most(
    world, cluster, slurm, calls, pause, arrays
):
    with cluster.executor() as executor:
        for x in range(calls):
            executor.submit(abs, x)
            world.sleep(pause)
    assert len(slurm.calls("sbatch")) == arrays


def test_map_with_chunks_and_a_timeout(cluster, stage):
    with cluster.executor() as executor:
        assert list(executor.map(operator.sub, [5, 7, 9], [1, 2])) == [4, 5]
        jobs = list(executor.map(lambda _: slurmfun.current().job_id, range(5), chunksize=3))
        assert jobs == [jobs[0]] * 3 + [jobs[3]] * 2
        assert jobs[0] != jobs[3]
        with pytest.raises(TimeoutError):
            next(executor.map(stage.hold, [1], timeout=0.01))
        stage.open()


def test_a_failure_is_its_own_futures_and_keeps_the_run(world, cluster):
    with cluster.executor() as executor:
        good, bad, dead = *(executor.submit(work.fail_on_odd, x) for x in (2, 3)), executor.submit(work.die)
        assert futures.wait([good, bad], return_when=futures.FIRST_EXCEPTION).done >= {bad}
    assert (good.result(), repr(bad.exception())) == (2, "ValueError('odd: 3')")
    assert isinstance(dead.exception(), slurmfun.CrashError)
    assert cluster.attach("fail_on_odd").id in runs_in(world)


def test_what_cannot_be_pickled_fails_only_its_own_future(cluster):
    lock = threading.Lock()

    class Locked:
        guard = lock

    with cluster.executor() as executor:
        bad = [executor.submit(print, 1, end=lock), executor.submit(lambda: lock), executor.submit(print, Locked())]
        good = executor.submit(work.square, 4)
    assert good.result() == 16
    assert [type(future.exception()) for future in bad] == [slurmfun.SerializationError] * 3
    assert [str(future.exception()).partition(",")[0] for future in bad] == [
        "argument 'end'",
        "the function uses 'lock'",
        "argument 0",
    ]


def test_a_shared_function_is_stored_once_and_arguments_are_captured_at_submit(cluster):
    pickled, size = [], 1 << 20

    class Heavy:
        __call__ = None

        def __reduce__(self):
            pickled.append(1)
            return functools.partial, (max, bytes(size))

    heavy, growing = Heavy(), bytearray()
    with cluster.executor(keep=True, workers=1, name="heavy") as executor:
        submitted = [growing.append(1) or executor.submit(heavy, growing) for _ in range(20)]
        mapped = executor.map(heavy, [b"a"] * 20)
    assert set(mapped) == {b"a"}
    assert [len(future.result()) for future in submitted] == list(range(1, 21))
    [run] = cluster.runs()
    assert (run.name, len(pickled)) == ("heavy", 20 + 1)
    assert size < sum(path.stat().st_size for path in run.path.rglob("*") if path.is_file()) < 3 * size


@with_and_without_ssh
def test_cancelling_stops_queued_jobs_and_spares_running_ones(world, cluster, slurm, stage):
    executor = cluster.executor(max_running=1)
    first, second, third = (executor.submit(stage.hold, x) for x in range(3))
    eventually(first.running)
    assert (first.cancel(), second.running(), second.cancel(), second.cancel()) == (False, False, True, True)
    assert futures.wait([second]).done == {second}
    executor.shutdown(wait=False, cancel_futures=True)
    assert third.cancelled()
    [run] = cluster.runs()
    eventually(lambda: [call.state for call in run.calls] == ["running", "cancelled", "cancelled"])
    eventually(lambda: len(slurm.queued(run)) == 1)
    stage.open()
    executor.shutdown()
    assert (first.result(), stage.counts(3), runs_in(world)) == (0, [1, 0, 0], [])


def test_jobs_that_wait_in_the_queue_are_gone_after_shutdown(world, cluster, slurm):
    executor = cluster.executor(begin="now+1hour")
    submitted = [executor.submit(work.square, x) for x in range(3)]
    [run] = eventually(lambda: runs_in(world))
    eventually(lambda: len(slurm.queued(run)) == 3)
    executor.shutdown(cancel_futures=True)
    assert all(future.cancelled() for future in submitted)
    assert (slurm.queued(run), runs_in(world)) == ([], [])


def test_max_running_holds_across_runs_and_what_is_cancelled_early_is_never_sent(cluster, slurm, stage):
    with cluster.executor(max_running=1) as executor:
        eventually(executor.submit(stage.hold, 0).running)
        assert executor.submit(stage.enter, "cancelled").cancel()
        behind = executor.submit(stage.runs, "opened")
        assert futures.wait([behind], timeout=60).not_done == {behind}
        assert len(slurm.calls("sbatch")) == 1
        stage.enter("opened")
        stage.open()
    assert (behind.result(), stage.runs("cancelled"), len(slurm.calls("sbatch"))) == (1, 0, 2)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"partition": "drained"}, slurmfun.SubmitError),
        ({"workdir": "/dev/null/runs"}, slurmfun.SubmitError),
        ({"nodes": 2}, slurmfun.OptionError),
    ],
)
def test_a_run_that_cannot_start_fails_every_future(cluster, slurm, options, error):
    slurm.drained_partitions.add("drained")
    with cluster.executor(**options) as executor:
        submitted = [executor.submit(work.square, x) for x in range(2)]
    assert [type(future.exception(0)) for future in submitted] == [error, error]


@with_and_without_ssh
@pytest.mark.parametrize("workers", [None, 1])
def test_an_executor_is_one_run_that_grows_until_it_is_shut_down(world, cluster, workers):
    class Later(int):
        pass

    with cluster.executor(name="grows", keep=True, workers=workers) as executor:
        assert executor.submit(pow, 2, exp=3).result() == 8
        run = cluster.attach("grows")
        assert (len(run), run.result()) == (1, [8])
        assert type(executor.submit(lambda x: Later(x + 1), Later(4)).result()) is Later
        assert isinstance(executor.submit(work.fail_on_odd, 1).exception(), ValueError)
    assert (runs_in(world), len(run)) == ([run.id], 3)
    assert [(call.arguments(), call.arguments().kwargs) for call in run.calls] == [
        ((2,), {"exp": 3}),
        ((4,), {}),
        ((1,), {}),
    ]
    with world.script():
        assert cluster.attach("grows").resubmit(fn=lambda x: -x).result() == [8, 5, -1]


def test_a_later_call_does_not_wait_for_an_earlier_one_while_a_worker_is_free(world, cluster, stage):
    with cluster.executor(workers=2) as executor:
        eventually((held := executor.submit(stage.hold, 0)).running)
        assert [executor.submit(work.square, x).result() for x in (2, 3)] == [4, 9]
        assert (held.done(), len(runs_in(world))) == (False, 1)
        stage.open()


def test_a_refusal_fails_only_the_calls_that_it_was_for(cluster, slurm, stage):
    with cluster.executor() as executor:
        eventually((held := executor.submit(stage.hold, 7)).running)
        slurm.fail("sbatch", "sbatch: error: Batch job submission failed: Invalid qos", times=1)
        assert isinstance(executor.submit(abs, -1).exception(), slurmfun.SubmitError)
        assert executor.submit(abs, -2).result() == 2
        stage.open()
    assert held.result() == 7


@pytest.mark.parametrize("max_running", [None, 2])
def test_an_executor_that_is_never_idle_moves_on_to_new_runs(world, cluster, stage, max_running):
    world.fill_executors_runs_after(2)
    with cluster.executor(max_running=max_running) as executor:
        eventually(executor.submit(stage.hold, 0).running)
        assert executor.submit(abs, -1).result() == 1
        in_next_run = executor.submit(lambda: slurmfun.current().index)
        assert bool(futures.wait([in_next_run], timeout=60 if max_running else None).done) == (not max_running)
        stage.open()
    assert (in_next_run.result(), runs_in(world)) == (0, [])


def test_a_callback_can_wait_for_another_future(cluster, stage):
    seen = futures.Future()

    def wait_for_second(_):
        stage.open()
        seen.set_result(futures.wait([second]).done.pop().result())

    with cluster.executor() as executor:
        first, second = executor.submit(Stage("first").wait), executor.submit(stage.wait, "second")
        first.add_done_callback(wait_for_second)
        Stage("first").open()
    assert seen.result(0) == "second"


def test_chunks_of_an_async_function_are_awaited(cluster):
    async def double(x):
        return 2 * x

    with cluster.executor() as executor:
        assert list(executor.map(double, range(3), chunksize=2)) == [0, 2, 4]


@pytest.mark.parametrize("workers", [None, 1])
def test_each_call_keeps_the_variables_that_it_was_sent_with(cluster, stage, monkeypatch, workers):
    def crash_once_and_read():
        return os.environ["DATASET"] if stage.wait(stage.enter()) > 1 else work.die()

    with cluster.executor(workers=workers, retries=1) as executor:
        monkeypatch.setenv("DATASET", "first")
        eventually((first := executor.submit(crash_once_and_read)).running)
        monkeypatch.setenv("DATASET", "second")
        second = executor.submit(lambda: os.environ["DATASET"])
        eventually(lambda: len(cluster.runs()[0]) == 2)
        stage.open()
    assert (first.result(), second.result(), stage.runs(0)) == ("first", "second", 2)


def test_another_process_neither_drives_nor_deletes_the_run_of_an_executor_in_use(world, cluster, stage, monkeypatch):
    monkeypatch.setenv("DATASET", "mine")

    def meddle():
        run = cluster.attach("shared")
        with pytest.raises(slurmfun.SlurmfunError, match="executor that is in use"):
            run.wait().delete()
        ended.append(run.resubmit().wait().state)

    ended = []
    with cluster.executor(name="shared", keep=True) as executor:
        assert executor.submit(lambda: (stage.enter() > 1 and stage.wait()) or 1 / 0).exception()
        world.new_process(DATASET="theirs").start(meddle)
        eventually(lambda: stage.runs(0) == 2)
        assert executor.submit(lambda: os.environ["DATASET"]).result() == "mine"
        stage.open()
    assert eventually(lambda: ended) == ["failed"]


def test_a_resubmission_that_stops_on_error_spares_the_other_futures(cluster, stage):
    with cluster.executor(keep=True) as executor:
        assert executor.submit(work.fail_on_odd, 1).exception()
        eventually((held := executor.submit(stage.hold, 7)).running)
        [run] = cluster.runs()
        assert isinstance(run.resubmit(stop_on_error=True).calls[0].exception(), ValueError)
        stage.open()
    assert held.result() == 7


def test_statistics_do_not_wait_for_the_executor_to_shut_down(cluster, monkeypatch):
    monkeypatch.setattr("slurmfun._workspace.reference.ACCOUNTING_SECONDS", None)
    with cluster.executor(keep=True) as executor:
        assert executor.submit(abs, -1).result() == 1
        assert len(cluster.runs()[0].stats().rows()) == 1


def test_a_run_that_could_not_be_closed_is_no_longer_in_use(cluster):
    with cluster.executor(keep=True) as executor:
        assert executor.submit(abs, -1).result() == 1
        [run] = cluster.runs()
        run.stats()
        hidden = (run.path / "ledger").rename(run.path / "hidden")
    hidden.rename(run.path / "ledger")
    cluster.attach(run.id).delete()
    assert cluster.runs() == []


def test_a_kept_run_is_closed_when_its_executor_is_dropped(cluster):
    future = cluster.executor(keep=True).submit(abs, -1)
    assert future.result() == 1
    [run] = cluster.runs()
    eventually(lambda: gc.collect(0) < 0 or not (run.path / "lease").exists())
    run.delete()
    assert cluster.runs() == []
