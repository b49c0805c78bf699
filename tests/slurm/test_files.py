"""`File` takes files to the jobs, and `download` brings a call's files back."""

import functools
import os
from pathlib import Path

import pytest
import work
from support import eventually, locally, over_ssh
from work import beside

import slurmfun
from slurmfun import File
from slurmfun._provision import file_digests

NAMES = [
    "plain.txt",
    "with space 'and' \"quotes\"",
    "-dash",
    "new\nline",
    "ünï",
    "$(x)*",
    os.fsdecode(b"\xff"),
    ".hidden",
]
MEGABYTE = 1 << 20


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "my data").mkdir()
    for name in NAMES:
        (folder / name).write_bytes(os.fsencode(name))
    (folder / "deep/empty").mkdir(parents=True)
    (folder / "deep/nothing").touch()
    (folder / "deep/link").symlink_to("../plain.txt")
    return folder


@pytest.fixture
def reads(monkeypatch):
    """The sizes of the pieces that are uploaded. A test can set `then` to have something happen after each."""

    class Reads(list):
        then = staticmethod(lambda: None)

    def read(*arguments):
        reads.append(len(data := real(*arguments)))
        reads.then()
        return data

    reads, real = Reads(), file_digests.read
    monkeypatch.setattr(file_digests, "read", read)
    return reads


def test_a_file_or_folder_anywhere_in_an_argument_becomes_a_path(place, cluster, folder):
    def look(constant, nested):
        path = nested["inside"][0]
        return work.contents(constant), work.contents(path), isinstance(path, Path), str(path)

    inputs = [{"inside": [File(each)]} for each in (folder, "my data/new\nline")]
    run = cluster.map(functools.partial(look, File(folder / "ünï")), inputs)
    for (constant, seen, is_path, path), original in zip(run, [folder, folder / "new\nline"], strict=True):
        assert (constant, seen, is_path) == (work.contents(folder / "ünï"), work.contents(original), True)
        assert (path == str(original)) == (place.kind != "ssh")
    assert run.calls[0].arguments() == (inputs[0],)
    assert run.calls[0].run_here()[3] == str(folder)


@pytest.mark.parametrize("cache", [False, True])
def test_a_file_that_does_not_exist_is_refused(place, cluster, cache):
    with pytest.raises(slurmfun.OptionError, match=r"gone.*(does not exist|No such file)"):
        cluster.map(work.contents, [File("gone")], cache=cache)
    assert not list(place.workdir.glob("*"))


@over_ssh
def test_a_folder_with_a_loop_or_a_pipe_is_refused(cluster, folder):
    (folder / "loop").symlink_to(".")
    with pytest.raises(slurmfun.OptionError, match="a link to a folder that holds it"):
        cluster.submit(work.contents, File(folder))
    os.mkfifo("pipe")
    with pytest.raises(slurmfun.OptionError, match="neither a file nor a folder"):
        cluster.submit(work.contents, File("pipe"))


@over_ssh
def test_content_is_uploaded_once_and_an_unchanged_file_is_not_read_again(place, cluster, folder, reads, monkeypatch):
    (folder / "big").write_bytes(data := os.urandom(3 * MEGABYTE))
    Path("copy").write_bytes(data)
    first = cluster.map(work.contents, [File(folder), File(folder), File("copy")], workers=1).result()
    assert (first[1:], sum(reads) // MEGABYTE) == ([work.contents(folder), {"copy": data}], 3)
    (folder / "plain.txt").write_text("changed..")
    hashed, real = [], file_digests._read_digest
    monkeypatch.setattr(file_digests, "_read_digest", lambda listing, path: hashed.append(path) or real(listing, path))
    reads.clear()
    assert place.new_cluster().submit(work.contents, File(folder)).result() == work.contents(folder)
    assert (sorted(hashed), reads) == (["/deep/link", "/plain.txt"], [9])


@over_ssh
def test_maps_that_start_together_upload_a_file_once(cluster, reads):
    Path("big").write_bytes(os.urandom(5 * MEGABYTE))
    runs = [cluster.map(os.path.getsize, [File("big")]) for _ in range(3)]
    assert ([run.result() for run in runs], sum(reads)) == ([[5 * MEGABYTE]] * 3, 5 * MEGABYTE)


@over_ssh
def test_a_call_cannot_change_the_folder_that_later_calls_get(cluster, folder):
    def litter(path):
        modes = [each.stat().st_mode & 0o222 for each in (path.parent, path, path / "deep", path / "plain.txt")]
        (path / "deep").chmod(0o700)
        (path / "deep/stray").touch()
        (path / "deep/nothing").unlink()
        return modes

    assert cluster.submit(litter, File(folder)).result() == [0] * 4
    assert cluster.submit(work.contents, File(folder)).result() == work.contents(folder)


@over_ssh
def test_an_upload_resumes_after_a_cut_and_after_a_kill_and_damage_is_noticed(place, cluster, reads, scripts):
    Path("big").write_bytes(data := os.urandom(60 * MEGABYTE))
    killed = """
        from slurmfun._provision import file_digests
        real = file_digests.read
        file_digests.read = lambda *args: os.kill(os.getpid(), 9) if args[2] > 40 << 20 else real(*args)
        cluster.submit(len, slurmfun.File("big")).result()
    """
    assert scripts.start(killed, place=place).wait() == -9
    site = cluster._destination.site({})
    reads.then = lambda: len(reads) == 5 and site.loop.call_soon_threadsafe(site.link.close)
    assert cluster.submit(work.contents, File("big")).result() == {"big": data}
    assert sum(reads) < 40 * MEGABYTE
    [stored] = place.workdir.glob(".uploads/contents/*")
    stored.unlink()
    (place.workdir / ".uploads/copies").rename("purged")
    Path(f"{stored}.part").write_bytes(bytes(30 * MEGABYTE))
    assert cluster.submit(work.contents, File("big")).result() == {"big": data}


@over_ssh
def test_a_file_that_changes_during_its_upload_is_an_error(place, cluster, reads):
    Path("big").write_bytes(bytes(3 * MEGABYTE))
    reads.then = lambda: os.close(os.open("big", os.O_WRONLY | os.O_TRUNC))
    with pytest.raises(slurmfun.SubmitError, match="big has changed while it was being sent"):
        cluster.submit(work.contents, File("big")).result()
    assert not list(place.workdir.glob("[!.]*"))


@over_ssh
def test_an_upload_holds_up_neither_other_runs_nor_an_executors_earlier_calls(cluster, reads, stage, folder):
    with cluster.executor(workers=1) as executor:
        earlier = executor.submit(work.Stage(stage.path / "call").hold, 1)
        eventually(earlier.running)
        reads.then = stage.wait
        later = executor.submit(work.contents, File(folder))
        eventually(lambda: reads)
        work.Stage(stage.path / "call").open()
        assert (earlier.result(), cluster.submit(work.square, 3).result(), later.done()) == (1, 9, False)
        stage.open()
        assert later.result() == work.contents(folder)
        assert isinstance(executor.submit(work.contents, File("gone")).exception(), slurmfun.OptionError)


@over_ssh
def test_a_script_that_ends_at_once_stays_for_its_upload(place, scripts, cluster):
    Path("big").write_bytes(data := os.urandom(5 * MEGABYTE))
    code = """
        from slurmfun._provision import file_digests
        from slurmfun._workspace import shutdown
        real, shutdown._SENDING_SECONDS = file_digests.read, 4
        file_digests.read = lambda *args: time.sleep(2) or real(*args)
        cluster.submit(work.contents, slurmfun.File("big"))
    """
    assert "so this process stays" in scripts.run(code, place=place).stderr
    assert cluster.attach("contents").result() == [{"big": data}]


@over_ssh
def test_clean_removes_the_uploads_that_no_run_uses(place, cluster, cli, folder):
    kept, deleted = (cluster.map(work.contents, [File(each)]).wait() for each in (folder / "plain.txt", folder))
    deleted.delete()
    assert "1 upload" in cli("clean", "--older-than", "1d", "--yes")
    assert [path.read_text() for path in place.workdir.glob(".uploads/contents/*")] == ["plain.txt"]
    assert kept.result() == [{"plain.txt": b"plain.txt"}]


@pytest.fixture
def pairs():
    for name in "ab":
        Path(f"{name}.dat").write_text("data")
        Path(f"{name}.idx").write_text(name)
    return [File("a.dat"), File("b.dat")], [File("a.idx"), File("b.idx")]


@over_ssh
def test_the_files_of_a_call_that_share_a_folder_at_home_share_one_in_the_job(cluster, pairs, folder):
    data, indexes = pairs
    runs = [cluster.map(beside, data, indexes), cluster.map(functools.partial(beside, data[0]), indexes)]
    apart = cluster.submit(lambda *paths: [each.parent for each in paths], data[0], File(folder), File(folder / "ünï"))
    assert [run.result() for run in runs] == [[("a", True), ("b", True)], [("a", True), ("a", True)]]
    assert (len(set(apart.result()[:2])), len(set(apart.result()))) == (1, 2)


@over_ssh
def test_each_call_of_an_executor_has_the_neighbours_that_it_was_submitted_with(cluster, pairs, stage):
    data, indexes = pairs
    with cluster.executor(workers=1) as executor:
        executor.submit(stage.hold, 0)
        futures = [executor.submit(beside, data[0], indexes[0])]
        eventually(lambda: list(Path("runs").glob("*/uses/file-*")))
        Path("a.idx").write_text("later")
        futures += [executor.submit(functools.partial(beside, data[0]), indexes[0])]
        stage.open()
        assert [each.result() for each in futures] == [("a", True), ("later", True)]


@over_ssh
def test_a_warm_worker_keeps_a_function_whose_file_lies_beside_those_of_its_calls(cluster, pairs):
    def count(seen, own, given):
        seen.append(given.name)
        return len(seen), given.with_name(own.name).exists()

    Path("model.bin").touch()
    with cluster.executor(workers=1) as executor:
        assert list(executor.map(functools.partial(count, [], File("model.bin")), pairs[0])) == [(1, True), (2, True)]


@over_ssh
def test_the_file_of_a_corrected_function_joins_those_of_the_calls(cluster, pairs):
    run = cluster.map(lambda data: 1 / 0, pairs[0][:1]).wait()
    assert run.resubmit(fn=functools.partial(beside, index=pairs[1][0])).result() == [("a", True)]


@over_ssh
def test_a_result_is_not_reused_if_the_call_has_read_the_file_of_another_call(cluster, pairs):
    data, indexes = pairs
    for text in "a", "later":
        Path("a.idx").write_text(text)
        run = cluster.map(functools.partial(beside, data[0]), [indexes[0], data[1], indexes[0]], cache=True)
        assert run.result() == [(text, True)] * 3
    again = cluster.map(functools.partial(beside, data[0]), [indexes[0], data[1]], cache=True).wait()
    assert [call.cached for call in again.calls] == [True, False]


@over_ssh
def test_a_result_is_not_reused_if_the_call_has_listed_the_files_of_other_calls(cluster, pairs):
    data, _ = pairs
    neighbours = functools.partial(lambda first, _: sorted(os.listdir(first.parent)), File("a.idx"))
    assert cluster.map(neighbours, data, cache=True).result()[0] == ["a.dat", "a.idx", "b.dat"]
    assert cluster.map(neighbours, data[:1], cache=True).result() == [["a.dat", "a.idx"]]


@over_ssh
def test_a_corrected_file_is_not_passed_over_because_its_neighbour_is_gone(cluster, pairs):
    run = cluster.map(lambda *_: 1 / 0, *pairs).wait()
    Path("a.dat").write_text("corrected")
    Path("a.idx").unlink()
    with pytest.raises(slurmfun.OptionError, match=r"a\.dat has changed.*a\.idx is gone"):
        run.resubmit().wait()


@over_ssh
def test_a_resubmission_sends_a_file_that_has_been_corrected_unless_the_original_is_asked_for(cluster, caplog):
    Path("n.txt").write_text("corrupt")
    run = cluster.map(lambda path: int(path.read_text()), [File("n.txt")]).wait()
    Path("n.txt").write_text("42")
    assert "corrupt" in str(run.resubmit(code="original").wait().calls[0].exception())
    assert (run.resubmit().result(), "n.txt changed after this run was submitted" in caplog.text) == ([42], True)


@over_ssh
@pytest.mark.parametrize("obstacle", ["the cache", "have not ended"])
def test_a_file_is_not_replaced_under_calls_that_need_its_earlier_content(cluster, stage, obstacle):
    Path("n.txt").write_text("1")
    function = lambda path, fails: 1 / 0 if fails else stage.hold(0) or path.read_text()  # noqa: E731
    run = cluster.map(function, [File("n.txt")] * 2, [True, False], cache=obstacle == "the cache")
    run.calls[0].exception()
    Path("n.txt").write_text("2")
    with pytest.raises(slurmfun.OptionError, match=f"n.txt has changed.*{obstacle}"):
        run.resubmit().wait()
    stage.open()
    assert run.calls[1].result() == "1"


def test_the_cache_knows_a_file_by_its_name_and_content(cluster, folder):
    def run(path):
        call = cluster.options(cache=True).submit(work.contents, File(path))
        return call.result(), call.cached

    Path("plain.txt").write_text("plain.txt")
    assert [run(folder / "plain.txt"), run("plain.txt")] == [
        ({"plain.txt": b"plain.txt"}, hit) for hit in (False, True)
    ]
    Path("plain.txt").write_text("other.txt")
    assert run("plain.txt") == ({"plain.txt": b"other.txt"}, False)


@locally
def test_the_cache_tells_equal_files_apart_if_the_call_reads_what_lies_beside_them(cluster):
    def run(*folders):
        found = cluster.map(
            lambda path: path.with_name("data").read_text(), [File(f"{it}/marker") for it in folders], cache=True
        )
        return [(call.result(), call.cached) for call in found.calls]

    for name in "xy":
        Path(name).mkdir()
        Path(name, "marker").touch()
        Path(name, "data").write_text(name)
    assert [run("x"), run("y"), run("x")] == [[("x", False)], [("y", False)], [("x", True)]]
    assert (run("x", "y"), run("x", "y")) == ([("x", True), ("y", False)], [("x", True), ("y", True)])
    assert [value for value, _ in run("y", "x")] == ["y", "x"]


@over_ssh
def test_the_cache_knows_whether_two_namesakes_lie_side_by_side(cluster, pairs):
    Path("apart").mkdir()
    Path("apart/a.idx").write_text("a")
    sees = functools.partial(lambda data, _: data.with_suffix(".idx").exists(), pairs[0][0])
    assert [cluster.map(sees, [File(each)], cache=True).result() for each in ("apart/a.idx", "a.idx")] == [
        [False],
        [True],
    ]


@locally
def test_the_cache_never_gets_the_result_of_content_that_came_later(cluster, stage):
    Path("input").write_text("first")
    call = cluster.options(cache=True, after=cluster.submit(stage.hold, 0)).submit(work.contents, File("input"))
    Path("input").write_text("later")
    stage.open()
    with pytest.raises(slurmfun.SlurmfunError, match="has changed since the call was submitted"):
        call.result()


def write_files(names, outside):
    own = slurmfun.current().dir
    (own / "deep/empty").mkdir(parents=True)
    for name in names:
        (own / "deep" / name).write_bytes(os.fsencode(name))
    (own / "big").write_bytes(bytes(range(256)) * 50_000)
    (own / "last").symlink_to(own / "deep/plain.txt")
    for name, target in {"out": outside, "up": "..", "sneaky": "deep/../../0/../.."}.items():
        (own / name).symlink_to(target)
    os.mkfifo(own / "pipe")


def test_download_brings_a_calls_files_and_writes_nothing_outside_the_target(place, cluster, tmp_path, cli, caplog):
    (outside := tmp_path / "outside").mkdir()
    (outside / "precious").write_text("precious")
    by_value = type(write_files)(write_files.__code__, {"slurmfun": slurmfun, "os": os})
    run = cluster.map(lambda x: x and by_value(NAMES, str(outside)), [1, 0]).wait()
    (target := tmp_path / "target").mkdir()
    (target / "big").symlink_to(outside / "precious")
    assert run.calls[0].download("target") == run.calls[0].download(target) == target
    expected = {f"target/deep/{name}": os.fsencode(name) for name in NAMES}
    expected |= dict.fromkeys(["target", "target/deep", "target/deep/empty"])
    assert work.contents(target) == expected | {"target/big": bytes(range(256)) * 50_000, "target/last": b"plain.txt"}
    assert (os.readlink(target / "last"), "out is not downloaded" in caplog.text) == ("deep/plain.txt", True)
    assert (run.calls[0].download() / "last").read_text() == "plain.txt"
    assert list(run.calls[1].download("none").iterdir()) == []

    (other := tmp_path / "other").mkdir()
    (other / "deep").symlink_to(outside)
    with pytest.raises(slurmfun.SlurmfunError, match="deep is a link"):
        run.calls[0].download(other)
    assert work.contents(outside) == {"outside": None, "outside/precious": b"precious"}

    assert cli("download", run.id).split() == [str(tmp_path / run.id / "0")]
    assert (tmp_path / run.id / "0/last").read_text() == "plain.txt"
    assert "call 1 has not used" in cli("download", run.id, 1, "--to", "elsewhere")
    assert "has no call 2" in cli.error("download", run.id, 2)
