"""Reusing results with `cache=`. Which calls count as the same is tested in unit/test_fingerprints.py."""

import errno
import functools
import logging
import os
import random
import re
import shutil
import time

import numpy
import pytest
from world import eventually, with_and_without_ssh

import slurmfun
from slurmfun import OptionError, SerializationError
from slurmfun._api.access import access_of
from slurmfun._display.progress import progress_of
from slurmfun._fingerprints import contents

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


def size_of(path):
    return os.path.getsize(path)


@with_and_without_ssh
def test_an_outdated_result_gives_way_to_that_of_an_older_run(cluster, cli, tmp_path):
    paths = [tmp_path / name for name in "ab"]
    found = []
    for text in "1", "22", "1":
        paths[0].write_text(text)
        paths[1].write_text("same")
        run = cluster.map(size_of, paths, cache=True)
        found.append((run.result(), cached(run), cli.json("status", run.id)["run_again"]))
    words = found[1][2]
    assert found == [([1, 4], [False, False], None), ([2, 4], [False, True], words), ([1, 4], [True, True], None)]
    assert re.fullmatch(r"1 of 2 run again: \S*a has changed", words)


def test_a_result_that_was_waited_for_is_checked_when_it_comes(cluster, stage, tmp_path):
    (path := tmp_path / "input").write_text("1")
    first = cluster.map(lambda path: stage.hold(path.read_text()), [path], cache=True)
    eventually(lambda: stage.runs(0))
    second = cluster.map(lambda path: stage.hold(path.read_text()), [path], cache=True).submitted()
    path.write_text("2")
    stage.open()
    assert (first.result(), second.result()) == (["1"], ["2"])


def test_the_index_counts_once_the_call_asks_for_it(cluster, caplog):
    def draw(x):
        return x, slurmfun.current().index

    cluster.map(draw, "ab", cache=True).wait()
    run = cluster.map(draw, "acb", cache=True)
    assert (run.result(), cached(run)) == ([("a", 0), ("c", 1), ("b", 2)], [True, False, False])
    assert "1 of 3 run again: current().index has changed" in caplog.text


def test_files_are_not_judged_while_a_dependency_may_yet_write_them(cluster, tmp_path, caplog):
    (path := tmp_path / "input").write_text("1")
    cluster.map(size_of, [path], cache=True).wait()
    writer = cluster.submit(lambda: time.sleep(20) or path.write_text("22")).run.submitted()
    assert cluster.map(size_of, [path], cache=True, dependency=f"afterok:{writer.jobs[0].id}").result() == [2]
    assert "dependency=" in caplog.text


def save(size):
    folder = slurmfun.current().dir
    (path := folder / "model").write_bytes(bytes(size))
    (folder / "latest").symlink_to(path)
    return {"path": path, "words": f"saved in {folder}.", "padding": bytes(size)}


@pytest.mark.parametrize("size", [1, 2 << 20])
def test_a_calls_folder_moves_with_its_result(cluster, size):
    first = cluster.map(save, [size, 2], cache=True).wait()
    second = cluster.map(save, [2, size], cache=True).wait()
    first.delete()
    third = cluster.map(save, [3, 2, size], cache=True).wait()
    second.delete()
    folder, result = third.path / "calls/2", third.result()[2]
    assert result == {"path": folder / "model", "words": f"saved in {folder}.", "padding": bytes(size)}
    assert (cached(third), (folder / "latest").read_bytes()) == ([False, True, True], bytes(size))
    assert bool((folder / "model").stat().st_mode & 0o222) is (size == 1)


def test_a_path_that_cannot_be_moved_is_a_miss(cluster):
    def save_as_bytes(_):
        return bytes(slurmfun.current().dir)

    runs = [cluster.map(save_as_bytes, [0], cache=True).wait() for _ in range(2)]
    assert [run.result() for run in runs] == [[bytes(run.path / "calls/0")] for run in runs]


@pytest.mark.parametrize("harm", [os.unlink, lambda path: path.write_text("x")], ids=["purged", "edited"])
def test_a_call_whose_own_files_are_not_as_it_left_them_runs_again(cluster, harm):
    harm(cluster.map(save, [1], cache=True).result()[0]["path"])
    run = cluster.map(save, [1], cache=True)
    assert (run.result()[0]["path"].read_bytes(), cached(run)) == (bytes(1), [False])


def test_a_stage_that_reads_an_earlier_ones_file_is_reused_after_the_old_runs_are_deleted(cluster):
    def pipeline():
        saved = cluster.map(save, [1], cache=True)
        return cluster.map(lambda each: each["path"].read_bytes(), saved, cache=True).wait(), saved

    first, _ = pipeline(), pipeline()
    for run in first:
        run.delete()
    assert [cached(run) for run in pipeline()] == [[True], [True]]


def test_what_a_rerun_shares_takes_no_space_and_is_as_young_as_the_rest(cluster):
    def sweep(table):
        return cluster.map(lambda index: (table[index], bytes(2 << 20)), [0], cache=True).wait()

    table = random.Random(0).randbytes(6 << 20)
    first = sweep(table)
    for path in first.path.rglob("*"):
        os.utime(path, (old := time.time() - 13 * 86400, old), follow_symlinks=False)
    second = sweep(table)
    statuses = [path.stat() for path in second.path.rglob("*") if path.is_file()]
    assert sum(each.st_size for each in statuses if each.st_nlink == 1) < 2 << 20
    assert min(each.st_mtime for each in statuses if each.st_nlink > 1) > time.time() - 2 * 86400
    assert second.calls[0].run_here()[0] == table[0]


@pytest.mark.parametrize("seconds", [30, 300])
def test_a_full_disk_makes_nothing_run_again(world, cluster, square, stage, seconds):
    def refuse(process, request, arguments):
        if request == "copy_results" and world.now < until:
            raise OSError(errno.ENOSPC, "No space left on device")

    cluster.map(square, [3], cache=True).wait()
    until = world.now + seconds
    world.before_disk.append(refuse)
    run = cluster.map(square, [3], cache=True).wait()
    if seconds > 120:
        with pytest.raises(slurmfun.SubmitError, match="No space left"):
            run.result()
        world.sleep(seconds)
    assert (run.resubmit().result(), stage.runs(3)) == ([9], 1)


def test_a_worker_does_not_wait_for_calls_that_have_been_reused(world, cluster, square):
    cluster.map(square, [1], cache=True).wait()
    world.delay_request = lambda name, calls: 3 * (name == "copy_results")
    [job] = cluster.map(square, [1, 2], cache=True, workers=1, idle="1h").wait().jobs
    began = world.now
    assert (job.wait().state, world.now < began + 60) == ("finished", True)


def test_checking_many_files_takes_as_many_requests_as_checking_few(world, cluster, tmp_path):
    def requests_for(count):
        paths = [tmp_path / f"{count}-{number}" for number in range(count)]
        for path in paths:
            path.touch()
        cluster.map(size_of, paths, cache=True, workers=1, chunksize=count).wait()
        names = []
        world.delay_request = lambda name, calls: names.append(name) or 0
        assert all(cached(cluster.map(size_of, paths, cache=True).wait()))
        return names.count("find_outdated"), names.count("copy_results")

    assert requests_for(3) == requests_for(300) == (1, 1)


def test_an_iterator_over_a_reader_that_reuses_its_buffer_gets_no_false_hit(cluster):
    class Frames:
        def __init__(self, step):
            self.step, self.buffer = step, [0] * 300

        def __getitem__(self, index):
            self.buffer[0] = range(3)[index] * self.step
            return self.buffer

    for step in 1, 100:
        assert cluster.map(max, iter(Frames(step)), cache=True).result() == [0, step, 2 * step]


def test_a_marked_folder_is_listed_once_however_many_calls_have_it(cluster, tmp_path, monkeypatch, caplog):
    (folder := tmp_path / "data").mkdir()
    listings, list_files = [], contents.list_files
    monkeypatch.setattr(contents, "list_files", lambda origin: listings.append(origin) or list_files(origin))
    for text in "12":
        (folder / "file").write_text(text)
        cluster.map(lambda folder, _: 0, [slurmfun.File(folder)] * 5, range(5), cache=True, workers=1).wait()
    assert (len(listings), "nothing reused: data has changed" in caplog.text) == (2, True)


def test_a_file_that_names_a_deleted_stage_is_made_again(cluster):
    def list_input(saved):
        (path := slurmfun.current().dir / "list").write_text(str(saved["path"]))
        return path

    def pipeline():
        saved = cluster.map(save, [1], cache=True)
        return cluster.map(list_input, saved, cache=True).wait(), saved

    first, _ = pipeline(), pipeline()
    for run in first:
        run.delete()
    assert os.path.exists(pipeline()[0].result()[0].read_text())
