"""Every way for a call to fail, what the user is told, and running it again."""

import asyncio
import os
import signal
import sys
import threading
import traceback

import pytest
import work
from world import eventually, hog

import slurmfun
from slurmfun import State


def test_an_exception_arrives_as_itself_with_its_story(world, cluster, caplog):
    run = cluster.map(work.fail_on_odd, range(3))
    with pytest.raises(ValueError, match="odd: 1") as raised:
        run.result()
    [call] = run.failed
    job = call.job.wait()
    log = next(world.workdir.glob(f"{run.id}/logs/*/{job.id}.log"))
    story = "".join(traceback.format_exception(raised.value))
    for part in ("work.py", "in fail_on_odd", "call 1 of", job.id, str(log), "| working on 1", f"attach({run.id!r})"):
        assert part in story
    for part in ("call 1 failed", job.id, str(log), "| working on 1", "| ValueError: odd: 1"):
        assert part in caplog.text
    assert (call.index, call.state, run.state, job.state) == (1, State.failed, State.failed, State.failed)
    assert job.stats.exit_code != 0
    assert job.log(tail=1) == "ValueError: odd: 1\n"
    assert job.log().startswith("working on 1\nTraceback")
    assert [type(item) for item in run.result(return_exceptions=True)] == [int, ValueError, int]
    results = iter(run)
    assert next(results) == 0
    with pytest.raises(ValueError, match="odd: 1"):
        next(results)


def test_awkward_exceptions_and_results_fail_their_call_alone(cluster):
    class TwoArguments(Exception):
        def __init__(self, code, detail):
            super().__init__(f"{code}: {detail}")
            self.code = code

    class Prefixed(Exception):
        def __init__(self, detail):
            super().__init__(f"bad {detail}")

    def throw(error):
        raise error

    cases = [
        lambda: throw(TwoArguments(7, "seven")),
        lambda: throw(Prefixed("luck")),
        lambda: throw(FileNotFoundError(2, "gone", "a.txt")),
        lambda: throw(ValueError(threading.Lock())),
        lambda: sys.exit(0),
        lambda: next(iter(())),
        lambda: throw(StopAsyncIteration()),
        lambda: throw(KeyboardInterrupt()),
        lambda: throw(asyncio.CancelledError()),
        threading.Lock,
        lambda: throw(slurmfun.Continue()),
        lambda: "fine",
    ]
    run = cluster.map(lambda case: case(), cases, workers=1)
    two, prefixed, missing, *remote, unpicklable, unasked, fine = run.result(return_exceptions=True)
    assert (type(two), str(two), two.code) == (TwoArguments, "7: seven", 7)
    assert (type(prefixed), str(prefixed)) == (Prefixed, "bad luck")
    assert (type(missing), missing.errno, missing.filename) == (FileNotFoundError, 2, "a.txt")
    assert {type(error) for error in remote} == {slurmfun.RemoteError}
    names = ["ValueError", "SystemExit", "StopIteration", "StopAsyncIteration", "KeyboardInterrupt"]
    assert [error.type_name for error in remote] == [*names, "CancelledError"]
    assert "in throw" in remote[0].traceback
    assert type(unpicklable) is slurmfun.SerializationError
    assert "the result, a lock, cannot be pickled" in str(unpicklable)
    assert "needs the checkpoint= option" in str(unasked)
    assert fine == "fine"


def test_each_way_to_die_is_reported_and_resubmit_completes_the_run(cluster, slurm, stage):
    def live_or_die(fate):
        if stage.enter() == 1:
            {"raise": lambda: 1 / 0, "segfault": lambda: work.die(signal.SIGSEGV), "fine": str}.get(fate, str)()
            {"memory": lambda: hog(400), "time": stage.wait, "scancel": stage.wait}.get(fate, str)()
        return fate

    fates = ["raise", "segfault", "memory", "time", "scancel", "fine"]
    run = cluster.map(live_or_die, fates, mem="150M", time="1m")
    eventually(lambda: stage.runs(4))
    slurm("scancel", run.calls[4].job.id)
    assert [type(item).__name__ for item in run.result(return_exceptions=True)] == [
        *("ZeroDivisionError", "CrashError", "OutOfMemoryError", "TimeLimitError", "JobCancelledError", "str")
    ]
    assert [job.slurm_state for job in run.jobs[3:5]] == ["TIMEOUT", "CANCELLED"]
    assert [call.state for call in run.failed] == [*[State.failed] * 4, State.cancelled]
    assert run.resubmit(time="5m").result() == fates
    assert stage.counts(6) == [2, 2, 2, 2, 2, 1]
    assert slurm.job(run.calls[3].job).time_limit == 300
    assert slurm.job(run.calls[3].job).array.mem == 150


def test_resubmit_runs_only_what_failed(cluster, stage, caplog):
    run = cluster.map(lambda x: 1 / (stage.enter() - x), [0, 1, 1, 1])
    assert [call.index for call in run.wait().failed] == [1, 2, 3]
    assert run.resubmit([run.calls[0], run.calls[1]]) is run
    assert (run.done(), "resubmit leaves out 1 call" in caplog.text) == (False, True)
    assert [call.index for call in run.wait().failed] == [2, 3]
    assert run.resubmit([2], fn=lambda x: slurmfun.current().attempt).calls[2].result() == 2
    assert run.resubmit(workers=1).result() == [1, 1, 2, 2]
    assert [len(call.attempts) for call in run.calls] == [1, 2, 2, 2]
    assert "ZeroDivisionError" in run.calls[1].attempts[0].log()
    assert run.resubmit().result() == [1, 1, 2, 2]
    assert len(run.jobs) == 7
    for calls in ([4], [False, True]):
        with pytest.raises(slurmfun.OptionError, match="neither a call"):
            run.resubmit(calls)
    with pytest.raises(slurmfun.OptionError, match="cannot change name"):
        run.resubmit(name="other")


@pytest.mark.parametrize("workers", [None, 2])
def test_a_function_that_never_starts_is_a_setup_error(cluster, slurm, workers):
    class NeedsModule:
        def __reduce__(self):
            return __import__, ("absent_module",)

    def assert_never_starts(run, words):
        errors = run.result(return_exceptions=True)
        assert [(type(error), words in str(error)) for error in errors] == [(slurmfun.SetupError, True)] * 3
        assert len(run.jobs) == (workers or 3)

    needed = NeedsModule()
    missing = cluster.map(lambda x: needed, range(3), workers=workers, retries=1)
    assert_never_starts(missing, "No module named 'absent_module'")
    slurm.broken_nodes = dict.fromkeys(slurm.nodes, lambda: print("no such module") or os._exit(1))
    assert_never_starts(cluster.map(work.square, range(3), workers=workers), "no such module")


@pytest.mark.parametrize("workers", [None, 2])
@pytest.mark.parametrize("failure", [ZeroDivisionError, slurmfun.CrashError])
def test_stop_on_error_cancels_the_rest_and_raises_the_cause(cluster, stage, failure, workers):
    def first_waits(x):
        if x == 1:
            return 1 / 0 if failure is ZeroDivisionError else work.die()
        return stage.hold(x)

    run = cluster.map(first_waits, range(4), stop_on_error=True, workers=workers, max_running=2)
    for wait in (run.result, lambda: list(run)):
        with pytest.raises(failure):
            wait()
    assert [call.state for call in run.calls] == [State.cancelled, State.failed, State.cancelled, State.cancelled]
    assert "after call 1 failed" in str(run.calls[0].exception())
    assert [job.wait().state != State.finished for job in run.jobs[:2]] == [True, True]
    stage.open()
    assert run.resubmit(fn=abs).result() == [0, 1, 2, 3]


def test_stop_on_error_costs_one_scancel(cluster, slurm, stage):
    per_call = [{"mem": f"{100 + index % 2}M"} for index in range(30)]
    run = cluster.map(
        lambda x: stage.hold(x) if x else 1 / 0, range(30), stop_on_error=True, per_call=per_call, max_running=4
    )
    run.wait()
    assert len(slurm.calls("scancel")) == 1
    assert set(slurm.queued(run)) <= {run.calls[0].job.id}


def test_a_refusal_is_in_slurms_words_and_leaves_no_job(cluster, slurm, stage):
    refusal = 1, "", "sbatch: error: Batch job submission failed: Invalid partition name specified"
    slurm.wrap("sbatch", lambda argv, real: refusal if "--partition=nope" in argv else real())
    run = cluster.map(stage.hold, range(3), per_call=[{}, {}, {"partition": "nope"}])
    for wait in (run.submitted, run.result):
        with pytest.raises(slurmfun.SubmitError, match="Invalid partition name specified"):
            wait()
    assert len(run.jobs) == 2
    assert slurm.queued(run) == []
    stage.open()
    assert run.resubmit(partition="main").result() == [0, 1, 2]
