"""What a script's values share, and which of them stay at home."""

import textwrap

import pytest
from support import locally

pytestmark = locally


def stored(place):
    return b"".join(path.read_bytes() for path in place.workdir.glob("*-*/**/*") if path.is_file())


def test_no_way_of_naming_the_environment_stores_it(place, scripts):
    code = """
        from os import environ, environb, getenv
        get, nested = environ.get, {"variables": environ}
        COPY, HEADER = dict(environ), "Bearer " + environ["HIDDEN"]
        def unused(): return COPY, HEADER
        HOLDER = [unused]
        def read():
            environ["NEW"] = "1"
            return get("NEW"), nested["variables"]["NEW"], environb[b"NEW"], getenv("NEW"), globals().get("NONE")
        print(cluster.submit(read).result(), cluster.executor(keep=True).submit(read).result()[0])
        print(cluster.submit(lambda: globals().get("HEADER", "").upper()).exception())
    """
    first, second = scripts.run(code, place=place, env={"HIDDEN": "not-for-the-disk"}).stdout.splitlines()
    assert first == "('1', '1', b'1', '1', None) 1"
    assert second.startswith("HEADER is defined in the script, but the job does not have it, because it holds")
    assert b"not-for-the-disk" not in stored(place)


def test_data_that_the_function_does_not_reach_is_neither_stored_nor_disturbed(place, scripts, tmp_path):
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab/credentials.json").write_text("hunter2")
    (tmp_path / "lab/__init__.py").write_text("WORD = None\ndef noted(f): return lambda: (f(), WORD)")
    code = """
        import dataclasses, functools, importlib, pydantic, lab
        word = lambda: "".join(["hunter", "2"])
        WORD = lab.WORD = word()
        class Plain:
            text, table = word(), {"a": [word()]}
        @dataclasses.dataclass
        class Fields:
            text: str = word()
        class Model(pydantic.BaseModel):
            text: str = word()
        send, shout = functools.partial(print, word()), word().upper
        def login(first=word(), *, second=word()): return WORD, STORE, CHAIN
        closure, wrapped = (lambda held: lambda: held)(word()), lab.noted(login)
        remember = functools.cache(lambda: word())
        remember()
        class Store:
            def __getstate__(self): sys.exit("disturbed")
        STORE, CHAIN = Store(), None
        sys.setrecursionlimit(10**6)
        for _ in range(100_000):
            CHAIN = [CHAIN]
        sys.argv += ["--word", WORD]
        print(cluster.submit(lambda: importlib.import_module("math").e > 2).result())
    """
    done = scripts.run(code, place=place)
    assert (done.stdout, done.stderr, b"hunter2" in stored(place)) == ("True\n", "", False)


def test_code_that_is_not_reached_has_its_numbers_and_names_the_data_that_it_lacks(place, scripts):
    code = """
        import dataclasses, enum, pickle, re
        RATE, LABELS, input = 3, ["a"], "data"
        class Mode(enum.Enum):
            FAST = "fast"
        @dataclasses.dataclass
        class Model:
            name: str = "small"
            width: int = 2
            kinds = ["deep"]
            def size(self): return RATE * self.width, self.name, Mode.FAST.value
            def label(self): return LABELS[0]
            def kind(self): return "deep" in self.kinds
            def default(self): return Model().name == "small"
            def source(self): return str(input)
        def ask(saved, method): return getattr(pickle.loads(saved), method)()
        asked = [(pickle.dumps(Model("big")), each) for each in ("size", "label", "kind", "default", "source")]
        size, *errors = cluster.starmap(ask, asked, workers=1).result(return_exceptions=True)
        print(size)
        for error in errors:
            print(re.search(r"(?m)^(\\w+) .*does not reach it", "\\n".join([str(error), *error.__notes__]))[1])
    """
    lines = scripts.run(code, place=place).stdout.splitlines()
    assert lines == ["(6, 'big', 'fast')", "LABELS", "kinds", "name", "input"]


def test_the_command_line_travels_whole_if_the_function_can_read_it(place, scripts, tmp_path):
    (tmp_path / "lab.py").write_text("import sys\ndef last(): return sys.argv[-1]\ndef other(): return 1")
    code = """
        import lab
        sys.argv += ["--password", "".join(["hunter", "2"])]
        print(cluster.submit(lambda: lab.other()).result())
        print(sys.argv[-1].encode() in (cluster.runs()[0].path / "editions/0/function").read_bytes())
        print(cluster.submit(lambda: sys.argv[1:]).result(), cluster.submit(lab.last).result())
    """
    assert scripts.run(code, place=place).stdout == "1\nFalse\n['--password', 'hunter2'] hunter2\n"


def test_an_executor_does_not_store_unused_names_for_each_call(place, scripts):
    code = """
        import pickle
        IMAGE = os.urandom(100_000)
        def plot(): return IMAGE, seed
        class Model: scale = 1
        def rate(): return RATE * Model.scale
        with cluster.executor(workers=1, keep=True) as executor:
            futures = []
            for RATE in range(3):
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
RATE, HOOKS, LOGIN, PLUGINS = 1, {"scale": lambda: RATE}, {"word": "hunter" + str(2)}, {}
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


SAME_AS_AT_HOME = {
    "far apart in one array": """
        X = numpy.zeros((100_000, 9))
        A, B = X[1:, 0], X[:-1, 0]
        def call(): A[0] = 5; return float(B[1])
    """,
    "an array of objects": """
        A = numpy.array([1, None, "x"])
        B = A[::-2]
        def call(): A[0] = 5; return B.tolist()
    """,
    "a memoryview": """
        A = bytearray(8)
        B = memoryview(A).cast("i")
        def call(): A[4] = 5; return B.tolist()
    """,
    "what a cache holds": """
        RATE = 1
        caches = [functools.lru_cache(size, typed) for size in (None, 9) for typed in (False, True)]
        FUNCTIONS = [cache(lambda *a, **k: RATE) for cache in caches]
        def call(): return [(f(1), f("a", 2.0), f(3, by=(4,)), f(by=5), f()) for f in FUNCTIONS]
        call()
        RATE = 2
    """,
    "names that are looked up": """
        INNER = []
        A, B, LARGE = {"x": INNER}, [INNER], bytes(2 << 20)
        del INNER
        def call(): eval("A")["x"].append(1); return eval("B"), len(globals().get("LARGE"))
    """,
    "a function under validate_call": """
        import pydantic
        @pydantic.validate_call
        def double(x: int) -> int: return 2 * x
        def call(): return double("4")
    """,
}


@pytest.mark.parametrize("case", SAME_AS_AT_HOME)
def test_what_pickle_alone_would_get_wrong_is_as_at_home(place, scripts, case):
    code = "import functools, numpy" + textwrap.dedent(SAME_AS_AT_HOME[case])
    code += "assert cluster.submit(call).result() == call()"
    assert scripts.run(code, place=place).stderr == ""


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
