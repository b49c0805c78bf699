"""A run that has ended keeps few files, and all that could be done with it before can still be done."""

import errno
import os
import shutil
import subprocess
import sys
import time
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


def test_a_folded_run_is_whole_and_can_be_resubmitted_and_read_by_a_later_stage(place, scripts, stage, cli):
    def call(x):
        slurmfun.current().report(half=x / 2)
        if stage.enter(x) == 1 and x == 3:
            raise ValueError("the first try fails")
        if x == 5:
            print("not quiet")
        return x * x

    run = place.cluster.map(call, range(CALLS), name="folded").wait()
    wait_until_folded(root := place.workdir / run.id, logs=2)
    assert names_in(root, "journals") == names_in(root, "reports") == []
    assert len(names_in(root)) - len(names_in(root, "editions/0/code")) < 30  # That is a copy of the imported tests.
    assert "not quiet" in cli("logs", "folded")
    assert [run.calls[4].job.log(), run.calls[5].job.log()] == ["", "not quiet\n"]

    out = scripts.run(
        """
        run = cluster.attach("folded")
        print(run.calls[3].exception(), run.calls[7].result(), run.calls[7].progress)
        print(run.resubmit().result())
        print(cluster.map(work.square, run, workers=1).result()[-1])
        """,
        place=place,
    ).stdout
    assert out.splitlines() == ["the first try fails 49 {'half': 3.5}", str([x * x for x in range(CALLS)]), "14641"]
    assert [stage.runs(x) for x in range(CALLS)] == [1 + (x == 3) for x in range(CALLS)]


@on_login_node
def test_a_script_that_ends_with_its_last_result_leaves_few_files(place, scripts):
    scripts.run(f"slurmfun.map(abs, range(40), workdir={str(place.workdir)!r}).result()")
    [root] = place.workdir.glob("abs-*")
    assert len(list(root.rglob("*"))) < 50
    assert place.cluster.attach(root.name).result() == list(range(40))


@on_login_node
def test_a_job_that_slurm_requeues_after_the_fold_runs_only_a_call_that_still_depends_on_it(place, cluster, stage):
    run = cluster.map(lambda x: work.die() if stage.enter(x) == 1 and x < 2 else x, range(CALLS)).wait()
    resubmitted, dead, finished = (call.job.id for call in run.calls[:3])
    run.resubmit([0]).wait()
    eventually(lambda: "0.0" not in names_in(place.workdir / run.id, "claims/0"))
    eventually(lambda: not (place.workdir / run.id / "lease").exists())
    for job in (resubmitted, dead, finished):
        place.slurm("scontrol", "requeue", job)
        place.slurm("scontrol", "update", f"JobId={job}", "StartTime=now")
    eventually(lambda: not place.slurm.queued(run), seconds=200)
    assert cluster.attach(run.id).result() == list(range(CALLS))
    assert [stage.runs(x) for x in range(CALLS)] == [2, 2] + [1] * (CALLS - 2)


@locally
def test_a_stage_that_was_submitted_in_many_parts_leaves_few_files_too(place, cluster, stage):
    # Calls whose inputs are ready go out once a second, so the first stage must last for some seconds.
    first = cluster.map(lambda x: time.sleep(0.4) or x, range(CALLS), max_running=1)
    second = cluster.map(lambda x: work.die() if stage.enter(x + CALLS) == 1 and x == 3 else x, first).wait()
    wait_until_folded(root := place.workdir / second.id, logs=1)
    assert len(list(root.glob("logs/*"))) > 3
    assert len(names_in(root, "submissions")) == 1
    assert names_in(root, "lanes") == names_in(root, "inputs") == []
    assert second.calls[2].run_here() == 2
    assert second.resubmit().result() == list(range(CALLS))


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


@locally
def test_the_cache_reuses_folded_results_and_large_ones_stay_where_they_are(place, cluster):
    sizes = [3 << 20, *range(CALLS)]
    first = cluster.map(bytes, sizes, cache=True).wait()
    wait_until_folded(place.workdir / first.id)
    assert len(names_in(place.workdir / first.id, "journals")) == 1
    second = cluster.map(bytes, sizes, cache=True)
    assert first.result() == second.result() == list(map(bytes, sizes))
    assert all(call.cached for call in second.calls)


@pytest.fixture
def unfolded(place, monkeypatch):
    """The directory of a run that has ended and is not folded, and the arguments with which to fold it."""
    with monkeypatch.context() as patch:
        patch.setattr("slurmfun._run.folding._FEWEST_FILES", 10**6)
        root = place.workdir / place.cluster.map(work.square, range(CALLS)).wait().id
        eventually(lambda: not (root / "lease").exists())
    paths = [f"/{path.relative_to(root)}" for path in (*root.glob("ledger/*"), *root.glob("journals/*/*"))]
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
def test_a_fold_that_is_killed_loses_nothing_and_the_next_driver_finishes_it(unfolded):
    root, arguments = unfolded
    for steps in (0, 1, 2, 3, 9, 20):
        copy, cluster = copy_of(root, steps)
        assert subprocess.run([sys.executable, "-c", KILLED_FOLD, str(steps), copy, repr(arguments)]).returncode == 9
        assert cluster.attach(root.name).result() == [x * x for x in range(CALLS)]
        wait_until_folded(copy)
        assert (names_in(copy, "archives"), names_in(copy, "journals")) == (["0.zip"], [])


@locally
def test_a_run_can_be_read_while_several_processes_fold_it(unfolded):
    root, arguments = unfolded
    for number in range(20):
        copy, cluster = copy_of(root, number)
        with ThreadPoolExecutor() as threads:
            folds = [threads.submit(folding.fold, str(copy), *arguments) for _ in range(3)]
            assert cluster.runs()[0].result() == [x * x for x in range(CALLS)]
        assert [each.result() for each in folds] == [False] * 3
        assert zipfile.ZipFile(copy / "archives/0.zip").testzip() is None


@locally
def test_a_large_run_gets_several_archives(unfolded, monkeypatch):
    root, arguments = unfolded
    copy, cluster = copy_of(root, 0)
    monkeypatch.setattr(folding, "_ARCHIVE_BYTES", 500)
    while folding.fold(str(copy), *arguments):
        pass
    assert len(names_in(copy, "archives")) > 1
    assert cluster.attach(root.name).result() == [x * x for x in range(CALLS)]


@locally
def test_a_fold_on_a_full_disk_leaves_the_run_as_it_was(unfolded, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    root, arguments = unfolded
    before = names_in(root)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        folding.fold(str(root), *arguments)
    assert names_in(root) == before


@locally
def test_damage_to_one_folded_result_costs_only_that_result(place, cluster):
    run = cluster.map(lambda x: f"result {x:02}", range(CALLS), fs_timeout="1s").wait()
    wait_until_folded(root := place.workdir / run.id)
    archive = root / "archives/0.zip"
    archive.write_bytes(archive.read_bytes().replace(b"result 07", b"result 70"))
    with pytest.raises(slurmfun.SlurmfunError, match="missing or damaged"):
        run.result()
    assert [call.index for call in run.failed] == [7]
    assert run.resubmit().result() == [f"result {x:02}" for x in range(CALLS)]


@locally
def test_an_archive_that_cannot_be_read_is_named(unfolded):
    root, arguments = unfolded
    copy, cluster = copy_of(root, 0)
    folding.fold(str(copy), *arguments)
    whole = (path := copy / "archives/0.zip").read_bytes()
    path.write_bytes(whole[:100])
    with pytest.raises(slurmfun.SlurmfunError, match=r"archive is damaged.*/archives/0\.zip"):
        cluster.attach(root.name)
    assert cluster.runs() == []
    path.write_bytes(whole)
    assert cluster.attach(root.name).result() == [x * x for x in range(CALLS)]


@locally
def test_an_archive_that_cannot_be_read_for_a_while_loses_no_result(place, cluster):
    run = cluster.map(work.square, range(CALLS), fs_timeout="1s").wait()
    wait_until_folded(root := place.workdir / run.id)
    whole = (path := root / "archives/0.zip").read_bytes()
    path.write_bytes(whole[:100])
    with pytest.raises(OSError, match="archive is damaged"):
        run.result()
    path.write_bytes(whole)
    assert run.result() == [x * x for x in range(CALLS)]
