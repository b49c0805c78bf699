"""The way of running calls with `workers=`: a few jobs claim slices of calls until none is left.

When a worker dies, the driver fences the slices that it held, so that it cannot resume them if Slurm requeues it.
The call that it was in fails or is retried, and the rest of the slice moves to a new batch for the other workers.
"""

from collections import Counter
from collections.abc import Iterable
from itertools import islice

from slurmfun._core.run.actions import FenceSlices, Slices
from slurmfun._core.run.dispatch import Dispatch, confirmation, dead_starts, failure_of
from slurmfun._core.run.jobs import counts_as_death
from slurmfun._core.run.model import Batch, TrackedJob
from slurmfun._core.run.outcomes import Aborted
from slurmfun._format import claims
from slurmfun._format.events import Cause, Confirmed, Dismissed, Ended, Failure
from slurmfun._format.ranges import Ranges
from slurmfun._format.settings import Policy

_SLICES_PER_WORKER = 32
_MOST_CALLS_GIVEN_BACK = 200
_MOST_DEATHS_IN_A_ROW = 100  # With too little memory, say, each of a million calls would otherwise cost a job.

# The worker is not stopped for this. It may well be in its next call by now, and another would have to queue.
FUTURE_CANCELLED = Failure(Cause.CANCELLED, "the call was cancelled, with its future")


def cut_slices(calls: Ranges, policy: Policy, *, can_be_given_back: bool = False) -> list[int]:
    """Nothing is known yet of how long calls take. Slices start small in case the longest calls come first, grow
    so that claiming costs little, and shrink again so that the workers finish together. None of that care is
    needed for a slice that its worker gives back if it proves slow.
    """
    total, workers = len(calls), policy.workers or 1
    chunksize = policy.chunksize or can_be_given_back * min(total // (4 * workers), _MOST_CALLS_GIVEN_BACK)
    largest = max(1, total // (workers * _SLICES_PER_WORKER))
    firsts: list[int] = []
    position = offset = 0
    for span in calls.spans():
        while position < offset + len(span):
            firsts.append(span[position - offset])
            position += chunksize or max(1, min(largest, position // workers, (total - position) // (2 * workers)))
        offset += len(span)
    return firsts


class SharedWorkers(Dispatch):
    def cut_slices(self, calls: Ranges) -> list[int]:
        return cut_slices(calls, self.pool.policy)

    def submit(self, room: int, free: int) -> None:
        pool, most = self.pool, self.pool.policy.workers or 0
        pools = {each.pool for each in self.state.jobs.live_submissions.values()}
        in_run = sum(
            not job.passed_on for each in pools if each.generation == pool.generation for job in each.live.values()
        )
        asked_for = (each for each in self.state.unconfirmed.values() if each.pool.generation == pool.generation)
        in_run += sum(len(each.request.tasks) for each in asked_for)
        own = [job for job in pool.live.values() if not job.dismissed and not _has_gone(job)]
        idle = sum(job.status.over or not job.is_busy() for job in own)
        unclaimed = (s for batch in pool.busy() for s in batch.slices_with(batch.pending) if s not in batch.begun)
        needed = min(most - len(own), len(list(islice(unclaimed, most))) - idle) - pool.irreplaceable
        if (wanted := min(max(needed, not own), most - in_run, room, free)) > 0:
            self.add_submission(None, Ranges(), Ranges([0, int(wanted)]), None)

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
        blamed: dict[TrackedJob, int | None] = {}
        confirmed: dict[TrackedJob, Confirmed] = {}
        for batch in self.pool.busy():
            for first, holder in batch.fenced.items():
                calls = batch.pending.within(*batch.bounds(first))
                id, restart = claims.parse_start(holder) if holder else ("", 0)
                job = over.get(id)
                if (
                    calls
                    and job
                    and blamed.get(job) is None
                    and (job.status.forgotten or restart == job.status.restarts)
                ):
                    blamed[job] = index = self._call_to_blame(job, batch, first, calls)
                    if index is not None:
                        calls.remove(index, index + 1)
                        if self.pool.deaths_in_a_row < _MOST_DEATHS_IN_A_ROW and (own := confirmation(job)):
                            confirmed[job] = own
                        else:
                            self.retry_or_fail(batch, Ranges.of([index]), failure_of(job, began=True))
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
        starts = (each for each in (holder.journals if holder else ()) if (each.batch, each.slice) == (batch, first))
        cut_short = Counter(current[1] for each in starts if (current := each.current_call()) and current[1] in calls)
        for index, times in cut_short.items():
            self.plan.request(batch, Ranges.of([index]), attempt=batch.request.attempt + times)
        if rest := calls - Ranges.of(sorted(cut_short)):
            self.plan.request(batch, rest)

    def _fence_first(self, jobs: list[TrackedJob]) -> bool:
        """Ask for the fences that the ends of these jobs call for, if they are not up yet."""
        dead = dead_starts(jobs, jobs)
        unfenced = [job for job in jobs if job.fenced_through < dead.get(job.id, -1)]
        # The last one to leave is checked too, so that a claim that was seen late cannot strand its slice.
        is_last = all(job.status.over for job in self.pool.live.values())
        if not any(is_last or not _left_by_choice(job) or job.status.restarts for job in unfenced):
            return False
        slices = []
        for batch in self.pool.busy():
            unfinished = set(batch.slices_with(batch.pending))
            # A slice that a journal shows to be claimed need not wait for its claim to be listed.
            slices.append(Slices(batch, sorted(unfinished & batch.begun), unclaimed_too=True))
            slices.append(Slices(batch, sorted(unfinished - batch.begun), unclaimed_too=False))
        self.plan.other_actions.append(FenceSlices(slices, dead_starts(self.pool.jobs.values(), jobs) | dead, unfenced))
        return True

    def _call_to_blame(self, job: TrackedJob, batch: Batch, first: int, calls: Ranges) -> int | None:
        """The call that a dead worker was in, unless the death was not its doing."""
        if job.dismissed or self.died_with_its_driver(job):
            return None
        journal = next(iter(job.last_start()), None)
        is_out_of_time = job.status.state == "TIMEOUT" or failure_of(job, began=True).cause is Cause.TIME_LIMIT
        if job.has_run_a_call() and is_out_of_time:
            return None  # Other calls used some of the time, so this one may well fit in the next job.
        if journal and (journal.batch, journal.slice) == (batch, first) and (current := journal.current_call()):
            return current[1] if current[1] in calls else None
        return calls.edges[0]

    def _ending(self, job: TrackedJob, blamed: dict[TrackedJob, int | None]) -> Ended:
        was_elsewhere = job.is_elsewhere() and job not in blamed
        if job.dismissed or _left_by_choice(job) or was_elsewhere or self.died_with_its_driver(job):
            return Ended(job.number, job.status)
        worked = job in blamed or any(journal.batch for journal in job.journals) or bool(job.submission.adopted_script)
        failure = failure_of(job, began=worked)
        # Whoever cancels an executor's idle worker does not mean the calls that come later.
        was_idle = self.state.manifest["executor"] and job not in blamed
        irreplaceable = (failure.cause is Cause.CANCELLED_OUTSIDE and not was_idle) or not worked
        return Ended(job.number, job.status, failure, blamed.get(job), irreplaceable)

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
            current = job.current_call()
            will_leave = job.closed() or any(journal.batch for journal in job.last_start())
            is_wanted = self.pool.active or self.pool.is_open or job.passed_on
            is_cancelled = (
                current and current[1] in current[0].skips and not (is_wanted and self._is_spared(current[1]))
            )
            if is_cancelled or not (is_wanted or will_leave):
                needless.append(job.number)
        if needless:
            self.plan.events.append(Dismissed(needless))

    def _is_spared(self, call: int) -> bool:
        return isinstance(outcome := self.state.calls.outcomes[call], Aborted) and outcome.failure == FUTURE_CANCELLED


def _has_gone(job: TrackedJob) -> bool:
    """Whether a worker that waits for calls will begin no more of them in this run, although its job may go on."""
    is_leaving = job.retired or job.passed_on or (job.submission.pool.inbox is not None and _left_by_choice(job))
    return is_leaving and job.current_call() is None


def _left_by_choice(job: TrackedJob) -> bool:
    return job.closed() and not job.last_start()[0].load_error and not job.interrupted()
