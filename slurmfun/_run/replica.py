"""This process's copy of a run's state, kept in step with the run directory.

The copy may be ahead of the ledger. That happens when a run is only inspected, and while the disk is full, since
neither must keep a failure from the user. Such entries are written when that becomes possible. If another process has
written its own in the meantime, the copy is built afresh, and what this process had seen is carried over.
"""

import contextlib
import os
import time
from collections import deque
from collections.abc import Callable, Sequence

from slurmfun._core.run import actions, decide, records
from slurmfun._core.run.dispatch import Circumstances
from slurmfun._core.run.observations import Done, JobSeen, LogRead, Observation, SlicesFenced, StartsClaimed
from slurmfun._core.run.requests import Cancel
from slurmfun._core.run.snapshot import Snapshot
from slurmfun._core.run.state import RunState
from slurmfun._format import claims, codec, logs, upgrades
from slurmfun._format.events import Accepted, Cause, Event, Failed, Recorded
from slurmfun._format.layout import RELATIVE, Files, Manifest
from slurmfun._run.directory import DamagedRunError, RunDirectory
from slurmfun._run.journals import JournalReader
from slurmfun._site import files


class Replica:
    def __init__(
        self, directory: RunDirectory, manifest: Manifest, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.directory = directory
        self.clock = clock
        self.name = os.urandom(8).hex()  # It marks this process's entries and its lease.
        self.state = RunState(manifest)
        self.entries = 0  # How many entries of the ledger the state has.
        self._unwritten: deque[Sequence[Event]] = deque()
        self._journals = JournalReader(self.state, self.observe)
        self._snapshot: Snapshot | None = None

    @property
    def is_ahead(self) -> bool:
        return bool(self._unwritten)

    def snapshot(self) -> Snapshot:
        """It is the same object for as long as nothing has happened."""
        if self._snapshot is None or self.state.has_changed:
            self._snapshot = self.state.snapshot()
        return self._snapshot

    def observe(self, observation: Observation) -> None:
        self.state.observe(observation, self.clock())

    def start_new_run(self, entry: list[Event]) -> Files:
        """Take in one of the first entries, which are stored together with the run's other files, and give its file."""
        self.state.apply(entry)
        self.state.apply(openings := decide.openings(self.state))
        number, self.entries = self.entries, self.entries + 1
        return {RELATIVE.entry(number): codec.encode(number, [*entry, *openings], "")}

    async def read(self, *, verify: bool = True, source: RunDirectory | None = None) -> bool:
        """Take in what is new in the run directory, or in a copy of it. True if there is more to read."""
        if not self._unwritten:
            await self._read_ledger(source or self.directory)
        elif await self.is_behind():
            await self._build_afresh()
        return await self._journals.read(source or self.directory, verify=verify)

    async def read_results(self) -> bool:
        """Read only the journals. An entry of another process is then found at the next `read` or `append`."""
        return await self._journals.read(self.directory, verify=True, quick=True)

    async def is_behind(self) -> bool:
        return await self.directory.has_entry(self.entries)

    async def _read_ledger(self, source: RunDirectory) -> None:
        for data in await source.read_entries(self.entries):
            try:
                self.state.apply(upgrades.read_entry(self.state.manifest, self.entries, data))
            except (ValueError, LookupError, TypeError):
                path = source.layout.entry(self.entries)
                raise DamagedRunError(source.root, f"the run's ledger is damaged at {path}") from None
            self.entries += 1

    async def _build_afresh(self) -> None:
        fresh = Replica(self.directory, self.state.manifest, self.clock)
        await fresh._read_ledger(self.directory)
        await fresh.find_arrays()
        for number, job in list(fresh.state.jobs.live.items()):
            if (seen := self.state.jobs.get(number)) and seen.over_at is not None and seen.status.over:
                fresh.state.observe(JobSeen(job, seen.status), seen.over_at + (seen.status.forgotten_for or 0))
        await fresh.judge()
        for event in (event for entry in self._unwritten for event in entry):
            if isinstance(event, Failed) and event.failure.cause is Cause.CANCELLED:
                fresh.apply_without_writing(Cancel(event.calls).events(fresh.state))
        self.state, self.entries, self._unwritten = fresh.state, fresh.entries, fresh._unwritten
        self._journals, self._snapshot = JournalReader(self.state, self.observe), None

    async def append(self, events: Sequence[Event]) -> bool:
        """Add an entry to the ledger. False if another process came first, so that its entry has been read instead."""
        if not await self.write_backlog() or not await self._write(entry := self._with_records(events)):
            return False
        self.state.apply(entry)
        return True

    def apply_without_writing(self, events: Sequence[Event]) -> None:
        if events:
            self._unwritten.append(entry := self._with_records(events))
            self.state.apply(entry)

    async def write_backlog(self) -> bool:
        while self._unwritten:
            if not await self._write(self._unwritten[0]):
                return False
            self._unwritten.popleft()
        return True

    def _with_records(self, events: Sequence[Event]) -> list[Event]:
        """An entry begins with what has been read of the journals, since the decisions in it rest on that."""
        unrecorded = sorted(self.state.unrecorded.items(), key=lambda item: records.when_raised(item[1]))
        return [*(Recorded(journal.job.number, journal.name, read) for journal, read in unrecorded), *events]

    async def _write(self, entry: Sequence[Event]) -> bool:
        directory, number, state = self.directory, self.entries, self.state
        data = codec.encode(number, entry, self.name)
        try:
            created = await directory.link.call(files.create, directory.root, directory.layout.entry(number), data)
        except FileNotFoundError:
            raise directory.deleted() from None
        if created:
            self.entries += 1
            return True
        await self.read()
        if self.entries == number and self.state is state:
            raise OSError(f"{directory.layout.entry(number)} exists, but cannot be seen yet")
        return False

    async def find_arrays(self) -> None:
        """Learn the arrays that a driver died too soon to put in the ledger, from the claims of their jobs."""
        for id in list(self.state.unconfirmed):
            holder = await self.directory.link.call(claims.holder_of, self.directory.layout.submission_claim(id))
            if holder and holder != claims.DRIVER:
                array, _, cluster = holder.partition(";")
                self.apply_without_writing([Accepted(id, array, cluster)])

    async def judge(self) -> None:
        """Judge the jobs that are known to be over, and write nothing."""
        await self._journals.read(self.directory, verify=False)
        while todo := decide.judge_only(self.state, Circumstances(self.clock(), wait_for_steps=False)):
            if isinstance(todo[0], actions.AppendEntry):
                self.apply_without_writing(todo[0].events)
            elif isinstance(todo[0], actions.ReadLogs):
                await self.read_logs(todo[0])

    async def read_logs(self, action: actions.ReadLogs) -> None:
        """What a job wrote after its last record is the output of the call that it died in."""
        starts = {job: min((each.log_offset for each in job.last_start()), default=0) for job in action.jobs}
        calls = [(self.directory.root + job.log, start) for job, start in starts.items()]
        tails: list[str | None] = [""] * len(calls)
        with contextlib.suppress(OSError):  # A log that cannot be read must not keep its job from being judged.
            tails = await self.directory.link.each(logs.last_words, calls)
        for job, tail in zip(starts, tails, strict=True):
            self.observe(LogRead(job, tail))

    async def claim_starts(self, action: actions.ClaimStarts) -> None:
        starts = [(job.submission.id, claims.start_name(job.id, restart)) for job, restart in action.restarts.items()]
        calls = [(self.directory.layout.start_claim(*start), claims.DRIVER) for start in starts]
        holders = await self.directory.link.each(claims.claim, calls)
        self.observe(StartsClaimed(dict(zip(action.restarts, holders, strict=True))))

    async def fence(self, action: actions.FenceSlices) -> bool:
        """True if that has changed anything."""
        groups, layout = [group for group in action.slices if group[1]], self.directory.layout
        calls = [(layout.claims(batch.id), slices, action.dead, unclaimed) for batch, slices, unclaimed in groups]
        answers = zip(groups, await self.directory.link.each(claims.fence, calls), strict=True)
        new = [SlicesFenced(batch, fenced) for (batch, *_), fenced in answers if fenced.keys() - batch.fenced.keys()]
        for observation in new:
            self.observe(observation)
        if new:
            await self.read()
        self.observe(Done(action))
        return bool(new or action.because_of)
