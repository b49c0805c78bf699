"""Whether a failed call goes again, and with how much more."""

import math

from slurmfun._core.causes import CAUSES, Again
from slurmfun._core.run.model import Batch
from slurmfun._format.events import Cause
from slurmfun._format.status import JobStatus
from slurmfun._options import Resources, RetryPolicy


def covers_exception(batch: Batch, types: list[str]) -> bool:
    policy = _policy(batch)
    return policy is not None and not set(policy["on"]).isdisjoint(types)


def resources_for_retry(batch: Batch, cause: Cause, given: JobStatus) -> Resources | None:
    """What to ask for next time, or None if the failure is final."""
    policy, resources = _policy(batch), batch.pool.resources
    again = CAUSES[cause].again
    if policy is None or again is Again.NEVER:
        return None
    if again is Again.WITH_MORE_MEMORY:
        option = next((name for name in ("mem_per_cpu", "mem_per_gpu") if name in resources), "mem")
        now, cap = int(resources.get(option, given.mem or 0)), policy["max_mem"]
        if cap and option != "mem" and given.mem:
            cap = cap * now // given.mem  # The cap is on the job's memory, whichever way it is asked for.
        return _grow(resources, option, now, policy["mem"], cap)
    if again is Again.WITH_MORE_TIME:
        # Slurm rounds a limit up to minutes, and growth within the same minute would be none.
        now = max(int(resources.get("time", 0)), given.time_limit or 0)
        return _grow(resources, "time", now, policy["time"], policy["max_time"])
    return resources


def limits_for_retry(batch: Batch, cause: Cause) -> dict[str, float] | None:
    """For a call that has exceeded a limit of its own, the limits of the next try, or None if the failure is final."""
    if (policy := _policy(batch)) is None:
        return None
    if cause is Cause.TIME_LIMIT:
        name, now, factor, cap = "time", batch.time_per_call or 0, policy["time"], policy["max_time"]
    else:
        name, now, factor, cap = "mem", batch.mem_per_call or 0, policy["mem"], policy["max_mem"]
    grown = min(now * factor, cap or math.inf)
    return batch.request.limits | {name: grown} if grown > now else None


def _policy(batch: Batch) -> RetryPolicy | None:
    policy = batch.pool.policy.retries
    return policy if policy and batch.request.retries < policy["times"] else None


def _grow(resources: Resources, option: str, now: int, factor: float, cap: int | None) -> Resources | None:
    grown = math.ceil(now * factor)
    grown = min(grown, cap or grown)
    return resources | {option: grown} if grown > now else None
