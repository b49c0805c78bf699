"""The top-level functions: the same methods, of the cluster that the default profile describes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from slurmfun._api.cluster import Cluster, configured
from slurmfun._options import load_profile

_clusters: dict[str, Cluster] = {}


def default_cluster() -> Cluster:
    """The config file is read each time, so that an edit reaches a notebook; a connection is kept."""
    profile = load_profile()
    return _clusters.get(key := repr(profile)) or _clusters.setdefault(key, configured(Cluster(), profile))


def _of_default_cluster(method: Callable[..., Any]) -> Any:
    def function(*args: Any, **kwargs: Any) -> Any:
        return method(default_cluster(), *args, **kwargs)

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        return await function(*args, **kwargs)

    wrapper: Any = functools.wraps(method)(coroutine if inspect.iscoroutinefunction(method) else function)
    signature = inspect.signature(method)
    wrapper.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
    wrapper.__module__, wrapper.__qualname__ = "slurmfun", method.__name__
    return wrapper


class _Functions:
    def __getattr__(self, name: str) -> Any:
        return _of_default_cluster(getattr(Cluster, name))


# Type checkers see bound methods, with all their overloads.
if TYPE_CHECKING:
    _default = Cluster()
else:
    _default = _Functions()

attach = _default.attach
attach_async = _default.attach_async
earliest = _default.earliest
earliest_async = _default.earliest_async
estimate = _default.estimate
estimate_async = _default.estimate_async
executor = _default.executor
map = _default.map
options = _default.options
runs = _default.runs
runs_async = _default.runs_async
sbatch = _default.sbatch
starmap = _default.starmap
submit = _default.submit
sweep = _default.sweep
wait_for_jobs = _default.wait_for_jobs
wait_for_jobs_async = _default.wait_for_jobs_async
