"""What a process can find out for itself about a run. Each of these goes in through `RunState.observe`."""

from dataclasses import dataclass

from slurmfun._core.actions import Action
from slurmfun._core.model import Batch, Job, Journal, Submission
from slurmfun._format.events import Record
from slurmfun._format.status import JobStatus, SbatchReply


@dataclass(frozen=True)
class JobSeen:
    job: Job
    status: JobStatus


@dataclass(frozen=True)
class JournalFound:
    submission: Submission
    name: str


@dataclass(frozen=True)
class RecordsRead:
    journal: Journal
    records: list[Record]


@dataclass(frozen=True)
class JournalsRead:
    """Every journal that may have news has been read, as far as they can be seen."""


@dataclass(frozen=True)
class Reopened:
    """The user has opened the run again, so results that could not be seen before are looked for once more."""


@dataclass(frozen=True)
class LogRead:
    job: Job
    tail: str | None


@dataclass(frozen=True)
class SlicesFenced:
    batch: Batch
    last_holders: dict[int, str]


@dataclass(frozen=True)
class SbatchReplied:
    submission: int
    reply: SbatchReply


@dataclass(frozen=True)
class WritesTried:
    """Why the run directory could not be written this time, or None if all went well."""

    error: str | None


@dataclass(frozen=True)
class Done:
    """This action has been carried out, so `decide` need not ask for it again."""

    action: Action


Observation = (
    JobSeen
    | JournalFound
    | RecordsRead
    | JournalsRead
    | Reopened
    | LogRead
    | SlicesFenced
    | SbatchReplied
    | WritesTried
    | Done
)
