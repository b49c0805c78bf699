"""Which nodes keep killing a run's jobs.

A broken node ends its jobs at once, so it is always free, and Slurm keeps choosing it. But a call can also crash by
itself, wherever it runs. So a node is bad for the whole run only when several different calls have died on it in a row,
and a single call that keeps dying on one node avoids only that node. A job that ends well clears its node's record.
"""

import math
from collections import Counter
from dataclasses import dataclass, field

from slurmfun._core.causes import CAUSES
from slurmfun._core.run.model import Submission, TrackedJob
from slurmfun._format.events import Ended

_DIFFERENT_CALLS, _SAME_CALL = 3, 2
_MOST_NODES = 16
_SECOND_CHANCE_AFTER = 3600  # This is only for a node that has worked before, whose deaths may have been chance.


@dataclass
class _Deaths:
    calls: Counter[int] = field(default_factory=Counter)
    outside_calls: int = 0  # How many workers died before they had begun a call.
    latest: float = math.inf


class BadNodes:
    def __init__(self) -> None:
        self._deaths: dict[str, _Deaths] = {}
        self._have_worked: set[str] = set()

    def note_end(self, job: TrackedJob, event: Ended) -> None:
        node = event.status.nodes or job.nodes()
        if not node or "," in node or "[" in node:
            return  # Of several nodes, nothing says which was at fault.
        if job.has_run_a_call():
            self._have_worked.add(node)
            self._deaths.pop(node, None)
        if event.failure and CAUSES[event.failure.cause].may_be_the_node:
            call = event.blamed if job.call is None else job.call
            deaths = self._deaths.setdefault(node, _Deaths())
            if call is None:
                deaths.outside_calls += 1
            else:
                deaths.calls[call] += 1
            deaths.latest = event.status.ended or math.inf

    def to_avoid(self, submission: Submission, now: float) -> tuple[str, ...]:
        """The nodes that this submission's jobs should not get, in the order in which they first killed a job."""

        def is_bad(node: str, deaths: _Deaths) -> bool:
            if len(deaths.calls) + deaths.outside_calls >= _DIFFERENT_CALLS:
                return node not in self._have_worked or now < deaths.latest + _SECOND_CHANCE_AFTER
            repeated = [call for call, count in deaths.calls.items() if count >= _SAME_CALL]
            return any(call in batch.pending for call in repeated for batch in submission.batches())

        return tuple(node for node, deaths in self._deaths.items() if is_bad(node, deaths))[:_MOST_NODES]
