"""Running a call here, with `run_here` and `slurmfun debug`."""

import asyncio
import contextlib
import subprocess

import pytest
from support import locally

import slurmfun

STUDY = """
import dataclasses, lab
class Diverged(Exception): pass
@dataclasses.dataclass
class Trial:
    rate: int
CALLS = 0
def train(trial):
    global CALLS
    CALLS += 1
    now = slurmfun.current()
    now.report(rate=trial.rate)
    (now.dir / "note").write_text("scratch")
    loss = lab.loss(trial.rate)
    if loss > 10:
        raise Diverged(now.index)
    return Trial(loss), CALLS, os.environ["STAGE"]
"""
SUBMIT = "run = cluster.map(train, [Trial(2), Trial(5)], name='study', env={'STAGE': 'one'}).wait()\n"


@pytest.fixture
def lab(tmp_path):
    (path := tmp_path / "lab.py").write_text("def loss(rate):\n    return rate * rate\n")
    return path


def test_run_here_returns_or_raises_and_changes_nothing(place, scripts, lab):
    code = """
good, bad = run.calls
main = sys.modules["__main__"]
assert good.run_here() == good.run_here() == good.result() == (Trial(4), 1, "one")
try:
    bad.run_here()
except Diverged as error:
    print(error)
print(bad.run_here(lambda trial: (trial == Trial(5), slurmfun.current().index)), bad.state, CALLS)
print(sys.modules["__main__"] is main, "STAGE" in os.environ, bad.exception().__notes__[-1].splitlines()[-1])
try:
    slurmfun.current()
except slurmfun.SlurmfunError:
    print("outside")
"""
    first, second, third, last = scripts.run(STUDY + SUBMIT + code, place=place).stdout.splitlines()
    assert (first, second, last) == ("1", "(True, 1) failed 0", "outside")
    assert third.startswith(
        "True False To debug it on this machine, use run.calls[1].run_here(), or the command `slurmfun debug study-"
    )


def test_the_command_opens_pdb_where_the_call_fails(place, scripts, cli, lab):
    scripts.run(STUDY + SUBMIT, place=place)
    lab.unlink()
    process = cli.start("debug", "study", 1, stdin=subprocess.PIPE)
    out, err = process.communicate("p ('loss', loss, trial.rate)\nq\n", timeout=200)
    assert (process.returncode, "('loss', 25, 5)" in out, "Diverged: 1" in err) == (1, True, True)
    assert "Trial(rate=4)" in cli("debug", "study", 0)
    assert "has no call 2" in cli.error("debug", "study", 2)


@locally
def test_a_fix_to_a_module_can_be_tried(place, scripts, cli, lab):
    scripts.run(STUDY + SUBMIT, place=place)
    lab.write_text("def loss(rate):\n    return 0\n")
    done = cli.finish(cli.start("debug", "study", 1))
    assert ("Trial(rate=0)" in done.stdout, "lab.py changed" in done.stderr) == (True, True)


async def test_run_here_takes_an_executors_call_keywords_and_coroutines(cluster):
    state = {}

    async def add(x, *, y):
        await asyncio.sleep(0)
        return x + y + state["z"]

    with cluster.executor(keep=True, name="sums", initializer=lambda: state.update(z=100)) as executor:
        executor.submit(abs, -1), executor.submit(add, 1, y=2)
    assert [call.run_here() for call in cluster.attach("sums").calls] == [1, 103]
    assert cluster.map(abs, range(-300, 0), workers=1).calls[290].run_here() == 10


def test_a_breakpoint_fails_the_call_with_advice(cluster, monkeypatch):
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)

    def forgiving():
        with contextlib.suppress(Exception):
            breakpoint()

    with pytest.raises(slurmfun.SlurmfunError, match=r"breakpoint\(\) cannot stop in a job.*run_here.*slurmfun debug"):
        cluster.submit(forgiving).result()
    assert cluster.options(env={"PYTHONBREAKPOINT": "0"}).submit(lambda: breakpoint()).result() is None
