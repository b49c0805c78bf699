"""Reading what one call has printed."""

from slurmfun._core.run.job_snapshot import JobSnapshot
from slurmfun._errors import SlurmfunError
from slurmfun._format import logs
from slurmfun._run.directory import RunDirectory


async def read_shared(source: RunDirectory, job: JobSnapshot, index: int, lines: int | None) -> str:
    """A call's own output, or its last lines, from the log of a job that has run other calls too."""
    if job.started and not job.has_labels:
        raise SlurmfunError(
            f"call {index} has shared job {job.id} with others, and the release that ran it did not note whose output "
            "is whose. call.job.log() gives all of it."
        )
    pieces: list[bytes] = []
    offset = 0
    while True:
        piece, offset = await source.link.call(logs.of_call, source.root + job.log, index, offset)
        if not piece:
            return b"".join(pieces).decode(errors="replace")
        pieces.append(piece)
        if lines is not None:
            pieces = [logs.last_lines(b"".join(pieces), lines)]
