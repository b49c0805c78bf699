"""Putting the environment and the files of some calls on the cluster, before any job is queued for them."""

import asyncio
import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterable, Iterator

from slurmfun._core.run.requests import AddCalls, RunRequest
from slurmfun._core.run.state import RunState
from slurmfun._errors import OptionError, SlurmfunError, SubmitError
from slurmfun._format.events import Added, Configured
from slurmfun._format.settings import Environment
from slurmfun._jobs.site import Site
from slurmfun._provision.prerequisites import Prerequisites
from slurmfun._run.directory import RunDirectory
from slurmfun._run.preparation.environments import Provider
from slurmfun._run.preparation.run_files import RunFiles
from slurmfun._run.replica import Replica
from slurmfun._site.link import despite_outages

_CHECK_AGAIN_SECONDS = 10


class Preparer:
    """Each run has one. It prepares for one request at a time, while the run's supervisor goes on.

    A purge of old files may come at any time. So each resubmission checks all again, and an executor does now and then.
    """

    def __init__(
        self, site: Site, inform: Callable[[str], None], wake: Callable[[], None], show: Callable[[str], None]
    ) -> None:
        """`show` is given the words for what is being waited for."""
        self._site, self._inform, self._wake, self._show = site, inform, wake, show
        self._checked: dict[str, float] = {}  # When each environment and each upload was last in place, by its name.
        self._files = RunFiles(functools.partial(self._tell, "files"))
        self._task: asyncio.Task[None] | None = None

    async def prepare(self, run: RunDirectory, environments: Iterable[Environment], needed: Prerequisites) -> None:
        with self._preparing(run):
            for environment in environments:
                if environment.packages and not self._is_in_place(environment.name()):
                    await self._build(run, environment, needed)
            if uploads := {name: each for name, each in needed.files.items() if not self._is_in_place(name)}:
                await despite_outages(lambda: self._files.provide(run, uploads))
                self._checked |= dict.fromkeys(uploads, time.monotonic())

    @contextlib.contextmanager
    def _preparing(self, run: RunDirectory) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SubmitError(f"cannot prepare the run in {run.layout.workdir}: {error}") from None
        finally:
            self._show("")

    async def _build(self, run: RunDirectory, environment: Environment, needed: Prerequisites) -> None:
        provider = Provider(
            self._site, run, environment, functools.partial(self._tell, "the environment"), self._inform
        )
        asked = None if environment.name() in self._checked else needed.packages  # A run keeps its versions.
        self._show("for the environment")
        await despite_outages(lambda: provider.provide(asked))
        self._checked[environment.name()] = time.monotonic()

    def _is_in_place(self, name: str) -> bool:
        return time.monotonic() < self._checked.get(name, -math.inf) + _CHECK_AGAIN_SECONDS

    def _tell(self, what: str, step: str) -> None:
        self._show(f"for {what} ({step})")

    def is_ready(self, replica: Replica, request: RunRequest) -> bool:
        """Whether the request can be served, or has failed. If not, the supervisor is woken when that changes."""
        if self._task is None:
            wanted = self._environments(replica.state, request)
            renews = bool(self._site.host and wanted) and not isinstance(request, AddCalls)
            names = [*(each.name() for each in wanted if each.packages), *request.prerequisites.files]
            if all(map(self._is_in_place, names)) and not (request.link or renews):
                return True
            self._task = asyncio.create_task(self._prepare_for(request, replica, wanted, renews))
            self._task.add_done_callback(lambda _: self._wake())
        if not self._task.done():
            return False
        task, self._task = self._task, None
        try:
            task.result()
        except SlurmfunError as error:
            request.error = error
        return True

    async def _prepare_for(
        self, request: RunRequest, replica: Replica, environments: list[Environment], renews: bool
    ) -> None:
        run, needed = replica.directory, request.prerequisites
        if renews:
            obstacle = _obstacle_to_new_files(replica.state)
            with self._preparing(run):
                await despite_outages(lambda: self._files.renew(run, needed, obstacle))
        await self.prepare(run, environments, needed)
        if request.link:  # An earlier stage may be in a long build of its own.
            request.links, request.link = await request.link(run.root), None

    def _environments(self, state: RunState, request: RunRequest) -> list[Environment]:
        if isinstance(request, AddCalls):
            return [request.change(state.settings[-1]).environment]
        self._checked.clear()
        with contextlib.suppress(OptionError):  # That is reported when the request is served.
            changes = (event for event in request.events(state) if isinstance(event, Configured | Added))
            return [event.settings.environment for event in changes if event.settings]
        return []

    def stop(self) -> None:
        if self._task:
            self._task.cancel()
        self._task = None


def _obstacle_to_new_files(state: RunState) -> str:
    """Why the run's calls must keep the content that a `File` had, if they must."""
    if state.manifest["cache"]:
        return "the cache knows the calls by the earlier content"
    if state.manifest["executor"]:
        return "each call of an executor has the content that it was submitted with"
    return "some of the run's calls have not ended" if state.calls.active else ""
