"""Where each file of a run lives, and what the files that workers read contain."""

from __future__ import annotations

from typing import TypedDict

FORMAT = 1

# How a worker exits, besides 0. After 0 or EXIT_RAISED its journal is complete, seen yet or not.
EXIT_RAISED = 81
EXIT_BROKEN = 82
EXIT_CANNOT_STORE = 83


class Manifest(TypedDict):
    format: int
    id: str
    name: str
    created: float
    calls: int
    calls_per_pickle: int  # Of arguments.
    scheduler: str


class Assignment(TypedDict):
    """What the jobs of one submission are to do."""

    lane: int
    batch: int | None  # None: claim slices from every batch of the lane.
    calls: list[int]  # Range edges. Task n of the array runs the nth of these calls.
    calls_per_pickle: int
    function: int
    code: int | None
    path: list[str]
    shared_disk: bool
    ranked: bool
    max_continues: int | None  # None: not a checkpointing run.
    fs_timeout: float


class BatchFile(TypedDict):
    calls: list[int]  # Range edges.
    slices: list[int]  # The first call of each slice; empty when each call has a job.
    attempt: int
    continues: int


class Layout:
    """Paths are plain strings: they may belong to another machine."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.packages = f"{root.rpartition('/')[0]}/.packages"
        self.manifest = f"{root}/manifest.json"
        self.arguments = f"{root}/arguments"
        self.argument_index = f"{root}/arguments.index"
        self.ledger = f"{root}/ledger"
        self.lease = f"{root}/lease"
        self.mirrored = f"{root}/mirrored.json"

    def entry(self, number: int) -> str:
        return f"{self.ledger}/{number:06}.json"

    def function(self, edition: int) -> str:
        return f"{self.root}/editions/{edition}/function"

    def classes(self, edition: int) -> str:
        return f"{self.root}/editions/{edition}/classes"

    def code(self, edition: int) -> str:
        return f"{self.root}/editions/{edition}/code"

    def origins(self, edition: int) -> str:
        return f"{self.root}/editions/{edition}/origins.json"

    def lane(self, lane: int) -> str:
        return f"{self.root}/lanes/{lane}"

    def batch(self, lane: int, batch: int) -> str:
        return f"{self.lane(lane)}/{batch}.json"

    def skips(self, lane: int, batch: int) -> str:
        return f"{self.lane(lane)}/{batch}.skip"

    def claims(self, batch: int) -> str:
        return f"{self.root}/claims/{batch}"

    def script(self, submission: int) -> str:
        return f"{self.root}/submissions/{submission}.sh"

    def assignment(self, submission: int) -> str:
        return f"{self.root}/submissions/{submission}.json"

    def receipt(self, submission: int) -> str:
        return f"{self.root}/submissions/{submission}.job"

    def journals(self, submission: int) -> str:
        return f"{self.root}/journals/{submission}"

    def journal(self, submission: int, job: str, restart: int, rank: int) -> str:
        return f"{self.journals(submission)}/{job}.{restart}.{rank}"

    def logs(self, submission: int) -> str:
        return f"{self.root}/logs/{submission}"

    def log(self, submission: int, job: str) -> str:
        return f"{self.logs(submission)}/{job}.log"

    def signals(self, start: str) -> str:
        return f"{self.root}/signals/{start}"

    def call_dir(self, index: int) -> str:
        return f"{self.root}/calls/{index}"
