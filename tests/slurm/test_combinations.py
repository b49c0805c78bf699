"""Every pair of features either works or is refused clearly.

In each place and with each way of dispatching calls, the features that can go together are all used at once. That
covers every pair, and each feature is checked by an effect that only it can have.
"""

from pathlib import Path

import pytest
from support import eventually, locally

import slurmfun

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


@pytest.mark.parametrize("dispatch", REFUSED)
def test_the_features_work_together(place, dispatch, scripts, stage, index, far_side):
    features = [name for name in [*OPTIONS, "pipeline"] if name not in REFUSED[dispatch]]

    def finish(inputs):
        id = scripts.run(script(dispatch, features, stage, far_side, inputs), place=place).stdout.strip()
        Path(scripts.started[-1].args[-1]).unlink()  # For the cache, it would be a new module beside the next script.
        eventually(lambda: any(run.id == id and run.done() for run in place.new_cluster().runs()), 200)
        return place.cluster.attach(id)

    starts = 2 + ("checkpoint" in features)
    assert (finish([0, 1]).result(), stage.counts(2)) == ([[0, "2.0"], [1, "2.0"]], [starts] * 2)
    if "cache" in features:
        grown = finish([0, 1, 2])
        assert (grown.result(), stage.counts(3)) == ([[x, "2.0"] for x in range(3)], [starts] * 3)
        assert [call.cached for call in grown.calls] == [True, True, False]


@locally
@pytest.mark.parametrize(("dispatch", "feature"), [(each, name) for each in REFUSED for name in REFUSED[each]])
def test_the_other_pairs_are_refused(place, cluster, dispatch, feature):
    cluster = cluster.options(workers=2 if dispatch in ("workers", "warm") else None)
    cluster = cluster.options(**{feature: {"cache": True, "checkpoint": "1m"}[feature]})
    with pytest.raises(slurmfun.OptionError, match=feature):
        (cluster.executor() if dispatch in ("executor", "warm") else cluster).submit(abs, 1).result()
    assert not list(place.workdir.glob("*"))
