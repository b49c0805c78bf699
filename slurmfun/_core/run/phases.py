"""The phases of a run's supervisor, and every step between them.

A supervisor begins as IDLE, and goes on to CREATING at once if this process has called `map`. It follows the run, by
WATCHING or DRIVING, for as long as anything is under way, and is then IDLE until a handle needs it again. An error
also leaves it IDLE: the next wait raises the error, and the one after that tries again.
"""

import enum


class Phase(enum.Enum):
    CREATING = enum.auto()  # The run's files are being stored.
    CREATE_FAILED = enum.auto()  # They could not be, or an unfinished run has the same name.
    REPLACED = enum.auto()  # `if_exists="attach"` has found a run of that name, and the handles now point to that one.
    IDLE = enum.auto()
    INSPECTING = enum.auto()  # It is reading the run once, and writes, submits and cancels nothing.
    WATCHING = enum.auto()  # It follows the run and serves the user's requests, but another process has the lease.
    DRIVING = enum.auto()  # It has the lease, so it also submits, judges and retries.
    DELETING = enum.auto()
    DELETED = enum.auto()


TRANSITIONS: dict[Phase, set[Phase]] = {
    Phase.CREATING: {Phase.WATCHING, Phase.CREATE_FAILED, Phase.REPLACED},
    Phase.CREATE_FAILED: set(),
    Phase.REPLACED: set(),
    Phase.IDLE: {Phase.CREATING, Phase.INSPECTING, Phase.WATCHING, Phase.DELETING},
    Phase.INSPECTING: {Phase.IDLE},
    Phase.WATCHING: {Phase.DRIVING, Phase.IDLE},
    Phase.DRIVING: {Phase.WATCHING, Phase.IDLE},
    Phase.DELETING: {Phase.DELETED, Phase.IDLE},
    Phase.DELETED: set(),
}
FOLLOWING = {Phase.WATCHING, Phase.DRIVING}
FINAL = {phase for phase, following in TRANSITIONS.items() if not following}
