"""The files of a chain of follow-up jobs: one folder for the chain, and in each of its runs the path of that folder.

A run belongs to the chain that it names. So a process takes a run over by writing its own folder's path there, and a
chain that no run names any more is ended by whoever sees that.
"""

import contextlib
import json
import os
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

from slurmfun._format import owners
from slurmfun._format.layout import RELATIVE
from slurmfun._format.owners import Owner
from slurmfun._format.status import JobStatus
from slurmfun._jobs.scheduler import Listing, first_cluster
from slurmfun._jobs.site import Site
from slurmfun._jobs.slurm.replies import stuck_warning
from slurmfun._options import Resources
from slurmfun._site import files
from slurmfun._workspace.follow_up.variables import Digests


@dataclass
class Chain:
    folder: str
    resources: Resources
    runs: list[str] = field(default_factory=list)  # Their paths.
    job: str = ""  # The one that is queued.
    rounds: int = 0  # How many follow-up jobs in a row have seen no progress.
    progress: int = 0  # A count that grows whenever a call ends, or a job begins or ends.
    problem: str = ""  # Why no job is queued.
    variables: Digests = field(default_factory=dict)  # The job submits only for these runs and earlier stages.

    @property
    def script(self) -> str:
        return f"{self.folder}/follow-up.sh"

    @property
    def owner(self) -> Owner:
        return owners.of_folder(self.folder)

    @property
    def cluster(self) -> str:
        return first_cluster(self.resources)


def new_folder(workdir: str) -> str:
    return f"{workdir}/.follow-ups/{os.urandom(8).hex()}"


async def read(site: Site, folder: str) -> Chain | None:
    data = await site.link.call(files.read, f"{folder}/chain.json")
    with contextlib.suppress(ValueError, TypeError):
        return Chain(**json.loads(data or b""))
    return None


async def write(site: Site, chain: Chain, script: str | None = None) -> None:
    contents = {f"{chain.folder}/chain.json": json.dumps(asdict(chain))} | ({chain.script: script} if script else {})
    await site.link.call(files.make_private, chain.folder)
    await site.link.each(files.replace, [(chain.folder, path, os.fsencode(text)) for path, text in contents.items()])


async def folders_of(site: Site, roots: list[str]) -> list[str]:
    """For each run, that of its chain, or nothing."""
    contents = await site.link.each(files.read, [(root + RELATIVE.follow_up,) for root in roots])
    return [os.fsdecode(data or b"") for data in contents]


async def move_run(site: Site, root: str, folder: str) -> Chain | None:
    """Give a run to this chain or, with no folder, to none. Gives its old chain, which is ended if it is now empty."""
    [old] = await folders_of(site, [root])
    if old == folder:
        return None
    with contextlib.suppress(FileNotFoundError):  # It has been deleted.
        await site.link.call(files.replace, root, root + RELATIVE.follow_up, os.fsencode(folder))
    chain = await read(site, old) if old else None
    if chain and old not in await folders_of(site, chain.runs):
        await end(site, chain)
    return chain


async def end(site: Site, chain: Chain) -> None:
    await cancel_job(site, chain)
    await site.link.call(files.remove, chain.folder)


async def cancel_job(site: Site, chain: Chain) -> None:
    """A driver may have been killed before it could record its job. But one that runs may be this very process."""
    ids = [chain.job]
    if not chain.job:
        queue = await site.keep_trying(lambda: site.scheduler.queue(chain.cluster))
        ids = [id for id, status in _jobs_of(chain, queue).items() if status.state == "PENDING"]
    await site.cancel(chain.cluster, [(id, chain.owner) for id in ids])


async def has_other_job(site: Site, chain: Chain, id: str) -> bool:
    """The one that it names may be over, if a process that had been suspended has written what it last knew."""
    if chain.job in ("", id):
        return False
    queue = await site.keep_trying(lambda: site.scheduler.queue(chain.cluster))
    status = _jobs_of(chain, queue).get(chain.job)
    return status is not None and not status.over


def is_only_put_off(chain: Chain, queue: dict[str, Listing]) -> bool:
    """Whether the chain's job waits for nothing but its time, as it does when its process has been killed."""
    return any(status.reason == "BeginTime" for status in _jobs_of(chain, queue).values() if not status.over)


def _jobs_of(chain: Chain, queue: dict[str, Listing]) -> dict[str, JobStatus]:
    listings = [listing for listing in queue.values() if listing.belongs_to(chain.owner)]
    return {id: status for listing in listings for id, status in listing.jobs.items()}


class Prospect(NamedTuple):
    """Either a follow-up job will carry a run on, or there is a reason why none will."""

    folder: str
    job: str = ""
    problem: str = ""


async def prospect(site: Site, root: str) -> Prospect | None:
    [folder] = await folders_of(site, [root])
    if not folder or (chain := await read(site, folder)) is None:
        return None
    queue = {} if chain.problem else await site.monitor.next_queue(chain.cluster)
    problem = "" if queue is None else problem_of(chain, queue)
    if not problem and chain.variables and root not in chain.variables:
        problem = f"follow-up job {chain.job} was queued without its variables"
    return Prospect(folder, problem=problem) if problem else Prospect(folder, job=chain.job)


def problem_of(chain: Chain, queue: dict[str, Listing]) -> str:
    """Why none of the chain's jobs runs or can start, if that is so."""
    for id, status in _jobs_of(chain, queue).items():
        if not status.over:
            warning = stuck_warning(id, status)
            return f"its follow-up {warning}" if warning else ""
    return chain.problem or f"its follow-up job {chain.job}".strip() + " has been lost"
