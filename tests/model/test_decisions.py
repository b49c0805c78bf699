"""Any order of observations, faults and driver restarts ends every call exactly once."""

import os
import shutil
import tempfile
from dataclasses import replace

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from simulation import World

from slurmfun import Retry
from slurmfun._core.state import FINISHED, PENDING
from slurmfun._format.events import Edition
from slurmfun._format.ranges import Ranges
from slurmfun._runs import requests

CALLS = 6
DEATHS = ["FAILED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "OUT_OF_MEMORY", "CANCELLED"]
SBATCHES = ["accepted"] * 4 + ["reply lost", "request lost", "full", "refused", "driver dies"]
which = st.integers(0, 20)


class RunMachine(RuleBasedStateMachine):
    @initialize(
        packing=st.sampled_from([(None, None), (None, None), (1, 3), (2, 2), (3, None)]),
        retries=st.integers(0, 2),
        stop_on_error=st.sampled_from([False, False, True]),
        max_running=st.sampled_from([None, 2]),
        array_limit=st.sampled_from([None, 2]),
    )
    def start(self, packing, retries, array_limit, **options):
        self.root = tempfile.mkdtemp(dir="/dev/shm" if os.path.isdir("/dev/shm") else None)
        policy = Retry(retries, mem=2, time=2, on=KeyError).policy()
        edition = Edition("", "", "", "", True, workers=packing[0], chunksize=packing[1], retries=policy, **options)
        self.world = World(self.root, CALLS, edition, array_limit)
        self.world.tick()
        self.ended, self.revivable = {}, set()

    def pick(self, number, *, over=False):
        jobs = [job for job in self.world.jobs.values() if over or not job.status.over]
        return [jobs[number % len(jobs)]] if jobs else []

    @rule(
        observe=st.booleans(), sbatch=st.sampled_from(SBATCHES), scancel=st.booleans(), seconds=st.sampled_from([0, 50])
    )
    def driver_ticks(self, observe, sbatch, scancel, seconds):
        self.world.clock += seconds
        if observe:
            self.world.observe()
        self.world.tick(sbatch, scancel)

    @rule()
    def driver_hears_from_slurm(self):
        self.driver_ticks(True, "accepted", True, 1)

    @rule()
    def driver_restarts(self):
        self.world.restart_driver()

    @rule(number=which, raises=st.lists(st.booleans(), min_size=1, max_size=3))
    def job_advances(self, number, raises):
        for job in self.pick(number):
            for outcome in raises:
                if not job.status.over:
                    self.world.advance(job, outcome)

    @rule(number=which, state=st.sampled_from(DEATHS))
    def job_dies(self, number, state):
        for job in self.pick(number):
            self.world.end(job, state, signal=9)

    @rule(number=which, even_ended=st.booleans())
    def slurm_requeues(self, number, even_ended):
        for job in self.pick(number, over=even_ended):
            self.world.requeue(job)
            # Bringing a job back to life takes back the verdict on its call.
            known = [state for state in self.world.state.jobs.values() if state.id == job.id]
            self.revivable |= {state.call for state in known}

    @rule(calls=st.none() | st.sets(st.integers(0, CALLS - 1), max_size=2))
    def user_cancels(self, calls):
        self.world.serve(requests.cancel(None if calls is None else Ranges.of(calls)))

    @precondition(lambda self: requests.failed_calls(self.world.state))
    @rule(workers=st.sampled_from([None, 2]))
    def user_resubmits(self, workers):
        state = self.world.state
        for index in requests.failed_calls(state):
            self.ended.pop(index, None)
        self.world.serve(requests.resubmit(state, None, replace(state.edition, workers=workers), {}, {}))

    @rule(workers=st.sampled_from([None, 2]), restart=st.booleans())
    def user_resubmits_what_a_look_has_shown(self, workers, restart):
        seen = self.world.look()
        if restart:
            self.world.restart_driver()
        failed, state = requests.failed_calls(seen), self.world.state
        for index in [*failed, *requests.failed_calls(state)]:
            if state.status[index] != FINISHED:
                self.ended.pop(index, None)
        self.world.serve(requests.resubmit(seen, None, replace(state.edition, workers=workers), {}, {}))
        again = [batch for batch in state.active.values() if batch.lane.edition is state.edition]
        for index in failed:
            assert state.status[index] == FINISHED or any(index in batch.outstanding for batch in again)

    @invariant()
    def a_call_that_has_not_ended_is_in_exactly_one_batch(self):
        state = self.world.state
        held = sorted(index for batch in state.batches for index in [*batch.outstanding, *batch.to_retry])
        assert held == [index for index in range(CALLS) if state.status[index] == PENDING]
        assert state.counts == [state.status.count(status) for status in range(4)]

    @invariant()
    def a_call_ends_once_and_success_is_never_made_up(self):
        for index, status in enumerate(self.world.state.status):
            assert status != FINISHED or index in self.world.stored
            if self.ended.get(index) == FINISHED:
                assert status == FINISHED
            elif index in self.ended and index not in self.revivable:
                assert status != PENDING
            if status != PENDING:
                self.ended[index] = status

    def teardown(self):
        if not hasattr(self, "world"):
            return
        try:
            self.every_call_ends_and_a_new_process_agrees()
        finally:
            shutil.rmtree(self.root)

    def every_call_ends_and_a_new_process_agrees(self):
        world = self.world
        for _ in range(60):
            for job in [job for job in world.jobs.values() if not job.status.over]:
                while not job.status.over:
                    world.advance(job)
            self.driver_ticks(True, "accepted", True, 400)
            if world.state.done and not world.state.live and all(job.status.over for job in world.jobs.values()):
                break
        assert (world.state.done, world.state.live, world.state.unconfirmed) == (True, {}, {})
        afresh = world.read_afresh().state
        assert afresh.done
        assert {index for index in range(CALLS) if afresh.status[index] == FINISHED} == world.stored
        assert {index for index in range(CALLS) if world.state.status[index] == FINISHED} <= world.stored


TestRuns = RunMachine.TestCase
TestRuns.settings = settings(
    max_examples=int(os.environ.get("SLURMFUN_TEST_EXAMPLES", 200)),
    stateful_step_count=40,
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],
    report_multiple_bugs=False,
)
