"""Finding and reading the journals that may have news."""

import asyncio
import itertools
from collections.abc import Callable, Iterator

from slurmfun._core.run import records
from slurmfun._core.run.model import Journal, Submission, TrackedJob
from slurmfun._core.run.observations import JournalFound, JournalsRead, Observation, RecordsRead
from slurmfun._core.run.state import RunState
from slurmfun._format import journal as journal_file
from slurmfun._format import nfs
from slurmfun._format.events import Record
from slurmfun._run.directory import RunDirectory
from slurmfun._site import files

_JOURNALS_PER_REQUEST = 250


class JournalReader:
    def __init__(self, state: RunState, observe: Callable[[Observation], None]) -> None:
        self._state = state
        self._observe = observe
        self._listed: dict[Submission, int] = {}  # How many names each folder of journals had.
        self._folders: set[str] = set()  # Those that are known to exist.
        self._refreshed: set[Journal] = set()

    async def read(self, directory: RunDirectory, *, verify: bool, quick: bool = False) -> bool:
        """True if there is more to read. That is never so for a job that has stopped, which may be judged next.

        A `quick` read looks for new journals only where a job is known to lack one.
        """
        state = self._state
        ended = state.ended_jobs_to_read()
        submissions = [*{*state.jobs.live_submissions.values(), *(job.submission for job in ended)}]
        await self._list(directory, [each for each in submissions if not quick or _lacks_a_journal(each)])
        unjudged = [job for job in state.jobs.to_judge if not job.ended or job.claims or job.pending_in()]
        warm = (
            [] if quick else [job for pool in state.open_pools for job in pool.live.values() if not job.is_elsewhere()]
        )
        await self._find_unlisted(directory, [*unjudged, *warm])
        journals = [
            journal
            for submission in submissions
            for journal in submission.journals.values()
            if not journal.closed and (not journal.job.ended or journal.job in ended)
        ]
        # To judge a job by a cached view of its journal would blame the wrong call, and run stored ones again.
        stopped = [journal for journal in journals if _has_stopped(journal) and journal not in self._refreshed]
        await directory.link.each(nfs.refresh, [(directory.root + journal.path,) for journal in stopped])
        self._refreshed.update(stopped)
        lost = state.endings.lost.copy()
        while lost:
            lost = await self._scan(directory, lost, verify=True)
        behind = {journal: journal.offset for journal in journals}
        while behind := await self._scan(directory, behind, verify=verify):
            if verify and not any(map(_has_stopped, behind)):
                break
        self._observe(JournalsRead())
        return bool(behind)

    async def _list(self, directory: RunDirectory, submissions: list[Submission]) -> None:
        """An array has no folder until a job of it starts, so one listing serves all those that are pending."""
        layout, pending = directory.layout, {each for each in submissions if str(each.id) not in self._folders}
        started = [each for each in submissions if each not in pending]
        calls = [(layout.journals(each.id), self._listed.get(each, 0)) for each in started]
        calls += [(layout.all_journals, -1)] if pending else []
        listings = await directory.link.each(files.listing, calls)
        self._folders.update((listings.pop() or ()) if pending else ())
        for submission, names in zip(started, listings, strict=True):
            if names:
                self._listed[submission] = len(names)
                for name in sorted(names - submission.journals.keys()):
                    self._observe(JournalFound(submission, name))
        self._folders.update(str(each.id) for each in pending if each.journals)  # The listing may be stale.
        if new := [each for each in pending if str(each.id) in self._folders]:
            await self._list(directory, new)

    async def _find_unlisted(self, directory: RunDirectory, jobs: list[TrackedJob]) -> None:
        """NFS may serve a listing that is a minute old, and no job must be judged without its records."""
        expected = [(job.submission, name) for job in jobs for name in _missing_names(job)]
        paths = [(f"{directory.layout.journals(submission.id)}/{name}",) for submission, name in expected]
        for (submission, name), exists in zip(expected, await directory.link.each(files.exists, paths), strict=True):
            if exists:
                self._observe(JournalFound(submission, name))

    async def _scan(self, directory: RunDirectory, offsets: dict[Journal, int], *, verify: bool) -> dict[Journal, int]:
        """Read these journals from these offsets. Gives the same for those that have more than one read's worth."""
        found: list[tuple[Journal, list[Record], bool]] = []
        journals = list(offsets)
        for start in range(0, len(journals), _JOURNALS_PER_REQUEST):
            group = journals[start : start + _JOURNALS_PER_REQUEST]
            calls = [(directory.root + journal.path, offsets[journal], verify) for journal in group]
            for journal, scanned in zip(group, await directory.link.each(journal_file.scan, calls), strict=True):
                if scanned and scanned[0]:
                    found.append((journal, list(map(Record._make, scanned[0])), scanned[1]))
        if any(journal.rank for journal, _, _ in found):
            found.sort(key=lambda item: records.when_raised(item[1]))
        for number, (journal, read, _) in enumerate(found, 1):
            self._observe(RecordsRead(journal, read))
            if number % _JOURNALS_PER_REQUEST == 0:
                await asyncio.sleep(0)
        return {journal: read[-1].stop for journal, read, more in found if more and journal.offset >= read[-1].stop}


def _has_stopped(journal: Journal) -> bool:
    return journal.job.status.over or journal.restart < journal.job.status.restarts


def _lacks_a_journal(submission: Submission) -> bool:
    return any(not job.last_start() and not job.ended for job in submission.jobs.values())


def _missing_names(job: TrackedJob) -> Iterator[str]:
    status, known = job.status, {(journal.restart, journal.rank) for journal in job.journals}
    ran = status.state == "RUNNING" or (status.over and (status.started is not None or status.forgotten))
    ranks = max((journal.ranks for journal in job.journals), default=1)
    for restart, rank in itertools.product(range(status.restarts + ran), range(ranks)):
        if (restart, rank) not in known:
            yield f"{job.id}.{restart}.{rank}"
