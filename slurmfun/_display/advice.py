"""The request to make next time: what the hungriest job needed, and some room to spare."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator

from slurmfun._core.run import measures
from slurmfun._core.run.job_snapshot import JobSnapshot
from slurmfun._core.run.outcomes import Aborted, State
from slurmfun._core.run.snapshot import Snapshot
from slurmfun._display.usage import JobRow
from slurmfun._format import slots
from slurmfun._format.events import Cause
from slurmfun._format.status import Usage
from slurmfun._log import plural
from slurmfun._options import MEMORY_OPTIONS, format_duration, format_size, learned_options, several_tasks

_SPARE_MEMORY, _SPARE_TIME = 1.2, 1.5
_AFTER_A_KILL = 2  # A killed job shows only that it needed more, not how much.
_LEAST_MIB = 100
_NOTABLE_CACHE = 0.5  # The share of the peak that a job must have read or written for that to be mentioned.
_CPU_NOISE = 0.2
_BUSY_ENOUGH = 0.7


def advise(snapshot: Snapshot, rows: list[JobRow]) -> list[str]:
    policy = snapshot.settings[-1].policy
    own_limits = {stop.failure for stop in snapshot.stops.values()}
    # A kill that a retry has made up for says less than the retry's own figures.
    failures = (outcome.failure for _, outcome in snapshot.outcomes.failures() if isinstance(outcome, Aborted))
    failures = (failure for failure in failures if failure not in own_limits)
    killed = {snapshot.jobs[failure.job].id: failure.cause for failure in failures if failure.job is not None}
    killed |= dict.fromkeys((job.id for job in snapshot.kept_despite_memory), Cause.OUT_OF_MEMORY)
    # Jobs that all failed early say nothing about what the work needs.
    worked = any(row.state == State.finished or row.calls_run > 1 for row in rows)
    measured = rows if worked else []
    ranks = max((job.ranks for job in snapshot.jobs.values()), default=1)
    needed = {job.id: job.usage.get("needed_rss") for job in snapshot.jobs.values()}
    learned = learned_options(snapshot.resources)
    # A site may give more CPUs with more memory, and those are of no use to slots.
    plain = (job for job in snapshot.jobs.values() if not ("mem" in learned and "mem" in job.resources))
    is_whole = any(map(_has_whole_nodes, plain))
    out_of_memory = [row for row in rows if killed.get(row.job) is Cause.OUT_OF_MEMORY]
    # A whole node is paid for however little of its memory is asked for, and a site may refuse such a request.
    asks_for_memory = any(job.resources.get(name) for job in snapshot.jobs.values() for name in MEMORY_OPTIONS)
    # Where each slot has its memory, a job that had less would only have fewer slots.
    per_slot = slots.memory_of(policy.slots)
    is_settled = per_slot or (is_whole and not asks_for_memory)
    advice = list(_memory([] if is_settled or "mem" in learned else measured, out_of_memory, needed, ranks))
    could_learn = ["mem"] if advice and "mem" not in learned else []
    advice += _slot_memory(snapshot, per_slot << 20) if per_slot and worked else ()
    if not policy.checkpoint:  # Such jobs are meant to reach their limit.
        out_of_time = [row for row in rows if killed.get(row.job) is Cause.TIME_LIMIT]
        on_time = list(_time([] if "time" in learned else measured, out_of_time))
        advice += on_time
        could_learn += ["time"] if on_time and "time" not in learned and not policy.workers else []
    if could_learn and not (per_slot or snapshot.manifest["executor"] or snapshot.manifest["scheduler"] == "local"):
        options = ", ".join(f'{option}="auto"' for option in could_learn)
        advice.append(f"with {options}, jobs would ask for what the function needs by themselves")
    if any(row.slots for row in rows):
        return [*advice, *_own_limits(snapshot), *_slots(measured)]
    cpus = _spare_cpus(snapshot, measured) if is_whole else _cpus(measured, ranks)
    return [*advice, *_own_limits(snapshot), *cpus]


def _has_whole_nodes(job: JobSnapshot) -> bool:
    """Whether it has asked for them, or has got far more CPUs than it has asked for."""
    is_plain = not (several_tasks(job.resources) or {"mincpus", "cpus_per_gpu"} & job.resources.keys())
    given = job.cpus_on_node or job.status.cpus or 0
    return bool(job.resources.get("exclusive")) or (is_plain and given > 2 * int(job.resources.get("cpus_per_task", 1)))


def _own_limits(snapshot: Snapshot) -> Iterator[str]:
    """This is about the calls that were stopped while their jobs went on."""
    failures = (outcome.failure for _, outcome in snapshot.outcomes.failures() if isinstance(outcome, Aborted))
    stops = {stop.failure for stop in snapshot.stops.values()}
    causes = Counter(failure.cause for failure in failures if failure in stops)
    if count := causes[Cause.TIME_LIMIT]:
        yield f"{plural(count, 'call')} ran for longer than time_per_call: raise it, or give retries=Retry(1, time=2)"
    if count := causes[Cause.OUT_OF_MEMORY]:
        yield f'{plural(count, "call")} ran out of memory in a slot: give each slot more, as in slots={{"mem": ...}}'


def _slot_memory(snapshot: Snapshot, limit: int) -> Iterator[str]:
    if any(stop.failure.cause is Cause.OUT_OF_MEMORY for stop in snapshot.stops.values()):
        return
    if (peak := measures.highest_peak(snapshot)) and peak * _SPARE_MEMORY < limit:
        facts = f"each slot had {format_size(limit)}, the heaviest call {format_size(peak)}"
        yield f'{facts}: use slots={{"mem": "{_size(peak * _SPARE_MEMORY)}"}}'


def _slots(rows: list[JobRow]) -> Iterator[str]:
    """Each figure is weighted by the time that is paid for."""
    rows = [row for row in rows if row.slots and row.slots_busy is not None and row.elapsed]
    if not (paid := sum((row.slots or 0) * (row.elapsed or 0) for row in rows)):
        return
    busy = sum((row.slots or 0) * (row.elapsed or 0) * (row.slots_busy or 0) for row in rows) / paid
    if busy < _BUSY_ENOUGH:
        yield f"the slots were busy {busy:.0%} of the time: fewer nodes or workers, or more calls, would waste less"


def _spare_cpus(snapshot: Snapshot, rows: list[JobRow]) -> Iterator[str]:
    """On a whole node, asking for fewer CPUs changes nothing."""
    busiest, given = _most(row.cpus_used for row in rows), _most(row.cpus for row in rows)
    enough = max(1, math.ceil(busiest - _CPU_NOISE))
    if rows and 2 * enough <= given and not snapshot.settings[-1].policy.launch:
        used = f", and the busiest used {busiest:.1f}" if busiest else ""
        slots = '"auto"' if enough == 1 else f'{{"cpus": {enough}}}'
        yield f"Slurm gave each job {given:.0f} CPUs{used}: run several calls at once, with slots={slots}"


def _memory(rows: list[JobRow], killed: list[JobRow], needed: Usage, ranks: int) -> Iterator[str]:
    """Slurm's peak may include the page cache, which fills what it is given. So a job's own figure comes first."""
    peak, asked = _most(needed[row.job] or row.max_rss for row in rows), _most(row.mem for row in rows)
    doubtful = [row for row in rows if row.max_rss == peak and not needed[row.job]]
    may_be_cache = any((row.disk_read or 0) + (row.disk_write or 0) > peak * _NOTABLE_CACHE for row in doubtful)
    if limit := _most(row.mem for row in killed):
        more = _size(max(limit * _AFTER_A_KILL, peak * _SPARE_MEMORY))
        yield f'{plural(len(killed), "job")} ran out of memory with {format_size(limit)}: try mem="{more}"'
    elif peak:
        facts = (f"asked for {format_size(asked)}, " if asked else "") + f"peak {format_size(peak)}"
        facts += " (which may include cached files, so less may do)" if may_be_cache else ""
        if ranks > 1:  # The peak is one rank's, and `mem` is for all the ranks on a node.
            cpus_per_rank = max(1, _most(row.cpus for row in rows) // ranks)
            yield f'{facts} in one rank: use mem_per_cpu="{_size(peak * _SPARE_MEMORY / cpus_per_rank)}"'
        else:
            yield f'{facts}: use mem="{_size(peak * _SPARE_MEMORY)}"'


def _time(rows: list[JobRow], killed: list[JobRow]) -> Iterator[str]:
    longest, asked = _most(row.elapsed for row in rows), _most(row.time_limit for row in rows)
    if limit := _most(row.time_limit for row in killed):
        more = _duration(max(limit * _AFTER_A_KILL, longest * _SPARE_TIME))
        yield f'{plural(len(killed), "job")} ran out of time with {format_duration(limit)}: try time="{more}"'
    elif longest:
        facts = (f"asked for {format_duration(asked)}, " if asked else "") + f"longest {format_duration(longest)}"
        yield f'{facts}: use time="{_duration(longest * _SPARE_TIME)}"'


def _cpus(rows: list[JobRow], ranks: int) -> Iterator[str]:
    busiest, asked = _most(row.cpus_used for row in rows), _most(row.cpus for row in rows)
    enough = max(1, math.ceil(busiest / ranks - _CPU_NOISE))
    if busiest and enough * ranks < asked:
        yield f"asked for {asked:.0f} CPUs, the busiest job used {busiest:.1f}: use cpus={enough}"


def _most(figures: Iterable[float | None]) -> float:
    return max(filter(None, figures), default=0)


def _size(n_bytes: float) -> str:
    """Rounded up to two digits."""
    mib = max(_LEAST_MIB, math.ceil(n_bytes / 2**20))
    if mib >= 10_000 or mib % 1024 == 0:
        return f"{math.ceil(mib / 1024)}G"
    step = 10 ** (len(str(mib)) - 2)
    return f"{math.ceil(mib / step) * step}M"


def _duration(seconds: float) -> str:
    step = 60 if seconds <= 600 else 300 if seconds <= 6 * 3600 else 3600
    return format_duration(math.ceil(seconds / step) * step)
