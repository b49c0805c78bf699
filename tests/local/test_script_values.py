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
    assert "the job will not have COPY, HEADER, PASSWORD" in done.stderr
    assert (b"not-for-the-disk" in stored(place), b"typed-by-hand" in stored(place)) == (False, False)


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


def test_a_generator_can_change_the_globals_of_the_functions_that_it_gives(place, scripts):
    code = """
        def functions():
            global RATE
            for RATE in range(3):
                yield lambda: RATE
        print(cluster.map(lambda function: function(), functions(), workers=1).result())
    """
    assert scripts.run(code, place=place).stdout == "[0, 1, 2]\n"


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
    "the global SEEN hold the same list": "SEEN = []; cluster.submit(lambda given: given is SEEN, SEEN).result()",
    "the results that rate has cached": (
        "import functools; RATE = 1\n@functools.cache\ndef rate(): return RATE\nrate(); cluster.submit(rate).result()"
    ),
    "lab.RATE has another value here than the 1": "import lab; lab.RATE = 2; cluster.submit(lab.rate).result()",
    "will not have LARGE": "LARGE = bytes(2 << 20); cluster.submit(lambda: globals().get('LARGE')).result()",
    "an array of objects": "import numpy; a = numpy.array([1, None]); cluster.submit(zip, a, a[1:]).result()",
}


@pytest.mark.parametrize("words", WARNED)
def test_a_difference_that_may_matter_is_named(place, scripts, tmp_path, words):
    (tmp_path / "lab.py").write_text("RATE = 1\r\nCALLS = 0\r\ndef rate():\r\n    global CALLS\r\n    CALLS += 1\r\n")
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
        run = cluster.map(lambda x: 1 / 0, [values], name="edited", if_exists="attach")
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
