"""What a run's jobs ask for where its options say "auto". `_core/sizing.py` has the rule."""

import math
from collections.abc import Iterable

from slurmfun._core import sizing
from slurmfun._core.run.limits import Limits
from slurmfun._core.run.model import Batch, Pool, TrackedJob
from slurmfun._core.run.state import RunState
from slurmfun._core.sizing import Need
from slurmfun._format.layout import Manifest
from slurmfun._options import Resources, learned_options, without_auto

# Growth ends here where nothing else ends it.
_UTMOST = {"mem": 64 << 20, "time": 30 * 86400}


def learned_in(manifest: Manifest, pool: Pool) -> list[str]:
    """The options that the pool's jobs learn. Local jobs have no limits to learn."""
    return [] if manifest["scheduler"] == "local" else learned_options(pool.resources)


def ceiling(pool: Pool, option: str, limits: Limits) -> int:
    """The most that a job may grow to."""
    retries = pool.policy.retries
    own = retries and (retries["max_mem"] if option == "mem" else retries["max_time"])
    return int(min(limits.most(option), own or math.inf, _UTMOST[option]))


class Sizes:
    """The requests for one array: the jobs of a batch, or else a pool's workers."""

    def __init__(self, state: RunState, pool: Pool, batch: Batch | None, limits: Limits, now: float) -> None:
        """`now` is the cluster's time."""
        self._state, self._pool, self._limits, self._now = state, pool, limits, now
        self._batches = [batch] if batch else pool.busy()
        self._size = batch.request.size if batch else 0
        self.options = [option for option in learned_in(state.manifest, pool) if self.ceiling(option)]

    def for_new_jobs(self) -> Resources:
        requests = {option: sizing.first_request(self.need(option), self.default(option)) for option in self.options}
        return self.resources_with(requests)

    def resources_with(self, requests: dict[str, int | None]) -> Resources:
        """The pool's resources with these requests, as far as the calls' kills and the ceilings allow."""
        resources = without_auto(self._pool.resources)
        for option, request in requests.items():
            if amount := max(request or 0, self._least(option)):
                resources[option] = min(amount, self.ceiling(option))
        return self._limits.narrowed(resources) if requests else resources

    def ceiling(self, option: str) -> int:
        return ceiling(self._pool, option, self._limits)

    def default(self, option: str) -> int | None:
        return self._limits.default(self._pool.resources, option)

    def need(self, option: str) -> Need:
        running = self._state.jobs.running
        so_far = self._longest_so_far(running) if option == "time" else 0
        return self._state.figures.needs(option).of(self._size, len(running), so_far)

    def _longest_so_far(self, running: Iterable[TrackedJob]) -> float:
        """A call that is still running needs at least the time that it has had."""
        alike = (job for job in running if job.call is not None and self._state.figures.size_of(job.call) <= self._size)
        return max((self._now - job.began() for job in alike if job.began()), default=0)

    def _least(self, option: str) -> int:
        had = max((batch.request.exceeded.get(option, 0) for batch in self._batches), default=0)
        return had and sizing.after_kill(option, had, self.default(option))
