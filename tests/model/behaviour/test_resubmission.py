"""What a resubmission, or a cancellation, means for calls that something else has already taken up."""

import functools
import statistics
import time

import pytest
from world import eventually

from slurmfun import DependencyError, JobCancelledError
from slurmfun._run.open_run import OpenRun
from slurmfun._workspace.stages.held_calls import HeldCalls


def fails_then_holds(stage, x):
    if stage.enter() == 1:
        raise ValueError("not yet")
    return stage.wait(f"old {x}")


def corrected(stage, x):
    stage.enter("corrected")
    return stage.wait(f"new {x}")


@pytest.fixture(params=[None, 1], ids=["jobs", "workers"])
def resubmitted(request, cluster, stage):
    """A run whose call 0 is in its job for the second time, and whose call 1 waits for its turn."""
    function = functools.partial(fails_then_holds, stage)
    run = cluster.map(function, [0, 1], max_running=1, workers=request.param).wait().resubmit()
    eventually(lambda: stage.runs(0) == 2 and run.calls[0].state == "running")
    return run


def test_a_corrected_function_reaches_what_an_earlier_resubmission_has_started(resubmitted, stage):
    resubmitted.resubmit(fn=functools.partial(corrected, stage))
    eventually(lambda: stage.runs("corrected"))
    stage.open()
    assert resubmitted.result() == ["new 0", "new 1"]


def test_the_same_correction_again_starts_nothing_anew(world, resubmitted, stage):
    for _ in range(3):
        resubmitted.resubmit(fn=functools.partial(corrected, stage))
        world.sleep(30)
    assert stage.runs("corrected") == 1


def test_other_resources_reach_only_the_calls_that_wait(world, resubmitted, slurm, stage):
    resubmitted.resubmit(mem="2G")
    world.sleep(30)
    stage.open()
    assert (resubmitted.result(), stage.counts(2)) == (["old 0", "old 1"], [2, 2])
    assert [slurm.job(call.job).array.mem for call in resubmitted.calls] == [500, 2048]


def test_calls_that_are_not_named_and_those_of_the_map_itself_are_left_alone(world, cluster, resubmitted, stage):
    first_try = cluster.map(stage.wait, ["old"]).submitted()
    for run, calls in ((resubmitted, [1]), (first_try, None)):
        run.resubmit(calls, fn=functools.partial(corrected, stage))
    world.sleep(30)
    stage.open()
    assert (resubmitted.result(), first_try.result()) == (["old 0", "new 1"], ["old"])


def test_a_correction_reaches_a_revived_call_that_is_running(cluster, stage):
    first = cluster.map(lambda x: 1 / (stage.enter("first") - 1), [0])
    second = cluster.map(stage.hold, first).wait()
    first.resubmit()
    eventually(lambda: stage.runs(0))
    second.resubmit(fn=functools.partial(corrected, stage))
    eventually(lambda: stage.runs("corrected"))
    stage.open()
    assert second.result() == ["new 1.0"]


@pytest.mark.parametrize("by_another_process", [False, True])
def test_a_cancelled_stage_stays_so_until_it_is_resubmitted(world, cluster, stage, by_another_process):
    first = cluster.map(lambda x: 1 / (stage.enter(f"first {x}") - 1), [0, 1], name="first")
    second = cluster.map(stage.count, first).wait()
    second.calls[0].cancel()
    world.sleep(5)
    with world.script() if by_another_process else world.process:
        cluster.attach("first").resubmit().wait()
    assert (second.wait().calls[1].result(), stage.counts(2)) == (1, [0, 1])
    assert isinstance(second.calls[0].exception(), DependencyError)
    assert second.resubmit().result() == [1, 1]


@pytest.mark.parametrize("kind", ["map", "call", "executor"])
def test_cancelling_a_stage_does_not_wait_for_an_earlier_one_to_be_stored(world, cluster, kind):
    world.delay_request = lambda name, calls: 3600 * (name == "publish" and "/slow-" in calls[0][1])
    first, began = cluster.map(abs, [-1], name="slow"), world.now
    if kind == "executor":
        later = cluster.executor().submit(str, first.calls[0]).call
    else:
        later = cluster.map(str, first) if kind == "map" else cluster.submit(str, first.calls[0])
    world.sleep(5)
    later.cancel()
    with pytest.raises(JobCancelledError):
        later.result()
    assert world.now - began < 30


def test_the_error_of_a_long_chain_has_a_few_causes_and_ends_in_the_first(cluster):
    state = cluster.submit(lambda: time.sleep(5) or 1 / 0)
    for _ in range(12):
        state = cluster.submit(abs, state)
    causes = [state.exception()]
    while causes[-1].__cause__:
        causes.append(causes[-1].__cause__)
    assert [type(each) for each in causes[:6]] == [DependencyError] * 5 + [ZeroDivisionError]
    assert str(causes[0]).count("call 0 of run") == 2


def test_a_stage_that_gathers_many_calls_reads_each_of_their_views_only_a_few_times(world, cluster, monkeypatch):
    reads, costs, view, look = [], [], OpenRun.view.fget, HeldCalls._sources

    async def count(held_calls):
        before, sources = len(reads), await look(held_calls)
        costs.append(len(reads) - before)
        return sources

    monkeypatch.setattr(OpenRun, "view", property(lambda run: reads.append(run) or view(run)))
    monkeypatch.setattr(HeldCalls, "_sources", count)
    parts = [cluster.submit(lambda x: time.sleep(5) or x, x) for x in range(12)]
    assert cluster.submit(sum, parts).result() == 66
    assert statistics.median(costs) < 4 * len(parts)
