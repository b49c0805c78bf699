"""Reading the bytes of results and arguments. Unpickling them is left to the caller's thread.

A result that is not where it was recorded to be may only be late, so it is waited for. After `fs_timeout` it is
reported as lost, which fails its call, so that the user can resubmit it.
"""

import asyncio
import math
import time
import weakref
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from slurmfun._core.run.diagnosis import job_on
from slurmfun._core.run.outcomes import Outcome, Returned
from slurmfun._core.run.requests import ReportLost
from slurmfun._core.run.snapshot import Snapshot
from slurmfun._errors import SlurmfunError, WaitTimeoutError
from slurmfun._format import archive, arguments, journal, nfs
from slurmfun._format.events import Location
from slurmfun._format.layout import RELATIVE
from slurmfun._format.ranges import Ranges
from slurmfun._run.open_run import OpenRun
from slurmfun._run.results.storage import Storage
from slurmfun._site import files
from slurmfun._site.link import despite_outages

_FETCH_BYTES = 2 * archive.LARGEST_FILE_BYTES
_FETCH_OUTCOMES = 500
_OWN_ERRORS = 1000  # Up to so many calls in a row each get an error of their own.
_RETRY_SECONDS = 0.5

_missing_since: weakref.WeakKeyDictionary[OpenRun, dict[Location, float]] = weakref.WeakKeyDictionary()


class Fetched(NamedTuple):
    calls: range
    outcome: Outcome
    location: Location | None
    covers: range  # The calls whose records are at the location. `payloads` has one for each.
    payloads: Sequence[bytes | memoryview | None] = ()
    file: str | None = None  # A large value is not read, but left in this file on this machine.
    name: str = ""  # That of a call which has failed, by its arguments.

    def own_payloads(self) -> Sequence[bytes | memoryview | None]:
        return self.payloads[self.calls.start - self.covers.start : self.calls.stop - self.covers.start]

    def missing(self) -> list[int]:
        if all(payloads := self.own_payloads()):
            return []
        return [index for index, payload in zip(self.calls, payloads, strict=True) if payload is None]


def deadline_in(timeout: float | None) -> float | None:
    """A user's timeout bounds the wait for a file that is late, but not the time that reading takes."""
    return None if timeout is None else time.monotonic() + timeout


async def outcomes(run: OpenRun, calls: range, deadline: float | None = None, rank: int = 0) -> list[Fetched]:
    """As many of these calls as have ended in a row, and fit in a few megabytes."""
    fetched = await _intact_outcomes(run, calls, deadline, rank)
    failed = [item.calls.start for item in fetched if not isinstance(item.outcome, Returned) and len(item.calls) == 1]
    names = await run.names.fetch(failed)
    return [item._replace(name=names.get(item.calls.start, "")) for item in fetched] if names else fetched


async def _intact_outcomes(run: OpenRun, calls: range, deadline: float | None, rank: int) -> list[Fetched]:
    attempt = 0
    while wanted := _choose(run, calls, rank):
        # The second attempt copies a damaged file into the mirror again, and later ones go to the original.
        fetched = await despite_outages(lambda: _read(run.storage, wanted, original=attempt > 1))  # noqa: B023
        damaged, since = [item for item in fetched if item.missing()], _missing_since.setdefault(run, {})
        if since and any(item.location in since and all(item.payloads) for item in fetched):
            since.clear()  # What kept this one away has passed, so any other that is missing gets a new wait.
        if not damaged:
            return fetched
        missing = [item.location for item in damaged if item.location]
        first, position = damaged[0], fetched.index(damaged[0])
        if intact := range(first.calls.start, first.missing()[0]):
            return [*fetched[:position], first._replace(calls=intact)]
        if position:
            return fetched[:position]
        if attempt == 0:
            await run.storage.forget({location.path for location in missing})
        elif attempt > 1 and await _has_waited(run, missing, deadline):
            if not isinstance(first.outcome, Returned):
                return [first]  # The ledger has the exception's type and text.
            overdue = [item for item, at in zip(damaged, missing, strict=True) if since[at] <= since[missing[0]]]
            await _report_lost(run, overdue, rank)
        attempt += 1
    return []


def _choose(run: OpenRun, calls: range, rank: int) -> list[Fetched]:
    chosen: list[Fetched] = []
    size, is_packed = 0, bool(run.snapshot.settings and run.snapshot.settings[0].policy.workers)
    for span, outcome in run.snapshot.outcomes.spans(calls):
        if outcome is None or len(chosen) >= _FETCH_OUTCOMES:
            break
        if not outcome.locations and is_packed and len(span) > _OWN_ERRORS:
            chosen += _alike(run.snapshot, span, outcome)
            break
        if not outcome.locations:
            chosen += [Fetched(range(at, at + 1), outcome, None, span) for at in span[: _FETCH_OUTCOMES - len(chosen)]]
            continue
        location = outcome.locations[min(rank, len(outcome.locations) - 1)]
        size += location.stop - location.start
        if chosen and size > _FETCH_BYTES:
            break
        chosen.append(Fetched(span, outcome, location, outcome.calls if isinstance(outcome, Returned) else span))
    return chosen


def _alike(snapshot: Snapshot, calls: range, outcome: Outcome) -> Iterator[Fetched]:
    """Many calls that have ended for one reason share an error, apart from those that a job has carried."""
    start = calls.start
    for index in [*snapshot.carried(calls), calls.stop]:
        for part in filter(None, (range(start, index), range(index, min(index + 1, calls.stop)))):
            yield Fetched(part, outcome, None, calls)
        start = index + 1


async def _read(storage: Storage, wanted: list[Fetched], *, original: bool) -> list[Fetched]:
    first, locations = wanted[0], [item.location for item in wanted if item.location]
    is_large = first.location and first.location.stop - first.location.start > _FETCH_BYTES
    if is_large and isinstance(first.outcome, Returned) and not original and await storage.make_local(locations):
        file = storage.local.root + locations[0].path
        intact = await asyncio.to_thread(journal.is_intact_in, file, locations[0].start, locations[0].stop)
        return [first._replace(file=file) if intact else first._replace(payloads=[None])]
    read = iter(await (storage.read_original if original else storage.read)(locations) if locations else [])
    return [_with_payloads(item, next(read) or b"") if item.location else item for item in wanted]


def _with_payloads(item: Fetched, data: bytes) -> Fetched:
    numbers = item.outcome.numbers_in_records if isinstance(item.outcome, Returned) else item.covers
    return item._replace(payloads=journal.payloads(data, numbers))


async def _has_waited(run: OpenRun, missing: list[Location], deadline: float | None) -> bool:
    """Whether the first of these has had `fs_timeout` to appear. If not, this pauses before the next attempt."""
    directory, since, now = run.storage.directory, _missing_since[run], time.monotonic()
    if not await directory.exists(directory.layout.manifest):
        raise directory.deleted()
    if missing[0] not in since:  # The wait begins for all that are missing, so that a thousand do not take turns.
        sizes, outcomes = await directory.link.call(files.sizes_in_run, directory.root), run.snapshot.outcomes
        locations = (each for _, end in outcomes.spans(range(outcomes.size)) if end for each in end.locations)
        missing = [*missing, *(each for each in locations if sizes.get(each.path, 0) < each.stop)]
    for location in missing:
        since.setdefault(location, now)
    if now > since[missing[0]] + run.snapshot.settings[-1].policy.fs_timeout:
        return True
    if deadline is not None and now > deadline:
        raise WaitTimeoutError(f"a stored result of run {run.snapshot.id} cannot be read yet; try again in a moment")
    await asyncio.sleep(_RETRY_SECONDS)
    return False


async def report_those_lost(run: OpenRun, calls: Ranges) -> None:
    """Fail those of these calls whose results the cluster no longer has. A job has already waited for them.

    A copy in the mirror does not count, because jobs cannot read it.
    """
    storage, directory = run.storage, run.storage.directory
    if not await directory.exists(directory.layout.manifest):
        return
    stored = [(span, end) for span, end in run.snapshot.outcomes.among(calls) if isinstance(end, Returned)]
    places = list({end.locations[0] for _, end in stored})
    await directory.link.each(nfs.refresh, [(directory.root + path,) for path in {place.path for place in places}])
    checks = await directory.link.each(journal.is_intact_in, [(directory.root + path, *at) for path, *at in places])
    harmed = {place for place, is_intact in zip(places, checks, strict=True) if not is_intact}
    suspect = [Fetched(span, end, end.locations[0], end.calls) for span, end in stored if end.locations[0] in harmed]
    damaged = [item._replace(payloads=[None]) for item in suspect if len(item.covers) == 1]
    if shared := [item for item in suspect if len(item.covers) > 1]:  # Only some of their records may be damaged.
        damaged += filter(Fetched.missing, await _read(storage, shared, original=True))
    if damaged:
        await _report_lost(run, damaged, rank=0)


async def _report_lost(run: OpenRun, damaged: list[Fetched], rank: int) -> None:
    requests = []
    for item in damaged:
        if isinstance(item.outcome, Returned) and item.location:
            path = run.storage.directory.root + item.location.path
            if item.outcome.job is None:
                message = f"a result was reused, but its copy {path} is missing or damaged"
            else:
                job = run.snapshot.jobs[item.outcome.job]
                stored_by = job_on(job.id, job.status.nodes)
                message = f"{stored_by} stored a result, but its journal {path} is missing or damaged"
            if rank:  # The call keeps its result, which is that of the first rank.
                raise SlurmfunError(message)
            requests.append(ReportLost(Ranges.of(item.missing()), item.outcome, message))
    await run.serve(*requests)


async def argument_pickle(run: OpenRun, index: int) -> bytes:
    return (await argument_pickles(run, range(index, index + 1)))[0]


async def argument_pickles(run: OpenRun, calls: range, most_shared_bytes: float = math.inf) -> list[bytes]:
    """Those that hold the arguments of these calls. Several calls may share one.

    There are none if the copies of what the calls have in common would take more than `most_shared_bytes`.
    """
    storage, records = run.storage, list(map(arguments.parts_of, await _argument_records(run, calls)))
    gaps = [part for parts in records for part in parts if isinstance(part, range)]
    if sum(map(len, gaps)) > most_shared_bytes:
        return []
    shared: dict[range, bytes] = {}
    for gap in dict.fromkeys(gaps):
        [data] = await storage.read_original([Location(RELATIVE.arguments, gap.start, gap.stop)])
        if data is None:
            raise storage.directory.deleted()
        shared[gap] = data
    return [b"".join(shared[part] if isinstance(part, range) else part for part in parts) for parts in records]


async def _argument_records(run: OpenRun, calls: range) -> list[bytes]:
    storage = run.storage
    bounds = arguments.index_bounds(calls, run.snapshot.manifest["calls_per_pickle"])
    [index] = await storage.read_original([Location(RELATIVE.argument_index, *bounds)])
    offsets, position, pickles = arguments.parse_index(index or b""), 0, []
    while position < len(offsets) - 1:
        last = max(position + 1, bisect_right(offsets, (start := offsets[position]) + _FETCH_BYTES) - 1)
        [data] = await storage.read_original([Location(RELATIVE.arguments, start, offsets[last])])
        if data is None:
            break
        pickles += [data[offsets[at] - start : offsets[at + 1] - start] for at in range(position, last)]
        position = last
    if len(pickles) < (bounds[1] - bounds[0]) // arguments.OFFSET.size - 1:
        raise storage.directory.deleted()
    return pickles


async def stored_classes(run: OpenRun) -> list[tuple[bytes, str]]:
    """Each file of classes, with the version of Python that pickled it."""
    directory, versions = run.storage.readable, run.snapshot.class_files
    contents = await directory.link.each(files.read, [(directory.root + path,) for path in versions])
    return [(data, version) for data, version in zip(contents, versions.values(), strict=True) if data]
