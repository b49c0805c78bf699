"""What the script has changed in the user's modules travels, and what a module works out on import is the job's own."""

import subprocess
import sys
import textwrap

import pytest
from support import locally

LAB = """
import argparse, functools, os, sqlite3, threading, numpy
RATE, PROCESS, GONE = 1, os.getpid(), 0
CONFIG = {"rate": 1, "process": os.getpid(), "key": os.environ.get("HIDDEN")}
WEIGHTS, PAIR = numpy.zeros(2), (numpy.zeros(1), [])
options, _connection = argparse.Namespace(scale=1), None
class Journal:
    __slots__ = ("level", "lock")
    def __init__(self, level): self.level, self.lock = level, threading.Lock()
journal, spare = Journal(1), Journal(1)
@functools.lru_cache
def settings(): return {"depth": 1}
def connection():
    global _connection
    _connection = _connection or sqlite3.connect(":memory:")
    return _connection
def look():
    is_own = PROCESS == CONFIG["process"] == os.getpid()
    state = RATE, CONFIG["rate"], WEIGHTS.tolist(), PAIR[0].tolist(), PAIR[1], options.scale, journal.level, spare.level
    return str([is_own, *state, settings(), "GONE" in globals(), connection().execute("select 1").fetchall()])
"""

CHANGES = """
lab.RATE = lab.CONFIG["rate"] = lab.WEIGHTS[1] = lab.PAIR[0][0] = lab.options.scale = lab.journal.level = 2
lab.PAIR[1].append(3)
lab.spare, lab.settings()["depth"] = lab.Journal(4), 5
del lab.GONE
expected = lab.look()
"""


def stored(place):
    return b"".join(path.read_bytes() for path in place.workdir.glob("*-*/**/*") if path.is_file())


def test_each_way_of_changing_a_module_reaches_the_job(place, scripts, tmp_path):
    (tmp_path / "lab.py").write_text(LAB)
    code = """
import joblib, slurmfun.joblib
call = cluster.submit(lab.look)
with cluster.executor(workers=1) as executor:
    future = executor.submit(lambda: lab.look())
with joblib.parallel_config(backend="slurmfun", cluster=cluster):
    [through_joblib] = joblib.Parallel()([joblib.delayed(lab.look)()])
lab.RATE, lab.ADDED = 7, 8
lab.PAIR[1].clear()
before = lab.look()
assert [call.result(), future.result(), through_joblib, call.run_here()] == [expected] * 4
assert (lab.look(), lab.ADDED) == (before, 8)
"""
    head = "import lab\ncluster = cluster.options(python=sys.executable)  # The system's Python has no NumPy."
    scripts.run(head + CHANGES + code, place=place, env={"HIDDEN": "not-for-the-disk"})
    assert b"not-for-the-disk" not in stored(place)


@locally
@pytest.mark.parametrize(
    "head",
    [
        "import lab, slurmfun" + CHANGES,
        "import lab" + CHANGES + "import slurmfun",
        "import inner, lab, slurmfun" + CHANGES,
        "import slurmfun, importlib, lab; importlib.reload(lab)" + CHANGES,
    ],
    ids=["just before", "changed before", "by the module", "reloaded"],
)
def test_it_does_not_matter_when_slurmfun_is_imported(place, tmp_path, head):
    (tmp_path / "lab.py").write_text(("import slurmfun" if "inner" in head else "") + LAB)
    (tmp_path / "inner.py").write_text("import lab")
    (tmp_path / "main.py").write_text(f"{head}\nassert {place.code}.submit(lab.look).result() == expected")
    subprocess.run([sys.executable, "main.py"], check=True)


@locally
def test_a_module_that_is_not_reached_keeps_its_changes_at_home(place, scripts, tmp_path):
    (tmp_path / "lab").mkdir()
    for name, source in {
        "__init__": "",
        "model": "from . import (  # (units)\n units)",
        "units": "X = 1",
        "db": "",
    }.items():
        (tmp_path / f"lab/{name}.py").write_text(source)
    code = """
        import pydoc, lab.db, lab.units
        from lab import model
        lab.db.WORD, lab.units.X = "".join(["hunter", "2"]), 2
        print(cluster.submit(lambda: model.units.X).result(), cluster.submit(pydoc.locate, "lab.units.X").result())
    """
    assert scripts.run(code, place=place).stdout == "2 2\n"
    assert b"hunter2" not in stored(place)


@locally
def test_an_executors_worker_follows_changes_there_and_back(place, scripts, tmp_path):
    (tmp_path / "lab.py").write_text(
        "RATE = MODEL = 1\ndef load():\n global MODEL\n MODEL = 9\nlook = lambda: (RATE, MODEL)"
    )
    code = """
        import lab
        lab.RATE = lab.MODEL = 2
        with cluster.executor(workers=1, initializer=lab.load) as executor:
            futures = [executor.submit(lab.look) for lab.RATE in (2, 3, 1, 2)]
        print([future.result() for future in futures])
    """
    assert scripts.run(code, place=place).stdout == "[(2, 9), (3, 9), (1, 9), (2, 9)]\n"


@locally
def test_the_cache_tells_apart_what_the_script_has_changed(place, scripts, tmp_path):
    (tmp_path / "lab.py").write_text("import numpy\nRATE = 1\ndef look(): return str(numpy.ones(1) * RATE / 3)")
    code = """
        import lab, numpy
        for lab.RATE, precision in (1, 2), (2, 2), (2, 3), (1, 2):
            numpy.set_printoptions(precision)
            call = cluster.options(cache=True).submit(lab.look)
            print(call.result(), call.cached)
    """
    assert scripts.run(code, place=place).stdout == "[0.33] False\n[0.67] False\n[0.667] False\n[0.33] True\n"


@locally
def test_a_new_value_may_be_one_of_the_modules_own_objects(place, scripts, tmp_path):
    (tmp_path / "lab.py").write_text("PRESETS, NOW = {'a': {}}, None\ndef look(): return NOW is PRESETS['a']")
    code = "import lab; lab.NOW = lab.PRESETS['a']; print(cluster.submit(lab.look).result())"
    assert scripts.run(code, place=place).stdout == "True\n"


@locally
def test_a_view_of_a_modules_array_stays_one(place, scripts, tmp_path):
    (tmp_path / "lab.py").write_text("import numpy\nGRID = numpy.zeros((2, 2))\ndef fill(): GRID[:] = 1")
    code = "import lab; ROW = lab.GRID[0]; print(cluster.submit(lambda: lab.fill() or ROW.tolist()).result())"
    assert scripts.run(code, place=place).stdout == "[1.0, 1.0]\n"


@locally
def test_a_change_that_cannot_travel_is_refused_by_name(place, scripts, tmp_path):
    (tmp_path / "lab.py").write_text("OPTIONS = {'rows': [1]}\ndef first(): return next(iter(OPTIONS['rows']))")
    code = """
        import lab
        lab.OPTIONS["rows"] = (x for x in [2])
        try:
            cluster.submit(lab.first)
        except slurmfun.SerializationError as error:
            print(error)
    """
    assert (
        "lab.OPTIONS['rows'] has been given another value, of the type generator"
        in scripts.run(code, place=place).stdout
    )


@locally
def test_a_resource_is_the_jobs_own_unless_the_script_has_chosen_another(place, scripts, tmp_path):
    (tmp_path / "lab.py").write_text(
        "import sqlite3\ndatabase, log, options, lazy = sqlite3.connect(':memory:'), open('log', 'a'), None, None\n"
        "def use(path):\n global database\n database = sqlite3.connect(path)\n"
        "def get(path):\n global lazy\n lazy = lazy or {'it': sqlite3.connect(path)}\n return lazy['it']"
    )
    code = """
        import lab
        lab.use("other.db"), lab.get(":memory:")
        lab.log, lab.options = open("other", "w"), {"rate": 5, "log": open("third", "w")}
        for call in (
            lambda: lab.database.cursor(),
            lambda: (lab.options or {}).get("rate"),
            lambda: (lab.log.name, lab.get(":memory:").total_changes),
        ):
            call = cluster.submit(call)
            print(str(call.exception()).partition(" has been given")[0] if call.exception() else call.result())
        live = lab.database, lab.lazy
        print(call.run_here()[1], (lab.database, lab.lazy) == live)
    """
    assert scripts.run(code, place=place).stdout == "lab.database\nlab.options\n('log', 0)\n0 True\n"


@locally
def test_what_the_standard_library_holds_for_a_module_travels(place, scripts, tmp_path):
    (tmp_path / "lab.py").write_text(
        "import contextvars, functools, threading\n"
        "RATE, state = contextvars.ContextVar('rate', default=1), threading.local()\n"
        "show = functools.singledispatch(lambda x: 'any')\nclass Model: pass\n"
        "def look(): return RATE.get(), vars(state), show(1), len(Model.__subclasses__())"
    )
    code = """
        import lab
        with cluster.executor(workers=1) as executor:
            print(executor.submit(lab.look).result())
            class Big(lab.Model): pass
            token, lab.state.mode = lab.RATE.set(5), "fast"
            lab.show.register(int, lambda x: "int")
            print(executor.submit(lab.look).result())
            lab.RATE.reset(token)
            print(executor.submit(lab.look).result()[0])
    """
    assert scripts.run(code, place=place).stdout == "(1, {}, 'any', 0)\n(5, {'mode': 'fast'}, 'int', 1)\n1\n"


SETTERS = {
    "imported before slurmfun": "import lab, settings, slurmfun; settings.lab",
    "assigned before slurmfun": "import lab; lab.RATE = 5; import slurmfun",
    "among many modules": "import slurmfun, many, lab; many.lab",
    "while another thread imports": """
import slurmfun, threading, lab
(thread := threading.Thread(target=__import__, args=["waiting"])).start()
lab.began.wait(); lab.RATE = 5; lab.may_end.set(); thread.join()""",
}


@locally
@pytest.mark.parametrize("case", SETTERS)
def test_a_change_is_not_lost_to_an_import_that_the_job_does_not_repeat(place, tmp_path, case):
    files = {
        "lab": "import threading, time\nRATE, began, may_end = time.time(), threading.Event(), threading.Event()",
        "settings": "import lab\nlab.RATE = 5",
        "waiting": "import lab\nlab.began.set(); lab.may_end.wait()",
        "many": "".join(f"import m{number}\n" for number in range(120)) + "import lab, settings",
        "main": f"{SETTERS[case]}\nassert {place.code}.submit(lambda: lab.RATE).result() == 5",
    }
    if "imported before" in case:  # Otherwise nothing could tell its value from one that the module has worked out.
        files["lab"] = "RATE = 1"
    for name, source in (dict.fromkeys((f"m{number}" for number in range(120)), "") | files).items():
        (tmp_path / f"{name}.py").write_text(source)
    subprocess.run([sys.executable, "main.py"], check=True, timeout=100)


@locally
def test_a_module_may_submit_while_it_is_being_imported(place, scripts, tmp_path):
    (tmp_path / "lab.py").write_text("RATE = 1\ndef look(): return RATE")
    (tmp_path / "other.py").write_text("")
    (tmp_path / "experiment.py").write_text(
        f"import slurmfun, lab\nlab.RATE = 5\nimport other\nprint({place.code}.submit(lab.look).result(60))"
    )
    assert scripts.run("import experiment").stdout == "5\n"


@locally
def test_the_cache_sees_an_edit_of_a_module_whose_import_changes_another(place, scripts, tmp_path):
    (tmp_path / "lab.py").write_text("RATE = 1\ndef look(): return RATE")
    for rate in (2, 30):
        (tmp_path / "settings.py").write_text(f"import lab\nlab.RATE = {rate}")
        code = "import lab, settings; print(settings and cluster.options(cache=True).submit(lab.look).result())"
        assert scripts.run(code, place=place).stdout == f"{rate}\n"


@locally
def test_a_job_imports_a_module_only_when_the_call_does(place, scripts, tmp_path):
    (tmp_path / "lab.py").write_text("RATE = 1\ndef plot(): import plots; return plots.RATE")
    (tmp_path / "plots.py").write_text("from lab import RATE")
    code = """
        import lab
        lab.RATE = 2
        import plots
        lab.RATE = 3
        print(plots and cluster.submit(lambda: ("plo" + str("ts") in sys.modules, lab.plot(), lab.RATE)).result())
    """
    assert scripts.run(code, place=place).stdout == "(False, 2, 3)\n"


@locally
def test_a_module_has_what_it_took_from_the_script_and_from_other_imports(place, scripts, tmp_path):
    for name, source in {
        "lab": "RATE, MODE, OPTIONS, BACKENDS = 1, None, None, []",
        "outer": "import lab\nlab.RATE *= 10\nimport inner",
        "inner": "from lab import MODE, OPTIONS, RATE\nDEPTH = OPTIONS['depth']",
        "failing": "import lab\nlab.BACKENDS.append('cpu')\nimport not_installed",
    }.items():
        (tmp_path / f"{name}.py").write_text(source)
    code = """
        import contextlib, enum, lab
        Mode = enum.Enum("Mode", "FAST SLOW")
        lab.RATE, lab.MODE, lab.OPTIONS = 2, Mode.FAST, {"depth": 1}
        import outer, inner
        with contextlib.suppress(ImportError):
            import failing
        lab.OPTIONS["depth"] = 2
        def call():
            return inner.RATE, inner.MODE is Mode.FAST, inner.OPTIONS is lab.OPTIONS, inner.DEPTH, lab.BACKENDS
        print(outer and cluster.submit(call).result())
    """
    assert scripts.run(code, place=place).stdout == "(20, True, True, 1, ['cpu'])\n"


@locally
def test_a_module_that_may_be_imported_by_name_is_changed_only_once_it_is(place, scripts, tmp_path):
    (tmp_path / "plugin_a.py").write_text("RATE = 1")
    (tmp_path / "plots.py").write_text("import only_here\nSTYLE = None")
    code = """
        import importlib
        sys.modules["only_here"] = type(sys)("only_here")
        import plots, plugin_a
        plots.STYLE, plugin_a.RATE = "dark", 2
        def call(letter): return importlib.import_module("plugin_" + letter).RATE
        with cluster.executor(workers=1, initializer=lambda: call) as executor:
            futures = [executor.submit(lambda rate=plugin_a.RATE: call("a")) for plugin_a.RATE in (2, 2, 3, 1)]
        plugin_a.RATE = 4
        print(cluster.submit(call, "a").result(), [future.result() for future in futures])
    """
    assert scripts.run(code, place=place).stdout == "4 [2, 2, 3, 1]\n"


def test_a_library_whose_options_cannot_be_read_does_not_break_an_import(scripts, tmp_path):
    (tmp_path / "lab.py").write_text("print('imported')")
    assert scripts.run("sys.modules['pandas'] = type(sys)('pandas'); import lab").stdout == "imported\n"


def test_an_import_that_is_never_used_is_repeated(place, scripts, tmp_path):
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab/__init__.py").write_text("ONE = 1")
    for name in ("plain", "lab/dotted", "lab/taken", "used"):
        (tmp_path / f"{name}.py").write_text(
            f"import builtins\nbuiltins.seen = [*getattr(builtins, 'seen', []), {name!r}]"
        )
    code = """
        import types
        sys.modules["only_here"] = types.ModuleType("only_here")
        import plain, lab.dotted, used, only_here
        from lab import taken
        print(used and lab.ONE, cluster.submit(lambda: seen).result())
    """
    assert scripts.run(code, place=place).stdout == "1 ['plain', 'lab/dotted', 'lab/taken']\n"


def test_an_imported_object_that_cannot_be_pickled_is_imported_again(place, scripts, tmp_path):
    (tmp_path / "lab.py").write_text(
        textwrap.dedent("import sqlite3\nDATABASES = {'main': sqlite3.connect(':memory:')}")
    )
    code = """
        import lab
        main = lab.DATABASES["main"]
        class Query:
            database = main
            def __call__(self, given): return self.database.execute("select 1").fetchall(), given is main
        print(cluster.submit(Query(), main).result())
    """
    assert scripts.run(code, place=place).stdout == "([(1,)], True)\n"


@locally
def test_a_changed_module_that_another_of_its_name_has_replaced_is_forgotten(place, scripts, tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/lab.py").write_text("def answer(): return 42")
    (tmp_path / "lab.py").write_text("TABLE = {}")
    code = """
        import lab
        lab.TABLE["key"] = 1
        del sys.modules["lab"]
        sys.path.insert(0, "other")
        import lab
        print(cluster.submit(lab.answer).result())
    """
    assert scripts.run(code, place=place).stdout == "42\n"
