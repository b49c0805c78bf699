"""What sbatch's answers and squeue's pending reasons mean."""

import functools
import re

from slurmfun._format.status import JobStatus, Refusal
from slurmfun._jobs.scheduler import RefusedError, UnavailableError
from slurmfun._site.link import Output
from slurmfun._site.processes import NOT_FOUND

# On a full queue sbatch says this, then retries for two minutes. A smaller array may fit at once.
SLEEPING = "retrying"
FULL = (
    r"MaxSubmitJob|GrpSubmitJobs|MaxJobCount|Resource temporarily unavailable|Unable to create job record"
    r"|sleeping and retrying"
)
PER_USER_LIMIT = re.compile(r"QOSMaxSubmitJobPerUserLimit|AssocMaxSubmitJobLimit")

_JOB_ID = re.compile(r"^(?:Submitted batch job )?(\d+)(?:(?:;| on cluster )(\S+))?\s*$", re.MULTILINE)
_NOT_NOW = re.compile(
    r"\(connect failure\)|Requested nodes are busy|standby mode|Rate limit exceeded|System submissions disabled"
    r"|I/O error writing script|Job creation temporarily disabled"
)
# munge, slurmdbd, the controller or the file system that has slurm.conf may be away for a moment, or for good.
MAY_PASS = re.compile(
    r"[Aa]uthentication (error|credential)|Munge (en|de)code failed|Failed to create MUNGE|\(shutdown failure\)"
    r"|problem talking to the database|Unable to connect to database|failed to open persistent connection"
    r"|Unable to process configuration file|Could not establish a configuration source"
)
# The first match decides.
_REFUSALS = [
    (Refusal.FULL, FULL),
    (Refusal.CLOSED, r"inactive or drain"),
    (Refusal.TOO_LARGE, r"Invalid job array specification"),
    (
        Refusal.LOST,
        r"Socket timed out|Zero Bytes were|\((receive|send) failure\)|missing socket|Connection (timed out|reset)"
        r"|Unexpected message received",
    ),
    (Refusal.FINAL, r"Batch job submission failed|sbatch: (fatal|unrecognized|invalid option)|Invalid --"),
]

_NEVER = re.compile(
    r"DependencyNeverSatisfied|Partition(TimeLimit|NodeLimit|Config)|MaxMemPerLimit|Invalid(Account|QOS)"
    r"|(Account|QOS)NotAllowed|ReservationInvalid|QOSMin|^(QOS|Assoc)Max(?!Submit).*Per(Job|Node)|not in group"
    r"|not permitted|not known"
)
_HELD = re.compile(r"JobHeld|JobHold|BadConstraints|ReservationDeleted|held|special exit|was deleted")
_INDEFINITE = re.compile(r"Partition(Down|Inactive)|ReqNodeNotAvail|QOSUsageThreshold|Grp.*(Minutes|Wall)")
_PASSING_SENTENCE = "Nodes required for job are DOWN"  # Slurm also says this of nodes that are merely busy.


class MayPassError(UnavailableError):
    """sbatch has made no job, for a reason that usually passes."""


def read_sbatch(output: Output) -> tuple[str, str]:
    """The new job's id and cluster. Raises RefusedError, or UnavailableError if it is safe to ask again."""
    ids = set(_JOB_ID.findall(output.out))
    if output.code == 0 and len(ids) == 1:
        [(job, cluster)] = ids
        return job, cluster
    words = output.err.strip() or output.out.strip() or f"sbatch gave no job id (exit code {output.code})"
    if output.code == 0:
        raise RefusedError(Refusal.STRANGE, words)
    # Slurm's own lines, if there are any, so that a banner cannot be taken for a verdict.
    verdict = "\n".join(re.findall(r"^sbatch: .*", output.err, re.MULTILINE)) or output.err
    if _NOT_NOW.search(verdict):
        raise UnavailableError(words)
    kind = next((kind for kind, pattern in _REFUSALS if re.search(pattern, verdict)), None)
    if kind in (None, Refusal.FINAL) and output.code is not None and MAY_PASS.search(verdict):
        raise MayPassError(words)
    if kind:
        raise RefusedError(kind, words)
    if output.code is None or output.code < 0:
        raise RefusedError(Refusal.LOST, "sbatch did not answer in time")
    raise RefusedError(Refusal.FINAL if output.code == NOT_FOUND else Refusal.STRANGE, words)


def stuck_warning(job: str, status: JobStatus) -> str | None:
    words = None if status.over else outlook(status.reason)
    return words and f"job {job} {words}: {status.reason}"


@functools.lru_cache(maxsize=256)
def outlook(reason: str) -> str | None:
    """Why waiting alone may not start a job that is pending for this reason."""
    if _NEVER.search(reason):
        return "can never start as submitted"
    if _HELD.search(reason):
        return "is held, and will not start until it is released"
    # Where Slurm or a site's plugin has a sentence in place of a code, something is usually wrong.
    if _INDEFINITE.search(reason) or (" " in reason and not reason.startswith(_PASSING_SENTENCE)):
        return "may wait indefinitely"
    return None
