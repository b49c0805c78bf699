"""Mapping, in each of the three places."""

import asyncio
import itertools
import os
import time
from datetime import timedelta

import pytest
from support import locally, on_slurm

import slurmfun
from slurmfun import State

pytestmark = pytest.mark.quick


def test_results_come_in_input_order(cluster, stage):
    offset = 10
    run = cluster.map(lambda x, y: (x or stage.wait(time.sleep(0.3)), x * y + offset)[1], range(3), [4, 5, 6])
    assert ([call.result() for call in run.calls[1:]], run.calls[0].done()) == ([15, 22], False)
    stage.open()
    assert list(run) == [10, 15, 22]
    assert run.result() == [10, 15, 22]
    assert (run.state, run.done(), len(run), list(run.failed), run.name) == (State.finished, True, 3, [], "lambda")
    assert [call.job.id.partition("_")[2] for call in run.calls] == ["0", "1", "2"]
    assert len({job.id.partition("_")[0] for job in run.jobs}) == 1
    assert run.calls[0].elapsed >= timedelta(seconds=0.3)
    assert run.calls[-1].arguments() == (2, 6)


async def test_an_async_application_awaits_and_iterates(cluster):
    async def double(x):
        await asyncio.sleep(0.01)
        return 2 * x

    run = await cluster.map(double, range(3)).submitted_async()
    assert sorted([(call.index, await call) async for call in run.as_completed()]) == [(0, 0), (1, 2), (2, 4)]
    assert [value async for value in run] == await run == [0, 2, 4]
    job = await run.jobs[0]
    assert (job.state, job.slurm_state, await job.log_async()) == (State.finished, "COMPLETED", "")
    assert await run.calls[1].arguments_async() == (1,)


def test_a_call_knows_itself_and_its_settings(place, tmp_path):
    def look():
        now = slurmfun.current()
        (now.dir / "note").write_text("kept")
        return now.index, now.attempt, now.job_id, now.rank, now.size, now.stopping, os.getcwd(), dict(os.environ)

    options = {"env": {"TYPED": "a 'b' $(c)\nd"}, "setup": ["export FROM_SETUP=1", "true"]}
    here, there = (place.cluster.options(**options, **more).submit(look) for more in ({}, {"chdir": "/usr"}))
    *facts, cwd, environment = here.result()
    assert facts == [0, 1, here.job.id, 0, 1, False]
    assert cwd == (environment["HOME"] if place.kind == "ssh" else str(tmp_path))
    assert (environment["TYPED"], environment["FROM_SETUP"], there.result()[6]) == ("a 'b' $(c)\nd", "1", "/usr")
    assert (place.workdir / here.run.id / "calls/0/note").read_text() == "kept"
    with pytest.raises(slurmfun.SlurmfunError, match="only inside"):
        slurmfun.current()


def test_classes_from_main_come_back_as_themselves_and_unchanged(place, scripts):
    definitions = """
        import dataclasses, enum
        RATE = 1
        class Colour(enum.Enum):
            RED = 1
        @dataclasses.dataclass
        class Point:
            x: int
            def scaled(self):
                return self.x * RATE
        class Oops(Exception):
            pass
        def move(point):
            if point.x == 2:
                raise Oops("two")
            return Point(point.x + 1), Colour.RED
    """
    check = """
        (point, colour), error = run.result(return_exceptions=True)
        assert (point, colour, type(error)) == (Point(2), Colour.RED, Oops)
        RATE = 10
        assert Point(1).scaled() == 10 and point.scaled() == 20
    """
    scripts.run(definitions + "\n        run = cluster.map(move, [Point(1), Point(2)])" + check, place=place)
    scripts.run(definitions + "\n        run = cluster.attach('move')" + check, place=place)
    point, _ = place.cluster.attach("move").calls[0].result()  # This process has no such class.
    assert (type(point).__name__, point.scaled()) == ("Point", 2)


@locally
def test_what_scripts_really_define_works_in_a_job(place, scripts):
    code = """
        import dataclasses, functools, multiprocessing, pickle
        @functools.cache
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
        @dataclasses.dataclass(slots=True)
        class Slim:
            x: int
        class Lazy:
            @functools.cached_property
            def value(self):
                return 7
        def square(x):
            return x * x
        def main(slim):
            with multiprocessing.get_context("fork").Pool(2) as pool:
                return pickle.loads(pickle.dumps(slim)), fibonacci(80), Lazy().value, pool.map(square, [2, 3])
        assert cluster.submit(main, Slim(1)).result() == (Slim(1), 23416728348467685, 7, [4, 9])
    """
    assert scripts.run(code, place=place).stderr == ""


def test_statistics_cover_a_short_job(cluster):
    def busy():
        ballast = b"x" * (100 << 20)
        with open(slurmfun.current().dir / "out", "wb") as file:
            file.write(ballast[: 5 << 20])
        while time.process_time() < 0.3:
            pass

    call = cluster.submit(busy)
    call.result()
    stats = call.job.wait().stats
    assert 100 << 20 < stats.max_rss < 300 << 20
    assert stats.max_vmsize >= stats.max_rss
    assert 5 << 20 <= stats.disk_write < 6 << 20
    assert stats.disk_read > 0
    assert stats.cpu_time >= timedelta(seconds=0.3)
    assert stats.elapsed > timedelta(0)
    assert stats.queue_wait >= timedelta(0)
    assert (stats.exit_code, stats.signal) == (0, None)


def test_a_large_value_makes_the_trip_both_ways(cluster):
    blob = os.urandom(9 << 20)
    assert cluster.submit(lambda data: data[::-1], blob).result() == blob[::-1]


def test_max_running_caps_the_jobs(cluster):
    def overlap(x):
        began = time.time()
        time.sleep(0.3)
        return began, time.time()

    spans = sorted(cluster.map(overlap, range(3), max_running=1))
    assert [earlier[1] <= later[0] for earlier, later in itertools.pairwise(spans)] == [True, True]


@on_slurm
def test_only_what_was_asked_for_is_requested(place, stage):
    run = place.cluster.map(stage.hold, [1], mem="0.5 GiB", time="1h30m", cpus=2, sbatch="-pmain --comment 'a=b'")
    plain = place.cluster.map(stage.hold, [1])
    shown, default = (place.slurm.show(each.submitted().jobs[0].id) for each in (run, plain))
    asked = [shown[key] for key in ("MinMemoryNode", "TimeLimit", "CPUs/Task", "Comment", "JobName")]
    assert asked == ["512M", "01:30:00", "2", "a=b", "hold"]
    assert (default["MinMemoryCPU"], default["TimeLimit"], default["CPUs/Task"]) == ("500M", "01:00:00", "1")


@on_slurm
def test_per_call_gives_calls_their_own_resources(cluster):
    def given(size):
        return [os.environ[f"SLURM_{name}"] for name in ("JOB_PARTITION", "MEM_PER_NODE", "CPUS_ON_NODE")]

    big = {"partition": "short", "mem": "300M", "cpus": 2}
    run = cluster.map(given, [1, 9], mem_per_cpu="100M", per_call=[{"mem": "100M"}, big])
    assert run.result() == [["main", "100", "1"], ["short", "300", "2"]]
