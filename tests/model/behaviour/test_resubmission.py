"""What a resubmission, or a cancellation, means for calls that something else has already taken up."""

import functools
import os
import statistics
import time

import pytest
from world import eventually

from slurmfun import DependencyError, JobCancelledError, RunNotFoundError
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


@pytest.mark.parametrize("how", ["scancel is late", "another process asks", "it was cancelled first"])
def test_a_result_that_the_replaced_function_still_stores_is_void(world, cluster, resubmitted, slurm, stage, how):
    function = functools.partial(corrected, stage)
    world.sleep(302)
    if how == "another process asks":
        with world.script():
            cluster.attach(resubmitted.id).resubmit(fn=function)
    else:
        slurm.go_down(30)
        if how == "it was cancelled first":
            resubmitted.cancel()
        resubmitted.resubmit(fn=function)
        world.sleep(10)
    stage.open()
    assert resubmitted.result() == ["new 0", "new 1"]
    with world.script():
        assert cluster.attach(resubmitted.id).result() == ["new 0", "new 1"]


def test_a_result_that_is_passed_on_while_a_correction_is_uploaded_stands(world, cluster, slurm, stage):
    def upload_slowly(name, calls):
        if name != "write" or world.clock.process is world.process:
            return 0
        world.delay_request = lambda name, calls: 0
        stage.open()
        return 15

    slurm.linger_seconds = 60  # The ledger has the result only once its job, or the run, has ended.
    first = cluster.map(lambda x: time.sleep(500) if x else fails_then_holds(stage, x), [0, 1])
    second = cluster.map(str, first)
    second.calls[0].exception()
    second.resubmit()
    eventually(lambda: stage.runs(0) == 2)
    with world.script():
        world.delay_request = upload_slowly
        cluster.attach(first.id).resubmit(fn=functools.partial(corrected, stage))
    assert (second.result()[0], first.result()[0]) == ("old 0", "old 0")


@pytest.mark.parametrize("workers", [None, 1])
def test_a_resubmitted_call_is_not_running_in_its_old_job(world, cluster, slurm, stage, workers):
    slurm.jobs_ignore_sigterm = True
    run = cluster.map(stage.hold, [1], workers=workers)
    eventually(lambda: stage.runs(0) and run.calls[0].state == "running")
    run.cancel()
    run.resubmit()
    world.sleep(1)
    assert (run.calls[0].state, stage.runs(0)) == ("queued", 1)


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


@pytest.mark.parametrize("asked", ["first", "second"])
def test_current_code_reaches_a_resubmitted_input_that_is_running(world, cluster, stage, tmp_path, monkeypatch, asked):
    """All processes here share their modules, so only the count shows that the call has started anew."""
    (module := tmp_path / f"mended_{asked}.py").write_text("DIVISOR = 0")
    monkeypatch.syspath_prepend(tmp_path)
    runs = {"first": cluster.map(functools.partial(fails_then_holds, stage), [0], ship=[module.stem])}
    runs["second"] = cluster.map(str, runs["first"]).wait().resubmit()
    eventually(lambda: stage.runs(0) == 2)
    module.write_text("DIVISOR = 10")
    runs[asked].resubmit(code="current")
    world.sleep(60)
    stage.open()
    assert (runs["second"].result(), stage.runs(0)) == (["old 0"], 3)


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


@pytest.mark.parametrize("workers", [None, 1])
def test_cancelling_a_future_on_a_slow_disk_spares_the_others(world, cluster, slurm, stage, workers):
    with cluster.executor(workers=workers) as executor:
        first = executor.submit(stage.hold, 1)
        eventually(lambda: stage.runs(0))
        world.sleep(10)
        until = world.now + 10
        world.delay_request = lambda name, calls: 8 if world.now < until and name == "create" else 0
        second = executor.submit(str, 2)
        world.sleep(1)
        assert second.cancel()
        world.sleep(40)
        stage.open()
        assert (first.exception(), slurm.calls("scancel"), stage.runs(0)) == (None, [], 1)


def test_a_run_that_was_missing_for_a_moment_can_be_an_input(world, cluster, stage):
    run = cluster.map(stage.hold, [1]).submitted()
    os.rename(run.path, world.folder / "away")
    with pytest.raises(RunNotFoundError):
        run.wait()
    os.rename(world.folder / "away", run.path)
    later = cluster.map(str, run)
    stage.open()
    assert later.result() == ["1"]


def test_a_follow_up_job_stays_for_the_verdict_on_a_vanished_job_of_an_earlier_stage(world, cluster, slurm):
    slurm.min_job_age, slurm.has_accounting = 2, False
    with world.script():
        first = cluster.map(time.sleep, [30], workers=1, retries=1).submitted()
        slurm.lose_state()
        cluster.map(str, first, name="last", unattended=True).submitted()
    world.until_queue_is_empty()
    assert [run.done() for run in cluster.runs()] == [True, True]


def test_a_resubmission_goes_on_unattended_although_a_dead_process_has_the_lease(world, cluster, slurm, stage):
    slurm.jobs_ignore_sigterm = True
    with world.new_process() as first:
        run = cluster.map(stage.hold, [1], name="held", unattended=True)
        eventually(lambda: stage.runs(0))
        run.cancel()
        world.sleep(1)
    first.kill()
    with world.script():
        cluster.attach("held").resubmit()
    stage.open()
    world.until_queue_is_empty()
    assert [run.state for run in cluster.runs()] == ["finished"]
