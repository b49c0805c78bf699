"""Which calls of later stages wait for their inputs again, when those are resubmitted."""

from collections.abc import Iterable, Mapping

from slurmfun._core.between import needs
from slurmfun._core.run.outcomes import Aborted
from slurmfun._core.run.snapshot import Snapshot
from slurmfun._core.run.view import RunView
from slurmfun._format.ranges import Ranges


def calls_to_revive(resubmitted: Mapping[str, Ranges], stages: Iterable[RunView]) -> list[tuple[RunView, Ranges]]:
    """The calls of these stages that depend, however indirectly, on those calls of the runs with those ids.

    The earliest stage comes first. A `Revive` leaves out the calls that have not failed for want of an input.
    """
    readers: dict[str, list[tuple[RunView, str]]] = {}  # For each run, the stages that need it and their names for it.
    for stage in (each for each in stages if not each.is_gone):
        for name in stage.snapshot.input_runs:
            if (id := stage.snapshot.id_of_input(name)) != stage.id:
                readers.setdefault(id, []).append((stage, name))
    found: dict[RunView, Ranges] = {}
    waiting = list(resubmitted.items())
    for id, calls in waiting:
        for stage, name in readers.get(id, ()):
            dependents = needs.dependents(stage.snapshot.needs, name, calls).within(0, stage.snapshot.size)
            if new := dependents - found.get(stage, Ranges()):
                found.setdefault(stage, Ranges()).update(new)
                waiting.append((stage.id, _with_stopped_calls(stage.snapshot, new)))
    return sorted(found.items(), key=lambda item: item[0].snapshot.manifest["created"])


def _with_stopped_calls(stage: Snapshot, calls: Ranges) -> Ranges:
    """What `stop_on_error` has cancelled because of these calls is revived with them."""
    calls = Ranges(calls.edges)
    for span, outcome in stage.outcomes.failures():
        if isinstance(outcome, Aborted) and outcome.failure.because is not None and outcome.failure.because in calls:
            calls.add(span.start, span.stop)
    return calls
