"""What one run can give to another through the cache: results that it has stored, and results that are on their way."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from slurmfun._core.run.outcomes import Returned
from slurmfun._core.run.requests import Move, Release
from slurmfun._core.run.snapshot import Snapshot
from slurmfun._core.run.view import RunView
from slurmfun._format.events import Held
from slurmfun._format.ranges import Ranges

_MOST_REASONS = 1000


class Match(NamedTuple):
    """Consecutive calls of a batch of the new run are the same as the earlier run's calls from `there` on."""

    batch: int
    start: int
    stop: int
    there: int
    lineage: str = ""  # That of the batch. The earlier calls are the same only if they have it too.

    @property
    def calls_there(self) -> range:
        return range(self.there, self.there + self.stop - self.start)

    def part(self, calls_there: range) -> "Match":
        start = self.start + calls_there.start - self.there
        return Match(self.batch, start, start + len(calls_there), calls_there.start, self.lineage)


class Offer(NamedTuple):
    stored: list[tuple[Match, Returned]]
    coming: list[Match]
    outdated: list[tuple[Match, str]]  # Results that are stored but no longer hold, each with the reason.


def calls_of(matches: Iterable[Match]) -> Ranges:
    calls = Ranges()
    for match in sorted(matches, key=lambda match: match.start):
        calls.add(match.start, match.stop)
    return calls


def offer(earlier: RunView, to: Snapshot, matches: Iterable[Match]) -> Offer:
    found, snapshot = Offer([], [], []), earlier.snapshot
    is_older = (snapshot.manifest["created"], snapshot.id) < (to.manifest["created"], to.id)
    under_way = functools.cache(functools.partial(_under_way, earlier, is_older=is_older))
    for match in (each for each in matches if each.calls_there[-1] < snapshot.size):
        for span, outcome in snapshot.outcomes.spans(match.calls_there):
            if outcome is None:
                found.coming.extend(map(match.part, under_way(match.lineage).within(span.start, span.stop).spans()))
            elif isinstance(outcome, Returned) and _is_offered(snapshot, outcome.batch, match.lineage):
                job = None if outcome.job is None else snapshot.jobs[outcome.job]
                if not (job and snapshot.is_kept_despite_memory(job)):
                    found.stored.append((match.part(span), outcome))
            elif isinstance(outcome, Returned) and snapshot.batches[outcome.batch].lineage != match.lineage:
                found.outdated.append((match.part(span), "an input has been computed again"))
    return found


def releases(run: Snapshot, offers: Sequence[Offer], changes: str) -> Release:
    """The request that lets the held calls run, apart from those whose results are on offer.

    `changes` says how the run differs from an earlier one, which explains the calls that no offer has.
    """
    promised, moves = Ranges(), []
    for each in offers:
        promised |= calls_of([*each.coming, *(match for match, _ in each.stored)])
    outdated: dict[int, list[tuple[Match, str]]] = {}  # By batch.
    for match, reason in (item for each in offers for item in each.outdated):
        outdated.setdefault(match.batch, []).append((match, reason))
    for batch in run.held_for(Held.CACHE):
        calls, explained = batch.pending - promised, Ranges()
        reasons: dict[str, None] = {}
        for match, reason in outdated.get(batch.id, ()):
            if len(calls.within(match.start, match.stop)) > len(explained.within(match.start, match.stop)):
                explained |= calls.within(match.start, match.stop)
                reasons[reason] = None
        if changes and calls - explained:
            explained, reasons = calls, {changes: None} | reasons
        miss = (len(explained), list(reasons)[:_MOST_REASONS]) if explained else None
        moves.append(Move(batch.id, calls, {"miss": miss}))
    return Release(moves)


def _is_offered(run: Snapshot, batch: int, lineage: str) -> bool:
    """Calls that were resubmitted with other code are not what the run's key stands for."""
    request = run.batches[batch]
    has_lineage = request.lineage == lineage or request.held is Held.INPUTS
    return has_lineage and bool(run.settings[request.settings].policy.cache)


def _under_way(run: RunView, lineage: str, *, is_older: bool) -> Ranges:
    """The calls that will end without our doing anything.

    Calls that are themselves waiting for the cache count only in an older run, so no two runs wait for each other.
    """
    snapshot, calls = run.snapshot, Ranges()
    batches = {id: batch for id, batch in snapshot.active.items() if _is_offered(snapshot, id, lineage)}
    if run.is_driven:
        for batch in (each for each in batches.values() if is_older or not each.request.held):
            calls |= batch.pending | batch.to_retry
    elif snapshot.manifest["scheduler"] != "local":  # Local jobs end with their driver.
        alive = [job for job in snapshot.live_jobs if not job.status.over and not job.dismissed]
        pools = {job.pool for job in alive if job.call is None}
        for batch in (each for each in batches.values() if each.opened and each.pool.id in pools):
            calls |= batch.pending
        for job in alive:
            if job.call is not None and job.batch in batches and job.call in batches[job.batch].pending:
                calls.add(job.call, job.call + 1)
    return calls
