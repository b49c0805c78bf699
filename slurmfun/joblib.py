"""Importing this registers a joblib backend.

with joblib.parallel_config(backend="slurmfun", mem="4G"):
    search.fit(X, y)
"""

import operator
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from joblib.parallel import ParallelBackendBase, register_parallel_backend

from slurmfun._api.cluster import Cluster, parts_of
from slurmfun._api.default import default_cluster
from slurmfun._api.executor.cluster_executor import ClusterExecutor
from slurmfun._errors import OptionError
from slurmfun._options import most_nodes, with_implied
from slurmfun._submit.capture import MAX_JOBS

__all__ = ["SlurmfunBackend"]

_USUAL_WIDTH = 32
_SHUTDOWN_SECONDS = 10


class SlurmfunBackend(ParallelBackendBase):  # type: ignore[misc]
    """Each task is a call on `cluster`, or on the default one. A positive `n_jobs` caps the running jobs."""

    default_n_jobs = -1
    supports_retrieve_callback = True

    def __init__(self, cluster: Cluster | None = None, nesting_level: int | None = None, **options: Any) -> None:
        super().__init__(nesting_level=nesting_level)
        if not isinstance(cluster, Cluster | None):
            raise OptionError(f"cluster must be a slurmfun.Cluster, not {cluster!r}; sbatch's option is clusters=")
        self._destination, defaults = parts_of((cluster or default_cluster()).options(**options))
        self._options = {"name": "joblib"} | with_implied(defaults)
        self._executor = ClusterExecutor(self._destination, self._options)
        self._warm: dict[int, ClusterExecutor] = {}  # By how many workers each may have.
        self._pending: dict[Future[Any], tuple[ClusterExecutor, Any]] = {}  # With the `Parallel` that each is for.
        # joblib does not tell a backend that its `parallel_config` has ended, but only lets go of it.
        weakref.finalize(self, _shut_down, self._warm, threading.current_thread()).atexit = False

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        """Libraries split their data into this many tasks. With 1, joblib runs them in this process."""
        if n_jobs == 0:
            raise OptionError("n_jobs=0 has no meaning; -1 runs as many jobs as Slurm allows")
        if n_jobs is not None and n_jobs > 0:
            return n_jobs
        options = self._options
        jobs, slots = int(options.get("workers") or options.get("max_running") or _USUAL_WIDTH), options.get("slots")
        in_each = most_nodes(options) * (slots if isinstance(slots, int) else _USUAL_WIDTH) if slots else 1
        return max(2, jobs * in_each)

    def configure(self, n_jobs: int | None = 1, parallel: Any = None, **_for_process_pools: object) -> int:
        options = self._options
        if n_jobs is not None and n_jobs > 0:
            options = options | {"max_running": min(n_jobs, options.get("max_running", n_jobs))}
        self._executor = ClusterExecutor(self._destination, options)
        if workers := options.get("workers"):
            limit = min(int(workers), int(options.get("max_running") or workers))
            self._executor = self._warm.setdefault(limit, self._executor)
        if parallel is not None:
            # joblib would hand over a task each time that one ends, and each would cost an sbatch.
            parallel.pre_dispatch = MAX_JOBS
        return self.effective_n_jobs(n_jobs)

    def submit(self, func: Callable[[], Any], callback: Callable[[Future[Any]], None] | None = None) -> Future[Any]:
        future = self._executor.submit(operator.call, func)  # As an argument, data that tasks share is stored once.
        pending = self._pending
        pending[future] = self._executor, getattr(callback, "parallel", None)
        future.add_done_callback(pending.pop)
        if callback:
            once = [callback]  # joblib's callback refers to the future and to this backend, which that must not keep.
            future.add_done_callback(lambda done: once.pop()(done))
        return future

    apply_async = submit  # Its name in joblib 1.4.

    def retrieve_result_callback(self, future: Future[Any]) -> Any:
        return future.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        """Several `Parallel`s may be under way, and joblib says only in this attribute which of them it means."""
        tasks = {future: each for future, each in self._pending.copy().items() if getattr(each[1], "_aborting", True)}
        for executor in {executor for executor, _ in tasks.values()}:
            executor.abort(tasks)


def _shut_down(executors: dict[int, ClusterExecutor], owner: threading.Thread) -> None:
    """The garbage collector may call this on any thread, and in the middle of anything, so the wait is bounded."""
    for executor in executors.values():
        executor.shutdown(wait=False)
        if threading.current_thread() is owner:
            executor.join(_SHUTDOWN_SECONDS)


register_parallel_backend("slurmfun", SlurmfunBackend)
