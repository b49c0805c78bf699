"""When the cache takes two calls for the same, without running any."""

import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy
import pytest

from slurmfun._fingerprints import Fingerprinter, contents

SEEDS = int(os.environ.get("SLURMFUN_TEST_FINGERPRINTS", "2"))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_values_have_the_same_fingerprint_in_every_process_and_no_two_share_one(seed):
    fingerprints, recipes = {}, {}
    for process in range(3):
        command = [sys.executable, Path(__file__).with_name("value_generator.py"), str(seed), str(process), "400"]
        output = subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": str(process)})
        for recipe, fingerprint in json.loads(output):
            assert recipes.setdefault(fingerprint, recipe) == recipe, "a false hit"
            assert fingerprints.setdefault(recipe, fingerprint) == fingerprint, f"a false miss for {recipe}"
    assert len(recipes) > 250


def calls(*rows):
    fingerprinter = Fingerprinter(counts_code=True)
    for row in rows:
        fingerprinter.add_call(row)
    return [bytes(fingerprinter.calls[at : at + 16]) for at in range(0, 16 * len(rows), 16)]


def test_depth_and_heavy_sharing_are_no_obstacle():
    def tower(bottom):
        for _ in range(20_000):
            bottom = [bottom, bottom]
        return bottom

    assert calls((tower(0),)) == calls((tower(0),)) != calls((tower(1),))


def test_an_array_that_calls_share_is_read_once(monkeypatch):
    read, original = [], contents._bytes_in_order
    monkeypatch.setattr(contents, "_bytes_in_order", lambda array: read.append(1) or original(array))
    shared = numpy.zeros(1000)
    assert len(set(calls(*((shared, x) for x in range(5))))) == 5
    assert len(read) == 1


SCRIPT = """
import dataclasses, enum, functools, sys, typing
import pydantic
import lab.model
from lab import relu, gelu
from slurmfun._format.settings import Environment, Policy
from slurmfun._fingerprints import Fingerprinter

RATE = 0.1
ACTIVATION = relu
TARGET = "plugins.Small"
UNUSED = 1
T = typing.TypeVar("T")

class Mode(enum.Enum):
    FAST = 10

class Limits(pydantic.BaseModel):
    most: int = 20

    @pydantic.field_validator("most", mode="before")
    @classmethod
    def check(cls, value):
        return value

@dataclasses.dataclass(frozen=True)
class Config(typing.Generic[T]):
    depth: int = 3
    tags: frozenset = frozenset({"a", "b", "c"})

    @property
    def width(self):
        return self.depth * 64

@functools.cache
def helper(x, power=2):
    return x**power * RATE if x in {"p", "q", "r"} else helper(x - 1)

def make(offset):
    def train(config, scale=1):
        class Local:
            size = 5
        import lazy
        from lab import late
        return helper(config.width) + offset + lab.model.loss(ACTIVATION, TARGET, Mode.FAST, Limits())
    return train

def prepare(path):
    return "ready"

def other():
    return UNUSED

from slurmfun._program.sending import initializer_of
for cache in (True, "v1"):
    fingerprinter = Fingerprinter(counts_code=cache is True)
    fingerprinter.add_call((Config(),))
    function = functools.partial(make(7), scale=4)
    environment = Environment("python3", "/", setup="module load a")
    initializer = initializer_of(prepare, ("in",))
    identity = fingerprinter.identify(function, initializer, environment, Policy(cache=cache))
    print(identity.key + fingerprinter.calls.hex())
"""
FILES = {
    "main.py": SCRIPT,
    "lab/__init__.py": "def relu(x, leak=0.0): return max(x, 0)\ndef gelu(x): return x\n",
    "lab/model.py": "from . import layers\ndef loss(*plots):\n    return 100\nif __name__ == '__main__': print(8)",
    "lab/layers.py": "SIZE = 200\n",
    "lab/plots.py": "COLOUR = 'red'\n",
    "lab/table.csv": "1,2\n",
    "lab/late.py": "import importlib\nimportlib.import_module('.later', __package__)\n",
    "lab/later.py": "N = 600\n",
    "lazy.py": "N = 300\n",
    "plugins.py": "class Small:\n    size = 400\n",
    "unrelated.py": "N = 500\n",
}
NOTHING, CODE, DATA = (False, False), (True, False), (True, True)


def identities(folder, files, hash_seed):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
    environment = os.environ | {"PYTHONHASHSEED": str(hash_seed), "PYTHONDONTWRITEBYTECODE": "1"}
    return subprocess.check_output([sys.executable, folder / "main.py"], env=environment, text=True).split()


@pytest.fixture(scope="module")
def unedited(tmp_path_factory):
    return identities(tmp_path_factory.mktemp("project"), FILES, 1)


@pytest.mark.parametrize(
    ("file", "old", "new", "misses"),
    [
        ("main.py", "RATE = 0.1", "# A comment.\n\n\nRATE = 0.1", NOTHING),
        ("main.py", "        import lazy", "        # A comment.\n\n        import lazy", NOTHING),
        ("main.py", "UNUSED = 1", "UNUSED = 2", NOTHING),
        ("main.py", "return UNUSED", "return -UNUSED", NOTHING),
        ("lab/model.py", "    return 100", "\n    return (100)  # A comment.\r", NOTHING),
        ("lab/model.py", "print(8)", "print(9)", NOTHING),
        ("lab/plots.py", "red", "blue", NOTHING),
        ("unrelated.py", "500", "501", NOTHING),
        ("main.py", "+ offset +", "- offset +", CODE),
        ("main.py", "+ offset +", "+ offset + len(sys.path) + prepare(1) +", CODE),
        ("main.py", "x - 1", "x - 2", CODE),
        ("main.py", "size = 5", "size = 6", CODE),
        ("main.py", "* 64", "* 32", CODE),
        ("main.py", '"before"', '"after"', CODE),
        ("main.py", '"ready"', '"set"', CODE),
        ("main.py", "module load a", "module load b", CODE),
        ("lab/model.py", "100", "101", CODE),
        ("lab/layers.py", "200", "201", CODE),
        ("lab/table.csv", "2", "3", CODE),
        ("lab/later.py", "600", "601", CODE),
        ("lazy.py", "300", "301", CODE),
        ("plugins.py", "400", "401", CODE),
        ("main.py", "RATE = 0.1", "RATE = 0.2", DATA),
        ("main.py", "ACTIVATION = relu", "ACTIVATION = gelu", DATA),
        ("main.py", "power=2", "power=3", DATA),
        ("main.py", "make(7)", "make(7.0)", DATA),
        ("main.py", "scale=4", "scale=5", DATA),
        ("main.py", "FAST = 10", "FAST = 11", DATA),
        ("main.py", "most: int = 20", "most: int = 21", DATA),
        ("main.py", "depth: int = 3", "depth: int = 4", DATA),
        ("main.py", '("in",)', '("out",)', DATA),
        ("lab/__init__.py", "leak=0.0", "leak=0.1", DATA),
    ],
)
def test_which_edits_are_misses_with_true_and_with_a_label(unedited, tmp_path, file, old, new, misses):
    assert FILES[file].count(old) == 1
    edited = identities(tmp_path, FILES | {file: FILES[file].replace(old, new)}, 2)
    assert tuple(a != b for a, b in zip(unedited, edited, strict=True)) == misses


KEYS = """
from slurmfun._format.settings import Environment, Policy
from slurmfun._fingerprints import Fingerprinter
for cache in (True, "v1") if __name__ == "__main__" else ():
    fingerprinter = Fingerprinter(counts_code=cache is True)
    fingerprinter.add_call((globals().get("ARGUMENT"),))
    environment = Environment("python3", "/", ship=globals().get("SHIP", []))
    print(fingerprinter.identify(f, None, environment, Policy(cache=cache)).key + fingerprinter.calls.hex())
"""
MODEL = "class Big:\n    def size(self): return @\n"
MAIN = (
    "import argparse\ndef main():\n    argparse.ArgumentParser().parse_args()\nif __name__ == '__main__':\n    main()\n"
)
SET_ARGV = "import sys\nsys.argv[1:] = ['@']\n"
# In each project, the @ is first 1 and then 2.
PROJECTS = {
    "script imported as a module": (CODE, "N = @\ndef f(): import helper", {"helper.py": "from main import N"}),
    "unpickled class of the script": (CODE, f"import pickle\n{MODEL}def f(file): return pickle.load(file)", {}),
    "unpickled class of a module": (
        CODE,
        "import pickle, models\ndef f(x): return pickle.load(x)",
        {"models.py": MODEL},
    ),
    "name in an f-string": (CODE, "def f(name): return f'models.{name}'", {"models.py": MODEL}),
    "script's class in a string": (CODE, f"{MODEL}ARGUMENT = '__main__.Big'\nf = print", {}),
    "shipped program": (
        CODE,
        "SHIP = [__file__.replace('main', 'sim')]\nf = print",
        {"sim.py": "if __name__ == '__main__': print(@)"},
    ),
    "local function as an argument": (
        DATA,
        "def make():\n    def loss(): return @\n    return loss\nARGUMENT, f = make(), print",
        {},
    ),
    "chosen module": (DATA, "arch = __import__('a@')\ndef f(): return arch.N", {"a1.py": "", "a2.py": ""}),
    "chosen function": (
        DATA,
        "import a1, a2\nbuild = a@.build\ndef f(): return build()",
        {"a1.py": "def build(): ...", "a2.py": "def build(): ..."},
    ),
    "command line read by a module": (
        DATA,
        f"{SET_ARGV}def f(): import config",
        {"config.py": "C = OmegaConf.from_cli()"},
    ),
    "command line read by a helper": (DATA, f"{SET_ARGV}import tool\ndef f(): tool.main()", {"tool.py": MAIN}),
    "command line read by main alone": (NOTHING, f"{SET_ARGV}import tool\ndef f(): return tool.N", {"tool.py": MAIN}),
    "attrs": (NOTHING, "import attrs\n@attrs.frozen\nclass C:\n    x: int = 0\nARGUMENT, f = C(), print", {}),
    "singledispatch": (
        CODE,
        "import functools\n@functools.singledispatch\ndef g(x): ...\n@g.register\ndef h(x: int): x+@\nf = g",
        {},
    ),
}


@pytest.mark.parametrize("name", PROJECTS)
def test_what_is_reached_in_roundabout_ways(tmp_path, name):
    misses, script, files = PROJECTS[name]
    files = files | {"main.py": script + KEYS}
    before, after = (
        identities(tmp_path, {path: re.sub(r"@(?![a-z]+\.)", str(n), text) for path, text in files.items()}, n)
        for n in (1, 2)
    )
    assert tuple(a != b for a, b in zip(before, after, strict=True)) == misses
