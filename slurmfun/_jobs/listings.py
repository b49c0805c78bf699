"""The latest listing of each cluster's queue, by which a job is checked just before it is cancelled or changed.

A listing that the monitor has just got is good enough, and commands that come together share one. They do not wait for
the monitor's next tick, which may be far off, or held up by accounting.
"""

import asyncio
import time
from collections.abc import Sequence
from typing import NamedTuple

from slurmfun._format.owners import Owner
from slurmfun._jobs.scheduler import Listing, Scheduler, array_of, listed_as

OwnedJob = tuple[str, Owner]  # The id of a job or of an array, and which one is meant by it.

_FRESH_SECONDS = 1  # No controller can lose its state, start again and give an id out anew in this time.
_SLOW_SECONDS = 5  # An answer that took longer may have waited while this process was suspended.
_LAG_SECONDS = 30  # Some sites answer squeue from a cache, so a new job may take this long to be listed.


class _Answer(NamedTuple):
    queue: dict[str, Listing]
    others: set[str]
    asked_at: float  # These are on the wall clock, since the monotonic one stops while a laptop sleeps.
    arrived_at: float

    def serves(self, arrays: set[str], others: set[str], wanted_at: float) -> bool:
        """Whether it is fresh, and lacks none of these arrays only because of when or how it was asked for."""
        is_fresh = 0 <= time.time() - self.arrived_at < _FRESH_SECONDS
        is_fresh &= self.arrived_at - self.asked_at < _SLOW_SECONDS
        missing = arrays - self.queue.keys()
        return is_fresh and (not missing or (self.asked_at >= wanted_at and missing & others <= self.others))


class Listings:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._latest: dict[str, _Answer] = {}
        self._expected: dict[tuple[str, str], float] = {}  # The new arrays that no listing has had, and until when.
        self._asking = asyncio.Lock()

    def expect(self, cluster: str, array: str) -> None:
        """Note that sbatch has just given this id."""
        self._expected[cluster, array] = time.time() + _LAG_SECONDS

    async def ask(self, cluster: str, others: Sequence[str]) -> dict[str, Listing]:
        """A new listing of the user's jobs, and of the arrays in `others` whoever has submitted them."""
        asked_at = time.time()
        queue = await self._scheduler.queue(cluster, others)
        self._latest[cluster] = _Answer(queue, set(others), asked_at, time.time())
        for (its_cluster, array), deadline in list(self._expected.items()):
            if asked_at > deadline or (its_cluster == cluster and array in queue):
                del self._expected[its_cluster, array]
        return queue

    async def sort_out(
        self, cluster: str, jobs: Sequence[OwnedJob], *, only_waiting: bool = False
    ) -> tuple[list[str], list[OwnedJob]]:
        """The ids of those jobs that are their owners', and the jobs that are too new to be listed."""
        arrays = {(array_of(id), owner) for id, owner in jobs}
        queue = await self._fresh_queue(cluster, arrays)
        own = set()
        for array, owner in arrays:
            listing = queue.get(array_of(listed_as(array, queue)))
            if listing and listing.belongs_to(owner):
                own.add((array, owner))
        not_listed_yet = [(id, owner) for id, owner in jobs if (cluster, array_of(id)) in self._expected]
        ids = [id for id, owner in jobs if (array_of(id), owner) in own]
        if only_waiting:
            statuses = {id: queue[array_of(id)].jobs.get(id) for id in ids}
            ids = [id for id, status in statuses.items() if status and status.state == "PENDING"]
        return ids, not_listed_yet

    async def _fresh_queue(self, cluster: str, arrays: set[OwnedJob]) -> dict[str, Listing]:
        wanted_at = time.time()
        others = {array for array, owner in arrays if not owner.paths}
        async with self._asking:
            for _ in range(2):  # After that, it is the controller that is slow.
                latest = self._latest.get(cluster)
                if latest and latest.serves({array for array, _ in arrays}, others, wanted_at):
                    return latest.queue
                queue = await self.ask(cluster, list(others))
            return queue
