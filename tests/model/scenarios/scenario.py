"""One example: some random actions and faults, and then a calm in which everything must come to its end."""

import random

from world import NeverEnds, World, eventually

import slurmfun
from scenarios.faults import Faults
from scenarios.promises import Broken, Promises
from scenarios.users import Users

# The share of the scenarios that have each feature. One that has only a few of them goes deeper into those.
_FEATURES = {
    "pipelines": 0.7,
    "cache": 0.5,
    "deletion": 0.5,
    "unattended": 0.5,
    "services": 0.2,
    "repeated ids": 0.25,
    "slots": 0.3,
    "sizes": 0.3,
}


def features_of(seed):
    chance = random.Random(f"features {seed}")
    return [feature for feature, share in _FEATURES.items() if chance.random() < share]


def play(seed):
    """Gives the promises that were broken, and all that happened."""
    chance = random.Random(seed)
    pause = chance.choice([0.5, 3, 3, 8, 8, 8, 8, 8])  # Short pauses cost more, so they are rarer.
    with World(seed, shortest_pause=pause, environment={"PATH": "/usr/bin"}) as world:
        promises = Promises(world)
        _set_up(world, chance)
        try:
            _play(world, chance, features_of(seed), promises)
        except NeverEnds as error:
            promises.broken.append(Broken("every wait ends once the faults stop", str(error).partition("\nThis")[0]))
        except Exception as error:
            world.accidents.append(error)
        for error in world.accidents[:1]:
            promises.broken.append(broken := Broken("nothing raises an unexpected exception", repr(error)))
            broken.__cause__ = error
        world.accidents.clear()
    return promises.broken, [line.replace(str(world.folder), "") for line in world.history]


def _set_up(world, chance):
    slurm = world.slurm
    slurm.nodes = {"n1": chance.choice([1, 4]), "n2": chance.choice([1, 4])}
    slurm.submit_limits = chance.choice([{}, {}, {}, {"main": 3}])
    slurm.min_job_age = chance.choice([2, 300, 300])
    slurm.has_accounting = chance.random() < 0.8
    slurm.jobs_ignore_sigterm = chance.random() < 0.3
    world.clock.most_steps = 30_000
    world.fill_executors_runs_after(2)


def _play(world, chance, features, promises):
    faults = Faults(world, chance, features, promises)
    users = Users(world, chance, features, promises, faults)
    for step in range(chance.randint(3, 8)):
        if step and chance.random() < 0.3:
            faults.happen(users)
        else:
            users.start(chance.choice(users.actions()))
        world.sleep(chance.choice([0, 0.05 * chance.random(), 3 * chance.random(), 30 * chance.random()]))
    faults.stop()
    world.note("* the faults stop")
    if chance.random() < 0.5:
        eventually(lambda: not users.unfinished())
    for process in [process for process in users.processes if process.is_alive]:
        users.leave(process) if chance.random() < 0.7 else process.kill()
    eventually(lambda: not users.unfinished())
    # A chain that lacks the variables of an earlier stage, whose own chain is lost, backs off for hours and gives up.
    patience, world.clock.patience = world.clock.patience, 8000
    world.until_queue_is_empty()
    world.clock.patience = patience
    world.note("* a new process looks at every run")
    with world.script():
        promises.check_finished_alone(world.cluster)
        _collect(world, promises)
    world.until_queue_is_empty()
    promises.check_cluster()


def _collect(world, promises):
    for known in filter(promises.is_stored, promises.runs.values()):
        try:
            outcomes = world.cluster.attach(known.id).result(return_exceptions=True)
        except slurmfun.SlurmfunError as error:
            promises.check(False, "every run that is stored can be opened and waited for", f"{known.id}: {error}")
        else:
            promises.check_outcomes(known, outcomes)
