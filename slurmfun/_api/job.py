"""The handle of one Slurm job, array task or whole array."""

from collections.abc import Generator
from datetime import datetime, timedelta
from typing import Any, Self

from slurmfun._core.run import summary
from slurmfun._core.run.outcomes import State
from slurmfun._core.run.summary import JobStats
from slurmfun._errors import OptionError
from slurmfun._format.status import JobStatus
from slurmfun._jobs.external import ExternalJob, JobSource
from slurmfun._loop import block, bridge
from slurmfun._options import parse_duration

Timeout = float | timedelta | str | None


def seconds(timeout: Timeout) -> float | None:
    return timeout if isinstance(timeout, int | float | None) else parse_duration(timeout, "timeout")


class Job:
    """A Slurm job. Awaiting it waits for its end, and gives the job itself."""

    __module__ = "slurmfun"

    def __init__(self, source: JobSource) -> None:
        self._source = source

    @property
    def id(self) -> str:
        """`"123"` or `"123_4"`. Right after `sbatch`, this waits for Slurm's answer; see `submitted`."""
        return self._source.id or source_of(self.submitted()).id

    @property
    def state(self) -> State:
        """As far as it is known. `slurm_state` has Slurm's own word."""
        return self._source.state()

    @property
    def slurm_state(self) -> str:
        """Slurm's own word, such as `"OUT_OF_MEMORY"`."""
        return self._status.state

    @property
    def reason(self) -> str | None:
        """Why it waits, or Slurm's word for why it failed."""
        return self._status.reason or None

    @property
    def nodes(self) -> str | None:
        """Where it runs or ran, in Slurm's notation, such as `"n[1-2]"`. None until it has started."""
        return self._status.nodes or None

    @property
    def expected_start(self) -> datetime | None:
        """When Slurm expects a pending job to start, if it has an opinion."""
        return summary.local_time(self._status.started) if self.state is State.queued else None

    @property
    def stats(self) -> JobStats:
        """What is known so far. After `wait`, that includes accounting."""
        return summary.stats_of(self._status, self._source.usage())

    @property
    def _status(self) -> JobStatus:
        return self._source.representative()[1]

    def submitted(self) -> Self:
        """Wait until Slurm has accepted the job, or raise `SubmitError`."""
        return block(self._submitted())

    async def submitted_async(self) -> Self:
        """The same as `submitted`, without blocking the event loop."""
        return await bridge(self._submitted())

    async def _submitted(self) -> Self:
        if isinstance(self._source, ExternalJob):
            await self._source.until_submitted()
        return self

    def wait(self, timeout: Timeout = None) -> Self:
        """Wait until the job has ended, however it ends."""
        block(self._source.wait(seconds(timeout)))
        return self

    async def wait_async(self, timeout: Timeout = None) -> Self:
        """The same as `wait`, without blocking the event loop."""
        await bridge(self._source.wait(seconds(timeout)))
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self.wait_async().__await__()

    def log(self, tail: int | None = None) -> str:
        """The job's output, or its last `tail` lines. Empty while there is none."""
        return block(self._source.log(check_tail(tail)))

    async def log_async(self, tail: int | None = None) -> str:
        """The same as `log`, without blocking the event loop."""
        return await bridge(self._source.log(check_tail(tail)))

    def cancel(self) -> None:
        """Have Slurm cancel the job. This returns at once."""
        self._source.cancel()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and self._source.identity == source_of(other).identity

    def __hash__(self) -> int:
        return hash(self._source.identity)

    def __repr__(self) -> str:
        return f"<Job {self._source.id or '(being submitted)'} {self.state}>"


def source_of(job: Job) -> JobSource:
    return job._source  # noqa: SLF001 - This is the one way in.


def check_tail(tail: int | None) -> int | None:
    if tail is not None and (not isinstance(tail, int) or tail < 0):
        raise OptionError(f"tail must be a number of lines, not {tail!r}")
    return tail
