"""What a result, an exception or a failure does to its calls, to their batches and to the jobs that were to run them.

These may be seen in any order, and every process must arrive at the same outcomes. So a result wins over every other
outcome, and an exception wins over the death of the job that it was raised in. But once a call has been resubmitted
with other code, a result of the old code is void.

A requeued job runs a call again if it cannot read the record from its earlier start. A driver may have read that record
before it was damaged, so the second result is kept as a spare. It takes the place of the first if that is found lost.
"""

from slurmfun._core.run.calls import CallStates
from slurmfun._core.run.jobs import Jobs
from slurmfun._core.run.model import Batch, Journal, TrackedJob
from slurmfun._core.run.outcomes import Aborted, Raised, Returned
from slurmfun._core.run.retries import covers_exception
from slurmfun._format import events
from slurmfun._format.events import Cause, Failure
from slurmfun._format.ranges import Ranges


class Endings:
    """The part of a run's state that ends calls. It shares these collections with `RunState`."""

    def __init__(self, calls: CallStates, jobs: Jobs, batches: list[Batch], to_write: set[Batch]) -> None:
        self.lost: dict[Journal, int] = {}  # From where to read these once more, in case their results are back.
        self._ever_lost: dict[Journal, int] = {}
        self._spares: list[tuple[Returned, Ranges]] = []  # Each is with the calls that had a result already.
        self._replaced: list[Batch] = []  # The batches that have brought other code for their calls.
        self._calls = calls
        self._jobs = jobs
        self._batches = batches
        self._to_write = to_write

    def take_result(self, returned: Returned) -> None:
        self._give_result(returned, Ranges([returned.calls.start, returned.calls.stop]))

    def take_copies(self, event: events.Reused) -> None:
        for copy in event.copies:
            calls = range(copy.first, copy.first + len(copy.seconds) // 4)
            places = tuple(copy.locations)
            self.take_result(Returned(copy.batch, None, calls, copy.seconds, places, event.origin, copy.first_number))

    def take_exception(self, index: int, raised: Raised, types: list[str]) -> bool:
        """True if the call has ended with it."""
        batch, earlier = self._batches[raised.batch], self._calls.outcomes[index]
        self._calls.note_attempt(index, self._jobs[raised.job])
        if index in batch.pending and covers_exception(batch, types):
            self._calls.mark_for_retry(batch, index)
            return False
        explains_death = isinstance(earlier, Aborted) and (earlier.job, earlier.batch) == (raised.job, raised.batch)
        if index not in batch.pending and not explains_death:
            return False
        self._calls.take(batch, Ranges.of([index]))
        self._calls.end(range(index, index + 1), raised)
        return True

    def fail(self, batch: Batch, calls: Ranges, failure: Failure) -> Ranges:
        """End those of these calls that are still in the batch, and give them."""
        journal = None if failure.job is None else self._jobs[failure.job].interrupted()
        interruption = journal.interruption if journal else None
        raised = interruption.raised if interruption and calls == Ranges.of([interruption.call]) else None
        aborted = Aborted(batch.id, failure, raised)
        ended = self._calls.take(batch, calls)
        for span in ended.spans():
            self._calls.end(span, aborted)
        if failure.cause is Cause.CANCELLED:
            self._calls.stay_failed |= calls - ended
        if failure.cause in (Cause.CANCELLED, Cause.REFUSED):
            self._skip(batch, ended)
        return ended

    def take_back_failure(self, job: TrackedJob) -> None:
        """Slurm has requeued this job, so the call that failed in it is under way again."""
        if job.call is None or job.dismissed:
            return
        outcome = self._calls.outcomes[job.call]
        if isinstance(outcome, Aborted) and outcome.job == job.number:
            self._calls.put(self._batches[outcome.batch], Ranges.of([job.call]))

    def lose(self, event: events.Lost) -> None:
        """Processes may differ in which of a call's results they have as its spare, so the event names the file."""
        for span, outcome in self._calls.outcomes.among(event.calls):
            if isinstance(outcome, Returned) and event.path in ("", outcome.locations[0].path):
                self._calls.end(span, Aborted(outcome.batch, event.failure))
                if outcome.job is not None:
                    self._note_loss(span, outcome, self._jobs[outcome.job])
        spares, self._spares = self._spares, []
        for spare, calls in spares:
            is_lost = spare.locations[0].path == event.path
            self._give_result(spare, calls - event.calls if is_lost else calls)

    def void_results(self, calls: Ranges, new: Batch) -> None:
        """The ledger has no result for these calls, but this process may have read one a moment before the entry."""
        self._replaced.append(new)
        for span, outcome in self._calls.outcomes.among(calls):
            if isinstance(outcome, Returned):
                self._calls.outcomes.set(span, None)
                self._batches[outcome.batch].raised_or_skipped.add(span.start, span.stop)

    def look_again_for_lost_results(self) -> None:
        self.lost |= self._ever_lost

    def dismiss_jobs_of(self, batch: Batch, calls: Ranges) -> None:
        numbers = (number for index in calls for number in self._calls.attempts.get(index, ()))
        self._jobs.dismiss(number for number in numbers if self._jobs[number].submission.batch is batch)

    def _give_result(self, returned: Returned, calls: Ranges) -> None:
        for later in (batch for batch in self._replaced if batch.id > returned.batch):
            self._batches[returned.batch].raised_or_skipped |= calls & later.request.calls
            calls = calls - later.request.calls
        for span, earlier in self._calls.outcomes.among(calls):
            if not isinstance(earlier, Returned):
                self._end_with_result(span, returned)
            elif earlier.locations[0].path != returned.locations[0].path:
                self._spares.append((returned, Ranges([span.start, span.stop])))

    def _end_with_result(self, span: range, returned: Returned) -> None:
        self._calls.end(span, returned)
        calls = Ranges([span.start, span.stop])
        # A result that comes late may find its call in a later batch, on the way to being run again.
        if late := calls - self._calls.take(self._batches[returned.batch], calls):
            for other in list(self._calls.active.values()):
                self._skip(other, self._calls.take(other, late))

    def _note_loss(self, calls: range, lost: Returned, job: TrackedJob) -> None:
        self._calls.note_attempt(calls.start, job)
        if job.call is None:  # Its worker may go on for days, and a resubmission need not wait for that.
            self._batches[lost.batch].raised_or_skipped.add(calls.start, calls.stop)
        for journal in job.journals:
            if journal.path == lost.locations[0].path:
                start = min(lost.locations[0].start, self._ever_lost.get(journal, journal.offset))
                self.lost[journal] = self._ever_lost[journal] = start

    def _skip(self, batch: Batch, calls: Ranges) -> None:
        """Tell the batch's workers to leave these calls out, and stop the jobs that have no other call."""
        if calls and batch.opened:
            batch.skips |= calls
            self._to_write.add(batch)
            self.dismiss_jobs_of(batch, calls & batch.sent)
