"""The pickles of runs that were stored in format 2 must load in every release. Never make the fixtures again.

Commit 1faad8b, which is release 0.2.0, made format-2/runs with `Cluster.local()`, on Python 3.11.7 with numpy 2.4.6 and
pydantic 2.14.4. It ran the scripts in format-2/lab, which then lay in /tmp/fixtures/lab. They are kept only to be read.
The archive in .packages is not kept, and git keeps no empty directories.

"study" has the script's classes, enums, closures and array views. Calls 1 and 2 raised.
"table" uses `from lab import TABLE`, which the script had changed, and a class that registers itself with that module.
"globals" finds the script's names with `globals()`, and "unmentioned" by unpickling. Both are from make_names.py.
"settings" reports the settings of its process, and those of logging in a spawned child.
"models" has a generic model of pydantic.
"pool" is an executor's, with an initializer and `keep=True`. Call 1 raised, and calls 3 to 5 are from `executor.map`.
"cut" is the first stage of a pipeline. "weigh" maps over it, and "gather" takes one of its calls and the whole run.
"files" has a `File` as an argument, and another in its result.
"sweep" is a grid of twelve calls, and has been folded. With `cache=True`, "reusing" took one result from "cached".
"""

import dataclasses
import gc
import io
import itertools
import json
import pickletools
import shutil
import struct
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import slurmfun
from slurmfun import State

RUNS = Path(__file__).with_name("format-2") / "runs"

needs_their_python = pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="the stored pickles hold bytecode that only Python 3.11 can run"
)


@pytest.fixture
def attach(tmp_path):
    """Git keeps no modes, and a run that others could write to is refused."""
    stored = shutil.copytree(RUNS, tmp_path / "runs", symlinks=True)
    for folder in (stored, *stored.iterdir()):
        folder.chmod(0o700)
    [folded] = stored.glob("sweep-*")
    (folded / "ledger").mkdir()  # Folding left it empty.
    yield slurmfun.Cluster.local(workdir=stored).attach
    sys.modules.pop("lab", None)  # It may have been imported from the copy.
    gc.collect()  # This frees the stored classes, so that each test meets them as a new process does.


@pytest.fixture
def here(tmp_path):
    """The stored interpreter and directory are gone."""
    return {"python": [sys.executable], "chdir": tmp_path}


def outcomes(run):
    return [repr(each) if isinstance(each, Exception) else each for each in run.result(return_exceptions=True)]


def arguments(run):
    return [call.arguments() for call in run.calls]


def run_here(calls):
    return [call.run_here() for call in calls]


# What the fixtures name


def named_by(file, memo, initializers_memo=()):
    """The globals and the kinds of persistent id in the next pickle of a file, and in the pickles that it holds."""
    pushed = []
    for operation, argument, _ in pickletools.genops(file):
        if operation.name == "MEMOIZE":
            memo.append(pushed[-1])
        elif operation.name in ("BINGET", "LONG_BINGET"):
            pushed.append(memo[argument])
        elif operation.name == "BINPERSID":
            yield f"persistent id:{type(reference := pushed.pop()).__name__}"
            pushed.append(initializers_memo[reference] if isinstance(reference, int) else None)
        elif operation.name != "FRAME":
            if operation.name == "STACK_GLOBAL":
                yield ":".join(pushed[-2:])
            elif isinstance(argument, bytes) and argument.startswith((b"\x80\x04", b"\x80\x05")):
                yield from named_by(io.BytesIO(argument), [])
            pushed.append(() if operation.name == "TUPLE3" else argument)


def named_by_functions(data):
    """Such a file has states of the script, each a dict, and functions, each two pickles that share a memo."""
    file, memos = io.BytesIO(data), []
    while (start := file.tell()) < len(data):
        operations = (operation.name for operation, _, _ in pickletools.genops(data[start:]))
        if next(name for name in operations if name not in ("PROTO", "FRAME")) == "EMPTY_DICT":
            yield from named_by(file, [])
        else:
            memos.append(memo := [])
            for _ in range(2):
                yield from named_by(file, memo, memos[0])


def pickles_of_values(root):
    """Those of a run's arguments, and of the results and exceptions in its journals."""
    skipped = 16 if json.loads((root / "manifest.json").read_text())["executor"] else 0
    offsets = [offset for (offset,) in struct.iter_unpack("<Q", (root / "arguments.index").read_bytes())]
    for start, end in itertools.pairwise(offsets):
        yield (root / "arguments").read_bytes()[start + skipped : end]
    header = struct.Struct("<BIfQQ")
    for journal in root.glob("journals/*/*"):
        file = io.BytesIO(journal.read_bytes())
        while data := file.read(header.size):
            kind, *_, size = header.unpack(data)
            payload = file.read(size + 4)[:size]
            if kind in (1, 2):
                yield payload if kind == 1 else payload.split(b"\n", 2)[2]


def test_the_fixtures_name_all_that_format_2_can_name():
    found = set()
    for manifest in RUNS.glob("*/manifest.json"):
        assert json.loads(manifest.read_text())["format"] == 2
        root = manifest.parent
        for path in (*root.glob("editions/*/function"), *root.glob("functions")):
            found.update(named_by_functions(path.read_bytes()))
        for data in (*pickles_of_values(root), *(path.read_bytes() for path in root.glob("editions/*/classes"))):
            found.update(named_by(io.BytesIO(data), []))
    expected = {
        "slurmfun._program.rebuilding": """
            array_view attribute_dict cached cell exception fill fill_weak first flags imported last named_tuple
            sentinel set_fields set_state
        """,
        "slurmfun._program.loader": """
            current Loader.finish_pydantic_generic Loader.named_cell Loader.namespace Loader.new_class
            Loader.new_function Loader.new_member Loader.order_attributes Loader.register_subclass
            Loader.run_subclass_hook Loader.set_attribute Loader.set_class_attribute Loader.set_global
            Loader.set_global_if_missing Loader.update_attributes
        """,
        "slurmfun._program.script_loader": """
            ScriptLoader.fill ScriptLoader.require ScriptLoader.require_all ScriptLoader.watch_if_present
        """,
        "slurmfun._program.values": "Arguments class_by_key",
        "slurmfun._program.inputs": "value_of",
        "slurmfun._program.local_files": "path_of",
        "slurmfun._program.executor_map": "Constant call_each",
        "slurmfun": "Cluster File",  # The script of "globals" has a cluster among its names.
        "persistent id": "int str tuple",
    }
    assert {name for name in found if name.startswith(("slurmfun", "persistent id"))} == {
        f"{module}:{name}" for module, names in expected.items() for name in names.split()
    }


def test_the_fixtures_hold_every_setting():
    [path] = RUNS.glob("settings-*/editions/0/function")
    stored = {argument for _, argument, _ in pickletools.genops(path.read_bytes())}
    assert stored >= {"decimal", "ROUND_DOWN", "logging", "noisy", "argv", "--seed", "recursion_limit", "int_digits"}


# Loading them


def check_sample(sample, number):
    unit = ("MILE", "mi", 1609) if number else ("METRE", "m", 1)
    assert (type(sample).__name__, sample.number) == ("Sample", number)
    assert (sample.unit.name, sample.unit.symbol, sample.unit.metres) == unit
    assert sample.unit is type(sample.unit)[unit[0]]
    assert repr(sample.access) == "<Access.READ|RUN: 5>"
    assert repr(sample.span) == f"Span(low={number}, high={number + 2})"
    with pytest.raises(dataclasses.FrozenInstanceError):
        sample.number = 9


def check_reading(reading, number, metres):
    check_sample(reading.sample, number)
    assert (type(reading).__name__, reading.metres) == ("Reading", metres)
    assert reading.notes == {
        "count": 100 + number,
        "column": [1, 40 + number],
        "live": [True],
        "is_shape": True,
        "wrapped": "TEXT",
        "config": {"rate": 2, "seed": number},
        "is_default": True,
        "is_environ": True,
        "fibonacci": (55, 7),
        "is_member": True,
    }


@needs_their_python
def test_results_and_arguments_have_the_scripts_classes(attach):
    run = attach("study")
    first, wet, missing, last = run.result(return_exceptions=True)
    check_reading(first, 0, 7)
    check_reading(last, 3, 8050)
    assert (type(wet).__name__, str(wet), wet.number) == ("BadSample", "sample 1 is wet", 1)
    assert (type(missing), missing.args) == (KeyError, (last.sample.unit,))
    assert (run.state, [call.index for call in run.failed]) == (State.failed, [1, 2])
    for number, (sample, scale) in enumerate(arguments(run)):
        check_sample(sample, number)
        assert (type(sample), scale(10)) == (type(first.sample), 10 * (number + 2))


@needs_their_python
def test_a_function_with_the_scripts_classes_closures_and_views_runs_here(attach):
    calls = attach("study").calls
    check_reading(calls[0].run_here(), 0, 7)
    check_reading(calls[3].run_here(), 3, 8050)
    with pytest.raises(Exception, match=r"^sample 1 is wet$") as raised:
        calls[1].run_here()
    assert (type(raised.value).__name__, raised.value.number) == ("BadSample", 1)
    assert calls[2].run_here(lambda sample, scale: scale(sample.span.high)) == 16


@needs_their_python
def test_a_new_function_gets_arguments_of_the_stored_classes(attach, here):
    run = attach("study")
    run.resubmit(fn=lambda sample, scale: (sample, scale(sample.unit.metres)), **here)
    first, (second, triple), (third, quadruple), last = run.result()
    check_reading(first, 0, 7)
    check_sample(second, 1)
    check_sample(third, 2)
    check_reading(last, 3, 8050)
    assert (triple, quadruple) == (4827, 6436)


@needs_their_python
def test_what_the_script_changed_in_a_module_is_changed_again(attach):
    run, table = attach("table"), {"a": 1, "b": 20, "d": 40}
    assert outcomes(run) == [(180, True, True, table), "KeyError('c')", (360, True, True, table)]
    assert run_here(run.calls[::2]) == [(180, True, True, table), (360, True, True, table)]
    with pytest.raises(KeyError, match="'c'"):
        run.calls[1].run_here()
    assert sys.modules["lab"].TABLE == {"a": 1, "b": 2, "c": 3}
    assert [(key, type(plugin).__name__, plugin.speed) for key, plugin in arguments(run)] == [
        (key, "Fast", 9) for key in "bcd"
    ]


@needs_their_python
def test_a_stored_class_registers_with_its_module_in_a_new_job(attach, here):
    run = attach("table")
    run.resubmit(fn=lambda key, plugin: (key, plugin.speed, sys.modules["lab"].PLUGINS), code="original", **here)
    assert run.result()[1] == ("c", 9, ["Fast"])


@needs_their_python
@pytest.mark.parametrize("name", ["globals", "unmentioned"])
def test_names_that_the_function_does_not_mention_are_found(attach, name):
    calls, expected = attach(name).calls[:3], [42, True, {"label": "Label"}]
    assert [call.arguments() for call in calls] == [("total",), ("is_shared",), ("hints",)]
    assert ([call.result() for call in calls], run_here(calls)) == (expected, expected)


@needs_their_python
def test_a_name_that_the_script_lacked_is_still_missing(attach, here):
    run = attach("globals")
    assert repr(run.calls[3].exception()) == "KeyError('absent')"
    with pytest.raises(KeyError, match="'absent'"):
        run.calls[3].run_here()
    assert run.resubmit(fn=str.upper, **here).result() == [42, True, {"label": "Label"}, "ABSENT"]


@needs_their_python
def test_the_stored_settings_are_applied(attach):
    """`run_here` leaves the caller's logging alone, so only a child of the call shows those settings."""
    run = attach("settings")
    expected = [("0.66666", ["--seed", "7"], 4321, 5000), (20, 40, ["INFO from lab: hello"])]
    assert (run.result(), run_here(run.calls)) == (expected, expected)


@needs_their_python
def test_a_generic_model_is_made_only_once(attach):
    [call] = attach("models").calls
    assert repr(call.arguments()[0]) == "Box[int](item=21)"
    assert (repr(call.result()), repr(call.run_here())) == ("(Box[int](item=42), True)",) * 2


@needs_their_python
def test_an_executors_calls_share_what_its_initializer_made(attach, monkeypatch):
    run, rest = attach("pool"), [{"a": 10, "b": 2, "c": 3, "e": 5}, [60, 30], [20], 15]
    monkeypatch.syspath_prepend(run.path / "editions/0/code")  # Loading the run's classes imports lab.
    point, *others = outcomes(run)
    assert repr(point) == "Point(x=11, y=62)"
    assert others == ["ZeroDivisionError('integer division or modulo by zero')", *rest]
    first, *others = arguments(run)
    assert (repr(first[0]), first.kwargs) == ("Point(x=1, y=2)", {"by": 10})
    assert others == [(0,), (), ([(1,), (2,)],), ([(3,)],), (4,)]
    # Call 2 comes first, since what the initializer adds to lab.TABLE stays there after `run_here`.
    assert (run_here(run.calls[2:]), run.calls[0].run_here()) == (rest, point)
    with pytest.raises(ZeroDivisionError):
        run.calls[1].run_here()


@needs_their_python
def test_a_new_function_follows_an_executors_stored_initializer(attach):
    """It takes a new process, since one that has loaded the run's classes sends its own copy of the initializer."""
    script = """
        import sys, slurmfun
        run = slurmfun.Cluster.local(workdir=sys.argv[1]).attach("pool")
        fn = lambda x: (x, STATE, sys.modules["lab"].TABLE["e"])
        print(run.resubmit(fn=fn, code="original", python=[sys.executable], chdir=sys.argv[1]).calls[1].result())
    """
    command = [sys.executable, "-c", textwrap.dedent(script), attach("pool").path.parent]
    assert subprocess.check_output(command, text=True) == "(0, {'base': 60}, 5)\n"


@needs_their_python
def test_later_stages_get_the_results_of_an_earlier_one(attach, here):
    cut, weigh, gather = map(attach, ["cut", "weigh", "gather"])
    assert repr(cut.result()) == "[Part(size=3), Part(size=0), Part(size=4)]"
    assert outcomes(weigh) == [4, "ZeroDivisionError('integer division or modulo by zero')", 3]
    assert (arguments(weigh), run_here(weigh.calls[::2])) == ([(call,) for call in cut.calls], [4, 3])
    [call] = gather.calls
    assert (call.arguments(), call.arguments().kwargs["parts"].id) == ((cut.calls[2],), cut.id)
    assert (call.result(), call.run_here()) == ((4, [3, 0, 4]),) * 2
    assert weigh.resubmit(fn=repr, **here).result() == [4, "Part(size=0)", 3]


@needs_their_python
def test_a_file_is_a_path_in_the_call_and_a_file_outside_it(attach, here):
    run, data = attach("files"), slurmfun.File("/tmp/fixtures/data.txt")
    expected = ("PosixPath", slurmfun.File("/tmp/fixtures/data.out"), 3)
    assert (run.calls[0].result(), run.calls[0].run_here()) == (expected, expected)
    assert arguments(run) == [(data, 2), (data, 0)]
    assert run.resubmit(fn=lambda path, divisor: path, **here).result() == [expected, Path("/tmp/fixtures/data.txt")]


def test_a_folded_sweep_opens_whole(attach):
    run, failure = attach("sweep"), "ZeroDivisionError('division by zero')"
    assert [path.name for path in run.path.glob("archives/*")] == ["0.zip"]
    assert outcomes(run) == [failure, 1, 0.5, 0.25, failure, 2, 1, 0.5, failure, 3, 1.5, 0.75]
    assert [(each, each.kwargs) for each in arguments(run)] == [
        ((), {"rate": rate, "seed": seed}) for rate in (1, 2, 3) for seed in (0, 1, 2, 4)
    ]


@needs_their_python
def test_a_sweeps_calls_run_again_with_their_keywords(attach, here):
    run = attach("sweep")
    assert run_here(run.calls[9:]) == [3, 1.5, 0.75]
    run.resubmit(fn=lambda *, seed, rate: (rate, seed), **here)
    assert run.result() == [(1, 0), 1, 0.5, 0.25, (2, 0), 2, 1, 0.5, (3, 0), 3, 1.5, 0.75]


@needs_their_python
def test_a_result_from_the_cache_loads_with_the_earlier_runs_classes(attach):
    run = attach("reusing")
    assert (repr(run.result()), repr(run_here(run.calls))) == ("[Square(area=4), Square(area=9)]",) * 2
    assert (arguments(run), [len(call.attempts) for call in run.calls]) == ([(2,), (3,)], [0, 1])
    assert repr(attach("cached").result()) == "[Square(area=1), Square(area=4)]"
