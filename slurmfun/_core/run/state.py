"""A run's state, built from the events in its ledger and from what this process observes.

The ledger and the journals may be read in any interleaving, and every process must arrive at the same outcomes. The
sets and dicts of things that need attention are kept up to date here, so that the cost of a decision depends on what
is active and not on the run's history.
"""

import json
from collections.abc import Iterable

from slurmfun._core.run import actions, observations, records
from slurmfun._core.run.bad_nodes import BadNodes
from slurmfun._core.run.calls import Calls
from slurmfun._core.run.jobs import Jobs
from slurmfun._core.run.model import Batch, Job, Journal, Pool, Submission
from slurmfun._core.run.outcomes import Aborted, Location, Raised, Returned
from slurmfun._core.run.retries import covers_exception
from slurmfun._core.run.snapshot import Snapshot
from slurmfun._core.run.submit_limit import SubmitLimit
from slurmfun._format import events, inbox
from slurmfun._format.events import Cause, Event, Failure, Held, Record
from slurmfun._format.journal import REPORTING, VALUE
from slurmfun._format.layout import Manifest
from slurmfun._format.ranges import Ranges
from slurmfun._format.reports import Values
from slurmfun._format.settings import Policy, Settings
from slurmfun._format.stage_inputs import Need
from slurmfun._format.status import Refusal, SbatchReply

START_CONDITIONS = ("dependency", "begin", "hold")


class RunState:
    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self.records_results = manifest["format"] > 1  # In format 1, only the journals say which calls have returned.
        self.closed = False
        self.calls = Calls()
        self.settings: list[Settings] = []
        self.batches: list[Batch] = []
        self.pools: list[Pool] = []
        self.submissions: list[Submission] = []
        self.jobs = Jobs(manifest)
        self.bad_nodes = BadNodes()
        self.conditions_met: set[tuple[str, object]] = set()  # The start conditions under which a job has started.
        self.reused_reports: list[tuple[int, Values]] = []
        # These four are replaced and never changed, so that snapshots can share them.
        self.needs: tuple[Need, ...] = ()
        self.input_runs: dict[str, str] = {}
        self.input_jobs: list[tuple[str, str]] = []
        self.class_files: dict[str, str] = {}  # The copies of other runs' classes, with their versions of Python.
        self.node_without_sbatch = ""  # In an unattended run, one where a job has found none.
        self.generation = -1  # How many times the run has been resubmitted.
        self.open_pools: list[Pool] = []  # Only the last gets new calls. The others are about to be closed.
        self._generation_of: list[int] = []  # For each of the settings.
        self._pools_of: list[int] = []  # For each of the settings, those whose pools it uses.
        self._pool_for: dict[tuple[int, str], Pool] = {}
        self._requests: list[events.Requested] = []  # For each batch.
        self._next_job = 0
        self._journals_closed = 0

        # These start afresh at each resubmission.
        self.first_failure: int | None = None  # Only calls with `stop_on_error` count.
        self.first_submitted: float | None = None
        self.refusal: Failure | None = None
        self.submit_limit = SubmitLimit()

        # These need attention.
        self.unconfirmed: dict[int, Submission] = {}  # It is not known whether they have an array.
        self.to_write: set[Batch] = set()
        self.inboxes_to_write: set[Pool] = set()
        self.unrecorded: dict[Journal, list[Record]] = {}  # What has been read, but is not in the ledger yet.
        self.lost: dict[Journal, int] = {}  # From where to read these once more, in case their results are back.
        self.write_error: tuple[float, str] | None = None  # Since when the run directory cannot be written, and why.

        self._has_changed = True
        self._read_in_order = self.records_results
        self._ever_lost: dict[Journal, int] = {}

    @property
    def has_changed(self) -> bool:
        """Since the last snapshot."""
        return self._has_changed or bool(self.jobs.changed)

    @property
    def policy(self) -> Policy:
        return self.settings[-1].policy

    @property
    def done(self) -> bool:
        return not self.calls.outcomes.pending

    def stops_on_error(self, batch: Batch) -> bool:
        return self.settings[self.settings_to_resubmit(batch)].policy.stop_on_error

    def settings_to_resubmit(self, batch: Batch) -> int:
        """A map's calls share the latest function and options. An executor's calls each keep their own."""
        return batch.request.settings if self.manifest["executor"] else len(self.settings) - 1

    def ended_jobs_to_read(self) -> set[Job]:
        """The jobs whose journals may still have news, although the ledger has their end."""
        knows_all = self.records_results and self.calls.outcomes.all_returned
        return (
            set()
            if knows_all
            else {job for job in self.jobs.to_judge if job.ended and (job.status.restarts or not job.closed())}
        )

    def snapshot(self) -> Snapshot:
        self._has_changed = False
        return Snapshot(
            manifest=self.manifest,
            settings=tuple(self.settings),
            generation=self.generation,
            closed=self.closed,
            outcomes=self.calls.outcomes.copy(),
            endings=tuple(self.calls.endings),
            attempts=self.calls.attempts.copy(),
            jobs=self.jobs.snapshot(),
            live=tuple(self.jobs.live),
            batches=tuple(self._requests),
            active=tuple(self.calls.active),
            held=sum(len(batch.pending) for batch in self.calls.held(Held.CACHE)),
            awaiting_inputs=self._awaiting_inputs(),
            needs=self.needs,
            input_runs=self.input_runs,
            input_jobs=self.input_jobs,
            copied_classes=self.class_files,
            generations=tuple(self._generation_of),
            node_without_sbatch=self.node_without_sbatch,
            journals_closed=self._journals_closed,
            first_submitted=self.first_submitted,
            refusal=self.refusal,
        )

    def _awaiting_inputs(self) -> Ranges:
        calls = Ranges()
        for batch in self.calls.held(Held.INPUTS):
            calls |= batch.pending
        return calls

    def apply(self, entry: Iterable[Event]) -> None:
        """Take in the events of one entry of the ledger."""
        self._has_changed = True
        for event in entry:
            match event:
                case events.Configured(settings):
                    self.generation += 1
                    self.first_failure = self.first_submitted = self.refusal = None
                    self.submit_limit = SubmitLimit()
                    if self.settings and settings._replace(policy=self.policy) != self.settings[-1]:
                        self.bad_nodes = BadNodes()  # The old function or setup may have been what killed the jobs.
                    self._add_settings(settings)
                case events.Added(count, new_settings, same_pools):
                    self.calls.outcomes.grow(count)
                    if new_settings:
                        self._add_settings(new_settings, same_pools=same_pools)
                case events.Closed():
                    self.closed = True
                case events.Requested():
                    self._add_batch(event)
                case events.Opened(batch, calls, slices):
                    self.calls.open(self.batches[batch], calls, slices)
                    self.to_write.add(opened := self.batches[batch])
                    self.inboxes_to_write.update([opened.pool] if opened.pool.inbox else [])
                case events.Submitted():
                    self._add_submission(event)
                case events.Accepted():
                    self._add_jobs(event)
                case events.Withdrawn(submission):
                    if (withdrawn := self.unconfirmed.pop(submission)).batch:
                        self.calls.unsend(withdrawn.batch, withdrawn.request.calls)
                case events.Throttled(submission, throttle):
                    self.submissions[submission].throttle = throttle
                case events.Dismissed(jobs):
                    self.jobs.dismiss(jobs)
                case events.Retired(jobs):
                    for retired in map(self.jobs.__getitem__, jobs):
                        retired.retired = True
                        self._tell_workers(retired.submission.pool, inbox.RETIRE, retired.id)
                case events.PoolClosed(pool):
                    self.pools[pool].is_open = False
                    self.open_pools.remove(self.pools[pool])
                    self._tell_workers(self.pools[pool], inbox.END)
                case events.PassedOn(jobs):
                    for number in jobs:
                        self.jobs[number].passed_on = True
                        self.jobs.note_change(self.jobs[number])
                case events.Adopted(submission, script, busy):
                    self.submissions[submission].adopted_script = script
                    for id in busy:
                        self.submissions[submission].jobs[id].was_busy = True
                case events.Ended():
                    if self.jobs[event.job].ended is None:
                        self.bad_nodes.note_end(self.jobs[event.job], event)
                    self.jobs.end(self.jobs[event.job], event)
                    if event.blamed is not None:
                        self.calls.note_attempt(event.blamed, self.jobs[event.job])
                case events.Confirmed(job, name):
                    self._confirm(self.jobs[job].submission.journals[name])
                case events.Requeued(job):
                    self._requeue(self.jobs[job])
                case events.Failed(batch, calls, failure):
                    self._fail(self.batches[batch], calls, failure)
                case events.Recorded(job, name, recorded):
                    self._take_recorded(self.jobs[job].submission, name, recorded)
                case events.Lost(calls, failure):
                    self._lose(calls, failure)
                case events.Reused():
                    self._reuse(event)
                case events.Needs(needs):
                    self.needs += tuple(needs)
                    self.input_runs = {need.run: need.run for need in needs} | self.input_runs
                case events.Linked(runs, input_jobs):
                    self.input_runs = self.input_runs | runs
                    self.input_jobs = list(dict.fromkeys([*self.input_jobs, *((id, on) for id, on in input_jobs)]))
                case events.ClassesCopied(files):
                    self.class_files = self.class_files | files

    def observe(self, observation: observations.Observation, now: float) -> None:
        """Take in something that this process has seen, at this time on its monotonic clock."""
        match observation:
            case observations.JobSeen(job, status):
                self.jobs.see(job, status, now)
            case observations.JournalFound(submission, name):
                self._add_journal(submission, name)
            case observations.RecordsRead(journal, read):
                if (new := self._take_records(journal, read)) and self.records_results:
                    self.unrecorded.setdefault(journal, []).extend(new)
            case observations.JournalsRead():
                self._read_in_order = True
                self.lost.clear()
                self.jobs.review(now)
            case observations.Reopened() if not self.calls.outcomes.all_returned:
                self.lost |= self._ever_lost
                self.jobs.to_judge.update(job for job in self.jobs.values() if job.ended)
            case observations.LogRead(job, tail):
                job.log_read, job.log_tail = True, tail
            case observations.SlicesFenced(batch, holders):
                batch.fenced |= holders
                for first, holder in (item for item in holders.items() if item[1]):
                    self.jobs.note_fenced(batch, first, holder)
            case observations.SbatchReplied(id, reply) if id in self.unconfirmed:
                self._take_reply(self.unconfirmed[id], reply, now)
            case observations.WritesTried(error):
                self.write_error = (self.write_error[0] if self.write_error else now, error) if error else None
            case observations.Done(actions.WriteBatches(batches, pools)):
                self.to_write.difference_update(batches)
                self.inboxes_to_write.difference_update(pools)
                for pool in pools:
                    pool.inbox_written = len(pool.inbox or ())
            case observations.Done(actions.Throttle(submission)):
                submission.throttle_sent = submission.throttle
            case observations.Done(actions.ExcludeNodes(submission, nodes) | actions.Submit(submission, nodes)):
                submission.excluded, submission.excluded_at = nodes, now
            case observations.Done(actions.CancelJobs(jobs)):
                for job in jobs:
                    job.cancelled_at = now
            case observations.Done(actions.FenceSlices(dead=dead, because_of=jobs)):
                for job in jobs:
                    job.fenced_through = dead[job.id]

    # Batches and submissions

    def _add_settings(self, settings: Settings, *, same_pools: bool = False) -> None:
        self._pools_of.append(self._pools_of[-1] if same_pools else len(self.settings))
        self.settings.append(settings)
        self._generation_of.append(self.generation)

    def pool_for(self, settings: int, resources: object) -> Pool | None:
        return self._pool_for.get((self._pools_of[settings], json.dumps(resources, sort_keys=True)))

    def _add_batch(self, event: events.Requested) -> None:
        if event.new_pool or (pool := self.pool_for(event.settings, event.resources)) is None:
            settings, generation = self.settings[event.settings], self._generation_of[event.settings]
            self.pools.append(pool := Pool(len(self.pools), event.settings, settings, generation, event.resources))
            self._pool_for[self._pools_of[event.settings], json.dumps(event.resources, sort_keys=True)] = pool
        self.batches.append(batch := Batch(len(self.batches), pool, event))
        self._requests.append(event)
        if self.manifest["executor"] and pool.policy.workers and not event.after:
            self._open_pool(pool)
        if (event.held or pool.is_open) and pool.inbox is None:
            pool.inbox = []
        for earlier in event.after:
            self.calls.take(self.batches[earlier], event.calls)
        self.calls.put(batch, event.calls)

    def _open_pool(self, pool: Pool) -> None:
        """New calls get a try of their own, even if earlier workers could not start or were cancelled from outside."""
        pool.irreplaceable, pool.last_failure = 0, None
        if not pool.is_open:
            pool.is_open = True
            self.open_pools.append(pool)

    def _tell_workers(self, pool: Pool, kind: str, about: str = "") -> None:
        assert pool.inbox is not None
        pool.inbox.append((kind, about))
        self.inboxes_to_write.add(pool)

    def _add_submission(self, event: events.Submitted) -> None:
        id, pool = len(self.submissions), self.pools[event.pool]
        batch = None if event.batch is None else self.batches[event.batch]
        self.unconfirmed[id] = Submission(id, event, pool, batch, self._next_job, event.throttle, event.throttle)
        self.submissions.append(self.unconfirmed[id])
        self._next_job += len(event.tasks)
        if batch:
            self.calls.send(batch, event.calls)

    def _take_reply(self, submission: Submission, reply: SbatchReply, now: float) -> None:
        submission.reply = reply
        queued, request = len(self.jobs.live), submission.request
        has_other_workers = not submission.batch and bool(submission.pool.live)
        if reply.array:
            self.submit_limit.accepted(queued + len(request.tasks))
        elif reply.refusal and (reply.refusal in (Refusal.FULL, Refusal.CLOSED) or has_other_workers):
            self.submit_limit.refused(queued, queued + len(request.tasks), now)

    # Jobs

    def _add_jobs(self, event: events.Accepted) -> None:
        submission = self.unconfirmed.pop(event.submission)
        request, calls = submission.request, iter(submission.request.calls)
        submission.array, submission.cluster = event.array, event.cluster
        for number, task in enumerate(request.tasks, submission.first_job):
            id = f"{event.array}_{task}" if request.as_array else event.array
            self.jobs.add(job := Job(number, id, submission, next(calls, None)))
            if job.call is not None:
                self.calls.note_attempt(job.call, job)
        if self.first_submitted is None and submission.pool.generation == self.generation:
            self.first_submitted = request.time
        if batch := submission.batch:  # Some of its calls may have been cancelled while sbatch ran.
            self._dismiss_jobs_of(batch, request.calls & batch.skips)

    def _requeue(self, job: Job) -> None:
        """Bringing a job back takes back the failure of its call."""
        self.jobs.requeue(job)
        outcome = None if job.call is None or job.dismissed else self.calls.outcomes[job.call]
        if isinstance(outcome, Aborted) and outcome.job == job.number and job.call is not None:
            self.calls.put(self.batches[outcome.batch], Ranges.of([job.call]))

    def _dismiss_jobs_of(self, batch: Batch, calls: Ranges) -> None:
        numbers = (number for index in calls for number in self.calls.attempts.get(index, ()))
        self.jobs.dismiss(number for number in numbers if self.jobs[number].submission.batch is batch)

    # Journals

    def _add_journal(self, submission: Submission, name: str) -> None:
        if name not in submission.journals and (journal := records.new_journal(submission, name)):
            submission.journals[name] = journal
            journal.job.journals.append(journal)
            self.jobs.note_change(journal.job)
            self.conditions_met.update((name, submission.pool.resources.get(name)) for name in START_CONDITIONS)

    def _take_recorded(self, submission: Submission, name: str, recorded: list[Record]) -> None:
        self._add_journal(submission, name)
        journal = submission.journals[name]
        self._take_records(journal, recorded)
        if rest := [record for record in self.unrecorded.pop(journal, ()) if record.stop > recorded[-1].stop]:
            self.unrecorded[journal] = rest

    def _take_records(self, journal: Journal, read: list[Record]) -> list[Record]:
        """Give those that were new. Values may be seen again, in the ledger or after they were lost."""
        new = []
        self.jobs.note_change(journal.job)
        for record in read:
            note = json.loads(record.note) if record.note else {}
            if record.stop > journal.offset:
                if not records.follow(journal, record, note, self.batches):
                    break
                new.append(record)
                self.jobs.reporting += [journal] if record.kind == REPORTING else []
                self._journals_closed += journal.closed
                self.node_without_sbatch = journal.node if "lacks_sbatch" in note else self.node_without_sbatch
            elif not (journal in self.lost and record.kind == VALUE):
                continue
            match records.outcome_of(journal, record, note):
                case Returned() as returned:
                    self._return(returned)
                case Raised() as raised:
                    self._raise(record.first, raised, note["types"])
        return new

    # Outcomes

    def _return(self, returned: Returned) -> None:
        for span in self.calls.without_result(Ranges([returned.calls.start, returned.calls.stop])):
            self.calls.end(span, returned)
            calls = Ranges([span.start, span.stop])
            # A result that comes late may find its call in a later batch, on the way to being run again.
            if late := calls - self.calls.take(self.batches[returned.batch], calls):
                for other in list(self.calls.active.values()):
                    self._skip(other, self.calls.take(other, late))

    def _reuse(self, event: events.Reused) -> None:
        for copy in event.copies:
            calls = range(copy.first, copy.first + len(copy.seconds) // 4)
            locations = tuple(map(Location._make, copy.locations))
            self._return(Returned(copy.batch, None, calls, copy.seconds, locations, event.origin, copy.first_number))
        self.reused_reports += event.reports
        self.class_files = self.class_files | dict.fromkeys(event.origin.class_files, event.origin.python_version)

    def _raise(self, index: int, raised: Raised, types: list[str]) -> None:
        batch, earlier = self.batches[raised.batch], self.calls.outcomes[index]
        self.calls.note_attempt(index, self.jobs[raised.job])
        # The exception says more than the death of its job, which may have been seen first.
        explains = isinstance(earlier, Aborted) and (earlier.job, earlier.batch) == (raised.job, raised.batch)
        if index in batch.pending and covers_exception(batch, types):
            self.calls.mark_for_retry(batch, index)
        elif index in batch.pending or explains:
            self.calls.take(batch, Ranges.of([index]))
            self.calls.end(range(index, index + 1), raised)
            self._note_failure(batch, index)

    def _confirm(self, journal: Journal) -> None:
        assert journal.interruption
        index, raised, types, _ = journal.interruption
        journal.calls_run += 1
        journal.seconds += raised.seconds
        journal.job.submission.pool.false_alarms += 1
        self.jobs.note_change(journal.job)
        self._raise(index, raised, types)

    def _fail(self, batch: Batch, calls: Ranges, failure: Failure) -> None:
        journal = None if failure.job is None else self.jobs[failure.job].interrupted()
        interruption = journal.interruption if journal else None
        raised = interruption.raised if interruption and calls == Ranges.of([interruption.call]) else None
        calls, aborted = self.calls.take(batch, calls), Aborted(batch.id, failure, raised)
        for span in calls.spans():
            self.calls.end(span, aborted)
        if failure.cause in (Cause.CANCELLED, Cause.REFUSED):
            self._skip(batch, calls)
        if failure.cause is Cause.REFUSED and not batch.request.reason and batch.pool.generation == self.generation:
            self.refusal = failure
        if calls and failure.cause is not Cause.CANCELLED:
            self._note_failure(batch, calls.edges[0])

    def _lose(self, calls: Ranges, failure: Failure) -> None:
        for span, outcome in self.calls.outcomes.among(calls):
            if isinstance(outcome, Returned):
                self.calls.end(span, Aborted(outcome.batch, failure))
            if isinstance(outcome, Returned) and outcome.job is not None:
                batch, job = self.batches[outcome.batch], self.jobs[outcome.job]
                self.calls.note_attempt(span.start, job)
                if job.call is None:  # Its worker may go on for days, and a resubmission need not wait for that.
                    batch.raised_or_skipped.add(span.start, span.stop)
                for journal in job.journals:
                    if journal.path == outcome.locations[0].path:
                        start = min(outcome.locations[0].start, self._ever_lost.get(journal, journal.offset))
                        self.lost[journal] = self._ever_lost[journal] = start

    def _skip(self, batch: Batch, calls: Ranges) -> None:
        """Tell the batch's workers to leave these calls out, and stop the jobs that have no other call."""
        if calls and batch.opened:
            batch.skips |= calls
            self.to_write.add(batch)
            self._dismiss_jobs_of(batch, calls & batch.sent)

    def _note_failure(self, batch: Batch, index: int) -> None:
        # While a run of format 1 is being opened, failures from before its last resubmission look like new ones.
        is_new = self._read_in_order or batch.pool.generation == self.generation
        if self.first_failure is None and is_new and self.stops_on_error(batch):
            self.first_failure = index
