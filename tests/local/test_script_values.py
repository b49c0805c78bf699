"""What a script's values share, and what is said where a job cannot have the same."""

import pytest
from support import locally

pytestmark = locally


def stored(place):
    return b"".join(path.read_bytes() for path in place.workdir.glob("*-*/**/*") if path.is_file())


def test_no_way_of_naming_the_environment_stores_it(place, scripts):
    code = """
        from os import environ, environb, getenv
        get, nested = environ.get, {"variables": environ}
        COPY, HEADER, PASSWORD = dict(environ), "Bearer " + environ["HIDDEN"], "typed-" + "by-hand"
        def unused(): return COPY, HEADER, PASSWORD
        def read():
            environ["NEW"] = "1"
            return get("NEW"), nested["variables"]["NEW"], environb[b"NEW"], getenv("NEW"), globals().get("HEADER")
        print(cluster.submit(read).result(), cluster.executor(keep=True).submit(read).result()[0])
    """
    done = scripts.run(code, place=place, env={"HIDDEN": "not-for-the-disk"})
    assert done.stdout == "('1', '1', b'1', '1', None) 1\n"
    assert [f"{name}, as it may hold a secret" in done.stderr for name in ("COPY", "HEADER", "PASSWORD")] == [True] * 3
    assert (b"not-for-the-disk" in stored(place), b"typed-by-hand" in stored(place)) == (False, False)


def test_what_the_function_does_not_use_is_neither_stored_if_secret_nor_disturbed(place, scripts, tmp_path):
    (tmp_path / "lab").mkdir()
    for name in ("lab/__init__.py", "lab/credentials.json", "unrelated.py"):
        (tmp_path / name).write_text("" if "init" in name else "'hunter2'")
    code = """
        import functools, importlib, lab
        PASSWORD = "hunter" + "2"
        class Settings:
            password = PASSWORD
        DATABASE, URL = {"db_password": PASSWORD}, f"postgres://me:{PASSWORD}@db/x"
        send = functools.partial(print, os.environ["HIDDEN"])
        def login(api_key=PASSWORD): return DATABASE, URL, STORE, CHAIN
        class Store:
            def __getstate__(self): sys.exit("disturbed")
        STORE, CHAIN = Store(), None
        sys.setrecursionlimit(10**6)
        for _ in range(100_000):
            CHAIN = [CHAIN]
        sys.argv += ["--password", PASSWORD, "--sort-key", "validation_loss"]
        print(cluster.submit(lambda: importlib.import_module("sys").argv[1:]).result())
    """
    done = scripts.run(code, place=place, env={"HIDDEN": "not-for-the-disk"})
    assert (done.stdout, done.stderr) == ("['--password', '<hidden>', '--sort-key', 'validation_loss']\n", "")
    assert (b"not-for-the-disk" in stored(place), b"hunter2" in stored(place)) == (False, False)


def test_an_executor_does_not_store_unused_names_for_each_call(place, scripts):
    code = """
        import pickle
        IMAGE, SETTINGS = os.urandom(100_000), {}
        def plot(): return IMAGE, seed
        class Model: scale = 1
        def rate(): return SETTINGS["rate"] * Model.scale
        with cluster.executor(workers=1, keep=True) as executor:
            futures = []
            for SETTINGS["rate"] in range(3):
                futures.append(executor.submit(lambda saved: pickle.loads(saved)(), pickle.dumps(rate)))
            Model.scale = 10
            futures.append(executor.submit(lambda saved: pickle.loads(saved)(), pickle.dumps(rate)))
            for seed in range(200):
                executor.submit(abs, seed)
        print([future.result() for future in futures])
    """
    assert scripts.run(code, place=place).stdout == "[0, 1, 2, 20]\n"
    assert len(stored(place)) < 3_000_000


def test_arrays_that_share_memory_still_do_and_others_stay_small(place, scripts):
    code = """
        import numpy, pandas
        GRID = numpy.arange(12.0).reshape(3, 4)
        ROW, BACKWARDS, HUGE = GRID[1], GRID[::-1, ::2], numpy.zeros((10**6, 4))
        FRAME = pandas.DataFrame({"a": [1.0, 2.0]})
        COLUMN = FRAME["a"]
        def change(whole, part, left, right):
            GRID[1] += 100
            whole += 1
            FRAME.loc[0, "a"] = 9.0
            return ROW.tolist(), BACKWARDS.tolist(), part.tolist(), COLUMN.tolist(), left.size + right.size
        own = numpy.arange(4)
        arguments = own, own[1:3], HUGE[:3, 0], HUGE[-3:, 1]
        assert cluster.submit(change, *arguments).result() == change(*arguments)
    """
    assert scripts.run(code, place=place).stderr == ""
    assert len(stored(place)) < 1 << 20


def test_what_is_imported_from_a_module_stays_one_object_with_it(place, scripts, tmp_path):
    (tmp_path / "lab.py").write_text(
        "MISSING, TABLE = object(), {}\ndef look(key, default=MISSING, table=TABLE): return table.get(key, default)"
    )
    code = """
        from lab import MISSING, TABLE, look
        TABLE["early"], OWN = 1, object()
        def use(given):
            TABLE["late"] = 2
            return look("early"), look("late"), look("never") is MISSING, given is OWN, OWN
        print(cluster.submit(use, OWN).result() == (1, 2, True, True, OWN))
    """
    assert scripts.run(code, place=place).stdout == "True\n"


LAB = """
import collections
COUNTS, MODELS, OPTIONS = collections.Counter(), {"best": None}, {"inner": {"rate": 0}, "old": 1}
RATE, HOOKS, LOGIN, PLUGINS = 1, {"scale": lambda: RATE}, {"word": "hunter" + "2"}, {}
def load(): MODELS["best"] = 42
def counts(): return dict(COUNTS)
def scale():
    global RATE
    RATE = 2
    return HOOKS["scale"]()
"""


def test_a_modules_object_gets_the_scripts_changes_and_run_here_leaves_it_alone(place, scripts, tmp_path):
    (tmp_path / "lab.py").write_text(LAB)
    code = """
        import lab
        from lab import COUNTS, HOOKS
        class Plugin:
            def __init_subclass__(cls): lab.PLUGINS[cls.__name__] = cls
        class Small(Plugin): pass
        ALL = [COUNTS]
        COUNTS["debt"], HOOKS["extra"] = -3, abs
        look = lambda: (ALL[0] is COUNTS, lab.counts(), len(HOOKS), lab.scale(), lab.PLUGINS["Small"] is Small, COUNTS)
        call = cluster.submit(look)
        COUNTS.clear()
        COUNTS["today"] = 1
        debt = {"debt": -3}
        assert call.result() == (True, debt, 2, 2, True, debt)
        assert call.run_here()[::5] == (True, debt)
        print(lab.counts(), lab.PLUGINS["Small"] is Small)
    """
    assert scripts.run(code, place=place).stdout == "{'today': 1} True\n"


def test_an_executor_merges_the_scripts_changes_with_the_initializers(place, scripts, tmp_path):
    (tmp_path / "lab.py").write_text(LAB)
    code = """
        import lab
        from lab import LOGIN, MODELS, OPTIONS
        def make(count):
            return lambda: count, lambda: -count
        del OPTIONS["old"]
        with cluster.executor(workers=1, initializer=lab.load, keep=True) as executor:
            futures = []
            for rate in (1, 2, 1):
                OPTIONS["inner"]["rate"] = MODELS["rate"] = rate
                up, down = make(rate)
                futures.append(executor.submit(lambda: (str(lab.OPTIONS), str(MODELS), OPTIONS and up())))
        for future in futures:
            print(*future.result())
    """
    lines = [f"{ {'inner': {'rate': rate}} } { {'best': 42, 'rate': rate} } {rate}" for rate in (1, 2, 1)]
    assert scripts.run(code, place=place).stdout.splitlines() == lines
    assert b"hunter2" not in stored(place)


def test_unusual_classes_and_objects_arrive_whole(place, scripts):
    code = """
        import enum, functools, typing
        class Preset(dict, enum.Enum):
            SMALL = {"width": 2}
        class Attributes(dict):
            def __init__(self): self.__dict__ = self
        class Row(typing.TypedDict):
            name: str
        class Wide(Row, total=False):
            age: int
        class Pair(typing.NamedTuple, typing.Generic[typing.AnyStr]):
            first: typing.AnyStr
        class Unhashable(type):
            __hash__ = None
        CONFIG, unused, cached = Attributes(), Unhashable("Odd", (), {})(), functools.cache(lambda: 1)
        cached.label = "one"
        def look():
            CONFIG.rate = 2
            return dict(Preset.SMALL), CONFIG["rate"], Wide.__required_keys__, Pair("a"), cached.label
        print(cluster.submit(look).result() == look())
    """
    assert scripts.run(code, place=place).stdout == "True\n"


def test_a_weak_set_loses_only_the_members_that_the_call_lets_go(place, scripts):
    code = """
        import weakref
        class Node: pass
        unused, USED = Node(), [Node(), Node()]
        ALIVE = weakref.WeakSet([unused, *USED])
        print(cluster.submit(lambda: (len(ALIVE), USED.clear(), len(ALIVE))).result())
    """
    assert scripts.run(code, place=place).stdout == "(3, None, 1)\n"


def test_equal_lambdas_are_one_function_to_an_executors_worker(place, scripts):
    code = """
        SEEN = []
        with cluster.executor(workers=1) as executor:
            futures = [executor.submit(lambda x: SEEN.append(x) or len(SEEN), x) for x in range(3)]
        print([future.result() for future in futures])
    """
    assert scripts.run(code, place=place).stdout == "[1, 2, 3]\n"


def test_ordinary_scripts_get_no_warning(place, scripts, tmp_path):
    (tmp_path / "lab.py").write_text("CACHE, SIZES = {}, [1]\ndef note(x): CACHE[x] = SIZES.append(x)")
    code = """
        import lab
        lab.note(1)
        CONFIGS, PAD_TOKEN = [{"rate": 1}, {"rate": 2}], "<pad>"
        print(cluster.map(lambda config: config["rate"] / len(CONFIGS), CONFIGS, workers=1).result())
        print(cluster.submit(lambda: eval("PAD_TOKEN")).result())
    """
    done = scripts.run(code, place=place)
    assert (done.stdout, done.stderr) == ("[0.5, 1.0]\n<pad>\n", "")


def test_a_generator_can_change_the_globals_of_the_functions_that_it_gives(place, scripts):
    code = """
        def functions():
            global RATE
            for RATE in range(3):
                yield lambda: RATE
        print(cluster.map(lambda function: function(), functions(), workers=1).result())
        print(cluster.starmap(lambda _, function: function(), enumerate(functions()), workers=1).result())
    """
    assert scripts.run(code, place=place).stdout == "[0, 1, 2]\n" * 2


def test_closures_in_a_result_share_their_variables_and_leave_the_script_alone(place, scripts):
    code = """
        SCALE = 1
        def make():
            global SCALE
            SCALE, count = 10, 0
            def add():
                nonlocal count
                count += SCALE
            return add, lambda: count
        add, get = cluster.submit(make).result()
        add()
        print(get(), SCALE)
    """
    assert scripts.run(code, place=place).stdout == "10 1\n"


WARNED = {
    "lab.CONFIG has another value": "lab.CONFIG['rate'] = 2; cluster.submit(lab.rate).result()",
    "the global X hold the same ndarray": (
        "import numpy; X = numpy.zeros((2, 2)); cluster.submit(lambda row: (row.fill(1), X), X[0]).result()"
    ),
    "shape (99999,) shares its memory": (
        "import numpy; X = numpy.zeros((100_000, 9)); cluster.submit(zip, X[1:, 0], X[:-1, 0]).result()"
    ),
    "the global SEEN hold the same list": "SEEN = []; cluster.submit(lambda given: given is SEEN, SEEN).result()",
    "the results that rate has cached": (
        "import functools; RATE = 1\n@functools.cache\ndef rate(): return RATE\nrate(); cluster.submit(rate).result()"
    ),
    "lab.RATE has another value here": "import lab; lab.RATE = 2; cluster.submit(lab.rate).result()",
    "LARGE, as it is large": "LARGE = bytes(2 << 20); cluster.submit(lambda: globals().get('LARGE')).result()",
    "an array of object with": "import numpy; a = numpy.array([1, None]); cluster.submit(zip, a, a[1:]).result()",
}


@pytest.mark.parametrize("words", WARNED)
def test_a_difference_that_may_matter_is_named(place, scripts, tmp_path, words):
    (tmp_path / "lab.py").write_text(
        "RATE = 1\r\nCONFIG = {'rate': 1}\r\nCALLS = 0\r\ndef rate():\r\n    global CALLS\r\n    CALLS += 1\r\n"
    )
    [warning] = scripts.run(f"import lab; lab.rate()\n{WARNED[words]}", place=place).stderr.splitlines()
    assert words in warning


def test_edited_classes_keep_the_meaning_of_stored_values(place, scripts, tmp_path):
    classes = """
import dataclasses, enum
@dataclasses.dataclass(frozen=True, slots=True)
class Size:
    {}: int
    {}: int
class Mode(enum.IntFlag):
    {}, {}, {} = 1, 2, 4
"""
    code = """
        from shapes import Mode, Size
        values = Size(width=1, height=2), Mode.A | Mode.B
        run = cluster.attach("edited") if cluster.runs() else cluster.map(lambda x: 1 / 0, [values], name="edited")
        size, mode = run.wait().calls[0].arguments()[0]
        print(size.width, size.height, sorted(flag.name for flag in mode))
    """
    for names in ("width height A B C", "height width C B A"):
        (tmp_path / "shapes.py").write_text(classes.format(*names.split()))
        assert scripts.run(code, place=place, env={"PYTHONDONTWRITEBYTECODE": "1"}).stdout == "1 2 ['A', 'B']\n"


def test_pydantic_models_work_with_forward_references_and_parameters(place, scripts):
    code = """
        import typing, pydantic
        T = typing.TypeVar("T")
        class Tree(pydantic.BaseModel):
            leaves: list["Leaf"]
        class Leaf(pydantic.BaseModel):
            size: int
        class Pair(pydantic.BaseModel, typing.Generic[T]):
            both: tuple[T, T]
        def check(pair):
            return Tree(leaves=[{"size": "2"}]).leaves[0].size, type(pair) is Pair[float], pair
        print(*cluster.submit(check, Pair[float](both=(1, 2))).result())
    """
    assert scripts.run(code, place=place).stdout == "2 True both=(1.0, 2.0)\n"


def test_objects_that_forward_their_attributes_travel_both_ways(place, scripts):
    code = """
        import pydantic
        class Wrapper:
            def __init__(self, inner):
                self.inner = inner
            def __getattr__(self, name):
                return getattr(self.inner, name)
        class Slotted:
            __slots__ = ("inner",)
            __init__, __getattr__ = Wrapper.__init__, Wrapper.__getattr__
        @pydantic.validate_call
        def repeat(wrapper, times: int):
            return type(wrapper)(wrapper.upper() * times)
        print([each.inner for each in cluster.map(repeat, [Wrapper("a"), Slotted("b")], ["2", 3], cache=True)])
    """
    assert scripts.run(code, place=place).stdout == "['AA', 'BBB']\n"


def test_objects_that_forward_their_attributes_keep_their_own_way_of_being_restored(place, scripts):
    code = """
        import copyreg, dataclasses, threading
        def nothing(self, name):
            raise AttributeError(name)
        class Redirecting:
            __getattr__ = nothing
            def __getstate__(self):
                return None, {"a": 1}
            def __setattr__(self, name, value):
                vars(self)["_" + name] = value
        @dataclasses.dataclass(frozen=True, slots=True)
        class Frozen:
            a: int
            __getattr__ = nothing
        class Locked:
            __getattr__ = nothing
            def __init__(self):
                self.lock = threading.Lock()
        try:
            cluster.submit(repr, Locked())
        except slurmfun.SerializationError:
            copyreg.pickle(Locked, lambda _: (Locked, ()))
        def look(redirecting, frozen, locked):
            return vars(redirecting), frozen.a, locked.lock.locked()
        print(cluster.submit(look, Redirecting(), Frozen(2), Locked()).result())
    """
    assert scripts.run(code, place=place).stdout == "({'_a': 1}, 2, False)\n"
