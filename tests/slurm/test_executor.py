"""`cluster.executor()` with real threads, signals, modules and child processes."""

import asyncio
import concurrent.futures as futures
import dataclasses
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


@locally
async def test_run_in_executor(cluster):
    loop = asyncio.get_running_loop()
    with cluster.executor() as executor:
        assert await asyncio.gather(*(loop.run_in_executor(executor, work.square, x) for x in (2, 3))) == [4, 9]


@locally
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


@locally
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
@pytest.mark.parametrize("workers", [None, 1])
def test_a_futures_traceback_has_none_of_our_frames(place, workers):
    with place.cluster.executor(workers=workers) as executor:
        trace = str(executor.submit(work.fail_on_odd, 1).exception().__cause__)
    assert "in fail_on_odd" in trace
    assert "slurmfun/" not in trace.replace(str(place.workdir), "")
