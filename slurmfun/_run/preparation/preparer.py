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

    def __init__(self, site: Site, inform: Callable[[str], None], wake: Callable[[], None]) -> None:
        self.doing = ""  # For the display, which may read it from any thread.
        self._site, self._inform, self._wake = site, inform, wake
        self._in_place: set[str] = set()  # The names of environments, and the keys of files.
        self._task: asyncio.Task[None] | None = None

    async def prepare(self, run: RunDirectory, environments: Iterable[Environment], needed: Prerequisites) -> None:
        try:
            for environment in environments:
                if environment.packages and environment.name() not in self._in_place:
                    await self._build(run, environment, needed)
            if listings := [each for key, each in needed.files.items() if key not in self._in_place]:
                self.doing, tell = "for files", self._teller("files")
                await despite_outages(lambda: file_upload.upload(run, listings, tell))
                self._in_place.update(needed.files)
        except OSError as error:
            raise SubmitError(f"cannot prepare the run in {run.layout.workdir}: {error}") from None
        finally:
            self.doing = ""

    async def _build(self, run: RunDirectory, environment: Environment, needed: Prerequisites) -> None:
        from slurmfun._run.preparation import environments

        self.doing, tell = "for the environment", self._teller("the environment")
        await despite_outages(
            lambda: environments.provide(self._site, run, environment, needed.packages, tell, self._inform)
        )
        self._in_place.add(environment.name())

    def _teller(self, what: str) -> Callable[[str], None]:
        def tell(step: str) -> None:
            self.doing = f"for {what} ({step})"

        return tell

    def is_ready(self, replica: Replica, request: RunRequest) -> bool:
        """Whether the request can be served, or has failed. If not, the supervisor is woken when that changes."""
        if self._task is None:
            wanted = [each for each in self._environments(replica.state, request) if each.packages]
            if self._in_place.issuperset([*map(Environment.name, wanted), *request.prerequisites.files]):
                return True
            self._task = asyncio.create_task(self.prepare(replica.directory, wanted, request.prerequisites))
            self._task.add_done_callback(lambda _: self._wake())
        if not self._task.done():
            return False
        task, self._task = self._task, None
        try:
            task.result()
        except SlurmfunError as error:
            request.error = error
        return True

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
