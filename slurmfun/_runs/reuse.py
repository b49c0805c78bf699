"""Getting a run's results from earlier runs, with `cache=`.

The calls of such a run start out *held*. Each of them then gets a copy of an earlier result, or is released to run.
Both are entries in the ledger, so any driver can take over. Whatever goes wrong with an earlier run is only a miss.
"""

import contextlib
import os
from collections.abc import AsyncIterator, Callable, Iterator

from slurmfun._core import decide, offers
from slurmfun._core.offers import Match
from slurmfun._errors import ConnectError, SlurmfunError
from slurmfun._format.events import Held
from slurmfun._format.layout import RELATIVE
from slurmfun._format.ranges import Ranges
from slurmfun._jobs.site import Site
from slurmfun._log import logger, plural
from slurmfun._runs.directory import RunDirectory
from slurmfun._runs.driver import Driver
from slurmfun._runs.earlier_run import EarlierRun, read_cache_file
from slurmfun._runs.replica import Replica
from slurmfun._site import cache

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
                self._tell(await self._summary(index))
            yield False
            for run in (run for run in self._earlier if run.offer.coming):
                with _as_a_miss(run):
                    await run.update(self._wake)

    def _held(self) -> list[tuple[int, Ranges]]:
        return [(batch.id, batch.pending) for batch in self._replica.state.calls.held(Held.CACHE)]

    def _directory_of(self, id: str) -> RunDirectory:
        return RunDirectory(self._site.link, f"{os.path.dirname(self._replica.directory.root)}/{id}")

    async def _read_index(self) -> list[tuple[str, str]]:
        """The key and id of the other runs whose function has the same name, newest first."""
        manifest, directory = self._replica.state.manifest, self._replica.directory
        with _as_a_miss():
            folder, workdir = directory.layout.cache_index(manifest["cache"][0]), os.path.dirname(directory.root)
            return [
                each
                for each in await directory.link.call(cache.read_index, folder, workdir)
                if each[1] != manifest["id"]
            ]
        return []

    async def _search(self, index: list[tuple[str, str]]) -> None:
        """Go through the runs with the same key, until each call has a stored result or there are no more."""
        manifest, own = self._replica.state.manifest, self._replica.directory
        roots = [self._directory_of(id).root for key, id in index if key == manifest["cache"][1]]
        found = Ranges()
        with _as_a_miss():
            paths = [root + RELATIVE.fingerprints for root in roots]
            roots = [roots[position] for position in await own.link.call(cache.rank, own.layout.fingerprints, paths)]
        while roots and (
            wanted := [(id, *_ends(each)) for id, calls in self._held() for each in (calls - found).spans()]
        ):
            position, paths = len(roots), [root + RELATIVE.fingerprints for root in roots]
            with _as_a_miss():
                position, matches = await own.link.call(cache.first_match, own.layout.fingerprints, paths, wanted)
                if matches:
                    batches = self._replica.state.batches
                    same = [Match._make([*each, batches[each[0]].request.lineage]) for each in matches]
                    run = await EarlierRun.open(self._site, roots[position], manifest, same)
                    self._earlier.append(run)
                    with _as_a_miss(run):
                        await run.update(self._wake)
                    found |= offers.calls_of(match for match, _ in run.offer.stored)
                    if not any(run.offer):
                        self._earlier.pop().close()
            del roots[: position + 1]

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

    async def _summary(self, index: list[tuple[str, str]]) -> str:
        reused = sum(len(calls) for calls, _ in self._replica.snapshot().reused)
        size, awaited = self._replica.state.calls.outcomes.size, sum(len(calls) for _, calls in self._held())
        parts = [f"reused {reused:,} of {plural(size, 'result')}"] if reused else []
        if awaited:
            runs = [run.id for run in self._earlier if run.offer.coming]
            where = f"run {runs[0]}" if len(runs) == 1 else "other runs"
            parts.append(f"waiting for {plural(awaited, 'call')} under way in {where}")
        return "; ".join(parts) or f"nothing reused: {await self._reason(index)}"

    async def _reason(self, index: list[tuple[str, str]]) -> str:
        manifest = self._replica.state.manifest
        if not index:
            return f"there is no earlier run of {manifest['function']} with cache="
        same = [id for key, id in index if key == manifest["cache"][1]]
        earlier = (await read_cache_file(self._directory_of(same[0] if same else index[0][1])))["facts"]
        now = (await read_cache_file(self._replica.directory))["facts"]
        changed = [name for name in now if earlier.get(name, now[name]) != now[name]]
        if not same:
            changed = changed or [name for name in now | earlier if (name in now) != (name in earlier)]
        if not (names := list(dict.fromkeys(name.strip() for name in changed)) if earlier else []):
            return "no earlier run has a result for these arguments" if same else "the function has changed"
        if "cache=" in names:  # Then the other facts cannot be compared.
            return "cache= has changed"
        named = names[:_CHANGES_NAMED] + ([f"{len(names) - _CHANGES_NAMED:,} more"] if names[_CHANGES_NAMED:] else [])
        return f"{', '.join(named[:-1])} and {named[-1]} have changed" if named[1:] else f"{named[0]} has changed"


def _ends(calls: range) -> tuple[int, int]:
    return calls.start, calls.stop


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
