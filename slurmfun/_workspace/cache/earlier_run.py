"""An earlier run that has some of the calls of a new one. It is only inspected, and never driven or changed."""

import contextlib
import json
import time
from collections.abc import Awaitable, Callable
from typing import Any

from slurmfun._core.between import offers
from slurmfun._core.between.offers import Match, Offer
from slurmfun._core.run.outcomes import Returned
from slurmfun._core.run.snapshot import Snapshot
from slurmfun._errors import RunNotFoundError
from slurmfun._format.events import Copy, Location, Origin, Reused
from slurmfun._format.layout import RELATIVE, CacheFile
from slurmfun._jobs.monitor import SLOWEST
from slurmfun._run.directory import RunDirectory
from slurmfun._run.open_run import OpenRun
from slurmfun._run.orders import Depth
from slurmfun._site import files
from slurmfun._site.cache import checking, copying
from slurmfun._site.cache.checking import Present
from slurmfun._site.cache.stored import Piece

_BYTES_AT_ONCE = 32 << 20
_PIECES_AT_ONCE = 5000
_JOINED_BYTES = 1 << 17  # Neighbouring results are read together, up to this size.
_ASK_SLURM_AGAIN_AFTER = 5

Stored = list[tuple[Match, Returned]]


async def read_cache_file(directory: RunDirectory) -> CacheFile:
    """If it is damaged, a miss is less well explained, and classes are found as they are after `attach`."""
    with contextlib.suppress(OSError, ValueError, TypeError, LookupError):
        data = await directory.link.call(files.read, directory.layout.cache)
        stored = json.loads(data or b"")
        return CacheFile(
            facts=dict(stored["facts"]),
            classes=dict(stored["classes"]),
            modules=stored.get("modules"),
            files=dict(stored.get("files", ())),
        )
    return CacheFile(facts={}, classes={}, modules={}, files={})


class EarlierRun:
    def __init__(self, run: OpenRun, matches: list[Match], present: Callable[[int], Awaitable[Present]]) -> None:
        """`present` gives what the jobs of one of the new run's batches would have."""
        self.run = run
        self.offer = Offer([], matches, [])
        self._present = present
        self._began = self._ask_slurm_at = time.monotonic()

    async def update(self, new: Snapshot) -> None:
        """Find out which of the results that were coming are stored by now, and which will not come."""
        run, waiting = self.run, self.offer.coming
        await run.inspect()
        if run.view.is_gone or run.snapshot.manifest["cache"] != new.manifest["cache"]:
            raise RunNotFoundError(f"the run in {run.view.root} is not the one that the cache's index names")
        offer = offers.offer(run.view, new, waiting)
        # Jobs on Slurm go on without their driver, and then only Slurm can say when they have died.
        if offer.coming and not run.view.is_driven and (now := time.monotonic()) >= self._ask_slurm_at:
            self._ask_slurm_at = now + min(SLOWEST, _ASK_SLURM_AGAIN_AFTER + (now - self._began) / 10)
            await run.inspect(Depth.SCHEDULER)
            offer = offers.offer(run.view, new, waiting)
        stored, outdated = await self._check(offer.stored)
        self.offer = Offer(self.offer.stored + stored, offer.coming, self.offer.outdated + offer.outdated + outdated)

    async def _check(self, stored: Stored) -> tuple[Stored, list[tuple[Match, str]]]:
        """Sort results into those that still hold, and those for which something has changed."""
        holding: Stored = []
        outdated, source = [], self.run.storage.directory
        groups: list[tuple[Present, Stored]] = []
        for match, outcome in stored:
            present = await self._present(match.batch)
            if not groups or present != groups[-1][0]:
                groups.append((present, []))
            groups[-1][1].append((match, outcome))
        for present, group in groups:
            if present.files:
                theirs = (await read_cache_file(source))["files"]
                present = present._replace(files=dict(present.files.items() & theirs.items()))
            pieces = [_piece(match, outcome) for match, outcome in group]
            verdicts = await source.link.call(checking.find_outdated, source.root, pieces, tuple(present))
            for (match, outcome), stretches in zip(group, verdicts, strict=True):
                there = match.there
                for count, reason in stretches:
                    part, there = match.part(range(there, there + count)), there + count
                    if reason:
                        outdated.append((part, reason))
                    else:
                        holding.append((part, outcome))
        return holding, outdated

    def is_awaited(self, call: int | None) -> bool:
        """Whether we wait for the job with this call. A worker has none of its own, and may run any."""
        return call is None or any(call in match.calls_there for match in self.offer.coming)

    def withdraw(self) -> None:
        self.offer = Offer([], [], self.offer.outdated)

    async def copy_some(self, to: RunDirectory) -> Reused:
        """Take some stored results off the offer, and copy them. Those that are damaged are left out."""
        source, link = self.run.storage.directory, to.link
        origin, stored = await self._take_some(to)
        pieces = [_piece(match, outcome) for match, outcome in stored]
        copied = await link.call(copying.copy_results, to.root, RELATIVE.reused, source.root, pieces)
        copies: list[Copy] = []
        for (match, outcome), found in zip(stored, copied, strict=True):
            if found:
                skipped = match.there - outcome.calls.start
                seconds = outcome.seconds[4 * skipped : 4 * (skipped + match.stop - match.start)]
                _append(copies, Copy(match.batch, match.start, seconds, list(map(Location._make, found[0])), found[1]))
            else:
                self.offer.outdated.append((match, checking.DAMAGED))
        intact = [match for (match, _), found in zip(stored, copied, strict=True) if found]
        pairs = (pair for match in intact for pair in enumerate(match.calls_there, match.start))
        reports = [(index, values) for index, there in pairs if (values := self.run.view.report_of(there))]
        return Reused(origin, copies, reports)

    async def _take_some(self, to: RunDirectory) -> tuple[Origin, Stored]:
        """They have one origin, and are few enough that a cancellation need not wait long for their copying."""
        taken: Stored = []
        rest: Stored = []
        snapshot, first, size, read = self.run.snapshot, self.offer.stored[0], 0, set()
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
        source, snapshot, origin = self.run.storage.directory, self.run.snapshot, outcome.origin
        if origin is None:
            version = snapshot.pickled_by(outcome)
            names = {key: name for each in snapshot.settings for key, name in each.program.function.classes.items()}
            names |= (await read_cache_file(source))["classes"]
            class_files = [path for path, pickled_by in snapshot.class_files.items() if pickled_by == version]
            origin = Origin(maker[0], version, names, class_files, maker[1])
        paths = [source.root + path for path in dict.fromkeys(origin.class_files)]
        return origin._replace(class_files=await to.link.call(copying.copy_classes, to.root, RELATIVE.reused, paths))


def _piece(match: Match, outcome: Returned) -> tuple[Any, ...]:
    """It is a plain tuple, as only those reach the helper."""
    numbers, locations = outcome.numbers_in_records, [(path, start, stop) for path, start, stop in outcome.locations]
    size, skipped = match.stop - match.start, match.there - outcome.calls.start
    return tuple(Piece(match.start, match.there, size, skipped, (numbers.start, numbers.stop), locations))


def _append(copies: list[Copy], copy: Copy) -> None:
    """Results that follow each other, as calls and in their file, share an entry."""
    if copies and len(copy.locations) == len((last := copies[-1]).locations) == 1:
        [(path, start, stop)], [(next_path, next_start, next_stop)] = last.locations, copy.locations
        count = len(last.seconds) // 4
        expected = last.batch, last.first + count, last.first_number + count, path, stop
        follows = (copy.batch, copy.first, copy.first_number, next_path, next_start) == expected
        if follows and next_stop - start <= _JOINED_BYTES:
            copies[-1] = last._replace(
                seconds=last.seconds + copy.seconds, locations=[Location(path, start, next_stop)]
            )
            return
    copies.append(copy)
