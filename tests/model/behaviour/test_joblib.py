"""The joblib backend."""

import gc

import numpy
import pytest
import work
from joblib import Parallel, delayed, parallel_config
from world import eventually

import slurmfun
import slurmfun.joblib


@pytest.fixture(autouse=True)
def _backends_end_inside_the_world(world):
    """A backend shuts its executors down when it is collected."""
    yield
    gc.collect(1)


def test_the_default_cluster_takes_options_and_n_jobs_caps_it_without_trickling(world, slurm, monkeypatch):
    monkeypatch.setenv("SLURMFUN_WORKDIR", str(world.workdir))
    with parallel_config(backend="slurmfun", mem="300M", ship=False):
        jobs = Parallel(n_jobs=2, pre_dispatch=1)(delayed(lambda: slurmfun.current().job_id)() for _ in range(6))
    [sbatch] = slurm.calls("sbatch")
    assert "0-5%2" in sbatch
    assert len(set(jobs)) == 6
    assert slurm.job(jobs[-1]).array.flags["mem"] == "300M"


def test_a_failure_is_raised_cancels_the_rest_and_leaves_the_backend_usable(cluster, slurm, stage):
    with parallel_config(backend="slurmfun", cluster=cluster), Parallel() as parallel:
        with pytest.raises(ValueError, match="odd: 1"):
            parallel([delayed(stage.hold)(0), delayed(work.fail_on_odd)(1)])
        run = cluster.attach("joblib")
        assert [call.state for call in run.calls] == ["cancelled", "failed"]
        eventually(lambda: not slurm.queued(run))
        assert parallel(delayed(work.square)(x) for x in range(3)) == [0, 1, 4]


def test_a_generator_gives_results_as_they_come(cluster, stage):
    with parallel_config(backend="slurmfun", cluster=cluster):
        results = Parallel(return_as="generator_unordered")([delayed(stage.hold)("late"), delayed(str)("early")])
        assert next(results) == "early"
        stage.open()
        assert list(results) == ["late"]


def test_one_config_keeps_its_workers_and_a_failure_spares_its_other_parallels(cluster, stage):
    with parallel_config(backend="slurmfun", cluster=cluster, workers=2):
        jobs = {job for _ in range(4) for job in Parallel()(delayed(work.job_id)() for _ in range(4))}
        assert len(jobs) <= 2
        other = Parallel(return_as="generator")([delayed(stage.wait)("spared")])
        with pytest.raises(ValueError, match="odd: 1"):
            Parallel()([delayed(work.fail_on_odd)(1)])
        stage.open()
        assert list(other) == ["spared"]


def test_an_array_that_tasks_share_is_stored_once(world, cluster):
    data = numpy.ones(1 << 18)
    with parallel_config(backend="slurmfun", cluster=cluster, workers=1, keep=True):
        assert Parallel()(delayed(numpy.take)(data, at) for at in range(30)) == [1] * 30
    assert sum(path.stat().st_size for path in world.workdir.glob("[!.]*/*") if path.is_file()) < 1.5 * data.nbytes
