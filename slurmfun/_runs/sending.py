"""Getting a submission into the queue exactly once, whatever becomes of sbatch's reply.

Whoever first creates the submission's receipt settles which array it has: the driver with the id
that it got, a worker with its own, or a driver that has given up looking. Any other array leaves
when it starts. So looking for a lost job only saves waste; it is not what makes this safe.
"""

from __future__ import annotations

import asyncio
import posixpath
from collections.abc import Mapping

from slurmfun._core import dispatch
from slurmfun._core.model import Answer, Submission
from slurmfun._core.state import RunState
from slurmfun._format import claims
from slurmfun._jobs.scheduler import Refusal, RefusedError, Request, first_cluster
from slurmfun._options import Resources
from slurmfun._runs.directory import RunDirectory
from slurmfun._runs.site import Site
from slurmfun._site.channel import UnreachableError
from slurmfun._site.retry import persist

_LOOKS, _BETWEEN_LOOKS = 3, 2.0


async def send(
    site: Site,
    directory: RunDirectory,
    state: RunState,
    submission: Submission,
    environment: Mapping[str, str] | None,
) -> Answer:
    edition, id = submission.lane.edition, submission.id
    cwd = await site.far_path(edition.cwd)
    resources = await with_far_paths(site, dispatch.resources_for(state, submission.lane))
    start_in = posixpath.normpath(posixpath.join(cwd, str(resources.get("chdir", "."))))
    try:
        await persist(lambda: directory.prepare(state.manifest, submission, start_in), UnreachableError)
    except OSError as error:
        return unwritable(error)
    request = Request(
        script=directory.layout.script(id),
        resources=resources,
        cwd=cwd,
        environment=environment,
        tasks=submission.request.tasks if submission.request.as_array else None,
        throttle=submission.request.throttle,
        logs=directory.layout.logs(id),
        warn_before=edition.checkpoint,
    )
    return await _settle(directory, submission, await submit(site, request))


def unwritable(error: OSError) -> Answer:
    return Answer(refusal=RefusedError(Refusal.FINAL, f"cannot write to the run directory: {error}"))


async def recover(site: Site, directory: RunDirectory, submission: Submission) -> Answer:
    """Learn what became of a submission whose driver died before it could say."""
    receipt = await persist(
        lambda: directory.link.call(claims.holder_of, directory.layout.receipt(submission.id)),
        UnreachableError,
    )
    if receipt or site.is_local:
        return await _settle(directory, submission, Answer())
    found = await _find(site, directory.layout.script(submission.id), submission.lane.resources, _LOOKS)
    return await _settle(directory, submission, found or Answer())


async def submit(site: Site, request: Request) -> Answer:
    try:
        return Answer(*await site.insist(lambda: site.scheduler.submit(request)), fresh=True)
    except RefusedError as refusal:
        looks = {Refusal.LOST: _LOOKS, Refusal.STRANGE: 1}.get(refusal.kind, 0)
        return await _find(site, request.script, request.resources, looks) or Answer(refusal=refusal)


async def with_far_paths(site: Site, resources: Resources) -> Resources:
    paths = {name: str(resources[name]) for name in ("chdir", "output", "error", "input") if name in resources}
    return resources | {name: await site.far_path(path) for name, path in paths.items() if path.startswith("~")}


async def _find(site: Site, script: str, resources: Resources, looks: int) -> Answer | None:
    """Look for a job by its script, more than once: the controller may take a request after sbatch has gone."""
    cluster = first_cluster(resources)
    while looks:
        queue = await site.monitor.next_queue(cluster, within=_BETWEEN_LOOKS / 2)
        for array, listing in (queue or {}).items():
            if listing.script == script:
                return Answer(array, cluster)
        looks -= queue is not None
        if looks:
            await asyncio.sleep(_BETWEEN_LOOKS)
    return None


async def _settle(directory: RunDirectory, submission: Submission, answer: Answer) -> Answer:
    path, ours = directory.layout.receipt(submission.id), f"{answer.array};{answer.cluster}"
    try:
        receipt = await persist(
            lambda: directory.link.call(claims.claim, path, ours if answer.array else claims.DRIVER),
            UnreachableError,
        )
    except OSError:
        return answer  # The disk is full, so no worker can write a receipt either.
    return answer if receipt.partition(";")[0] == answer.array else from_receipt(receipt, answer.refusal)


def from_receipt(receipt: str, refusal: RefusedError | None = None) -> Answer:
    array, _, cluster = receipt.partition(";")
    return Answer(refusal=refusal) if receipt == claims.DRIVER else Answer(array, cluster)
