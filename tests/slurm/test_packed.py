"""Many short calls on a few jobs: `workers=N`."""

import functools
import os
import signal
import time
from collections import Counter

import pytest
import work
from support import eventually, on_login_node, on_slurm

import slurmfun
from slurmfun import State


def test_many_calls_share_a_few_jobs_and_files(place):
    run = place.cluster.map(work.square, range(50_000), workers=3)
    assert run.result() == [x * x for x in range(50_000)]
    assert len(run.jobs) == 3
    own = [path for path in (place.workdir / run.id).rglob("*") if "/code/" not in str(path)]
    assert 0 < len(own) < 250
    completed = list(run.as_completed())
    assert sorted(call.index for call in completed) == list(range(50_000))
    assert all(call.result() == call.index**2 for call in completed)
    assert run.calls[49_999].arguments() == (49_999,)


def test_each_call_has_its_own_exception_duration_and_output(cluster):
    def chatty(x):
        print(f"out {x}", end=" ")
        os.write(2, f"err {x}\n".encode())
        time.sleep(0.2 * (x == 3))
        return work.fail_on_odd(x)

    run = cluster.map(chatty, range(6), workers=1, chunksize=6).wait()
    assert [str(call.exception()) for call in run.failed] == ["odd: 1", "odd: 3", "odd: 5"]
    [note] = run.calls[3].exception().__notes__
    assert (
        [f"out {x}" in note for x in range(6)] == [f"err {x}" in note for x in range(6)] == [x == 3 for x in range(6)]
    )
    assert run.calls[3].elapsed.total_seconds() >= 0.2
    assert all(call.elapsed is not None and call.job == run.jobs[0] for call in run.calls)


def test_results_stream_in_while_the_job_runs(cluster, stage):
    run = cluster.map(lambda x: stage.hold(x) if x == 5 else x, range(10), workers=1, chunksize=10)
    results = iter(run)
    assert [next(results) for _ in range(5)] == [0, 1, 2, 3, 4]
    assert [call.state for call in run.calls[4:7]] == [State.finished, State.running, State.queued]
    assert "5 finished" in repr(run)
    assert (run.calls[5].job, run.calls[6].job) == (run.jobs[0], None)
    stage.open()
    assert list(results) == [5, 6, 7, 8, 9]


def test_chunksize_sets_the_slices(cluster, stage):
    def job(x):
        stage.enter()
        while x == 0 and not stage.runs(30):  # One worker alone would keep any slices together.
            time.sleep(0.05)
        time.sleep(0.02)
        return slurmfun.current().job_id

    jobs = cluster.map(job, range(100), workers=2, chunksize=30).result()
    assert jobs[0] != jobs[30]
    assert all(len(set(jobs[start : start + 30])) == 1 for start in range(0, 100, 30))


def test_a_long_call_holds_up_only_its_own_slice(cluster, stage):
    run = cluster.map(lambda x: x or stage.hold(x), range(2000), workers=2)
    eventually(lambda: "1,999 finished" in repr(run))
    stage.open()
    assert run.result() == list(range(2000))


def test_a_dead_worker_costs_only_the_call_that_it_was_in(cluster, stage):
    def step(x):
        print("in", x)
        return work.die(signal.SIGSEGV) if stage.enter() and x in (3, 14) else x

    run = cluster.map(step, range(20), workers=1, chunksize=10)
    assert [call.index for call in run.wait().failed] == [3, 14]
    error = run.calls[3].exception()
    assert (type(error), error.log_tail.startswith("in 3\n"), error.job) == (slurmfun.CrashError, True, run.jobs[0])
    assert stage.counts(20) == [1] * 20
    assert len(run.jobs) == 3


@on_login_node
def test_slurms_time_limit_hands_an_innocent_call_to_the_next_job(cluster, stage):
    run = cluster.map(
        lambda x: x if stage.enter() > 1 or x != 1 else stage.wait(), range(3), workers=1, chunksize=3, time="1m"
    )
    assert run.result() == [0, 1, 2]
    assert (run.jobs[0].slurm_state, stage.counts(3)) == ("TIMEOUT", [1, 2, 1])


@on_slurm
def test_workers_that_never_start_hold_nothing_up_and_are_cancelled(place):
    run = place.cluster.map(work.square, range(100), workers=3, hold=True).submitted()
    place.slurm("scontrol", "release", run.jobs[1].id)
    assert run.result() == [x * x for x in range(100)]
    assert [job.wait().state for job in run.jobs] == [State.cancelled, State.finished, State.cancelled]


@on_slurm
def test_workers_go_on_without_a_driver(place, scripts, stage):
    scripts.run(f"cluster.map(work.Stage({str(stage.path)!r}).hold, range(200), workers=2)", place=place)
    stage.open()
    eventually(lambda: stage.counts(200) == [1] * 200)
    eventually(lambda: place.cluster.runs()[0].state == State.finished)


@on_login_node
def test_a_requeued_worker_resumes_its_slice_without_a_driver(place, scripts, stage):
    code = f"""
        stage = work.Stage({str(stage.path)!r})
        run = cluster.map(lambda x: stage.hold(x) if x == 4 else stage.count(x), range(9), workers=1, chunksize=3)
        print(run.submitted().jobs[0].id)
    """
    job = scripts.run(code, place=place).stdout.strip()
    eventually(lambda: stage.runs(4))
    place.slurm("scontrol", "requeue", job)
    eventually(lambda: stage.runs(4) == 2)
    stage.open()
    eventually(lambda: stage.runs(8))
    run = place.cluster.attach("lambda")
    assert (run.result(), stage.counts(9), len(run.jobs)) == (list(range(9)), [1, 1, 1, 1, 2, 1, 1, 1, 1], 1)


def test_what_a_partial_holds_is_stored_once_and_read_once_a_job(place, stage):
    class Table:
        def __reduce__(self):
            return (lambda data: stage.enter(f"load-{os.getpid()}") and data), (bytes(5 << 20),)

    run = place.cluster.map(
        functools.partial(lambda table, x: (len(table), os.getpid()), Table()), range(300), workers=2
    )
    pids = Counter(pid for size, pid in run if size == 5 << 20)
    assert (pids.total(), {stage.runs(f"load-{pid}") for pid in pids}) == (300, {1})
    run.stats()
    assert sum(path.lstat().st_size for path in (place.workdir / run.id).rglob("*") if path.name != "lease") < 7 << 20


@pytest.mark.slow
def test_iterating_needs_memory_for_only_a_few_results(place, scripts):
    code = """
        assert sum(len(blob) for blob in cluster.map(bytes, [10 << 20] * 50, workers=2, keep=False)) == 500 << 20
        print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
    """
    assert int(scripts.run(code, place=place).stdout) < 200 << 10
