"""Sites limit the number of files, so the small ones of a run that has ended are folded into an archive.

This chooses the moment and the files. `_site/folding.py` moves them, and `_format/archive.py` finds them again.
"""

import contextlib

from slurmfun._core.run.model import TrackedJob
from slurmfun._core.run.state import RunState
from slurmfun._format import claims, upgrades
from slurmfun._format.layout import RELATIVE
from slurmfun._run.replica import Replica
from slurmfun._site import folding

_FEWEST_FILES = 32  # A run with fewer is left as it is.
_FILES_PER_JOB = 4  # It has two claims, a journal and a log.
_MOST_LIVE_JOBS = 8  # The logs of jobs that Slurm has not yet reported as ended have to stay.


class Folding:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._folded_at: tuple[int, int] | None = None  # How many batches and live jobs the run had then.

    def awaits_jobs(self) -> bool:
        """Whether the run will be folded as soon as its last jobs have left."""
        return self._is_wanted() and not _jobs_have_left(self._replica.state)

    def is_near(self) -> bool:
        """Whether it will be folded as soon as the ledger has all that has been read."""
        return self._is_wanted() and _jobs_have_left(self._replica.state) and not self._replica.state.write_error

    def is_due(self) -> bool:
        return self.is_near() and not (self._replica.is_ahead or self._replica.state.unrecorded)

    async def fold(self) -> None:
        """Make one archive. If that is not enough, folding is still due afterwards.

        A run that cannot be folded, on a full disk for one, only keeps its files. The next driver tries again.
        """
        state, directory = self._replica.state, self._replica.directory
        moment = _moment(state)
        journals = [each for job in state.jobs.values() for each in job.journals if each.closed]
        paths = [*map(RELATIVE.entry, range(self._replica.entries)), *_read_by_jobs(state)]
        paths += [each.path for each in journals]
        reporting = [(journal, name) for journal, name in state.jobs.reporting if journal.closed]
        paths += [RELATIVE.reports(_start(each.job, each.restart) + name) for each, name in reporting]
        ended = [job for job in state.jobs.values() if job.ended and job.status.over and job.closed()]
        checkpointing = [job for job in ended if job.submission.pool.policy.checkpoint]
        signals = [RELATIVE.signals(_start(job, each.restart)) for job in checkpointing for each in job.journals]
        folders = [RELATIVE.inputs, *(RELATIVE.claims(batch.id) for batch in state.batches)]
        with contextlib.suppress(OSError):
            await directory.link.call(folding.remove_unneeded, directory.root, [job.log for job in ended], signals)
            if await directory.link.call(folding.fold, directory.root, paths, folders):
                return
        self._folded_at = moment

    def _is_wanted(self) -> bool:
        state = self._replica.state
        if not (state.done and state.closed) or self._folded_at == _moment(state):
            return False
        if upgrades.may_have_old_workers(state.manifest):
            return False
        slices = sum(len(batch.slices) for batch in state.batches)
        return self._replica.entries + slices + _FILES_PER_JOB * len(state.jobs) >= _FEWEST_FILES


def _read_by_jobs(state: RunState) -> list[str]:
    """The latest batch script is not among them, since people look at it."""
    ids = [submission.id for submission in state.submissions]
    paths = [*map(RELATIVE.assignment, ids), *map(RELATIVE.submission_claim, ids), *map(RELATIVE.script, ids[:-1])]
    for job in state.jobs.values():
        restarts = range(max([job.status.restarts, *(each.restart for each in job.journals)]) + 1)
        paths += [RELATIVE.start_claim(job.submission.id, _start(job, restart)) for restart in restarts]
    return [*paths, *(RELATIVE.batch(batch.pool.id, batch.id) for batch in state.batches)]


def _jobs_have_left(state: RunState) -> bool:
    """Those that Slurm still shows must have written their last record, so that they will claim nothing more."""
    live = state.jobs.live.values()
    return not state.unconfirmed and len(live) <= _MOST_LIVE_JOBS and all(job.closed() for job in live)


def _moment(state: RunState) -> tuple[int, int]:
    return len(state.batches), len(state.jobs.live)


def _start(job: TrackedJob, restart: int) -> str:
    return claims.start_name(job.id, restart)
