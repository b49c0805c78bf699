"""A sweep, from its grid to its table."""

import pytest

import slurmfun


@pytest.mark.quick
def test_a_grid_gives_a_table(cluster):
    def train(rate, seed):
        slurmfun.current().report(seen=seed)
        return {"loss": rate / seed}

    run = cluster.sweep(train, {"rate": [0.5, 2], "seed": range(2)}, workers=1).wait()
    assert [(row["rate"], row["state"], row.get("result.loss"), row["progress.seen"]) for row in run.rows()] == [
        (0.5, "failed", None, 0),
        (0.5, "finished", 0.5, 1),
        (2, "failed", None, 0),
        (2, "finished", 2, 1),
    ]
