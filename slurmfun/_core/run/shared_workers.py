"""The way of running calls with `workers=`: a few jobs claim slices of calls until none is left.

When a worker dies, the driver fences the slices that it held, so that it cannot resume them if Slurm requeues it.
The call that it was in fails or is retried, and the rest of the slice moves to a new batch for the other workers.
"""

import math
from collections import Counter
from collections.abc import Iterable
from itertools import islice

from slurmfun._core.run.actions import FenceSlices, Slices
from slurmfun._core.run.diagnosis import signal_of
from slurmfun._core.run.dispatch import Dispatch, confirmation, dead_starts, failure_of
from slurmfun._core.run.jobs import counts_as_death
from slurmfun._core.run.model import Batch, Running, TrackedJob
from slurmfun._core.run.outcomes import Aborted
from slurmfun._format import claims
from slurmfun._format.events import Cause, Confirmed, Dismissed, Ended, Failure
from slurmfun._format.ranges import Ranges
from slurmfun._format.settings import Policy
from slurmfun._options import Resources, most_nodes

_SLICES_PER_WORKER = 32
_MOST_CALLS_GIVEN_BACK = 200
_USUAL_SLOTS, _MOST_SINGLES = 128, 1024
_MOST_KILLS_FORGIVEN = 2
_MOST_DEATHS_IN_A_ROW = 100  # With too little memory, say, each of a million calls would otherwise cost a job.

# The worker is not stopped for this. It may well be in its next call by now, and another would have to queue.
FUTURE_CANCELLED = Failure(Cause.CANCELLED, "the call was cancelled, with its future")


def cut_slices(calls: Ranges, policy: Policy, resources: Resources, *, can_be_given_back: bool = False) -> list[int]:
    """Nothing is known yet of how long calls take. Slices start small in case the longest calls come first, grow
    so that claiming costs little, and shrink again so that the workers finish together. None of that care is
    needed for a slice that its worker gives back if it proves slow.
    """
    total, workers = len(calls), (policy.workers or 1) * (most_nodes(resources) if policy.slots else 1)
    # The last calls are claimed one by one, so that none waits on a full node while another node has a free slot.
    singles = min(workers * (policy.slots if isinstance(policy.slots, int) else _USUAL_SLOTS), _MOST_SINGLES)
    end = total - singles if policy.slots and workers > 1 else total
    chunksize = policy.chunksize or can_be_given_back * min(total // (4 * workers), _MOST_CALLS_GIVEN_BACK)
    largest = max(1, total // (workers * _SLICES_PER_WORKER))
    firsts: list[int] = []
    position = offset = 0
    for span in calls.spans():
        while position < offset + len(span):
            firsts.append(span[position - offset])
            position += chunksize or max(1, min(largest, position // workers, (end - position) // (2 * workers)))
        offset += len(span)
    return firsts


class SharedWorkers(Dispatch):
    def cut_slices(self, calls: Ranges) -> list[int]:
        return cut_slices(calls, self.pool.policy, self.pool.resources)

    def submit(self, room: int, free: int) -> None:
        pool, most = self.pool, self.pool.policy.workers or 0
        pools = {each.pool for each in self.state.jobs.live_submissions.values()}
        in_run = sum(
            not job.passed_on for each in pools if each.generation == pool.generation for job in each.live.values()
        )
        asked_for = (each for each in self.state.unconfirmed.values() if each.pool.generation == pool.generation)
        in_run += sum(len(each.request.tasks) for each in asked_for)
        own = [job for job in pool.live.values() if not job.dismissed and not _has_gone(job)]
        each = self._slots_in_a_job()
        idle = sum(each if job.status.over else each - max(len(job.current_calls()), job.is_busy()) for job in own)
        unclaimed = (s for batch in pool.busy() for s in batch.slices_with(batch.pending) if s not in batch.begun)
        for_unclaimed = math.ceil((len(list(islice(unclaimed, most * each))) - idle) / each)
        needed = min(most - len(own), for_unclaimed) - pool.irreplaceable
        # A retry that needs a larger job must not wait for an executor's slots, which may never run out of calls.
        is_exempt = bool(pool.policy.slots and self.state.open_pools) and not pool.live and not pool.is_open
        if (wanted := min(max(needed, not own), max(most - in_run, is_exempt), room, free)) > 0:
            self.add_submission(None, Ranges(), Ranges([0, int(wanted)]), None)

    def _slots_in_a_job(self) -> int:
        """How many calls one of these jobs can run at once, at least."""
        slots = self.pool.policy.slots
        seen = max((job.slots() for job in self.pool.live.values()), default=0) if slots else 0
        return seen or (slots if isinstance(slots, int) else 1)

    def matters(self, job: TrackedJob) -> bool:
        return bool(self.pool.busy())

    def judge(self, jobs: list[TrackedJob]) -> None:
        # Of two workers with one id, the earlier is judged first, since the slices under that id are its own.
        earliest = {job.id: job for job in reversed(self.pool.live.values())}
        jobs = [
            job
            for job in jobs
            if job is earliest[job.id]
            if not job.status.over or _left_by_choice(job) or job.is_elsewhere() or self.all_is_known(job)
        ]
        if self._fence_first(jobs):
            return
        over = {job.id: job for job in jobs if job.status.over}
        blamed: dict[TrackedJob, list[int]] = {}
        confirmed: dict[TrackedJob, Confirmed] = {}
        for batch in self.pool.busy():
            for first, holder in batch.fenced.items():
                calls = batch.pending.within(*batch.bounds(first))
                id, restart = claims.parse_start(holder) if holder else ("", 0)
                job = over.get(id)
                if calls and job and (job.status.forgotten or restart == job.status.restarts):
                    for index in self._calls_to_blame(job, batch, first, calls, blamed.setdefault(job, [])):
                        blamed[job].append(index)
                        calls.remove(index, index + 1)
                        if self.pool.deaths_in_a_row < _MOST_DEATHS_IN_A_ROW and (own := confirmation(job)):
                            confirmed[job] = own
                        else:
                            self.retry_or_fail(batch, Ranges.of([index]), failure_of(job, began=True, call=index))
                self._hand_on(batch, first, calls, self.pool.jobs.get(id))
        deaths = self.pool.deaths_in_a_row
        for job in over.values():
            ending = Ended(job.number, job.status) if job in confirmed else self._ending(job, blamed)
            deaths += counts_as_death(job, ending.failure)
            if deaths >= _MOST_DEATHS_IN_A_ROW and ending.failure and not ending.irreplaceable:
                words = f"{_MOST_DEATHS_IN_A_ROW} workers died in a row with no call ending; {ending.failure.message}"
                ending.failure, ending.irreplaceable = ending.failure._replace(message=words), True
            self.plan.events.append(ending)
        self.plan.events += confirmed.values()

    def _hand_on(self, batch: Batch, first: int, calls: Ranges, holder: TrackedJob | None) -> None:
        """Move what is left of a slice to a new batch. For a call that was cut short, that is another attempt."""
        cut_short, counted = Counter[int](), Counter[int]()
        for journal in holder.journals if holder and calls else ():
            cut_short.update(index for index, call in journal.current_calls().items() if call.batch is batch)
            cut_short.update({index: times for (id, index), times in journal.continued.items() if id == batch.id})
            counted.update({index: times for (id, index), times in journal.counted.items() if id == batch.id})
        for index in filter(calls.__contains__, cut_short):
            attempt, continues = batch.request.attempt + cut_short[index], batch.request.continues + counted[index]
            self.plan.request(batch, Ranges.of([index]), attempt=attempt, continues=continues)
        if rest := calls - Ranges.of(sorted(cut_short)):
            self.plan.request(batch, rest)

    def _fence_first(self, jobs: list[TrackedJob]) -> bool:
        """Ask for the fences that the ends of these jobs call for, if they are not up yet."""
        dead = dead_starts(jobs, jobs)
        unfenced = [job for job in jobs if job.fenced_through < dead.get(job.id, -1)]
        # The last one to leave is checked too, so that a claim that was seen late cannot strand its slice.
        is_last = all(job.status.over for job in self.pool.live.values())
        if not any(is_last or _may_leave_work(job) for job in unfenced):
            return False
        slices = []
        for batch in self.pool.busy():
            unfinished = set(batch.slices_with(batch.pending))
            # A slice that a journal shows to be claimed need not wait for its claim to be listed.
            slices.append(Slices(batch, sorted(unfinished & batch.begun), unclaimed_too=True))
            slices.append(Slices(batch, sorted(unfinished - batch.begun), unclaimed_too=False))
        self.plan.other_actions.append(FenceSlices(slices, dead_starts(self.pool.jobs.values(), jobs) | dead, unfenced))
        return True

    def _calls_to_blame(self, job: TrackedJob, batch: Batch, first: int, calls: Ranges, blamed: list[int]) -> list[int]:
        """Those of a slice's calls that end with their dead worker. The others run again, and use up no retry."""
        if job.dismissed or self.died_with_its_driver(job):
            return []
        current = job.current_calls()
        here = {index: call for index, call in current.items() if (call.batch, call.slice) == (batch, first)}
        if not self.pool.policy.slots:
            if blamed:
                return []
            # The journal may not show the claim yet.
            is_first = not any(journal.has_ended_a_call() for journal in job.last_start())
            here = here or {calls.edges[0]: Running(batch, first, is_first=is_first)}
        return [
            index for index, call in here.items() if index in calls and self._is_to_blame(job, index, call, current)
        ]

    def _is_to_blame(self, job: TrackedJob, index: int, call: Running, current: dict[int, Running]) -> bool:
        cause, has_slots = failure_of(job, began=True, call=index).cause, bool(self.pool.policy.slots)
        if job.status.state == "TIMEOUT" or cause is Cause.TIME_LIMIT:
            # If other calls used some of the time, this one may well fit in the next job.
            return call.is_first and not job.submission.adopted_script
        if has_slots and cause is Cause.OUT_OF_MEMORY:
            return index == max(current, key=lambda each: current[each].memory)
        has_parent = any(journal.slots for journal in job.last_start())
        was_killed = cause is Cause.CRASH and has_parent and (has_slots or signal_of(job.status))
        if (was_killed or (has_slots and cause is Cause.SETUP)) and not (call.is_fatal or job.interrupted()):
            # It is the parent that has died, and this call may even have returned just before.
            earlier = (self.state.jobs[number].cause for number in self.state.calls.attempts.get(index, ()))
            return sum(each is cause for each in earlier) >= _MOST_KILLS_FORGIVEN
        return True

    def _ending(self, job: TrackedJob, blamed: dict[TrackedJob, list[int]]) -> Ended:
        was_elsewhere = job.is_elsewhere() and job not in blamed
        if job.dismissed or _left_by_choice(job) or was_elsewhere or self.died_with_its_driver(job):
            return Ended(job.number, job.status)
        worked = job in blamed or any(journal.batch for journal in job.journals) or bool(job.submission.adopted_script)
        call = next(iter(blamed.get(job, ())), None)
        failure = failure_of(job, began=worked, call=call)
        # Whoever cancels an executor's idle worker does not mean the calls that come later.
        was_idle = self.state.manifest["executor"] and job not in blamed
        irreplaceable = (failure.cause is Cause.CANCELLED_OUTSIDE and not was_idle) or not worked
        return Ended(job.number, job.status, failure, call, irreplaceable)

    def retry_exceptions(self, batch: Batch) -> None:
        attempt, retries = batch.request.attempt + 1, batch.request.retries + 1
        self.plan.request(batch, batch.to_retry, attempt=attempt, retries=retries, reason="an exception")

    def within_reach(self, batch: Batch, calls: Ranges) -> tuple[Ranges, Iterable[TrackedJob]]:
        return (calls & batch.calls) - batch.raised_or_skipped, self.pool.jobs.values()

    def without_a_job(self, batch: Batch) -> Ranges:
        has_workers = any(not (job.status.over or job.dismissed or _has_gone(job)) for job in self.pool.live.values())
        return Ranges() if batch.opened and has_workers else batch.pending

    def end_abandoned_calls(self) -> None:
        """When the last worker has gone and another would fare no better, the calls that are left share its fate."""
        expected = any(not (job.passed_on and _has_gone(job)) for job in self.pool.live.values())
        expected |= any(each.pool is self.pool for each in self.state.unconfirmed.values())
        if self.pool.last_failure and not expected:
            for batch in self.pool.busy():
                self.retry_or_fail(batch, Ranges(batch.pending.edges), self.pool.last_failure, new_pool=True)

    def dismiss_jobs(self) -> None:
        """Stop the workers that are in a cancelled call, and those that are queued for work that is done."""
        needless = []
        for job in (job for job in self.pool.live.values() if not job.dismissed and not job.status.over):
            will_leave = job.closed() or any(journal.batch for journal in job.last_start())
            is_wanted = self.pool.active or self.pool.is_open or job.passed_on
            cancelled = [index for index, call in job.current_calls().items() if index in call.batch.skips]
            is_cancelled = any(not (is_wanted and self._is_spared(index)) for index in cancelled)
            if is_cancelled or not (is_wanted or will_leave):
                needless.append(job.number)
        if needless:
            self.plan.events.append(Dismissed(needless))

    def _is_spared(self, call: int) -> bool:
        """A parent ends the slot of a cancelled call by itself."""
        outcome = self.state.calls.outcomes[call]
        return bool(self.pool.policy.slots) or (isinstance(outcome, Aborted) and outcome.failure == FUTURE_CANCELLED)


def _has_gone(job: TrackedJob) -> bool:
    """Whether a worker that waits for calls will begin no more of them in this run, although its job may go on."""
    is_leaving = job.retired or job.passed_on or (job.submission.pool.inbox is not None and _left_by_choice(job))
    return is_leaving and not job.current_calls()


def _left_by_choice(job: TrackedJob) -> bool:
    return job.closed() and not any(each.load_error for each in job.last_start()) and not job.interrupted()


def _may_leave_work(job: TrackedJob) -> bool:
    return not _left_by_choice(job) or job.status.restarts > 0 or any(each.leaves_work for each in job.journals)
