"""A run's failures, grouped by cause. Nothing is unpickled, so this works without the user's code."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from slurmfun._core.run.outcomes import Raised
from slurmfun._core.run.snapshot import Snapshot
from slurmfun._format.ranges import Ranges

_CALLS_NAMED = 5


@dataclass(frozen=True)
class FailureGroup:
    cause: str  # Such as "ValueError at fit.py:12" or "out of memory".
    example: str  # The first one's message.
    calls: Ranges

    def first_calls(self) -> list[int]:
        return list(itertools.islice(self.calls, _CALLS_NAMED))

    def named_example(self, names: Mapping[int, str]) -> str:
        return ": ".join(filter(None, [names.get(self.calls.edges[0]), self.example]))

    def some_calls(self) -> str:
        return ", ".join(map(str, self.first_calls())) + (", ..." if len(self.calls) > _CALLS_NAMED else "")


def failure_groups(snapshot: Snapshot) -> list[FailureGroup]:
    """The commonest first."""
    groups: dict[str, FailureGroup] = {}
    for calls, outcome in snapshot.outcomes.failures():
        if isinstance(outcome, Raised):
            cause, example = outcome.type_name + (outcome.where and f" at {outcome.where}"), outcome.text
        else:
            cause, example = str(outcome.failure.cause), outcome.failure.message
        if cause not in groups:
            groups[cause] = FailureGroup(cause, example, Ranges())
        groups[cause].calls.add(calls.start, calls.stop)
    return sorted(groups.values(), key=lambda group: -len(group.calls))
