"""A run that has ended keeps few files, and all that could be done with it before can still be done."""

import errno
import os
import shutil
import time

import pytest
import work
from world import eventually, with_and_without_ssh

import slurmfun
from slurmfun._site import folding

CALLS = 12  # With so many jobs, a run has enough files to be folded.


def names_in(root, folder=""):
    return sorted(path.name for path in (root / folder).rglob("*") if not path.is_dir())


def wait_until_folded(root, logs=0):
    eventually(lambda: len(names_in(root, "logs")) == logs and not names_in(root, "claims"))
    eventually(lambda: not (root / "lease").exists())


@with_and_without_ssh
def test_a_folded_run_is_whole_and_can_be_resubmitted_and_read_by_a_later_stage(world, cluster, stage, cli):
    def call(x):
        slurmfun.current().report(half=x / 2)
        if stage.enter(x) == 1 and x == 3:
            raise ValueError("the first try fails")
        if x == 5:
            print("not quiet")
        return x * x

    run = cluster.map(call, range(CALLS), name="folded").wait()
    wait_until_folded(root := world.workdir / run.id, logs=2)
    assert names_in(root, "journals") == names_in(root, "reports") == []
    assert len(names_in(root)) < 30
    assert "not quiet" in cli("logs", "folded")
    assert [run.calls[4].job.log(), run.calls[5].job.log()] == ["", "not quiet\n"]

    with world.script():
        again = cluster.attach("folded")
        assert str(again.calls[3].exception()) == "the first try fails"
        assert (again.calls[7].result(), again.calls[7].progress) == (49, {"half": 3.5})
        assert again.resubmit().result() == [x * x for x in range(CALLS)]
        assert cluster.map(work.square, again, workers=1).result()[-1] == 14641
    assert [stage.runs(x) for x in range(CALLS)] == [1 + (x == 3) for x in range(CALLS)]


def test_a_job_that_slurm_requeues_after_the_fold_runs_only_a_call_that_still_depends_on_it(
    world, cluster, slurm, stage
):
    run = cluster.map(lambda x: work.die() if stage.enter(x) == 1 and x < 2 else x, range(CALLS)).wait()
    resubmitted, dead, finished = (call.job.id for call in run.calls[:3])
    run.resubmit([0]).wait()
    eventually(lambda: "0.0" not in names_in(world.workdir / run.id, "claims/0"))
    eventually(lambda: not (world.workdir / run.id / "lease").exists())
    for job in (resubmitted, dead, finished):
        slurm("scontrol", "requeue", job)
        slurm("scontrol", "update", f"JobId={job}", "StartTime=now")
    eventually(lambda: not slurm.queued(run))
    assert cluster.attach(run.id).result() == list(range(CALLS))
    assert [stage.runs(x) for x in range(CALLS)] == [2, 2] + [1] * (CALLS - 2)


def test_a_stage_that_was_submitted_in_many_parts_leaves_few_files_too(world, cluster, stage):
    # Calls whose inputs are ready go out once a second, so the first stage must last for some seconds.
    first = cluster.map(lambda x: time.sleep(5) or x, range(CALLS), max_running=1)
    second = cluster.map(lambda x: work.die() if stage.enter(x + CALLS) == 1 and x == 3 else x, first).wait()
    wait_until_folded(root := world.workdir / second.id, logs=1)
    assert len(list(root.glob("logs/*"))) > 3
    assert len(names_in(root, "submissions")) == 1
    assert names_in(root, "lanes") == names_in(root, "inputs") == []
    assert second.calls[2].run_here() == 2
    assert second.resubmit().result() == list(range(CALLS))


def test_the_cache_reuses_folded_results_and_large_ones_stay_where_they_are(world, cluster):
    sizes = [3 << 20, *range(CALLS)]
    first = cluster.map(bytes, sizes, cache=True).wait()
    wait_until_folded(world.workdir / first.id)
    assert len(names_in(world.workdir / first.id, "journals")) == 1
    second = cluster.map(bytes, sizes, cache=True)
    assert first.result() == second.result() == list(map(bytes, sizes))
    assert all(call.cached for call in second.calls)


@pytest.fixture
def unfolded(world, cluster, monkeypatch):
    """The directory of a run that has ended and is not folded, and the arguments with which to fold it."""
    with monkeypatch.context() as patch:
        patch.setattr("slurmfun._run.folding._FEWEST_FILES", 10**6)
        root = world.workdir / cluster.map(work.square, range(CALLS)).wait().id
        eventually(lambda: not (root / "lease").exists())
    paths = [f"/{path.relative_to(root)}" for path in (*root.glob("ledger/*"), *root.glob("journals/*/*"))]
    return root, (paths, ["/claims/0"])


def copy_of(root, number):
    """In a work directory of its own, so that this process has not had it open."""
    copy = shutil.copytree(root, root.parent.parent / f"copy{number}" / root.name, symlinks=True)
    return copy, slurmfun.Cluster(workdir=copy.parent, progress=False)


def test_a_large_run_gets_several_archives(monkeypatch, unfolded):
    root, arguments = unfolded
    copy, cluster = copy_of(root, 0)
    monkeypatch.setattr(folding, "_ARCHIVE_BYTES", 500)
    while folding.fold(str(copy), *arguments):
        pass
    assert len(names_in(copy, "archives")) > 1
    assert cluster.attach(root.name).result() == [x * x for x in range(CALLS)]


def test_a_fold_on_a_full_disk_leaves_the_run_as_it_was(monkeypatch, unfolded):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    root, arguments = unfolded
    before = names_in(root)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        folding.fold(str(root), *arguments)
    assert names_in(root) == before


def test_damage_to_one_folded_result_costs_only_that_result(world, cluster):
    run = cluster.map(lambda x: f"result {x:02}", range(CALLS), fs_timeout="1s").wait()
    wait_until_folded(root := world.workdir / run.id)
    archive = root / "archives/0.zip"
    archive.write_bytes(archive.read_bytes().replace(b"result 07", b"result 70"))
    with pytest.raises(slurmfun.SlurmfunError, match="missing or damaged"):
        run.result()
    assert [call.index for call in run.failed] == [7]
    assert run.resubmit().result() == [f"result {x:02}" for x in range(CALLS)]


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


def test_an_archive_that_cannot_be_read_for_a_while_loses_no_result(world, cluster):
    run = cluster.map(work.square, range(CALLS), fs_timeout="1s").wait()
    wait_until_folded(root := world.workdir / run.id)
    whole = (path := root / "archives/0.zip").read_bytes()
    path.write_bytes(whole[:100])
    with pytest.raises(OSError, match="archive is damaged"):
        run.result()
    path.write_bytes(whole)
    assert run.result() == [x * x for x in range(CALLS)]
