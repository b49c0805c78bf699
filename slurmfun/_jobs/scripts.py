"""Submitting an ordinary batch script."""

import asyncio
import codecs
import os
import posixpath
from pathlib import Path

from slurmfun._errors import SubmitError
from slurmfun._format.status import Refusal
from slurmfun._jobs.external import ExternalJob
from slurmfun._jobs.scheduler import JobRequest
from slurmfun._log import logger
from slurmfun._site import files


async def submit(
    job: ExternalJob, request: JobRequest, workdir: str, env: dict[str, str], id_file: Path | None
) -> None:
    """`request.script` is a path on this machine or, failing that, on the cluster."""
    try:
        await _submit(job, request, workdir, env, id_file)
    except Exception as error:
        failure = SubmitError(f"cannot submit {request.script}: {error}") if isinstance(error, OSError) else error
        job.fail(failure)
        raise failure from None


async def _submit(
    job: ExternalJob, request: JobRequest, workdir: str, env: dict[str, str], id_file: Path | None
) -> None:
    site = job.site
    text = await asyncio.to_thread(files.read, os.path.expanduser(request.script))
    if text is None and site.host:
        text = await site.link.call(files.read, await site.full_path(request.script))
    if text is None:
        raise SubmitError(f"the script {request.script} does not exist")
    # A copy under a name of its own, by which the job is found if sbatch's reply is lost.
    folder = f"{await site.full_path(workdir)}/.script-{os.urandom(8).hex()}"
    copy = f"{folder}/{posixpath.basename(request.script)}"
    host = await site.link.connect()
    await site.link.call(files.make_private, folder)
    try:
        await site.link.call(files.write, folder, copy, text.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n"))
        request = request._replace(
            script=copy,
            resources=await site.with_full_paths(request.resources),
            cwd=await site.full_path(request.cwd),
            environment={**(request.environment or host.environment), **env},
        )
        submitted, reply = host.now(), await site.submit(request)
    finally:
        await site.link.call(files.remove, folder)
    if reply.refusal:
        doubt = "; no such job has appeared, but check squeue before submitting it again"
        raise SubmitError(f"{reply.words}{doubt if reply.refusal is Refusal.LOST else ''}")
    if id_file:
        line = f"{reply.array};{reply.cluster}\n" if reply.cluster else f"{reply.array}\n"
        try:
            await asyncio.to_thread(id_file.write_text, line)
        except OSError as error:
            logger.error("job %s was submitted, but its id could not be written: %s", reply.array, error)
    job.cluster = reply.cluster
    job.identify(reply.array, submitted=submitted)
