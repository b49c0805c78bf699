"""Getting a run's results from earlier runs, with `cache=`.

The calls of such a run start out *held*. Each of them then gets a copy of an earlier result, or is released to run.
Both are entries in the ledger, so any driver can take over. Whatever goes wrong with an earlier run is only a miss.
"""

import contextlib
import os
from collections.abc import AsyncIterator, Callable, Iterator

from slurmfun._core.between import offers
from slurmfun._core.between.offers import Match
from slurmfun._core.run import decide
from slurmfun._errors import ConnectError, SlurmfunError
from slurmfun._format.events import Held
from slurmfun._format.layout import RELATIVE, CacheKey
from slurmfun._format.ranges import Ranges
from slurmfun._jobs.site import Site
from slurmfun._log import logger, plural
from slurmfun._run.directory import RunDirectory
from slurmfun._run.driver import Driver
from slurmfun._run.replica import Replica
from slurmfun._site import cache
from slurmfun._workspace.cache.earlier_run import EarlierRun, read_cache_file

_CHANGES_NAMED = 3


class Reuse:
    def __init__(
        self, site: Site, replica: Replica, driver: Driver, tell: Callable[[str], None], wake: Callable[[], None]
    ) -> None:
        self._site = site
        self._replica = replica
        self._driver = driver
        self._tell = tell
        self._wake = wake
        self._earlier: list[EarlierRun] = []
        self._steps: AsyncIterator[bool] | None = None
        self._searched: set[int] = set()
        self._has_told = False

    async def step(self) -> bool:
        """Do a bounded amount of the work. True if more can be done at once."""
        if not self._held():
            self.stop()
            return False
        if (batches := {id for id, _ in self._held()}) - self._searched:  # In a pipeline, more calls have become ready.
            self.stop()
        self._searched = batches
        self._steps = self._steps or self._work()
        try:
            return await anext(self._steps)
        except BaseException:
            self.stop()  # The next step starts again from what is in the ledger.
            raise

    def stop(self) -> None:
        for run in self._earlier:
            run.close()
        self._earlier, self._steps = [], None

    async def _work(self) -> AsyncIterator[bool]:
        index = await self._read_index()
        await self._search(index)
        while True:
            await self._release_the_rest()  # This comes first, so that new calls queue while old results are copied.
            while run := next((run for run in self._earlier if run.offer.stored), None):
                await self._copy_some(run)
                if any(run.offer.stored for run in self._earlier):
                    yield True
            await self._release_the_rest()
            if not self._has_told and not self._replica.state.calls.held(Held.INPUTS):
                self._has_told = True
                await self._tell_the_user(index)
            yield False
            for run in (run for run in self._earlier if run.offer.coming):
                with _as_a_miss(run):
                    await run.update(self._wake)

    @property
    def _key(self) -> CacheKey:
        key = self._replica.state.manifest["cache"]
        assert key
        return key

    def _held(self) -> list[tuple[int, Ranges]]:
        return [(batch.id, batch.pending) for batch in self._replica.state.calls.held(Held.CACHE)]

    def _directory_of(self, id: str) -> RunDirectory:
        return RunDirectory(self._site.link, f"{os.path.dirname(self._replica.directory.root)}/{id}")

    async def _read_index(self) -> list[tuple[str, str]]:
        """The key and id of the other runs whose function has the same name, newest first."""
        manifest, directory = self._replica.state.manifest, self._replica.directory
        with _as_a_miss():
            folder, workdir = directory.layout.cache_index(self._key["family"]), os.path.dirname(directory.root)
            return [
                each
                for each in await directory.link.call(cache.read_index, folder, workdir)
                if each[1] != manifest["id"]
            ]
        return []

    async def _search(self, index: list[tuple[str, str]]) -> None:
        """Go through the runs with the same key, until each call has a stored result or there are no more."""
        own, found = self._replica.directory, Ranges()
        roots = [self._directory_of(id).root for key, id in index if key == self._key["key"]]
        with _as_a_miss():
            paths = [root + RELATIVE.fingerprints for root in roots]
            paths = [paths[position] for position in await own.link.call(cache.rank, own.layout.fingerprints, paths)]
            while paths and (wanted := self._held_apart_from(found)):
                position, matches = await own.link.call(cache.first_match, own.layout.fingerprints, paths, wanted)
                if matches:
                    found |= await self._add_run(os.path.dirname(paths[position]), matches)
                del paths[: position + 1]

    def _held_apart_from(self, found: Ranges) -> list[tuple[int, int, int]]:
        return [(batch, span.start, span.stop) for batch, calls in self._held() for span in (calls - found).spans()]

    async def _add_run(self, root: str, rows: list[list[int]]) -> Ranges:
        """Keep an earlier run if it has something to offer. Gives the calls whose results it has stored."""
        state = self._replica.state
        matches = [
            Match(batch, start, stop, there, state.batches[batch].request.lineage) for batch, start, stop, there in rows
        ]
        with _as_a_miss():
            self._earlier.append(run := await EarlierRun.open(self._site, root, state.manifest, matches))
            with _as_a_miss(run):
                await run.update(self._wake)
            if not any(run.offer):
                self._earlier.pop().close()
            return offers.calls_of(match for match, _ in run.offer.stored)
        return Ranges()

    async def _copy_some(self, run: EarlierRun) -> None:
        outcomes = self._replica.state.calls.outcomes
        run.offer.stored[:] = [
            (match, outcome)
            for match, outcome in run.offer.stored
            if any(end is None for _, end in outcomes.spans(range(match.start, match.stop)))
        ]
        with _as_a_miss(run):
            if run.offer.stored and (event := await run.copy_some(self._replica.directory)).copies:
                while not await self._driver.commit([event]):
                    pass

    async def _release_the_rest(self) -> None:
        promised = Ranges()
        for run in self._earlier:
            promised |= offers.calls_of([*run.offer.coming, *(match for match, _ in run.offer.stored)])
        while (events := decide.releases(self._replica.state, promised)) and not await self._driver.commit(events):
            pass

    async def _tell_the_user(self, index: list[tuple[str, str]]) -> None:
        """A change that makes everything run again is a warning, since it may not have been meant."""
        snapshot = self._replica.snapshot()
        reused = sum(len(calls) for calls, _ in snapshot.reused)
        parts = [f"reused {reused:,} of {plural(snapshot.size, 'result')}"] if reused else []
        if snapshot.held:
            runs = [run.id for run in self._earlier if run.offer.coming]
            where = f"run {runs[0]}" if len(runs) == 1 else "other runs"
            parts.append(f"waiting for {plural(snapshot.held, 'call')} under way in {where}")
        words = "; ".join(parts) or f"nothing reused: {await self._reason(index)}"
        if words.endswith(" changed"):
            logger.warning("run %s: %s", snapshot.id, words)
        else:
            self._tell(words)

    async def _reason(self, index: list[tuple[str, str]]) -> str:
        manifest = self._replica.state.manifest
        if not index:
            return f"there is no earlier run of {manifest['function']} with cache="
        same = [id for key, id in index if key == self._key["key"]]
        earlier = (await read_cache_file(self._directory_of(same[0] if same else index[0][1])))["facts"]
        now = (await read_cache_file(self._replica.directory))["facts"]
        changed = [name for name in now if earlier.get(name, now[name]) != now[name]]
        if not same:
            changed = changed or [name for name in now | earlier if (name in now) != (name in earlier)]
        if not (names := changed if earlier else []):
            return "no earlier run has a result for these arguments" if same else "the function has changed"
        if "cache=" in names:  # Then the other facts cannot be compared.
            return "cache= has changed"
        named = names[:_CHANGES_NAMED] + ([f"{len(names) - _CHANGES_NAMED:,} more"] if names[_CHANGES_NAMED:] else [])
        return f"{', '.join(named[:-1])} and {named[-1]} have changed" if named[1:] else f"{named[0]} has changed"


@contextlib.contextmanager
def _as_a_miss(run: EarlierRun | None = None) -> Iterator[None]:
    """A link that has dropped is no reason to run anything again, so that error is passed on."""
    try:
        yield
    except ConnectError:
        raise
    except (SlurmfunError, OSError) as error:
        logger.debug("the cache passes over an earlier run: %s", error)
        if run:
            run.close()
