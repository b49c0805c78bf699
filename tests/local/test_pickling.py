"""What scripts really define, and how it gets to a job and back."""

import dataclasses
import enum
import functools
import json
import os
import ssl
import subprocess
import sys

import pytest
from support import locally

import slurmfun


@locally
def test_a_function_and_its_classes_share_their_globals_as_they_were_at_each_submit(place, scripts):
    code = """
        SCALE = 1
        class Model:
            rate = 0
            def predict(self): return SCALE, self.rate
        def fit(model, scale):
            global SCALE
            SCALE = scale
            return model.predict()
        print(cluster.submit(fit, Model(), 5).result())
        with cluster.executor(workers=1) as executor:
            futures = [setattr(Model, "rate", rate) or executor.submit(fit, Model(), 5) for rate in (1, 2, 1)]
        print(*(future.result() for future in futures))
    """
    assert scripts.run(code, place=place).stdout == "(5, 0)\n(5, 1) (5, 2) (5, 1)\n"


@locally
@pytest.mark.parametrize("workers", [None, 1])
def test_a_submission_has_its_classes_as_they_were_and_whatever_becomes_of_them(place, scripts, workers):
    code = f"""
        import threading
        class Defaults:
            rate, known = 1, {{}}
            def __init_subclass__(cls): Defaults.known[cls.name] = cls
        class Trial(Defaults):
            name = "trial"
        class Score: pass
        look = lambda: (Defaults.known["trial"].rate, Score())
        with cluster.executor(workers={workers}, keep=True, name="kept") as executor:
            futures = [executor.submit(look)]
            Trial.rate = 2
            futures.append(executor.submit(look))
            del Trial.rate
            futures.append(executor.submit(look))
            Trial.lock = threading.Lock()
        print([(rate, type(score) is Score) for rate, score in (future.result() for future in futures)])
    """
    assert scripts.run(code, place=place).stdout == "[(1, True), (2, True), (1, True)]\n"
    assert type(place.cluster.attach("kept").result()[-1][1]).__name__ == "Score"


@locally
def test_an_edited_named_tuple_gets_its_fields_by_name(place, scripts):
    code = """
        import typing
        class Point(typing.NamedTuple):
            x: int
            y: int
        run = cluster.map(lambda point: 1 / 0, [Point(x=1, y=2)]).wait()
        class Point(typing.NamedTuple):
            y: int
            x: int
        print(run.resubmit(fn=lambda point: (point.x, point.y)).result())
    """
    assert scripts.run(code, place=place).stdout == "[(1, 2)]\n"


@locally
def test_each_job_has_its_own_global_random_generators(cluster):
    from random import gauss, seed

    from numpy import random
    from numpy.random import normal

    def draw(x):
        unseeded = gauss(0, 1), normal()
        seed(x), random.seed(x)
        return unseeded, (gauss(0, 1), normal())

    (first, seeded), (second, _) = cluster.map(draw, [7, 8]).result()
    assert (set(first) & set(second), seeded) == (set(), draw(7)[1])


@locally
def test_a_forked_child_exits_as_it_would_in_plain_python(cluster):
    def fork(ending):
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) if (child := os.fork()) else ending()

    assert cluster.map(fork, [lambda: sys.exit(3), lambda: 1 / 0, lambda: None], workers=1).result() == [3, 1, 0]


@locally
def test_an_enum_whose_members_differ_from_their_values_arrives_whole(cluster):
    class Axis(bytes, enum.Enum):
        def __new__(cls, code):
            member = bytes.__new__(cls, [code])
            member._value_ = code
            return member

        X = 3

    assert cluster.submit(lambda axis: (bytes(axis), axis.value, Axis(3)), Axis.X).result() == (b"\3", 3, Axis.X)


@locally
@pytest.mark.parametrize("how", ["raised", "returned", "in a group"])
def test_an_exception_with_its_own_constructor_arrives_whole(cluster, how):
    class Gone(FileNotFoundError):
        def __init__(self, path):
            super().__init__(2, "gone", path)

    class Slotted(Exception):
        __slots__ = ("code",)

        def __init__(self, code, detail):
            super().__init__(f"{code}: {detail}")
            self.code = code

    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        code: int

    class Expired(ssl.SSLError):
        def __init__(self, host):
            super().__init__(1, f"{host} has expired")

    class Both(ValueError, OSError):
        def __init__(self, code, detail):
            super().__init__(f"{code}: {detail}")

    class Quiet(OSError):
        def __init__(self, *args):
            self.args, self.errno, self.strerror = args, 5, "set by hand"

    def make(at):
        own = [Gone("a.txt"), Slotted(7, "seven"), Frozen(1), Expired("login"), Both(1, "one"), Quiet(1)]
        return [*own, subprocess.CalledProcessError(returncode=1, cmd="false"), json.JSONDecodeError("bad", "{", 1)][at]

    def send(at):
        if how == "returned":
            return make(at)
        raise ExceptionGroup("several", [make(at)]) if how == "in a group" else make(at)

    def facts(error):
        return type(error), str(error), *(getattr(error, name, None) for name in ("errno", "filename", "code"))

    errors = cluster.map(send, range(8), workers=1).result(return_exceptions=True)
    assert slurmfun.RemoteError not in map(type, errors)
    errors = [error.exceptions[0] if how == "in a group" else error for error in errors]
    assert list(map(facts, errors)) == [facts(make(at)) for at in range(8)]


@locally
def test_a_function_is_captured_as_it_is_at_each_submit(cluster):
    state = {}
    with cluster.executor(workers=1) as executor:
        read = functools.partial(dict.get, state, "value")
        submitted = [state.update(value=value) or executor.submit(read) for value in range(3)]
    assert [future.result() for future in submitted] == [0, 1, 2]


@locally
@pytest.mark.parametrize("chunksize", [7, 256, 300])
def test_numbers_that_share_a_pickle_reach_their_own_calls(cluster, chunksize):
    columns = range(-5, 595), [0.5, None, True, 2j, 1 << 70, 0] * 100
    rows = list(zip(*columns, strict=True))
    awkward = [0, 255, 256, 511, 512, 599]
    run = cluster.map(lambda *row: 1 / 0 if row[0] + 5 in awkward else row, *columns, workers=1, chunksize=chunksize)
    assert [call.arguments() for call in run.wait().failed] == [rows[index] for index in awkward]
    assert repr(run.resubmit(fn=lambda *row: row, workers=None, chunksize=None).result()) == repr(rows)


@locally
@pytest.mark.quick
def test_a_function_cannot_use_a_handle(cluster):
    run = cluster.map(abs, [1])
    for handle in (run, run.calls[0]):
        with pytest.raises(slurmfun.SerializationError, match="As an argument, or in a partial, it stands for"):
            cluster.submit(lambda: handle)  # noqa: B023


@locally
@pytest.mark.quick
def test_a_value_beyond_the_limit_is_refused_without_being_copied(cluster, tmp_path):
    class Huge:
        def __reduce_ex__(self, protocol):
            import mmap
            import pickle

            with open(tmp_path / "sparse", "w+b") as file:
                file.truncate(17 << 30)
                return bytes, (pickle.PickleBuffer(mmap.mmap(file.fileno(), 0)),)

    with pytest.raises(slurmfun.SerializationError, match=r"argument 0 of call 0.*over 16 GiB"):
        cluster.submit(len, Huge())
    with pytest.raises(slurmfun.SerializationError, match=r"the result.*over 16 GiB"):
        cluster.submit(Huge).result()
    (tmp_path / "sparse").unlink()


@locally
@pytest.mark.skipif(sys.version_info < (3, 14), reason="before Python 3.14, an annotation cannot use an undefined name")
def test_an_annotation_may_use_a_name_that_only_a_type_checker_knows(place, scripts):
    code = """
        import dataclasses, threading, typing
        if typing.TYPE_CHECKING:
            from pandas import DataFrame
        UNRELATED = threading.Lock()
        @dataclasses.dataclass
        class Table:
            rows: int
            frame: DataFrame | None = None
            def grown(self, other: list[DataFrame]) -> Table: return Table(self.rows + 1)
        def grow(table: Table, *, name: DataFrame = None) -> DataFrame:
            return table.grown([]), name, grow.__annotations__["table"] is Table, list(Table.__annotations__)
        print(*cluster.submit(grow, Table(1), name="first").result())
    """
    assert scripts.run(code, place=place).stdout == "Table(rows=2, frame=None) first True ['rows', 'frame']\n"


@locally
def test_a_class_keeps_its_annotations(place, scripts):
    code = """
        import dataclasses, typing
        class Plain:
            rate: float = 0.5
        @dataclasses.dataclass
        class Settings:
            plain: Plain
        class Point(typing.NamedTuple):
            x: int
        class Row(typing.TypedDict):
            name: str
        hints = lambda: [typing.get_type_hints(cls) for cls in (Plain, Settings, Point, Row)]
        print(cluster.submit(hints).result() == [{"rate": float}, {"plain": Plain}, {"x": int}, {"name": str}])
    """
    assert scripts.run(code, place=place).stdout == "True\n"


@pytest.mark.parametrize("value", ["lab.Maker()", "(InScript, lab.Maker())"])
def test_pickling_survives_a_collection_while_its_temporary_objects_die(scripts, tmp_path, value):
    (tmp_path / "lab.py").write_text(
        "import gc\nclass Dying:\n def __del__(self): gc.collect()\n"
        "class Maker:\n def __reduce__(self): return len, ([Dying() for _ in range(30)],)"
    )
    code = f"""
        import lab, pickle
        from slurmfun._program.pickling.packing import Packer
        class InScript: pass
        print("30" in repr(pickle.loads(b"".join(Packer().pack({value})))))
    """
    assert scripts.run(code, env={"PYTHONMALLOC": "debug"}).stdout == "True\n"
