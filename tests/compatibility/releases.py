"""The released commits, taken from the git history.

Each copy gains one empty module, so that a script or a job can tell whether it has imported a release or today's code,
and so that their archives differ even while their sources are the same.
"""

import functools
import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT

FORMAT_1 = "484044d3b8c046bdd01d9e51b44298d249c3f3b6"
FORMAT_2 = "1faad8b497550b700ca2912846550e1e01af09ca"  # This is release 0.2.0.


@functools.cache
def source_of(commit, scratch):
    """A directory that holds the released package. A checkout may lack the history, so CI too only skips."""
    git = ["git", "-C", ROOT]
    if not shutil.which("git"):
        pytest.skip("the release is taken from the git history, and git is not installed")
    if (found := subprocess.run([*git, "cat-file", "-t", commit], capture_output=True, text=True)).returncode:
        pytest.skip(f"the released commit {commit:.7} is missing, as in a shallow clone or an export: {found.stderr}")
    (directory := scratch / f"release-{commit:.7}").mkdir()
    archive = subprocess.check_output([*git, "archive", commit, "slurmfun"])
    subprocess.run(["tar", "-x", "-f", "-", "-C", directory], input=archive, check=True)
    (directory / "slurmfun/release_marker.py").touch()
    return directory


@functools.cache
def package_of(commit, scratch):
    """The archive of slurmfun that a release puts in a work directory for its jobs."""
    source, workdir = source_of(commit, scratch), scratch / f"package-{commit:.7}"
    code = "import slurmfun, sys; slurmfun.Cluster.local(workdir=sys.argv[1]).submit(abs, 0).result()"
    environment = os.environ | {"PYTHONPATH": str(source)}
    subprocess.run([sys.executable, "-c", code, workdir], cwd=source, env=environment, check=True)
    [package] = workdir.glob(".packages/*.zip")
    return package
