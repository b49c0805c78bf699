"""Single orders of events that must end in a certain way, and that a random search would seldom come upon."""

import invariants
import pytest
from simulation import RESOURCES, World

from slurmfun._core.run.observations import JobSeen
from slurmfun._core.run.outcomes import Returned
from slurmfun._core.run.requests import AddCalls
from slurmfun._format.settings import Policy
from slurmfun._format.status import UNKNOWN, JobStatus


def finish(world, jobs=None):
    for job in jobs or list(world.jobs.values()):
        while not job.status.over:
            world.advance(job)


def catch_up(process):
    process.hear_from_slurm()
    process.tick()


@pytest.mark.parametrize("workers", [None, 1])
@pytest.mark.parametrize("seen", ["before the loss", "after the loss", "only by another process", "in no squeue"])
def test_a_result_that_a_requeued_job_stores_again_replaces_the_lost_one(tmp_path, workers, seen):
    world = World(str(tmp_path), 2, Policy(workers=workers, chunksize=workers and 2))
    driver, other = world.new_process(), world.new_process()
    driver.tick()
    job = world.jobs["1_0"]
    finish(world)
    catch_up(driver)
    world.damage_last_value(job)
    world.requeue(job)
    finish(world)
    assert sorted(world.executions.values()) == [1, 2]

    if seen == "before the loss":
        catch_up(driver)
    driver.fetch_results()
    if seen == "after the loss":
        driver.hear_from_slurm()
    if seen == "only by another process":
        other.inspect()
    for process in (driver, other, world.new_process()):
        process.tick()
        outcomes = [process.state.calls.outcomes[index] for index in range(2)]
        assert [type(outcome) for outcome in outcomes] == [Returned] * 2
        assert process.unreadable_results() == []


def queued(world, process, option):
    pools = (process.state.submissions[job.submission].pool for job in world.jobs.values() if not job.status.over)
    return sorted(pool.resources[option] for pool in pools)


@pytest.mark.parametrize("option", ["partition", "qos", "account", "clusters"])
@pytest.mark.parametrize("refusal", ["full", "closed"])
def test_a_queue_that_takes_no_jobs_does_not_hold_back_one_with_room(tmp_path, option, refusal):
    per_call = {range(1): {option: "open"}, range(1, 9): {option: "tight"}, range(9, 29): {option: "open", "mem": 1}}
    world = World(str(tmp_path), 29, Policy(), per_call=per_call)
    driver = world.new_process()

    world.verdict_on = lambda submission: "full" if submission.id else None
    driver.tick()

    world.clock = world.cluster_time = 400  # In its first minute, a map is cancelled as a whole by a closed partition.
    world.verdict_on = lambda submission: refusal if submission.pool.resources[option] == "tight" else None
    driver.tick()
    assert queued(world, driver, option) == ["open"] * 21
    assert driver.state.has_submit_limit

    world.verdict_on = lambda submission: None
    for _ in range(8):
        finish(world)
        world.clock += 400
        catch_up(driver)
    assert driver.state.calls.outcomes.all_returned


def test_each_queue_is_filled_to_its_own_limit(tmp_path):
    limits = {"small": 2, "large": 7}
    per_call = {range(20): {"qos": "small"}, range(20, 40): {"qos": "large"}}
    world = World(str(tmp_path), 40, Policy(), per_call=per_call)
    driver = world.new_process()

    def verdict_on(submission):
        qos = submission.pool.resources["qos"]
        return "full" if queued(world, driver, "qos").count(qos) + len(submission.request.tasks) > limits[qos] else None

    world.verdict_on = verdict_on
    for _ in range(2):
        catch_up(driver)
        assert queued(world, driver, "qos") == ["large"] * 7 + ["small"] * 2
        finish(world)


@pytest.mark.parametrize(
    ("policy", "expected"), [(Policy(), 5), (Policy(max_running=3), 2), (Policy(workers=3, chunksize=1), 2)]
)
def test_an_sbatch_that_waits_for_its_turn_at_a_full_queue_holds_back_no_other(tmp_path, policy, expected):
    """Its job may yet be accepted, so it counts against `max_running` and `workers`."""
    world = World(str(tmp_path), 1, policy, grows=True, per_call={range(1): {"qos": "tight"}})
    driver = world.new_process()
    driver.tick("full")
    world.clock += 60
    world.verdict_on = lambda submission: "waits" if submission.pool.resources["qos"] == "tight" else None
    driver.tick()
    driver.serve(AddCalls(range(1, 6), RESOURCES | {"qos": "open"}, change=lambda settings: settings))
    driver.tick()
    assert len(driver.waiting) == 1
    assert sum(each.throttle or each.live for each in driver.state.jobs.live_submissions.values()) == expected


def test_a_new_worker_may_get_the_id_of_one_that_the_controller_has_lost(tmp_path):
    world = World(str(tmp_path), 1, Policy(workers=2, chunksize=1), grows=True)
    driver = world.new_process()
    driver.tick()
    world.jobs, world.arrays = {}, 0
    driver.serve(AddCalls(range(1, 2), RESOURCES, change=lambda settings: settings))
    driver.tick()
    lost, new = driver.state.jobs.values()
    assert (lost.id, lost.submission.owner != new.submission.owner, new.dismissed) == (new.id, True, True)

    driver.replica.observe(JobSeen(lost, JobStatus(UNKNOWN, accounted=True, forgotten_for=1000)))
    finish(world)
    driver.replica.observe(JobSeen(new, world.jobs[new.id].status))
    world.clock += 400
    driver.tick()
    finish(world)  # Another has taken the place of both.
    catch_up(driver)
    invariants.check(driver)
    assert (driver.state.calls.outcomes.all_returned, driver.state.jobs.live) == (True, {})
