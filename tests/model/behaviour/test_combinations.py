"""Every pair of features either works or is refused clearly.

With each way of dispatching calls, the features that can go together are all used at once. That covers every pair, and
each feature is checked by an effect that only it can have. The pairs with `packages=` are in tests/slurm.
"""

import pytest
from world import with_and_without_ssh

import slurmfun

REFUSED = {"jobs": [], "workers": ["checkpoint"], "executor": ["cache"], "warm": ["cache", "checkpoint"]}
OPTIONS = {"cache": True, "checkpoint": "1m", "retries": slurmfun.Retry(1, on=ConnectionError), "unattended": True}


@with_and_without_ssh
@pytest.mark.parametrize("dispatch", REFUSED)
def test_the_features_work_together(world, cluster, stage, dispatch):
    options = {name: value for name, value in OPTIONS.items() if name not in REFUSED[dispatch]}
    errors = [ConnectionError] + [slurmfun.Continue] * ("checkpoint" in options)
    workers = 2 if dispatch in ("workers", "warm") else None

    def function(x):
        if (starts := stage.enter(x)) <= len(errors):
            raise errors[starts - 1]
        return x

    def finish(numbers):
        """A map is left to its follow-up jobs at once."""
        with world.script():
            configured = cluster.options(workers=workers, **options)
            inputs = configured.map(abs, numbers)
            if dispatch in ("executor", "warm"):
                with configured.executor(keep=True) as executor:
                    futures = [executor.submit(function, call) for call in inputs.calls]
                id = futures[0].call.run.id
            else:
                id = configured.map(function, inputs).id
        world.until_queue_is_empty()
        assert [run.done() for run in cluster.runs() if run.id == id] == [True]
        return cluster.attach(id)

    starts = len(errors) + 1
    assert (finish([0, 1]).result(), stage.counts(2)) == ([0, 1], [starts] * 2)
    if "cache" in options:
        grown = finish([0, 1, 2])
        assert (grown.result(), stage.counts(3)) == ([0, 1, 2], [starts] * 3)
        assert [call.cached for call in grown.calls] == [True, True, False]


@pytest.mark.parametrize(("dispatch", "feature"), [(each, name) for each in REFUSED for name in REFUSED[each]])
def test_the_other_pairs_are_refused(world, cluster, dispatch, feature):
    cluster = cluster.options(workers=2 if dispatch in ("workers", "warm") else None)
    cluster = cluster.options(**{feature: {"cache": True, "checkpoint": "1m"}[feature]})
    with pytest.raises(slurmfun.OptionError, match=feature):
        (cluster.executor() if dispatch in ("executor", "warm") else cluster).submit(abs, 1).result()
    assert not list(world.workdir.glob("*"))
