"""What must hold after a map, whatever happened to it. Each check yields its complaints."""

import collections
import json
import pickle
from collections.abc import Iterator
from pathlib import Path

from _private_cluster import PrivateCluster, wait_until

from slurmfun._format import journal
from soaks import processes, work


def calls(directory: Path, count: int, runs: int) -> Iterator[str]:
    """Compare three accounts: the driver's results, the run's journals, and the calls' own records."""
    results, stored = json.loads((directory / "results.json").read_text()), _stored_tokens(directory)
    if (found := len(list(directory.glob("runs/[!.]*")))) != runs:
        yield f"there are {found} runs, and not {runs}"
    if len(results) != count:
        yield f"there are {len(results)} results for {count} calls"
    for index, (value, token) in enumerate(results):
        executions = work.executions(directory / "records", index)
        if value != index * index or token not in stored[index]:
            yield f"call {index} has a wrong result"
        # An execution that was killed before its record was written may be followed by another.
        if any(execution["token"] in stored[index] for execution in executions[:-1]):
            yield f"call {index} was computed again after its result was stored"
        if not all(execution["alone"] for execution in executions):
            yield f"call {index} ran in two jobs at once"


def no_job_left(cluster: PrivateCluster, directory: Path, patience: float) -> Iterator[str]:
    def left() -> list[str]:
        queue = cluster.run("squeue", "--noheader", "--array", "--format=%i %T %r %o", check=False)
        return [queue.stderr] if queue.returncode else [x for x in queue.stdout.splitlines() if f"{directory}/" in x]

    if not wait_until(lambda: not left(), patience):
        yield f"jobs are left: {left()}"


def no_process_left(cluster: PrivateCluster, patience: float) -> Iterator[str]:
    def left() -> dict[int, str]:
        return processes.find(cluster, processes.OF_A_DRIVER, processes.OF_A_JOB, processes.OF_A_LOGIN)

    if not wait_until(lambda: not left(), patience):
        yield f"processes are left: {left()}"


def _stored_tokens(directory: Path) -> dict[int, list[str]]:
    tokens = collections.defaultdict(list)
    for path in directory.glob("runs/soak-*/journals/*/*"):
        data, offset = path.read_bytes(), 0
        while (found := journal.scan(str(path), offset)) and found[0]:
            for kind, first, start, offset, _, seconds, _ in found[0]:
                indices = range(first, first + len(seconds) // 4 * (kind == journal.VALUE))
                for index, payload in zip(indices, journal.payloads(data[start:offset], indices), strict=True):
                    tokens[index].append(pickle.loads(payload)[1])
    return tokens
