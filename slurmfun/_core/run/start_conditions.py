"""Which of `dependency`, `begin` and `hold` a later array of a run still has to wait for."""

from slurmfun._core.run.model import Submission
from slurmfun._core.run.state import RunState
from slurmfun._options import Resources, one_node_for_gpus


def resources_for(state: RunState, submission: Submission, wanted: Resources | None = None) -> Resources:
    """Once a job has started, its conditions are met for the other jobs too, and Slurm may forget what they named.

    That is not so for `singleton`, which is about the run's own jobs, or for `aftercorr`, which is about one call.
    """
    pool, request = submission.pool, submission.request
    batches = submission.batches()
    resources: Resources = {"job_name": state.manifest["name"]}
    resources |= one_node_for_gpus(submission.resources if wanted is None else wanted, pool.policy.launch)
    dependency = str(resources.get("dependency", ""))
    met = {name for name, value in pool.resources.items() if (name, value) in state.conditions_met}
    if state.manifest["executor"] and any(not batch.request.after and not batch.begun for batch in batches):
        met = set()  # Calls that have just been added wait as a new map would.
    by_call = "aftercorr" in dependency and request.batch is not None
    if "singleton" in dependency or (by_call and not batches[0].request.reason):
        met.discard("dependency")
    if "aftercorr" in dependency and not (request.as_array and request.tasks == request.calls):
        # The tasks do not have their calls' numbers, so they wait for the whole of the earlier array.
        resources["dependency"] = dependency.replace("aftercorr", "afterok")
    return {name: value for name, value in resources.items() if name not in met}
