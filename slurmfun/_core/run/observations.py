"""What a process can find out for itself about a run. Each of these goes in through `RunState.observe`."""

from typing import NamedTuple

from slurmfun._core.run.actions import Action
from slurmfun._core.run.figures import History
from slurmfun._core.run.limits import Limits, Question
from slurmfun._core.run.model import Answer, Batch, Change, Journal, Submission, TrackedJob
from slurmfun._format.events import Record
from slurmfun._format.status import JobStatus, SbatchReply


class JobSeen(NamedTuple):
    job: TrackedJob
    status: JobStatus


class JournalFound(NamedTuple):
    submission: Submission
    name: str


class RecordsRead(NamedTuple):
    journal: Journal
    records: list[Record]


class JournalsRead(NamedTuple):
    """Every journal that may have news has been read, as far as they can be seen."""


class Reopened(NamedTuple):
    """The user has opened the run again, so results that could not be seen before are looked for once more."""


class LogRead(NamedTuple):
    job: TrackedJob
    tail: str | None


class SlicesFenced(NamedTuple):
    batch: Batch
    last_holders: dict[int, str]


class SbatchReplied(NamedTuple):
    submission: int
    reply: SbatchReply


class LimitsRead(NamedTuple):
    question: Question
    limits: Limits


class HistoryRead(NamedTuple):
    history: History


class HistoryWritten(NamedTuple):
    """The history has all of the run's figures, as far as it can be written."""


class ChangeReplied(NamedTuple):
    change: Change
    answer: Answer


class StartsClaimed(NamedTuple):
    holders: dict[TrackedJob, str]


class WritesTried(NamedTuple):
    """Why the run directory could not be written this time, or None if all went well."""

    error: str | None


class Done(NamedTuple):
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
    | LimitsRead
    | HistoryRead
    | HistoryWritten
    | ChangeReplied
    | StartsClaimed
    | WritesTried
    | Done
)
