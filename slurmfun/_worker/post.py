"""Where a worker stands: in which run, and as which start and rank of which job."""

import json
import os
from typing import NamedTuple

from slurmfun._format import archive, claims
from slurmfun._format.layout import Assignment, Layout


class Post(NamedTuple):
    layout: Layout
    submission: int
    assignment: Assignment
    job: str
    restart: int
    rank: int = 0  # Among the ranks of one call or, in a job that shares the calls, among its nodes.
    size: int = 1

    @property
    def is_shared(self) -> bool:
        return self.assignment["batch"] is None

    @property
    def start(self) -> str:
        return claims.start_name(self.job, self.restart)

    @property
    def claim_name(self) -> str:
        """The ranks of a call hold its claim together, while each node has claims of its own."""
        return f"{self.start}.{self.rank}" if self.is_shared and self.rank else self.start

    @property
    def log(self) -> str:
        return self.layout.log(self.submission, self.job)

    def journal(self, restart: int, rank: int) -> str:
        return self.layout.journal(self.submission, self.job, restart, rank)

    def moved_to(self, root: str, submission: int) -> "Post":
        layout = Layout(root)
        return self._replace(layout=layout, submission=submission, assignment=read_assignment(layout, submission))


class Task(NamedTuple):
    """Consecutive calls of one batch, which one process is to run in order."""

    root: str
    submission: int
    batch: int
    start: int
    stop: int
    attempt: int
    continues: int
    inputs: dict[str, str] | None
    deadline: float  # On the monotonic clock. After this no call but the first may begin.


def read_assignment(layout: Layout, submission: int) -> Assignment:
    with archive.open_file(layout.assignment(submission)) as file:
        assignment: Assignment = json.load(file)
    return assignment


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or os.uname().nodename
