"""Reusing results with `cache=`. Which calls count as the same is tested in unit/test_fingerprints.py."""

import dataclasses
import functools
import logging
import os
import shutil
import signal

import numpy
import pytest
from support import eventually, locally, on_login_node, on_slurm

import slurmfun
from slurmfun import OptionError, SerializationError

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


@both_kinds_of_job
def test_a_sweep_that_grows_runs_only_what_is_new(place, square, stage, options, caplog, scripts):
    sweep = functools.partial(place.cluster.sweep, square, cache=True, progress=True, **options)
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
    code = 'print([(r["result"], r["cached"], r["progress.seen"]) for r in cluster.attach("second").rows()])'
    assert scripts.run(code, place=place).stdout.strip() == str(
        [(9, True, 3), (16, False, 4), (1, True, 1), (4, True, 2)]
    )


@on_login_node
def test_a_run_that_is_all_cached_runs_no_slurm_command(place, scripts, wrap, cli):
    code = "run = cluster.map(abs, range(-5, 0), cache=True, workers=1, name='a')\nprint(run.result(), run.stats())"
    scripts.run(code, place=place)
    commands = ["sbatch", "squeue", "sacct", "scontrol", "sinfo", "scancel", "sacctmgr"]
    for command in commands:
        wrap(command, "exit 1")
    assert scripts.run(code, place=place).stdout.startswith("[5, 4, 3, 2, 1]")
    assert [wrap.calls(command) for command in commands] == [[]] * len(commands)


@locally
def test_the_commands_show_a_run_that_has_no_jobs(cluster, square, cli):
    cluster.map(square, [1], cache=True).wait()
    run = cluster.map(square, [1], cache=True).wait()
    assert "1 reused" in cli("status", run.id)
    assert cli.json("calls", run.id)[0]["cached"] is True
    assert cli("logs", run.id) == ""
    assert run.id in cli("stats", run.id)


@locally
def test_equal_calls_stay_separate_and_match_in_order(cluster):
    first = cluster.map(os.urandom, [8] * 4, cache=True, workers=1).result()
    second = cluster.map(os.urandom, [8] * 6, cache=True, workers=1).result()
    assert second[:4] == first
    assert len(set(second)) == 6


@locally
def test_failures_and_runs_without_the_cache_are_not_reused(cluster, stage):
    def flaky(x):
        return 1 / (stage.enter(x) - x)

    cluster.map(flaky, [0]).wait()
    assert len(cluster.map(flaky, [0, 1], cache=True).wait().failed) == 1
    run = cluster.map(flaky, [0, 1], cache=True)
    assert (run.result(), cached(run)) == ([1 / 2, 1], [True, False])


EDITED = """
    import logging, model
    logging.basicConfig(level="INFO")
    SCALE = {scale}

    def train(x):
        return model.loss(x) * SCALE {more}

    run = cluster.map(train, [1], cache={cache}, progress=True)
    print(run.result()[0], run.calls[0].cached)
"""


@locally
def test_the_log_says_what_has_changed_and_a_label_overlooks_code(place, scripts):
    def run(cache=True, scale=1, more="", loss="x + 1"):
        (scripts.directory / "model.py").write_text(f"def loss(x):\n    return {loss}\n")
        done = scripts.run(
            EDITED.format(cache=cache, scale=scale, more=more), place=place, env={"PYTHONDONTWRITEBYTECODE": "1"}
        )
        return done.stdout.strip(), done.stderr.partition("nothing reused: ")[2].partition("\n")[0]

    assert run()[0] == "2 False"
    assert run(more="# A comment.") == ("2 True", "")
    assert run(loss="x + 2") == ("3 False", "model.py has changed")
    assert run(loss="x + 2", scale=2, more="+ 1") == ("7 False", "train and SCALE have changed")
    assert run('"v1"') == ("2 False", "cache= has changed")
    assert run('" v1 "', loss="x + 2", more="+ 1") == ("2 True", "")
    assert run('"v1"', scale=5) == ("10 False", "SCALE has changed")


@locally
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


@locally
def test_a_result_of_a_resubmission_with_other_resources_is_offered(cluster, stage):
    def flaky(x):
        return 1 / (stage.enter(x) - 1)

    cluster.map(flaky, [0], cache=True).wait().resubmit(time="9m").wait()
    assert cached(cluster.map(flaky, [0], cache=True).wait()) == [True]


def test_reused_results_have_todays_classes_and_outlive_their_source(place, scripts):
    def define():
        @dataclasses.dataclass
        class Score:
            data: bytes

        def score(size):
            (slurmfun.current().dir / "note").write_text(str(size))
            return Score(b"x" * size)

        return Score, score

    sizes = [1, 3 << 20, 2, 5 << 20]
    (_, old_function), (cls, function) = define(), define()
    first = place.cluster.map(old_function, sizes, cache=True, workers=1).wait()
    second = place.cluster.map(function, sizes[::-1], cache=True, name="second").wait()
    first.delete()
    assert second.result() == [cls(b"x" * size) for size in sizes[::-1]]
    assert cached(second) == [True] * 4
    assert (place.workdir / second.id / "calls" / "1" / "note").read_text() == "2"
    code = 'print([len(each.data) for each in cluster.attach("second").result()])'
    assert scripts.run(code, place=place).stdout.strip() == str(sizes[::-1])
    assert place.cluster.map(function, sizes[1:2], cache=True).result() == [cls(b"x" * sizes[1])]


@both_kinds_of_job
def test_a_call_that_is_under_way_is_waited_for(place, slow, stage, options, caplog):
    first = place.cluster.map(slow, [1], cache=True, **options).submitted()
    second = place.cluster.map(slow, [2, 1], cache=True, progress=True, **options).submitted()
    eventually(lambda: stage.runs(1) and stage.runs(2))
    assert f"waiting for 1 call under way in run {first.id}" in caplog.text
    stage.open()
    assert (second.result(), cached(second), stage.runs(1)) == ([-2, -1], [False, True], 1)


@locally
def test_a_call_runs_after_all_if_the_one_that_it_waited_for_is_cancelled(cluster, slow, stage):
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


KILLED = """
    stage = work.Stage({path!r})
    run = cluster.map(stage.hold, [5], cache=True, **{options}).submitted()
    print(run.id, flush=True)
    print(run.result(), run.calls[0].cached)
"""


@both_kinds_of_job
@pytest.mark.parametrize("job_dies_too", [False, True])
def test_the_jobs_of_a_killed_script_are_waited_for_while_they_live(place, scripts, stage, options, job_dies_too):
    if job_dies_too and place.kind == "local":
        pytest.skip("local jobs always end with their driver")
    code = KILLED.format(path=str(stage.path), options=options)
    first = scripts.start(code, place=place)
    id = first.stdout.readline().strip()
    eventually(lambda: stage.runs(0))
    first.send_signal(signal.SIGKILL)
    first.wait()
    second = scripts.start(code, place=place)
    second.stdout.readline()
    if job_dies_too:
        [job] = next(run for run in place.cluster.runs() if run.id == id).jobs
        place.cluster.job(job.id).cancel()
    runs_again = job_dies_too or place.kind == "local"
    eventually(lambda: stage.runs(0) == 1 + runs_again)
    stage.open()
    assert second.communicate(timeout=200)[0].strip() == f"[5] {not runs_again}"
    assert stage.runs(0) == 1 + runs_again


@on_login_node
def test_the_number_of_ranks_counts(cluster):
    def size():
        return slurmfun.current().size

    calls = (cluster.options(cache="v1", launch="srun", ntasks=ranks).submit(size) for ranks in (1, 2, 2))
    assert [(call.by_rank(), call.cached) for call in calls] == [([1], False), ([2, 2], False), ([2, 2], True)]


@on_slurm
def test_sweeps_that_start_together_all_get_right_results(place, scripts):
    code = "time.sleep(-time.time() % 2)\nprint(cluster.map(pow, {0}, [2] * 6, cache=True, workers=1).result())"
    inputs = [range(6), range(5, -1, -1), range(3, 9)]
    started = [scripts.start(code.format(each), place=place) for each in inputs]
    assert [each.communicate(timeout=200)[0].strip() for each in started] == [str([x * x for x in xs]) for xs in inputs]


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


@locally
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_only_a_miss(place, square, damage):
    first = place.cluster.map(square, [2, 3], cache=True, workers=1).wait()
    first.stats()
    DAMAGE[damage](first.path, place.workdir / ".cache-index")
    second = place.cluster.map(square, [3, 2], cache=True, workers=1)
    assert (second.result(), cached(second)) == ([9, 4], [False, False])


@locally
def test_an_index_entry_that_names_the_wrong_run_is_only_a_miss(place):
    for function in (abs, str):
        place.cluster.map(function, [-1], cache=True).wait()
    entries = list((place.workdir / ".cache-index").glob("*/*"))
    for entry, other in zip(entries, entries[::-1], strict=True):
        entry.rename(entry.with_suffix(other.suffix))
    assert place.cluster.map(abs, [-1], cache=True).result() == [1]


@locally
def test_a_copy_that_is_lost_fails_its_call_which_can_be_resubmitted(place, square, scripts):
    place.cluster.map(square, [3], cache=True).wait()
    run = place.cluster.map(square, [3], cache=True, fs_timeout="1s").wait()
    shutil.rmtree(run.path / "reused")
    with pytest.raises(slurmfun.CrashError, match="a result was reused, but its copy"):
        run.result()
    assert run.resubmit().result() == [9]


@locally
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


@locally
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
