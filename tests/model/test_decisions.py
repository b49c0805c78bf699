"""Any order of observations, requests, faults and restarts, with two drivers, ends every call exactly once."""

import itertools
import os
import shutil
import tempfile
from dataclasses import replace

import invariants
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from simulation import RESOURCES, World

from slurmfun import Retry
from slurmfun._core.run.outcomes import Raised, Returned
from slurmfun._core.run.requests import AddCalls, Cancel, Close, Resubmit
from slurmfun._format.ranges import Ranges
from slurmfun._format.settings import Policy

CALLS, MOST_CALLS = 5, 12
DEATHS = ["FAILED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "OUT_OF_MEMORY", "CANCELLED"]
SBATCHES = ["accepted"] * 4 + ["reply lost", "request lost", "full", "refused", "driver dies"]
which_job, which_driver = st.integers(0, 20), st.integers(0, 1)


def results(process):
    outcomes = process.state.calls.outcomes
    return {index for index in range(outcomes.size) if isinstance(outcomes[index], Returned)}


class RunMachine(RuleBasedStateMachine):
    @initialize(
        kind=st.sampled_from([{"format": 1}, {}, {}, {"grows": True}, {"grows": True}]),
        packing=st.sampled_from([(None, None), (None, None), (1, 3), (2, 2), (3, None)]),
        retries=st.integers(0, 2),
        stop_on_error=st.sampled_from([False, False, True]),
        max_running=st.sampled_from([None, 2]),
        array_limit=st.sampled_from([None, 2]),
    )
    def start(self, kind, packing, retries, array_limit, **options):
        retry = Retry(retries, mem=2, time=2, on=KeyError).policy()
        self.begin(Policy(*packing, retries=retry, **options), array_limit, **kind)

    def begin(self, policy, array_limit, **kind):
        self.root = tempfile.mkdtemp(dir="/dev/shm" if os.path.isdir("/dev/shm") else None)
        self.world = World(self.root, CALLS, policy, array_limit, **kind)
        self.drivers = [self.world.new_process(is_old=kind.get("format") == 1), self.world.new_process()]
        self.drivers[0].tick()
        self.size, self.is_open = CALLS, "grows" in kind
        self.seen = {}  # For each process, the calls that it has seen to have a result, and its last snapshot.
        self.lost_journals, self.requeued = set(), False

    def pick(self, number, *, over=False):
        jobs = [job for job in self.world.jobs.values() if over or not job.status.over]
        return [jobs[number % len(jobs)]] if jobs else []

    # The drivers

    @rule(
        driver=which_driver,
        hears=st.booleans(),
        sbatch=st.sampled_from(SBATCHES),
        scancel=st.booleans(),
        seconds=st.sampled_from([0, 50]),
    )
    def driver_ticks(self, driver, hears, sbatch, scancel, seconds):
        self.world.clock += seconds
        if hears:
            self.drivers[driver].hear_from_slurm()
        self.drivers[driver].tick(sbatch, scancel)
        state = self.drivers[driver].state
        assert not (state.done and state.unrecorded) or state.open_pools or self.world.disk.read_only
        if self.drivers[driver].is_dead:
            self.driver_restarts(driver)

    @rule(driver=which_driver)
    def driver_hears_from_slurm(self, driver):
        self.driver_ticks(driver, True, "accepted", True, 1)

    @rule(driver=which_driver)
    def both_drivers_decide_from_the_same_ledger(self, driver):
        for each in self.drivers:
            each.hear_from_slurm()
        self.drivers[driver].tick(before_acting=self.drivers[1 - driver].tick)

    @rule(driver=which_driver)
    def driver_restarts(self, driver):
        self.drivers[driver] = self.world.new_process()

    @rule(driver=which_driver)
    def driver_is_replaced_by_a_process_that_inspects(self, driver):
        self.driver_restarts(driver)
        entries = sorted(os.listdir(self.world.layout.ledger))
        self.drivers[driver].inspect()
        assert sorted(os.listdir(self.world.layout.ledger)) == entries

    @rule(driver=which_driver, seconds=st.sampled_from([1, 200]))
    def driver_cannot_write_for_a_while(self, driver, seconds):
        self.world.disk.read_only = True
        for pause in (0, seconds, 0):
            self.driver_ticks(driver, True, "accepted", True, pause)
        self.world.disk.read_only = False

    @rule(driver=which_driver, raises=st.lists(st.booleans(), min_size=1, max_size=3))
    def run_ends_and_is_folded_while_the_other_driver_sleeps(self, driver, raises):
        outcomes = itertools.cycle(raises)
        for _ in range(4):
            for job in list(self.world.jobs.values()):
                while not job.status.over:
                    self.world.advance(job, next(outcomes))
            self.driver_hears_from_slurm(driver)
        self.drivers[driver].fold()

    @rule()
    def driver_wakes_after_a_fold_and_writes_without_reading(self):
        self.drivers[0].tick(before_acting=lambda: self.run_ends_and_is_folded_while_the_other_driver_sleeps(1, [True]))

    # The jobs and their journals

    @rule(number=which_job, raises=st.lists(st.booleans(), min_size=1, max_size=3), late=st.booleans())
    def job_advances(self, number, raises, late):
        self.world.next_journal_is_late = late and len(raises) == 3
        for job in self.pick(number):
            for outcome in raises:
                if not job.status.over:
                    self.world.advance(job, outcome)

    @precondition(lambda self: self.world.manifest["executor"])
    @rule(number=which_job)
    def worker_gives_back_the_rest_of_its_slice(self, number):
        for job in self.pick(number):
            self.world.advance(job, "gives back")

    @rule(number=which_job, state=st.sampled_from(DEATHS))
    def job_dies(self, number, state):
        for job in self.pick(number):
            self.world.end(job, state, signal=9)

    @precondition(lambda self: self.world.manifest["format"] > 1)
    @rule(number=which_job, end=st.sampled_from(["leaves", "lingers", "requeue", *DEATHS]), seen_first=st.booleans())
    def call_raises_as_its_job_is_ending(self, number, end, seen_first):
        for job in self.pick(number):
            if job.worker is None:
                self.world.advance(job)
            if (call := job.call) is None:
                return
            self.world.advance(job, "interrupted")
            if seen_first:
                self.driver_ticks(0, False, "accepted", False, 0)
            if end == "leaves":
                self.world.advance(job)
            elif end == "requeue":
                self.world.requeue(job)
                self.requeued = True
            elif end != "lingers":
                self.world.end(job, end, signal=9)
            self.driver_ticks(0, True, "accepted", False, 0)
            state = self.drivers[0].state
            if isinstance(outcome := state.calls.outcomes[call], Raised) and state.jobs[outcome.job].id == job.id:
                is_from_this_start = outcome.locations[0].path.endswith(
                    f".{job.status.restarts - (end == 'requeue')}.0"
                )
                assert end in ("leaves", "FAILED") or not is_from_this_start, "an exception outranked Slurm's verdict"

    @rule(number=which_job, even_ended=st.booleans())
    def slurm_requeues(self, number, even_ended):
        for job in self.pick(number, over=even_ended):
            if job not in self.lost_journals:  # Such a job cannot know what it has done, and would do it again.
                self.world.requeue(job)
                self.requeued = True

    @rule(number=which_job, steps=st.integers(1, 3), death=st.sampled_from([None, *DEATHS]))
    def job_advances_while_only_a_part_of_its_journal_can_be_seen(self, number, steps, death):
        for job in self.pick(number):
            self.world.advance(job)
            self.world.cache_size(job)
            for _ in range(steps):
                if not job.status.over:
                    self.world.advance(job)
            if death and not job.status.over:
                self.world.end(job, death, signal=9)
            self.driver_hears_from_slurm(0)

    @rule(number=which_job)
    def journal_is_lost(self, number):
        for job in self.pick(number, over=True):
            if job.status.over:
                self.lost_journals.add(job)
                self.world.lose_journal(job)

    @precondition(lambda self: not self.world.disk.late and not self.world.disk.cached)
    @rule(number=which_job, hears=st.booleans())
    def value_is_damaged_once_it_has_been_read_and_its_job_is_requeued(self, number, hears):
        world = self.world
        for job in self.pick(number):
            world.next_journal_is_late = False
            world.advance(job)
            if (call := job.call) is None or job in self.lost_journals:
                return
            world.advance(job)
            self.driver_ticks(0, True, "accepted", False, 0)
            if world.damage_last_value(job):
                self.lost_journals.add(job)
                self.requeued = True
                world.requeue(job)
                while not job.status.over:
                    world.advance(job)
                self.driver_ticks(0, hears, "accepted", False, 0)
                self.user_fetches_results(0)
                self.driver_ticks(0, False, "accepted", False, 0)
                assert (call in results(self.drivers[0])) == (call in world.stored)

    # The user

    @rule(driver=which_driver, calls=st.none() | st.sets(st.integers(0, CALLS - 1), max_size=2))
    def user_cancels(self, driver, calls):
        self.drivers[driver].serve(Cancel(None if calls is None else Ranges.of(calls)))
        outcomes = self.drivers[driver].state.calls.outcomes
        assert all(outcomes[index] for index in (range(outcomes.size) if calls is None else calls))

    @rule(driver=which_driver, workers=st.sampled_from([None, 2]))
    def user_resubmits(self, driver, workers):
        def change(latest):
            return latest._replace(policy=replace(latest.policy, workers=workers))

        self.drivers[driver].serve(Resubmit(None, {}, change=change))
        assert not self.drivers[driver].replica.snapshot().failed

    @rule(number=which_job, workers=st.sampled_from([None, 2]))
    def user_resubmits_a_running_call_before_its_job_has_stopped(self, number, workers):
        for job in self.pick(number):
            self.world.advance(job)
            self.user_cancels(0, None)
            self.user_resubmits(0, workers)
            self.driver_ticks(0, True, "accepted", False, 0)
            for newer in [newer for newer in self.world.jobs.values() if newer.status.state == "PENDING"]:
                self.world.advance(newer)

    @rule(call=st.integers(0, CALLS - 1))
    def user_cancels_while_the_disk_is_read_only_and_the_other_driver_goes_on(self, call):
        self.world.disk.read_only = True
        self.user_cancels(0, {call})
        was_cancelled = self.drivers[0].replica.snapshot().call_state(call) == "cancelled"
        self.world.disk.read_only = False
        self.user_cancels(1, {(call + 1) % CALLS})
        self.drivers[0].tick()
        assert self.drivers[0].state.calls.outcomes[call] or not was_cancelled or self.requeued

    @precondition(lambda self: self.is_open and self.size < MOST_CALLS)
    @rule(count=st.integers(1, 3), new_modules=st.booleans(), closes=st.sampled_from([False, False, True]))
    def user_adds_calls(self, count, new_modules, closes):
        def change(latest):
            return latest._replace(environment=replace(latest.environment, setup=f"{self.size}" * new_modules))

        for _ in range(2):  # A request is served again if the reply to its entry was lost.
            self.drivers[0].serve(AddCalls(range(self.size, self.size + count), RESOURCES, change=change))
        self.size += count
        assert self.drivers[0].state.calls.outcomes.size == self.size
        if closes:
            self.drivers[0].serve(Close())
            self.is_open = False

    @rule(driver=which_driver)
    def user_fetches_results(self, driver):
        self.drivers[driver].fetch_results()

    # What must hold

    @invariant()
    def each_drivers_state_is_consistent(self):
        for process in self.drivers:
            invariants.check(process)

    @invariant()
    def a_result_stays_and_a_snapshot_never_changes(self):
        for process in self.drivers:
            before, snapshot, described = self.seen.get(process, (set(), None, "None"))
            assert repr(snapshot) == described
            assert before & self.world.stored.keys() <= results(process) or self.lost_journals or self.world.disk.late
            self.seen[process] = results(process), (snapshot := process.replica.snapshot()), repr(snapshot)

    def teardown(self):
        if hasattr(self, "world"):
            try:
                self.every_call_ends_and_a_new_process_agrees()
            finally:
                shutil.rmtree(self.root)

    def every_call_ends_and_a_new_process_agrees(self):
        world, driver = self.world, self.drivers[0]
        world.next_journal_is_late = False
        for _ in range(80):
            for job in [job for job in world.jobs.values() if not job.status.over]:
                while not job.status.over:
                    world.advance(job)
            self.driver_ticks(0, True, "accepted", True, 400)
            invariants.check(driver)
            if driver.state.done and not driver.state.jobs.live and all(job.status.over for job in world.jobs.values()):
                break
        assert (driver.state.done, driver.state.jobs.live_submissions, driver.state.unconfirmed) == (True, {}, {})
        assert driver.state.calls.outcomes.size == self.size
        world.disk.journals_read, afresh = 0, world.new_process()
        if world.manifest["format"] == 1:  # Without its journal, a call is found to have failed only after a wait.
            assert afresh.state.done or self.lost_journals
        else:
            assert afresh.state.done
            assert results(driver) <= results(afresh)
            assert not driver.state.calls.outcomes.all_returned or not world.disk.journals_read or self.lost_journals
        assert world.stored.keys() <= results(afresh) <= world.ever_stored


TestRuns = RunMachine.TestCase
TestRuns.settings = settings(
    max_examples=int(os.environ.get("SLURMFUN_TEST_EXAMPLES", 100)),
    stateful_step_count=50,
    derandomize=True,
    deadline=None,
    phases=[Phase.generate, Phase.shrink] if "SLURMFUN_TEST_EXAMPLES" in os.environ else [Phase.generate],
    report_multiple_bugs=False,
)
