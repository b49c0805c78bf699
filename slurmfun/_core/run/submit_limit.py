"""Finding out, by being refused, how many jobs a run may have in each queue.

Submit limits come from several places, are shared with the user's other jobs, and are often not
readable. So the room is found by bisection, and now and then tried for again.

A limit belongs to a cluster, an account, a QOS or a partition. Jobs that are alike in all four are in one *queue*.
Two queues may share a limit, and then each counts the other's jobs among the user's other jobs.
"""

import sys

from slurmfun._options import Resources

Queue = tuple[object, ...]

_FIRST_WAIT = 2.0
_LONGEST_WAIT_IDLE = 30.0
_LONGEST_WAIT_BUSY = 300.0


def queue_of(resources: Resources) -> Queue:
    return tuple(resources.get(option) for option in ("clusters", "account", "qos", "partition"))


class SubmitLimit:
    def __init__(self) -> None:
        self._fits = 0
        self._too_many: int | None = None
        self._wait = _FIRST_WAIT
        self._refused_at = 0.0

    @property
    def known(self) -> bool:
        return self._too_many is not None

    def room(self, queued: int, now: float) -> int:
        """How many jobs to ask for, on top of those that the run has in the queue."""
        if self._too_many is None:
            return sys.maxsize
        if now > self._refused_at + min(self._wait, _LONGEST_WAIT_BUSY if queued else _LONGEST_WAIT_IDLE):
            return max(self._too_many, queued + 1) - queued
        return (self._fits + self._too_many) // 2 - queued

    def accepted(self, total: int) -> None:
        self._fits = max(self._fits, total)
        if self._too_many is not None and total >= self._too_many:
            self._too_many, self._wait = 2 * total, _FIRST_WAIT

    def refused(self, queued: int, total: int, now: float) -> None:
        if self._too_many is not None and total >= self._too_many:
            self._wait = min(2 * self._wait, _LONGEST_WAIT_BUSY)
        self._too_many, self._refused_at = total, now
        if self._fits >= total:
            self._fits = queued
