"""`mem="auto"`, `time="auto"` and `size=`. The model's default is 500M, and its nodes have 8000M."""

import logging
import pathlib
import re
import time

import pytest
from world import eventually, hog, this_job, with_and_without_ssh

import slurmfun
from slurmfun import OptionError, OutOfMemoryError, Retry


def need(megabytes, seconds=30):
    """Gives what its job has."""
    hog(megabytes)
    time.sleep(seconds)
    return this_job().mem


def last(seconds):
    time.sleep(seconds)
    return this_job().time_limit


def kills(slurm, state="OUT_OF_MEMORY"):
    return sum(job.state == state for job in slurm.accounts)


def changes(slurm):
    return [words for words in slurm.calls("scontrol") if words.startswith("update")]


def histories(world):
    return list(pathlib.Path(world.workdir, ".histories").glob("*.json"))


@pytest.fixture(autouse=True)
def two_at_once(slurm, caplog):
    slurm.nodes = {"n1": 2}
    caplog.set_level(logging.INFO, "slurmfun")


@with_and_without_ssh
def test_waiting_jobs_shrink_in_place_and_the_next_run_starts_there(cluster, slurm, caplog):
    given = cluster.map(need, [200] * 30, mem="auto", progress=None).result()
    assert given[0] == 500
    assert 200 < given[-1] < 300
    assert len([words for words in slurm.calls("sbatch") if "--test-only" not in words]) == 1
    assert "takes the site's default of 500M, as nothing is known" in caplog.text
    assert 200 < cluster.map(need, [200], mem="auto", progress=None).result()[0] < 260
    assert re.search(r'mem="auto" asks for 2\d\dM, judging by 30 jobs of earlier runs', caplog.text)


def test_those_that_wait_grow_after_the_first_has_died(cluster, slurm, caplog):
    def late(megabytes):
        time.sleep(300)
        return need(megabytes)

    run = cluster.map(late, [900] * 48, mem="auto", progress=None)
    assert min(run.result()) >= 900
    assert kills(slurm) <= 4  # The next two take the places of the first two at once.
    assert "as a call ran out of memory with 500M" in caplog.text
    assert re.search(r'mem="auto": \d\d% of the reserved memory', str(run.stats()))


def test_growth_uses_up_no_retry(cluster, stage):
    def call(x):
        given = need(3000)
        if stage.enter() == 1:
            raise KeyError
        return given

    assert cluster.map(call, [0], mem="auto", retries=Retry(1, on=KeyError)).result()[0] >= 3000


@pytest.mark.parametrize("workers", [None, 2])
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "(it had 7.8G). Partition main allows a job at most 7.8G"),
        ({"partition": "capped"}, "(it had 900M). Partition capped allows a job at most 900M"),
        ({"retries": Retry(0, max_mem="1500M")}, "(it had 1.5G). Retry's max_mem is 1.5G"),
    ],
)
def test_growth_ends_with_both_figures(cluster, slurm, workers, options, words):
    slurm.partitions["capped"] = {"MaxMemPerNode": "900"}
    fits, too_large = cluster.map(need, [850, 9000], mem="auto", workers=workers, **options).result(
        return_exceptions=True
    )
    assert (fits >= 850, type(too_large)) == (True, OutOfMemoryError)
    assert words in str(too_large)


def test_a_ceiling_that_only_sbatch_knows_of_is_found(cluster, slurm):
    def plugin(argv, real):
        is_too_much = any(int(mem) > 1500 for mem in re.findall(r"--mem=(\d+)M", " ".join(argv)))
        return (1, "", "sbatch: error: Batch job submission failed: too much") if is_too_much else real()

    slurm.wrap("sbatch", plugin)
    assert 1400 <= cluster.map(need, [1400], mem="auto").result()[0] <= 1500


def test_no_memory_is_asked_for_where_the_site_refuses_that(cluster, slurm, caplog):
    refusal = 1, "", "sbatch: error: Batch job submission failed: --mem is not supported"
    slurm.wrap("sbatch", lambda argv, real: refusal if "--mem=" in " ".join(argv) else real())
    run = cluster.map(need, [100] * 10 + [600], mem="auto", progress=None)
    *given, too_large = run.result(return_exceptions=True)
    assert (given, changes(slurm)) == ([500] * 10, [])
    assert "refuses any request for memory" in str(too_large)
    assert "asks for nothing, as this site refuses the option" in caplog.text


def test_the_line_says_when_memory_brings_more_cpus(cluster, slurm, caplog):
    slurm.partitions["main"]["MaxMemPerCPU"] = "500"
    cluster.map(need, [900], mem="auto", progress=False).result()
    assert "is given and billed for 3 CPUs, where it asks for 1" in caplog.text


def test_time_shrinks_and_grows_although_a_user_may_not_raise_it(cluster, slurm):
    limits = cluster.map(last, [100] * 12 + [900] * 12, time="auto").result()
    assert (limits[0], limits[11]) == (3600, 180)
    assert min(limits[12:]) > 900
    assert kills(slurm, "TIMEOUT") == 6  # Two at once die with 3, 6 and 12 minutes.


def test_time_is_not_lowered_below_what_a_running_call_has_had(cluster, slurm):
    slurm.nodes = {"n1": 3}
    limits = cluster.map(last, [3000, 3000, *[200] * 10, 3000], time="auto").result()
    assert limits[-1] > 3000
    assert not kills(slurm, "TIMEOUT")


def test_a_smaller_request_is_not_worth_a_place_in_the_queue(cluster, slurm):
    slurm.wrap("scontrol", lambda argv, real: (1, "", "Access/permission denied") if "update" in argv else real())
    assert cluster.map(need, [100] * 20, mem="auto").result() == [500] * 20
    assert (len(changes(slurm)), slurm.calls("scancel")) == (1, [])


def test_requests_follow_size_in_a_few_arrays(cluster, slurm):
    sizes = [(7 * index) % 60 + 1 for index in range(60)]

    def linear(size):
        return need(100 + 50 * size)

    cluster.map(linear, sizes, mem="auto", size=float).result()
    earlier_kills, earlier_arrays = kills(slurm), len(slurm.calls("sbatch"))
    given = cluster.map(linear, [*sizes, 100], mem="auto", size=float).result()
    assert all(had < 1.7 * (100 + 50 * size) for had, size in zip(given, [*sizes, 100], strict=True) if size > 10)
    assert kills(slurm) == earlier_kills
    assert len(slurm.calls("sbatch")) - earlier_arrays <= 9


def test_size_gets_keywords_and_a_path_for_a_file(cluster, tmp_path):
    (data := tmp_path / "data").write_text("12345")
    seen = []

    def size(file, rate):
        seen.append((file, rate))
        return file.stat().st_size

    grid = {"file": [slurmfun.File(data)], "rate": [2]}
    assert cluster.sweep(lambda file, rate: rate, grid, mem="auto", size=size).result() == [2]
    assert seen == [(data, 2)]


@pytest.mark.parametrize("answer", [-1, None, "3", float("nan"), float("inf"), True, [1], KeyError("no")])
def test_a_bad_size_names_its_call_before_anything_is_queued(cluster, slurm, answer):
    def size(x):
        if x and isinstance(answer, Exception):
            raise answer
        return answer if x else 1

    with pytest.raises(OptionError, match="size=, for call 1,"):
        cluster.map(abs, [0, 1], mem="auto", size=size)
    assert not slurm.calls("sbatch")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"time": "auto", "workers": 2}, "cannot go with workers="),
        ({"time": "auto", "checkpoint": "1m"}, "cannot go with checkpoint="),
        ({"mem": "auto", "slots": {"mem": "1G"}}, "how many slots"),
        ({"mem": "auto", "size": abs, "workers": 2}, "size cannot go with workers="),
        ({"size": abs}, "no meaning without"),
        ({"mem": "auto", "size": "4G"}, "must be a function"),
        ({"unattended": {"mem": "auto"}}, "follow-up job"),
    ],
)
def test_options_that_cannot_be_learned_are_refused(cluster, options, words):
    with pytest.raises(OptionError, match=words):
        cluster.map(abs, [1], **options)


def test_executors_and_scripts_refuse_auto_and_an_estimate_takes_the_default(cluster):
    with pytest.raises(OptionError, match="an executor"):
        cluster.executor(mem="auto")
    with pytest.raises(OptionError, match="a batch script"):
        cluster.sbatch("job.sh", time=" Auto ")
    assert cluster.estimate(mem="auto", time="auto").runnable


@pytest.mark.parametrize("slots", [{}, {"slots": 2, "cpus": 2}])
def test_later_workers_have_what_the_first_have_lacked(cluster, slurm, slots):
    assert min(cluster.map(need, [1200] * 12, mem="auto", workers=2, **slots).result()) >= 1200
    earlier = kills(slurm)
    assert earlier <= 6
    cluster.map(need, [1200] * 12, mem="auto", workers=2, **slots).result()
    assert kills(slurm) == earlier


def test_a_run_with_a_fixed_request_leaves_figures_too(cluster):
    cluster.map(need, [1500] * 3, mem="6G").wait()
    assert 1500 < cluster.options(mem="auto").submit(need, 1500).result() < 2000


def test_an_edit_keeps_the_history_as_a_first_guess(cluster):
    def fit(x):
        return need(3000)

    cluster.map(fit, range(20), mem="auto").result()

    def fit(x):
        return need(150)

    given = cluster.map(fit, range(12), mem="auto").result()
    assert (given[0] > 3000, given[-1] < 300) == (True, True)
    assert cluster.map(fit, [0], mem="auto").result()[0] < 300


def test_reused_cancelled_and_raising_calls_give_no_figure(world, cluster, stage):
    def call(x):
        hog(50 if x else 400)
        return 1 / (x - 1) if x < 2 else stage.hold(x)

    run = cluster.map(call, [0, 1, 2], mem="auto", cache=True)
    eventually(lambda: stage.runs(2))
    run.cancel()
    run.stats()
    assert cluster.map(call, [0], mem="auto", cache=True).calls[0].result() == -1
    [history] = histories(world)
    assert len(re.findall(r"\[0.0, [\d.]+, false\]", history.read_text())) == 2  # Call 0's memory and its time.


@pytest.mark.parametrize("damage", ["", "{", "[1]", '{"a": [0, "", {"mem": [[0, NaN, 0]]}]}', None])
def test_a_damaged_history_is_no_error(world, cluster, damage):
    cluster.map(need, [100] * 3, mem="auto").result()
    world.sleep(60)
    [history] = histories(world)
    history.unlink()
    history.mkdir() if damage is None else history.write_text(damage)
    assert cluster.map(need, [100], mem="auto").result() == [500]


def test_an_unattended_pipeline_grows_with_no_driver(world, cluster):
    with world.script():
        first = cluster.map(abs, [-900, -1900])
        id = cluster.map(need, first, mem="auto", time="auto", unattended=True, cache=True).submitted().id
    world.until_queue_is_empty()
    [run] = [each for each in cluster.runs() if each.id == id]
    assert run.done()
    assert run.result()[1] >= 1900


def test_an_amount_and_auto_replace_each_other(cluster, slurm):
    run = cluster.map(need, [900], mem="200M")
    assert run.wait().resubmit(mem="auto").result()[0] >= 900
    run = cluster.map(need, [100] * 6, mem="auto", per_call=[{}] * 5 + [{"mem": "3G"}])
    assert run.result()[-1] == 3072
    slurm.nodes = {"n1": 0}
    run = cluster.map(need, [100], mem="auto").submitted().update(mem="2G")
    slurm.nodes = {"n1": 1}
    slurm.schedule_soon()
    assert run.result() == [2048]


def test_many_jobs_are_a_few_arrays_that_change_a_few_times(cluster, slurm):
    slurm.nodes, slurm.max_array_size = {"n1": 40}, 201
    cluster.map(need, [200 + (index * 37) % 60 for index in range(600)], mem="auto", time="auto").result()
    assert len({job.array.id for job in slurm.accounts}) <= 5
    assert 0 < len(changes(slurm)) <= 6


@pytest.mark.parametrize("site", ["hides scontrol", "gives less than it shows"])
def test_a_replacement_asks_for_what_its_job_was_recalled_for(world, cluster, slurm, site):
    slurm.default_time = lambda flags: 600
    if site == "hides scontrol":
        slurm.wrap("scontrol", lambda argv, real: (127, "", "scontrol: command not found"))
    run = cluster.map(last, [900] * 20, time="auto", partition="main")
    world.sleep(30)
    slurm.full_partitions.add("main")
    world.sleep(900)
    assert {job.time_limit for job in slurm.live()} == {1200}
    assert len(slurm.calls("scancel")) == 1
    run.cancel()


def test_a_large_call_and_a_long_one_each_find_their_partition(cluster, slurm):
    slurm.partitions["long"] = {"MaxMemPerNode": "900", "DefaultTime": "5"}
    calls = [(1500, 30), (100, 400), *[(100, 200)] * 20]
    assert not cluster.starmap(need, calls, mem="auto", time="auto", partition=["short", "long"]).wait().failed


def test_a_call_that_can_never_fit_does_not_raise_later_runs(cluster):
    assert len(cluster.map(need, [100] * 10 + [9000], mem="auto").wait().failed) == 1
    assert cluster.options(mem="auto").submit(need, 100).result() < 300


def test_opening_an_old_run_keeps_the_newer_history(world, cluster):
    def fit(x):
        return need(150)

    with world.script():
        id = cluster.map(fit, range(6), mem="auto").wait().id

    def fit(x):
        return need(3000)

    cluster.map(fit, range(6), mem="auto").wait().stats()
    with world.script():
        cluster.attach(id).stats()
    assert cluster.map(fit, [0], mem="auto").wait().stats().rows()[0]["mem"] > 3000 << 20


@pytest.mark.parametrize("size", [float, lambda megabytes: megabytes << 20])
def test_a_size_far_from_all_that_were_measured_starts_at_the_default(cluster, size):
    cluster.map(need, [2], mem="auto", size=float).result()
    assert cluster.map(need, [400], mem="auto", size=size).result() == [500]


def test_runs_that_start_together_share_what_slurm_has_said_of_its_limits(cluster, slurm):
    calls = [cluster.options(mem="auto").submit(need, 100) for _ in range(10)]
    assert len([call.result() for call in calls]) == 10
    assert len(slurm.calls("sinfo")) == 1


def test_a_default_above_the_ceiling_is_not_taken(cluster):
    assert cluster.map(last, [10], time="auto", retries=Retry(0, max_time="10m")).result() == [600]
