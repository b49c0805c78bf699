"""After each edit of a made-up project, a cached map equals the same map without the cache, and runs only what it must.

SLURMFUN_TEST_PROJECTS says how many are tried. A failure prints the edits, which the project's seed makes again.
"""

import json
import os
import subprocess

import pytest
from made_up_project import CALLS, Project

EDITS = 8


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("SLURMFUN_TEST_PROJECTS", "3"))))
def test_the_cache_follows_every_edit(tmp_path, seed):
    project = Project(tmp_path, seed)
    print(project.terms)
    for step in range(1 + EDITS):
        edit, may_run = project.edit() if step else ("start", set(range(CALLS)))
        print(edit)
        variables = os.environ | project.variables
        printed = subprocess.check_output(project.command(), cwd=project.folder, env=variables, timeout=200)
        cached, uncached, ran = json.loads(printed)
        assert cached == uncached
        assert set(ran) <= may_run
