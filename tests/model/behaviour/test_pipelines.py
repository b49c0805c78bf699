"""Stages that take the results of other runs."""

import dataclasses
import functools
import operator
import os
import shutil
import time

import pytest

import slurmfun
from slurmfun import DependencyError, OptionError, RunNotFoundError, SerializationError, SlurmfunError

both_kinds_of_job = pytest.mark.parametrize("options", [{}, {"workers": 2}], ids=["job per call", "workers"])


@both_kinds_of_job
def test_chains_fans_and_diamonds(cluster, options):
    cluster = cluster.options(**options)
    top = cluster.map(abs, [-1, -2, -3])
    left, right = cluster.map(operator.neg, top), cluster.map(operator.mul, top, [10, 20, 30])
    joined = cluster.map(lambda a, b: (a, b), left, right)
    total = cluster.submit(sum, right)
    spread = cluster.map(functools.partial(operator.add, total), [1, 2])
    nested = cluster.submit(lambda parts: parts, {"first": [top.calls[0]], "rest": top.calls[1:], "all": left})
    grid = cluster.sweep(lambda xs, x: (xs, x), {"xs": top, "x": left.calls[:2]})
    assert joined.result() == [(-1, 10), (-2, 40), (-3, 90)]
    assert spread.result() == [141, 142]
    assert nested.result() == {"first": [1], "rest": [2, 3], "all": [-1, -2, -3]}
    assert grid.result() == [([1, 2, 3], -1), ([1, 2, 3], -2)]
    assert cluster.starmap(operator.add, joined).result() == [9, 38, 87]
    assert cluster.submit(len, cluster.map(abs, [])).result() == 0


@both_kinds_of_job
def test_a_slow_call_holds_up_only_the_calls_that_need_it(cluster, stage, options, cli):
    first = cluster.map(lambda x: stage.wait(x) if x == 1 else x, range(3), workers=2, chunksize=1)
    second = cluster.map(operator.neg, first, **options).submitted()
    assert (second.calls[0].result(), second.calls[2].result()) == (0, -2)
    waiting = second.calls[1]
    assert (waiting.state, waiting.job) == ("queued", None)
    assert repr(waiting).endswith(f"queued, waiting for call 1 of run {first.id}>")
    assert f"1 waiting for run {first.id}" in cli("status", second.id)
    assert f"(waiting for run {first.id})" in cli("ls")
    assert f"neg(a=<call 1 of {first.id}>)" in cli("calls", second.id)
    assert [(row["a"], row["result"]) for row in second.rows()] == list(zip(first.calls, [0, None, -2], strict=True))
    with pytest.raises(SlurmfunError, match="under way"):
        first.delete()
    stage.open()
    assert second.result() == [0, -1, -2]


def test_calls_that_become_ready_go_out_together_and_a_worker_stays_for_them(cluster, stage):
    def tick(x):
        stage.wait()
        time.sleep(0.15)
        return x

    first = cluster.map(tick, range(20), workers=1)
    each, packed = cluster.map(abs, first), cluster.map(lambda x: os.getpid(), first, workers=1)
    stage.open()
    assert each.result() == list(range(20))
    assert 1 < len({job.id.partition("_")[0] for job in each.jobs}) < 15
    assert len(set(packed.result())) == len(packed.jobs) == 1


def test_a_worker_does_not_wait_long_for_a_slow_input(cluster, stage):
    first = cluster.map(lambda x: stage.wait(x) if x else x, range(2))
    second = cluster.map(abs, first, workers=1)
    assert second.calls[0].result() == 0
    assert second.calls[0].job.wait().state == "finished"
    stage.open()
    assert (second.result(), len(second.jobs)) == ([0, 1], 2)


@pytest.fixture
def fails_once(stage):
    def fails_once(x):
        if stage.enter(x) == 1 and x == 1:
            raise ValueError("not yet")
        return x

    return fails_once


@both_kinds_of_job
@pytest.mark.parametrize("resubmitted", [0, 2], ids=["first", "last"])
def test_a_failure_spreads_and_is_repaired_from_either_end(cluster, fails_once, stage, options, resubmitted):
    first = cluster.map(fails_once, range(3), **options)
    second = cluster.map(lambda x: (x, slurmfun.current().attempt), first, **options)
    third = cluster.submit(list, second).run
    error = third.calls[0].exception()
    assert isinstance(error, DependencyError)
    assert f"call 1 of run {second.id}, which depends on call 1 of run {first.id}, which raised" in str(error)
    assert f"call 1 of run {first.id}, which raised ValueError: not yet" in str(error.__cause__)
    assert isinstance(error.__cause__.__cause__, ValueError)
    assert [call.state for call in second.wait().calls] == ["finished", "failed", "finished"]
    assert (second.calls[1].job, third.jobs) == (None, [])

    [first, second, third][resubmitted].resubmit()
    assert third.result() == [[(0, 1), (1, 1), (2, 1)]]
    assert stage.counts(3) == [1, 2, 1]


@pytest.mark.parametrize("request_name", ["scan", "listing", "read", "hold_lease"])
def test_a_stage_is_not_failed_by_an_input_that_is_slow_to_show_its_repair(world, cluster, fails_once, request_name):
    middle = cluster.map(operator.neg, cluster.map(fails_once, range(2), name="first"))
    last = cluster.map(str, middle).wait()
    world.sleep(400)  # By now this process follows neither.
    with world.script():
        cluster.attach("first").resubmit().wait()
    world.delay_request = lambda name, arguments: 3 * (name == request_name and middle.id in str(arguments))
    assert last.result() == ["0", "-1"]


@pytest.mark.parametrize("resubmitted", ["first", "last"])
def test_another_process_repairs_a_pipeline_from_either_end(world, cluster, fails_once, resubmitted):
    first = cluster.map(fails_once, range(2), name="first")
    last = cluster.map(str, cluster.map(operator.neg, first), name="last").wait()
    with world.script():
        assert isinstance(cluster.attach("last").calls[1].exception().__cause__.__cause__, ValueError)
    with world.script():
        cluster.attach(resubmitted).resubmit().wait()
    assert last.result() == ["0", "-1"]


def test_retries_and_per_call_go_with_stages(cluster, fails_once):
    first, seen = cluster.map(fails_once, range(2), retries=slurmfun.Retry(1, on=[ValueError])), []
    second = cluster.map(str, first, per_call=lambda call: seen.append(call) or {"time": f"{call.index + 5}m"})
    assert (second.result(), seen) == (["0", "1"], list(first.calls))
    assert second.calls[1].arguments() == (first.calls[1],)
    assert (second.calls[1].run_here(), second.calls[1].run_here(float)) == ("1", 1.0)
    assert cluster.submit(sum, first).run_here() == 1


def test_cancelling_goes_forwards_and_not_backwards(cluster, stage):
    first = cluster.map(stage.hold, range(2), workers=1)
    second = cluster.map(abs, first)
    third = cluster.map(abs, second)
    second.cancel()
    errors = third.result(return_exceptions=True)
    assert [f"call {index} of run {second.id}, which was cancelled" in str(errors[index]) for index in (0, 1)] == [
        True
    ] * 2
    assert not first.done()
    stage.open()
    assert third.resubmit().result() == [0, 1]


def test_a_stage_that_stopped_on_a_failed_input_is_revived_whole(cluster, fails_once, stage):
    first = cluster.map(fails_once, range(2))
    second = cluster.map(stage.wait, first, stop_on_error=True).wait()
    assert [call.state for call in second.calls] == ["cancelled", "failed"]
    stage.open()
    first.resubmit()
    assert second.result() == [0, 1]


def test_a_corrected_function_brings_its_own_inputs(cluster):
    bad, good = cluster.submit(operator.truediv, 1, 0), cluster.submit(abs, -5)
    run = cluster.map(functools.partial(operator.add, bad), [1]).wait()
    assert run.resubmit(fn=functools.partial(operator.add, good)).result() == [6]


def test_after_orders_the_work_and_passes_nothing(cluster, stage):
    first = cluster.map(stage.hold, [1])
    second = cluster.map(abs, [-1], after=first).submitted()
    doomed = cluster.map(abs, [-1], after=[first.calls[0], cluster.submit(operator.truediv, 1, 0)])
    assert isinstance(doomed.calls[0].exception().__cause__, ZeroDivisionError)
    assert second.jobs == []
    stage.open()
    assert second.result() == [1]


def test_after_takes_jobs_and_their_ids(cluster, slurm, stage, tmp_path):
    script = tmp_path / "wait.sh"
    script.write_text("#!/bin/sh\n")
    slurm.programs[script.name] = lambda code: stage.wait(int(code))
    good, bad = (cluster.sbatch(script, code, output="/dev/null") for code in (0, 1))
    runs = [cluster.map(abs, [-1], after=each).submitted() for each in (good, int(good.id), [good, bad.id])]
    assert f"waiting for job {good.id}" in repr(runs[0].calls[0])
    assert [run.jobs for run in runs] == [[], [], []]
    stage.open()
    assert [run.result() for run in runs[:2]] == [[1], [1]]
    with pytest.raises(DependencyError, match=f"job {bad.id}, which ended as FAILED"):
        runs[2].result()


@both_kinds_of_job
def test_an_executor_takes_handles(cluster, stage, options):
    first = cluster.map(stage.hold, [1, 2], workers=1)
    with cluster.executor(**options) as executor:
        waiting = executor.submit(operator.neg, first.calls[1])
        assert executor.submit(abs, -7).result() == 7
        later = executor.submit(functools.partial(sum, first))
        stage.open()
        assert (waiting.result(), later.result()) == (-2, 3)


def test_a_run_is_kept_for_as_long_as_it_is_needed(cluster, stage, cli):
    first = cluster.map(abs, [1], keep=False)
    second = cluster.map(stage.hold, first)
    assert first.result() == [1]
    with pytest.raises(SlurmfunError, match=f"run {second.id} has not ended and needs"):
        first.delete()
    first.stats()
    assert cli.json("clean", "--older-than", "0", "--yes") == []
    stage.open()
    assert second.result() == [1]
    first.delete()
    with pytest.raises(RunNotFoundError, match="which this stage needs, has been deleted"):
        cluster.map(abs, first)


def test_an_input_that_is_removed_by_hand_gives_a_clear_error(cluster, stage):
    first = cluster.map(abs, [1]).wait()
    second = cluster.map(abs, first, after=cluster.submit(stage.wait)).submitted()
    first.stats()
    shutil.rmtree(first.path)
    stage.open()
    with pytest.raises(DependencyError, match=f"run {first.id}, which has been deleted"):
        second.result()
    with pytest.raises(RunNotFoundError, match="has been deleted"):
        cluster.map(abs, first).result()


def test_a_damaged_input_is_no_wrong_value(cluster):
    first = cluster.map(str, [12345]).wait()
    first.stats()
    [journal] = first.path.glob("journals/*/*")
    journal.write_bytes(journal.read_bytes().replace(b"12345", b"54321"))
    with pytest.raises(DependencyError, match="missing or damaged"):
        cluster.map(int, first, fs_timeout="1s").result()


def test_bad_input(cluster, tmp_path):
    first = cluster.map(abs, [1, 2], workers=1).submitted()
    with pytest.raises(OptionError, match="unequal lengths"):
        cluster.map(max, first, [1, 2, 3])
    with pytest.raises(OptionError, match="must be on one cluster"):
        slurmfun.Cluster.local(workdir=tmp_path).map(abs, first)
    with pytest.raises(OptionError, match="a Call has one result"):
        cluster.map(abs, first.calls[0])
    with pytest.raises(OptionError, match="after takes runs, calls, jobs and job ids, and not a float"):
        cluster.map(abs, [1], after=1.5)
    with pytest.raises(SerializationError, match="the function uses 'first', a Run"):
        cluster.map(lambda x: first.result(), [1])
    assert [run.id for run in cluster.runs()] == [first.wait().id]


@both_kinds_of_job
def test_a_cached_pipeline_that_grows_runs_only_what_is_new(cluster, options):
    @dataclasses.dataclass
    class Draw:
        value: bytes

    def pipeline(sizes, rates):
        cached = cluster.options(cache=True, **options)
        draws = cached.map(lambda size: Draw(os.urandom(size)), sizes)
        texts = cached.map(lambda draw: isinstance(draw, Draw) and draw.value.hex(), draws)
        fits = cached.sweep(lambda texts, rate: (sorted(texts), rate), {"texts": texts, "rate": rates})
        assert fits.result() == [(sorted(draw.value.hex() for draw in draws), rate) for rate in rates]
        return [draws, texts, fits], [sum(not call.cached for call in run.calls) for run in (draws, texts, fits)]

    runs, ran = pipeline([8, 9], [1])
    more_rates, ran_for_a_rate = pipeline([8, 9], [1, 2])
    more_sizes, ran_for_a_size = pipeline([9, 10, 8], [1])
    assert (ran, ran_for_a_rate, ran_for_a_size) == ([2, 2, 1], [0, 0, 1], [1, 1, 1])
    # With other draws, nothing that was made of the old ones may be reused.
    for run in (runs[0], more_rates[0], more_sizes[0]):
        run.delete()
    assert pipeline([8, 9], [1])[1] == [2, 2, 1]


def test_a_second_copy_of_a_cached_pipeline_waits_for_the_first(cluster, stage):
    def count(x):
        return stage.enter("second")

    copies = [cluster.map(count, cluster.map(stage.hold, [1], cache=True), cache=True).submitted() for _ in range(2)]
    stage.open()
    assert ([copy.result() for copy in copies], stage.runs(0)) == ([[1], [1]], 1)


@pytest.mark.parametrize("order", [1, -1], ids=["earlier stage first", "later stage first"])
def test_two_stages_are_corrected_one_after_the_other(cluster, slurm, order):
    slurm.boot_seconds = 2
    first = cluster.map(lambda x: 1 / 0, [5])
    second = cluster.map(lambda x: ("old", x), first).wait()
    for run, fn in [(first, abs), (second, lambda x: ("new", x))][::order]:
        run.resubmit(fn=fn)
    assert second.result() == [("new", 5)]


def test_the_cache_tells_map_from_starmap(cluster):
    def show(x, y=None):
        return x, y

    pairs = cluster.map(divmod, [7], [2], cache=True)
    assert cluster.map(show, pairs, cache=True).result() == [((3, 1), None)]
    assert cluster.starmap(show, pairs, cache=True).result() == [(3, 1)]


def test_a_resubmission_cannot_wait_for_itself_but_can_use_its_runs_other_results(cluster):
    first = cluster.map(lambda x: 6 // x, [0, 2]).wait()
    second = cluster.map(abs, first).wait()
    for handle in (first, first.calls[0], second.calls[0]):
        with pytest.raises(OptionError, match="would wait for its own result"):
            first.resubmit(fn=functools.partial(max, handle))
    assert first.resubmit(fn=functools.partial(max, second.calls[1])).result() == [3, 3]


def test_initargs_take_handles(cluster):
    @dataclasses.dataclass
    class Box:
        text: str

    def remember(value):
        os.environ["REMEMBERED"] = value

    options = {"initializer": remember, "initargs": [cluster.submit(str, 7)]}
    boxes = cluster.map(lambda x: Box(os.environ["REMEMBERED"] + x), ["a"], **options)
    assert cluster.map(operator.attrgetter("text"), boxes).result() == ["7a"]


def test_stacked_diamonds_are_revived_and_detached(cluster):
    calls = [cluster.submit(lambda: 1 / 0)] * 2
    for _ in range(40):
        calls.append(cluster.submit(operator.add, *calls[-2:]))
    assert len(str(calls[-1].exception())) < 300
    calls[-1].run.detach()
    calls[0].run.resubmit(fn=functools.partial(time.sleep, 100))
    assert not any(call.done() for call in calls)
    for call in calls:
        call.run.cancel()


def test_revival_passes_through_a_stage_that_stopped_on_the_error(cluster, stage):
    first = cluster.map(lambda x: stage.wait(x) if x else 1 / 0, range(2))
    second = cluster.map(abs, first, stop_on_error=True)
    last = cluster.map(str, second).wait()
    stage.open()
    first.wait().resubmit(fn=abs)
    assert last.result() == ["0", "1"]


def test_an_input_that_only_the_old_function_held_is_not_resubmitted(cluster):
    broken = cluster.submit(lambda: 1 / 0)
    run = cluster.map(functools.partial(operator.add, broken), [1]).wait()
    assert (run.resubmit(fn=abs).result(), len(broken.attempts)) == ([1], 1)


def test_a_call_whose_input_was_damaged_is_revived_with_that_input(cluster):
    first = cluster.map(abs, [-3], fs_timeout="1s").wait()
    first.stats()
    next(first.path.glob("journals/*/*")).write_bytes(b"")
    second = cluster.map(str, first, fs_timeout="1s")
    assert isinstance(second.calls[0].exception(), DependencyError)
    assert isinstance(first.result(return_exceptions=True)[0], slurmfun.CrashError)
    first.resubmit()
    assert second.result() == ["3"]


@both_kinds_of_job
@pytest.mark.parametrize("harm", ["lost", "damaged"])
@pytest.mark.parametrize("host", [None, "login"], ids=["login node", "ssh"])
def test_resubmitting_a_stage_computes_again_the_inputs_that_the_cluster_has_lost(world, stage, options, harm, host):
    cluster = world.new_cluster(host, fs_timeout="2s", **options)
    first = cluster.map(lambda x: stage.enter(x) and f"value {x}", range(3))
    assert first.result() == ["value 0", "value 1", "value 2"]  # Over SSH, the mirror now has them all.
    first.stats()
    [journal] = (path for path in (world.workdir / first.id).glob("journals/*/*") if b"value 1" in path.read_bytes())
    lost = [x for x in range(3) if f"value {x}".encode() in journal.read_bytes()] if harm == "lost" else [1]
    if harm == "lost":
        journal.unlink()
    else:
        journal.write_bytes(journal.read_bytes().replace(b"value 1", b"wrong 1"))
    second = cluster.map(str.upper, first).wait()
    third = cluster.map(str.title, second).wait()
    assert [call.index for call in second.failed] == lost
    assert third.resubmit().result() == ["Value 0", "Value 1", "Value 2"]
    assert [stage.runs(x) for x in range(3)] == [1 + (x in lost) for x in range(3)]


def test_detaching_an_attached_stage_spares_the_inputs_that_it_has_resubmitted(world, cluster, stage):
    first = cluster.map(lambda x: stage.wait(x) if stage.enter() > 1 else 1 / 0, [4])
    second = cluster.map(str, first).wait()
    with world.script():
        cluster.attach(second.id).resubmit().detach()
        raise KeyboardInterrupt
    stage.open()
    assert cluster.attach(second.id).result() == ["4"]


def test_a_run_that_has_finished_is_not_said_to_be_waited_for(world, cluster, stage, cli):
    with world.script():
        finished, gate = cluster.map(abs, [1]).wait(), cluster.map(stage.hold, [1])
        later = cluster.map(operator.add, finished, gate)
    assert f"1 waiting for run {gate.id}\n" in cli("status", later.id)
    assert f"(waiting for run {gate.id})" in cli("ls")


def test_calls_that_fail_together_are_not_said_to_need_the_same_call(cluster, caplog):
    first = cluster.map(abs, [1, 2], hold=True, workers=1)
    first.cancel()
    cluster.map(str, first.wait()).wait()
    assert f"calls 0, 1 failed: the inputs are missing. For call 0, it needs call 0 of run {first.id}" in caplog.text
