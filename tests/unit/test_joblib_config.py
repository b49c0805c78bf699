"""What `parallel_config` makes of the joblib backend's options."""

import joblib
import pytest
from joblib import parallel_config

import slurmfun
import slurmfun.joblib


def test_the_width_that_libraries_see():
    for options, width in [({}, 32), ({"workers": 5}, 5), ({"workers": 1}, 2), ({"n_jobs": 3}, 3)]:
        with parallel_config(backend="slurmfun", **options):
            assert joblib.effective_n_jobs(None) == width


@pytest.mark.parametrize("options", [{"memory": "4G"}, {"stop_on_error": True}, {"cluster": "north"}])
def test_wrong_options_are_refused_at_once(options):
    with pytest.raises(slurmfun.OptionError, match=next(iter(options))):
        parallel_config(backend="slurmfun", **options)
