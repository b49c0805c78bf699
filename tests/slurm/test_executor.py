"""`cluster.executor()` keeps the promises of `concurrent.futures.Executor`."""

import asyncio
import concurrent.futures as futures
import dataclasses
import functools
import gc
import operator
import os
import signal
import threading

import pytest
import work
from support import eventually, locally, on_login_node

import slurmfun


def runs_in(place):
    return sorted(path.name for path in place.workdir.glob("[!.]*"))


@pytest.mark.usefixtures("one_wave")
def test_futures_of_different_functions_share_a_run_that_is_then_deleted(place, cluster):
    @dataclasses.dataclass
    class Point:
        x: int

    async def later(x):
        await asyncio.sleep(0)
        return -x

    with cluster.executor() as executor:
        assert isinstance(executor, futures.Executor)
        submitted = [
            executor.submit(work.square, 3),
            executor.submit(lambda point, *, by: Point(point.x + by), Point(1), by=4),
            executor.submit(later, 2),
        ]
        last = executor.submit(lambda: (slurmfun.current().index, slurmfun.current().dir))
        assert set(futures.as_completed(submitted)) == futures.wait(submitted).done == set(submitted)
    assert [future.result() for future in submitted] == [9, Point(5), -2]
    index, directory = last.result()
    assert (index, directory.is_relative_to(place.workdir)) == (3, True)
    assert runs_in(place) == []
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(work.square, 1)


@on_login_node
def test_200_submissions_cost_a_handful_of_sbatch_calls(cluster, wrap):
    wrap("sbatch")
    with cluster.executor(workers=2) as executor:
        submitted = [executor.submit(functools.partial(operator.mul, x), x) for x in range(200)]
    assert [future.result() for future in submitted] == [x * x for x in range(200)]
    assert 1 <= len(wrap.calls("sbatch")) <= 5


@on_login_node
def test_map_with_chunks_and_a_timeout(cluster, stage):
    with cluster.executor() as executor:
        assert list(executor.map(operator.sub, [5, 7, 9], [1, 2])) == [4, 5]
        jobs = list(executor.map(lambda _: slurmfun.current().job_id, range(5), chunksize=3))
        assert jobs == [jobs[0]] * 3 + [jobs[3]] * 2
        assert jobs[0] != jobs[3]
        with pytest.raises(TimeoutError):
            next(executor.map(stage.hold, [1], timeout=0.01))
        stage.open()


@on_login_node
async def test_run_in_executor(cluster):
    loop = asyncio.get_running_loop()
    with cluster.executor() as executor:
        assert await asyncio.gather(*(loop.run_in_executor(executor, work.square, x) for x in (2, 3))) == [4, 9]


@on_login_node
@pytest.mark.usefixtures("one_wave")
def test_a_failure_is_its_own_futures_and_keeps_the_run(place, cluster):
    with cluster.executor() as executor:
        good, bad, dead = *(executor.submit(work.fail_on_odd, x) for x in (2, 3)), executor.submit(work.die)
        assert futures.wait([good, bad], return_when=futures.FIRST_EXCEPTION).done >= {bad}
    assert (good.result(), repr(bad.exception())) == (2, "ValueError('odd: 3')")
    assert isinstance(dead.exception(), slurmfun.CrashError)
    assert cluster.attach("fail_on_odd").id in runs_in(place)


@on_login_node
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


@on_login_node
@pytest.mark.usefixtures("one_wave")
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


@pytest.mark.usefixtures("one_wave")
def test_cancelling_stops_queued_jobs_and_spares_running_ones(place, cluster, stage):
    executor = cluster.executor(max_running=1)
    first, second, third = (executor.submit(stage.hold, x) for x in range(3))
    eventually(first.running)
    assert (first.cancel(), second.running(), second.cancel(), second.cancel()) == (False, False, True, True)
    assert futures.wait([second]).done == {second}
    executor.shutdown(wait=False, cancel_futures=True)
    assert third.cancelled()
    [run] = cluster.runs()
    eventually(lambda: [call.state for call in run.calls] == ["running", "cancelled", "cancelled"])
    if place.slurm:
        eventually(lambda: len(place.slurm.queued(run)) == 1)
    stage.open()
    executor.shutdown()
    assert (first.result(), stage.counts(3), runs_in(place)) == (0, [1, 0, 0], [])


@on_login_node
@pytest.mark.usefixtures("one_wave")
def test_jobs_that_wait_in_the_queue_are_gone_after_shutdown(place, cluster):
    executor = cluster.executor(begin="now+1hour")
    submitted = [executor.submit(work.square, x) for x in range(3)]
    [run] = eventually(lambda: runs_in(place))
    eventually(lambda: len(place.slurm.queued(run)) == 3)
    executor.shutdown(cancel_futures=True)
    assert all(future.cancelled() for future in submitted)
    assert (place.slurm.queued(run), runs_in(place)) == ([], [])


@on_login_node
def test_max_running_holds_across_runs_and_what_is_cancelled_early_is_never_sent(cluster, stage, wrap):
    wrap("sbatch")
    with cluster.executor(max_running=1) as executor:
        eventually(executor.submit(stage.hold, 0).running)
        assert executor.submit(stage.enter, "cancelled").cancel()
        behind = executor.submit((stage.path / "open").exists)
        assert futures.wait([behind], timeout=2).not_done == {behind}
        assert len(wrap.calls("sbatch")) == 1
        stage.open()
    assert (behind.result(), stage.runs("cancelled"), len(wrap.calls("sbatch"))) == (True, 0, 2)


@on_login_node
def test_callbacks_and_unpickling_stay_off_our_own_loop(cluster, stage):
    class Witness:
        def __reduce__(self):
            return eval, ("__import__('threading').current_thread().name",)

    followed = futures.Future()

    def follow_up(future):
        followed.set_result((threading.current_thread().name, executor.submit(work.square, 5).result()))
        executor.shutdown()

    executor = cluster.executor()
    future = executor.submit(lambda: stage.wait(Witness()))
    future.add_done_callback(follow_up)
    stage.open()
    assert (future.result(), followed.result()) == ("slurmfun-executor", ("slurmfun-executor", 25))
    executor.shutdown()
    assert "slurmfun-executor" not in [thread.name for thread in threading.enumerate()]


@on_login_node
@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"partition": "nowhere"}, slurmfun.SubmitError),
        ({"workdir": "/dev/null/runs"}, slurmfun.SubmitError),
        ({"nodes": 2}, slurmfun.OptionError),
    ],
)
def test_a_run_that_cannot_start_fails_every_future(cluster, options, error):
    with cluster.executor(**options) as executor:
        submitted = [executor.submit(work.square, x) for x in range(2)]
    assert [type(future.exception(0)) for future in submitted] == [error, error]


@on_login_node
def test_a_program_waits_for_its_futures_before_it_exits(place, scripts):
    code = "cluster.executor().submit(work.square, 7).add_done_callback(lambda future: print(future.result()))"
    done = scripts.run(code, place=place)
    assert (done.stdout, done.stderr, runs_in(place)) == ("49\n", "", [])


@on_login_node
def test_ctrl_c_cancels_running_jobs(place, scripts, stage):
    code = f"""
        with cluster.executor() as executor:
            future = executor.submit(work.Stage({str(stage.path)!r}).hold, 0)
            future.add_done_callback(lambda future: print(future.cancelled()))
            future.result()
    """
    script = scripts.start(code, place=place)
    eventually(lambda: stage.runs(0))
    [run] = runs_in(place)
    script.send_signal(signal.SIGINT)
    assert script.communicate()[0] == "True\n"
    assert place.slurm.queued(run) == []


@pytest.mark.parametrize("workers", [None, 1])
def test_an_executor_is_one_run_that_grows_until_it_is_shut_down(place, scripts, workers):
    class Later(int):
        pass

    with place.cluster.executor(name="grows", keep=True, workers=workers) as executor:
        assert executor.submit(pow, 2, exp=3).result() == 8
        run = place.cluster.attach("grows")
        assert (len(run), run.result()) == (1, [8])
        assert type(executor.submit(lambda x: Later(x + 1), Later(4)).result()) is Later
        assert isinstance(executor.submit(work.fail_on_odd, 1).exception(), ValueError)
    assert (runs_in(place), len(run)) == ([run.id], 3)
    assert [(call.arguments(), call.arguments().kwargs) for call in run.calls] == [
        ((2,), {"exp": 3}),
        ((4,), {}),
        ((1,), {}),
    ]
    assert "slurmfun/" not in str(run.calls[2].exception().__cause__).replace(str(place.workdir), "")
    code = "print(cluster.attach('grows').resubmit(fn=lambda x: -x).result())"
    assert scripts.run(code, place=place).stdout == "[8, 5, -1]\n"


@on_login_node
def test_a_later_call_does_not_wait_for_an_earlier_one_while_a_worker_is_free(place, stage):
    with place.cluster.executor(workers=2) as executor:
        eventually((held := executor.submit(stage.hold, 0)).running)
        assert [executor.submit(work.square, x).result() for x in (2, 3)] == [4, 9]
        assert (held.done(), len(runs_in(place))) == (False, 1)
        stage.open()


@locally
def test_later_calls_get_the_modules_as_they_are_then(cluster, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def read_version():
        import versioned

        return versioned.NUMBER

    with cluster.executor(keep=True, workers=1) as executor:
        for number in (1, 22):
            (tmp_path / "versioned.py").write_text(f"NUMBER = {number}")
            assert executor.submit(read_version).result() == number
    assert len(cluster.runs()) == 1


@on_login_node
def test_a_refusal_fails_only_the_calls_that_it_was_for(cluster, stage, wrap):
    wrap("sbatch", "[ $call = 2 ] && { echo 'sbatch: error: Batch job submission failed: Invalid qos' >&2; exit 1; }")
    with cluster.executor() as executor:
        eventually((held := executor.submit(stage.hold, 7)).running)
        assert isinstance(executor.submit(abs, -1).exception(), slurmfun.SubmitError)
        assert executor.submit(abs, -2).result() == 2
        stage.open()
    assert held.result() == 7


@locally
def test_an_executor_outlasts_workers_that_could_not_start_and_a_run_that_was_deleted(cluster, tmp_path):
    with cluster.executor(keep=True, workers=1, setup=f"test -e {tmp_path}/ready") as executor:
        assert isinstance(executor.submit(abs, -1).exception(), slurmfun.SetupError)
        (tmp_path / "ready").touch()
        assert executor.submit(abs, -2).result() == 2
        [run] = cluster.runs()
        with pytest.raises(slurmfun.SlurmfunError, match="executor that is in use"):
            run.delete()
        run.path.rename(tmp_path / "moved by hand")
        assert executor.submit(abs, -3).result() == 3
    assert [run.result() for run in cluster.runs()] == [[3]]


@locally
@pytest.mark.parametrize("max_running", [None, 2])
def test_an_executor_that_is_never_idle_moves_on_to_new_runs(place, stage, monkeypatch, max_running):
    monkeypatch.setattr("slurmfun._api.executor.executor_run._GROUPS_IF_NOT_KEPT", 2)
    with place.cluster.executor(max_running=max_running) as executor:
        eventually(executor.submit(stage.hold, 0).running)
        assert executor.submit(abs, -1).result() == 1
        in_next_run = executor.submit(lambda: slurmfun.current().index)
        assert bool(futures.wait([in_next_run], timeout=2 if max_running else None).done) == (not max_running)
        stage.open()
    assert (in_next_run.result(), runs_in(place)) == (0, [])


@locally
def test_a_callback_can_wait_for_another_future(cluster, stage):
    seen = futures.Future()

    def wait_for_second(_):
        stage.open()
        seen.set_result(futures.wait([second]).done.pop().result())

    with cluster.executor() as executor:
        first, second = executor.submit(work.Stage(stage.path / "first").wait), executor.submit(stage.wait, "second")
        first.add_done_callback(wait_for_second)
        (stage.path / "first/open").touch()
    assert seen.result(0) == "second"


@locally
def test_chunks_of_an_async_function_are_awaited(cluster):
    async def double(x):
        return 2 * x

    with cluster.executor() as executor:
        assert list(executor.map(double, range(3), chunksize=2)) == [0, 2, 4]


@locally
def test_a_spawned_pool_finds_the_scripts_functions(place, scripts):
    code = """
        import multiprocessing
        def square(x):
            return x * x
        def squares(xs):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return pool.map(square, xs)
        with cluster.executor(workers=1) as executor:
            print(executor.submit(abs, -1).result(), executor.submit(squares, [2, 3]).result())
    """
    assert scripts.run(code, place=place).stdout == "1 [4, 9]\n"


@locally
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


@on_login_node
def test_another_process_neither_drives_nor_deletes_the_run_of_an_executor_in_use(place, scripts, stage, monkeypatch):
    monkeypatch.setenv("DATASET", "mine")
    code = """
        run = cluster.attach("shared")
        try:
            run.wait().delete()
        except slurmfun.SlurmfunError as error:
            print(error)
        run.resubmit().wait()
    """
    with place.cluster.executor(name="shared", keep=True) as executor:
        assert executor.submit(lambda: (stage.enter() > 1 and stage.wait()) or 1 / 0).exception()
        other = scripts.start(code, place=place, env={"DATASET": "theirs"})
        eventually(lambda: stage.runs(0) == 2)
        assert executor.submit(lambda: os.environ["DATASET"]).result() == "mine"
        stage.open()
    assert "executor that is in use" in other.communicate()[0]


@locally
def test_a_resubmitted_call_keeps_its_own_function_modules_and_directory(cluster, stage, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def describe():
        import versioned

        return 1 / (stage.enter() - 1) and (versioned.NUMBER, os.path.basename(os.getcwd()))

    with cluster.executor(keep=True) as executor:
        for number in (1, 22, 333):
            (tmp_path / "versioned.py").write_text(f"NUMBER = {number}")
            (folder := tmp_path / f"folder {number}").mkdir()
            monkeypatch.chdir(folder)
            assert isinstance(executor.submit(describe).exception(), ZeroDivisionError)
    [run] = cluster.runs()
    assert run.resubmit([2], fn=lambda: "corrected").calls[2].result() == "corrected"
    with pytest.raises(slurmfun.OptionError, match=r"versioned\.py changed"):
        run.resubmit()
    assert run.resubmit(code="original").result() == [(1, "folder 1"), (22, "folder 22"), "corrected"]


@locally
def test_a_failed_request_is_the_affair_of_whoever_made_it(place, stage, monkeypatch):
    with place.cluster.executor(name="shared", keep=True) as executor:
        assert executor.submit(work.fail_on_odd, 1).exception()
        held = executor.submit(stage.hold, 7)
        eventually(lambda: stage.runs(1))
        [archive] = (place.workdir / ".packages").iterdir()
        with monkeypatch.context() as patch:
            patch.setattr("slurmfun._provision.bundle.name", lambda: "upgraded.zip")
            archive.unlink()
            run = place.cluster.attach("shared").resubmit()
            eventually(lambda: run.calls[0].done())
        stage.open()
        assert held.result() == 7
    with pytest.raises(slurmfun.SubmitError, match="is gone"):
        run.wait()


@locally
def test_an_executor_works_in_a_forked_child_and_ends_before_earlier_exit_handlers(place, scripts, stage):
    code = f"""
        import atexit
        slurmfun.map
        atexit.register(lambda: print(held.done()))
        stage, executor = work.Stage({str(stage.path)!r}), cluster.executor()
        held = executor.submit(stage.hold, 1)
        while not stage.runs(0):
            time.sleep(0.05)
        if (child := os.fork()) == 0:
            print(executor.submit(abs, -7).result())
            os._exit(0)
        os.waitpid(child, 0)
        stage.open()
    """
    assert scripts.run(code, place=place).stdout == "7\nTrue\n"


@locally
def test_a_resubmission_that_stops_on_error_spares_the_other_futures(cluster, stage):
    with cluster.executor(keep=True) as executor:
        assert executor.submit(work.fail_on_odd, 1).exception()
        eventually((held := executor.submit(stage.hold, 7)).running)
        [run] = cluster.runs()
        assert isinstance(run.resubmit(stop_on_error=True).calls[0].exception(), ValueError)
        stage.open()
    assert held.result() == 7


@locally
def test_statistics_do_not_wait_for_the_executor_to_shut_down(cluster, monkeypatch):
    monkeypatch.setattr("slurmfun._workspace.reference.ACCOUNTING_SECONDS", None)
    with cluster.executor(keep=True) as executor:
        assert executor.submit(abs, -1).result() == 1
        assert len(cluster.runs()[0].stats().rows()) == 1


@locally
def test_a_run_that_could_not_be_closed_is_no_longer_in_use(cluster):
    with cluster.executor(keep=True) as executor:
        assert executor.submit(abs, -1).result() == 1
        [run] = cluster.runs()
        run.stats()
        hidden = (run.path / "ledger").rename(run.path / "hidden")
    hidden.rename(run.path / "ledger")
    cluster.attach(run.id).delete()
    assert cluster.runs() == []


@locally
def test_a_kept_run_is_closed_when_its_executor_is_dropped(cluster):
    future = cluster.executor(keep=True).submit(abs, -1)
    assert future.result() == 1
    [run] = cluster.runs()
    eventually(lambda: gc.collect() < 0 or not (run.path / "lease").exists())
    run.delete()
    assert cluster.runs() == []
