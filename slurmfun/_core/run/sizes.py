"""What a run's jobs ask for where its options say "auto". `_core/sizing.py` has the rule."""

import math
from collections.abc import Iterable

from slurmfun._core import sizing
from slurmfun._core.run.limits import Limits, asked_for
from slurmfun._core.run.model import Batch, Pool, TrackedJob
from slurmfun._core.run.retries import own_ceiling
from slurmfun._core.run.state import RunState
from slurmfun._core.sizing import Need
from slurmfun._format.layout import Manifest
from slurmfun._options import Resources, amount_of, learned_options, without_auto

# Growth ends here where nothing else ends it.
_UTMOST = {"mem": 64 << 20, "time": 30 * 86400}


def learned_in(manifest: Manifest, pool: Pool) -> list[str]:
    """The options that the pool's jobs learn. Local jobs have no limits to learn."""
    return [] if manifest["scheduler"] == "local" else learned_options(pool.resources)


def ceiling(pool: Pool, option: str, limits: Limits) -> int:
    """The most that a job may grow to."""
    return int(min(limits.most(option), own_ceiling(pool, option) or math.inf, _UTMOST[option]))


class Sizes:
    """The requests for one array: the jobs of a batch, or else a pool's workers."""

    def __init__(self, state: RunState, pool: Pool, batch: Batch | None, limits: Limits, now: float) -> None:
        """`now` is the cluster's time."""
        self._state, self._pool, self._limits, self._now = state, pool, limits, now
        self._batches = [batch] if batch else pool.busy()
        self._size = batch.request.size if batch else 0
        self._needs: dict[str, Need] = {}
        self.options = [option for option in learned_in(state.manifest, pool) if self.ceiling(option)]

    def for_new_jobs(self) -> Resources:
        requests = {option: sizing.first_request(self.need(option), self.default(option)) for option in self.options}
        return self._resources_with(requests)

    def for_waiting_jobs(self, present: Resources, figures_then: dict[str, int]) -> Resources:
        """They keep each request that is not worth changing."""
        requests = {}
        for option in self.options:
            need, has = self.need(option), self._amount(present, option)
            if not has:
                requests[option] = sizing.first_request(need, None)
            elif sizing.is_worth_changing(need, has, figures_then[option]):
                requests[option] = need.request
            else:
                requests[option] = asked_for(present, option)
        return self._resources_with(requests)

    def is_more(self, wanted: Resources, present: Resources) -> bool:
        return any(self._amount(wanted, option) > self._amount(present, option) > 0 for option in self.options)

    def _amount(self, resources: Resources, option: str) -> int:
        return asked_for(resources, option) or self.default(option) or 0

    def _resources_with(self, requests: dict[str, int | None]) -> Resources:
        """The pool's resources with these requests, as far as the calls' kills and the ceilings allow."""
        fixed, least = without_auto(self._pool.resources), {option: self.least(option) for option in requests}
        amounts = {}
        for option, request in requests.items():
            amount, ceiling = max(request or 0, least[option]), self.ceiling(option)
            if amount or (self.default(option) or 0) > ceiling:  # A QOS may allow less than its partition gives.
                amounts[option] = min(amount or ceiling, ceiling)
        if "time" in amounts:
            amounts["time"] = max(amounts["time"], amount_of(fixed, "time_min"))
        return self._limits.narrowed(fixed | self._limits.within_one(amounts, fixed | least)) if amounts else fixed

    def ceiling(self, option: str) -> int:
        return ceiling(self._pool, option, self._limits)

    def default(self, option: str) -> int | None:
        return self._pool.defaults.get(option) or self._limits.default(self._pool.resources, option)

    def need(self, option: str) -> Need:
        if option not in self._needs:
            running = self._state.jobs.running
            so_far = self._longest_so_far(running) if option == "time" else 0
            self._needs[option] = self._state.figures.needs(option).of(self._size, len(running), so_far)
        return self._needs[option]

    def _longest_so_far(self, running: Iterable[TrackedJob]) -> float:
        """A call that is still running needs at least the time that it has had."""
        alike = (job for job in running if job.call is not None and self._state.figures.size_of(job.call) <= self._size)
        return max((self._now - job.began() for job in alike if job.began()), default=0)

    def exceeded(self, option: str) -> int:
        """The most with which one of these calls has been killed, or else 0."""
        return max((batch.request.exceeded.get(option, 0) for batch in self._batches), default=0)

    def least(self, option: str) -> int:
        """What these calls need because they have been killed, or else 0."""
        had = self.exceeded(option)
        return had and sizing.after_kill(option, had, self.default(option))
