"""Submitting an ordinary batch script."""

from __future__ import annotations

import asyncio
import codecs
import os
import posixpath
from dataclasses import replace
from pathlib import Path

from slurmfun._errors import SubmitError
from slurmfun._jobs.scheduler import Refusal, Request
from slurmfun._log import logger
from slurmfun._runs import sending
from slurmfun._runs.catalog import new_id
from slurmfun._runs.jobs import OtherJob
from slurmfun._site import files


async def submit(job: OtherJob, request: Request, workdir: str, env: dict[str, str], id_file: Path | None) -> None:
    """`request.script` is a path on this machine or, failing that, on the cluster."""
    try:
        await _submit(job, request, workdir, env, id_file)
    except Exception as error:
        failure = SubmitError(f"cannot submit {request.script}: {error}") if isinstance(error, OSError) else error
        job.fail(failure)
        raise failure from None


async def _submit(job: OtherJob, request: Request, workdir: str, env: dict[str, str], id_file: Path | None) -> None:
    site = job.site
    text = await asyncio.to_thread(files.read, os.path.expanduser(request.script))
    if text is None and site.host:
        text = await site.link.call(files.read, await site.far_path(request.script))
    if text is None:
        raise SubmitError(f"the script {request.script} does not exist")
    # A copy under a name of its own, by which the job is found if sbatch's reply is lost.
    folder = f"{await site.far_path(workdir)}/.{new_id('script')}"
    copy = f"{folder}/{posixpath.basename(request.script)}"
    host = await site.link.connect()
    await site.link.call(files.make_private, folder)
    try:
        await site.link.call(files.write, folder, copy, text.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n"))
        request = replace(
            request,
            script=copy,
            resources=await sending.with_far_paths(site, request.resources),
            cwd=await site.far_path(request.cwd),
            environment={**(request.environment or host.environment), **env},
        )
        submitted, answer = host.now(), await sending.submit(site, request)
    finally:
        await site.link.call(files.remove, folder)
    if refusal := answer.refusal:
        doubt = "; no such job has appeared, but check squeue before submitting it again"
        raise SubmitError(f"{refusal}{doubt if refusal.kind is Refusal.LOST else ''}")
    if id_file:
        line = f"{answer.array};{answer.cluster}\n" if answer.cluster else f"{answer.array}\n"
        try:
            await asyncio.to_thread(id_file.write_text, line)
        except OSError as error:
            logger.error("job %s was submitted, but its id could not be written: %s", answer.array, error)
    job.cluster = answer.cluster
    job.identify(answer.array, submitted=submitted)
