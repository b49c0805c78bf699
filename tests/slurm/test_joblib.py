"""The joblib backend, on the real Slurm."""

import os

import numpy
import pytest
import work
from joblib import Parallel, delayed, parallel_config
from support import eventually, locally, on_login_node

import slurmfun
import slurmfun.joblib


@on_login_node
def test_grid_search_gives_the_same_scores_as_locally(place, cluster, wrap):
    from sklearn.datasets import load_iris
    from sklearn.model_selection import GridSearchCV
    from sklearn.svm import SVC

    def scores():
        search = GridSearchCV(SVC(), {"C": [0.01, 0.1, 1], "kernel": ["linear", "rbf"]}, cv=3)
        return list(search.fit(*load_iris(return_X_y=True)).cv_results_["mean_test_score"])

    wrap("sbatch")
    with parallel_config(backend="slurmfun", cluster=cluster, workers=2):
        remote = scores()
    assert remote == scores()
    assert len(set(remote)) > 2
    assert 1 <= len(wrap.calls("sbatch")) <= 3
    assert list(place.workdir.glob("[!.]*")) == []


@pytest.mark.usefixtures("one_wave")
def test_the_default_cluster_takes_options_and_n_jobs_caps_it_without_trickling(slurm, wrap):
    wrap("sbatch")
    with parallel_config(backend="slurmfun", mem="300M"):
        jobs = Parallel(n_jobs=2, pre_dispatch=1)(delayed(lambda: slurmfun.current().job_id)() for _ in range(6))
    [sbatch] = wrap.calls("sbatch")
    assert "0-5%2" in sbatch
    assert len(set(jobs)) == 6
    assert slurm.show(jobs[-1])["MinMemoryNode"] == "300M"


@on_login_node
@pytest.mark.usefixtures("one_wave")
def test_a_failure_is_raised_cancels_the_rest_and_leaves_the_backend_usable(place, cluster, stage):
    with parallel_config(backend="slurmfun", cluster=cluster), Parallel() as parallel:
        with pytest.raises(ValueError, match="odd: 1"):
            parallel([delayed(stage.hold)(0), delayed(work.fail_on_odd)(1)])
        run = cluster.attach("joblib")
        assert [call.state for call in run.calls] == ["cancelled", "failed"]
        eventually(lambda: not place.slurm.queued(run))
        assert parallel(delayed(work.square)(x) for x in range(3)) == [0, 1, 4]


@on_login_node
def test_a_generator_gives_results_as_they_come(cluster, stage):
    with parallel_config(backend="slurmfun", cluster=cluster):
        results = Parallel(return_as="generator_unordered")([delayed(stage.hold)("late"), delayed(str)("early")])
        assert next(results) == "early"
        stage.open()
        assert list(results) == ["late"]


@locally
def test_one_config_keeps_its_workers_and_a_failure_spares_its_other_parallels(place, cluster, stage):
    with parallel_config(backend="slurmfun", cluster=cluster, workers=2):
        pids = {pid for _ in range(4) for pid in Parallel()(delayed(os.getpid)() for _ in range(4))}
        assert len(pids) <= 2
        other = Parallel(return_as="generator")([delayed(stage.wait)("spared")])
        with pytest.raises(ValueError, match="odd: 1"):
            Parallel()([delayed(work.fail_on_odd)(1)])
        stage.open()
        assert list(other) == ["spared"]


@locally
def test_an_array_that_tasks_share_is_stored_once(place, cluster):
    data = numpy.ones(1 << 18)
    with parallel_config(backend="slurmfun", cluster=cluster, workers=1, keep=True):
        assert Parallel()(delayed(numpy.take)(data, at) for at in range(30)) == [1] * 30
    assert sum(path.stat().st_size for path in place.workdir.glob("[!.]*/*") if path.is_file()) < 1.5 * data.nbytes
