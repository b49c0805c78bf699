"""The usual way of running calls: each one is a task of an array, and ends when its job does."""

from collections.abc import Iterable

from slurmfun._core.run.dispatch import Dispatch, confirmation, failure_of
from slurmfun._core.run.model import Batch, TrackedJob
from slurmfun._format.events import Cause, Ended
from slurmfun._format.ranges import Ranges
from slurmfun._format.settings import jobs_stop_on_error


class JobPerCall(Dispatch):
    def cut_slices(self, calls: Ranges) -> list[int]:
        return []

    def submit(self, room: int, free: int) -> None:
        batch = next(batch for batch in self.pool.active.values() if batch.ready)
        calls, throttle = batch.ready.first(room), None
        if self.state.policy.max_running is not None:
            # Each array gets its share of the cap now, so that all of them go on without a driver.
            total = sum(len(other.ready) for other in self.state.calls.ready.values() if not other.slices)
            is_limited = self.state.submit_limits[self.pool.queue].known
            throttle = min(len(calls), free if is_limited else max(1, free * len(calls) // total))
        self.add_submission(batch, calls, self._task_numbers(calls), throttle)

    def _task_numbers(self, calls: Ranges) -> Ranges:
        """`aftercorr` pairs tasks by their numbers, so there each task must have the number of its call."""
        limit = self.context.array_limit
        can_choose = limit is None or calls.edges[-1] <= limit
        paired = "aftercorr" in str(self.pool.resources.get("dependency"))
        return Ranges(calls.edges if paired and can_choose else [0, len(calls)])

    def matters(self, job: TrackedJob) -> bool:
        return job.pending_in() is not None

    def judge(self, jobs: list[TrackedJob]) -> None:
        for job in jobs:
            if job.status.over and self.all_is_known(job):
                self._judge(job)

    def _judge(self, job: TrackedJob) -> None:
        batch = job.pending_in()
        assert batch and job.call is not None  # noqa: PT018
        call, attempt = Ranges.of([job.call]), batch.request.attempt + job.status.restarts + 1
        if self.died_with_its_driver(job):
            self.plan.events.append(Ended(job.number, job.status))
            return self.plan.request(batch, call, attempt=attempt - (not job.journals))
        was_told_to_skip = job.closed() and not any(each.batch or each.load_error for each in job.journals)
        if was_told_to_skip and jobs_stop_on_error(self.pool.policy):  # The exception has not counted after all.
            self.plan.events.append(Ended(job.number, job.status))
            return self.plan.request(batch, call)
        if confirmed := confirmation(job):
            return self.plan.events.extend([Ended(job.number, job.status), confirmed])
        failure, journals = failure_of(job), job.last_start()
        wants_more = any(journal.continued for journal in journals)
        paused = wants_more and job.status.state == "COMPLETED"
        self.plan.events.append(Ended(job.number, job.status, None if paused else failure))
        if paused or (wants_more and failure.cause in (Cause.TIME_LIMIT, Cause.PREEMPTED)):
            counted = job.counted_starts() | ({journals[0].restart} if failure.cause is Cause.TIME_LIMIT else set())
            if (continues := batch.request.continues + len(counted)) <= self.pool.policy.max_continues:
                return self.plan.request(batch, call, attempt=attempt, continues=continues)
        return self.retry_or_fail(batch, call, failure, attempt=attempt)

    def retry_exceptions(self, batch: Batch) -> None:
        request = batch.request
        for index in batch.to_retry:
            job = self.state.jobs[self.state.calls.attempts[index][-1]]
            self.plan.request(
                batch,
                Ranges.of([index]),
                attempt=request.attempt + 1 + max((journal.restart for journal in job.journals), default=0),
                continues=request.continues + len(job.counted_starts()),
                retries=request.retries + 1,
                reason="an exception",
            )

    def within_reach(self, batch: Batch, calls: Ranges) -> tuple[Ranges, Iterable[TrackedJob]]:
        calls = (calls & batch.sent) - batch.raised_or_skipped
        return calls, (self.state.jobs[job] for index in calls for job in self.state.calls.attempts.get(index, ()))

    def without_a_job(self, batch: Batch) -> Ranges:
        return batch.ready if batch.opened else batch.pending
