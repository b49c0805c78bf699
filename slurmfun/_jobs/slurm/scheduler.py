"""The Slurm scheduler: which command does what."""

import asyncio
import math
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from slurmfun._core.run.limits import Limits
from slurmfun._core.run.submit_limit import Queue, queue_of
from slurmfun._format.ranges import Ranges
from slurmfun._format.status import Refusal
from slurmfun._jobs.scheduler import (
    AccountingOffError,
    Estimate,
    JobRequest,
    Listing,
    RefusedError,
    UnavailableError,
    first_cluster,
)
from slurmfun._jobs.slurm import changes, estimates, limits, parsers, replies
from slurmfun._jobs.slurm.commands import Commands, error_line
from slurmfun._options import Options, Resources, to_flags
from slurmfun._site.link import Link
from slurmfun._worker.script import WARNING_SIGNAL

_CONFIG_LIFETIME = 600
_LIMITS_LIFETIME = 60
_IDS_IN_AN_ARGUMENT = 20
_NOW_SECONDS = 5
_LONGEST_PAUSE = 15
_PASSING_ERROR_SECONDS = 600  # An error that lasts longer is taken for a machine that is not set up for Slurm.


@dataclass
class _SubmitQueue:
    """Submissions that share a limit go one at a time, so that a full queue is not asked by each run in turn."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    opens_at: float = 0
    pause: float = 0


class Slurm:
    name = "slurm"
    shortest_interval = 0.5

    def __init__(self, link: Link) -> None:
        self.commands = Commands(link)
        self.array_limit: int | None = None
        self._link = link
        self._submit_queues: dict[Queue, _SubmitQueue] = {}
        self._failing_since: float | None = None
        self._had_jobs_at: dict[str, float] = {}
        self._limits: dict[str, tuple[float, Limits]] = {}
        self._reading_limits = asyncio.Lock()
        self._configs: dict[str, tuple[float, dict[str, str]]] = {}

    async def submit(self, request: JobRequest) -> tuple[str, str]:
        argv = [
            "--parsable",
            *to_flags(await self._resolve_exclusive(request.resources)),
            *_own_flags(request),
        ]
        argv += [request.script, *request.arguments]
        line = self._submit_queues.setdefault(queue_of(request.resources), _SubmitQueue())
        async with line.lock:
            await asyncio.sleep(line.opens_at - time.monotonic())
            try:
                accepted = await self._sbatch(argv, request)
            except RefusedError as refusal:
                accepted = await self._handle_refusal(refusal, argv, request, line)
            line.pause = 0
            return accepted

    async def _handle_refusal(
        self, refusal: RefusedError, argv: list[str], request: JobRequest, line: _SubmitQueue
    ) -> tuple[str, str]:
        """Learn from a refusal and raise it. If a full queue may really be a limit of zero, ask once more to tell."""
        cluster, tasks = first_cluster(request.resources), len(request.tasks or [0])
        if refusal.kind is Refusal.TOO_LARGE:
            if request.tasks is None:  # The array is one that the script asks for itself.
                raise RefusedError(Refusal.FINAL, str(refusal))
            await self._lower_array_limit(cluster, request.tasks.edges[-1])
        if refusal.kind is not Refusal.FULL or tasks > 1:
            raise refusal
        line.pause = min(_LONGEST_PAUSE, 1 + 1.5 * line.pause)
        line.opens_at = time.monotonic() + line.pause
        if not replies.PER_USER_LIMIT.search(str(refusal)) or await self._has_jobs(cluster):
            raise refusal
        # Nothing of the user's is in the way now. If one job is still too many, it always will be.
        try:
            return await self._sbatch(argv, request)
        except RefusedError as again:
            if again.kind is not Refusal.FULL or await self._has_jobs(cluster):
                raise
            raise RefusedError(Refusal.FINAL, str(again)) from None

    async def _sbatch(self, argv: list[str], request: JobRequest) -> tuple[str, str]:
        output = await self.commands.sbatch(argv, request.environment, request.cwd, replies.SLEEPING)
        failing_since = self._failing_since or time.monotonic()
        self._failing_since = None  # Any other answer ends a series of errors that may pass.
        try:
            return replies.read_sbatch(output)
        except replies.MayPassError as error:
            if time.monotonic() > failing_since + _PASSING_ERROR_SECONDS:
                raise RefusedError(Refusal.FINAL, str(error)) from None
            self._failing_since = failing_since
            raise

    async def _has_jobs(self, cluster: str) -> bool:
        """A recent yes is not checked again, since the worst that it can cause is a wait."""
        if time.monotonic() > self._had_jobs_at.get(cluster, -math.inf) + _LONGEST_PAUSE:
            await self.queue(cluster)
        return cluster in self._had_jobs_at

    async def _lower_array_limit(self, cluster: str, refused: int) -> None:
        config = await self.config(cluster, fresh=True)
        limits = [
            config["MaxArraySize"],
            *re.findall(r"max_array_tasks=(\d+)", config["SchedulerParameters"]),
        ]
        limit = min(map(int, limits))
        self.array_limit = limit if limit < refused else refused // 2  # A site's plugin may have a lower limit.

    async def _resolve_exclusive(self, resources: Resources) -> Resources:
        """`exclusive="prefer"` takes whole nodes only if they would start now."""
        if resources.get("exclusive") != "prefer":
            return resources
        whole = resources | {"exclusive": True}
        start = (await estimates.ask(self.commands, whole, {})).start
        if start and start.timestamp() < (await self._link.connect()).now() + _NOW_SECONDS:
            return whole
        return {name: value for name, value in resources.items() if name != "exclusive"}

    async def estimate(self, resources: Resources, options: Options) -> Estimate:
        return await estimates.ask(self.commands, await self._resolve_exclusive(resources), options)

    async def queue(self, cluster: str, others: Sequence[str] = ()) -> dict[str, Listing]:
        """`--array` is not used, as it leaves out the tasks beyond the MaxArraySize of this machine's slurm.conf."""
        base = [
            "squeue",
            *await self._cluster_flag(cluster),
            "--all",
            "--noheader",
            f"--Format={parsers.QUEUE_FORMAT}",
        ]
        listings = await self._list(*base, "--me", "--states=all")
        # Before 22.05, `--states=all` leaves out live jobs in some rare states.
        if int((await self.config(cluster))["SLURM_VERSION"].partition(".")[0]) < 22:
            for array, live in (await self._list(*base, "--me")).items():
                listings.setdefault(array, live).jobs.update(live.jobs)
        self._had_jobs_at.pop(cluster, None)
        if any(not status.over for listing in listings.values() for status in listing.jobs.values()):
            self._had_jobs_at[cluster] = time.monotonic()
        if missing := sorted(set(others) - listings.keys()):
            listings |= await self._list(*base, "--states=all", f"--jobs={','.join(missing)}")
        return listings

    async def _list(self, *argv: str) -> dict[str, Listing]:
        output = await self.commands.attempt(*argv)
        if "Invalid job id specified" in output.err:
            return {}
        # A wrapper may lose the exit code, and an empty answer would end every job.
        if output.code or (
            re.search(r"^(squeue: error|slurm_load_\w+ error)", output.err, re.MULTILINE) and not output.out
        ):
            raise UnavailableError(error_line(output))
        try:
            return parsers.parse_queue(output.out)
        except parsers.TasksCutShortError:  # A wrapper has dropped the variable that asks for all of them.
            return await self._list(*argv, "--array")
        except ValueError:
            raise UnavailableError("squeue's answer was cut short") from None

    async def account(self, cluster: str, jobs: Sequence[str]) -> dict[str, Listing]:
        output = await self.commands.attempt(
            *("sacct", *await self._cluster_flag(cluster), "--noheader", "--parsable2", "--noconvert", "--duplicates"),
            *(
                f"--delimiter={parsers.SEPARATOR}",
                f"--format={parsers.ACCOUNT_FORMAT}",
                f"--jobs={','.join(jobs)}",
            ),
        )
        if "accounting storage is disabled" in output.err:
            raise AccountingOffError
        if output.code or "DBD_GET_JOBS_COND failure" in output.err:
            raise UnavailableError(error_line(output))
        return parsers.parse_account(output.out)

    async def forgets_after(self, cluster: str) -> float:
        return float((await self.config(cluster))["MinJobAge"].partition(" ")[0])

    async def cancel(self, cluster: str, jobs: Sequence[str]) -> None:
        output = await self.commands.attempt("scancel", *await self._cluster_flag(cluster), *_compact(jobs))
        if output.code and not re.search("already complet|Invalid job id", output.err):
            if "permission denied" in output.err.lower():
                raise RefusedError(Refusal.FINAL, error_line(output))
            raise UnavailableError(error_line(output))

    async def throttle(self, cluster: str, array: str, running: int) -> None:
        # scontrol reports an error for the tasks that have ended, but still updates the others.
        await self.commands.attempt(
            "scontrol", *await self._cluster_flag(cluster), "update", f"JobId={array}", f"ArrayTaskThrottle={running}"
        )

    async def exclude(self, cluster: str, array: str, nodes: str) -> None:
        await self.commands.attempt(
            "scontrol", *await self._cluster_flag(cluster), "update", f"JobId={array}", f"ExcNodeList={nodes}"
        )

    async def change(self, cluster: str, jobs: Sequence[str], before: Resources, after: Resources) -> bool:
        if not (fields := changes.fields_for(before, after)):
            return fields is not None
        flags, named = await self._cluster_flag(cluster), _compact(jobs)
        for some in _in_arguments(named):
            if not changes.is_made(await self.commands.attempt("scontrol", *flags, "update", f"JobId={some}", *fields)):
                return False
        return True

    async def limits(self, resources: Resources) -> Limits:
        cluster, key = first_cluster(resources), str(resources)
        async with self._reading_limits:
            read_at, found = self._limits.get(key, (-math.inf, Limits()))
            if time.monotonic() > read_at + _LIMITS_LIFETIME:
                flags, config = await self._cluster_flag(cluster), await self.config(cluster)
                found = await limits.ask(self.commands, flags, config, resources)
                self._limits[key] = time.monotonic(), found
        return found

    async def refusal(self, resources: Resources) -> RefusedError | None:
        refusal = await estimates.refusal(self.commands, resources)
        return refusal and RefusedError(refusal.kind, await estimates.explain(self.commands, resources, str(refusal)))

    async def reschedule(self, cluster: str, job: str, delay: int, dependency: str) -> None:
        """Change when a waiting job may start, or raise RefusedError."""
        changes = f"JobId={job}", f"StartTime=now+{delay}", f"Dependency={dependency}"
        if (
            output := await self.commands.attempt("scontrol", *await self._cluster_flag(cluster), "update", *changes)
        ).code:
            raise RefusedError(Refusal.FINAL, error_line(output))

    async def show(self, cluster: str, *what: str) -> str:
        """What scontrol shows, or nothing where a site keeps that from its users."""
        return (await self.commands.attempt("scontrol", *await self._cluster_flag(cluster), "show", *what)).out

    async def config(self, cluster: str, *, fresh: bool = False) -> dict[str, str]:
        read_at, config = self._configs.get(cluster, (0, {}))
        if fresh or not config or time.monotonic() > read_at + _CONFIG_LIFETIME:
            shown = await self.show(cluster, "config")
            # Some sites keep scontrol from their users. The defaults then err on the careful side.
            config = {"ClusterName": "", "MaxArraySize": "1001", "MinJobAge": "0", "SchedulerParameters": ""}
            config |= {"SLURM_VERSION": "20.11"} | parsers.parse_config(shown)
            self._configs[cluster] = time.monotonic(), config
        return config

    async def _cluster_flag(self, cluster: str) -> list[str]:
        """Naming a cluster needs slurmdbd, so the default one goes unnamed."""
        return [f"--clusters={cluster}"] if cluster and cluster != (await self.config(""))["ClusterName"] else []


def _own_flags(request: JobRequest) -> list[str]:
    flags = []
    if request.tasks:
        flags.append(f"--array={_spans(request.tasks)}" + (f"%{request.throttle}" if request.throttle else ""))
    if request.logs:
        log = request.logs.replace("%", "%%") + ("/%A_%a.log" if request.tasks else "/%j.log")
        flags += [f"--output={log}", f"--error={log}", "--open-mode=append", "--ignore-pbs"]
    if request.warn_before:
        flags += [f"--signal=B:{WARNING_SIGNAL}@{request.warn_before}", "--requeue"]
    return flags


def _compact(jobs: Sequence[str]) -> list[str]:
    """`7_1 7_2 7_3` as `7_[1-3]`, which is one request to the controller instead of three."""
    tasks: dict[str, Ranges] = {}
    for array, _, task in (job.partition("_") for job in jobs if "_" in job):
        tasks.setdefault(array, Ranges()).add(int(task), int(task) + 1)
    return [job for job in jobs if "_" not in job] + [f"{array}_[{_spans(its)}]" for array, its in tasks.items()]


def _in_arguments(ids: list[str]) -> list[str]:
    """Lists of these ids, with commas, that are short enough for one argument each."""
    return [",".join(ids[start : start + _IDS_IN_AN_ARGUMENT]) for start in range(0, len(ids), _IDS_IN_AN_ARGUMENT)]


def _spans(tasks: Ranges) -> str:
    return ",".join(f"{span[0]}-{span[-1]}" for span in tasks.spans())
