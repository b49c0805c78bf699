"""What a scheduler says about a job or a submission, in Slurm's words whichever scheduler it is."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

UNKNOWN = "UNKNOWN"
IN_ALLOCATION = "allocation "  # With its job's id, this stands for the cluster of a worker in the user's allocation.

# A job in any other state, COMPLETING included, may still be requeued.
ENDED = frozenset(
    {
        "COMPLETED",
        "FAILED",
        "CANCELLED",
        "TIMEOUT",
        "DEADLINE",
        "OUT_OF_MEMORY",
        "NODE_FAIL",
        "BOOT_FAIL",
        "PREEMPTED",
    }
)
ACTIVE = frozenset({"RUNNING", "COMPLETING", "SUSPENDED", "STOPPED", "SIGNALING", "RESIZING", "STAGE_OUT"})

# In these states, a step's row in accounting may be all that tells running out of memory from any other death.
# The row reaches the database a moment after the job's end, so it is awaited for a few seconds.
UNEXPLAINED = frozenset({"FAILED", "TIMEOUT"})
STEP_ROWS_SECONDS = 5

# Seconds for elapsed and cpu_time, and for earlier_elapsed, which is the time of the starts before the last. Bytes for
# max_rss, needed_rss, max_vmsize, disk_read, disk_write and gpu_mem. A percentage of one GPU for gpu_util.
Usage = dict[str, float | None]


@dataclass(frozen=True, slots=True)
class JobStatus:
    state: str = "PENDING"
    reason: str = ""
    nodes: str = ""
    raw_id: str = ""  # An array task has a plain id too, which log names may use.
    restarts: int = 0
    submitted: float | None = None
    started: float | None = None  # For a pending job, this is when Slurm expects it to start.
    ended: float | None = None
    exit_code: int | None = None
    signal: int | None = None
    time_limit: int | None = None  # In seconds.
    mem: int | None = None  # In MiB, on each node.
    cpus: int | None = None
    gpus: int | None = None
    step_out_of_memory: bool = False
    preempted: bool = False  # The state of a job that has ended in its grace time may not say so.
    usage: Usage = field(default_factory=dict)
    accounted: bool = False  # Whether accounting has nothing more to add.
    forgotten_for: float | None = None  # If it has left the queue, it has been over for at least this long.

    def given(self, option: str) -> int | None:
        """How much "mem" or "time" the job has."""
        return self.mem if option == "mem" else self.time_limit

    @property
    def forgotten(self) -> bool:
        return self.forgotten_for is not None

    @property
    def over(self) -> bool:
        return self.state in ENDED or self.forgotten


class Refusal(enum.Enum):
    FINAL = enum.auto()  # There is no job, and there never will be.
    FULL = enum.auto()  # There is no job, because a limit on queued jobs has been reached.
    CLOSED = enum.auto()  # There is no job, because the partition takes none for now.
    TOO_LARGE = enum.auto()  # There is no job, and the scheduler's `array_limit` has been lowered.
    LOST = enum.auto()  # The reply was lost, so a job may exist.
    STRANGE = enum.auto()  # These are not Slurm's words. They are final, unless a job turns out to exist.


class SbatchReply(NamedTuple):
    """Which array a submission turned out to have, or why it has none."""

    array: str = ""
    cluster: str = ""
    just_now: bool = False  # Whether the id came from sbatch itself, so that the array was in the queue a moment ago.
    refusal: Refusal | None = None
    words: str = ""


def merge_usage(*usages: Usage) -> Usage:
    """Take the largest of each figure, because any source can miss a peak but none invents one."""
    merged: Usage = {}
    for usage in usages:
        for name, figure in usage.items():
            if figure is not None:
                merged[name] = max(figure, merged.get(name) or 0)
    return merged


def memory_peaks(usage: Usage) -> Usage:
    return {name: usage.get(name) for name in ("max_rss", "needed_rss", "max_vmsize", "gpu_mem")}
