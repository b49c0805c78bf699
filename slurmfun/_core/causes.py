"""What each cause of failure means: its error class, whether its call is retried, and what grows for the retry."""

import enum
from typing import NamedTuple

from slurmfun import _errors as errors
from slurmfun._format.events import Cause


class Again(enum.Enum):
    """How a call runs again, if `retries=` allows another try."""

    NEVER = enum.auto()
    UNCHANGED = enum.auto()
    WITH_MORE_MEMORY = enum.auto()
    WITH_MORE_TIME = enum.auto()


class Meaning(NamedTuple):
    error: type[errors.SlurmfunError]
    again: Again = Again.NEVER
    may_be_the_node: bool = False  # Such deaths count towards taking a node for a bad one.
    is_chance: bool = False  # It says nothing about the function, so it does not count as a worker's death in a row.
    can_be_debugged: bool = False  # Running the call on the user's own machine may show what is wrong.
    colour: str = ""  # That of its jobs in a plot, if it is not that of their state.


CAUSES = {
    Cause.OUT_OF_MEMORY: Meaning(errors.OutOfMemoryError, Again.WITH_MORE_MEMORY, colour="#7b1fa2"),
    Cause.TIME_LIMIT: Meaning(errors.TimeLimitError, Again.WITH_MORE_TIME, colour="#e8710a"),
    Cause.NODE_FAILURE: Meaning(
        errors.NodeFailureError, Again.UNCHANGED, may_be_the_node=True, is_chance=True, colour="#6d4c41"
    ),
    Cause.PREEMPTED: Meaning(errors.PreemptedError, Again.UNCHANGED, is_chance=True, colour="#00838f"),
    Cause.CRASH: Meaning(errors.CrashError, Again.UNCHANGED, may_be_the_node=True, can_be_debugged=True),
    Cause.SETUP: Meaning(errors.SetupError, may_be_the_node=True, can_be_debugged=True),
    Cause.CANCELLED_OUTSIDE: Meaning(errors.JobCancelledError),
    Cause.CANCELLED: Meaning(errors.JobCancelledError),
    Cause.REFUSED: Meaning(errors.SubmitError),
    Cause.DEPENDENCY: Meaning(errors.DependencyError),
}
