"""Changing what a run's waiting calls ask for. Slurm is asked first, so a change that it refuses is never stored."""

import functools

from slurmfun._core.between import follow_ups
from slurmfun._core.run.requests import Store
from slurmfun._core.run.snapshot import Snapshot
from slurmfun._core.run.state import START_CONDITIONS
from slurmfun._errors import ConnectError, OptionError, SubmitError
from slurmfun._format import upgrades
from slurmfun._format.events import Updated
from slurmfun._format.status import Refusal
from slurmfun._jobs.scheduler import UnavailableError
from slurmfun._jobs.site import Site
from slurmfun._log import logger, plural
from slurmfun._options import OWN_OPTIONS, Layer, Resources, merge, one_node_for_gpus, without_auto
from slurmfun._site.retry import retry_on
from slurmfun._submit import cache_keys, settings
from slurmfun._workspace.follow_up import chains
from slurmfun._workspace.reference import RunRef

_ASK_SLURM_SECONDS = _CHANGE_SECONDS = 60


async def update(ref: RunRef, changes: Layer) -> None:
    """Returns once the change is stored, and the waiting jobs have it or have been recalled."""
    run = await ref.stored()
    await ref.catch_up()
    snapshot, policy = run.snapshot, run.snapshot.settings[-1].policy
    _check(snapshot, changes)
    present = [batch.pool.resources for batch in snapshot.active.values()] or [snapshot.resources]
    for resources in {str(each): merge(each, changes) for each in present}.values():
        settings.check(policy, resources, 0, local=run.site.is_local)
        if words := await _refusal(run.site, one_node_for_gpus(without_auto(resources), policy.launch), changes):
            raise SubmitError(f"run {snapshot.id} is as it was, since the change was refused: {words}")
    await run.serve(Store(Updated(changes)))
    if follow_ups.is_needed(run.view) and not run.site.is_local:
        await _move_follow_up(ref)
    await run.until(lambda view: not view.following or (view.settled and not view.outdated), _CHANGE_SECONDS)
    workers = [job for job in run.snapshot.live_jobs if job.call is None and job.started and not job.closed]
    if workers:
        words = "run %s: %s already running, and will go on taking calls. Only later workers get the change"
        logger.warning(words, snapshot.id, plural(len(workers), "worker") + (" are" if len(workers) > 1 else " is"))


async def _move_follow_up(ref: RunRef) -> None:
    """It may be waiting in the very partition that the run is leaving.

    Only that job has the variables of the run's jobs, so it is replaced by one of this process only if need be.
    """
    run, site, answers = ref.run, ref.run.site, []
    [folder] = await chains.folders_of(site, [run.view.root])
    chain = await chains.read(site, folder) if folder else None
    wanted = follow_ups.launch_for(run.view).resources
    if not chain or not chain.job or chain.resources == wanted:
        return

    async def change(ids: list[str]) -> None:
        answers.append(await site.scheduler.change(chain.cluster, ids, chain.resources, wanted))

    await site.change(chain.cluster, [(chain.job, chain.owner)], change, only_waiting=True)
    if not all(answers):
        await ref.workspace.coordinator(site).cover(run)


def _check(snapshot: Snapshot, changes: Layer) -> None:
    policy = snapshot.settings[-1].policy
    if not changes:
        raise OptionError('update needs something to change, as in update(mem="8G") or update(partition="short")')
    for name in sorted(OWN_OPTIONS & changes.keys()):
        raise OptionError(
            f"update changes only Slurm's options, such as mem, time and partition, and not {name}. For that, "
            f"cancel() the run and then resubmit({name}=...)."
        )
    if snapshot.manifest["executor"]:
        raise OptionError("an executor's run cannot be updated. Make another executor, with the new options.")
    if policy.cache and policy.launch == "srun" and cache_keys.DECIDE_RANKS & changes.keys():
        raise OptionError(
            "with cache=, update cannot change the number of ranks, since that changes the results. Start a new run."
        )
    upgrades.refuse_changes(snapshot.manifest)


async def _refusal(site: Site, resources: Resources, changes: Layer) -> str:
    """A start condition that stays as it is may have been met, and Slurm may have forgotten what it names."""
    asked = {name: value for name, value in resources.items() if name in changes or name not in START_CONDITIONS}
    ask = functools.partial(site.scheduler.refusal, await site.with_full_paths(asked))
    try:
        refusal = await retry_on(ask, UnavailableError, for_seconds=_ASK_SLURM_SECONDS)
    except UnavailableError as error:
        raise ConnectError(f"Slurm is not answering, so the run is as it was: {error}") from None
    # Under the same QOS and account, it may well be the run's own jobs that fill the queue.
    is_own_doing = refusal and refusal.kind is Refusal.FULL and not {"qos", "account"} & changes.keys()
    return str(refusal) if refusal and not is_own_doing else ""
