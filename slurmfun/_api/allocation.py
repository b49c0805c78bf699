"""The options of a Cluster that runs its calls in the allocation which this process is in."""

import os

from slurmfun._errors import OptionError
from slurmfun._format.layout import AUTO_SLOTS_VARIABLE
from slurmfun._log import logger
from slurmfun._options import Layer, resources_of

_REFUSED = {
    "unattended": "a follow-up job would have to be submitted",
    "checkpoint": "it cannot be requeued. A call can keep its state in current().dir all the same",
    "per_call": "all calls share its nodes. Use one map for each size of slot",
}


def current_id() -> str:
    if not (job := os.environ.get("SLURM_JOB_ID", "").strip()):
        raise OptionError(
            "Cluster.allocation() needs an allocation, and SLURM_JOB_ID is not set. Run this under salloc or in a "
            "batch script, or use Cluster() to submit jobs."
        )
    if AUTO_SLOTS_VARIABLE in os.environ:
        raise OptionError(
            "this call runs in an allocation's slot, and would wait for ever for the others. Start the further calls "
            "from the script, as a later stage, or use Cluster() to submit jobs."
        )
    return job


def defaults() -> Layer:
    """The number of nodes says how finely the calls must be sliced."""
    return {"slots": "auto", "nodes": int(os.environ.get("SLURM_JOB_NUM_NODES") or 1)}


def check(given: Layer) -> None:
    """Refuse the options that cannot work in an allocation, and name those that have no effect there."""
    for name in (name for name in _REFUSED if given.get(name)):
        raise OptionError(f"{name} cannot be used in an allocation, since {_REFUSED[name]}.")
    if "slots" in given and not given["slots"]:
        raise OptionError("calls in an allocation always run in slots. For one at a time on each node, give slots=1.")
    if names := sorted(resources_of(given).keys() - {"chdir"}):
        logger.warning(
            "the allocation is as it is, so %s will count only if calls are later resubmitted as jobs. To say what "
            'each call gets, give slots={"cpus": ..., "gpus": ..., "mem": ...} and time_per_call=.',
            ", ".join(names),
        )
