"""What one run can give to another through the cache: results that it has stored, and results that are on their way."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from slurmfun._core.run.model import Batch, Job
from slurmfun._core.run.outcomes import Returned
from slurmfun._core.run.snapshot import Snapshot
from slurmfun._core.run.state import RunState
from slurmfun._format.events import Held
from slurmfun._format.ranges import Ranges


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


def calls_of(matches: Iterable[Match]) -> Ranges:
    calls = Ranges()
    for match in sorted(matches, key=lambda match: match.start):
        calls.add(match.start, match.stop)
    return calls


def offer(state: RunState, snapshot: Snapshot, matches: Iterable[Match], *, is_driven: bool, is_older: bool) -> Offer:
    """The state and its snapshot are those of the earlier run."""
    found = Offer([], [])
    under_way = functools.cache(functools.partial(_under_way, state, is_driven=is_driven, is_older=is_older))
    for match in matches:
        for span, outcome in (
            snapshot.outcomes.spans(match.calls_there) if match.calls_there[-1] < snapshot.size else ()
        ):
            if outcome is None:
                found.coming.extend(map(match.part, under_way(match.lineage).within(span.start, span.stop).spans()))
            elif isinstance(outcome, Returned) and _is_offered(state.batches[outcome.batch], match.lineage):
                job = None if outcome.job is None else snapshot.jobs[outcome.job]
                if not (job and snapshot.is_kept_despite_memory(job)):
                    found.stored.append((match.part(span), outcome))
    return found


def _is_offered(batch: Batch, lineage: str) -> bool:
    """Calls that were resubmitted with other code are not what the run's key stands for."""
    return bool(batch.pool.policy.cache) and (batch.request.lineage == lineage or batch.request.held is Held.INPUTS)


def _under_way(state: RunState, lineage: str, *, is_driven: bool, is_older: bool) -> Ranges:
    """The calls that will end without our doing anything.

    Calls that are themselves waiting for the cache count only in an older run, so no two runs wait for each other.
    """
    calls = Ranges()
    for batch in (batch for batch in state.calls.active.values() if _is_offered(batch, lineage)):
        if is_driven and (is_older or not batch.request.held):
            calls |= batch.pending
            calls |= batch.to_retry
        elif batch.opened and batch.pool.policy.workers and any(map(_is_alive, batch.pool.live.values())):
            calls |= batch.pending
    if not is_driven:
        jobs = (job for job in state.jobs.live.values() if (its := job.pending_in()) and _is_offered(its, lineage))
        calls |= Ranges.of(sorted(job.call for job in jobs if job.call is not None and _is_alive(job)))
    return calls


def _is_alive(job: Job) -> bool:
    return not job.status.over and not job.dismissed
