"""Where each call of a run stands.

A call that has not ended is in exactly one batch. There it is *waiting* until the batch is opened, then *ready*, and
then *sent* once a job of its own has been submitted. With `workers=` it stays ready, and a worker claims it. A retry
or a resubmission moves the call to a new batch, where it is waiting again. A *held* batch is never opened. A call is
in one while its inputs are not ready, and then in another while the cache is searched for its result.

A call has *ended* once it has an outcome. A result wins over every other outcome, however late it is seen.
"""

from slurmfun._core.run.model import Batch, TrackedJob
from slurmfun._core.run.outcomes import Outcome, Outcomes, Returned, Stop
from slurmfun._core.run.snapshot import BatchSnapshot
from slurmfun._format import inbox
from slurmfun._format.events import Cause
from slurmfun._format.ranges import Ranges


class CallStates:
    def __init__(self) -> None:
        self.outcomes = Outcomes()
        self.endings: list[range] = []  # The calls in the order in which they were seen to end.
        self.attempts: dict[int, tuple[int, ...]] = {}  # The jobs that a call was sent to, or failed in.
        self.stops: dict[tuple[int, int], Stop] = {}  # By batch and call.
        self.resubmitted = Ranges()  # Those that have been resubmitted at least once.
        self.stay_failed = Ranges()  # Those that the user has cancelled after they had failed. Nothing revives them.
        # The batches that need attention, so that a decision need not look at the others.
        self.active: dict[int, Batch] = {}
        self.waiting: dict[int, Batch] = {}
        self.ready: dict[int, Batch] = {}
        self.to_retry: dict[int, Batch] = {}
        self._snapshots: dict[int, BatchSnapshot] = {}
        self._changed: set[Batch] = set()  # Since the last snapshot.

    def snapshot_of_active(self) -> dict[int, BatchSnapshot]:
        for batch in sorted(self._changed, key=lambda batch: batch.id):
            if batch.id in self.active:
                self._snapshots[batch.id] = BatchSnapshot.of(batch)
            else:
                self._snapshots.pop(batch.id, None)
        self._changed.clear()
        return self._snapshots.copy()

    def note_new_resources(self) -> None:
        self._changed.update(self.active.values())

    def without_result(self, calls: Ranges) -> list[range]:
        return [span for span, outcome in self.outcomes.among(calls) if not isinstance(outcome, Returned)]

    def put(self, batch: Batch, calls: Ranges) -> None:
        """Put calls in a batch, apart from those that have a result."""
        for span in self.without_result(calls):
            self.outcomes.set(span, None)
            batch.pending.add(span.start, span.stop)
        self._index(batch)

    def open(self, batch: Batch, calls: Ranges, slices: list[int]) -> None:
        batch.opened, batch.calls, batch.slices = True, calls, slices
        batch.ready = Ranges(batch.pending.edges)
        if batch.pool.inbox is not None and slices:
            batch.pool.inbox.append((inbox.BATCH, str(batch.id)))
        self._index(batch)

    def send(self, batch: Batch, calls: Ranges) -> None:
        batch.sent |= calls
        batch.ready -= calls
        self._index(batch)

    def unsend(self, batch: Batch, calls: Ranges) -> None:
        batch.sent -= calls
        batch.ready |= calls & batch.pending
        self._index(batch)

    def mark_for_retry(self, batch: Batch, index: int) -> None:
        batch.to_retry |= self.take(batch, Ranges.of([index]))
        self._index(batch)

    def take(self, batch: Batch, calls: Ranges) -> Ranges:
        """Take calls out of a batch, and give those that were in it."""
        taken = batch.pending & calls
        taken |= batch.to_retry & calls
        batch.pending -= taken
        batch.ready -= taken
        batch.to_retry -= taken
        batch.stopped = {index: stop for index, stop in batch.stopped.items() if index in batch.pending}
        self._index(batch)
        return taken

    def end(self, calls: range, outcome: Outcome) -> None:
        self.outcomes.set(calls, outcome)
        self.endings.append(calls)

    def note_stop(self, batch: Batch, index: int, job: TrackedJob, stop: Stop) -> None:
        self.stops[batch.id, index] = stop
        if index in batch.pending:
            batch.stopped[index] = stop
        self.note_attempt(index, job)
        if stop.failure.cause is Cause.CRASH:
            batch.pool.deaths_in_a_row += 1

    def note_attempt(self, index: int, job: TrackedJob) -> None:
        if job.number not in (earlier := self.attempts.get(index, ())):
            self.attempts[index] = (*earlier, job.number)

    def _index(self, batch: Batch) -> None:
        self._changed.add(batch)
        for batches, belongs in (
            (self.active, batch.pending or batch.to_retry),
            (batch.pool.active, batch.pending or batch.to_retry),
            (self.waiting, batch.pending and not batch.opened),
            (self.ready, batch.ready),
            (self.to_retry, batch.to_retry),
        ):
            if belongs:
                batches[batch.id] = batch
            else:
                batches.pop(batch.id, None)
