"""Many short calls on a few jobs: `workers=N`."""

import functools
import os
import signal
import time
from collections import Counter

import work
from world import eventually

import slurmfun
from slurmfun import State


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
        time.sleep(0.01)  # A call that takes no time at all is taken to have printed nothing.
        return work.die(signal.SIGSEGV) if stage.enter() and x in (3, 14) else x

    run = cluster.map(step, range(20), workers=1, chunksize=10)
    assert [call.index for call in run.wait().failed] == [3, 14]
    error = run.calls[3].exception()
    assert (type(error), error.log_tail.startswith("in 3\n"), error.job) == (slurmfun.CrashError, True, run.jobs[0])
    assert stage.counts(20) == [1] * 20
    assert len(run.jobs) == 3


def test_slurms_time_limit_hands_an_innocent_call_to_the_next_job(cluster, stage):
    run = cluster.map(
        lambda x: x if stage.enter() > 1 or x != 1 else stage.wait(), range(3), workers=1, chunksize=3, time="1m"
    )
    assert run.result() == [0, 1, 2]
    assert (run.jobs[0].slurm_state, stage.counts(3)) == ("TIMEOUT", [1, 2, 1])


def test_workers_that_never_start_hold_nothing_up_and_are_cancelled(cluster, slurm):
    run = cluster.map(work.square, range(100), workers=3, hold=True).submitted()
    slurm("scontrol", "release", run.jobs[1].id)
    assert run.result() == [x * x for x in range(100)]
    assert [job.wait().state for job in run.jobs] == [State.cancelled, State.finished, State.cancelled]


def test_workers_go_on_without_a_driver(world, cluster, stage):
    with world.script():
        cluster.map(stage.hold, range(200), workers=2)
    stage.open()
    world.until_queue_is_empty()
    assert (stage.counts(200), cluster.runs()[0].state) == ([1] * 200, State.finished)


def test_a_requeued_worker_resumes_its_slice_without_a_driver(world, cluster, slurm, stage):
    with world.script():
        run = cluster.map(lambda x: stage.hold(x) if x == 4 else stage.count(x), range(9), workers=1, chunksize=3)
        job = run.submitted().jobs[0].id
    eventually(lambda: stage.runs(4))
    slurm("scontrol", "requeue", job)
    eventually(lambda: stage.runs(4) == 2)
    stage.open()
    eventually(lambda: stage.runs(8))
    run = cluster.attach("lambda")
    assert (run.result(), stage.counts(9), len(run.jobs)) == (list(range(9)), [1, 1, 1, 1, 2, 1, 1, 1, 1], 1)


def test_what_a_partial_holds_is_stored_once_and_read_once_a_job(world, cluster, stage):
    class Table:
        def __reduce__(self):
            return (lambda data: stage.enter(f"load-{os.getpid()}") and data), (bytes(5 << 20),)

    run = cluster.map(functools.partial(lambda table, x: (len(table), os.getpid()), Table()), range(300), workers=2)
    pids = Counter(pid for size, pid in run if size == 5 << 20)
    assert (pids.total(), {stage.runs(f"load-{pid}") for pid in pids}) == (300, {1})
    run.stats()
    assert sum(path.lstat().st_size for path in (world.workdir / run.id).rglob("*") if path.name != "lease") < 7 << 20
