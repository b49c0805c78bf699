"""Storing a request that gives a run more to do: new calls, a resubmission, or calls whose inputs are back."""

from slurmfun._core.run.requests import AddCalls, Resubmit, RunRequest
from slurmfun._errors import OptionError, RunNotFoundError, SetupError, SubmitError
from slurmfun._format.events import Added, Configured, Requested
from slurmfun._jobs.site import Site
from slurmfun._log import logger, plural
from slurmfun._run.arrays import Arrays
from slurmfun._run.preparation import upload
from slurmfun._run.replica import Replica
from slurmfun._site.link import despite_outages


async def serve(request: RunRequest, site: Site, replica: Replica, arrays: Arrays) -> None:
    """If this one request cannot be served, it is given the error, and the rest of the run goes on."""
    directory, id = replica.directory, replica.state.manifest["id"]
    try:
        if request.error:
            raise request.error
        await _link(request, replica)
        await _write_files(request, site, replica)
        await _append(request, replica, arrays)
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not await directory.exists(directory.root):
            raise directory.deleted() from None
        request.error = SubmitError(f"cannot write to the run in {directory.root}: {error}")
    except (OptionError, RunNotFoundError, SetupError, SubmitError) as error:
        request.error = error
    if request.error and not isinstance(request, AddCalls):  # Those futures have the error.
        logger.error("run %s: %s", id, request.error)
    if isinstance(request, Resubmit) and request.too_late_for:
        words = "run %s: the changes do not reach %s that another stage's resubmission has already started"
        logger.warning(words, id, plural(request.too_late_for, "call"))
    request.files = {}


async def _link(request: RunRequest, replica: Replica) -> None:
    if request.link:
        links = await request.link(replica.directory.root)
        while not await replica.append(links):
            pass
        request.link = None


async def _write_files(request: RunRequest, site: Site, replica: Replica) -> None:
    files = request.files
    for event in request.events(replica.state):
        if isinstance(event, Added) and not event.settings and replica.state.jobs.live:
            await despite_outages(lambda: replica.directory.write(request.files, request.offsets))
        elif isinstance(event, Configured | Added):
            settings = event.settings or replica.state.settings[-1]
            await upload.add_files(site, replica.directory, settings, files, request.offsets)
            files = {}


async def _append(request: RunRequest, replica: Replica, arrays: Arrays) -> None:
    """If another process adds an entry first, the request is worked out again."""
    while events := request.events(replica.state):
        first = min(event.settings for event in events if isinstance(event, Requested))
        if not any(isinstance(event, Added) and event.same_pools for event in events):
            arrays.use_environment(request.environment, first)
        if await replica.append(events):
            break
