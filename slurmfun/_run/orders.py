"""What a supervisor can be asked about its own work. Unlike a request, an order leaves nothing in the ledger.

Apart from `Create`, an order is given on slurmfun's own loop, and the view shows its effect when `ask` returns.
"""

import enum
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from slurmfun._core.run.view import Variables
from slurmfun._format.events import Event
from slurmfun._format.layout import Files
from slurmfun._run.draft import Draft


@dataclass
class Create:
    """Store a new run in the background, and then follow it."""

    entry: list[Event]  # The first of its ledger.
    files: Files
    store: Callable[[Draft], Awaitable[bool]]  # It gives False if another run has taken this one's place.
    refusal: Exception | None = None  # If there is one, the run fails with it at once, and nothing is stored.


@dataclass
class Follow:
    """Follow the run if that is not going on, and have a tick soon."""

    expects_calls: bool = False  # Whether to go on until the run is closed, since an executor here may add to it.


@dataclass
class UseVariables:
    """Have the jobs that this process submits inherit these."""

    variables: Mapping[int, Variables]


@dataclass
class ShowCacheSource:
    """Have the view say which earlier runs the held calls wait for."""

    words: str


@dataclass
class HurryAccounting:
    """Somebody waits for the statistics of this job, or of all."""

    job: int | None = None


class Depth(enum.Enum):
    """Where an inspection looks."""

    MIRROR = enum.auto()
    DIRECTORY = enum.auto()
    SCHEDULER = enum.auto()  # It asks once, and judges the jobs that have ended while nobody drove the run.


@dataclass
class Inspect:
    """Look at an idle run once. Nothing is written, submitted or cancelled."""

    depth: Depth
    error: Exception | None = None  # Afterwards, why it has failed.


@dataclass
class Stop:
    """Stop following the run, and give up its lease."""

    is_done: bool = False


@dataclass
class Delete:
    """Remove an idle run, unless a later stage other than these has marked it as needed."""

    known_stages: list[str]
    error: Exception | None = None  # Afterwards, why it has failed.


Order = Create | Follow | UseVariables | ShowCacheSource | HurryAccounting | Inspect | Stop | Delete
