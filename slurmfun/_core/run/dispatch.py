"""The interface between `decide` and the two ways of giving calls to jobs, and what the two have in common."""

import abc
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from slurmfun._core import sizing
from slurmfun._core.run import retries, sizes
from slurmfun._core.run.actions import Plan, ReadHistory, ReadLimits
from slurmfun._core.run.diagnosis import a_rank_died_first, diagnose, job_on, may_have_left_records
from slurmfun._core.run.limits import Limits, question_for
from slurmfun._core.run.model import Batch, Pool, TrackedJob
from slurmfun._core.run.state import RunState
from slurmfun._format import logs
from slurmfun._format.events import Cause, Confirmed, Failed, Failure, Submitted
from slurmfun._format.layout import RAISED_LINE
from slurmfun._format.ranges import Ranges
from slurmfun._format.status import IN_ALLOCATION, STEP_ROWS_SECONDS, UNEXPLAINED, UNKNOWN
from slurmfun._options import Resources


class Circumstances(NamedTuple):
    """All that a decision may depend on, besides the run's state."""

    now: float  # On this process's monotonic clock.
    cluster_time: float = 0  # In seconds since the epoch.
    array_limit: int | None = None  # The most tasks in one array, once known. It is 0 where there are no arrays.
    wait_for_steps: bool = True  # Whether there is time to let accounting explain a job's death.
    can_write: bool = True  # It is False if a write to the run directory has just failed.
    may_submit: bool = True  # It is False while a follow-up job waits for the next place in the queue.


class Decision:
    """A part of one decision. It only reads the state, and adds what it decides to the plan."""

    def __init__(self, state: RunState, plan: Plan, context: Circumstances) -> None:
        self.state, self.plan, self.context = state, plan, context

    def limits_at(self, resources: Resources) -> Limits | None:
        """What Slurm allows such a job. It is None while this process has yet to hear."""
        if self.state.manifest["scheduler"] == "local":
            return Limits()
        if (limits := self.state.limits.get(question := question_for(resources))) is None:
            self.plan.ask(ReadLimits(question))
        return limits

    def limits_for(self, pool: Pool) -> Limits | None:
        """The same for a pool. If that learns its sizes, they are None until the history has been read too."""
        limits = self.limits_at(pool.resources)
        if sizes.learned_in(self.state.manifest, pool) and self.state.figures.earlier is None:
            self.plan.ask(ReadHistory())
            return None
        return limits


class Dispatch(Decision, abc.ABC):
    """Decides for one pool."""

    def __init__(self, state: RunState, pool: Pool, plan: Plan, context: Circumstances) -> None:
        super().__init__(state, plan, context)
        self.pool = pool

    @abc.abstractmethod
    def cut_slices(self, calls: Ranges) -> list[int]:
        """The first call of each slice of a new batch."""

    @abc.abstractmethod
    def submit(self, room: int, free: int) -> None:
        """Ask for jobs, if the ready calls need any. The queue has `room` for so many, and `free` more may run."""

    @abc.abstractmethod
    def matters(self, job: TrackedJob) -> bool:
        """Whether the end of this job can mean anything for a call."""

    @abc.abstractmethod
    def judge(self, jobs: list[TrackedJob]) -> None:
        """Decide what becomes of the calls of these jobs, which matter, and have ended or been requeued."""

    @abc.abstractmethod
    def retry_exceptions(self, batch: Batch) -> None: ...

    @abc.abstractmethod
    def within_reach(self, batch: Batch, calls: Ranges) -> tuple[Ranges, Iterable[TrackedJob]]:
        """Those of these calls that jobs of the batch may still run, and the jobs that may hold them."""

    @abc.abstractmethod
    def without_a_job(self, batch: Batch) -> Ranges:
        """The calls of the batch that will not run unless a driver submits more."""

    def judge_stopped_calls(self, batch: Batch) -> None:
        """Retry or fail the calls whose slots have died."""
        for index, stop in batch.stopped.items():
            call, cause = Ranges.of([index]), stop.failure.cause
            has_own_limit = cause is Cause.TIME_LIMIT or (cause is Cause.OUT_OF_MEMORY and batch.mem_per_call)
            if not has_own_limit:
                if self.knows_how_far_to_grow(cause, [batch]):
                    self.retry_or_fail(batch, call, stop.failure)
            elif limits := retries.limits_for_retry(batch, cause):
                attempt, used = batch.request.attempt + 1, batch.request.retries + 1
                self.plan.request(batch, call, attempt=attempt, retries=used, reason=str(cause), limits=limits)
            else:
                self.plan.events.append(Failed(batch.id, call, stop.failure))

    def end_abandoned_calls(self) -> None:
        """Retry or fail the ready calls that no job will be submitted for."""

    def dismiss_jobs(self) -> None:
        """Stop the jobs that are no longer needed, other than those of single calls that have been cancelled."""

    def add_submission(self, batch: Batch | None, calls: Ranges, tasks: Ranges, throttle: int | None) -> None:
        as_array, time, resources = self.context.array_limit != 0, self.context.cluster_time, None
        if sizes.learned_in(self.state.manifest, self.pool):
            if (limits := self.limits_for(self.pool)) is None:
                return
            resources = sizes.Sizes(self.state, self.pool, batch, limits, time).for_new_jobs()
        id = batch.id if batch else None
        self.plan.events.append(Submitted(self.pool.id, id, calls, tasks, throttle, as_array, time, resources))

    def died_with_its_driver(self, job: TrackedJob) -> bool:
        is_own_child = self.state.manifest["scheduler"] == "local" or job.submission.cluster.startswith(IN_ALLOCATION)
        return is_own_child and job.status.state == UNKNOWN

    def has_waited_for_files(self, job: TrackedJob, extra: float = 0) -> bool:
        """Whether what the job wrote has had `fs_timeout` to become visible. Local jobs share our view of the disk."""
        timeout = 0 if self.state.manifest["scheduler"] == "local" else self.pool.policy.fs_timeout
        return self.context.now > (job.over_at or 0) + extra + timeout

    def all_is_known(self, job: TrackedJob) -> bool:
        """Whether a job that is over can be judged, or something more may yet be learned about it."""
        if self.died_with_its_driver(job):
            return True
        if not job.log_read:
            self.plan.logs_to_read.append(job)
            return False
        cause = failure_of(job).cause
        if not self.knows_how_far_to_grow(cause, job.submission.batches()):
            return False
        if job.status.state == UNKNOWN and not job.status.accounted:
            return self.has_waited_for_files(job, job.status.forgotten_for or 0)
        unexplained = job.status.state in UNEXPLAINED and not job.status.accounted and cause is not Cause.OUT_OF_MEMORY
        if unexplained and self.context.wait_for_steps and self.context.now < (job.over_at or 0) + STEP_ROWS_SECONDS:
            return False
        # srun ends the other ranks when one raises, so only the log tells how many exceptions there are to find.
        lacks_an_exception = (job.log_tail or "").count(RAISED_LINE) > sum(each.failed for each in job.journals)
        expects_records = may_have_left_records(job.status) or lacks_an_exception
        # A requeued job that leaves without beginning its call has found that an earlier start recorded it.
        is_complete = job.closed() and any(journal.batch or journal.load_error for journal in job.last_start())
        return not expects_records or is_complete or self.has_waited_for_files(job)

    def knows_how_far_to_grow(self, cause: Cause, batches: Iterable[Batch]) -> bool:
        """False if a call that ends so may get more, and Slurm has yet to say how much it allows."""
        if (option := retries.lacking(cause)) is None:
            return True
        is_learned = option in sizes.learned_in(self.state.manifest, self.pool)
        may_grow = is_learned or any(retries.may_grow(batch, option) for batch in batches)
        return not may_grow or self.limits_at(self.pool.resources) is not None

    def retry_or_fail(self, batch: Batch, calls: Ranges, failure: Failure, **changes: Any) -> None:
        assert failure.job is not None
        job, option = self.state.jobs[failure.job], retries.lacking(failure.cause) or ""
        limits = self.state.known_limits(self.pool)
        had, most = (retries.given_to(job, option), sizes.ceiling(self.pool, option, limits)) if option else (0, 0)
        changes.setdefault("attempt", batch.request.attempt + 1)
        changes["reason"] = str(failure.cause)
        if option in sizes.learned_in(self.state.manifest, self.pool) and job.status.state != "DEADLINE":
            had = had or limits.default(self.pool.resources, option) or 0
            # A site may give less than is asked for, so each kill counts for more than the one before.
            exceeded = max(had, sizing.GROWTH * batch.request.exceeded.get(option, 0))
            if had and exceeded < most:
                # The workers that are running have too little, so the call must be out of their reach.
                changes.update(exceeded=batch.request.exceeded | {option: exceeded}, new_pool=job.call is None)
                return self.plan.request(batch, calls, **changes)
        elif (resources := retries.resources_for_retry(batch, failure.cause, job, most, limits)) is not None:
            return self.plan.request(batch, calls, resources, retries=batch.request.retries + 1, **changes)
        words = retries.why_not_more(batch, option, had, limits) if option else ""
        return self.plan.events.append(Failed(batch.id, calls, failure._replace(message=failure.message + words)))


def failure_of(job: TrackedJob, *, began: bool = False, call: int | None = None) -> Failure:
    """Why a job has ended. Of what a worker's calls have printed, only that of `call` counts."""
    tail = job.log_tail and logs.without_other_calls(job.log_tail, call)
    journals = job.last_start()
    began = began or any(journal.batch for journal in journals)
    load_error = next(filter(None, (journal.load_error for journal in journals)), "")
    cause, words = diagnose(job.status, tail, began=began, load_error=load_error)
    return Failure(cause, f"{job_on(job.id, job.nodes())} {words}", job.number, tail or "")


def confirmation(job: TrackedJob) -> Confirmed | None:
    """An interrupted exception is the call's own if its job is over, and neither Slurm nor another rank ended it."""
    journal = job.interrupted()
    if (
        not (journal and journal.interruption)
        or failure_of(job, call=journal.interruption.call).cause is not Cause.CRASH
    ):
        return None
    return None if journal.ranks > 1 and a_rank_died_first(job.log_tail or "") else Confirmed(job.number, journal.name)


def dead_starts(jobs: Iterable[TrackedJob], being_judged: Iterable[TrackedJob] = ()) -> dict[str, int]:
    """For each job, the last of its starts that can write no more."""
    dead, being_judged = {}, set(being_judged)
    for job in jobs:
        status = job.status
        if status.over and (job.ended or job in being_judged):
            dead[job.id] = sys.maxsize if status.forgotten else status.restarts
        elif status.restarts and status.state != "COMPLETING":
            dead[job.id] = status.restarts - 1
    return dead
