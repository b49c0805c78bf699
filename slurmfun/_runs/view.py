"""A process's view of one run: its state, kept up with the run directory and the scheduler."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable

from slurmfun._core.model import JobState, Submission, Worker
from slurmfun._core.plan import Plan
from slurmfun._core.state import RunState
from slurmfun._errors import RunNotFoundError
from slurmfun._jobs.watch import Watch
from slurmfun._runs.directory import RunDirectory
from slurmfun._runs.mirror import Mirror
from slurmfun._runs.site import Site
from slurmfun._site import files

Piece = tuple[str, int, int | None]  # A file of the run, and a range of its bytes.

ANSWER_SECONDS = 10


class View:
    def __init__(self, site: Site, directory: RunDirectory, state: RunState, mirror_root: str | None) -> None:
        self.site, self.directory, self.state = site, directory, state
        self.mirror = Mirror(directory, mirror_root) if mirror_root else None
        self.offline: RunDirectory | None = None  # The finished mirror, if the state came from there.
        self.diverged = True  # The state is not simply what the run directory holds, so driving needs a reload.
        self.watches: dict[Submission, Watch] = {}
        self.bytes_read = 0
        self.workers_closed = 0

    async def refresh(self, *, verify: bool = True) -> bool:
        """Read what is new. True if there is more, though not from any job that has ended."""
        await (self.offline or self.directory).read_ledger(self.state)
        return await self.read_journals(verify=verify)

    async def reload(self) -> None:
        """Start again from the run directory. Until that is read, others go on seeing the old state."""
        fresh = View(self.site, self.directory, RunState(self.state.manifest), None)
        while await fresh.refresh():
            pass
        self.unwatch()
        self.state, self.offline, self.diverged = fresh.state, None, False
        self.mirror_journals(worker for job in self.state.jobs.values() for worker in job.workers)

    async def read_journals(self, *, verify: bool) -> bool:
        state, directory = self.state, self.offline or self.directory
        again, state.to_reread = state.to_reread, set()
        try:
            # Until its array is known a submission has no jobs, and its journals would be passed over as strays.
            submissions = [submission for submission in {*state.live.values(), *again} if submission.array]
            await directory.find_journals(submissions)
            await directory.find_unlisted_journals(job for job in state.changed if job.recorded is None)
            workers = [
                worker
                for submission in submissions
                for worker in submission.journals.values()
                if not worker.closed and (worker.job.recorded is None or submission in again)
            ]
            before, behind = sum(worker.offset for worker in workers), workers
            while behind:
                behind = await directory.read_journals(state, behind, verify=verify)
                if verify and not any(worker.job.status.over or worker.job.status.restarts for worker in behind):
                    break
        except BaseException:
            state.to_reread |= again
            raise
        self.bytes_read += sum(worker.offset for worker in workers) - before
        self.workers_closed += sum(worker.closed for worker in workers)
        if verify:
            self.mirror_journals(workers)
        return bool(behind)

    async def examine(self, plan: Plan) -> bool:
        """Read the logs and put up the fences that a decision needs. True if it should be made again."""
        await self.directory.inspect(plan.inspect)
        if fenced := await self.directory.fence(plan.fences):
            # Whatever was written behind a fence must be known before its calls go out again.
            lanes = {batch.lane for batch in fenced}
            self.state.to_reread.update(submission for submission in self.state.submissions if submission.lane in lanes)
            await self.refresh()
        for job, restart in plan.swept.items():
            job.swept = restart
        return bool(plan.inspect or fenced or plan.swept)

    def mirror_journals(self, workers: Iterable[Worker]) -> None:
        if self.mirror:
            self.mirror.want({self.directory.journal(worker): worker.offset for worker in workers})

    async def finish_mirror(self) -> None:
        if self.mirror:
            await self.mirror.finish(self.state.entries)

    def move_to(self, root: str) -> None:
        """A new run learns where it is only once the far home is known."""
        self.directory = RunDirectory(self.site.link, root)
        self.mirror = self.mirror and Mirror(self.directory, self.mirror.root)

    def watch_jobs(self, on_change: Callable[[], None], within: float) -> None:
        """Have the monitor follow every array of the run, since any ended job may be requeued."""
        state = self.state
        for submission in state.submissions:
            if submission.array and submission not in self.watches:
                name = submission.lane.resources.get("job_name", state.manifest["name"])
                self.watches[submission] = watch = Watch(
                    submission.array,
                    submission.cluster,
                    {id: job.status for id, job in submission.jobs.items()},
                    on_change,
                    identity=(str(name), self.directory.layout.script(submission.id)),
                    submitted=submission.request.time,
                    interval=state.edition.poll_interval,
                    seen_at=time.time() if submission.answer and submission.answer.fresh else None,
                )
                self.site.monitor.add(watch, within)

    async def hear_from_scheduler(self) -> None:
        """Wait, for a bounded time, until the monitor has asked about the watched jobs."""
        clusters = {watch.cluster for watch in self.watches.values()}
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(ANSWER_SECONDS):
                await asyncio.gather(*(self.site.monitor.next_queue(cluster, within=0.05) for cluster in clusters))

    def unwatch(self) -> None:
        while self.watches:
            self.site.monitor.remove(self.watches.popitem()[1])

    def take_statuses(self) -> list[JobState]:
        """Move the monitor's news into the state. The journals must be read after this, before deciding."""
        jobs, now = [], time.monotonic()
        for submission, watch in self.watches.items():
            if watch.error:
                raise watch.error
            while watch.changed:
                jobs.append(job := submission.jobs[watch.changed.pop()])
                self.state.observe(job, watch.statuses[job.id], now)
        return jobs

    def hurry_accounting(self) -> None:
        for watch in self.watches.values():
            watch.eager = True

    async def read(self, pieces: list[Piece]) -> list[bytes]:
        """Bytes of the run, from this machine's disk if they are, or can be put, there."""
        if (near := await self.bring_here(pieces)) is None:
            return await self.read_original(pieces)
        return _present(near, await asyncio.to_thread(_read_here, near))

    async def bring_here(self, pieces: list[Piece]) -> list[Piece] | None:
        """Where these pieces are on this machine's disk, if they can be put there."""
        if self.mirror is None:
            return pieces
        if not await self._mirror_has(self.mirror, pieces):
            return None
        return [(self.mirror.near(path), start, stop) for path, start, stop in pieces]

    async def read_original(self, pieces: list[Piece]) -> list[bytes]:
        if self.site.host:
            return _present(pieces, await self.directory.link.each(files.read, pieces))
        # Through the helper, a large value would be copied three times more.
        return _present(pieces, await asyncio.to_thread(_read_here, pieces))

    async def _mirror_has(self, mirror: Mirror, pieces: list[Piece]) -> bool:
        sizes: dict[str, int] = {}
        for path, _, stop in pieces:
            sizes[path] = max(stop or 1, sizes.get(path, 0))
        # A file of unknown length is whole only in a finished mirror.
        copied = self.offline or (all(stop for _, _, stop in pieces) and await mirror.reach(sizes))
        return bool(copied) and await mirror.holds(sizes)


def _present(pieces: list[Piece], found: list[bytes | None]) -> list[bytes]:
    for (path, _, _), data in zip(pieces, found, strict=True):
        if data is None:
            raise RunNotFoundError(f"{path} is gone: the run has been deleted, by hand or by keep=False")
    return [data or b"" for data in found]


def _read_here(pieces: list[Piece]) -> list[bytes | None]:
    return [files.read(*piece) for piece in pieces]
