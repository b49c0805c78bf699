"""A run directory, as the engine reaches it through a link."""

from __future__ import annotations

import asyncio
import itertools
import json
from collections.abc import Iterable, Iterator

from slurmfun._core import records
from slurmfun._core.model import Batch, JobState, Submission, Worker
from slurmfun._core.plan import Fence
from slurmfun._core.records import Summary
from slurmfun._core.state import RunState
from slurmfun._errors import RunNotFoundError, SlurmfunError
from slurmfun._format import claims, events, journal, logs
from slurmfun._format.layout import FORMAT, Assignment, BatchFile, Layout, Manifest
from slurmfun._site import files
from slurmfun._site.link import Link
from slurmfun._worker import script

_CHUNK_BYTES = 4 << 20
_JOURNALS_PER_REQUEST = 250


class RunDirectory:
    def __init__(self, link: Link, root: str) -> None:
        self.link, self.root, self.layout = link, root, Layout(root)

    async def read_manifest(self) -> Manifest:
        try:
            data = await self.link.call(files.read_private, self.root, self.layout.manifest)
        except OSError as error:
            raise SlurmfunError(f"cannot open the run in {self.root}: {error.strerror}") from None
        if data is None:
            raise RunNotFoundError(f"there is no run in {self.root}")
        try:
            manifest: Manifest = json.loads(data)
            version = manifest["format"]
        except (ValueError, KeyError, TypeError):
            raise SlurmfunError(f"{self.layout.manifest} is damaged, or is not slurmfun's") from None
        if version > FORMAT:
            raise SlurmfunError(
                f"the run in {self.root} has format {version}, and this slurmfun knows only up to {FORMAT}: "
                "upgrade slurmfun to open it"
            )
        return manifest

    async def write(self, contents: dict[str, bytes | bytearray]) -> None:
        """Write new files, given by their full paths, in requests of a bounded size."""
        calls: list[tuple[str, str, bytes, int]] = []
        size = 0
        for path, data in contents.items():
            for offset in range(0, len(data) or 1, _CHUNK_BYTES):
                calls.append((self.root, path, bytes(memoryview(data)[offset : offset + _CHUNK_BYTES]), offset))
                size += len(calls[-1][2])
                if size >= _CHUNK_BYTES:
                    await self.link.each(files.write, calls)
                    calls, size = [], 0
        await self.link.each(files.write, calls)

    async def append(self, number: int, entry: Iterable[events.Event], driver: str) -> bool:
        """False if another process has written that entry first."""
        return await self.link.call(files.create, self.root, self.layout.entry(number), events.encode(entry, driver))

    async def read_ledger(self, state: RunState) -> bool:
        """Apply the entries that others have written. True if there were any."""
        names = await self.link.call(files.listing, self.layout.ledger, state.entries)
        if names is None:
            raise RunNotFoundError(f"the run in {self.root} has been deleted")
        before = state.entries
        for data in await self.link.each(files.read, [(self.layout.entry(n),) for n in range(before, len(names))]):
            if data is None:
                break
            try:
                entry = events.decode(data)
            except (ValueError, KeyError, TypeError):
                raise SlurmfunError(f"{self.layout.entry(state.entries)} is damaged") from None
            state.apply(entry)
            state.entries += 1
        return state.entries > before

    async def find_journals(self, submissions: list[Submission]) -> None:
        calls = [(self.layout.journals(submission.id), submission.listed) for submission in submissions]
        for submission, names in zip(submissions, await self.link.each(files.listing, calls), strict=True):
            submission.listed = len(names or ()) or submission.listed
            for name in sorted(set(names or ()) - submission.journals.keys()):
                records.add_worker(submission, name)

    async def find_unlisted_journals(self, jobs: Iterable[JobState]) -> None:
        """NFS may serve a listing that is a minute old, and no job must be judged without its records."""
        missing = [(job, path) for job in jobs for path in self._journals_owed(job)]
        ages = await self.link.each(files.age, [(path,) for _, path in missing])
        for (job, path), age in zip(missing, ages, strict=True):
            if age is not None:
                records.add_worker(job.submission, path.rpartition("/")[2])

    def _journals_owed(self, job: JobState) -> Iterator[str]:
        status, known = job.status, {(worker.restart, worker.rank) for worker in job.workers}
        ran = status.over and (status.started is not None or status.forgotten)
        size = max((worker.size for worker in job.workers), default=1)
        for start in itertools.product(range(status.restarts + ran), range(size)):
            if start not in known:
                yield self.layout.journal(job.submission.id, job.id, *start)

    async def read_journals(self, state: RunState, workers: list[Worker], *, verify: bool) -> list[Worker]:
        """Apply what these workers have written, and give those that have more than one read's worth."""
        found: list[tuple[Worker, list[Summary], bool]] = []
        for start in range(0, len(workers), _JOURNALS_PER_REQUEST):
            group = workers[start : start + _JOURNALS_PER_REQUEST]
            calls = [(self.journal(worker), worker.offset, verify) for worker in group]
            for worker, scanned in zip(group, await self.link.each(journal.scan, calls), strict=True):
                if scanned and scanned[0]:
                    found.append((worker, [Summary(*summary) for summary in scanned[0]], scanned[1]))
        if any(worker.rank for worker, _, _ in found):
            found.sort(key=lambda item: records.when_raised(item[1]))
        for number, (worker, summaries, _) in enumerate(found, 1):
            records.apply(state, worker, summaries)
            if number % _JOURNALS_PER_REQUEST == 0:
                await asyncio.sleep(0)
        return [worker for worker, summaries, more in found if more and worker.offset == summaries[-1].stop]

    def journal(self, worker: Worker) -> str:
        return f"{self.layout.journals(worker.job.submission.id)}/{worker.name}"

    def log(self, job: JobState) -> str:
        return self.layout.log(job.submission.id, job.id)

    async def inspect(self, jobs: list[JobState]) -> None:
        """Read what each job wrote after its last record: the output of the call that it died in."""
        starts = [max((worker.log_offset for worker in job.last_start()), default=0) for job in jobs]
        calls = [(self.log(job), logs.TAIL_LINES, start) for job, start in zip(jobs, starts, strict=True)]
        for job, tail in zip(jobs, await self.link.each(logs.tail, calls), strict=True):
            job.inspected, job.log_tail = True, tail

    async def fence(self, fences: list[Fence]) -> list[Batch]:
        """Give the batches in which more slices are now fenced."""
        calls = [
            (self.layout.claims(fence.batch.id), fence.slices, fence.dead, fence.unclaimed_too) for fence in fences
        ]
        changed = []
        for fence, fenced in zip(fences, await self.link.each(claims.fence, calls), strict=True):
            if fenced.keys() - fence.batch.fenced.keys():
                fence.batch.fenced |= fenced
                changed.append(fence.batch)
        return changed

    async def publish(self, batches: list[Batch]) -> None:
        """Write what the workers of these batches read. It follows from the ledger, so anyone may."""
        calls = []
        for batch in batches:
            calls.append((self.root, f"{self.layout.claims(batch.id)}/", b""))
            if batch.skips:
                skips = json.dumps(batch.skips.edges).encode()
                calls.append((self.root, self.layout.skips(batch.lane.id, batch.id), skips))
            if batch.outstanding:
                request = batch.request
                plan = BatchFile(
                    calls=batch.calls.edges,
                    slices=batch.slices,
                    attempt=request.attempt,
                    continues=request.continues,
                )
                calls.append((self.root, self.layout.batch(batch.lane.id, batch.id), json.dumps(plan).encode()))
        await self.link.each(files.replace, calls)

    async def prepare(self, manifest: Manifest, submission: Submission, start_in: str) -> None:
        """Put in place all that the jobs of a submission need."""
        layout, id, lane, edition = self.layout, submission.id, submission.lane, submission.lane.edition
        assignment = Assignment(
            lane=lane.id,
            batch=submission.request.batch,
            calls=submission.request.calls.edges,
            calls_per_pickle=manifest["calls_per_pickle"],
            function=edition.function,
            code=edition.code,
            path=edition.path,
            shared_disk=edition.shared_disk,
            ranked=edition.launch == "srun",
            max_continues=edition.max_continues if edition.checkpoint else None,
            fs_timeout=edition.fs_timeout,
        )
        text = script.render(layout, id, edition, start_in, lane.resources.get("cpus_per_task"))
        await self.write(
            {
                layout.assignment(id): json.dumps(assignment).encode(),
                layout.script(id): text.encode(errors="surrogateescape"),
                f"{layout.journals(id)}/": b"",
                f"{layout.logs(id)}/": b"",
            }
        )
