"""The call that the soak maps. It keeps its own record, which owes nothing to slurmfun's."""

import fcntl
import json
import os
import time
from pathlib import Path
from typing import Any

import slurmfun


def square(records: str, seconds: float, index: int) -> tuple[int, str]:
    """Also gives a token that tells this execution from any other."""
    token = os.urandom(8).hex()
    with open(f"{records}/{index}", "ab", buffering=0) as file:
        try:  # The lock lasts until the call returns or its process dies.
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            alone = True
        except BlockingIOError:
            alone = False
        execution = {"token": token, "alone": alone, "job": slurmfun.current().job_id, "time": time.time()}
        file.write(json.dumps(execution).encode() + b"\n")
        time.sleep(seconds)
    return index * index, token


def executions(records: Path, index: int) -> list[dict[str, Any]]:
    """In the order in which they began."""
    path = records / str(index)
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
