"""What a run's jobs run, where they run it, and by which rules. `map` stores these, and so does each resubmission."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from slurmfun._format.slots import Slots
from slurmfun._options import Resources, RetryPolicy


class Function(NamedTuple):
    """The stored function, with the classes that it and the arguments carry."""

    folder: int  # Its files are in the folder with this number, below `editions`.
    classes: dict[str, list[str]]  # For the key of each class, its module and qualified name.
    package: str  # The name of the zip file with the slurmfun that can load it.
    python_version: str
    named_by_calls: bool = False  # In an executor's run there is no one function, as each call names its own.
    digest: str = ""  # That of its pickle, if a resubmission has brought it.


class Modules(NamedTuple):
    """The user's own modules, as they were when they were stored."""

    folder: int | None  # None if there are none.
    sources: dict[str, list[str]]  # For each relative path, where the file came from and its digest.
    path: list[str]  # The entries of `sys.path` that a job on the same disk gets.
    shared_disk: bool  # Whether the jobs can see the originals.


class Program(NamedTuple):
    function: Function
    modules: Modules


@dataclass(frozen=True)
class Environment:
    """How a job starts Python. `python`, `setup`, `env` and `ship` are the options of those names."""

    python: str
    cwd: str
    setup: str = ""
    env: dict[str, str] = field(default_factory=dict)
    ship: list[str] | Literal[False] = field(default_factory=list)
    packages: str = ""  # A digest of the requirements, if the jobs run in an environment that slurmfun builds.
    asked: list[str] = field(default_factory=list, compare=False)  # What `packages=` was, without its secrets.
    # The state of each variable of the process that has asked for the calls. Over SSH the jobs get none of those.
    inherited: dict[str, str] | None = field(default=None, compare=False)

    def name(self) -> str:
        """A run notes under this name which of the built environments these settings mean."""
        return hashlib.sha256(json.dumps([self.packages, self.python, self.setup]).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Policy:
    """How calls are given to jobs, and what happens when they fail. These are the options of the same names."""

    workers: int | None = None
    chunksize: int | None = None
    idle: float | None = None
    max_running: int | None = None
    stop_on_error: bool = False
    retries: RetryPolicy | None = None
    launch: str | None = None
    checkpoint: int | None = None
    max_continues: int = 10
    fs_timeout: float = 120
    poll_interval: float | None = None
    cache: bool | str = False
    mirror: bool = True
    unattended: bool | Resources = False
    slots: Slots | None = None
    time_per_call: float | None = None


class Settings(NamedTuple):
    program: Program
    environment: Environment
    policy: Policy


def idle_seconds(idle: float | None, *, is_executor: bool) -> float:
    """How long a worker waits for more calls, given the option `idle`. Only executors and pipelines bring any."""
    return (60 if is_executor else 10) if idle is None else idle


def jobs_stop_on_error(policy: Policy) -> bool:
    """Whether the jobs themselves stop after an exception, as a follow-up job may wait in the queue behind them all."""
    return policy.stop_on_error and bool(policy.unattended) and not (policy.retries and policy.retries["on"])
