"""A run's state, folded from its ledger and its journals.

The rules it keeps:

- A call that has not ended is in exactly one batch: in its `outstanding`, or its `to_retry`.
- A stored result wins over everything, whenever it is seen, and nothing undoes it.
- The ledger and the journals may be read in any interleaving; a process that starts afresh reads
  the whole ledger first, and must arrive at the same place.
- What is kept for each call is nine bytes in three arrays. Everything else is kept by range.
"""

from __future__ import annotations

import json
from array import array
from collections.abc import Iterable

from slurmfun._core.model import (
    Answer,
    Batch,
    JobState,
    Lane,
    Outcome,
    Submission,
    Verdict,
)
from slurmfun._core.pace import Pace
from slurmfun._format import events
from slurmfun._format.events import Cause, Edition, Event, Fault
from slurmfun._format.layout import Manifest
from slurmfun._format.ranges import Ranges
from slurmfun._format.status import JobStatus
from slurmfun._jobs.scheduler import Refusal

PENDING, FINISHED, FAILED, CANCELLED = range(4)


class RunState:
    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        size = manifest["calls"]
        self.status = bytearray(size)
        self.elapsed = array("f", [-1]) * size
        self._outcome_of = array("I", [0]) * size
        self._outcomes: list[Outcome | None] = [None]
        self.counts = [size, 0, 0, 0]
        self.endings: list[range] = []  # In the order in which they were seen.
        self.entries = 0

        self.editions: list[Edition] = []
        self.batches: list[Batch] = []
        self.lanes: list[Lane] = []
        self.submissions: list[Submission] = []
        self.jobs: dict[int, JobState] = {}
        self.attempts: dict[int, list[JobState]] = {}
        self._lane_for: dict[tuple[int, str], Lane] = {}
        self._next_job = 0

        # Since the latest edition.
        self.first_failure: int | None = None
        self.first_submitted: float | None = None
        self.refusal: Fault | None = None

        # What needs looking at, so that a tick costs by what is going on and not by the run's size.
        self.active: dict[int, Batch] = {}
        self.unpublished: set[Batch] = set()
        self.unconfirmed: dict[int, Submission] = {}
        self.live: dict[int, Submission] = {}
        self.changed: set[JobState] = set()
        self.doomed: set[JobState] = set()
        self.to_reread: set[Submission] = set()
        self.pace = Pace()

    @property
    def edition(self) -> Edition:
        return self.editions[-1]

    @property
    def done(self) -> bool:
        return self.counts[PENDING] == 0

    @property
    def queued(self) -> int:
        return sum(submission.unjudged for submission in self.live.values())

    def outcome(self, index: int) -> Outcome | None:
        return None if self.status[index] == PENDING else self._outcomes[self._outcome_of[index]]

    def same_outcome_until(self, start: int, stop: int) -> int:
        first = self._outcome_of[start]
        return next((index for index in range(start, stop) if self._outcome_of[index] != first), stop)

    def live_jobs(self) -> list[JobState]:
        """The jobs that have not been judged. Safe to call from any thread."""
        live = list(self.live.values())
        return [job for submission in live for job in list(submission.jobs.values()) if job.recorded is None]

    def observe(self, job: JobState, status: JobStatus, now: float) -> None:
        ended = job.recorded
        if ended and not ended.forgotten and not status.over and status.restarts <= ended.restarts:
            return  # Older than what another driver has recorded.
        if status.over and (not job.status.over or status.restarts > job.status.restarts):
            job.over_at, job.inspected = now - (status.forgotten_for or 0), False
        job.status = status
        self.changed.add(job)

    def answer(self, submission: Submission, answer: Answer, now: float) -> None:
        submission.answer = answer
        total = self.queued + submission.request.tasks
        if answer.array:
            self.pace.accepted(total)
        elif answer.refusal and (
            answer.refusal.kind in (Refusal.FULL, Refusal.CLOSED) or submission.lane.has_live_workers()
        ):
            self.pace.refused(self.queued, total, now)

    def apply(self, entry: Iterable[Event]) -> None:
        for event in entry:
            match event:
                case events.Edition():
                    self.editions.append(event)
                    self.first_failure = self.first_submitted = self.refusal = None
                    self.pace = Pace()
                case events.Requested():
                    self._request(event)
                case events.Opened():
                    batch = self.batches[event.batch]
                    batch.opened, batch.calls, batch.slices = True, event.calls, event.slices
                    self.unpublished.add(batch)
                case events.Submitted():
                    self._submit(event)
                case events.Accepted():
                    self._accept(event)
                case events.Withdrawn():
                    request = self.unconfirmed.pop(event.submission).request
                    if request.batch is not None:
                        self.batches[request.batch].sent -= request.calls
                case events.Throttled():
                    self.submissions[event.submission].throttle = event.throttle
                case events.Dismissed():
                    self._dismiss(self.jobs[number] for number in event.jobs)
                case events.Ended():
                    self._end_job(event)
                case events.Revived():
                    self._revive(self.jobs[event.job])
                case events.Failed():
                    self._fail(event)

    def _request(self, event: events.Requested) -> None:
        key = event.edition, json.dumps(event.resources, sort_keys=True)
        if event.new_lane or key not in self._lane_for:
            self._lane_for[key] = Lane(len(self.lanes), self.editions[event.edition], event.resources)
            self.lanes.append(self._lane_for[key])
        batch = Batch(len(self.batches), self._lane_for[key], event)
        self.batches.append(batch)
        batch.lane.batches.append(batch)
        for earlier in event.after:
            self.release(self.batches[earlier], event.calls)
        self._reopen(batch, event.calls)

    def _reopen(self, batch: Batch, calls: Ranges) -> None:
        for span in calls.spans():
            for unfinished in self.unfinished(span):
                self.mark(unfinished, PENDING, None)
                batch.outstanding.add(unfinished.start, unfinished.stop)
                self.active[batch.id] = batch

    def _submit(self, event: events.Submitted) -> None:
        submission = Submission(len(self.submissions), event, self.lanes[event.lane], self._next_job, event.throttle)
        submission.throttle_sent = event.throttle
        self._next_job += event.tasks
        self.submissions.append(submission)
        self.unconfirmed[submission.id] = submission
        if event.batch is not None:
            self.batches[event.batch].sent |= event.calls

    def _accept(self, event: events.Accepted) -> None:
        submission = self.unconfirmed.pop(event.submission)
        request, calls = submission.request, iter(submission.request.calls)
        submission.array, submission.cluster = event.array, event.cluster
        submission.unjudged = request.tasks
        for task in range(request.tasks):
            id = f"{event.array}_{task}" if request.as_array else event.array
            job = JobState(submission.first_job + task, id, submission, next(calls, None))
            self.jobs[job.number] = submission.jobs[id] = job
            if job.call is None:
                submission.lane.jobs[id] = job
            else:
                self.note_attempt(job.call, job)
        self.live[submission.id] = submission
        self.to_reread.add(submission)
        if self.first_submitted is None and submission.lane.edition is self.edition:
            self.first_submitted = request.time
        if request.batch is not None:
            batch = self.batches[request.batch]
            self._dismiss_jobs_of(batch, request.calls & batch.skips)

    def _end_job(self, event: events.Ended) -> None:
        job = self.jobs[event.job]
        submission, lane = job.submission, job.submission.lane
        if job.recorded is None:
            submission.unjudged -= 1
            if not submission.unjudged:
                del self.live[submission.id]
            if not job.dismissed:
                lane.lost += event.lost
                lane.last_loss = event.fault if event.lost else None
            job.cause = event.fault.cause if event.fault else None
            if event.blamed is not None:
                self.note_attempt(event.blamed, job)
            self.to_reread.add(submission)  # A watcher may hear of the end before it has read to it.
        job.status = job.recorded = event.status
        self.changed.discard(job)
        self.doomed.discard(job)

    def _revive(self, job: JobState) -> None:
        submission = job.submission
        if job.status == job.recorded:  # Heard from the ledger, not seen for ourselves.
            job.status = JobStatus(restarts=job.status.restarts + 1)
        job.recorded = job.cause = None
        submission.unjudged += 1
        self.live[submission.id] = submission
        self.to_reread.add(submission)
        if job.dismissed:
            self.doomed.add(job)
        elif job.call is not None:
            outcome = self.outcome(job.call)
            if isinstance(outcome, Verdict) and outcome.fault.job == job.number:
                self._reopen(outcome.batch, Ranges.of([job.call]))

    def _fail(self, event: events.Failed) -> None:
        batch, fault = self.batches[event.batch], event.fault
        calls = self.release(batch, event.calls)
        status = CANCELLED if fault.cause in (Cause.CANCELLED, Cause.CANCELLED_OUTSIDE) else FAILED
        verdict = Verdict(batch, fault)
        for span in calls.spans():
            self.mark(span, status, verdict)
        if fault.cause in (Cause.CANCELLED, Cause.REFUSED):
            self.call_off(batch, calls)
        if fault.cause is Cause.REFUSED and not batch.request.reason and batch.lane.edition is self.edition:
            self.refusal = fault
        if calls and fault.cause is not Cause.CANCELLED:
            self.note_failure(batch, calls.edges[0])

    def release(self, batch: Batch, calls: Ranges) -> Ranges:
        """Take calls out of a batch, and give those that were in it."""
        released = batch.outstanding & calls
        released |= batch.to_retry & calls
        batch.outstanding -= released
        batch.to_retry -= released
        if not batch.outstanding and not batch.to_retry:
            self.active.pop(batch.id, None)
        return released

    def call_off(self, batch: Batch, calls: Ranges) -> None:
        """Tell the batch's workers to leave these calls, and stop the jobs that have nothing else."""
        if calls and batch.opened:
            batch.skips |= calls
            self.unpublished.add(batch)
            self._dismiss_jobs_of(batch, calls & batch.sent)

    def _dismiss_jobs_of(self, batch: Batch, calls: Ranges) -> None:
        jobs = (job for index in calls for job in self.attempts.get(index, ()))
        self._dismiss(job for job in jobs if job.submission.request.batch == batch.id)

    def _dismiss(self, jobs: Iterable[JobState]) -> None:
        for job in jobs:
            if job.recorded is None:
                job.dismissed = True
                self.doomed.add(job)

    def mark(self, calls: range, status: int, outcome: Outcome | None) -> None:
        if outcome is not None and self._outcomes[-1] is not outcome:
            self._outcomes.append(outcome)
        before = [self.status.count(old, calls.start, calls.stop) for old in range(len(self.counts))]
        # Other threads read the counts, then the status, then the outcome: write in the other order.
        if outcome is not None:
            self._outcome_of[calls.start : calls.stop] = array("I", [len(self._outcomes) - 1]) * len(calls)
        self.status[calls.start : calls.stop] = bytes([status]) * len(calls)
        before[status] -= len(calls)
        self.counts = [count - gone for count, gone in zip(self.counts, before, strict=True)]
        if status != PENDING:
            self.endings.append(calls)

    def unfinished(self, calls: range) -> list[range]:
        if self.status.find(FINISHED, calls.start, calls.stop) < 0:
            return [calls]
        return list(Ranges.of(index for index in calls if self.status[index] != FINISHED).spans())

    def note_attempt(self, index: int, job: JobState) -> None:
        jobs = self.attempts.setdefault(index, [])
        if job not in jobs:
            jobs.append(job)

    def note_failure(self, batch: Batch, index: int) -> None:
        if self.first_failure is None and batch.lane.edition is self.edition:
            self.first_failure = index
