"""What a call reports while it runs."""

import fractions

import numpy
import pytest
import work
from world import eventually, with_and_without_ssh

import slurmfun
from slurmfun import current


@with_and_without_ssh
def test_the_latest_values_are_seen_while_the_call_runs_and_after_it(cluster, stage, cli):
    def train():
        current().report(epoch=1, loss=0.5, note="[red]a\x1b[2J\nb")
        stage.wait()
        current().report(epoch=2, loss=float("inf"))

    call = cluster.options(name="train").submit(train)
    assert call.progress == {}
    assert eventually(lambda: call.progress) == {"epoch": 1, "loss": 0.5, "note": "[red]a\x1b[2J\nb"}
    assert r"call 0: epoch=1, loss=0.5, note=[red]a\x1b[2J b" in cli("status", "train")
    stage.open()
    call.result()
    assert call.progress["epoch"] == 2
    [reported] = cli.json("status", "train")["progress"]
    assert (reported["call"], reported["values"]["loss"]) == (0, "inf")


@with_and_without_ssh
def test_each_call_of_a_worker_has_its_own_and_the_file_stays_small(world, cluster):
    def count(steps):
        for step in range(steps):
            current().report(step=step, text="x" * (step % 50))
        return 1 / (steps - 3)

    run = cluster.map(count, [20_000, 0, 3, 2], workers=1).wait()
    assert [call.progress.get("step") for call in run.calls] == [19_999, None, 2, 1]
    [file] = (world.workdir / run.id / "reports").iterdir()
    assert file.stat().st_size < 500


def test_a_killed_call_keeps_its_report_until_its_next_attempt_makes_one(cluster, stage):
    def call():
        current().report(attempt=current().attempt)
        return current().attempt > 1 or stage.wait() or work.die()

    run = cluster.submit(call).run
    eventually(lambda: run.calls[0].progress)
    stage.open()
    assert run.wait().failed[0].progress == {"attempt": 1}
    assert run.resubmit().wait().calls[0].progress == {"attempt": 2}


def test_reports_are_in_the_mirror(world):
    remote = world.new_cluster("host")
    with world.script():
        id = remote.submit(lambda: current().report(done=True)).run.wait().id
    (world.workdir / id).rename(world.workdir / "gone")
    assert remote.attach(id).calls[0].progress == {"done": True}


def test_values_are_single_numbers_or_short_texts(cluster):
    good = {"a": numpy.float32(0.5), "b": numpy.array([3]), "c": fractions.Fraction(1, 4), "self": None, "e": "é" * 999}
    bad = [{"losses": [1, 2]}, {"losses": numpy.zeros(2)}, {f"name{n}": n for n in range(33)}]
    run = cluster.map(lambda values: current().report(**values), [good, *bad], workers=1).wait()
    assert run.calls[0].progress == {"a": 0.5, "b": 3, "c": 0.25, "self": None, "e": "é" * 197 + "..."}
    for call, words in zip(run.failed, ["losses is a list", "losses is a ndarray", "32 different names"], strict=True):
        with pytest.raises(slurmfun.OptionError, match=words):
            call.result()
