"""An earlier run that has some of the calls of a new one. It is only read, and never driven or changed."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable
from typing import Any

from slurmfun._core.between import offers
from slurmfun._core.between.offers import Match, Offer
from slurmfun._core.run.outcomes import Returned
from slurmfun._errors import RunNotFoundError
from slurmfun._format.events import Copy, Origin, Reused
from slurmfun._format.layout import RELATIVE, CacheFile, Manifest
from slurmfun._jobs.site import Site
from slurmfun._run.arrays import Arrays
from slurmfun._run.directory import RunDirectory
from slurmfun._run.lease import Lease
from slurmfun._run.replica import Replica
from slurmfun._run.reports import Reports
from slurmfun._site import cache, files

_BYTES_AT_ONCE = 32 << 20
_PIECES_AT_ONCE = 5000
_JOINED_BYTES = 1 << 17  # Neighbouring results are read together, up to this size.
_ASK_SLURM_WITHIN = 5

Stored = list[tuple[Match, Returned]]


async def read_cache_file(directory: RunDirectory) -> CacheFile:
    """If it is damaged, a miss is less well explained, and classes are found as they are after `attach`."""
    with contextlib.suppress(OSError, ValueError, TypeError, LookupError):
        data = await directory.link.call(files.read, directory.layout.cache)
        stored = json.loads(data or b"")
        return CacheFile(facts=dict(stored["facts"]), classes=dict(stored["classes"]))
    return CacheFile(facts={}, classes={})


class EarlierRun:
    def __init__(self, site: Site, replica: Replica, matches: list[Match], *, is_older: bool) -> None:
        self.id = replica.state.manifest["id"]
        self.offer = Offer([], matches)
        self._site = site
        self._replica = replica
        self._is_older = is_older
        self._arrays: Arrays | None = None
        self._reports = Reports()

    @classmethod
    async def open(cls, site: Site, root: str, own: Manifest, matches: list[Match]) -> EarlierRun:
        directory = RunDirectory(site.link, root)
        manifest = await directory.read_manifest()
        if manifest["cache"] != own["cache"]:
            raise RunNotFoundError(f"the run in {root} is not the one that the cache's index names")
        is_older = (manifest["created"], manifest["id"]) < (own["created"], own["id"])
        return cls(site, Replica(directory, manifest), matches, is_older=is_older)

    async def update(self, on_news: Callable[[], None]) -> None:
        """Find out which of the results that were coming are stored by now, and which will not come."""
        replica, waiting = self._replica, self.offer.coming
        is_driven = await Lease(replica.directory, replica.name).is_taken_by_another()
        if self._arrays:
            self._arrays.take_statuses()
        while await replica.read():
            pass
        if not is_driven and replica.state.unconfirmed:
            await replica.find_arrays()
            await replica.read()
        offer = self._offer_for(waiting, is_driven=is_driven)
        if offer.coming and not is_driven:
            # Local jobs end with their driver. Those on Slurm go on, and only Slurm can say when they have died.
            if self._site.is_local or replica.state.manifest["scheduler"] == "local":
                offer = offer._replace(coming=[])
            else:
                await self._judge_jobs(on_news)
                offer = self._offer_for(waiting, is_driven=False)
        self.offer = Offer(self.offer.stored + offer.stored, offer.coming)

    def _offer_for(self, matches: list[Match], *, is_driven: bool) -> Offer:
        state, snapshot = self._replica.state, self._replica.snapshot()
        return offers.offer(state, snapshot, matches, is_driven=is_driven, is_older=self._is_older)

    async def _judge_jobs(self, on_news: Callable[[], None]) -> None:
        is_first_time = self._arrays is None
        arrays = self._arrays = self._arrays or Arrays(self._site, self._replica, lambda error: None)
        arrays.watch(on_news, 0.05 if is_first_time else _ASK_SLURM_WITHIN)
        if is_first_time:
            await arrays.hear_from_scheduler()
            arrays.take_statuses()
        await self._replica.judge()

    def close(self) -> None:
        self.offer = Offer([], [])
        if self._arrays:
            self._arrays.stop()

    async def copy_some(self, to: RunDirectory) -> Reused:
        """Take some stored results off the offer, and copy them. Those that are damaged are left out."""
        source, link = self._replica.directory, to.link
        origin, stored = await self._take_some(to)
        pieces = [_piece(match, outcome) for match, outcome in stored]
        copied = await link.call(cache.copy_results, to.root, RELATIVE.reused, source.root, pieces)
        copies: list[Copy] = []
        for (match, outcome), found in zip(stored, copied, strict=True):
            if found:
                skipped = match.there - outcome.calls.start
                seconds = outcome.seconds[4 * skipped : 4 * (skipped + match.stop - match.start)]
                _append(copies, Copy(match.batch, match.start, seconds, *found))
        intact = [match for (match, _), found in zip(stored, copied, strict=True) if found]
        await link.call(cache.link_call_folders, to.layout.calls, source.layout.calls, [each[1:4] for each in intact])
        await self._reports.read(source, self._replica.state)
        pairs = (pair for match in intact for pair in enumerate(match.calls_there, match.start))
        reports = [(index, values) for index, there in pairs if (values := self._reports.of(there))]
        return Reused(origin, copies, reports)

    async def _take_some(self, to: RunDirectory) -> tuple[Origin, Stored]:
        """They have one origin, and are few enough that a cancellation need not wait long for their copying."""
        taken: Stored = []
        rest: Stored = []
        snapshot, first, size, read = self._replica.snapshot(), self.offer.stored[0], 0, set()
        maker = snapshot.maker_of(first[1])
        for match, outcome in self.offer.stored:
            has_room = size < _BYTES_AT_ONCE and len(taken) < _PIECES_AT_ONCE
            if snapshot.maker_of(outcome) == maker and (has_room or outcome.locations in read):
                taken.append((match, outcome))
                size += 0 if outcome.locations in read else sum(stop - start for _, start, stop in outcome.locations)
                read.add(outcome.locations)
            else:
                rest.append((match, outcome))
        self.offer = self.offer._replace(stored=rest)
        return await self._origin_of(first[1], maker, to), taken

    async def _origin_of(self, outcome: Returned, maker: tuple[str, int], to: RunDirectory) -> Origin:
        source, snapshot, origin = self._replica.directory, self._replica.snapshot(), outcome.origin
        if origin is None:
            version = snapshot.pickled_by(outcome)
            names = {key: name for each in snapshot.settings for key, name in each.program.function.classes.items()}
            names |= (await read_cache_file(source))["classes"]
            class_files = [path for path, pickled_by in snapshot.class_files.items() if pickled_by == version]
            origin = Origin(maker[0], version, names, class_files, maker[1])
        paths = [source.root + path for path in dict.fromkeys(origin.class_files)]
        return origin._replace(class_files=await to.link.call(cache.copy_classes, to.root, RELATIVE.reused, paths))


def _piece(match: Match, outcome: Returned) -> tuple[Any, ...]:
    """As `cache.copy_results` takes it."""
    stored = outcome.numbers_in_records
    start = stored.start + match.there - outcome.calls.start
    chosen = start, start + match.stop - match.start
    return match.start, chosen, (stored.start, stored.stop), [tuple(each) for each in outcome.locations]


def _append(copies: list[Copy], copy: Copy) -> None:
    """Results that follow each other, as calls and in their file, share an entry."""
    if copies and len(copy.locations) == len((last := copies[-1]).locations) == 1:
        [(path, start, stop)], [(next_path, next_start, next_stop)] = last.locations, copy.locations
        count = len(last.seconds) // 4
        expected = last.batch, last.first + count, last.first_number + count, path, stop
        follows = (copy.batch, copy.first, copy.first_number, next_path, next_start) == expected
        if follows and next_stop - start <= _JOINED_BYTES:
            copies[-1] = last._replace(seconds=last.seconds + copy.seconds, locations=[(path, start, next_stop)])
            return
    copies.append(copy)
