"""What a map gives, captures, caps and deletes."""

import functools
import itertools
import operator
import os
import time

import pytest
import work
from world import eventually, this_job, with_and_without_ssh

import slurmfun
from slurmfun import State


@with_and_without_ssh
def test_starmap_submit_and_partial(cluster):
    pairs = cluster.starmap(operator.sub, [(5, 1), [7, 2]])
    call = cluster.options(mem="200M").submit(lambda a, *, mem: (a, mem), 1, mem="mine")
    powers = cluster.map(functools.partial(pow, 2), (n for n in range(2)))
    assert (pairs.result(), call.result(), powers.result(), powers.name) == ([4, 5], (1, "mine"), [1, 2], "pow")
    assert (call.arguments(), call.arguments().kwargs) == ((1,), {"mem": "mine"})
    assert call.exception() is None


@with_and_without_ssh
def test_a_result_is_given_while_later_calls_still_run(cluster, stage):
    run = cluster.map(lambda x: stage.hold(x) if x else x, range(2))
    results = iter(run)
    assert next(results) == 0
    assert next(iter(run.as_completed())).index == 0
    eventually(lambda: run.calls[1].state == State.running)
    assert (run.state, run.done(), run.calls[0].done()) == (State.running, False, True)
    stage.open()
    assert list(results) == [1]


@with_and_without_ssh
def test_empty_input_is_a_finished_run_with_no_job(cluster):
    run = cluster.map(work.square, [])
    assert (list(run), run.result(), list(run.as_completed()), run.jobs) == ([], [], [], [])
    assert run
    assert run.state == State.finished
    assert cluster.attach(f"{run.path}/").result() == []


@with_and_without_ssh
def test_arguments_are_captured_before_map_returns(cluster):
    def reusing():
        box = []
        for n in range(2):
            box[:] = [n]
            yield box

    shared = [1]
    first, second = cluster.map(list, reusing()), cluster.map(lambda box: (box.append(0), box)[1], [shared, shared])
    shared.clear()
    assert (first.result(), second.result()) == ([[0], [1]], [[1, 0], [1, 0]])


@with_and_without_ssh
def test_max_running_caps_the_jobs(cluster):
    def overlap(x):
        began = time.time()
        time.sleep(30)
        return began, time.time()

    spans = sorted(cluster.map(overlap, range(3), max_running=1))
    assert [earlier[1] <= later[0] for earlier, later in itertools.pairwise(spans)] == [True, True]


@with_and_without_ssh
def test_keep_false_deletes_only_a_run_whose_results_were_all_fetched(world, cluster):
    good, bad = (cluster.map(work.fail_on_odd, xs, keep=False) for xs in ([0, 2], [0, 1]))
    assert good.wait().calls[0].result() == 0
    assert (world.workdir / good.id).exists()
    assert list(good) == [0, 2]
    bad.result(return_exceptions=True)
    assert [run.id for run in cluster.runs()] == [bad.id]
    assert not good.path.exists()
    with pytest.raises(slurmfun.RunNotFoundError, match="deleted"):
        good.result()


@with_and_without_ssh
def test_keep_false_does_not_lose_what_a_loop_has_not_reached(world, cluster):
    async def first():
        return await anext(aiter(awaited))

    async def whole():
        return await awaited

    blocking, awaited = [cluster.map(abs, range(5), keep=False, workers=1).wait() for _ in range(2)]
    assert next(iter(blocking)) == world.run_async(first()) == 0
    world.sleep(10)
    assert blocking.result() == world.run_async(whole()) == [0, 1, 2, 3, 4]
    eventually(lambda: cluster.runs() == [])


@with_and_without_ssh
def test_delete_takes_only_a_run_that_has_ended(world, cluster, stage):
    run = cluster.map(stage.hold, [1]).submitted()
    with pytest.raises(slurmfun.SlurmfunError, match="cancel it first"):
        run.delete()
    run.cancel()
    run.delete()
    assert [name for name in os.listdir(world.workdir) if name != ".packages"] == []
    for use in (lambda: cluster.attach(run.id), run.resubmit):
        with pytest.raises(slurmfun.RunNotFoundError):
            use()


@with_and_without_ssh
def test_per_call_gives_calls_their_own_resources(cluster):
    def given(size):
        array = this_job().array
        return [array.flags.get("partition", "main"), array.mem, array.cpus]

    big = {"partition": "short", "mem": "300M", "cpus": 2}
    by_function = cluster.map(given, [1, 9, 1], mem="100M", per_call=lambda size: big if size > 5 else {})
    by_list = cluster.map(given, [1, 9], mem_per_cpu="100M", per_call=[{"mem": "100M"}, big])
    small, large = ["main", 100, 1], ["short", 300, 2]
    assert (by_function.result(), by_list.result()) == ([small, large, small], [small, large])
    arrays = [call.job.id.partition("_")[0] for call in by_function.calls]
    assert arrays[0] == arrays[2] != arrays[1]
