"""What must hold after a map, whatever happened to it. Each check yields its complaints."""

import itertools
import json
import pickle
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from _private_cluster import PrivateCluster, wait_until

from slurmfun._format import journal
from soaks import processes, work


def calls(directory: Path, count: int, runs: int, harmed_jobs: set[str], hidden_jobs: set[str]) -> Iterator[str]:
    """Compare three accounts: the driver's results, the run's journals, and the calls' own records.

    The journals of `harmed_jobs` have been lost or damaged, and those of `hidden_jobs` could not be seen for a while.
    """
    results, stored = json.loads((directory / "results.json").read_text()), _tokens(_journals(directory / "runs"))
    if (found := len(list(directory.glob("runs/[!.]*")))) != runs:
        yield f"there are {found} runs, and not {runs}"
    if (directory / "lost").exists() and not harmed_jobs:
        yield "a result was lost, although no journal was harmed"
    if len(results) != count:
        yield f"there are {len(results)} results for {count} calls"
    for index, (value, token) in enumerate(results):
        executions = work.executions(directory / "records", index)
        job = next((execution["job"] for execution in executions if execution["token"] == token), None)
        if value != index * index or job is None:
            yield f"call {index} has a wrong result"
        elif (index, token) not in stored and job not in harmed_jobs:
            yield f"call {index} has a result that was never stored"
        # An execution that was killed before its record was written may be followed by another.
        for earlier, later in itertools.pairwise(executions):
            was_blind = earlier["job"] == later["job"] and later["job"] in hidden_jobs
            if (index, earlier["token"]) in stored and not was_blind:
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


def _journals(workdir: Path) -> Iterator[bytes]:
    yield from (path.read_bytes() for path in workdir.glob("soak-*/journals/*/*"))
    for path in workdir.glob("soak-*/archives/*.zip"):
        with zipfile.ZipFile(path) as archive:
            yield from (archive.read(name) for name in archive.namelist() if name.startswith("journals/"))


def _tokens(journals: Iterable[bytes]) -> set[tuple[int, str]]:
    """The call and the token of each result that can be read."""
    tokens = set()
    for data in journals:
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(data)
            records, _ = journal.scan(file.name, 0) or ([], False)
        for kind, first, start, stop, _, seconds, *_ in records:
            indices = range(first, first + len(seconds) // 4 * (kind == journal.VALUE))
            for index, payload in zip(indices, journal.payloads(data[start:stop], indices), strict=True):
                tokens.add((index, pickle.loads(payload)[1]))
    return tokens
