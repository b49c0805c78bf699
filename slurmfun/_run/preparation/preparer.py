"""Putting the environment and the files of some calls on the cluster, before any job is queued for them."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable

from slurmfun._core.run.requests import AddCalls, RunRequest
from slurmfun._core.run.state import RunState
from slurmfun._errors import OptionError, SlurmfunError, SubmitError
from slurmfun._format.events import Added, Configured
from slurmfun._format.settings import Environment
from slurmfun._jobs.site import Site
from slurmfun._provision.prerequisites import Prerequisites
from slurmfun._run.directory import RunDirectory
from slurmfun._run.preparation import file_upload
from slurmfun._run.replica import Replica
from slurmfun._site.link import despite_outages


class Preparer:
    """Each run has one. It prepares for one request at a time, while the run's supervisor goes on."""

    def __init__(
        self, site: Site, inform: Callable[[str], None], wake: Callable[[], None], show: Callable[[str], None]
    ) -> None:
        """`show` is given the words for what is being waited for."""
        self._site, self._inform, self._wake, self._show = site, inform, wake, show
        self._in_place: set[str] = set()  # The names of environments, and the keys of files.
        self._task: asyncio.Task[None] | None = None

    async def prepare(self, run: RunDirectory, environments: Iterable[Environment], needed: Prerequisites) -> None:
        try:
            for environment in environments:
                if environment.packages and environment.name() not in self._in_place:
                    await self._build(run, environment, needed)
            if listings := [each for key, each in needed.files.items() if key not in self._in_place]:
                tell = self._teller("files")
                await despite_outages(lambda: file_upload.upload(run, listings, tell))
                self._in_place.update(needed.files)
        except OSError as error:
            raise SubmitError(f"cannot prepare the run in {run.layout.workdir}: {error}") from None
        finally:
            self._show("")

    async def _build(self, run: RunDirectory, environment: Environment, needed: Prerequisites) -> None:
        from slurmfun._run.preparation import environments

        tell = self._teller("the environment")
        await despite_outages(
            lambda: environments.provide(self._site, run, environment, needed.packages, tell, self._inform)
        )
        self._in_place.add(environment.name())

    def _teller(self, what: str) -> Callable[[str], None]:
        self._show(f"for {what}")
        return lambda step: self._show(f"for {what} ({step})")

    def is_ready(self, replica: Replica, request: RunRequest) -> bool:
        """Whether the request can be served, or has failed. If not, the supervisor is woken when that changes."""
        if self._task is None:
            wanted = [each for each in self._environments(replica.state, request) if each.packages]
            is_in_place = self._in_place.issuperset([*map(Environment.name, wanted), *request.prerequisites.files])
            if is_in_place and not request.link:
                return True
            self._task = asyncio.create_task(self._prepare_for(request, replica.directory, wanted))
            self._task.add_done_callback(lambda _: self._wake())
        if not self._task.done():
            return False
        task, self._task = self._task, None
        try:
            task.result()
        except SlurmfunError as error:
            request.error = error
        return True

    async def _prepare_for(self, request: RunRequest, run: RunDirectory, environments: list[Environment]) -> None:
        await self.prepare(run, environments, request.prerequisites)
        if request.link:  # An earlier stage may be in a long build of its own.
            request.links, request.link = await request.link(run.root), None

    def _environments(self, state: RunState, request: RunRequest) -> list[Environment]:
        if isinstance(request, AddCalls):
            return [request.change(state.settings[-1]).environment]
        self._in_place.clear()  # A resubmission may come weeks later, after a purge of old files.
        with contextlib.suppress(OptionError):  # That is reported when the request is served.
            changes = (event for event in request.events(state) if isinstance(event, Configured | Added))
            return [event.settings.environment for event in changes if event.settings]
        return []

    def stop(self) -> None:
        if self._task:
            self._task.cancel()
        self._task = None
