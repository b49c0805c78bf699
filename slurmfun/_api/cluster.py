"""A cluster, with default options: the object that everything else starts from."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, Self, TypeVar, Unpack, overload

from slurmfun._api import allocation, external_jobs
from slurmfun._api.access import RunAccess
from slurmfun._api.after import named_by_after
from slurmfun._api.destination import Destination
from slurmfun._api.job import Job, source_of
from slurmfun._api.run import Call, Run
from slurmfun._display.progress import GroupProgress
from slurmfun._display.screen import ShowProgress
from slurmfun._errors import OptionError
from slurmfun._jobs.groups import Group
from slurmfun._jobs.scheduler import Estimate
from slurmfun._jobs.site import Ssh
from slurmfun._log import logger
from slurmfun._loop import block, bridge
from slurmfun._options import Layer, Options, Profile, load_profile, merge, normalize, rules, with_implied
from slurmfun._program.inputs import STAR
from slurmfun._program.values import Arguments
from slurmfun._run.open_run import OpenRun
from slurmfun._submit import capture, sweeps
from slurmfun._workspace import creation, shutdown
from slurmfun._workspace.catalog import Catalog
from slurmfun._workspace.reference import RunRef
from slurmfun._workspace.stages.links import Links

if TYPE_CHECKING:
    from slurmfun._api.executor.cluster_executor import ClusterExecutor

T = TypeVar("T")
A = TypeVar("A")
C = TypeVar("C", bound="Cluster")
P = ParamSpec("P")
Later = Coroutine[Any, Any, T]

_MANY_SUBMITS = 30


Column = Iterable[Any]
RunOrCall = Call[Any] | Run[Any]


class NoRun(Protocol):
    """Any iterable but a Run, whose results must fit the function."""

    def __iter__(self) -> Iterator[Any]: ...
    def __sizeof__(self) -> int: ...


class Frame(Protocol):
    """A pandas DataFrame, as far as a type checker needs to know."""

    def itertuples(self) -> Iterable[Any]: ...


Parameters = Mapping[str, Any] | Iterable[Mapping[str, Any]] | Frame


class Cluster:
    """Slurm on this machine or, given a host as you would give it to `ssh`, on that login node.

    The options become the defaults of all that is submitted through it. Nothing is done until the first use.
    """

    __module__ = "slurmfun"

    def __init__(self, host: str | None = None, *, ssh: Ssh = None, **options: Unpack[Options]) -> None:
        self._destination = Destination(host, ssh)
        self._defaults = merge(normalize(options))

    @classmethod
    def local(cls, **options: Unpack[Options]) -> Self:
        """Processes on this machine, as many as its cores and memory allow for the `cpus` and `mem` of each."""
        return _put_together(cls(), Destination(None, None, local=True), merge(normalize(options)))

    @classmethod
    def allocation(cls, **options: Unpack[Options]) -> Self:
        """All the nodes of the allocation that this process is in, from `salloc` or a batch script.

        Nothing is submitted. `slots="auto"` is the default, and runs that overlap in time share the nodes.
        """
        destination = Destination(None, None, may_fall_back=False, allocation=allocation.current_id())
        return _put_together(cls(), destination, allocation.defaults()).options(**options)

    @classmethod
    def from_profile(cls, name: str | None = None) -> Self:
        """A profile from the config file; without a name, the one that the top-level functions use."""
        return configured(cls(), load_profile(name))

    def options(self, **overrides: Unpack[Options]) -> Self:
        """A copy with other defaults, which shares the connection and the monitor."""
        return _put_together(copy.copy(self), self._destination, self._merged(overrides))

    @overload
    def map(self, fn: Callable[[A], Later[T]], run: Run[A], /, **options: Unpack[Options]) -> Run[T]: ...
    @overload
    def map(self, fn: Callable[[A], T], run: Run[A], /, **options: Unpack[Options]) -> Run[T]: ...
    @overload
    def map(self, fn: Callable[..., Later[T]], /, *iterables: NoRun, **options: Unpack[Options]) -> Run[T]: ...
    @overload
    def map(self, fn: Callable[..., T], /, *iterables: NoRun, **options: Unpack[Options]) -> Run[T]: ...
    @overload
    def map(
        self, fn: Callable[..., Later[T]], a: Column, b: Column, /, *more: Column, **options: Unpack[Options]
    ) -> Run[T]: ...
    @overload
    def map(
        self, fn: Callable[..., T], a: Column, b: Column, /, *more: Column, **options: Unpack[Options]
    ) -> Run[T]: ...
    def map(self, fn: Callable[..., Any], /, *iterables: Iterable[Any], **options: Unpack[Options]) -> Run[Any]:
        """Call `fn` with one item from each iterable at a time. Returns as soon as the input is pickled.

            run = cluster.map(fit, subjects, mem="4G", time="2h")
            for result in run:
                ...

        Each call gets a job, unless `workers=N` has N jobs share them. The iterables must have equal lengths, and a
        constant goes in `functools.partial`. A `Run` among them gives its results, and each call starts when its own
        input is ready. `Options` lists the keywords. A wrong one raises `OptionError`, and something that cannot be
        pickled raises `SerializationError`, before anything is submitted.
        """
        layer = self._with(options)
        if not iterables:
            raise OptionError(
                "map needs at least one iterable, as in map(fn, items). For a single call, use submit(fn)."
            )
        for iterable in iterables:
            capture.check_iterable(iterable, packed="workers" in layer)
        runs = {str(position): each for position, each in enumerate(iterables) if isinstance(each, Run)}
        iterables = tuple(range(len(each)) if isinstance(each, Run) else each for each in iterables)
        return self._start(fn, capture.zip_rows(iterables), layer, iterables, capture.calls_per_pickle(iterables), runs)

    @overload
    def starmap(
        self, fn: Callable[..., Later[T]], iterable: Iterable[Iterable[Any]], /, **options: Unpack[Options]
    ) -> Run[T]: ...
    @overload
    def starmap(
        self, fn: Callable[..., T], iterable: Iterable[Iterable[Any]], /, **options: Unpack[Options]
    ) -> Run[T]: ...
    def starmap(
        self, fn: Callable[..., Any], iterable: Iterable[Iterable[Any]], /, **options: Unpack[Options]
    ) -> Run[Any]:
        """Call `fn(*item)` for each item. The options and the result are those of `map`."""
        layer = self._with(options)
        capture.check_iterable(iterable, packed="workers" in layer)
        if isinstance(iterable, Run):
            numbers = (range(len(iterable)),)
            return self._start(
                fn, zip(*numbers, strict=True), layer, (), capture.calls_per_pickle(numbers), {STAR: iterable}
            )
        return self._start(fn, capture.star_rows(iterable), layer, (iterable,))

    @overload
    def sweep(self, fn: Callable[..., Later[T]], parameters: Parameters, /, **options: Unpack[Options]) -> Run[T]: ...
    @overload
    def sweep(self, fn: Callable[..., T], parameters: Parameters, /, **options: Unpack[Options]) -> Run[T]: ...
    def sweep(self, fn: Callable[..., Any], parameters: Parameters, /, **options: Unpack[Options]) -> Run[Any]:
        """Call `fn` with keyword arguments: each combination of a dict of lists, or each row of a list or DataFrame.

        `sweep(train, {"rate": [0.01, 0.1], "seed": range(5)})` makes ten calls. The options are those of `map`, and
        with `cache=True` only the calls that no earlier run has made get a job. `rows()` of the run is its table.
        """
        layer = self._with(options)
        capture.check_function(fn)
        rows = sweeps.rows(fn, parameters, packed="workers" in layer)
        # A grid is read whole before its first call is pickled.
        return self._start(fn, rows, layer, () if isinstance(parameters, Mapping) else (parameters,))

    @overload
    def submit(self, fn: Callable[[A], Later[T]] | Callable[[A], T], call: Call[A], /) -> Call[T]: ...
    @overload
    def submit(
        self, fn: Callable[[list[A]], Later[T]] | Callable[[list[A]], T], run: Run[A] | Sequence[Call[A]], /
    ) -> Call[T]: ...
    @overload
    def submit(self, fn: Callable[..., T], first: RunOrCall, second: Any, /, *args: Any, **kwargs: Any) -> Call[T]: ...
    @overload
    def submit(self, fn: Callable[..., T], first: Any, second: RunOrCall, /, *args: Any, **kwargs: Any) -> Call[T]: ...
    @overload
    def submit(self, fn: Callable[P, Later[T]], /, *args: P.args, **kwargs: P.kwargs) -> Call[T]: ...
    @overload
    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Call[T]: ...
    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Call[Any]:
        """One call. Every keyword goes to `fn`; resources come from `options(...)`."""
        capture.check_keywords(fn, kwargs)
        if next(self._destination.submits) == _MANY_SUBMITS:
            logger.warning(
                "submit has now started %d runs, each with its own directory and its own sbatch. For many calls, "
                "map(fn, items) is far quicker, and so is executor().submit.",
                _MANY_SUBMITS,
            )
        return self._start(fn, iter([Arguments.of(args, kwargs) if kwargs else args]), self._with({})).calls[0]

    def attach(self, name: str) -> Run[Any]:
        """Pick up a run, by its id or as the newest of that name, and drive it if nobody does."""
        return block(self._attach(name))

    async def attach_async(self, name: str) -> Run[Any]:
        """The same as `attach`, without blocking the event loop."""
        return await bridge(self._attach(name))

    def runs(self) -> list[Run[Any]]:
        """The runs in the work directory, oldest first. This only looks; waiting on one drives it."""
        return block(self._runs(self._destination.catalog(self._defaults)))

    async def runs_async(self) -> list[Run[Any]]:
        """The same as `runs`, without blocking the event loop."""
        return await bridge(self._runs(self._destination.catalog(self._defaults)))

    def sbatch(
        self,
        script: str | os.PathLike[str],
        /,
        *args: object,
        job_id_file: str | os.PathLike[str] | None = None,
        **options: Unpack[Options],
    ) -> Job:
        """Submit an ordinary batch script with these arguments. Options win over its own #SBATCH lines."""
        layer = self._with(options)
        rules.check_for_script(normalize(options))
        return external_jobs.sbatch(self._destination.catalog(layer), os.fspath(script), args, job_id_file, layer)

    def job(self, id: str | int | Path) -> Job:
        """Any Slurm job, task or array, by its id or by the path of a file that holds it."""
        return external_jobs.job(self._destination.catalog(self._defaults).site, id, self._defaults)

    def wait_for_jobs(self, jobs_or_ids: Iterable[Job | str | int | Path], *, stop_on_error: bool = False) -> list[Job]:
        """Wait until all have ended. With `stop_on_error`, the first failure cancels the rest and is raised."""
        jobs, group, showing = self._group(jobs_or_ids)
        with showing:
            external_jobs.raise_failure(block(group.wait(stop_on_error=stop_on_error)))
        return jobs

    async def wait_for_jobs_async(
        self, jobs_or_ids: Iterable[Job | str | int | Path], *, stop_on_error: bool = False
    ) -> list[Job]:
        """The same as `wait_for_jobs`, without blocking the event loop."""
        jobs, group, showing = self._group(jobs_or_ids)
        async with showing:
            external_jobs.raise_failure(await bridge(group.wait(stop_on_error=stop_on_error)))
        return jobs

    def estimate(self, **options: Unpack[Options]) -> Estimate:
        """Ask Slurm whether such a job would run, when and where. Nothing is submitted."""
        return self.earliest([options])

    async def estimate_async(self, **options: Unpack[Options]) -> Estimate:
        """The same as `estimate`, without blocking the event loop."""
        return await self.earliest_async([options])

    def earliest(self, alternatives: Iterable[Options]) -> Estimate:
        """The alternative that would start first; its `options` are ready for `map`."""
        return block(self._earliest(alternatives))

    async def earliest_async(self, alternatives: Iterable[Options]) -> Estimate:
        """The same as `earliest`, without blocking the event loop."""
        return await bridge(self._earliest(alternatives))

    def executor(self, **options: Unpack[Options]) -> ClusterExecutor:
        """A `concurrent.futures.Executor`, whose futures can also be awaited.

        With `workers=N`, up to N jobs take calls as they come, and leave after `idle` without any. Otherwise each call
        gets a job, and submissions that come close together share one sbatch.
        """
        from slurmfun._api.executor.cluster_executor import ClusterExecutor

        return ClusterExecutor(self._destination, self._with(options))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Send what is waiting to be sent, and hang up unless a run is still being followed."""
        block(shutdown.hang_up(self._destination.coordinator(self._defaults)))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await bridge(shutdown.hang_up(self._destination.coordinator(self._defaults)))

    def __getstate__(self) -> dict[str, Any]:
        """In a job, a Cluster means the Slurm that the job runs on."""
        return {"_defaults": self._defaults, "local": self._destination.local}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._destination, self._defaults = Destination(None, None, local=state["local"]), state["_defaults"]

    def __copy__(self) -> Self:
        cluster = object.__new__(type(self))
        vars(cluster).update(vars(self))
        return cluster

    def __repr__(self) -> str:
        here = "of local processes" if self._destination.local else "on this machine"
        here = f"in allocation {self._destination.allocation}" if self._destination.allocation else here
        return f"<Cluster {self._destination.host or here}>"

    def _with(self, options: Mapping[str, object]) -> Layer:
        return with_implied(self._merged(options))

    def _merged(self, options: Mapping[str, object]) -> Layer:
        given = normalize(options)
        if self._destination.allocation:
            allocation.check(given)
        return merge(self._defaults, given)

    def _start(
        self,
        fn: Callable[..., Any],
        rows: capture.Rows,
        layer: Layer,
        iterables: tuple[Any, ...] = (),
        calls_per_pickle: int = 1,
        columns: Mapping[str, Run[Any]] | None = None,
    ) -> Run[Any]:
        sender = capture.new_sender(fn, layer, iterables, remote=bool(self._destination.host))
        catalog = self._destination.catalog(layer, to_run=True)
        links = Links(catalog.site)
        for position, run in (columns or {}).items():
            links.add_column(position, run, len(run))
        links.add_after(named_by_after(catalog.site, layer))
        ref, classes = creation.start_map(catalog, sender, rows, layer, calls_per_pickle, links)
        return Run(RunAccess(ref, layer, Run, classes=classes, keep=layer.get("keep", True), inputs=links.handles))

    def _attach(self, name: str) -> Later[Run[Any]]:
        check_name(name)
        catalog = self._destination.catalog(self._defaults)

        async def attach() -> Run[Any]:
            run = await catalog.open(name.strip(), drive=True)
            if self._destination.local and not run.site.is_local and not run.snapshot.done:
                logger.warning("run %s was started on Slurm, so the rest of it runs there", run.view.id)
            return handle_for(self, catalog, run)

        return attach()

    async def _runs(self, catalog: Catalog) -> list[Run[Any]]:
        return [handle_for(self, catalog, run) for run in await catalog.all(list)]

    def _group(self, jobs_or_ids: Iterable[Job | str | int | Path]) -> tuple[list[Job], Group, ShowProgress]:
        listed = [jobs_or_ids] if isinstance(jobs_or_ids, str | int | Path | Job) else jobs_or_ids
        site = self._destination.catalog(self._defaults).site
        jobs = [item if isinstance(item, Job) else external_jobs.job(site, item, self._defaults) for item in listed]
        group = Group(site, [source_of(job) for job in jobs])
        return jobs, group, ShowProgress(GroupProgress(group, self._defaults.get("progress")) if jobs else None)

    def _earliest(self, alternatives: Iterable[Options]) -> Later[Estimate]:
        layers = [(options, self._with(options)) for options in alternatives]
        if not layers:
            raise OptionError("earliest needs at least one alternative, as in earliest([{'partition': 'short'}])")
        sites = [self._destination.catalog(layer, to_run=True).site for _, layer in layers]
        return external_jobs.earliest(sites[0], layers)


def parts_of(cluster: Cluster) -> tuple[Destination, Layer]:
    """Where its work goes, and its default options."""
    return cluster._destination, cluster._defaults  # noqa: SLF001 - This is the one way in.


def _put_together(cluster: C, destination: Destination, defaults: Layer) -> C:
    vars(cluster).update(_destination=destination, _defaults=defaults)
    return cluster


def configured(cluster: C, profile: Profile) -> C:
    """Make a new Cluster the one that the profile describes."""
    destination = Destination(profile.host, profile.ssh, local=profile.local, may_fall_back=profile.name is None)
    return _put_together(cluster, destination, merge(profile.options))


def handle_for(cluster: Cluster, catalog: Catalog, run: OpenRun) -> Run[Any]:
    """That of a run which the cluster has found in its work directory."""
    destination, defaults = parts_of(cluster)
    ref = RunRef(catalog.workspace, run, catalog.allocation)
    return Run(RunAccess(ref, defaults, Run, opened_with=destination.expected_scheduler(catalog)))


def check_name(name: object) -> None:
    if not isinstance(name, str) or not name.strip():
        raise OptionError(f"a run's name or id is text, not {name!r}")
