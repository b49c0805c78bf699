"""A run's state at one moment. It never changes, so any thread may read it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

from slurmfun._core.run import summary
from slurmfun._core.run.diagnosis import ran_out_of_memory
from slurmfun._core.run.job_snapshot import CurrentCall, JobSnapshot
from slurmfun._core.run.job_warnings import memory_warning, sbatch_warning
from slurmfun._core.run.model import Batch, Pool
from slurmfun._core.run.outcomes import Aborted, Outcome, Outcomes, Returned, State, Stop
from slurmfun._format.events import Failure, Held, Requested
from slurmfun._format.layout import RELATIVE, Manifest
from slurmfun._format.owners import Owner
from slurmfun._format.ranges import Ranges
from slurmfun._format.settings import Settings
from slurmfun._format.stage_inputs import Need
from slurmfun._log import plural
from slurmfun._options import Resources

_MOST_AWAITED = 3
_MOST_REASONS = 3


class PoolSnapshot(NamedTuple):
    id: int
    settings: Settings
    resources: Resources

    @classmethod
    def of(cls, pool: Pool) -> PoolSnapshot:
        return cls(pool.id, pool.settings, pool.resources)


class BatchSnapshot(NamedTuple):
    id: int
    request: Requested
    pool: PoolSnapshot
    opened: bool
    pending: Ranges
    to_retry: Ranges

    @classmethod
    def of(cls, batch: Batch) -> BatchSnapshot:
        pending, to_retry = Ranges(batch.pending.edges), Ranges(batch.to_retry.edges)
        return cls(batch.id, batch.request, PoolSnapshot.of(batch.pool), batch.opened, pending, to_retry)


@dataclass(frozen=True, eq=False)
class Snapshot:
    manifest: Manifest
    settings: tuple[Settings, ...]  # The last is the latest.
    generation: int
    closed: bool
    outcomes: Outcomes
    endings: tuple[range, ...]  # The calls in the order in which they were seen to end.
    attempts: Mapping[int, tuple[int, ...]]
    stops: Mapping[tuple[int, int], Stop]  # By batch and call.
    jobs: Mapping[int, JobSnapshot]
    live: tuple[int, ...]  # The jobs whose end is not in the ledger.
    batches: tuple[Requested, ...]
    active: Mapping[int, BatchSnapshot]  # The batches with calls that have not ended.
    open_pool: PoolSnapshot | None  # The one to which an executor is adding calls for its warm workers.
    is_submitting: bool  # Whether it is unknown yet if some run of sbatch has made an array.
    needs: tuple[Need, ...]
    input_runs: Mapping[str, str]
    input_jobs: Sequence[tuple[str, str]]
    input_owners: Mapping[str, Owner]
    copied_classes: Mapping[str, str]
    generations: tuple[int, ...]  # For each of the settings.
    node_without_sbatch: str
    job_warning: str
    journals_closed: int
    first_submitted: float | None
    refusal: Failure | None

    @property
    def id(self) -> str:
        return self.manifest["id"]

    @property
    def resources(self) -> Resources:
        """Those of the latest batch."""
        return self.batches[-1].resources if self.batches else {}

    @property
    def size(self) -> int:
        return self.outcomes.size

    @property
    def done(self) -> bool:
        return not self.outcomes.pending

    @property
    def final(self) -> bool:
        """Whether no process can add to the run or resubmit any of it."""
        return self.closed and self.outcomes.all_returned

    @cached_property
    def failed(self) -> Ranges:
        """The calls that have ended without a result."""
        failed = Ranges()
        for calls, _ in self.outcomes.failures():
            failed.add(calls.start, calls.stop)
        return failed

    @cached_property
    def resubmitted(self) -> Ranges:
        """The calls that a resubmission has under way. Another one with changes may take them back."""
        calls = Ranges()
        for batch in self.active.values():
            if batch.request.after and self.generations[batch.request.settings]:
                calls |= batch.pending | batch.to_retry
        return calls

    def held_for(self, reason: Held) -> list[BatchSnapshot]:
        return [batch for batch in self.active.values() if batch.request.held is reason]

    @cached_property
    def held(self) -> int:
        """How many calls wait for a result from the cache."""
        return sum(len(batch.pending) for batch in self.held_for(Held.CACHE))

    @cached_property
    def awaiting_inputs(self) -> Ranges:
        calls = Ranges()
        for batch in self.held_for(Held.INPUTS):
            calls |= batch.pending
        return calls

    @cached_property
    def live_jobs(self) -> list[JobSnapshot]:
        return [self.jobs[number] for number in self.live]

    @cached_property
    def counts(self) -> dict[State, int]:
        counts, running = self.outcomes.counts, len(self.running)
        ended = {state: counts[state] for state in (State.finished, State.failed, State.cancelled)}
        return {State.queued: counts[State.queued] - running, State.running: running, **ended}

    @cached_property
    def waiting(self) -> tuple[Counter[str], datetime | None]:
        return summary.waiting(job.status for job in self.live_jobs if not job.started)

    def id_of_input(self, name: str) -> str:
        return self.input_runs.get(name, name).rpartition("/")[2]

    def awaited(self, index: int | None, finished: Container[str]) -> list[str]:
        """In words, the first few things that this call, or any, needs. Only calls that wait for inputs count."""
        calls = self.awaiting_inputs if index is None else self.awaiting_inputs.within(index, index + 1)
        words = {f"job {id}": None for id, _ in self.input_jobs if calls}
        for need in self.needs if calls else ():
            if len(words) > _MOST_AWAITED:
                return [*list(words)[:_MOST_AWAITED], "and more"]
            if need.run not in finished and calls.within(need.start, need.stop):
                call = None if index is None else need.call_for(index)
                words[f"{'' if call is None else f'call {call} of '}run {self.id_of_input(need.run)}"] = None
        return list(words)

    def pickled_by(self, outcome: Outcome) -> str:
        """A job's Python has the same minor version as the one that stored its function."""
        if isinstance(outcome, Returned) and outcome.origin:
            return outcome.origin.python_version
        return self.settings[self.batches[outcome.batch].settings].program.function.python_version

    def maker_of(self, outcome: Outcome | None) -> tuple[str, int]:
        """The run that computed a result, and how often that run had been resubmitted by then."""
        assert isinstance(outcome, Returned)
        if outcome.origin:
            return outcome.origin.run, outcome.origin.generation
        return self.id, self.generations[self.batches[outcome.batch].settings]

    @cached_property
    def class_files(self) -> dict[str, str]:
        """The paths of the files with the classes that its values may name, and the Python that pickled each."""
        functions = (each.program.function for each in self.settings)
        return {RELATIVE.classes(each.folder): each.python_version for each in functions if each.classes} | dict(
            self.copied_classes
        )

    @cached_property
    def kept_despite_memory(self) -> list[JobSnapshot]:
        return [job for job in self.jobs.values() if self.is_kept_despite_memory(job)]

    def is_kept_despite_memory(self, job: JobSnapshot) -> bool:
        """Whether a job has stored results although Slurm says that it ran out of memory."""
        if not ran_out_of_memory(job.status):
            return False
        if job.call is None:
            return job.closed and job.calls_run > 0 and not job.interrupted
        return isinstance(outcome := self.outcomes[job.call], Returned) and outcome.job == job.number

    def warnings(self) -> list[str]:
        """What is said wherever the run is shown."""
        memory = self.kept_despite_memory and memory_warning(self.kept_despite_memory)
        sbatch = self.node_without_sbatch and not self.done and sbatch_warning(self.node_without_sbatch)
        return [each for each in (memory, sbatch, self.job_warning) if each]

    def why_run_again(self) -> str:
        """In one line, how many calls could not reuse the results that earlier runs have of them, and why."""
        misses = [each.miss for each in self.batches if each.miss]
        if not misses:
            return ""
        count, reasons = sum(count for count, _ in misses), list(dict.fromkeys(r for _, its in misses for r in its))
        more = [f"and {plural(len(reasons) - _MOST_REASONS, 'more change')}"] if len(reasons) > _MOST_REASONS else []
        which = "nothing reused" if count >= self.size else f"{count:,} of {self.size:,} run again"
        return f"{which}: {'; '.join([*reasons[:_MOST_REASONS], *more])}"

    def endings_since(self, earlier: Snapshot | None) -> tuple[range, ...]:
        """The calls that have ended since then. If the state has been built afresh, these are all that have ended."""
        known = earlier.endings if earlier else ()
        continues = 0 < len(known) <= len(self.endings) and self.endings[len(known) - 1] is known[-1]
        return self.endings[len(known) :] if continues else self.endings

    def call_state(self, index: int) -> State:
        if outcome := self.outcomes[index]:
            return outcome.state
        return State.running if index in self.running else State.queued

    def is_cached(self, index: int) -> bool:
        return isinstance(outcome := self.outcomes[index], Returned) and outcome.job is None

    @cached_property
    def reused(self) -> list[tuple[range, Returned]]:
        spans = self.outcomes.spans(range(self.size)) if self.manifest["cache"] else ()
        return [(calls, outcome) for calls, outcome in spans if isinstance(outcome, Returned) and outcome.origin]

    def jobs_of(self, index: int) -> list[JobSnapshot]:
        """The jobs that have carried a call, oldest first."""
        numbers, outcome = list(self.attempts.get(index, ())), self.outcomes[index]
        if outcome is None:
            numbers += [self.running[index]] if index in self.running else []
        elif outcome.job is not None:
            numbers += [outcome.job] if isinstance(outcome, Returned) else []
        if isinstance(outcome, Aborted) and (outcome.batch, index) in self._stopped_in:
            numbers.append(self._stopped_in[outcome.batch, index])
        return [self.jobs[number] for number in reversed(dict.fromkeys(reversed(numbers)))]

    def carried(self, calls: range) -> list[int]:
        """Those of these aborted calls that a job has carried."""
        return sorted(
            {index for index in (*self.attempts, *(index for _, index in self._stopped_in)) if index in calls}
        )

    @cached_property
    def running(self) -> dict[int, int]:
        """The job of each running call. A call whose own job is over counts, since its verdict is moments away."""
        running = {}
        for job in self.live_jobs:
            if job.call is None or job.batch is None:
                calls = () if job.status.over else job.current_calls
            else:
                calls = () if job.state is State.queued else (CurrentCall(job.batch, job.call, None),)
            for batch, index, *_ in calls:
                if batch in self.active and index in self.active[batch].pending:  # Otherwise it has ended or moved on.
                    running[index] = job.number
        return running

    @cached_property
    def _stopped_in(self) -> dict[tuple[int, int], int]:
        workers = (job for job in self.jobs.values() if job.call is None)
        return {(call.batch, call.index): job.number for job in workers for call in job.current_calls}
