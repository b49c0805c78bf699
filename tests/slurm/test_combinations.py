"""`packages=` works with every other feature. The other pairs are in model/behaviour/test_combinations.py.

With each way of dispatching calls, the features that can go together are all used at once, and each is checked by an
effect that only it can have. Only a follow-up job needs Slurm, so one way is enough there.
"""

from pathlib import Path

import pytest
from support import eventually

REFUSED = {"jobs": [], "workers": ["checkpoint"], "executor": ["cache"], "warm": ["cache", "checkpoint"]}
OPTIONS = {
    "cache": "True",
    "checkpoint": "'1m'",
    "packages": "['beta']",
    "retries": "slurmfun.Retry(1, on=ConnectionError)",
    "unattended": "True",
}


def script(dispatch, features, stage, variables, inputs):
    """It prints the run's id. Unattended on Slurm, a map is left to itself at once."""
    errors = ["ConnectionError"] * ("retries" in features) + ["slurmfun.Continue"] * ("checkpoint" in features)
    options = [f"{name}={OPTIONS[name]}" for name in features if name in OPTIONS]
    return f"""
        import functools
        cluster = cluster.options(env={variables}, {", ".join(options)})
        function = functools.partial(work.stumble, work.Stage({str(stage.path)!r}), [{", ".join(errors)}])
        workers = {2 if dispatch in ("workers", "warm") else None}
        inputs = cluster.map(abs, {inputs}, workers=workers) if {"pipeline" in features} else {inputs}
        if {dispatch in ("executor", "warm")}:
            with cluster.executor(workers=workers, keep=True) as executor:
                futures = [executor.submit(function, each) for each in getattr(inputs, "calls", inputs)]
            run = futures[0].call.run
        else:
            run = cluster.map(function, inputs, workers=workers)
        if {"unattended" not in features} or cluster._destination.local:
            run.wait()
        print(run.id)
    """


@pytest.mark.parametrize(
    ("place", "dispatch"),
    [("slurm", "workers"), ("ssh", "workers"), ("local", "jobs"), ("local", "executor"), ("local", "warm")],
    indirect=["place"],
)
def test_the_features_work_together(place, dispatch, scripts, stage, index, far_side):
    features = [name for name in [*OPTIONS, "pipeline"] if name not in REFUSED[dispatch]]

    def finish(inputs):
        id = scripts.run(script(dispatch, features, stage, far_side, inputs), place=place).stdout.strip()
        Path(scripts.started[-1].args[-1]).unlink()  # For the cache, it would be a new module beside the next script.
        eventually(lambda: any(run.id == id and run.done() for run in place.new_cluster().runs()), 200)
        return place.cluster.attach(id)

    starts = 2 + ("checkpoint" in features)
    assert (finish([0, 1]).result(), stage.counts(2)) == ([[0, "2.0"], [1, "2.0"]], [starts] * 2)
    if "cache" in features and not place.slurm:
        grown = finish([0, 1, 2])
        assert (grown.result(), stage.counts(3)) == ([[x, "2.0"] for x in range(3)], [starts] * 3)
        assert [call.cached for call in grown.calls] == [True, True, False]
