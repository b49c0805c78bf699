"""What a job with `cache=` records. This needs real processes, since the model cannot install the hooks."""

import contextlib
import dataclasses
import fcntl
import functools
import inspect
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import readers
from support import eventually, locally

import slurmfun
from slurmfun._format.dependencies import path_states, records

pytestmark = locally


@pytest.fixture
def cached(cluster):
    return cluster.options(cache=True, workers=1)


def ran(run):
    return [call.index for call in run.wait().calls if not call.cached]


def warnings_in(caplog):
    lines = [record.getMessage().partition(": ")[2] for record in caplog.records if record.levelno == logging.WARNING]
    caplog.clear()
    return lines


def fill(numbers, digit):
    for number in numbers:
        readers.fill(Path(str(number)), digit)


@pytest.mark.parametrize("half", [0, 1])
def test_every_way_to_read_a_file_counts(cluster, half):
    ways = list(readers.WAYS)[half::2]

    def read_all():
        run = cluster.map(readers.read, ways, range(len(ways)), cache=True)
        return {way: (call.result(), call.cached) for way, call in zip(ways, run.calls, strict=True)}

    fill(range(len(ways)), 1)
    assert read_all() == dict.fromkeys(ways, (1, False))
    assert read_all() == dict.fromkeys(ways, (1, True))
    fill(range(len(ways)), 2)
    assert read_all() == dict.fromkeys(ways, (2, False))


def test_only_the_calls_whose_files_have_changed_run_again(cached, caplog, shell, place):
    read = functools.partial(cached.map, functools.partial(readers.read, "with_pandas"), range(4))
    fill(range(4), 1)
    read().wait()
    fill([0], 2)
    Path("2/data").touch()
    run = read()
    assert (run.result(), ran(run)) == ([2, 1, 1, 1], [0])
    assert warnings_in(caplog) == ["1 of 4 run again: 0/data has changed"]
    assert "Cache: 1 of 4 run again: 0/data has changed" in shell("status", run.id, "--workdir", place.workdir)
    fill([0], 1)
    assert (read().result(), ran(read())) == ([1, 1, 1, 1], [])


@pytest.mark.parametrize("kept", readers.KEEPERS)
def test_what_a_worker_has_kept_counts_for_its_later_calls(cached, kept):
    read = functools.partial(cached.map, functools.partial(readers.read_own_and_kept, kept), range(3))
    fill([0, 1, 2, 100], 1)
    read().wait()
    fill([1], 2)
    assert ran(read()) == [1]
    fill([100], 2)
    assert read().result() == [(1, 2), (2, 2), (1, 2)]


def test_a_later_call_that_is_given_a_kept_file_depends_on_what_was_kept(cached, stage):
    def read(path, kept, number):
        if not kept:
            kept.append(path.read_text())
            stage.hold(number)
        return kept[0]

    start = functools.partial(cached.map, functools.partial(read, Path("0/data"), []), range(3))
    fill([0], 1)
    first = start()
    eventually(lambda: stage.runs(0))
    fill([0], 2)
    stage.open()
    assert (first.result(), start().result()) == (["1"] * 3, ["2"] * 3)


def test_a_file_that_stays_open_is_watched_for_changes(cached, stage):
    def initialize():
        readers.FILE = open(f"{0}/data", "rb", buffering=0)  # noqa: SIM115

    start = functools.partial(cached.map, lambda x: stage.hold(x) and readers.FILE.read(), [1], initializer=initialize)
    fill([0], 1)
    first = start()
    eventually(lambda: stage.runs(0))
    fill([0], 2)
    stage.open()
    first.wait()
    fill([0], 1)
    assert (first.result(), start().result()) == ([b"2"], [b"1"])


def test_another_program_of_the_same_name_is_noticed(cached, monkeypatch):
    for version in "12":
        (program := Path(version, "tool").absolute()).parent.mkdir()
        program.write_text(f"#!/bin/sh\necho {version}")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", str(program.parent), prepend=os.pathsep)
        assert cached.map(subprocess.getoutput, ["tool"]).result() == [version]
    monkeypatch.setenv("PATH", "/nowhere", prepend=os.pathsep)
    assert ran(cached.map(subprocess.getoutput, ["tool"])) == []


def test_recording_takes_neither_a_lock_nor_an_alarm_from_the_call(cached):
    def hold_a_lock(_):
        with open("locked", "r+") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            os.path.getsize("locked")
            other = "import fcntl; fcntl.lockf(open('locked', 'r+'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
            return subprocess.run([sys.executable, "-I", "-c", other], check=False).returncode

    def wait_for_alarms(count):
        signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        for _ in range(count):
            with contextlib.suppress(ZeroDivisionError):
                signal.setitimer(signal.ITIMER_REAL, 0.01)
                while not os.path.exists("never"):
                    pass
        return count

    Path("locked").write_text("content")
    assert (cached.map(hold_a_lock, [0]).result(), cached.map(wait_for_alarms, [10]).result(100)) == ([1], [10])


def test_what_the_initializer_has_read_counts(cached):
    def initialize():
        os.environ["GAIN"] = readers.with_open(100)

    read = functools.partial(cached.map, lambda x: x * int(os.environ["GAIN"]), [1, 2], initializer=initialize)
    for digit in 1, 2:
        fill([100], digit)
        assert read().result() == [digit, 2 * digit]
    assert ran(read()) == []


@dataclasses.dataclass
class Config:
    inputs: dict


def test_a_file_that_is_named_counts_although_only_compiled_code_reads_it(cached):
    def named_in_code(_):
        return readers.read_in_c("0/data")

    def folder_in_code(number):
        return readers.read_in_c(f"./1/{'data' * number}")

    maps = {
        "text": (readers.read_in_c, ["0/data"]),
        "inside an object": (lambda config: readers.read_in_c(config.inputs["a"][0]), [Config({"a": ["0/data"]})]),
        "folder": (lambda folder: readers.read_in_c(folder + "/data"), ["1"]),
        "data": (functools.partial(lambda path, _: readers.read_in_c(path), "0/data"), [0]),
        "code": (named_in_code, [0]),
        "folder in code": (folder_in_code, [1]),
    }
    for digit, is_cached in (1, False), (1, True), (2, False):
        fill([] if is_cached else [0, 1], digit)
        runs = {name: cached.map(*each) for name, each in maps.items()}
        found = {name: (int(run.result()[0]), run.calls[0].cached) for name, run in runs.items()}
        assert found == dict.fromkeys(maps, (digit, is_cached))


def write_outputs(folder, number):
    folder.mkdir(exist_ok=True)
    with open("log", "a") as log:
        print(number, file=log)
    with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as draft:
        draft.write("renamed")
    os.replace(draft.name, folder / f"{number}.renamed")
    shutil.copy(folder / f"{number}.renamed", folder / f"{number}.copied")
    subprocess.run(f"echo > {folder}/{number}.redirected", shell=True, check=True)
    subprocess.run(["touch", folder / f"{number}.touched"], check=True)


def test_outputs_must_be_as_the_call_left_them(cached, caplog):
    write = functools.partial(cached.map, functools.partial(write_outputs, Path("out")), range(5))
    assert (ran(write()), ran(write())) == ([0, 1, 2, 3, 4], [])
    Path("log").unlink()
    Path("out/0.renamed").unlink()
    Path("out/1.copied").write_text("edited")
    Path("out/2.redirected").unlink()
    Path("out/3.touched").unlink()
    assert (ran(write()), ran(write())) == ([0, 1, 2, 3], [])
    words = (
        "4 of 5 run again: out/0.renamed is gone; out/1.copied has changed; out/2.redirected is gone; and 1 more change"
    )
    assert warnings_in(caplog) == [words]


def test_an_output_that_a_program_writes_over_is_told_from_an_input_that_it_changes(cached):
    commands = ["dd if=/dev/urandom of=output.bin count=1 status=none", "sed -i s/^/x/ input.txt"]
    for name in "output.bin", "input.txt":
        Path(name).write_text("old")
    assert [ran(cached.map(os.system, commands)) for _ in range(2)] == [[0, 1], [1]]


def test_a_file_that_is_appended_to_or_edited_and_then_read_is_no_log_and_no_output(cached):
    def append(_):
        with open("python.txt", "a") as file:
            file.write("1")
        return Path("python.txt").read_text()

    def edit(command):
        subprocess.run(command, shell=True, check=True)
        return Path(command.split()[-1]).read_text()

    Path("edited.txt").write_text("\n")
    commands = ["sed -i s/^/1/ edited.txt", "printf 1 >> shell.txt; cat shell.txt > copy.txt"]
    for ones in "1", "11", "111":
        assert cached.map(append, [0]).result() + cached.map(edit, commands).result() == [ones, f"{ones}\n", ones]


def test_a_file_that_a_cached_helper_writes_is_an_output_unless_it_stays_open(cached):
    @functools.cache
    def prepare():
        Path("table").write_text("1")
        return open("log", "w", buffering=1)

    write = functools.partial(cached.map, lambda number: print(number, file=prepare()), [0])
    assert (ran(write()), ran(write())) == ([0], [])
    Path("table").unlink()
    assert ran(write()) == [0]


def test_patterns_and_folders_count_by_all_their_files(cached):
    def run(command):
        return int(subprocess.check_output(["bash", "-c", command]))

    commands = [
        "cat 0/dat?",
        "cat 0/{data,none} || true",
        "for name in data; do cat 0/$name; done",
        "mkdir -p 1 && grep -rh --include=data --exclude-dir=versions '[0-9]' 1 && echo > 1/done",
    ]
    for digit, expected in (1, [0, 1, 2, 3]), (1, []), (2, [0, 1, 2, 3]):
        fill([0, 1] if expected else [], digit)
        each = cached.map(run, commands)
        assert (each.result(), ran(each)) == ([digit] * 4, expected)


def test_a_call_that_changes_its_own_input_always_runs(cached):
    def count(_):
        number = int(Path("count").read_text()) + 1 if os.path.exists("count") else 1
        Path("count").write_text(str(number))
        return number

    assert [cached.map(count, [0]).result() for _ in range(3)] == [[1], [2], [3]]


def test_a_file_that_is_edited_and_put_back_under_a_call_spoils_its_result(cached, stage, caplog):
    def read(_):
        with open(f"{0}/data", "rb", buffering=0) as file:
            stage.enter("opened")
            stage.wait()
            value = file.read()
            Path(f"{0}/data").exists()
        stage.enter("read")
        while not Path("restored").exists():
            pass
        return value

    fill([0], 1)
    first = cached.map(read, [0])
    eventually(lambda: stage.runs("opened"))
    fill([0], 2)
    stage.open()
    eventually(lambda: stage.runs("read"))
    fill([0], 1)
    Path("restored").touch()
    assert (first.result(), cached.map(read, [0]).result()) == ([b"2"], [b"1"])
    assert warnings_in(caplog) == ["nothing reused: 0/data changed while the call was running"]


def test_variables_count_by_digests(cached, monkeypatch, caplog, place):
    def read(way):
        return value_by(way)[::-1]

    def value_by(way):
        if way == "program":
            return subprocess.check_output("printf %s $TOKEN", shell=True, text=True)
        if way == "all":
            return "".join(value for name, value in os.environ.items() if name.startswith("TOK"))
        return os.getenv("TOKEN", "") if way == "name" else os.environ["SLURMFUN_RUN_DIRECTORY"][:0]

    ways = ["none", "name", "program", "all"]
    for value in "", *(secrets := [os.urandom(8).hex() for _ in range(2)]):
        if value:
            monkeypatch.setenv("TOKEN", value)
        run = cached.map(read, ways)
        assert (run.result(), ran(run)) == (["", *[value[::-1]] * 3], [0, 1, 2, 3][bool(value) :])
    assert warnings_in(caplog)[-1].startswith("3 of 4 run again: the variable TOKEN has changed")
    monkeypatch.setenv("SSH_TTY", "another terminal")
    monkeypatch.setenv("UNRELATED", "1")
    assert ran(cached.map(read, ways)) == [3]
    assert not [
        path for path in place.workdir.rglob("*") if path.is_file() and secrets[1].encode() in path.read_bytes()
    ]


def test_under_a_label_a_variable_counts_wherever_it_is_set(cached):
    Path("settings.sh").write_text("export B=1")

    def read(**options):
        run = cached.map(os.getenv, ["A"], cache="v1", **options)
        return run.result()[0], run.calls[0].cached

    assert [read(env={"A": value, "Z": other}) for value, other in ("11", "12", "22")] == [
        ("1", False),
        ("1", True),
        ("2", False),
    ]
    assert [read(setup=f"export A={value}") for value in "334"] == [("3", False), ("3", True), ("4", False)]
    assert read(setup="source settings.sh; export A=$B") == ("1", False)
    Path("settings.sh").write_text("export B=5")
    assert read(setup="source settings.sh; export A=$B") == ("5", False)


def test_the_directory_counts_only_as_far_as_the_call_sees_it(cached, monkeypatch):
    def look(way):
        return Path("0/data").read_text() if way == "relative" else Path("0/data").absolute().read_text()

    results = []
    for folder, digit in ("a", 1), ("b", 1), ("c", 2):
        Path(folder).mkdir()
        with monkeypatch.context() as patch:
            patch.chdir(folder)
            fill([0], digit)
            run = cached.map(look, ["relative", "absolute"])
            results.append((run.result(), ran(run)))
    assert results == [(["1", "1"], [0, 1]), (["1", "1"], [1]), (["2", "2"], [0, 1])]


def install(folder, version, value):
    for old in folder.glob("solver*"):
        shutil.rmtree(old)
    (folder / "solver").mkdir(parents=True)
    (folder / "solver/__init__.py").write_text(f"VALUE = {value!r}")
    (description := folder / f"solver_kit-{version}.dist-info").mkdir()
    (description / "RECORD").write_text(f"solver/__init__.py,sha256={value},1\n")


def test_libraries_count_unless_there_is_a_label(cached, tmp_path, monkeypatch, caplog):
    def solve(_):
        try:
            return __import__("solver").VALUE
        except ImportError:
            return None

    for folder in "later", "first":
        (tmp_path / folder / "site-packages").mkdir(parents=True)
        monkeypatch.syspath_prepend(tmp_path / folder / "site-packages")
    assert cached.map(solve, [0]).result() == [None]
    for folder, version, value, words in [
        ("later", "1.0", "a", "solver-kit has been installed"),
        ("later", "1.0", "bb", "solver-kit has changed"),
        ("first", "2.0", "ccc", "solver-kit was 1.0 and is 2.0"),
    ]:
        install(tmp_path / folder / "site-packages", version, value)
        assert (cached.map(solve, [0]).result(), ran(cached.map(solve, [0]))) == ([value], [])
        assert warnings_in(caplog) == [f"nothing reused: {words}"]
    assert cached.map(solve, [0], cache="v1").result() == ["ccc"]
    install(tmp_path / "first/site-packages", "3.0", "dddd")
    assert cached.map(solve, [0], cache="v1").result() == ["ccc"]


PLUGGED_IN = """
    import lab, pydoc
    def run(_):
        return pydoc.locate(open("choice").read().strip()[::-1]).VALUE
    [call] = cluster.map(run, [0], cache=True).calls
    print(call.result(), call.cached)
"""


def test_a_module_that_only_a_data_file_names_counts(place, scripts):
    (scripts.directory / "lab").mkdir()
    (scripts.directory / "lab/__init__.py").touch()
    Path("choice").write_text("lab.big"[::-1])
    printed = []
    for source in "VALUE = 1", "VALUE = 1", "VALUE = 22":
        (scripts.directory / "lab/big.py").write_text(source)
        printed.append(scripts.run(PLUGGED_IN, place=place).stdout.strip())
    assert printed == ["1 False", "1 True", "22 False"]


def test_an_earlier_attempts_reads_count_for_a_call_that_goes_on_from_a_checkpoint(cluster, monkeypatch):
    def train(_):
        if not (checkpoint := slurmfun.current().dir / "checkpoint").exists():
            checkpoint.write_text(readers.with_open(0) + os.environ["RATE"])
            os._exit(1)
        return checkpoint.read_text()

    start = functools.partial(cluster.map, train, [0], cache=True)
    fill([0], 1)
    monkeypatch.setenv("RATE", "a")
    assert start().wait().resubmit().result() == ["1a"]
    assert ran(start()) == []
    fill([0], 2)
    run = start().wait()
    monkeypatch.setenv("RATE", "b")
    assert run.resubmit().result() == ["2a"]
    assert start().wait().resubmit().result() == ["2b"]


def test_a_large_file_is_never_read_by_the_cache(cached):
    with open("large", "wb") as file:
        file.truncate(1 << 40)

    def peek(offset):
        with open("large", "rb") as file:
            return os.pread(file.fileno(), 1, offset)

    assert (ran(cached.map(peek, [0])), ran(cached.map(peek, [0]))) == ([0], [])
    with open("large", "r+b") as file:
        file.write(b"x")
    assert (cached.map(peek, [0]).result(), path_states.LARGEST_HASHED_BYTES < 1 << 40) == ([b"x"], True)


def test_odd_input_still_gives_its_result(cached, caplog):
    def use(way):
        if way == "random":
            with open("/dev/urandom", "rb") as file:
                return len(file.read(1))
        if way == "fifo":
            with subprocess.Popen("printf 1 | tee pipe", shell=True), open("pipe") as file:
                return int(file.read())
        if way == "nested":
            return slurmfun.Cluster.local(workdir="inner").submit(abs, -1).result()
        return 1 + sum(os.path.exists(f"missing/{number}") for number in range(records.MOST_FILES + 10))

    os.mkfifo("pipe")
    ways = ["random", "fifo", "many", "nested"]
    assert cached.map(use, ways).result() == [1] * 4
    too_many = "a call has used more than 50,000 files"
    assert warnings_in(caplog) == [f"{too_many}, so its result will not be reused"]
    assert ran(cached.map(use, ways[:3])) == [1, 2]
    pipe = "pipe is a pipe or a device, whose content cannot be checked"
    assert warnings_in(caplog)[0] == f"2 of 3 run again: {pipe}; {too_many}"
    assert ran(cached.map(use, ways[3:])) == [0]


def test_the_wrapped_functions_behave_as_the_real_ones(cached):
    def use(_):
        import pickle

        import cloudpickle

        class Files:
            status = os.stat

        Path("folder").mkdir()
        shutil.copytree("folder", "copy")
        shutil.rmtree("copy")
        with pytest.raises(FileNotFoundError):
            Files().status("missing")
        same = [pickle.loads(pickle.dumps(each)) is each for each in (os.stat, os.getcwd, os.path.join)]
        return (
            [*same, inspect.isbuiltin(os.fspath)],
            shutil.rmtree.avoids_symlink_attacks,
            os.environ.copy() == dict(os.environ) == pickle.loads(cloudpickle.dumps(os.environ)),
        )

    assert cached.map(use, [0]).result() == [([True] * 4, True, True)]


def test_a_map_without_the_cache_records_nothing(cluster):
    run = cluster.map(lambda _: (type(os.stat).__name__, any("dependencies" in name for name in sys.modules)), [0])
    assert (run.result(), (run.path / "dependencies").exists()) == ([("builtin_function_or_method", False)], False)


ASKS_LATER = """
    def read(name):
        try:
            return os.environ.copy() and os.getenv(name)
        except Exception:
            return "hidden"
    options = {"name": "asked", "env": {"GIVEN": "1"}, "setup": "[[ $GO ]] || sleep 100", "workers": 1, "cache": True}
    cluster.map(read, ["SAME", "OTHER", "GIVEN", "NEW"], **options).submitted()
    os._exit(0)
"""
CARRIES_ON = """
    for outcome in cluster.attach("asked").result(return_exceptions=True):
        print(str(outcome).partition(",")[0])
"""


def test_a_call_is_never_given_the_variable_of_another_process(place, scripts):
    scripts.run(ASKS_LATER, place=place, env={"SAME": "1", "OTHER": "1", "GIVEN": "a"})
    printed = scripts.run(
        CARRIES_ON,
        place=place,
        env={"SAME": "1", "OTHER": "2", "GIVEN": "b", "NEW": "1", "GO": "1", "XDG_CACHE_HOME": "/nowhere"},
    )
    assert printed.stdout.splitlines() == [
        "1",
        "the call reads the variable OTHER",
        "1",
        "the call reads the variable NEW",
    ]
