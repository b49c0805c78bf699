"""The same orders of events for a later stage of a pipeline, which in the end only follow-up jobs carry on."""

import os

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, rule
from simulation import World, now
from test_decisions import CALLS, RunMachine, results, which_driver, which_job

from slurmfun import Retry
from slurmfun._core.between import follow_ups, needs
from slurmfun._core.run.requests import Cancel, Resubmit, Revive
from slurmfun._core.run.view import RunView
from slurmfun._format.events import Cause
from slurmfun._format.ranges import Ranges
from slurmfun._format.settings import Policy
from slurmfun._format.stage_inputs import Need

SHAPES = {
    "chain": [Need(0, CALLS, "a", 0, 1)],
    "fan-out": [Need(0, CALLS, "a", 2)],
    "fan-in": [Need(1, 4, "a", None)],
    "mixed": [Need(0, 3, "a", 2, 1), Need(2, CALLS, "a", 0), Need(4, 5, "a", 1, orders_only=True)],
}


def inputs_of(shape, index):
    """Worked out apart from the code that is tested."""
    own = [need for need in shape if need.start <= index < need.stop]
    if any(need.first is None for need in own):
        return set(range(CALLS))
    return {need.first + need.step * (index - need.start) for need in own}


class StageMachine(RunMachine):
    @initialize(
        shape=st.sampled_from(list(SHAPES.values())),
        packing=st.sampled_from([(None, None), (1, 3), (2, None)]),
        retries=st.integers(0, 1),
        stop_on_error=st.sampled_from([False, False, True]),
    )
    def start(self, shape, packing, retries, **options):
        self.shape = shape
        self.begin(Policy(*packing, retries=Retry(retries, on=KeyError).policy(), **options), None, needs=shape)
        os.mkdir(root := f"{self.root}/earlier")
        self.earlier_world = World(root, CALLS, Policy())
        self.earlier = self.earlier_world.new_process()
        self.earlier.tick()

    @rule(number=which_job, raises=st.booleans())
    def earlier_call_ends(self, number, raises):
        jobs = [job for job in self.earlier_world.jobs.values() if not job.status.over]
        for job in jobs[number % len(jobs) :][:1] if jobs else ():
            self.end_earlier_job(job, raises)

    def end_earlier_job(self, job, raises=False):
        while not job.status.over:
            self.earlier_world.advance(job, raises)
        self.earlier.hear_from_slurm()
        self.earlier.tick()

    @rule(call=st.integers(0, CALLS - 1))
    def earlier_call_is_cancelled(self, call):
        self.earlier.serve(Cancel(Ranges.of([call])))
        self.earlier.tick()

    @rule(driver=which_driver)
    def earlier_stage_is_resubmitted(self, driver):
        failed, process = self.earlier.replica.snapshot().failed, self.drivers[driver]
        self.earlier.serve(Resubmit(None, {}, change=lambda settings: settings))
        self.earlier.tick()
        process.serve(Revive(needs.dependents(self.shape, "a", failed)))
        assert self.failed_for_inputs(process) <= set(process.state.calls.stay_failed)

    def failed_for_inputs(self, process):
        failures = process.state.calls.outcomes.failures()
        return {
            at
            for calls, end in failures
            for at in calls
            if hasattr(end, "failure") and end.failure.cause is Cause.DEPENDENCY
        }

    @rule(driver=which_driver, reads_first=st.booleans())
    def driver_looks_at_the_inputs(self, driver, reads_first):
        self.release(self.drivers[driver], reads_first)

    def release(self, process, reads_first=True):
        if reads_first:
            now(process.replica.read())
        snapshot, before = self.earlier.replica.snapshot(), self.failed_for_inputs(process)
        sources = {"a": needs.Source("a", snapshot)}
        for verdict in needs.judge(process.replica.snapshot(), sources):
            requests = needs.failing(verdict), needs.releases(verdict, sources, {"a": "/inputs"})
            entry = [event for request in requests for event in request.events(process.state)]
            if entry and not now(process.driver.commit(entry)):
                return
        for index in self.failed_for_inputs(process) - before:
            assert inputs_of(self.shape, index) & set(snapshot.failed), "it failed for no reason"
        for index in process.replica.snapshot().awaiting_inputs:
            assert not inputs_of(self.shape, index) <= results(self.earlier), "it waits for nothing"
            assert not inputs_of(self.shape, index) & set(snapshot.failed), "it waits in vain"

    @invariant()
    def no_call_has_run_without_its_inputs(self):
        for index in self.world.executions:
            assert inputs_of(self.shape, index) <= results(self.earlier)

    def every_call_ends_and_a_new_process_agrees(self):
        """Each follow-up is a new process, which starts when the least has happened that lets it."""
        world, rounds, progress = self.world, 0, None
        world.next_journal_is_late = False
        while True:
            follow_up = self.drivers[0] = world.new_process()
            for _ in range(4):  # It stays until the jobs that are over have been judged.
                self.release(follow_up)
                self.driver_ticks(0, True, "accepted", True, 100)
            snapshot = follow_up.replica.snapshot()
            if snapshot.done:
                break
            latest = snapshot.outcomes.pending, len(snapshot.jobs), len(snapshot.live), len(results(self.earlier))
            rounds, progress = rounds + 1 if latest == progress else 0, latest
            assert rounds < follow_ups.MOST_ROUNDS_WITHOUT_PROGRESS, "the chain has given up"
            alive = {f"9{id}": job for id, job in self.earlier_world.jobs.items() if not job.status.over}
            alive |= {id: job for id, job in world.jobs.items() if not job.status.over}
            statuses = {id: job.status for id, job in alive.items()}
            view = RunView(world.root, snapshot, {})
            start = follow_ups.after_driver_leaves([view], statuses, now=0, rounds=rounds)
            world.clock += start.delay
            if job := alive.get(start.dependency.rpartition("afterany:")[2].partition("?")[0]):
                while job.id in world.jobs and world.jobs[job.id] is job and not job.status.over:
                    world.advance(job)
                self.end_earlier_job(job)
        super().every_call_ends_and_a_new_process_agrees()


TestStages = StageMachine.TestCase
TestStages.settings = settings(
    RunMachine.TestCase.settings, max_examples=int(os.environ.get("SLURMFUN_TEST_EXAMPLES", 50))
)
