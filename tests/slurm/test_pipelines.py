"""Pipelines from end to end. What is decided about them is tested in `tests/model/behaviour`."""

import operator
import subprocess
import sys

import pytest
from support import on_login_node, on_slurm, over_ssh

from slurmfun import DependencyError


def test_results_pass_through_a_diamond_of_jobs_and_workers(cluster):
    top = cluster.map(abs, [-1, -2])
    left, right = cluster.map(operator.neg, top), cluster.map(operator.mul, top, [10, 20], workers=1)
    assert cluster.submit(lambda *parts: parts, left, right).result() == ([-1, -2], [10, 40])


CLASSES = """
    import dataclasses

    @dataclasses.dataclass
    class Sample:
        x: int

    first = cluster.map(Sample, [1, 2], name="first")
    second = cluster.map(lambda sample: [sample], first, name="second")
    third = cluster.map(lambda held: (isinstance(held[0], Sample), held[0]), second, workers=1)
    assert third.result() == [(True, Sample(1)), (True, Sample(2))]
    first.delete()
"""


def test_a_class_of_the_script_is_the_same_in_every_stage_and_outlives_the_first(place, scripts):
    scripts.run(CLASSES, place=place)
    assert [held[0].x for held in place.cluster.attach("second").result()] == [1, 2]


def test_large_values_go_from_job_to_job_and_need_not_be_mirrored(place):
    first = place.cluster.map(bytes, [5 << 20, 10], mirror=False)
    assert place.cluster.map(len, first).result() == [5 << 20, 10]
    assert first.result() == [bytes(5 << 20), bytes(10)]
    assert (first.path / "journals").exists() is (place.kind != "ssh")


PIPELINE = """
    stage = work.Stage({path!r})
    first = cluster.map(stage.hold, [1, 2], name="first", if_exists="attach")
    second = cluster.map(lambda x: x * 10, first, name="second", if_exists="attach", workers=1)
    third = cluster.map(str, second, name={last!r}).submitted()
"""


@on_slurm
def test_attaching_to_the_last_stage_carries_all_of_them_on(place, scripts, stage):
    left = scripts.run(PIPELINE.format(path=str(stage.path), last="third"), place=place)
    assert "unattended=True" in left.stderr
    stage.open()
    assert place.cluster.attach("third").result() == ["10", "20"]
    again = scripts.run(PIPELINE.format(path=str(stage.path), last="other") + "    print(third.result())", place=place)
    assert (again.stdout.strip(), stage.counts(2)) == ("['10', '20']", [1, 1])


@over_ssh
def test_stages_may_come_from_two_connections_and_two_work_directories(place):
    first = place.cluster.map(abs, [-1], workdir=place.workdir / "other")
    assert place.new_cluster().map(str, first).result() == ["1"]


TYPED = """
import slurmfun

def parse(text: str) -> int: ...
def show(number: int) -> str: ...
def mean(numbers: list[int]) -> float: ...

numbers = slurmfun.map(parse, ["1"])
reveal_type(slurmfun.map(show, numbers))
reveal_type(slurmfun.map(lambda number: [number], numbers))
reveal_type(slurmfun.submit(mean, numbers))
reveal_type(slurmfun.submit(show, numbers.calls[0]))
slurmfun.map(parse, numbers)
slurmfun.submit(parse, numbers.calls[0])
"""


@pytest.mark.slow
def test_mypy_follows_the_types_from_stage_to_stage(tmp_path):
    command = [sys.executable, "-m", "mypy", "--allow-empty-bodies", "--cache-dir", tmp_path, "-c", TYPED]
    lines = subprocess.run(command, capture_output=True, text=True).stdout.replace("builtins.", "").splitlines()
    revealed = [line.rpartition(".")[2] for line in lines if "Revealed" in line]
    assert revealed == ['Run[str]"', 'Run[list[int]]"', 'Call[float]"', 'Call[str]"']
    assert {line.split(":")[1] for line in lines if ": error:" in line} == {"13", "14"}


@on_login_node
def test_a_stage_waits_for_the_job_of_a_real_script(cluster, tmp_path):
    (script := tmp_path / "exit.sh").write_text("#!/bin/sh\nexit $1\n")
    good, bad = (cluster.sbatch(script, code, output="/dev/null") for code in (0, 1))
    passes, fails = cluster.map(abs, [-1], after=good), cluster.map(abs, [-1], after=bad.id)
    assert passes.result() == [1]
    with pytest.raises(DependencyError, match=f"job {bad.id}, which ended as FAILED"):
        fails.result()
