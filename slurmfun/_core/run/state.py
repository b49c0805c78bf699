"""A run's state, built from the events in its ledger and from what this process observes.

The ledger and the journals may be read in any interleaving, and every process must arrive at the same outcomes. The
sets and dicts of things that need attention are kept up to date here, so that the cost of a decision depends on what
is active and not on the run's history.
"""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from slurmfun._core.run import actions, observations, records
from slurmfun._core.run.bad_nodes import BadNodes
from slurmfun._core.run.calls import CallStates
from slurmfun._core.run.endings import Endings
from slurmfun._core.run.figures import Figures
from slurmfun._core.run.jobs import Jobs
from slurmfun._core.run.limits import Limits, Question, question_for
from slurmfun._core.run.model import Batch, Journal, Pool, Submission, TrackedJob
from slurmfun._core.run.outcomes import Raised, Returned, Stop
from slurmfun._core.run.retries import lacking
from slurmfun._core.run.snapshot import PoolSnapshot, Snapshot
from slurmfun._core.run.submit_limit import Queue, SubmitLimit
from slurmfun._format import events, inbox, owners
from slurmfun._format.events import Cause, Event, Failure, Record
from slurmfun._format.journal import REPORTING, VALUE, WARNING
from slurmfun._format.layout import Manifest
from slurmfun._format.ranges import Ranges
from slurmfun._format.reports import Values
from slurmfun._format.settings import Policy, Settings
from slurmfun._format.stage_inputs import Need
from slurmfun._format.status import Refusal, SbatchReply
from slurmfun._options import Layer, merge, without_auto

START_CONDITIONS = ("dependency", "begin", "hold")

_ONLY_FOR_NODES = ("Resources", "Priority")  # A job that waits for such a reason has met its start conditions.


class RunState:
    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self.closed = False
        self.calls = CallStates()
        self.settings: list[Settings] = []
        self.batches: list[Batch] = []
        self.pools: list[Pool] = []
        self.submissions: list[Submission] = []
        self.jobs = Jobs(manifest)
        self.bad_nodes = BadNodes()
        self.figures = Figures()
        self.limits: dict[Question, Limits] = {}  # Those that this process has asked Slurm for.
        self.conditions_met: set[tuple[str, object]] = set()  # The start conditions that a job has met.
        self.reused_reports: list[tuple[int, Values]] = []
        # These four are replaced and never changed, so that snapshots can share them.
        self.needs: tuple[Need, ...] = ()
        self.input_runs: dict[str, str] = {}
        self.input_jobs: list[tuple[str, str]] = []
        self.class_files: dict[str, str] = {}  # The copies of other runs' classes, with their versions of Python.
        self.input_owners: dict[str, owners.Owner] = {}  # Which job each id in `input_jobs` means, where that is known.
        self.node_without_sbatch = ""  # In an unattended run, one where a job has found none.
        self.job_warning = ""  # What a job has warned of, such as a result that cannot be reused.
        self.generation = -1  # How many times the run has been resubmitted.
        self.updates = 0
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
        self.submit_limits: dict[Queue, SubmitLimit] = defaultdict(SubmitLimit)

        # These need attention.
        self.unconfirmed: dict[int, Submission] = {}  # It is not known whether they have an array.
        self.to_write: set[Batch] = set()
        self.inboxes_to_write: set[Pool] = set()
        self.unrecorded: dict[Journal, list[Record]] = {}  # What has been read, but is not in the ledger yet.
        self.write_error: tuple[float, str] | None = None  # Since when the run directory cannot be written, and why.

        self.endings = Endings(self.calls, self.jobs, self.batches, self.to_write)
        self._has_changed = True

    @property
    def has_changed(self) -> bool:
        """Whether anything has happened since the last snapshot."""
        return self._has_changed or bool(self.jobs.changed)

    @property
    def policy(self) -> Policy:
        return self.settings[-1].policy

    @property
    def done(self) -> bool:
        return not self.calls.outcomes.pending

    @property
    def has_submit_limit(self) -> bool:
        """Whether any of the run's queues has refused it jobs for lack of room."""
        return any(limit.known for limit in self.submit_limits.values())

    def known_limits(self, pool: Pool) -> Limits:
        """There are none until this process has asked Slurm."""
        return self.limits.get(question_for(pool.resources), Limits())

    def stops_on_error(self, batch: Batch) -> bool:
        return self.settings[self.settings_to_resubmit(batch)].policy.stop_on_error

    def settings_to_resubmit(self, batch: Batch) -> int:
        """A map's calls share the latest function and options. An executor's calls each keep their own."""
        return batch.request.settings if self.manifest["executor"] else len(self.settings) - 1

    def ended_jobs_to_read(self) -> set[TrackedJob]:
        """The jobs whose journals may still have news, although the ledger has their end."""
        if self.calls.outcomes.all_returned:
            return set()
        ended = {job for job in self.jobs.to_judge if job.ended and (job.status.restarts or not job.closed())}
        return ended | {journal.job for journal in self.endings.lost}  # A later start may have stored a result again.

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
            stops=self.calls.stops.copy(),
            jobs=self.jobs.snapshot(),
            live=tuple(self.jobs.live),
            batches=tuple(self._requests),
            active=self.calls.snapshot_of_active(),
            open_pool=PoolSnapshot.of(self.open_pools[-1]) if self.open_pools else None,
            is_submitting=bool(self.unconfirmed),
            needs=self.needs,
            input_runs=self.input_runs,
            input_jobs=self.input_jobs,
            input_owners=self.input_owners,
            copied_classes=self.class_files,
            generations=tuple(self._generation_of),
            node_without_sbatch=self.node_without_sbatch,
            job_warning=self.job_warning,
            journals_closed=self._journals_closed,
            first_submitted=self.first_submitted,
            refusal=self.refusal,
        )

    def apply(self, entry: Iterable[Event]) -> None:
        """Take in the events of one entry of the ledger."""
        self._has_changed = True
        for event in entry:
            match event:
                case events.Configured(settings):
                    self.generation += 1
                    self.first_failure = self.first_submitted = self.refusal = None
                    self.submit_limits.clear()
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
                    self._open_batch(self.batches[batch], calls, slices)
                case events.Submitted():
                    self._add_submission(event)
                case events.Accepted():
                    self._add_jobs(event)
                case events.Withdrawn(submission):
                    if (withdrawn := self.unconfirmed.pop(submission)).batch:
                        self.calls.unsend(withdrawn.batch, withdrawn.request.calls)
                case events.Throttled(submission, throttle):
                    self.submissions[submission].throttle = throttle
                case events.Measured(function, code, sizes):
                    self.figures.describe(function, code, sizes)
                case events.Updated(changes):
                    self._update(changes)
                case events.Changed(id, jobs, resources, updates):
                    changed = self.submissions[id]
                    changed.resources, changed.figures_then = resources, self.figures.counts()
                    changed.change_reply = None
                    self.jobs.change(jobs, resources, is_up_to_date=updates == self.updates)
                case events.Recalled(id, starts):
                    self.submissions[id].change_reply = None
                    self.jobs.recall(starts)
                case events.Dismissed(jobs):
                    self.jobs.dismiss(jobs)
                case events.Retired(jobs):
                    for retired in map(self.jobs.__getitem__, jobs):
                        retired.retired = True
                        self._tell_workers(retired.submission.pool, inbox.RETIRE, retired.id)
                case events.PoolClosed(pool):
                    self.pools[pool].is_open = self.pools[pool].awaits_held_calls = False
                    self.open_pools = [each for each in self.open_pools if each.is_open]
                    self._tell_workers(self.pools[pool], inbox.END)
                case events.PassedOn(jobs):
                    self.jobs.pass_on(jobs)
                case events.Adopted(submission, script, busy):
                    self.submissions[submission].adopt(script, busy)
                case events.Ended():
                    if self.jobs[event.job].ended is None:
                        self.bad_nodes.note_end(self.jobs[event.job], event)
                    self.jobs.end(self.jobs[event.job], event)
                    self._note_cut_short(self.jobs[event.job], event.blamed)
                    self.figures.note_job(self.jobs[event.job], self.calls.outcomes)
                case events.Confirmed(job, name):
                    self._confirm(self.jobs[job].submission.journals[name])
                case events.Requeued(job):
                    self.jobs.requeue(self.jobs[job])
                    self.endings.take_back_failure(self.jobs[job])
                case events.Failed(batch, calls, failure):
                    self._fail(self.batches[batch], calls, failure)
                case events.Recorded(job, name, recorded):
                    self._take_recorded(self.jobs[job].submission, name, recorded)
                case events.Lost():
                    self.endings.lose(event)
                case events.Reused(origin, _, reports):
                    self.endings.take_copies(event)
                    self.reused_reports += reports
                    self.class_files = self.class_files | dict.fromkeys(origin.class_files, origin.python_version)
                case events.Needs(needs):
                    self.needs += tuple(needs)
                    self.input_runs = {need.run: need.run for need in needs} | self.input_runs
                case events.Linked(runs, input_jobs, input_owners):
                    self.input_owners |= input_owners
                    self.input_runs = self.input_runs | runs
                    self.input_jobs = list(dict.fromkeys([*self.input_jobs, *((id, on) for id, on in input_jobs)]))
                case events.ClassesCopied(files):
                    self.class_files = self.class_files | files

    def observe(self, observation: observations.Observation, now: float) -> None:
        """Take in something that this process has seen, at this time on its monotonic clock."""
        match observation:
            case observations.JobSeen(job, status):
                self.jobs.see(job, status, now)
                if status.reason in _ONLY_FOR_NODES and not self.manifest["executor"]:
                    self._note_conditions_met(job)
            case observations.JournalFound(submission, name):
                self._add_journal(submission, name)
            case observations.RecordsRead(journal, read):
                new = self._take_records(journal, read)
                if new and journal.job.submission.request.is_recorded:
                    self.unrecorded.setdefault(journal, []).extend(new)
            case observations.JournalsRead():
                self.endings.lost.clear()
                self.jobs.review(now)
            case observations.Reopened() if not self.calls.outcomes.all_returned:
                self.endings.look_again_for_lost_results()
                self.jobs.to_judge.update(job for job in self.jobs.values() if job.ended)
            case observations.LogRead(job, tail):
                job.log_read, job.log_tail = True, tail
            case observations.SlicesFenced(batch, holders):
                batch.fenced |= holders
                for first, holder in (item for item in holders.items() if item[1]):
                    self.jobs.note_fenced(batch, first, holder)
            case observations.SbatchReplied(id, reply) if id in self.unconfirmed:
                self._take_reply(self.unconfirmed[id], reply, now)
            case observations.LimitsRead(question, limits):
                self.limits[question] = limits
            case observations.HistoryRead(history):
                self.figures.take_history(history)
            case observations.ChangeReplied(change, answer):
                self.jobs.take_answer(change, answer, is_latest=change.updates == self.updates)
            case observations.StartsClaimed(holders):
                for job, holder in holders.items():
                    self.jobs.note_start_claim(job, holder)
            case observations.HistoryWritten():
                self.figures.saved = self.figures.changes
            case observations.WritesTried(error):
                self.write_error = (self.write_error[0] if self.write_error else now, error) if error else None
            case observations.Done(actions.WriteBatches(batches, pools)):
                self.to_write.difference_update(batches)
                self.inboxes_to_write.difference_update(pools)
                for pool in pools:
                    pool.inbox_written = len(pool.inbox or ())
            case observations.Done(action):
                actions.note_done(action, now)
                for job in action.jobs if isinstance(action, actions.CancelJobs) else ():
                    self.jobs.note_change(job)

    # Batches and submissions

    def _add_settings(self, settings: Settings, *, same_pools: bool = False) -> None:
        self._pools_of.append(self._pools_of[-1] if same_pools else len(self.settings))
        self.settings.append(settings)
        self._generation_of.append(self.generation)

    def pool_for(self, settings: int, resources: object) -> Pool | None:
        return self._pool_for.get(self._pool_key(settings, resources))

    def _pool_key(self, settings: int, resources: object) -> tuple[int, str]:
        return self._pools_of[settings], json.dumps(resources, sort_keys=True)

    def _update(self, changes: Layer) -> None:
        self.updates += 1
        self._pool_for.clear()
        for pool in self.pools:
            pool.resources, pool.defaults = merge(pool.resources, changes), {}
            self._pool_for[self._pool_key(pool.settings_number, pool.resources)] = pool
        for batch in self.batches:
            batch.request = self._requests[batch.id] = replace(batch.request, resources=batch.pool.resources)
        self.calls.note_new_resources()
        self.submit_limits.clear()
        self.jobs.outdated.update(self.jobs.live.values())

    def _add_batch(self, event: events.Requested) -> None:
        if event.new_pool or (pool := self.pool_for(event.settings, event.resources)) is None:
            settings, generation = self.settings[event.settings], self._generation_of[event.settings]
            self.pools.append(pool := Pool(len(self.pools), event.settings, settings, generation, event.resources))
            self._pool_for[self._pool_key(event.settings, event.resources)] = pool
        self.batches.append(batch := Batch(len(self.batches), pool, event))
        self._requests.append(event)
        if self.manifest["executor"] and pool.policy.workers and not event.after:
            self._open_pool(pool)
        if (event.held or pool.is_open) and pool.inbox is None:
            pool.inbox = []
        if event.after and pool.generation > self.batches[event.after[0]].pool.generation:
            self.calls.resubmitted |= event.calls
            self.calls.stay_failed -= event.calls
        if event.replaces_code:
            self.endings.void_results(event.calls, batch)
        for option, had in event.exceeded.items():
            if any(had > self.batches[earlier].request.exceeded.get(option, 0) for earlier in event.after):
                self.figures.note_kills(event.calls, option, had)
        for earlier in event.after:
            self.calls.take(self.batches[earlier], event.calls)
        self.calls.put(batch, event.calls)

    def _open_batch(self, batch: Batch, calls: Ranges, slices: list[int]) -> None:
        self.calls.open(batch, calls, slices)
        batch.pool.awaits_held_calls = batch.pool.expects_more()
        self.to_write.add(batch)
        if batch.pool.inbox:
            self.inboxes_to_write.add(batch.pool)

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
        resources = without_auto(pool.resources) if event.resources is None else event.resources
        self.unconfirmed[id] = Submission(
            id,
            event,
            pool,
            batch,
            self._next_job,
            event.throttle,
            event.throttle,
            resources,
            self.figures.counts(),
            self.updates,
        )
        self.submissions.append(self.unconfirmed[id])
        self._next_job += len(event.tasks)
        if batch:
            self.calls.send(batch, event.calls)

    def _take_reply(self, submission: Submission, reply: SbatchReply, now: float) -> None:
        submission.reply = reply
        limit = self.submit_limits[submission.pool.queue]
        queued = self.jobs.count_in(submission.pool.queue)
        total = queued + len(submission.request.tasks)
        has_other_workers = not submission.batch and bool(submission.pool.live)
        if reply.array:
            limit.accepted(total)
        elif reply.refusal and (reply.refusal in (Refusal.FULL, Refusal.CLOSED) or has_other_workers):
            limit.refused(queued, total, now)

    def _add_jobs(self, event: events.Accepted) -> None:
        submission = self.unconfirmed.pop(event.submission)
        request = submission.request
        self.jobs.add_array(submission, event)
        if submission.updates < self.updates:
            self.jobs.outdated.update(submission.jobs.values())
        for job in submission.jobs.values():
            if job.call is not None:
                self.calls.note_attempt(job.call, job)
        if self.first_submitted is None and submission.pool.generation == self.generation:
            self.first_submitted = request.time
        if batch := submission.batch:  # Some of its calls may have been cancelled while sbatch ran.
            self.endings.dismiss_jobs_of(batch, request.calls & batch.skips)

    # Journals

    def _add_journal(self, submission: Submission, name: str) -> None:
        if name not in submission.journals and (journal := records.new_journal(submission, name)):
            submission.journals[name] = journal
            journal.job.journals.append(journal)
            self.jobs.note_change(journal.job)
            self._note_conditions_met(journal.job)

    def _note_conditions_met(self, job: TrackedJob) -> None:
        self.conditions_met.update((name, job.resources.get(name)) for name in START_CONDITIONS)

    def _take_recorded(self, submission: Submission, name: str, recorded: list[Record]) -> None:
        self._add_journal(submission, name)
        journal = submission.journals[name]
        self._take_records(journal, recorded)
        if rest := [record for record in self.unrecorded.pop(journal, ()) if record.stop > recorded[-1].stop]:
            self.unrecorded[journal] = rest

    def _take_records(self, journal: Journal, read: list[Record]) -> list[Record]:
        """Give those that were new. Values may be seen again, in the ledger or after they were lost."""
        new = []
        for record in read:
            note = json.loads(record.note) if record.note else {}
            if record.stop > journal.offset:
                if not records.follow(journal, record, note, self.batches):
                    break
                new.append(record)
                if record.kind == REPORTING:
                    self.jobs.reporting.append((journal, note.get("name", "")))
                elif record.kind == WARNING:
                    self.job_warning = note["words"]
                self._journals_closed += journal.closed
                if "lacks_sbatch" in note:
                    self.node_without_sbatch = journal.node
            elif not (journal in self.endings.lost and record.kind == VALUE):
                continue
            match records.outcome_of(journal, record, note):
                case Returned() as returned:
                    self.figures.forget_guesses(returned.calls)
                    self.endings.take_result(returned)
                case Raised() as raised:
                    self._raise(record.first, raised, note["types"])
                case Stop() as stop if journal.batch:
                    self.calls.note_stop(journal.batch, record.first, journal.job, stop)
        self.jobs.note_change(journal.job)
        self.figures.note_job(journal.job, self.calls.outcomes)
        return new

    # Outcomes

    def _raise(self, index: int, raised: Raised, types: list[str]) -> None:
        batch, submission = self.batches[raised.batch], self.jobs[raised.job].submission
        # If the ledger never has an exception, nothing says whether it came before the last resubmission.
        is_new = submission.request.is_recorded or batch.pool.generation == self.generation
        if self.endings.take_exception(index, raised, types) and is_new:
            self._note_failure(batch, index)

    def _note_cut_short(self, job: TrackedJob, blamed: int | None) -> None:
        """A worker is an attempt at each call that it was in when it ended, or was requeued."""
        calls = [index for each in job.journals for index in (*each.current_calls(), *(c for _, c in each.continued))]
        for index in () if job.call is not None else calls if blamed is None else [*calls, blamed]:
            self.calls.note_attempt(index, job)

    def _confirm(self, journal: Journal) -> None:
        assert journal.interruption
        index, raised, types, _ = journal.interruption
        journal.calls_run += 1
        journal.seconds += raised.seconds
        journal.job.submission.pool.false_alarms += 1
        self.jobs.note_change(journal.job)
        self._raise(index, raised, types)

    def _fail(self, batch: Batch, calls: Ranges, failure: Failure) -> None:
        calls = self.endings.fail(batch, calls, failure)
        if lacking(failure.cause):  # What could not be had says nothing about the others.
            self.figures.forget_guesses(calls)
        if failure.cause is Cause.REFUSED and not batch.request.reason and batch.pool.generation == self.generation:
            self.refusal = failure
        if calls and failure.cause is not Cause.CANCELLED:
            self._note_failure(batch, calls.edges[0])

    def _note_failure(self, batch: Batch, index: int) -> None:
        if self.first_failure is None and self.stops_on_error(batch):
            self.first_failure = index
