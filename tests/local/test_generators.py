"""A random generator is refused if two calls would draw the same numbers from it, and only then."""

import textwrap

import pytest
from support import locally

pytestmark = locally

HEAD = """
import copy, functools, random, numpy, lab
options = {}
class Walk:
    def __init__(self): self.noise, self.length = random.Random(1), 3
    def step(self, x): return self.noise.random()
    def size(self): return self.length
"""
LAB = """
import random, numpy
noise, unseeded = random.Random(0), numpy.random.default_rng()
def draw(x): return noise.random()
def draw_unseeded(x): return unseeded.random()
def double(x): return 2 * x
"""

REFUSED = [
    "noise = numpy.random.default_rng(); call = lambda x: noise.random()",
    "noise = numpy.random.RandomState(0).rand; call = lambda x: numpy.random.seed(x) or noise()",
    "call = (lambda noise: lambda x: noise.random())(random.Random(0))",
    "def call(x, noise=random.Random(0)): return noise.random()",
    "walk = Walk(); call = lambda x: walk.step(x)",
    "call = Walk().step",
    "call = lab.draw",
    "call = lambda x: lab.draw(x)",
]
DIFFERENT = [
    "noise = random.Random(0)\ndef call(x): noise.seed(x); return noise.random()",
    "noise = random.Random(0)\ndef start():\n global noise\n noise = random.Random()\n"
    "call, options = lambda x: noise.random(), {'initializer': start}",
    "call = functools.partial(lambda noise, x: noise.random() + x, random.Random(0))",
    "noise = random.Random(0); call = lambda x: copy.deepcopy(noise).random() + x",
    "noise = random.SystemRandom; from numpy.random import rand; call = lambda x: rand() + noise().random()",
    "walk = Walk(); call = lambda x: walk.size() + x",
    "call = lab.double; lab.draw(0)",
    "call = lab.draw_unseeded; call(0)",
]


def test_a_generator_that_would_repeat_itself_is_refused_by_name(place, scripts, tmp_path):
    (tmp_path / "lab.py").write_text(LAB)
    attempt = """
        try:
            cluster.map(call, [1, 2])
        except slurmfun.SerializationError as error:
            print(str(error).partition(",")[0], "seed" in str(error))
    """
    code = HEAD + "".join(case + textwrap.dedent(attempt) for case in REFUSED)
    assert scripts.run(code, place=place).stdout.splitlines() == ["noise is a random generator True"] * len(REFUSED)


def test_a_generator_that_does_no_harm_is_not_refused(place, scripts, tmp_path):
    (tmp_path / "lab.py").write_text(LAB)
    attempt = "\nprint(len(set(cluster.map(call, [1, 2], **options).result()))); options = {}\n"
    code = HEAD + "".join(case + attempt for case in DIFFERENT)
    assert scripts.run(code, place=place).stdout.split() == ["2"] * len(DIFFERENT)


@pytest.mark.parametrize("submit", ["cluster.submit", "cluster.executor().submit"])
def test_a_single_call_may_draw_once_from_each_state(place, scripts, submit):
    code = f"""
        import random
        noise = random.Random(0)
        def attempt():
            try:
                return {submit}(lambda: noise.random()).result()
            except slurmfun.SerializationError:
                return "refused"
        assert [attempt(), attempt()] == [noise.random(), "refused"]
        assert attempt() == noise.random()
    """
    assert scripts.run(code, place=place).stderr == ""


def test_an_executors_map_is_refused_at_its_second_call(place, scripts):
    code = """
        import random
        noise = random.Random(0)
        try:
            list(cluster.executor(workers=2).map(lambda x: noise.random(), range(2)))
        except slurmfun.SerializationError as error:
            print(error)
    """
    assert scripts.run(code, place=place).stdout.startswith("noise is a random generator")
