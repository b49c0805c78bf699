"""The user's cancellations and resubmissions, as ledger events. They are worked out when their turn comes."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from slurmfun._core import decide, summary
from slurmfun._core.model import Batch, Raised, Verdict
from slurmfun._core.plan import Plan
from slurmfun._core.state import CANCELLED, FAILED, RunState
from slurmfun._format.events import Cause, Edition, Event, Failed, Fault
from slurmfun._format.ranges import Ranges
from slurmfun._options import Layer, merge
from slurmfun._runs import creation
from slurmfun._runs.tracker import Request

_WITHOUT_RESULT = re.compile(b"[%c%c]+" % (FAILED, CANCELLED))


def failed_calls(state: RunState, among: Ranges | None = None) -> Ranges:
    if not state.counts[FAILED] and not state.counts[CANCELLED]:
        return Ranges()
    failed = Ranges(edge for match in _WITHOUT_RESULT.finditer(bytes(state.status)) for edge in match.span())
    return failed if among is None else failed & among


def cancel(calls: Ranges | None = None, seen: RunState | None = None) -> Request:
    """`seen` is the run as a look has shown it. The jobs that it found dead keep their own cause."""
    if seen is None:
        return Request(_cancellations, calls)
    deaths = [
        Failed(verdict.batch.id, Ranges([failed.start, failed.stop]), verdict.fault)
        for failed, verdict in failures(seen, calls)
        if isinstance(verdict, Verdict) and verdict.fault.job is not None
    ]

    def events(state: RunState, calls: Ranges | None) -> list[Event]:
        unjudged = [
            death
            for death in deaths
            if (batch := state.active.get(death.batch))
            and batch.outstanding & death.calls
            and death.fault.job in state.jobs
        ]
        return [*unjudged, *_cancellations(state, calls)]

    return Request(events, calls)


def _cancellations(state: RunState, calls: Ranges | None) -> Sequence[Event]:
    return decide.cancellations(state, calls, Fault(Cause.CANCELLED, "the call was cancelled"))


def resubmit(
    seen: RunState, calls: Ranges | None, edition: Edition, files: creation.Files, overrides: Layer
) -> Request:
    """`seen` is the run as the user has it. A look, or a full disk, keeps its failures out of the ledger."""
    seen_to_fail, editions = failed_calls(seen, calls), len(seen.editions)

    def events(state: RunState, calls: Ranges | None) -> list[Event]:
        plan = Plan()
        older = (batch for batch in state.active.values() if batch.request.edition < editions)
        unjudged = [(batch, found) for batch in older if (found := batch.outstanding & seen_to_fail)]
        for batch, indices in failed_by_batch(state, calls) + unjudged:
            jobs = summary.call_attempts(state, indices.edges[0])
            plan.request(
                batch,
                indices,
                merge(batch.lane.resources, overrides),
                edition=len(state.editions),
                attempt=batch.request.attempt + 1 + (jobs[-1].status.restarts if jobs else 0),
                retries=0,
                continues=0,
                reason="",
            )
        return [edition, *plan.events] if plan.events else []

    return Request(events, calls, lambda view: creation.add_edition(view, edition, files), edition)


def failures(state: RunState, among: Ranges | None = None) -> Iterator[tuple[range, Raised | Verdict]]:
    """The calls without a result, in stretches that share an outcome: a million cancelled calls are one."""
    for span in failed_calls(state, among).spans():
        start = span.start
        while start < span.stop:
            outcome, stop = state.outcome(start), state.same_outcome_until(start, span.stop)
            if isinstance(outcome, Raised | Verdict):
                yield range(start, stop), outcome
            start = stop


def failed_by_batch(state: RunState, among: Ranges | None) -> list[tuple[Batch, Ranges]]:
    return [(outcome.batch, Ranges([calls.start, calls.stop])) for calls, outcome in failures(state, among)]
