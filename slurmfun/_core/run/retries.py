"""Whether a failed call goes again, and with how much more."""

import math

from slurmfun._core.causes import CAUSES, Again
from slurmfun._core.run.limits import Limits, asked_for
from slurmfun._core.run.model import Batch, Pool, TrackedJob
from slurmfun._format.events import Cause
from slurmfun._options import MEMORY_OPTIONS, Resources, RetryPolicy, amount_of, format_duration, format_size

_GROWS = {Again.WITH_MORE_MEMORY: "mem", Again.WITH_MORE_TIME: "time"}


def covers_exception(batch: Batch, types: list[str]) -> bool:
    policy = _policy(batch)
    return policy is not None and not set(policy["on"]).isdisjoint(types)


def lacking(cause: Cause) -> str | None:
    """The option of which a job that has ended so had too little."""
    return _GROWS.get(CAUSES[cause].again)


def given_to(job: TrackedJob, option: str) -> int:
    """How much "mem" or "time" a job had, or 0 if nothing says. Slurm rounds a time limit up to minutes."""
    return job.status.given(option) or asked_for(job.resources, option) or 0


def own_ceiling(pool: Pool, option: str) -> int | None:
    """The `max_mem` or `max_time` of the pool's `Retry`."""
    if (policy := pool.policy.retries) is None:
        return None
    return policy["max_mem"] if option == "mem" else policy["max_time"]


def may_grow(batch: Batch, option: str) -> bool:
    """Whether `Retry` gives a call more of this."""
    policy = _policy(batch)
    return policy is not None and (policy["mem"] if option == "mem" else policy["time"]) > 1


def resources_for_retry(batch: Batch, cause: Cause, job: TrackedJob, most: int, limits: Limits) -> Resources | None:
    """What to ask for next time, or None if the failure is final. Growth ends at `most`."""
    policy, resources = _policy(batch), batch.pool.resources
    if policy is None or CAUSES[cause].again is Again.NEVER:
        return None
    if (option := lacking(cause)) is None:
        return resources
    had = given_to(job, option)
    if option == "time":
        name, now, factor = option, max(amount_of(resources, option), had), policy["time"]
    else:
        name = next((each for each in MEMORY_OPTIONS if each in resources), "mem")
        now, factor = amount_of(resources, name) if name in resources else had, policy["mem"]
        if name != "mem" and had:  # The ceiling is on the job's memory, whichever way it is asked for.
            most = most * (amount_of(job.resources, name) or now) // had
    grown = min(math.ceil(now * factor), most)
    return limits.narrowed(resources | {name: grown}) if grown > now else None


def why_not_more(batch: Batch, option: str, had: int, limits: Limits) -> str:
    """Words to add to a failure, if a ceiling is why the call does not go again."""
    most, own = limits.most(option), own_ceiling(batch.pool, option)
    names = [each.name for each in limits.partitions]
    if not most:
        return f". This site refuses any request for {'memory' if option == 'mem' else option}"
    if had >= most:
        return f". Partition {' or '.join(names)} allows a job at most {in_words(option, most)}"
    return f". Retry's max_{option} is {in_words(option, own)}" if own and had >= own else ""


def in_words(option: str, amount: float) -> str:
    return format_size(amount * 2**20) if option == "mem" else format_duration(amount)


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
