"""Reading what squeue, sacct and scontrol print, from Slurm 20.11 on.

Site wrappers print banners, and names may hold anything, so every row is framed by separators of
our own and whatever does not fit the frame is passed over. Times arrive as epoch seconds.
"""

import functools
import math
import os
import re
from collections.abc import Iterator
from dataclasses import replace

from slurmfun._format.status import ENDED, JobStatus, Usage, memory_peaks, merge_usage
from slurmfun._jobs.scheduler import Listing, array_of
from slurmfun._options import parse_slurm_time

SEPARATOR = "|\x1f"  # With a control character, which no name or path has.

QUEUE_FORMAT = (
    "ArrayJobID,ArrayTaskID,JobID,State,RestartCnt,exit_code,SubmitTime,StartTime,EndTime,PreemptTime,TimeLimit,"
    "tres-alloc,NodeList,Reason,Name,Command,StdOut,StdErr,WorkDir,UserName,"
).replace(",", f":0{SEPARATOR},")[:-1]
ACCOUNT_FORMAT = (
    "JobID,JobIDRaw,State,ExitCode,Submit,Start,End,ElapsedRaw,TotalCPU,MaxRSS,MaxVMSize,MaxDiskRead,"
    "MaxDiskWrite,AllocTRES,TimelimitRaw,NodeList,TRESUsageInMax,JobName,WorkDir"
)

_ROW_START = re.compile(rf"^(\d+){re.escape(SEPARATOR)}(\d[\d,:%.-]*|N/A){re.escape(SEPARATOR)}", re.MULTILINE)
_ACCOUNT_ID = re.compile(r"(\d+)(?:_(\d+)|_\[([\d,:%-]+)\]|\+\d+)?(\.\S+)?")
_ENDS_OF_A_START = ("REQUEUED", "PREEMPTED", "NODE_FAIL", "RESIZING")
_SIZE = re.compile(r"([\d.]+)([KMGTP]?)")


class TasksCutShortError(Exception):
    """squeue has listed only the beginning of a long range of tasks."""


def parse_queue(text: str) -> dict[str, Listing]:
    listings: dict[str, Listing] = {}
    pieces = _ROW_START.split(text)
    for array, task, rest in zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True):
        status, about = _parse_queue_row(rest)
        if array not in listings:
            listings[array] = replace(about, jobs={})
        if "..." in task:
            raise TasksCutShortError
        # Tasks that wait for the same reason share a row.
        jobs = [array] if task == "N/A" else [f"{array}_{index}" for index in _indices(task)]
        listings[array].jobs.update(dict.fromkeys(jobs, status))
    return listings


@functools.lru_cache(maxsize=2048)  # Most rows are the same from one tick to the next.
def _parse_queue_row(row: str) -> tuple[JobStatus, Listing]:
    """The job's status, and what all the tasks of its array have in common."""
    raw_id, state, restarts, code, submit, start, end, preempt, limit, tres, nodes, reason, *about = row.split(
        SEPARATOR
    )
    ended = state in ENDED
    ran = bool(nodes) or state != "CANCELLED"
    exit_code, signal = _exit(code) if ended and ran else (None, None)
    mem, cpus, gpus = _allocation(tres)
    status = JobStatus(
        state=state,
        reason="" if reason == "None" else reason,
        nodes=nodes,
        raw_id=raw_id,
        restarts=_integer(restarts) or 0,
        submitted=_integer(submit),
        started=_integer(start) if ran else None,
        ended=_integer(end) if ended else None,
        exit_code=exit_code,
        signal=signal,
        time_limit=parse_slurm_time(limit),
        mem=mem,
        cpus=cpus,
        gpus=gpus,
        preempted=ended and (_integer(preempt) or 0) >= (_integer(start) or math.inf),
    )
    name, script, log, errors, cwd, user = about[-7:-1] if len(about) > 6 else [""] * 6
    return status, Listing(name, script, log, errors, cwd, user)


def parse_account(text: str) -> dict[str, Listing]:
    """The jobs whose own row and steps have all ended, with their usage merged over the steps."""
    listings: dict[str, Listing] = {}
    steps: dict[str, list[JobStatus]] = {}
    earlier: dict[str, Usage] = {}
    width = ACCOUNT_FORMAT.count(",") + 1
    for fields in (line.split(SEPARATOR) for line in text.split("\n")):
        # A newline in a name cuts the row short, but only after the figures.
        if len(fields) < width - 1 or not (match := _ACCOUNT_ID.fullmatch(fields[0])):
            continue
        array, task, tasks, step = match.groups()
        status = _parse_account_row(fields)
        for job in [f"{array}_{index}" for index in _indices(task or tasks)] if task or tasks else [array]:
            if step:
                steps.setdefault(job, []).append(status)
            else:
                about = Listing(name=fields[width - 2], cwd=fields[-1])
                listing = listings.setdefault(array, about)
                jobs = listing.jobs
                # A row before this one is of an earlier start, or else of an older job that had the same id.
                is_requeued = job in jobs and jobs[job].state in _ENDS_OF_A_START
                earlier[job] = _with_start(earlier[job], jobs[job], steps[job]) if is_requeued else {}
                if not is_requeued:
                    listing.first_submitted[job] = status.submitted or 0
                jobs[job], steps[job] = status, []
    for job, its_steps in steps.items():
        jobs = listings.get(array_of(job), Listing()).jobs
        status = jobs.pop(job, JobStatus())
        if status.over and all(step.over for step in its_steps):
            jobs[job] = replace(
                status,
                usage=merge_usage(earlier[job], status.usage, *(step.usage for step in its_steps)),
                step_out_of_memory=any(step.state == "OUT_OF_MEMORY" for step in its_steps),
                accounted=bool(its_steps) or not status.started,  # Steps reach the database separately.
            )
    return listings


def _with_start(earlier: Usage, start: JobStatus, steps: list[JobStatus]) -> Usage:
    """Add one more start to what a job's earlier starts have used."""
    elapsed = (earlier.get("earlier_elapsed") or 0) + (start.usage["elapsed"] or 0)
    return merge_usage(earlier, *(memory_peaks(each.usage) for each in (start, *steps)), {"earlier_elapsed": elapsed})


def _parse_account_row(fields: list[str]) -> JobStatus:
    _, raw_id, state, code, submit, start, end, elapsed, cpu, rss, vm, read, written, tres, limit, nodes = fields[:16]
    ran = nodes != "None assigned"
    exit_code, signal = _exit(code) if ran else (None, None)
    mem, cpus, gpus = _allocation(tres)
    peaks = _amounts(fields[16])
    usage: Usage = {
        "elapsed": _integer(elapsed) or None,
        "cpu_time": _cpu_seconds(cpu) or None,
        # A job that ended between two samples shows 0, which means "not measured".
        "max_rss": _bytes(rss) or None,
        "max_vmsize": _bytes(vm) or None,
        "disk_read": _bytes(read) if _bytes(rss) else None,
        "disk_write": _bytes(written) if _bytes(rss) else None,
        "gpu_mem": _bytes(peaks.get("gres/gpumem", "")) or None,
        "gpu_util": _integer(peaks.get("gres/gpuutil", "")) if _bytes(peaks.get("gres/gpumem", "")) else None,
    }
    return JobStatus(
        state=state.partition(" ")[0],
        nodes=nodes if ran else "",
        raw_id=raw_id,
        submitted=_integer(submit),
        started=_integer(start) if ran else None,
        ended=_integer(end),
        exit_code=exit_code,
        signal=signal,
        time_limit=(_integer(limit) or 0) * 60 or None,
        mem=mem,
        cpus=cpus,
        gpus=gpus,
        usage=usage,
    )


def parse_config(text: str) -> dict[str, str]:
    return dict(re.findall(r"^(\w+) *= (.*)$", text, re.MULTILINE))


def expand_log_pattern(listing: Listing, job: str, *, errors: bool = False) -> str:
    """Where a job that slurmfun did not lay out writes its output or, with `errors`, its standard error."""
    status = listing.jobs[job]
    array, _, task = job.partition("_")
    has_own_file = errors and listing.error_pattern not in ("", "(null)", "N/A")
    pattern = listing.error_pattern if has_own_file else listing.log_pattern
    # For an array, squeue may give the default name of a plain job.
    if pattern in ("", "(null)") or (task and re.search(r"/slurm-[\d_]+\.out$", pattern)):
        pattern = f"slurm-{job}.out"
    raw_id = status.raw_id or array
    first_node = re.sub(r"\[(\d+).*", r"\1", status.nodes).partition(",")[0]
    words = {
        "A": array,
        "a": task or "4294967294",
        "j": raw_id,
        "J": raw_id,
        "N": first_node,
        "n": "0",
        "t": "0",
    }
    words |= {"s": "batch", "u": listing.user, "x": listing.name, "%": "%"}

    def substitute(match: re.Match[str]) -> str:
        word = words.get(match[2], match[0])
        return word.zfill(int(match[1] or 0)) if word.isdigit() else word

    return os.path.join(listing.cwd, re.sub(r"%(\d*)(.)", substitute, pattern))


def _indices(text: str) -> Iterator[int]:
    """The tasks in `0-2,8-14:2%4`."""
    for first, last, step in re.findall(r"(\d+)(?:-(\d+))?(?::(\d+))?", text.partition("%")[0]):
        yield from range(int(first), int(last or first) + 1, int(step or 1))


def _exit(text: str) -> tuple[int | None, int | None]:
    """Exit code and signal, from `code:signal` or from the wait status that older squeues print."""
    code, colon, signal = text.partition(":")
    status = _integer(code)
    if status is None or status >> 16:
        return None, None
    status, number = (status, int(signal)) if colon else (status >> 8, status & 0x7F)
    return (None, number) if number else (status, None)


def _allocation(tres: str) -> tuple[int | None, int | None, int | None]:
    """MiB on each node, and CPUs and GPUs in all. GPUs are there only if the site accounts for them."""
    amounts = _amounts(tres)
    nodes, cpus, gpus = (_integer(amounts.get(name, "")) for name in ("node", "cpu", "gres/gpu"))
    mem = _bytes(amounts.get("mem", ""))
    return mem and (mem >> 20) // (nodes or 1), cpus, gpus


def _amounts(tres: str) -> dict[str, str]:
    return {name: amount for name, _, amount in (item.partition("=") for item in tres.split(","))}


def _cpu_seconds(text: str) -> float:
    whole, _, fraction = text.partition(".")
    return (parse_slurm_time(whole) or 0) + float(f"0.{fraction or 0}")


def _bytes(text: str) -> int | None:
    match = _SIZE.fullmatch(text)
    return int(float(match[1]) * 1024 ** " KMGTP".index(match[2] or " ")) if match else None


def _integer(text: str) -> int | None:
    return int(text) if text.isdecimal() else None
