"""The joblib backend, on the real Slurm."""

from joblib import parallel_config
from support import on_login_node

import slurmfun.joblib  # noqa: F401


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
