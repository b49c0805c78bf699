"""What the user is told, through the log, while a run goes on."""

import contextlib
import itertools
import json
from collections.abc import Iterable, Sequence

from slurmfun._core.run import choices
from slurmfun._core.run.diagnosis import job_on
from slurmfun._core.run.job_warnings import memory_warning, sbatch_warning, spare_cpus_hint
from slurmfun._core.run.model import Submission
from slurmfun._core.run.outcomes import Aborted, Raised, State
from slurmfun._core.run.snapshot import Snapshot
from slurmfun._core.run.state import RunState
from slurmfun._errors import SlurmfunError
from slurmfun._format import journal
from slurmfun._format.events import Accepted, Cause, Changed, Event, Requested, Withdrawn
from slurmfun._format.status import Refusal
from slurmfun._jobs.slurm.replies import stuck_warning
from slurmfun._log import FAILURES_IN_FULL, logger, plural, quote_log
from slurmfun._run.call_names import CallNames
from slurmfun._run.results.storage import Storage

_WAITS_FOR_NODES = ("Resources", "Priority", "QOSMaxJobsPerUserLimit", "AssocMaxJobsLimit", "QOSMaxNodePerUserLimit")
_UNUSED = (
    "job {} is waiting ({}), and allocation {}, which this process is in, is not being used. To run the calls there, "
    "map through slurmfun.Cluster.allocation()"
)


class Notices:
    def __init__(self, storage: Storage, names: CallNames, id: str, warned: dict[str, str]) -> None:
        """`warned` has each warning that many runs may have in common, with the run that has given it."""
        self._storage = storage
        self._names = names
        self._id = id
        self._told: Snapshot | None = None  # The user knows of all that had happened by then.
        self._prefix = f"run {id}: "
        self._quiet = False
        self._failures = 0
        self._has_looked_back = self._has_seen_cpus = False
        self._warned = warned
        self._kept_despite_memory: set[str] = set()
        self._sized: list[Submission] = []  # Those whose requests the user has yet to be told of.
        self._sizes_told = ""
        self._retries: list[Requested] = []  # Those that the user has yet to be told of.

    def set_quiet(self, quiet: bool) -> None:
        """With `progress=False` there are only warnings and errors."""
        self._quiet = quiet

    def inform(self, words: str) -> None:
        if not self._quiet:
            logger.info("%s%s", self._prefix, words)

    def pass_over(self, snapshot: Snapshot) -> None:
        self._told = snapshot

    def decided(self, state: RunState, events: Sequence[Event]) -> None:
        for event in events:
            if isinstance(event, Accepted | Changed):
                self._sized.append(state.submissions[event.submission])
            if isinstance(event, Accepted):
                jobs = plural(len(state.submissions[event.submission].jobs), "job")
                self.inform(f"submitted {jobs} as {event.array}")
            elif isinstance(event, Withdrawn) and not state.done:
                if (reply := state.submissions[event.submission].reply) and reply.refusal is Refusal.CLOSED:
                    self.warn_once("closed", f"its other jobs go out once the partition opens again: {reply.words}")
            elif isinstance(event, Requested) and event.reason:
                self._retries.append(event)

    def tell_sizes(self, state: RunState, now: float) -> None:
        """Arrays that go out one after another, or are changed together, share a line."""
        if not self._sized or state.unconfirmed:
            return
        (words, costs_more), self._sized = choices.describe(state, self._sized, now), []
        if words and words != self._sizes_told:
            self._sizes_told = words
            if costs_more:
                self._has_seen_cpus = True  # They come with the memory, so slots could not use them.
                logger.warning("%s%s", self._prefix, words)
            else:
                self.inform(words)

    async def tell(self, snapshot: Snapshot, changed_jobs: list[int], unused_allocation: str) -> None:
        """`unused_allocation` is the id of the job that this process is in, if its calls could run there."""
        while self._retries:
            calls, reason = (retry := self._retries.pop(0)).calls.first(6), retry.reason
            logger.warning(
                "%s%s will run again after: %s%s", self._prefix, _calls(calls), reason, await self._naming(calls)
            )
        changed = list(filter(None, map(snapshot.jobs.get, changed_jobs)))
        for job in changed:
            if words := stuck_warning(job.id, job.status):
                self.warn_once(job.status.reason, words)
            if unused_allocation and job.status.state == "PENDING" and job.status.reason in _WAITS_FOR_NODES:
                self.warn_once("allocation", _UNUSED.format(job.id, job.status.reason, unused_allocation))
        if not self._has_seen_cpus and (first := next((j for j in snapshot.jobs.values() if j.cpus_on_node), None)):
            self._has_seen_cpus = True
            if words := spare_cpus_hint(first, snapshot.settings[-1].policy):
                self.warn_once("cpus", words)
        # An earlier driver may have seen such a job end, but this process is about to use its results.
        suspects = changed if self._has_looked_back else snapshot.jobs.values()
        self._has_looked_back = True
        unreported = (job for job in suspects if job.id not in self._kept_despite_memory)
        if kept := list(filter(snapshot.is_kept_despite_memory, unreported)):
            self._kept_despite_memory.update(job.id for job in kept)
            logger.warning("%s%s", self._prefix, memory_warning(kept))
        if snapshot.node_without_sbatch and not snapshot.done:
            self.warn_once("sbatch", sbatch_warning(snapshot.node_without_sbatch))
        if snapshot.job_warning:
            self.warn_once(f"job {self._id}", snapshot.job_warning)
        earlier, self._told = self._told, snapshot
        for ended in snapshot.endings_since(earlier):
            outcome = snapshot.outcomes[ended.start]
            if isinstance(outcome, Raised | Aborted) and not (earlier and outcome == earlier.outcomes[ended.start]):
                await self._tell_failure(snapshot, ended, outcome)
        was_done = earlier.done and earlier.size == snapshot.size if earlier else not snapshot.size
        if snapshot.done and not was_done:
            self._failures = 0
            self.inform(f"{snapshot.counts[State.finished]:,} of {plural(snapshot.size, 'call')} finished")

    def warn_once(self, key: str, words: str) -> None:
        if key not in self._warned:
            self._warned[key] = self._id
            logger.warning("%s%s", self._prefix, words)

    async def _tell_failure(self, snapshot: Snapshot, calls: range, outcome: Raised | Aborted) -> None:
        if isinstance(outcome, Aborted) and outcome.failure.cause is Cause.CANCELLED:
            return
        self._failures += 1
        if self._failures > FAILURES_IN_FULL:
            if self._failures == FAILURES_IN_FULL + 1:
                logger.error("%smore calls have failed; run.failed has them all", self._prefix)
            return
        job = None if outcome.job is None else snapshot.jobs[outcome.job]
        if isinstance(outcome, Aborted):
            words, tail, need = outcome.failure.message, outcome.failure.log_tail, outcome.failure.need
            if need and need.step and len(calls) > 1:  # Each needs another call, and the message names only one.
                words = f"the inputs are missing. For call {need.start}, {words}"
        else:
            raised = ": ".join(filter(None, [outcome.type_name, outcome.text])) + (
                outcome.where and f" (at {outcome.where})"
            )
            words, tail = f"{job and job_on(job.id, job.status.nodes)} raised {raised}", ""
            with contextlib.suppress(SlurmfunError, OSError):
                [data] = await self._storage.read(outcome.locations)
                for payload in filter(None, journal.payloads(data or b"", calls)):
                    tail = json.loads(bytes(payload).split(b"\n", 2)[1])["log_tail"]
        log = f"\n{quote_log(self._storage.directory.root + job.log, tail)}" if job else ""
        logger.error("%s%s failed: %s%s%s", self._prefix, _calls(calls[:6]), words, await self._naming(calls), log)

    async def _naming(self, calls: Iterable[int]) -> str:
        """A line that names the first of these calls by its arguments."""
        names = await self._names.fetch(itertools.islice(calls, 1))
        return "".join(f"\nCall {index} is {name}." for index, name in names.items())


def _calls(first_few: Iterable[int]) -> str:
    names = list(map(str, first_few))
    return f"call{'s' if len(names) > 1 else ''} {', '.join(names[:5])}{' and more' if len(names) > 5 else ''}"
