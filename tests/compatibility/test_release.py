"""Runs that the released slurmfun starts on the real Slurm, and that today's code takes over.

The release comes from the git history. Its copy gains one empty module, so that a script or a job can tell which of the
two it has imported, and so that their archives differ even while their sources are the same.
"""

import shutil
import subprocess
import textwrap

import pytest
from support import ROOT, eventually, on_login_node

from slurmfun import State

RELEASE = "484044d3b8c046bdd01d9e51b44298d249c3f3b6"

pytestmark = on_login_node
both_modes = pytest.mark.parametrize("workers", [None, 2])

DEFINITIONS = """
import dataclasses, enum, importlib.util, typing

class Colour(enum.Enum):
    RED = 1
    BLUE = 2

class Span(typing.NamedTuple):
    low: int
    high: int

@dataclasses.dataclass
class Sample:
    number: int
    colour: Colour
    span: Span

class Spoilt(Exception):
    def __init__(self, number, *, why):
        super().__init__(f"{number} is {why}")
        self.number = number

def imported():
    return "release" if importlib.util.find_spec("slurmfun.release_marker") else "today"

def sample(number):
    return Sample(number, Colour.RED, Span(0, number))

def grow(given, *, by=1):
    assert ".zip/" in slurmfun.__file__
    print("growing", given.number)
    if given.number < 0 and slurmfun.current().attempt == 1:
        raise Spoilt(given.number, why="negative")
    return Sample(given.number, Colour.BLUE, Span(0, given.span.high + by)), imported()

def grown(number, by=1):
    return Sample(number, Colour.BLUE, Span(0, number + by)), "release"

def flatten(given, *, by=1):
    assert (type(given), type(given.span), given.colour) == (Sample, Span, Colour.RED)
    return given.number, given.colour.name, given.span.high + by, imported()
"""


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """A directory that holds the released package. A checkout may lack the history, so CI too only skips."""
    git = ["git", "-C", ROOT]
    if not shutil.which("git"):
        pytest.skip("the release is taken from the git history, and git is not installed")
    if (found := subprocess.run([*git, "cat-file", "-t", RELEASE], capture_output=True, text=True)).returncode:
        pytest.skip(f"the released commit {RELEASE:.7} is missing, as in a shallow clone or an export: {found.stderr}")
    directory = tmp_path_factory.mktemp("release")
    archive = subprocess.check_output([*git, "archive", RELEASE, "slurmfun"])
    subprocess.run(["tar", "-x", "-f", "-", "-C", directory], input=archive, check=True)
    (directory / "slurmfun/release_marker.py").touch()
    return directory


@pytest.fixture
def released(release, place, scripts):
    """Runs a script with the released slurmfun."""

    def run(code):
        check = f"assert (imported(), slurmfun.__file__) == ('release', {f'{release}/slurmfun/__init__.py'!r})\n"
        path = {"PYTHONPATH": f"{release}:{ROOT / 'tests'}"}
        return scripts.run(DEFINITIONS + check + textwrap.dedent(code), place=place, env=path).stdout

    return run


@pytest.fixture
def today(place, scripts):
    """Runs the same kind of script with the working tree."""

    def run(code):
        return scripts.run(f"{DEFINITIONS}assert imported() == 'today'\n{textwrap.dedent(code)}", place=place).stdout

    return run


@both_modes
def test_a_finished_run_is_read(released, today, cluster, workers):
    released(f"""
        cluster.map(grow, [sample(1), sample(2)], name="mapped", workers={workers}).wait()
        cluster.options(name="submitted", workers={workers}).submit(grow, sample(3), by=10).result()
    """)
    read = """
        mapped, submitted = cluster.attach("mapped"), cluster.attach("submitted")
        assert mapped.result() + submitted.result() == [grown(1), grown(2), grown(3, by=10)]
        assert [call.arguments() for call in mapped.calls] == [(sample(1),), (sample(2),)]
        [call] = submitted.calls
        assert (call.arguments(), call.arguments().kwargs) == ((sample(3),), {"by": 10})
        print(mapped.state, type(call.result()[0].span) is Span, call.job.wait().state, repr(call.job.log()))
    """
    assert released(read) == today(read) == "finished True finished 'growing 3\\n'\n"
    [(value, _)] = cluster.attach("submitted").result()  # This process has none of the script's classes.
    assert repr(value) == "Sample(number=3, colour=<Colour.BLUE: 2>, span=Span(low=0, high=13))"


@both_modes
def test_held_jobs_are_adopted_from_a_driver_that_has_died(released, today, place, workers):
    started = released(f"""
        run = cluster.map(grow, [sample(n) for n in range(3)], name="held", hold=True, workers={workers}).submitted()
        print(*(job.id for job in run.jobs))
        os._exit(0)
    """)
    ids = started.split()
    [root] = place.workdir.glob("held-*")
    assert (len(ids), (root / "lease").exists(), list(root.glob("journals/*/*"))) == (workers or 3, True, [])

    run = place.cluster.attach("held")
    assert (run.state, [job.id for job in run.jobs]) == (State.queued, ids)
    eventually(lambda: {job.reason for job in run.jobs} == {"JobHeldUser"})
    place.slurm("scontrol", "release", ids[0].partition("_")[0])
    assert [(value.span, carrier) for value, carrier in run.result()] == [((0, n + 1), "release") for n in range(3)]
    assert [job.wait().id for job in run.jobs] == ids
    assert sum(row["calls_run"] for row in run.stats().rows()) == 3

    read = "print(cluster.attach('held').result() == [grown(n) for n in range(3)])"
    assert today(read) == "True\n"


@both_modes
def test_a_failed_run_is_resubmitted_with_the_old_code_and_with_the_new(released, today, workers):
    released(f"""
        cluster.map(grow, [sample(1), sample(-2), sample(-3)], name="mapped", workers={workers}).wait()
        for name in ("kept", "corrected"):
            cluster.options(name=name, workers={workers}).submit(grow, sample(-4), by=10).exception()
    """)
    resubmitted = today("""
        mapped, kept, corrected = map(cluster.attach, ["mapped", "kept", "corrected"])
        errors = [call.exception() for run in (mapped, kept, corrected) for call in run.failed]
        assert [(type(error), error.number) for error in errors] == [(Spoilt, n) for n in (-2, -3, -4, -4)]
        assert (str(errors[0]), "in grow" in str(errors[0].__cause__)) == ("-2 is negative", True)

        assert mapped.resubmit([1]).calls[1].result() == grown(-2)
        assert kept.resubmit().result() == [grown(-4, by=10)]
        print(mapped.resubmit(fn=flatten).calls[2].result(), corrected.resubmit(fn=flatten).result())
        for run in (mapped, kept, corrected):
            run.stats()
    """)
    read_back = today("""
        mapped, kept, corrected = map(cluster.attach, ["mapped", "kept", "corrected"])
        *old, new = mapped.result()
        assert old + kept.result() == [grown(1), grown(-2), grown(-4, by=10)]
        assert [len(call.attempts) for call in mapped.calls] == [1, 2, 2]
        print(new, corrected.result())
    """)
    assert resubmitted == read_back == "(-3, 'RED', -2, 'today') [(-4, 'RED', 6, 'today')]\n"


@both_modes
def test_an_executors_run_is_resubmitted(released, today, workers):
    released(f"""
        with cluster.executor(name="pool", workers={workers}) as executor:
            # The two form one run, even if a busy machine pauses between them. The release's private names stay.
            sys.modules[type(executor).__module__]._QUIET_SECONDS = 2
            first, second = executor.submit(grow, sample(-1), by=10), executor.submit(abs, -7)
        assert (type(first.exception()), second.result()) == (Spoilt, 7)
    """)
    resubmitted = today("""
        run = cluster.attach("pool")
        [call] = run.failed
        print(repr(call.exception()), run.resubmit().result() == [grown(-1, by=10), 7], len(call.attempts))
        run.stats()
    """)
    assert resubmitted == "Spoilt('-1 is negative') True 2\n"
    assert today("print(cluster.attach('pool').result() == [grown(-1, by=10), 7])") == "True\n"


def test_the_release_refuses_a_run_that_has_newer_entries_and_harms_nothing(released, today, place):
    released("cluster.map(grow, [sample(1), sample(-2)], name='mapped').wait()")
    [job] = today("print(cluster.attach('mapped').resubmit(hold=True).submitted().jobs[-1].id)").split()
    [ledger] = place.workdir.glob("mapped-*/ledger")
    entries = sorted(ledger.iterdir())
    refusal = released("""
        try:
            cluster.attach("mapped").result()
        except slurmfun.SlurmfunError as error:
            print(error)
    """)
    assert ("ledger" in refusal, sorted(ledger.iterdir())) == (True, entries)
    place.slurm("scontrol", "release", job)
    assert today("print(cluster.attach('mapped').result() == [grown(1), grown(-2)])") == "True\n"
