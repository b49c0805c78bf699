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
def double(x, is_noisy=False): return 2 * x + (noise.random() if is_noisy else 0)
TABLE = {"noisy": draw, "plain": double}
class Data:
    def __getitem__(self, index): return noise.random()
"""

REFUSED = [
    "noise = numpy.random.default_rng(); call = lambda x: noise.random()",
    "call = (lambda noise: lambda x: noise.random())(random.Random(0))",
    "noise = random.Random(0)\ndef call(x):\n if x < 0: raise ValueError\n return [noise.random() for _ in 'ab']",
    "noise = numpy.random.SeedSequence(0); call = lambda x: noise.spawn(1)",
    "call = lambda x: lab.TABLE['noisy'](x)",
    "walk = Walk(); call = lambda x: walk.step(x)",
    "call = Walk().step",
    "call = lab.draw",
    "call = lambda x: lab.draw(x)",
]
# Only the job can tell that these draw.
FAIL_IN_THE_JOB = [
    "noise = numpy.random.RandomState(0).rand; call = lambda x: (numpy.random.seed(x), noise())",
    "noise = random.Random(0); call = lambda x: random.Random.random(noise)",
    "def call(x, noise=random.Random(0)): return noise.random()",
    "noise = random.Random(0); call = lambda x: noise.random() if x else 0",
    "call = lambda x: lab.double(x, is_noisy=True)",
    "call = lambda x: lab.Data()[x]",
    "walks = [Walk(), Walk()]; call = lambda x: [each.step(x) for each in walks]",
    "walks = [Walk(), Walk()]; call = lambda x: [each.step(x) for _, each in enumerate(walks)]",
    "from sklearn.model_selection import ShuffleSplit\n"
    "noise = ShuffleSplit(random_state=numpy.random.RandomState(0)); call = lambda x: next(noise.split(range(9)))",
]
DIFFERENT = [
    "noise = random.Random(0)\ndef call(x): own = noise; own.seed(x); return noise.random()",
    "noise = random.Random(0); call = lambda x: (lambda x, unused: x)(x, noise)",
    "noise = random.Random(0); call = lambda x: (random.Random(x) or noise).random()",
    "seeds = numpy.random.SeedSequence(0).spawn(3); call = lambda x: numpy.random.default_rng(seeds[x]).random()",
    "each = [random.Random(x) for x in range(3)]; call = lambda x: each[x].random()",
    "base = numpy.random.PCG64(0); call = lambda x: base.jumped(x).random_raw()",
    "noise = random.Random(0)\ncall, options = lambda x: x or noise.random(), {'initializer': lambda: noise.random()}",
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
            print(str(error).partition(",")[0].rpartition(".")[2], "seed" in str(error))
    """
    code = HEAD + "".join(case + textwrap.dedent(attempt) for case in REFUSED)
    assert scripts.run(code, place=place).stdout.splitlines() == ["noise is a random generator True"] * len(REFUSED)


def test_a_call_that_has_drawn_from_a_copy_after_all_fails_with_its_name(place, scripts, tmp_path):
    (tmp_path / "lab.py").write_text(LAB)
    attempt = (
        "\nprint([str(each.exception()).count('noise is a random') for each in cluster.map(call, [1, 2]).calls])\n"
    )
    code = HEAD + "".join(case + attempt for case in FAIL_IN_THE_JOB)
    assert scripts.run(code, place=place).stdout.splitlines() == ["[1, 1]"] * len(FAIL_IN_THE_JOB)


def test_only_the_call_that_has_drawn_fails(place, scripts):
    code = """
        import random
        noise = random.Random(0)
        def call(x):
            if x % 2:
                return noise.random() / (x - 1)
        print([type(each.exception()).__name__ for each in cluster.map(call, range(5), workers=1).calls])
    """
    kinds = ["NoneType", "ZeroDivisionError", "NoneType", "SerializationError", "NoneType"]
    assert scripts.run(code, place=place).stdout == f"{kinds}\n"


def test_a_module_that_seeds_a_global_generator_is_refused_if_calls_draw_from_that(place, scripts, tmp_path):
    (tmp_path / "lab.py").write_text(
        "import numpy as np\nnp.random.seed(0)\ndef draw(x): return np.random.normal()\n"
        "def seeded(x): np.random.seed(x); return draw(x)\ndef own(x): return np.random.default_rng(x).normal()"
    )
    code = """
        import lab
        for call in (lab.seeded, lab.own, lab.draw):
            try:
                print(cluster.map(call, [1, 2]).result() == [call(1), call(2)])
            except slurmfun.SerializationError as error:
                print(str(error).partition(" as ")[0])
    """
    assert scripts.run(code, place=place).stdout == "True\nTrue\nlab seeds the generator of np.random.normal\n"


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
