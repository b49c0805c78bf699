"""Sightings that are written down as they are made, for another process to read.

A call's child processes do that for their worker. And a call that may go on from a checkpoint does it for its later
attempts, since the checkpoint has in it what the earlier ones have read.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator

from slurmfun._worker.dependencies.sightings import Sighting

OTHER_TRAIL = "other trail"  # A sighting of this kind names the trail of the call's children.


def append(path: str, sightings: list[Sighting]) -> None:
    """The file is opened each time, since a child may close the descriptors that it has inherited."""
    with open(path, "ab") as file:
        file.write("".join(f"{json.dumps([os.getpid(), *each])}\n" for each in sightings).encode())


class Reader:
    def __init__(self, path: str) -> None:
        self.path = path
        self._offset = 0

    def news(self) -> Iterator[tuple[bool, Sighting]]:
        """The new sightings, each after whether the process that has written it is still there."""
        alive: dict[int, bool] = {}
        with contextlib.suppress(FileNotFoundError), open(self.path, "rb") as file:
            file.seek(self._offset)
            for line in (each for each in file if each.endswith(b"\n")):
                self._offset += len(line)
                writer, *sighting = json.loads(line)
                if writer not in alive:
                    alive[writer] = os.path.exists(f"/proc/{writer}/cwd")
                yield alive[writer], Sighting(*sighting)

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self.path)
