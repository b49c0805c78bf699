"""Runs that go on without their driver. No test here drives a run before it has seen that run end."""

import contextlib
import json
import os
import random
import time

import pytest
import work
from world import eventually, hog

import slurmfun
from slurmfun import OptionError
from slurmfun._api.access import access_of
from slurmfun._workspace.follow_up import chains

DENIED = "sbatch: error: Batch job submission failed: Access/permission denied"


def three_stages(cluster, stage, calls=2, **options):
    cluster = cluster.options(unattended=True, **options)
    first = cluster.map(stage.hold, range(calls))
    return cluster.map(str, cluster.map(work.square, first, workers=2), name="last")


def results_once_complete(world):
    world.until_queue_is_empty()
    runs = {run.name: run for run in world.cluster.runs()}
    assert [run.state for run in runs.values()] == ["finished"] * len(runs)
    assert list(world.workdir.glob(".follow-ups/*")) == []
    return runs["last"].result()


def change_chain(world, **changes):
    [file] = world.workdir.glob(".follow-ups/*/chain.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def read_variable(name):
    time.sleep(20)
    return os.environ.get(name)


def test_three_stages_finish_after_the_script_has_left(world, cluster, slurm, stage, cli):
    with world.script() as script:
        three_stages(cluster, stage)
    [job] = slurm.follow_ups()
    assert script.said.count(f"goes on unattended, with follow-up job {job.id}") == 3
    assert f"follow-up job {job.id} will carry it on" in cli("status", "last")
    assert job.array.flags["dependency"].startswith("afterany:")
    stage.open()
    assert results_once_complete(world) == ["0", "1"]


def test_memory_is_retried_and_a_dead_worker_is_replaced(world, cluster, stage):
    with world.script():
        cluster = cluster.options(unattended=True, retries=slurmfun.Retry(1, mem=6))
        first = cluster.map(hog, [400], mem="150M")
        second = cluster.map(lambda x: os._exit(1) if stage.enter() == 1 else x, first, workers=1)
        cluster.map(str, second, name="last")
    assert results_once_complete(world) == ["400"]
    assert {run.name: len(run.jobs) for run in cluster.runs()} == {"hog": 2, "lambda": 2, "last": 1}


def test_a_submit_limit_leaves_room_for_the_follow_up(world, cluster, slurm, stage):
    with world.script():
        three_stages(cluster, stage, calls=9, qos="tight")
    assert (len(slurm.live()), len(slurm.follow_ups())) == (5, 1)
    stage.open()
    assert results_once_complete(world) == [str(x * x) for x in range(9)]
    assert stage.counts(9) == [1] * 9


def test_a_follow_up_makes_way_if_only_one_job_fits(cluster, slurm, caplog):
    slurm.add_foreign_jobs(4, qos="tight")
    assert cluster.map(abs, [-1], qos="tight", unattended=True).result() == [1]
    assert "that one makes way" in caplog.text


def test_a_follow_up_with_no_room_for_a_successor_is_requeued(world, cluster, slurm, stage):
    with world.script():
        three_stages(cluster, stage, calls=1, qos="tight")
    [job] = slurm.follow_ups()
    assert "requeue" in job.array.flags  # With JobRequeue=0, only such a job can come back.
    slurm.submit_limits["tight"] = 1
    stage.open()
    eventually(lambda: job.restarts)
    slurm.submit_limits["tight"] = 5
    assert results_once_complete(world) == ["0"]


def test_it_is_put_off_while_the_driver_lives_and_takes_over_when_that_is_killed(world, cluster, slurm, stage):
    with world.new_process() as driver:
        three_stages(cluster, stage).submitted()
    [job] = slurm.follow_ups()
    world.sleep(1000)
    assert (slurm.follow_ups(), job.state, job.array.cpus, job.time_limit) == ([job], "PENDING", 1, 300)
    driver.kill()
    stage.open()
    assert results_once_complete(world) == ["0", "1"]


def test_a_process_that_waits_lets_the_follow_up_of_a_killed_one_start_early(world, cluster, slurm, stage):
    with world.new_process() as driver:
        three_stages(cluster, stage).submitted()
    [job] = slurm.follow_ups()
    driver.kill()
    stage.open()
    assert (cluster.attach("last").result(150), job.started is not None) == (["0", "1"], True)


def test_it_takes_over_when_the_connection_is_cut_for_good(world, stage):
    with world.new_process() as driver:
        three_stages(world.new_cluster("host"), stage).submitted()
    eventually(lambda: len(list(world.workdir.glob("*/follow-up"))) == 3)
    driver.cut_link()
    stage.open()
    assert results_once_complete(world) == ["0", "1"]


@pytest.mark.parametrize("ending", ["result", "cancel", "command"])
def test_none_is_left_after_the_end(world, cluster, slurm, stage, cli, ending):
    if ending == "command":
        with world.script():
            cluster.map(stage.hold, [1], unattended=True)
    else:
        run = cluster.map(stage.hold, [1], unattended=True).submitted()
    eventually(lambda: stage.runs(0))
    [job] = slurm.follow_ups()
    {"result": stage.open, "cancel": lambda: run.cancel(), "command": lambda: cli("cancel", "hold")}[ending]()
    eventually(lambda: not slurm.follow_ups() and not list(world.workdir.glob(".follow-ups/*")))
    assert job.state == "CANCELLED"


@pytest.mark.parametrize("job_is_recorded", [True, False])
def test_a_process_that_attaches_takes_over_a_chain_that_cannot_go_on(world, cluster, slurm, stage, job_is_recorded):
    with world.script():
        three_stages(cluster, stage)
    [old] = slurm.follow_ups()
    slurm("scontrol", "hold", old.id)
    if not job_is_recorded:  # This is what a driver leaves when it is killed just after its sbatch.
        change_chain(world, job="")
    last = cluster.attach("last")
    [new] = eventually(lambda: old.is_over and slurm.follow_ups())
    stage.open()
    assert last.result() == ["0", "1"]
    world.until_queue_is_empty()
    assert (old.state, new.state) == ("CANCELLED", "CANCELLED")


def add_variable(values):
    time.sleep(20)
    return [*values, os.environ["V"]]


def add_variable_on_second_try(stage, values):
    if stage.enter("retried") == 1:
        time.sleep(60)
        raise ValueError
    return add_variable(values)


def retried_stage(cluster, stage, **options):
    return cluster.starmap(
        add_variable_on_second_try, [(stage, [])], retries=slurmfun.Retry(1, on=ValueError), **options
    )


def stages_with_variables(cluster, run, values):
    for value in values:
        os.environ["V"] = value
        run = cluster.map(add_variable, run, name=value, unattended=True)
    return run


@pytest.mark.parametrize("first_is_unattended", [True, False])
@pytest.mark.parametrize("watcher", ["stays", "leaves", "is killed", "sleeps", "resubmits nothing"])
def test_watching_does_not_change_what_the_jobs_get(world, cluster, slurm, stage, watcher, first_is_unattended):
    with world.script(V="A"):
        stages_with_variables(cluster, retried_stage(cluster, stage, unattended=first_is_unattended), "BC")
    [job] = slurm.follow_ups()
    with world.new_process(V="shell") as process, contextlib.suppress(slurmfun.WaitTimeoutError):
        run = cluster.attach("C")
        if watcher == "resubmits nothing":
            run.resubmit([])
        run.wait(None if watcher in ("stays", "resubmits nothing") else 1)
    {"is killed": process.kill, "sleeps": lambda: process.freeze(10**6)}.get(watcher, process.leave)()
    world.until_queue_is_empty()
    assert (cluster.attach("C").result(0), job.state) == ([["A", "B", "C"]], "COMPLETED")
    assert ("not yet submitted" in process.said, list(world.workdir.glob(".follow-ups/*"))) == (False, [])


def test_a_watcher_takes_over_when_the_follow_up_is_lost(world, cluster, slurm, stage, caplog):
    with world.script(V="A"):
        stages_with_variables(cluster, cluster.map(stage.hold, [[]], unattended=True), "B")
    os.environ["V"] = "shell"
    run = cluster.attach("B")
    world.sleep(100)
    slurm("scancel", slurm.follow_ups()[0].id)
    stage.open()
    with pytest.raises(slurmfun.SlurmfunError, match="reads the variable V, and its job was submitted by a process"):
        run.result()
    assert "has been lost. This process takes it over" in caplog.text
    assert run.resubmit().result() == [["shell"]]


def test_a_watcher_does_not_take_over_while_slurm_is_down(world, cluster, slurm, stage):
    with world.script(V="A"):
        stages_with_variables(cluster, retried_stage(cluster, stage, unattended=True), "B")
    slurm.go_down(200)
    os.environ["V"] = "shell"
    assert cluster.attach("B").result() == [["A", "B"]]


def test_a_stage_that_a_second_script_adds_leaves_the_earlier_ones_their_variables(world, cluster, stage):
    with world.script(V="A"):
        stages_with_variables(cluster, retried_stage(cluster, stage, unattended=True), "B")
    with world.script():
        stages_with_variables(cluster, cluster.attach("B"), "C")
    world.until_queue_is_empty()
    assert cluster.attach("C").result(0) == [["A", "B", "C"]]


def test_a_resubmission_has_its_own_variables_and_the_later_stage_keeps_its(world, cluster, stage):
    with world.script(V="A"):
        call = lambda x: stage.hold([]) if x else 1 / 0  # noqa: E731
        first = cluster.map(call, [0, 1], name="first", unattended=True)
        stages_with_variables(cluster, first, "B").calls[0].exception()
    os.environ["V"] = "shell"
    cluster.attach("first").resubmit([0], fn=lambda _: add_variable([]))
    world.sleep(5)
    last = cluster.attach("B")
    assert last.calls[0].result(300) == ["shell", "B"]  # The other call's job has not ended.
    stage.open()
    assert last.result() == [["shell", "B"], ["B"]]


def test_an_earlier_stage_keeps_its_variables_in_a_follow_up_job(world, cluster, stage):
    with world.script(V="A"):
        cluster.map(time.sleep, [100], unattended=True).submitted()
        stages_with_variables(cluster, retried_stage(cluster, stage).submitted(), "B")
    world.until_queue_is_empty()
    assert cluster.attach("B").result(0) == [["A", "B"]]


def test_a_follow_up_submits_nothing_for_a_stage_whose_variables_it_lacks(world, cluster, slurm, stage):
    with world.script(V="A"):
        first = retried_stage(cluster, stage)
        stages_with_variables(cluster, first, "B")
    [file] = world.workdir.glob(".follow-ups/*/chain.json")
    digests = json.loads(file.read_text())["variables"]
    change_chain(world, variables={root: each for root, each in digests.items() if "/B-" in root})
    world.sleep(1000)
    assert stage.runs("retried") == 1
    os.environ["V"] = "A"
    assert cluster.attach("B").result() == [["A", "B"]]


def test_a_damaged_run_does_not_give_its_variables_to_the_next(world, cluster, stage):
    with world.new_process(V="first") as driver:
        first = cluster.map(time.sleep, [100], unattended=True).submitted()
        world.sleep(20)
        run = access_of(first).ref.run
        with open(run.storage.directory.layout.entry(run.view.entries), "w") as file:
            file.write("damaged\n")
        with pytest.raises(slurmfun.SlurmfunError):
            first.wait()
        os.environ["V"] = "second"
        retried_stage(cluster, stage, name="next", unattended=True).submitted()
        world.sleep(5)
        driver.kill()
    world.until_queue_is_empty()
    assert cluster.attach("next").result(0) == [["second"]]


def test_an_old_view_does_not_take_a_run_from_its_chain(world, cluster, stage):
    with world.script():
        call = lambda _: stage.enter("c") > 2 or time.sleep(30) or 1 / 0  # noqa: E731
        cluster.map(call, [0], name="c", unattended=True).wait()
    world.until_queue_is_empty()
    with world.new_process() as notebook:
        [seen] = cluster.runs()
    with world.new_process("laptop") as driver:
        cluster.attach("c").resubmit(retries=slurmfun.Retry(1, on=ZeroDivisionError)).submitted()
    driver.freeze(10**6)
    with notebook, contextlib.suppress(slurmfun.WaitTimeoutError):
        seen.wait(1)
    notebook.leave()
    world.sleep(1500)
    assert stage.runs("c") == 3


def test_an_unexpected_error_is_logged_once_and_does_not_end_the_keeper(world, cluster, slurm, stage, monkeypatch):
    with world.script() as script:
        with monkeypatch.context() as patch:
            patch.setattr(chains, "write", lambda *_: 1 / 0)
            began = world.now
            three_stages(cluster, stage).submitted()
            assert world.now - began < 5
            world.sleep(60)
        eventually(slurm.follow_ups)
    assert script.said.count("the follow-up job could not be kept") == 1
    stage.open()
    assert results_once_complete(world) == ["0", "1"]


def test_only_variables_that_the_job_lacks_cost_a_new_job(cluster, slurm, stage):
    for value in "AAABAB":
        os.environ["V"] = value
        cluster.map(stage.hold, [1], unattended=True).submitted()
    assert (sum("follow-up" in call for call in slurm.calls("sbatch")), len(slurm.calls("scancel"))) == (2, 1)


def test_large_variables_are_split_over_several(world, cluster, slurm, stage):
    values = [random.Random(seed).randbytes(50_000).hex() for seed in range(3)]
    with world.script():
        first = cluster.map(stage.hold, ["V"], unattended=True)
        for number, value in enumerate(values):
            os.environ["V"] = value
            cluster.map(read_variable, first, name=f"read{number}", unattended=True)
    assert max(map(len, slurm.follow_ups()[0].array.environment.values())) < 128_000
    stage.open()
    world.until_queue_is_empty()
    assert [cluster.attach(f"read{number}").result(0) for number in range(3)] == [[value] for value in values]


def test_variables_that_are_too_large_are_named_as_the_cause(cluster, slurm, caplog):
    refusal = 127, "", "sbatch: Argument list too long"
    slurm.wrap("sbatch", lambda argv, real: refusal if "follow-up" in " ".join(argv) else real())
    assert cluster.map(abs, [-1], unattended=True).result() == [1]
    assert ("Unset the large ones" in caplog.text, "partition" in caplog.text) == (True, False)


def test_taking_over_spares_a_job_that_has_got_the_old_follow_ups_id(world, cluster, slurm, stage):
    with world.script():
        cluster.map(stage.hold, [1], name="last", unattended=True, retries=1)
    [old] = slurm.follow_ups()
    eventually(lambda: stage.runs(0))
    slurm.lose_state()
    assert slurm.add_foreign_jobs() == old.id
    stage.open()
    assert cluster.attach("last").result() == [1]
    assert (slurm.job(old.id).state, slurm.trespasses) == ("PENDING", [])


def test_a_follow_up_does_not_wait_for_a_job_that_has_got_the_id_of_one_of_the_runs(world, cluster, slurm):
    with world.new_process() as first:
        cluster.map(abs, [-1], name="last", unattended=True).submitted()
    first.kill()
    slurm.lose_state()
    for _ in range(2):
        slurm.add_foreign_jobs(2, partition="other")
    second = world.new_process()
    second.start(lambda: world.cluster.attach("last"))
    while not slurm.follow_ups():
        world.sleep(0.005)
    world.sleep(0.02)
    second.leave()  # It has not yet asked the queue about the run's job.
    world.until_queue_is_empty()
    assert ([run.done() for run in cluster.runs()], slurm.trespasses) == ([True], [])


def test_a_lost_follow_up_is_replaced_a_few_times(cluster, slurm, stage, caplog):
    run = cluster.map(stage.hold, [1], unattended=True).submitted()
    for _ in range(3):
        slurm("scancel", eventually(slurm.follow_ups)[0].id)
    eventually(lambda: "after 3 such losses no more are queued" in caplog.text)
    assert caplog.text.count("has ended as CANCELLED, so another takes its place") == 2
    stage.open()
    assert (run.result(), slurm.follow_ups()) == ([1], [])


def test_a_loss_with_no_driver_is_reported_and_does_no_harm(world, cluster, slurm, stage, cli, caplog):
    with world.script():
        three_stages(cluster, stage)
    [job] = slurm.follow_ups()
    slurm("scancel", job.id)
    assert f"its follow-up job {job.id} has been lost" in cli("status", "last")
    stage.open()
    assert cluster.attach("last").result() == ["0", "1"]
    assert "was not being carried on" in caplog.text


def test_status_does_not_promise_a_follow_up_that_is_held(world, cluster, slurm, stage, cli):
    with world.script():
        three_stages(cluster, stage)
    [job] = slurm.follow_ups()
    slurm("scontrol", "hold", job.id)
    world.sleep(5)
    said = cli("status", "last")
    assert (f"its follow-up job {job.id} is held" in said, "will carry it on" in said) == (True, False)


def test_a_refusal_does_no_harm_and_the_options_of_a_later_run_are_tried(world, cluster, slurm, stage, caplog):
    first = cluster.map(stage.hold, [0], unattended={"mem": "1T"}).submitted()
    assert ("Slurm refused the follow-up job" in caplog.text, slurm.follow_ups()) == (True, [])
    second = cluster.map(stage.hold, [1], unattended=True).submitted()
    assert len(slurm.follow_ups()) == 1
    stage.open()
    assert (first.result(), second.result()) == ([0], [1])


@pytest.mark.parametrize(("minimum", "can_start"), [("gres/gpu=1", False), ("mem=1024", False), ("cpu=1", True)])
def test_a_follow_up_that_is_too_small_for_its_qos_is_not_promised(world, cluster, slurm, stage, minimum, can_start):
    shown = {
        "assoc_mgr": f"QOS Records\n\nQOS=normal(1)\n    MinTRESPJ=\nQOS=large(2)\n    MinTRESPJ={minimum}\n",
        "job": "JobId=101\n   Account=me QOS=normal\n   Partition=main\n   TRES=cpu=1,mem=500M,node=1\n",
        "partition": "PartitionName=main\n   Default=YES QoS=large\n",
    }
    slurm.wrap("scontrol", lambda argv, real: (0, shown[argv[2]], "") if argv[2] in shown else real())
    with world.script() as script:
        three_stages(cluster, stage)
    is_refused = (
        f"could never start, since the QOS large starts no job that asks for less than {minimum}" in script.said
    )
    assert ("goes on unattended" in script.said, len(slurm.follow_ups()), not is_refused) == (can_start,) * 3


@pytest.mark.parametrize(("options", "can_start"), [(True, False), ({"time": "2m"}, True)])
def test_a_follow_up_that_is_too_long_for_its_qos_is_not_promised(world, cluster, slurm, stage, options, can_start):
    shown = {
        "assoc_mgr": "QOS Records\n\nQOS=normal(1)\n    MaxWallPJ=\nQOS=brief(2)\n    MaxWallPJ=2\n",
        "job": "JobId=101\n   Account=me QOS=brief\n   Partition=main\n",
        "partition": "PartitionName=main\n   Default=YES QoS=N/A\n",
    }
    slurm.wrap("scontrol", lambda argv, real: (0, shown[argv[2]], "") if argv[2] in shown else real())
    with world.script() as script:
        cluster.map(stage.hold, [1], unattended=options)
    is_refused = "the QOS brief starts no job that asks for more than 2 minutes" in script.said
    assert ("goes on unattended" in script.said, len(slurm.follow_ups()), not is_refused) == (can_start,) * 3


@pytest.mark.parametrize("denied", ["sbatch", "--array"])
def test_a_follow_up_that_may_not_submit_fails_no_call(world, cluster, slurm, stage, cli, denied):
    """The node may be barred from all partitions, or only from that of the work."""
    with world.script():
        three_stages(cluster, stage)
    slurm.wrap("sbatch", lambda argv, real: (1, "", DENIED) if denied in " ".join(argv) else real())
    stage.open()
    world.until_queue_is_empty()
    assert "may not submit jobs from its node" in cli("status", "last")
    slurm.wrap("sbatch", None)
    assert cluster.attach("last").result() == ["0", "1"]


def test_follow_ups_that_die_are_not_queued_without_end(world, cluster, slurm, stage, cli):
    with world.script():
        three_stages(cluster, stage)
    change_chain(world, rounds=8)
    slurm("scontrol", "update", f"JobId={slurm.follow_ups()[0].id}", "Dependency=", "StartTime=now")
    eventually(lambda: not slurm.follow_ups())
    assert "8 follow-up jobs in a row died or saw no progress" in cli("status", "last")


def test_a_site_that_forbids_changing_a_job(world, cluster, slurm, stage):
    slurm.wrap("scontrol", lambda argv, real: (1, "", "Access/permission denied") if argv[1] == "update" else real())
    with world.script():
        three_stages(cluster, stage)
    [job] = slurm.follow_ups()
    assert job.array.flags["dependency"].startswith("afterany:")
    stage.open()
    assert results_once_complete(world) == ["0", "1"]


@pytest.mark.parametrize("ending", ["leave", "kill"])
def test_each_run_keeps_its_own_variables_and_none_is_written(world, cluster, ending):
    with world.new_process(SLURM_MPI_TYPE="pmi2") as driver:
        cluster = cluster.options(unattended=True)
        for value in ("first-secret", "second-secret", None):
            os.environ.update(DATASET=value) if value else os.environ.pop("DATASET")
            names = cluster.map(lambda name: time.sleep(20) or name, ["DATASET", "SLURM_MPI_TYPE"])
            cluster.map(read_variable, names, name=f"read {len(value or '')}").submitted()
    stored = b"".join(path.read_bytes() for path in world.workdir.rglob("*") if path.is_file())
    getattr(driver, ending)()
    world.until_queue_is_empty()
    results = [run.result(0) for run in cluster.runs() if run.name.startswith("read")]
    assert results == [["first-secret", "pmi2"], ["second-secret", "pmi2"], [None, "pmi2"]]
    assert b"-secret" not in stored


def test_it_runs_where_the_run_does_and_asks_for_nothing_that_the_shell_asks_of_other_jobs(world, cluster, slurm):
    with world.script(SBATCH_GRES="gpu:1", SBATCH_ACCOUNT="lab"):
        cluster = cluster.options(unattended=True, constraint="arm", exclude="n2", cpus=4)
        cluster.map(read_variable, cluster.map(lambda name: time.sleep(20) or name, ["SBATCH_GRES"]), name="last")
    [array] = [job.array for job in slurm.follow_ups()]
    assert (array.flags["constraint"], array.flags["exclude"], array.cpus) == ("arm", "n2", 1)
    assert ("SBATCH_GRES" in array.environment, array.environment["SBATCH_ACCOUNT"]) == (False, "lab")
    assert results_once_complete(world) == ["gpu:1"]


def test_it_starts_python_as_a_run_that_has_not_ended_does(world, cluster, slurm, stage):
    with world.script():
        short = cluster.map(time.sleep, [30], unattended=True, setup="module load short", keep=False).submitted()
        three_stages(cluster, stage, setup="module load long").submitted()
        assert "module load short" in slurm.follow_ups()[0].array.text
        short.result()
    [job] = slurm.follow_ups()
    assert ("module load long" in job.array.text, str(world.workdir / "hold") in job.array.text) == (True, False)
    stage.open()
    assert results_once_complete(world) == ["0", "1"]


@pytest.mark.parametrize("workers", [None, 1])
def test_stop_on_error_stops_a_run_whose_follow_up_cannot_start(world, cluster, slurm, stage, workers):
    with world.script():
        call = lambda x: time.sleep(20) or 1 / (stage.count(x) - 2)  # noqa: E731
        cluster.map(call, range(8), name="last", workers=workers, max_running=1, stop_on_error=True, unattended=True)
    slurm("scontrol", "hold", slurm.follow_ups()[0].id)
    eventually(lambda: not slurm.queued(cluster.runs()[0]))
    assert stage.counts(8) == [1, 1, 1, 0, 0, 0, 0, 0]
    assert [call.state for call in cluster.attach("last").wait().calls[2:]] == ["failed"] + ["cancelled"] * 5


def test_calls_that_were_skipped_for_an_exception_that_does_not_count_run_after_all(world, cluster, slurm, stage):
    with world.script():
        call = lambda x: 1 / stage.hold(x)  # noqa: E731
        cluster.map(call, [0, 1], name="last", max_running=1, stop_on_error=True, unattended=True)
    eventually(lambda: stage.runs(0))
    slurm.wrap("scancel", lambda argv, real: (0, "", ""))
    run = cluster.attach("last")
    run.calls[0].cancel()
    run.calls[0].exception()
    world.sleep(10)
    stage.open()
    assert run.calls[1].result() == 1


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("yes", "must be True, False, or Slurm options"),
        ({"partion": "a"}, "'partition'"),
        ({"workers": 2}, "not workers"),
    ],
)
def test_bad_values(cluster, value, words):
    with pytest.raises(OptionError, match=words):
        cluster.map(abs, [1], unattended=value)


def laptop_that_wakes_while_its_follow_up_runs(world, cluster, slurm, stage):
    with world.new_process("laptop") as laptop:
        three_stages(cluster, stage).submitted()
        world.sleep(20)
    [job] = slurm.follow_ups()
    laptop.freeze(10**6)
    eventually(lambda: job.state == "RUNNING")
    world.sleep(2)
    laptop.freeze(0)
    return laptop, job


@pytest.mark.parametrize("variable", [None, "new"])
@pytest.mark.parametrize("ending", ["leave", "kill"])
def test_a_run_that_is_started_while_the_follow_up_runs_is_carried_on(world, cluster, slurm, stage, variable, ending):
    laptop, _ = laptop_that_wakes_while_its_follow_up_runs(world, cluster, slurm, stage)
    with laptop:
        os.environ.update({"ADDED": variable} if variable else {})
        first = cluster.map(lambda name: time.sleep(100) or name, ["ADDED"], unattended=True)
        cluster.map(read_variable, first, name="added", unattended=True).submitted()
    getattr(laptop, ending)()
    world.sleep(60)
    stage.open()
    assert (results_once_complete(world), cluster.attach("added").result(0)) == (["0", "1"], [variable])


def test_a_successor_carries_on_although_the_chain_names_a_job_that_has_died(world, cluster, slurm, stage):
    laptop, job = laptop_that_wakes_while_its_follow_up_runs(world, cluster, slurm, stage)
    laptop.leave()
    assert (job.state, len(slurm.follow_ups())) == ("RUNNING", 2)
    slurm.crash(job.id)
    stage.open()
    assert results_once_complete(world) == ["0", "1"]


def test_an_executor_submits_new_calls_after_another_process_has_resubmitted(world, cluster, stage):
    with cluster.executor(unattended=True) as executor:
        held = executor.submit(stage.hold, 1)
        assert executor.submit(lambda: stage.wait(1 / (stage.enter() - 1))).exception()
        with world.script():
            cluster.runs()[0].resubmit()
        world.sleep(100)
        new = executor.submit(abs, -1)
        world.sleep(30)
        was_done = new.done()
        stage.open()
        assert (was_done, new.result(), held.result()) == (True, 1, 1)


def test_a_resubmission_that_a_running_follow_up_submits_never_gets_the_old_variables(world, cluster, slurm, stage):
    with world.script(V="A"):
        cluster.map(lambda x: time.sleep(30) or 1 / 0 if x else stage.hold(0), [0, 1], name="r", unattended=True)
    [job] = slurm.follow_ups()
    eventually(lambda: job.state == "RUNNING")
    world.sleep(2)
    with world.script(V="B"):
        cluster.attach("r").resubmit([1], fn=lambda _: os.environ["V"])
    stage.open()
    world.until_queue_is_empty()
    with pytest.raises(slurmfun.SlurmfunError, match="reads the variable V"):
        cluster.attach("r").result(0)
