"""Folding with real jobs and ranks, a process that is killed in it, and threads that race."""

import shutil
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import work
from support import eventually, locally, on_login_node

import slurmfun
from slurmfun._site import folding

CALLS = 12  # With so many jobs, a run has enough files to be folded.


def names_in(root, folder=""):
    return sorted(path.name for path in (root / folder).rglob("*") if not path.is_dir())


def wait_until_folded(root, logs=0):
    eventually(lambda: len(names_in(root, "logs")) == logs and not names_in(root, "claims"))
    eventually(lambda: not (root / "lease").exists())


@on_login_node
def test_a_script_that_ends_with_its_last_result_leaves_few_files(place, scripts):
    scripts.run(f"slurmfun.map(abs, range(40), workdir={str(place.workdir)!r}).result()")
    [root] = place.workdir.glob("abs-*")
    assert len(list(root.rglob("*"))) < 50
    assert place.cluster.attach(root.name).result() == list(range(40))


@on_login_node
def test_the_cache_reuses_a_large_result_of_one_rank_beside_a_folded_one_of_another(place, cluster):
    def call(x):
        return x if slurmfun.current().rank else bytes(2 << 20)

    cluster = cluster.options(launch="srun", ntasks=2, mem="200M", cache=True)
    first = cluster.map(call, range(8)).wait()
    wait_until_folded(place.workdir / first.id)
    second = cluster.map(call, [7, 3])
    assert second.result() == [first.calls[7].result(), first.calls[3].result()]
    assert [call.cached for call in second.calls] == [True, True]


@pytest.fixture
def unfolded(place, monkeypatch):
    """The directory of a run that has ended and is not folded, and the arguments with which to fold it."""
    with monkeypatch.context() as patch:
        patch.setattr("slurmfun._run.folding._FEWEST_FILES", 10**6)
        root = place.workdir / place.cluster.map(work.square, range(CALLS)).wait().id
        eventually(lambda: not (root / "lease").exists())
    patterns = "ledger/*", "journals/*/*", "submissions/*.*.*"
    paths = [f"/{path.relative_to(root)}" for pattern in patterns for path in root.glob(pattern)]
    return root, (paths, ["/claims/0"])


def copy_of(root, number):
    """In a work directory of its own, so that this process has not had it open."""
    copy = shutil.copytree(root, root.parent.parent / f"copy{number}" / root.name, symlinks=True)
    return copy, slurmfun.Cluster.local(workdir=copy.parent)


KILLED_FOLD = """
import os, sys
from slurmfun._site import folding
steps = [int(sys.argv[1])]
def count(event, arguments):
    steps[0] -= event in ("os.link", "os.remove")
    if steps[0] < 0:
        os._exit(9)
sys.addaudithook(count)
folding.fold(sys.argv[2], *eval(sys.argv[3]))
"""


@locally
def test_a_fold_that_is_killed_loses_nothing_and_the_next_driver_finishes_it(unfolded, cluster):
    root, arguments = unfolded
    for steps in (0, 1, 2, 3, 9, 20):
        copy, cluster = copy_of(root, steps)
        assert subprocess.run([sys.executable, "-c", KILLED_FOLD, str(steps), copy, repr(arguments)]).returncode == 9
        assert cluster.attach(root.name).result() == [x * x for x in range(CALLS)]
        wait_until_folded(copy)
        assert (names_in(copy, "archives"), names_in(copy, "journals")) == (["0.zip"], [])


@locally
def test_a_run_can_be_read_while_several_processes_fold_it(unfolded, cluster):
    root, arguments = unfolded
    for number in range(10):
        copy, cluster = copy_of(root, number)
        with ThreadPoolExecutor() as threads:
            folds = [threads.submit(folding.fold, str(copy), *arguments) for _ in range(3)]
            assert cluster.runs()[0].result() == [x * x for x in range(CALLS)]
        assert [each.result() for each in folds] == [False] * 3
        assert zipfile.ZipFile(copy / "archives/0.zip").testzip() is None
