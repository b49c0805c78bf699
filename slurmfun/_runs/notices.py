"""What the user is told, through the log, while a run goes on."""

from __future__ import annotations

import contextlib
import json
import textwrap
from collections.abc import Sequence

from slurmfun._core.diagnosis import ran_out_of_memory
from slurmfun._core.model import Answer, JobState, Raised, Verdict
from slurmfun._core.state import FINISHED, PENDING
from slurmfun._errors import SlurmfunError
from slurmfun._format import journal
from slurmfun._format.events import Accepted, Cause, Event, Requested, Withdrawn
from slurmfun._format.status import JobStatus
from slurmfun._jobs.scheduler import Refusal
from slurmfun._jobs.slurm.replies import outlook
from slurmfun._log import logger, plural
from slurmfun._runs.view import View

FAILURES_IN_FULL = 10


def quote_log(path: str, tail: str) -> str:
    lines = f", which ends:\n{textwrap.indent(tail.rstrip(), '  | ', lambda _: True)}" if tail.strip() else ""
    return f"Its log is {path}{lines}"


def warn_if_stuck(owner: str, job: str, status: JobStatus, warned: set[str]) -> None:
    if status.reason not in warned and not status.over and (words := outlook(status.reason)):
        warned.add(status.reason)
        logger.warning("%sjob %s %s: %s", owner, job, words, status.reason)


class Notices:
    def __init__(self, view: View) -> None:
        self.quiet = False  # With progress=False, only warnings and errors.
        self.disk_error: OSError | None = None
        self._view = view
        self._run = f"run {view.state.manifest['id']}: "
        self._endings_seen = self._failures = 0
        self._warned: set[str] = set()
        self._was_done = False

    def pass_over_the_past(self) -> None:
        self._endings_seen, self._was_done = len(self._view.state.endings), self._view.state.done

    def decided(self, events: Sequence[Event]) -> None:
        state = self._view.state
        for event in events:
            if isinstance(event, Accepted) and not self.quiet:
                jobs = plural(state.submissions[event.submission].request.tasks, "job")
                logger.info("%ssubmitted %s as %s", self._run, jobs, event.array)
            elif isinstance(event, Withdrawn) and state.active:
                self._warn_if_closed(state.submissions[event.submission].answer)
            elif isinstance(event, Requested) and event.reason:
                logger.warning(
                    "%s%s will run again after: %s",
                    self._run,
                    _calls(list(event.calls.first(6))),
                    event.reason,
                )

    def _warn_if_closed(self, answer: Answer | None) -> None:
        if answer and answer.refusal and answer.refusal.kind is Refusal.CLOSED and "closed" not in self._warned:
            self._warned.add("closed")
            logger.warning("%sits other jobs go out once the partition opens again: %s", self._run, answer.refusal)

    def cannot_record(self, error: OSError) -> None:
        if self.disk_error is None:
            logger.warning("%scannot write to its directory, so nothing more can be submitted: %s", self._run, error)
        self.disk_error = error

    async def tell(self, changed: list[JobState]) -> None:
        state = self._view.state
        for job in changed:
            warn_if_stuck(self._run, job.id, job.status, self._warned)
            succeeded = job.closed() if job.call is None else state.status[job.call] == FINISHED
            if succeeded and ran_out_of_memory(job.status) and job.id not in self._warned:
                self._warned.add(job.id)
                logger.warning(
                    "%sjob %s returned its result, which is kept, but Slurm says that it ran out of memory: "
                    "a process that it started may have been killed",
                    *(self._run, job.id),
                )
        endings, self._endings_seen = state.endings[self._endings_seen :], len(state.endings)
        for calls in endings:
            await self._tell_failure(calls)
        if state.done and not self._was_done:
            self._failures = 0
            if not self.quiet:
                logger.info(
                    "%s%s of %s finished",
                    self._run,
                    f"{state.counts[FINISHED]:,}",
                    plural(len(state.status), "call"),
                )
        self._was_done = not state.counts[PENDING]

    async def _tell_failure(self, calls: range) -> None:
        view, outcome = self._view, self._view.state.outcome(calls.start)
        if not isinstance(outcome, Raised | Verdict):
            return
        if isinstance(outcome, Verdict) and outcome.fault.cause is Cause.CANCELLED:
            return
        self._failures += 1
        if self._failures > FAILURES_IN_FULL:
            if self._failures == FAILURES_IN_FULL + 1:
                logger.error("%smore calls have failed; run.failed has them all", self._run)
            return
        if isinstance(outcome, Raised):
            job: JobState | None = outcome.worker.job
            words, tail = f"job {outcome.worker.job.id} raised {outcome.type_name}: {outcome.text}", ""
            with contextlib.suppress(SlurmfunError, OSError):
                [data] = await view.read([(view.directory.journal(outcome.worker), outcome.start, outcome.stop)])
                for payload in journal.payloads(data):
                    tail = json.loads(bytes(payload).split(b"\n", 2)[1])["log_tail"]
        else:
            job = None if outcome.fault.job is None else view.state.jobs[outcome.fault.job]
            words, tail = outcome.fault.message, outcome.fault.log_tail
        log = f"\n{quote_log(view.directory.log(job), tail)}" if job else ""
        logger.error("%s%s failed: %s%s", self._run, _calls(list(calls[:6])), words, log)


def _calls(first_few: list[int]) -> str:
    listed = ", ".join(map(str, first_few[:5])) + (" and more" if len(first_few) > 5 else "")
    return f"call{'s' if len(first_few) > 1 else ''} {listed}"
