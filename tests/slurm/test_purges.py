"""A scratch disk loses single files, and fills up. Environments and uploaded files must stand both."""

import functools
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import work
from by_name import load
from package_index import sha256
from support import eventually, locally, over_ssh
from work import names_in

import slurmfun
from slurmfun import File


def purge(folder, pattern):
    found = list(folder.rglob(pattern))
    for path in found:
        path.parent.chmod(0o700)
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert found


def size_of(folder):
    return sum(path.lstat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def folder():
    Path("data/deep").mkdir(parents=True)
    for name in "a", "deep/b":
        Path("data", name).write_text(name)
    return File("data")


@locally
@pytest.mark.parametrize("lost", ["rare.py", "beta*", ".slurmfun-inventory"])
def test_an_environment_that_has_lost_a_part_is_built_again_with_the_same_versions(place, index, far_side, lost):
    cluster = place.cluster.options(packages=["beta"], env=far_side)
    assert cluster.submit(load, "beta.rare").result()
    [link] = (path for path in place.workdir.glob(".environments/*") if path.is_symlink())
    purge(first := link.resolve(), lost)
    purge(Path(far_side["UV_CACHE_DIR"]), "rare.py")
    index.add("beta", "3.0")
    assert cluster.submit(lambda: (load("beta.rare"), work.versions("beta"))).result() == ("beta.rare", ["2.0"])
    assert (link.resolve() != first, first.exists()) == (True, True)


@locally
def test_a_call_that_misses_a_purged_module_says_so_and_its_resubmission_has_it(place, index, far_side, stage):
    run = place.cluster.map(lambda name: load(stage.hold(name)), ["beta.rare"], packages=["beta"], env=far_side)
    eventually(lambda: stage.runs(0))
    purge(place.workdir / ".environments", "rare*")
    stage.open()
    assert "environment has lost files" in str(run.calls[0].exception().__notes__)
    assert run.resubmit().result() == ["beta.rare"]


@over_ssh
def test_wheels_are_not_made_of_what_is_left_in_a_purged_cache(place, index, far_side):
    cluster = place.cluster.options(env=far_side | {"UV_OFFLINE": "1"})
    assert cluster.options(packages=["beta"]).submit(load, "beta.rare").result()
    purge(Path.home() / ".cache/uv", "rare.py")
    assert cluster.options(packages=["alpha"]).submit(load, "beta.rare").result()


@over_ssh
@pytest.mark.parametrize("held_by", ["arguments", "function"])
def test_a_call_never_runs_on_a_part_of_a_folder_and_a_resubmission_repairs_it(place, cluster, folder, stage, held_by):
    def look(path, number):
        return names_in(path), number or stage.hold(0)

    if held_by == "function":
        run = cluster.map(functools.partial(look, folder), [0, 1], workers=1)
    else:
        run = cluster.map(look, [folder] * 2, [0, 1], workers=1)
    eventually(lambda: stage.runs(0))
    purge(place.workdir / ".uploads/copies", "b")
    shutil.rmtree(place.workdir / ".uploads/contents")
    stage.open()
    assert "or a part of it is" in str(run.calls[1].exception())
    run.wait()
    assert place.new_cluster().attach(run.id).resubmit().result() == [(["a", "b", "deep"], n) for n in range(2)]


@over_ssh
def test_a_purge_during_a_call_fails_a_listing_and_keeps_another_result_from_the_cache(place, cluster, folder, stage):
    def look(path, lists):
        stage.hold(0)
        return names_in(path) if lists else (path / "deep/b").exists()

    run = cluster.map(look, [folder] * 2, [True, False], cache="label")
    eventually(lambda: stage.counts(2) == [1, 1])
    purge(place.workdir / ".uploads/copies", "b")
    stage.open()
    assert "or a part of it is" in str(run.wait().calls[0].exception())
    assert cluster.map(look, [folder] * 2, [True, False], cache="label").result() == [["a", "b", "deep"], True]


@over_ssh
def test_short_calls_notice_a_loss_in_a_folder_with_many_subfolders(cluster, folder):
    def count(path, number):
        if number == 5:
            (path / "deep").chmod(0o700)
            (path / "deep/b").unlink()
        return len(os.listdir(path / "deep"))

    for number in range(300):
        Path("data", str(number)).mkdir()
    found = cluster.map(functools.partial(count, folder), range(50), workers=1).result(return_exceptions=True)
    assert (found[:5], {type(each) for each in found[5:]}) == ([1] * 5, {slurmfun.SlurmfunError})


@over_ssh
def test_an_executor_repairs_what_it_has_put_in_place_before(place, index, far_side, folder, monkeypatch):
    monkeypatch.setattr("slurmfun._run.preparation.preparer._CHECK_AGAIN_SECONDS", 0)
    with place.cluster.executor(workers=1, packages=["beta"], env=far_side) as executor:
        assert executor.submit(names_in, folder).result() == ["a", "b", "deep"]
        purge(place.workdir / ".uploads/copies", "b")
        purge(place.workdir / ".environments", "rare*")
        assert executor.submit(names_in, folder).result() == ["a", "b", "deep"]
        assert executor.submit(load, "beta.rare").result() == "beta.rare"


@over_ssh
def test_a_lost_copy_whose_original_is_gone_too_is_named(place, cluster, folder):
    run = cluster.map(lambda path: 1 / 0, [folder]).wait()
    (place.workdir / ".uploads").rename("purged")
    shutil.rmtree("data")
    with pytest.raises(slurmfun.SlurmfunError, match=r"copy of .*data is gone"):
        run.resubmit().result()


@over_ssh
def test_without_links_across_folders_a_whole_copy_is_left_alone_and_a_damaged_one_is_replaced(place, cluster, folder):
    def inode(path):
        return (path / "a").stat().st_ino, names_in(path)

    with tempfile.TemporaryDirectory(dir="/dev/shm") as elsewhere:
        place.workdir.mkdir(0o700, exist_ok=True)
        (place.workdir / ".uploads").mkdir(0o700)
        (place.workdir / ".uploads/contents").symlink_to(elsewhere)
        first, second = (cluster.submit(inode, folder).result() for _ in range(2))
        purge(place.workdir / ".uploads/copies", "b")
        third = cluster.submit(inode, folder).result()
    assert (first == second, third[0] != first[0], third[1]) == (True, True, ["a", "b", "deep"])


@over_ssh
def test_an_upload_that_fills_the_disk_is_named_and_gives_the_room_back(cluster, mount):
    Path("large").write_bytes(os.urandom(12 << 20))
    small = cluster.options(
        workdir=str(mount("small", "/usr/bin/mount", "-t", "tmpfs", "-o", "size=8M,mode=700", "tmpfs"))
    )
    with pytest.raises(slurmfun.SubmitError, match=r"cannot upload .*large.*No space"):
        small.submit(len, File("large")).result()
    assert small.submit(abs, -7).result() == 7


@over_ssh
def test_a_build_that_fails_or_is_cancelled_leaves_nothing(place, index, far_side):
    cluster = place.cluster.options(env=far_side)
    index.add_source("compiled", "1.0", tag=f"py3-none-linux_{os.uname().machine}")
    with pytest.raises(slurmfun.SetupError, match=r"compiled 1\.0 must be compiled where it is to run"):
        cluster.map(abs, [1], packages=["compiled"], env={"UV_OFFLINE": "1"}).result()
    assert size_of(place.workdir / ".environments") == 0
    index.add("late", "1.0")
    digest = sha256(index.directory / "simple/late/late-1.0-py3-none-any.whl")
    wheel = f'{{ url = "{index.url}/late/late-1.0-py3-none-any.whl", hashes = {{ sha256 = "{digest}" }} }}'
    lock = f'lock-version = "1.0"\ncreated-by = "me"\npackages = [{{ name = "late", wheels = [{wheel}] }}]'
    Path("pylock.toml").write_text(lock)
    index.gate.clear()
    run = cluster.map(abs, [1], packages="pylock.toml")
    eventually(lambda: any("late" in name for name in index.downloads))
    run.cancel()
    eventually(lambda: not list(place.workdir.glob(".environments/*-*")))


@over_ssh
def test_all_that_is_made_in_a_projects_space_has_its_group(cluster, index, far_side, folder, tmp_path):
    if os.getuid():
        pytest.skip("giving a folder any group needs root")
    (space := tmp_path / "space").mkdir()
    os.chown(space, -1, 1234)
    space.chmod(0o2700)
    its = cluster.options(workdir=str(space / "runs"), packages=["beta"], env=far_side)
    assert its.submit(names_in, folder).result() == ["a", "b", "deep"]
    assert [path for path in space.rglob("*") if path.lstat().st_gid != 1234] == []
