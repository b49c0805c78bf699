"""Runs that a released slurmfun starts on the real Slurm, and that today's code takes over.

A job runs the slurmfun that sent its function. So the two work on one run together, and each reads the other's files.
"""

import textwrap
import time

import pytest
from releases import FORMAT_1, FORMAT_2, source_of
from support import ROOT, eventually, on_login_node

from slurmfun import State

pytestmark = on_login_node
both_modes = pytest.mark.parametrize("workers", [None, 2])
both_releases = pytest.mark.parametrize("commit", [FORMAT_1, FORMAT_2], ids=["format-1", "format-2"])
second_release = pytest.mark.parametrize("commit", [FORMAT_2], ids=["format-2"])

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


@pytest.fixture
def commit():
    """A test that is about the other release, or about both, has this as a parameter."""
    return FORMAT_1


@pytest.fixture
def release(commit, tmp_path_factory):
    return source_of(commit, tmp_path_factory.getbasetemp())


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


# While the release's jobs are still in the queue

WAITING = """
        stage = work.Stage({path!r})
        def job(x):
            stage.enter(x)
            if x < 0 and slurmfun.current().attempt == 1:
                raise ValueError(x)
            return stage.wait(x) if x > 0 else x, imported()
        def mended(x):
            return f"mended {{x}}", imported()
        def describe(result):
            return *result, imported()
"""


@pytest.fixture
def waiting(stage):
    """The start of a script. Its `job` fails once for a negative number, and waits at the stage for a positive one."""
    return WAITING.format(path=str(stage.path))


def follow_ups(place, states="PD,R,CG"):
    rows = place.slurm("squeue", "--noheader", f"--states={states}", "--name=slurmfun-follow-up", "--format=%i %o")
    return [row.split()[0] for row in rows.splitlines() if f" {place.workdir}/" in row]


def wait_for_the_chains_to_end(place):
    """Nothing else drives the runs meanwhile. The job is spared its delay, which is there to let a driver return."""

    def have_ended():
        for job in follow_ups(place, "PD"):
            place.slurm("scontrol", "update", f"JobId={job}", "StartTime=now", check=False)
        time.sleep(0.5)
        return not follow_ups(place)

    eventually(have_ended, 200)
    assert list(place.workdir.glob(".follow-ups/*")) == []


@both_releases
@pytest.mark.parametrize("workers", [None, 1])
def test_a_run_is_resubmitted_while_its_old_jobs_are_in_the_queue(
    released, today, waiting, place, stage, workers, commit
):
    """The one worker is in call 2 and has call 3 ahead. With a job for each call, those two jobs have not started."""
    options = "workers=1, chunksize=1" if workers else "per_call=lambda x: {'hold': True} if x > 0 else {}"
    released(f"""{waiting}
        run = cluster.map(job, [-1, -2, 3, 4], name="mapped", {options})
        run.calls[0].exception(), run.calls[1].exception()
        run.detach()
    """)
    [root] = place.workdir.glob("mapped-*")
    eventually(lambda: stage.runs(3) or not workers)
    today(f"""{waiting}
        run = cluster.attach("mapped")
        run.calls[3].cancel()
        run.calls[3].exception()
        run.resubmit([0]).resubmit([1, 3], fn=mended, hold=False)
        for index in (0, 1, 3):
            run.calls[index].result()
        run.detach()
    """)
    [old] = eventually(lambda: len(jobs := place.slurm.queued(root.name)) == 1 and jobs)
    stage.open()
    if not workers:
        place.slurm("scontrol", "release", old)

    expected = [(-1, "release"), ("mended -2", "today"), (3, "release"), ("mended 4", "today")]
    run = place.cluster.attach("mapped")
    assert (run.result(), [job.id for job in run.calls[2].attempts]) == (expected, [old])
    eventually(lambda: not place.slurm.queued(run))
    assert [stage.runs(x) for x in (-1, -2, 3, 4)] == [2, 1, 1, 0]
    reader = today if commit == FORMAT_1 else released  # The first release cannot read the entries of today.
    assert reader("print(cluster.attach('mapped').result())") == f"{expected}\n"


UNATTENDED = """
        cluster = cluster.options(unattended=True)
        first = cluster.map(job, {numbers}, name="first")
        last = cluster.map(describe, first, name="last")
"""


@second_release
def test_an_unattended_pipeline_is_taken_over_and_its_old_chain_is_ended(released, waiting, place, stage):
    released(waiting + UNATTENDED.format(numbers=[1]))
    [old], [folder] = follow_ups(place), place.workdir.glob(".follow-ups/*")

    last = place.cluster.attach("last")
    eventually(lambda: not folder.exists() and len(follow_ups(place)) == 1)
    assert follow_ups(place, "CANCELLED") == [old]
    stage.open()
    assert (last.result(), stage.runs(1)) == ([(1, "release", "release")], 1)
    eventually(lambda: not follow_ups(place) and not list(place.workdir.glob(".follow-ups/*")))
    assert follow_ups(place, "COMPLETED") == []


@second_release
def test_the_old_follow_up_job_passes_on_the_results_of_a_resubmission(released, today, waiting, place, stage):
    """Today's code touches only the first stage, so the last stays with the release's chain and the release's jobs."""
    released(f"""{waiting}
        cluster = cluster.options(unattended=True)
        first = cluster.map(lambda x: 1 / stage.wait(x), [0], name="first")
        cluster.map(describe, first, name="last")
    """)
    [old] = follow_ups(place)
    place.slurm("scontrol", "hold", old)
    stage.open()
    today(f"""{waiting}
        first = cluster.attach("first").wait()
        assert type(first.calls[0].exception()) is ZeroDivisionError
        first.resubmit(fn=lambda x: (sample(x), imported())).result()
    """)
    eventually(lambda: follow_ups(place) == [old])
    place.slurm("scontrol", "release", old)

    wait_for_the_chains_to_end(place)
    first, last = place.cluster.runs()
    assert (first.state, last.state, old in follow_ups(place, "COMPLETED")) == (State.finished, State.finished, True)
    [(value, *carriers)] = last.result()
    assert (repr(value.span), carriers) == ("Span(low=0, high=0)", ["today", "release"])


@second_release
def test_todays_follow_up_job_carries_on_a_run_of_the_release(released, today, waiting, place, stage):
    """A chain runs the slurmfun of the process that began it, and the run's jobs keep their own."""
    released(waiting + UNATTENDED.format(numbers=[-1, 2]) + "        last.calls[0].exception()")
    [package], [old] = place.workdir.glob(".packages/*.zip"), place.workdir.glob(".follow-ups/*")
    today(f"""{waiting}
        first = cluster.attach("first")
        while (first.path / "follow-up").read_text() == {str(old)!r}:
            time.sleep(0.05)
        cluster.attach("last").resubmit(fn=mended).submitted()
    """)
    [script] = place.workdir.glob(".follow-ups/*/follow-up.sh")
    assert (script.parent != old, str(package) in script.read_text()) == (True, False)
    stage.open()

    wait_for_the_chains_to_end(place)
    first, last = place.cluster.runs()
    assert (first.state, last.state) == (State.finished, State.finished)
    assert last.result() == [("mended (-1, 'release')", "today"), (2, "release", "release")]
    assert (stage.runs(-1), stage.runs(2)) == (2, 1)


@second_release
def test_a_service_that_is_upgraded_gets_what_its_old_worker_was_doing(released, today, waiting, place, stage):
    service = f"""{waiting}
        executor = cluster.executor(name="service", if_exists="attach", workers=1, idle="4m")
    """.rstrip()
    ticket = released(f"""{service}
        call = executor.submit(job, 1).call
        while not stage.runs(1):
            time.sleep(0.05)
        print(call.run.id)
        os._exit(0)
    """).strip()
    assert len(place.slurm.queued(ticket)) == 1
    said = today(f"""{service}
        with executor:
            print(executor.submit(job, 0).result())
            stage.open()
            print(cluster.attach({ticket!r}).calls[0].result())
    """)
    assert (said, stage.runs(1)) == ("(0, 'today')\n(1, 'release')\n", 1)
    eventually(lambda: not place.slurm.queued(ticket), 60)  # The old worker is told to leave, long before `idle`.
