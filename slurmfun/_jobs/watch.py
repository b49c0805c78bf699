"""What the queue and accounting say about one array, merged into what was known before."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from slurmfun._format.layout import EXIT_RAISED
from slurmfun._format.owners import Owner
from slurmfun._format.status import STEP_ROWS_SECONDS, UNEXPLAINED, UNKNOWN, JobStatus
from slurmfun._jobs.scheduler import Listing, array_of, listed_as

_GATHER_SECONDS = 300  # How long ended jobs may wait for a batch of accounting to fill.
_LAG_SECONDS = 60  # How long a record may take to reach the database.


@dataclass(eq=False)
class Watch:
    """The jobs of one array, or one plain job, as last seen."""

    array: str
    cluster: str
    statuses: dict[str, JobStatus]
    on_change: Callable[[], None]
    owner: Owner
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
        task = listed_as(self.array, queue) if self.discover and not self.checked else self.array
        if task != self.array and queue[array_of(task)].belongs_to(self.owner):
            self.array, self.statuses, self.discover = array_of(task), {task: JobStatus()}, False
        now, listed = time.time(), {}  # The monotonic clock stops while a laptop sleeps.
        if (listing := queue.get(self.array)) and listing.belongs_to(self.owner):
            self._note_listing(listing)
            listed = listing.jobs
        too_soon_to_forget = self.seen_at is not None and now < self.seen_at + retention
        if self.discover and listed and not self.checked:
            submitted = min(status.submitted or 0 for status in listed.values())
            # The bare id stands for tasks that may have left the queue, until accounting has named them.
            if self.array not in listed and now < submitted + retention - _LAG_SECONDS:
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
        rows = self._own_rows(records)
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

    def _note_listing(self, listing: Listing) -> None:
        """The first listing says exactly when the job was submitted, which until then was known only roughly."""
        if not self.owner.script and (times := listing.submit_times()):
            self.owner = self.owner._replace(earliest=min(times), latest=max(times))
        self.owner, self.listing = self.owner._replace(script=listing.script), listing

    def _own_rows(self, records: Listing) -> dict[str, JobStatus]:
        """Accounting also answers for the jobs that had the same id before this one, or that have got it since."""
        rows = {}
        for job, row in records.jobs.items():
            is_as_listed = job in self.statuses and row.submitted == self.statuses[job].submitted
            is_too_old = (row.submitted or 0) < self.owner.earliest
            if is_as_listed or (not is_too_old and self.owner.may_date_from(records.first_submitted.get(job, 0))):
                rows[job] = row
        return rows
