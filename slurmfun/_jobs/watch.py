"""What the queue and accounting say about one array, merged into what was known before."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from slurmfun._format.layout import EXIT_RAISED
from slurmfun._format.status import STEP_ROWS_SECONDS, UNEXPLAINED, UNKNOWN, JobStatus
from slurmfun._jobs.scheduler import Listing

_GATHER_SECONDS = 300  # How long ended jobs may wait for a batch of accounting to fill.
_LAG_SECONDS = 60  # How long a record may take to reach the database.
_CLOCK_SKEW = 300


@dataclass(eq=False)
class Watch:
    """The jobs of one array, or one plain job, as last seen."""

    array: str
    cluster: str
    statuses: dict[str, JobStatus]
    on_change: Callable[[], None]
    identity: tuple[str, str] | None = None  # The name and script, which tell it from a job that reuses its id.
    submitted: float = 0
    discover: bool = False  # Take every task that turns up, and not only those in `statuses`.
    interval: float | None = None
    eager: bool = False  # Whether somebody is waiting for accounting.
    changed: set[str] = field(default_factory=set)
    listing: Listing = field(default_factory=Listing)
    seen_at: float | None = None  # When the queue is last known to have had it.
    checked: bool = False
    error: Exception | None = None
    unaccounted: dict[str, float] = field(default_factory=dict)  # For each ended job, since when.
    asked: set[str] = field(default_factory=set)

    def take_queue(self, queue: dict[str, Listing], retention: float) -> None:
        """`retention` is how long the scheduler lists a job after its end."""
        if self.discover and not self.checked and self.array not in queue:
            self._resolve_raw_id(queue)
        now, listed = time.time(), {}  # The monotonic clock stops while a laptop sleeps.
        if (listing := queue.get(self.array)) and self._owns(listing):
            self.listing, listed = listing, listing.jobs
        too_soon_to_forget = self.seen_at is not None and now < self.seen_at + retention
        if self.discover and listed and not self.checked:
            self.submitted = min(status.submitted or 0 for status in listed.values())
            # The bare id stands for tasks that may have left the queue, until accounting has named them.
            if self.array not in listed and now < self.submitted + retention - _LAG_SECONDS:
                del self.statuses[self.array]
        for job in self.statuses.keys() | listed.keys() if self.discover else list(self.statuses):
            old, new = self.statuses.get(job), listed.get(job)
            if new and old and new.state == "PENDING" and new.restarts < old.restarts:
                new = replace(new, restarts=old.restarts)  # squeue has put it in one row with the tasks that never ran.
            if new and not (old and old.over and not old.forgotten and new.over and new.restarts <= old.restarts):
                never_ran = new.over and not new.started
                self._update(job, replace(new, accounted=True) if never_ran else new)
            elif old and (new or old.forgotten):
                self._update(job, old)
            elif old and old.over:
                self._update(job, replace(old, forgotten_for=retention))
            elif old and too_soon_to_forget and listed and old.state == "PENDING" and job != self.array:
                # Only a task that is cancelled before it starts leaves the queue at once, and unrecorded.
                self._update(job, replace(old, state="CANCELLED", reason="", started=None, accounted=True))
            elif old:
                absent_for = 0 if too_soon_to_forget else retention
                self._update(job, replace(old, state=UNKNOWN, reason="", started=None, forgotten_for=absent_for))
        if listed:
            self.seen_at = now

    def needs_accounting_now(self, job: str, now: float) -> bool:
        status = self.statuses[job]
        needs_explaining = status.state != "COMPLETED" and status.exit_code != EXIT_RAISED
        is_due = (needs_explaining and job not in self.asked) or now > self.unaccounted[job] + _GATHER_SECONDS
        return self.eager or is_due or self.awaits_steps(job, now)

    def awaits_steps(self, job: str, now: float) -> bool:
        """Whether the verdict on a job that has just died is waiting for its row in accounting."""
        status = self.statuses[job]
        has_died = status.state in UNEXPLAINED and status.exit_code != EXIT_RAISED
        return has_died and now < self.unaccounted[job] + STEP_ROWS_SECONDS

    def take_record(self, job: str, records: Listing, now: float) -> None:
        status = self.statuses[job]
        # Ids wrap around, and until this job's row has landed, an older job's answers for it.
        rows = {id: row for id, row in records.jobs.items() if (row.submitted or 0) >= self.submitted - _CLOCK_SKEW}
        if rows and not self.listing.cwd:
            self.listing = records
        if self.discover and job == self.array and job not in rows and (rows or len(self.statuses) > 1):
            for id in rows.keys() - self.statuses.keys():
                self._update(id, replace(rows[id], forgotten_for=0, accounted=True))
            self.do_without_record(job)
        elif (row := rows.get(job)) and status.state == UNKNOWN:
            self._update(
                job, replace(row, restarts=status.restarts, forgotten_for=status.forgotten_for, accounted=True)
            )
        elif row and row.state == status.state and row.accounted:
            self._update(
                job, replace(status, usage=row.usage, step_out_of_memory=row.step_out_of_memory, accounted=True)
            )
        elif now + (status.forgotten_for or 0) >= self.unaccounted[job] + _LAG_SECONDS:
            self.do_without_record(job)

    def do_without_record(self, job: str) -> None:
        if self.discover and job == self.array and len(self.statuses) > 1:
            del self.statuses[job], self.unaccounted[job]
            self.changed.add(job)
        else:
            self._update(job, replace(self.statuses[job], accounted=True))

    def _update(self, job: str, status: JobStatus) -> None:
        if self.statuses.get(job) is not status and self.statuses.get(job) != status:
            self.statuses[job] = status
            self.changed.add(job)
        if status.over and not status.accounted:
            self.unaccounted.setdefault(job, time.monotonic())
        elif self.unaccounted:
            self.unaccounted.pop(job, None)
            self.asked.discard(job)

    def _owns(self, listing: Listing) -> bool:
        if self.identity is None or self.seen_at is not None:
            return True
        return listing.name == self.identity[0] or listing.script == self.identity[1]

    def _resolve_raw_id(self, queue: dict[str, Listing]) -> None:
        """An array task's $SLURM_JOB_ID is a plain number, but it is listed under its array."""
        for array, listing in queue.items():
            for job, status in listing.jobs.items():
                if status.raw_id == self.array:
                    self.array, self.statuses, self.discover = array, {job: JobStatus()}, False
                    return
