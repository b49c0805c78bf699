"""Reusing results with `cache=`. Which calls count as the same is tested in unit/test_fingerprints.py."""

import functools
import logging
import shutil

import numpy
import pytest
from world import eventually, with_and_without_ssh

import slurmfun
from slurmfun import OptionError, SerializationError
from slurmfun._api.access import access_of
from slurmfun._display.progress import progress_of

both_kinds_of_job = pytest.mark.parametrize("options", [{}, {"workers": 2}], ids=["job per call", "workers"])


@pytest.fixture(autouse=True)
def _all_log_lines(caplog):
    caplog.set_level(logging.INFO, "slurmfun")


@pytest.fixture
def square(stage):
    def square(x):
        stage.enter(x)
        slurmfun.current().report(seen=x)
        return x * x

    return square


@pytest.fixture
def slow(stage):
    def slow(x):
        stage.enter(x)
        return stage.wait(-x)

    return slow


def cached(run):
    return [call.cached for call in run.calls]


@with_and_without_ssh
@both_kinds_of_job
def test_a_sweep_that_grows_runs_only_what_is_new(world, cluster, stage, caplog, square, options):
    sweep = functools.partial(cluster.sweep, square, cache=True, progress=True, **options)
    first = sweep({"x": [1, 2, 3]})
    assert first.result() == [1, 4, 9]
    assert "nothing reused: there is no earlier run of square" in caplog.text
    second = sweep({"x": [3, 4, 1, 2]}, time="7m", name="second")
    assert second.result() == [9, 16, 1, 4]
    assert cached(second) == [True, False, True, True]
    assert "reused 3 of 4 results" in caplog.text
    assert [stage.runs(x) for x in range(1, 5)] == [1, 1, 1, 1]
    assert (second.calls[0].job, second.calls[0].elapsed) == (None, first.calls[2].elapsed)

    first.delete()
    third = sweep({"x": [4, 2]})
    assert (third.result(), third.jobs) == ([16, 4], [])
    with world.script():
        rows = [(row["result"], row["cached"], row["progress.seen"]) for row in cluster.attach("second").rows()]
    assert rows == [(9, True, 3), (16, False, 4), (1, True, 1), (4, True, 2)]


def test_a_run_that_is_all_cached_runs_no_slurm_command(world, cluster, slurm):
    def commands_after_a_script():
        with world.script():
            run = cluster.map(abs, range(-5, 0), cache=True, workers=1, name="a")
            assert (run.result(), run.id in str(run.stats())) == ([5, 4, 3, 2, 1], True)
        return [slurm.calls(name) for name in ("sbatch", "squeue", "sacct", "scontrol", "sinfo", "scancel", "sacctmgr")]

    before = commands_after_a_script()
    assert commands_after_a_script() == before


def test_the_commands_show_a_run_that_has_no_jobs(cluster, cli, square):
    cluster.map(square, [1], cache=True).wait()
    run = cluster.map(square, [1], cache=True).wait()
    assert "1 reused" in cli("status", run.id)
    assert cli.json("calls", run.id)[0]["cached"] is True
    assert cli("logs", run.id) == ""
    assert run.id in cli("stats", run.id)


def test_equal_calls_stay_separate_and_match_in_order(cluster, stage):
    def draw(x):
        return stage.enter(x)

    first = cluster.map(draw, [8] * 4, cache=True, workers=1).result()
    second = cluster.map(draw, [8] * 6, cache=True, workers=1).result()
    assert second[:4] == first
    assert len(set(second)) == 6


def test_failures_and_runs_without_the_cache_are_not_reused(cluster, stage):
    def flaky(x):
        return 1 / (stage.enter(x) - x)

    cluster.map(flaky, [0]).wait()
    assert len(cluster.map(flaky, [0, 1], cache=True).wait().failed) == 1
    run = cluster.map(flaky, [0, 1], cache=True)
    assert (run.result(), cached(run)) == ([1 / 2, 1], [True, False])


@pytest.mark.parametrize(("cache", "is_reused"), [(True, False), ("v1", True)])
def test_a_result_of_corrected_code_is_offered_only_under_a_label(cluster, cache, is_reused):
    def step(x):
        return 1 / x

    broken, run = step, cluster.map(step, [0], cache=cache).wait()

    def step(x):
        return "corrected"

    run.resubmit(fn=step)
    assert run.result() == ["corrected"]
    assert cached(cluster.map(broken, [0], cache=cache).wait()) == [is_reused]


def test_a_result_of_a_resubmission_with_other_resources_is_offered(cluster, stage):
    def flaky(x):
        return 1 / (stage.enter(x) - 1)

    cluster.map(flaky, [0], cache=True).wait().resubmit(time="9m").wait()
    assert cached(cluster.map(flaky, [0], cache=True).wait()) == [True]


@with_and_without_ssh
@both_kinds_of_job
def test_a_call_that_is_under_way_is_waited_for(cluster, stage, caplog, slow, options):
    first = cluster.map(slow, [1], cache=True, **options).submitted()
    second = cluster.map(slow, [2, 1], cache=True, progress=True, **options).submitted()
    eventually(lambda: stage.runs(1) and stage.runs(2))
    assert f"waiting for 1 call under way in run {first.id}" in caplog.text
    stage.open()
    assert (second.result(), cached(second), stage.runs(1)) == ([-2, -1], [False, True], 1)


@both_kinds_of_job
def test_waiting_for_a_held_job_of_a_script_that_has_left_is_explained(world, cluster, caplog, square, options):
    with world.script():
        first = cluster.map(square, [1], cache=True, hold=True, **options).submitted()
        job = first.jobs[0].id
    second = cluster.map(square, [1], cache=True, **options)
    world.sleep(120)
    [warning] = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert f"waits for results of run {first.id}, whose job {job} is held" in warning
    assert warning.endswith("JobHeldUser")
    assert progress_of(access_of(second).ref).reasons == {f"for run {first.id}": 1}


def test_a_call_runs_after_all_if_the_one_that_it_waited_for_is_cancelled(cluster, stage, slow):
    first, second, third = (cluster.map(slow, [1], cache=True).submitted() for _ in range(3))
    third.cancel()
    assert third.wait().state == "cancelled"
    eventually(lambda: stage.runs(1))
    assert not first.done()
    first.cancel()
    eventually(lambda: stage.runs(1) == 2)
    stage.open()
    assert (second.result(), cached(second)) == ([-1], [False])
    assert third.resubmit().result() == [-1]


@with_and_without_ssh
@both_kinds_of_job
@pytest.mark.parametrize("job_dies_too", [False, True])
def test_the_jobs_of_a_killed_script_are_waited_for_while_they_live(
    world, cluster, slurm, stage, options, job_dies_too
):
    with world.new_process() as first:
        id = cluster.map(stage.hold, [5], cache=True, **options).submitted().id
        eventually(lambda: stage.runs(0))
    first.kill()
    second = cluster.map(stage.hold, [5], cache=True, **options).submitted()
    if job_dies_too:
        slurm("scancel", *slurm.queued(id))
    world.sleep(120)
    assert stage.runs(0) == 1 + job_dies_too
    stage.open()
    assert (second.result(), cached(second), stage.runs(0)) == ([5], [not job_dies_too], 1 + job_dies_too)


def overwrite(paths, content=b"garbage"):
    paths = list(paths)
    assert paths
    for path in paths:
        path.write_bytes(content * max(1, path.stat().st_size // len(content)))


DAMAGE = {
    "run deleted": lambda run, index: shutil.rmtree(run),
    "index deleted": lambda run, index: shutil.rmtree(index),
    "index is a file": lambda run, index: (shutil.rmtree(index), index.write_text("garbage")),
    "entry renamed": lambda run, index: [each.rename(each.with_name("..garbage")) for each in list(index.glob("*/*"))],
    "fingerprints": lambda run, index: overwrite(run.glob("fingerprints")),
    "manifest": lambda run, index: overwrite(run.glob("manifest.json")),
    "ledger": lambda run, index: overwrite(run.glob("ledger/*")),
    "journals": lambda run, index: overwrite(run.glob("journals/*/*")),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_only_a_miss(world, cluster, square, damage):
    with world.script():
        first = cluster.map(square, [2, 3], cache=True, workers=1).wait()
        first.stats()
        path = first.path
    DAMAGE[damage](path, world.workdir / ".cache-index")
    second = cluster.map(square, [3, 2], cache=True, workers=1)
    assert (second.result(), cached(second)) == ([9, 4], [False, False])


def test_an_index_entry_that_names_the_wrong_run_is_only_a_miss(world, cluster):
    for function in (abs, str):
        cluster.map(function, [-1], cache=True).wait()
    entries = list((world.workdir / ".cache-index").glob("*/*"))
    for entry, other in zip(entries, entries[::-1], strict=True):
        entry.rename(entry.with_suffix(other.suffix))
    assert cluster.map(abs, [-1], cache=True).result() == [1]


def test_a_copy_that_is_lost_fails_its_call_which_can_be_resubmitted(cluster, square):
    cluster.map(square, [3], cache=True).wait()
    run = cluster.map(square, [3], cache=True, fs_timeout="1s").wait()
    shutil.rmtree(run.path / "reused")
    with pytest.raises(slurmfun.CrashError, match="a result was reused, but its copy"):
        run.result()
    assert run.resubmit().result() == [9]


def test_a_generator_that_reuses_its_buffer_gets_no_false_hit(cluster):
    def filled(*values):
        buffer = numpy.zeros(1000)
        for value in values:
            buffer[:] = value
            yield buffer

    assert cluster.map(numpy.max, filled(1, 2), cache=True, workers=1).result() == [1, 2]
    run = cluster.map(numpy.max, filled(1, 3, 2), cache=True, workers=1)
    assert (run.result(), cached(run)) == ([1, 3, 2], [True, False, True])


class PicklesOnce:
    times = 0

    def __reduce__(self):
        self.times += 1
        if self.times > 1:
            raise RuntimeError("it has been used up")
        return int, ()


def test_bad_input_is_named_and_starts_nothing(cluster):
    with pytest.raises(
        SerializationError, match=r"argument 'x' of call 1, a PicklesOnce, cannot be fingerprinted.*used up"
    ):
        cluster.sweep(lambda x: x, {"x": [0, PicklesOnce()]}, cache=True)
    with pytest.raises(OptionError, match="cache cannot go with keep=False"):
        cluster.map(abs, [1], cache=True, keep=False)
    with pytest.raises(OptionError, match="is text, so it would be a label"):
        cluster.map(abs, [1], cache=" True")
    with pytest.raises(OptionError, match="must be True, False, or a label"):
        cluster.map(abs, [1], cache=2)
    with pytest.raises(OptionError, match="an executor cannot have cache"):
        cluster.executor(cache=True)
    assert cluster.runs() == []
