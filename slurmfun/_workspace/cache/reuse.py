"""Getting a run's results from earlier runs, with `cache=`.

The calls of such a run start out *held*. Each of them then gets a copy of an earlier result, or is released to run.
Both are entries in the ledger, so any driver can take over. Whatever goes wrong with an earlier run is only a miss.
"""

import contextlib
import os
import time
from collections.abc import AsyncIterator, Iterator

from slurmfun._core.between import offers
from slurmfun._core.between.offers import Match
from slurmfun._core.run.requests import Fail, Request, Store
from slurmfun._errors import ConnectError, SlurmfunError
from slurmfun._format.events import Cause, Failed, Failure, Held
from slurmfun._format.layout import RELATIVE, CacheKey
from slurmfun._format.ranges import Ranges
from slurmfun._jobs.slurm.replies import stuck_warning
from slurmfun._log import logger, plural, printable
from slurmfun._run.directory import RunDirectory
from slurmfun._run.open_run import OpenRun
from slurmfun._run.orders import ShowCacheSource
from slurmfun._site.cache import copying, index
from slurmfun._workspace.cache import misses
from slurmfun._workspace.cache.earlier_run import EarlierRun
from slurmfun._workspace.cache.present import Presents
from slurmfun._workspace.finder import Finder
from slurmfun._workspace.watched_runs import WatchedRuns


class Reuse:
    def __init__(self, run: OpenRun, finder: Finder) -> None:
        self._run = run
        self._finder = finder
        self._watched = WatchedRuns(run)
        self._earlier: list[EarlierRun] = []
        self._index: list[tuple[str, str]] = []  # The other runs whose function has the same name, newest first.
        self._searched: set[int] = set()  # The batches that the earlier runs have been matched with.
        self._presents = Presents(run)
        self._changes = ""  # How the run differs from the most likely earlier one.
        self._without_room_since: float | None = None
        self._has_told = self._has_warned = False

    async def requests(self) -> AsyncIterator[Request]:
        """This does a bounded amount of the work, and asks for another tick if there is more."""
        batches = {batch.id for batch in self._run.snapshot.held_for(Held.CACHE)}
        if not batches:
            return
        is_searched, self._searched = batches <= self._searched, set()  # After an error, the search starts again.
        await (self._update() if is_searched else self._search())
        earlier = self._earlier
        yield self._releases(earlier)  # This comes first, so that new calls queue while old results are copied.
        if source := next((each for each in earlier if each.offer.stored), None):
            try:
                copied = await self._copy_some(source)
            except OSError as error:
                yield self._wait_for_room(error)
                return
            self._without_room_since = None
            if copied:
                yield copied
            yield self._releases(earlier)
        self._searched = batches
        self._show_what_is_awaited([each for each in earlier if each.offer.coming])
        if any(each.offer.stored for each in earlier) and self._run.snapshot.held:
            self._run.follow()
        elif not self._run.snapshot.awaiting_inputs:
            self._tell_the_user()

    def stop(self) -> None:
        self._watched.clear()
        self._presents.forget()
        self._earlier, self._searched = [], set()

    def _releases(self, earlier: list[EarlierRun]) -> Request:
        return offers.releases(self._run.snapshot, [each.offer for each in earlier], self._changes)

    def _wait_for_room(self, error: OSError) -> Request:
        """To run the calls instead would cost days, and fill the same disk. Resubmitting them asks the cache again."""
        snapshot, now = self._run.snapshot, time.monotonic()
        self._without_room_since = self._without_room_since or now
        if now < self._without_room_since + snapshot.settings[-1].policy.fs_timeout:
            self._run.notices.warn_once("room", f"there is no room to copy the results that it reuses: {error}")
            return Fail([])
        self._without_room_since = None
        failure = Failure(
            Cause.REFUSED, f"cannot copy its result from an earlier run: {error}. Make room, and resubmit"
        )
        return Fail([Failed(batch.id, batch.pending, failure) for batch in snapshot.held_for(Held.CACHE)])

    @property
    def _key(self) -> CacheKey:
        key = self._run.snapshot.manifest["cache"]
        assert key
        return key

    @property
    def _own(self) -> RunDirectory:
        return self._run.storage.directory

    async def _update(self) -> None:
        if not any(each.offer.stored for each in self._earlier):
            for earlier in (each for each in self._earlier if each.offer.coming):
                with _as_a_miss(earlier):
                    await earlier.update(self._run.snapshot)

    async def _search(self) -> None:
        """Go through the runs with the same key, until each call has a stored result or there are no more."""
        link, layout, found = self._own.link, self._own.layout, Ranges()
        self.stop()
        self._index = []
        with _as_a_miss():
            listed = await link.call(index.read_index, layout.cache_index(self._key["family"]), layout.workdir)
            self._index = [(key, id) for key, id in listed if id != self._run.view.id]
            paths = [layout.of_run(id) + RELATIVE.fingerprints for key, id in self._index if key == self._key["key"]]
            paths = [paths[position] for position in await link.call(index.rank, layout.fingerprints, paths)]
            while paths and (wanted := self._held_apart_from(found)):
                position, matches = await link.call(index.first_match, layout.fingerprints, paths, wanted)
                if matches:
                    found |= await self._add_run(os.path.dirname(paths[position]), matches)
                del paths[: position + 1]
        is_all_found = not self._held_apart_from(found)
        self._changes = "" if is_all_found else await misses.changes(self._own, self._key["key"], self._index)

    def _held_apart_from(self, found: Ranges) -> list[tuple[int, int, int]]:
        batches = self._run.snapshot.held_for(Held.CACHE)
        return [(batch.id, span.start, span.stop) for batch in batches for span in (batch.pending - found).spans()]

    async def _add_run(self, root: str, rows: list[list[int]]) -> Ranges:
        """Keep an earlier run if it has something to offer. Gives the calls whose results it has stored."""
        snapshot = self._run.snapshot
        matches = [
            Match(batch, start, stop, there, snapshot.batches[batch].lineage) for batch, start, stop, there in rows
        ]
        with _as_a_miss():
            earlier = EarlierRun(await self._finder.open_at(root, self._run), matches, self._presents.of_batch)
            await earlier.update(snapshot)
            if any(earlier.offer):
                self._earlier.append(earlier)
            if earlier.offer.coming and earlier.run.view.following:
                self._watched.add(earlier.run)
            return offers.calls_of(match for match, _ in earlier.offer.stored)
        return Ranges()

    async def _copy_some(self, earlier: EarlierRun) -> Request | None:
        outcomes = self._run.snapshot.outcomes
        earlier.offer.stored[:] = [
            (match, outcome)
            for match, outcome in earlier.offer.stored
            if any(end is None for _, end in outcomes.spans(range(match.start, match.stop)))
        ]
        with _as_a_miss(earlier):
            if earlier.offer.stored and (event := await earlier.copy_some(self._own)).copies:
                return Store(event)
        return None

    def _show_what_is_awaited(self, awaited: list[EarlierRun]) -> None:
        """An earlier run may have no driver left to say that its job will not start."""
        words = "other runs" if len(awaited) > 1 else "".join(f"run {each.run.view.id}" for each in awaited)
        if words != self._run.view.cache_source:
            self._run.ask(ShowCacheSource(words))
        for earlier in awaited:
            for job in earlier.run.snapshot.live_jobs:
                if (stuck := stuck_warning(job.id, job.status)) and earlier.is_awaited(job.call):
                    warning = f"it waits for results of run {earlier.run.view.id}, whose {stuck}"
                    self._run.notices.warn_once(job.status.reason, warning)
                    break

    def _tell_the_user(self) -> None:
        """A change that makes calls run again is a warning, since it may not have been meant."""
        snapshot, inform = self._run.snapshot, self._run.notices.inform
        if not self._has_warned and (why := snapshot.why_run_again()):
            self._has_warned = True
            logger.warning("run %s: %s", snapshot.id, " ".join(printable(why).splitlines()))
        if self._has_told:
            return
        self._has_told = True
        reused = sum(len(calls) for calls, _ in snapshot.reused)
        parts = [f"reused {reused:,} of {plural(snapshot.size, 'result')}"] if reused else []
        if snapshot.held:
            where = self._run.view.cache_source or "other runs"
            parts.append(f"waiting for {plural(snapshot.held, 'call')} under way in {where}")
        if parts:
            inform("; ".join(parts))
        elif not self._index:
            inform(f"nothing reused: there is no earlier run of {snapshot.manifest['function']} with cache=")
        elif not self._has_warned:
            inform("nothing reused: no earlier run has a result for these arguments")


@contextlib.contextmanager
def _as_a_miss(earlier: EarlierRun | None = None) -> Iterator[None]:
    """A dropped link or a full disk is no reason to run anything again, so those errors are passed on."""
    try:
        yield
    except ConnectError:
        raise
    except (SlurmfunError, OSError) as error:
        if getattr(error, "errno", None) in copying.NO_ROOM:
            raise
        logger.debug("the cache passes over an earlier run: %s", error)
        if earlier:
            earlier.withdraw()
