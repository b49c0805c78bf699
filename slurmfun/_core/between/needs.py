"""When the calls of a pipeline's stage become ready, or fail, as a pure function of the runs that they need."""

import enum
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from slurmfun._core.run.outcomes import Aborted, Outcome, Raised, Returned, State
from slurmfun._core.run.requests import Fail, Move, Release
from slurmfun._core.run.snapshot import BatchSnapshot, Snapshot
from slurmfun._format.events import Cause, Failed, Failure, Held
from slurmfun._format.ranges import Ranges
from slurmfun._format.stage_inputs import Need, Stretch


class Source(NamedTuple):
    """What is known of a run that is needed."""

    id: str
    snapshot: Snapshot | None = None  # None until it has been read.
    is_current: bool = True  # If not, a resubmission may be about to take back its failures.
    is_deleted: bool = False


class After(enum.Enum):
    """How the jobs of `after=` stand, unless one has failed."""

    MET = enum.auto()
    WAITING = enum.auto()


@dataclass
class Verdict:
    """What becomes of some held calls that have the same needs."""

    batches: list[BatchSnapshot]
    needs: list[Need]
    ready: Ranges = field(default_factory=Ranges)
    failed: list[tuple[Ranges, Failure]] = field(default_factory=list)


def judge(stage: Snapshot, sources: Mapping[str, Source], after: After | Failure = After.MET) -> list[Verdict]:
    groups: dict[tuple[int, bool], list[BatchSnapshot]] = {}
    for batch in stage.held_for(Held.INPUTS):
        key = batch.pool.settings.program.function.folder, batch.request.inputs is not None
        groups.setdefault(key, []).append(batch)
    verdicts = []
    for (function, has_been_ready), batches in groups.items():
        needs = [
            need
            for need in stage.needs
            if need.function in (None, function) and not (need.orders_only and has_been_ready)
        ]
        verdicts.append(verdict := Verdict(batches, needs))
        _judge(verdict, sources, After.MET if has_been_ready else after)
    return verdicts


def _judge(verdict: Verdict, sources: Mapping[str, Source], after: After | Failure) -> None:
    waiting, blocked = Ranges(), Ranges()
    for batch in verdict.batches:
        waiting |= batch.pending
    if isinstance(after, Failure):
        verdict.failed.append((waiting, after))
        return
    for need in verdict.needs:
        for span in waiting.within(need.start, need.stop).spans():
            for calls, failure in _unmet(need, span, sources[need.run]):
                if failure:
                    verdict.failed.append((Ranges([calls.start, calls.stop]), failure))
                    waiting.remove(calls.start, calls.stop)
                else:
                    blocked.add(calls.start, calls.stop)
    verdict.ready = waiting - blocked if after is After.MET else Ranges()


def _unmet(need: Need, calls: range, source: Source) -> Iterator[tuple[range, Failure | None]]:
    """Those of these calls whose need is not met, with a failure if it never will be."""
    snapshot, first = source.snapshot, need.call_for(calls.start)
    if source.is_deleted:
        yield calls, Failure(Cause.DEPENDENCY, f"it needs run {source.id}, which has been deleted")
    elif snapshot is None:
        yield calls, None
    elif first is None:
        if snapshot.failed:
            index = snapshot.failed.edges[0]
            yield calls, _failure(source, Need(calls.start, calls.stop, need.run, index), snapshot.outcomes[index])
        elif not snapshot.done:
            yield calls, None
    elif (need.call_for(calls[-1]) or 0) >= snapshot.size:
        message = f"it needs run {source.id} to have more calls than its {snapshot.size:,}"
        yield calls, Failure(Cause.DEPENDENCY, message) if snapshot.closed else None
    else:
        for there, outcome in snapshot.outcomes.spans(range(first, first + (len(calls) if need.step else 1))):
            own = calls[there.start - first : there.stop - first] if need.step else calls
            if not isinstance(outcome, Returned):
                yield own, _failure(source, Need(own.start, own.stop, need.run, there.start, need.step), outcome)


def _failure(source: Source, need: Need, outcome: Outcome | None) -> Failure | None:
    if not (isinstance(outcome, Raised | Aborted) and source.is_current):
        return None
    if isinstance(outcome, Raised):
        fate = "raised " + ": ".join(filter(None, [outcome.type_name, outcome.text]))
    elif outcome.failure.cause is Cause.DEPENDENCY:  # Only the two ends of a long chain are named.
        origin = outcome.failure.origin or outcome.failure.message.removeprefix("it needs ")
        message = f"it needs call {need.first} of run {source.id}, which depends on {origin}"
        return Failure(Cause.DEPENDENCY, message, need=need, origin=origin)
    else:
        fate = "was cancelled" if outcome.state is State.cancelled else f"failed: {outcome.failure.message}"
    return Failure(Cause.DEPENDENCY, f"it needs call {need.first} of run {source.id}, which {fate}", need=need)


def failing(verdict: Verdict) -> Fail:
    """The request that ends the calls whose inputs will never come."""
    pairs = itertools.product(verdict.failed, verdict.batches)
    return Fail([Failed(batch.id, own, failure) for (calls, failure), batch in pairs if (own := calls & batch.pending)])


def releases(verdict: Verdict, sources: Mapping[str, Source], files: dict[str, str]) -> Release:
    """The request that passes the ready calls on, to the cache or to be run. `files` says where their inputs lie."""
    uses_cache = any(batch.pool.settings.policy.cache for batch in verdict.batches)
    moves = []
    for lineage, calls in (_by_lineage(verdict, sources) if uses_cache else {"": verdict.ready}).items():
        for batch in verdict.batches:
            if own := calls & batch.pending:
                held = Held.CACHE if batch.pool.settings.policy.cache else None
                moves.append(Move(batch.id, own, {"held": held, "inputs": files, "lineage": lineage}))
    return Release(moves)


def _by_lineage(verdict: Verdict, sources: Mapping[str, Source]) -> dict[str, Ranges]:
    """The ready calls, grouped by a digest of where each of their inputs was computed.

    A call's fingerprint only says which calls its inputs come from. If one of those has been run twice, the two results
    may differ, and so may what is made of them.
    """
    makers: dict[int, list[object]] = {index: [] for index in verdict.ready}
    for need in (need for need in verdict.needs if not need.orders_only):
        if calls := verdict.ready.within(need.start, need.stop):
            snapshot = sources[need.run].snapshot
            assert snapshot
            whole = _makers_of_all(snapshot) if need.first is None else None
            for index in calls:
                makers[index].append(whole or snapshot.maker_of(snapshot.outcomes[need.call_for(index) or 0]))
    groups: dict[tuple[object, ...], Ranges] = {}
    for index, its_makers in makers.items():
        groups.setdefault(tuple(its_makers), Ranges()).add(index, index + 1)
    return {_digest(key) if key else "": calls for key, calls in groups.items()}


def _makers_of_all(snapshot: Snapshot) -> str:
    makers = ((snapshot.maker_of(end), len(span)) for span, end in snapshot.outcomes.spans(range(snapshot.size)))
    stretches = itertools.groupby(makers, key=lambda each: each[0])
    return _digest([(maker, sum(count for _, count in group)) for maker, group in stretches])


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


def needed(needs: Iterable[Need], calls: Ranges, sizes: Mapping[str, int]) -> dict[str, Ranges]:
    """For each of the runs in `sizes`, its calls that these calls need."""
    found: dict[str, Ranges] = {}
    for need in (need for need in needs if need.run in sizes):
        for span in calls.within(need.start, need.stop).spans():
            first, last = need.call_for(span.start), need.call_for(span[-1])
            stop = sizes[need.run] if last is None else min(last + 1, sizes[need.run])
            found.setdefault(need.run, Ranges()).add(first or 0, stop)
    return found


def dependents(needs: Sequence[Need], name: str, calls: Ranges) -> Ranges:
    """The calls that need any of these calls of the run with this name."""
    found = Ranges()
    for need in (need for need in needs if need.run == name and calls):
        if need.first is None or (not need.step and need.first in calls):
            found.add(need.start, need.stop)
        elif need.step:
            for span in calls.within(need.first, need.first + need.stop - need.start).spans():
                found.add(need.start + span.start - need.first, need.start + span.stop - need.first)
    return found


def stretches(snapshot: Snapshot, calls: Ranges) -> Iterator[Stretch]:
    for span, outcome in snapshot.outcomes.among(calls):
        assert isinstance(outcome, Returned)
        numbers, (path, *offsets) = outcome.numbers_in_records, outcome.locations[0]
        where = span.start - outcome.calls.start, (numbers.start, numbers.stop), path, (offsets[0], offsets[1])
        yield Stretch(span.start, span.stop, *where, snapshot.pickled_by(outcome))
