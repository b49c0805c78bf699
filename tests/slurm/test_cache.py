"""`cache=` with real scripts, classes and ranks. What it decides is tested in model/behaviour/test_cache.py."""

import dataclasses
import os
import signal
from pathlib import Path

from support import eventually, locally, on_login_node, on_slurm

import slurmfun


def cached(run):
    return [call.cached for call in run.calls]


EDITED = """
    import logging, model
    logging.basicConfig(level="INFO")
    SCALE = {scale}

    def train(x):
        return model.loss(x) * SCALE {more}

    run = cluster.map(train, [1], cache={cache}, progress=True)
    print(run.result()[0], run.calls[0].cached)
"""


@locally
def test_the_log_says_what_has_changed_and_a_label_overlooks_code(place, scripts):
    def run(cache=True, scale=1, more="", loss="x + 1"):
        (scripts.directory / "model.py").write_text(f"def loss(x):\n    return {loss}\n")
        done = scripts.run(
            EDITED.format(cache=cache, scale=scale, more=more), place=place, env={"PYTHONDONTWRITEBYTECODE": "1"}
        )
        return done.stdout.strip(), done.stderr.partition("nothing reused: ")[2].partition("\n")[0]

    assert run()[0] == "2 False"
    assert run(more="# A comment.") == ("2 True", "")
    assert run(loss="x + 2") == ("3 False", "model.py has changed")
    assert run(loss="x + 2", scale=2, more="+ 1") == ("7 False", "train and SCALE have changed")
    assert run('"v1"') == ("2 False", "cache= has changed")
    assert run('" v1 "', loss="x + 2", more="+ 1") == ("2 True", "")
    assert run('"v1"', scale=5) == ("10 False", "SCALE has changed")


def test_reused_results_have_todays_classes_and_outlive_their_source(place, scripts):
    def define():
        @dataclasses.dataclass
        class Score:
            data: bytes

        def score(size):
            (slurmfun.current().dir / "note").write_text(str(size))
            return Score(b"x" * size)

        return Score, score

    sizes = [1, 3 << 20, 2, 5 << 20]
    (_, old_function), (cls, function) = define(), define()
    first = place.cluster.map(old_function, sizes, cache=True, workers=1).wait()
    second = place.cluster.map(function, sizes[::-1], cache=True, name="second").wait()
    first.delete()
    assert second.result() == [cls(b"x" * size) for size in sizes[::-1]]
    assert cached(second) == [True] * 4
    assert (place.workdir / second.id / "calls" / "1" / "note").read_text() == "2"
    code = 'print([len(each.data) for each in cluster.attach("second").result()])'
    assert scripts.run(code, place=place).stdout.strip() == str(sizes[::-1])
    assert place.cluster.map(function, sizes[1:2], cache=True).result() == [cls(b"x" * sizes[1])]


KILLED = """
    stage = work.Stage({path!r})
    run = cluster.map(stage.hold, [5], cache=True).submitted()
    print(run.id, flush=True)
    print(run.result(), run.calls[0].cached)
"""


@locally
def test_a_local_call_of_a_killed_script_runs_again(place, scripts, stage):
    code = KILLED.format(path=str(stage.path))
    first = scripts.start(code, place=place)
    eventually(lambda: stage.runs(0))
    first.send_signal(signal.SIGKILL)
    first.wait()
    second = scripts.start(code, place=place)
    second.stdout.readline()
    eventually(lambda: stage.runs(0) == 2)
    stage.open()
    assert (second.communicate(timeout=200)[0].strip(), stage.runs(0)) == ("[5] False", 2)


@on_login_node
def test_the_number_of_ranks_counts(cluster):
    def size():
        return slurmfun.current().size

    calls = (cluster.options(cache="v1", launch="srun", ntasks=ranks).submit(size) for ranks in (1, 2, 2))
    assert [(call.by_rank(), call.cached) for call in calls] == [([1], False), ([2, 2], False), ([2, 2], True)]


@on_login_node
def test_sweeps_that_start_together_all_get_right_results(place, scripts):
    code = "time.sleep(-time.time() % 2)\nprint(cluster.map(pow, {0}, [2] * 6, cache=True, workers=1).result())"
    inputs = [range(6), range(5, -1, -1), range(3, 9)]
    started = [scripts.start(code.format(each), place=place) for each in inputs]
    assert [each.communicate(timeout=200)[0].strip() for each in started] == [str([x * x for x in xs]) for xs in inputs]


READS = """
    import lab, logging
    def read(number):
        return lab.GAIN * int(open(f"{folder}/{{number}}").read()) + int(os.environ["OFFSET"])
    run = cluster.map(read, [0, 1], cache="v1", env={{"OFFSET": "{offset}"}}, workers={workers})
    print(run.result(), [call.cached for call in run.calls])
"""
LAB = """
import pathlib
GAIN = int(pathlib.Path(__file__).with_name("gain.txt").read_text())
"""


@on_slurm
def test_what_the_jobs_have_read_is_checked_where_they_run(place, scripts):
    def run(offset=0, workers=None):
        done = scripts.run(READS.format(folder=folder, offset=offset, workers=workers), place=place)
        return done.stdout.strip(), done.stderr.rpartition(": ")[2].replace(f"{scripts.directory}/", "").strip()

    (folder := place.workdir / "only on the cluster").mkdir(parents=True)
    (scripts.directory / "lab").mkdir()
    for path, text in (folder / "0", "1"), (folder / "1", "2"), ("lab/__init__.py", LAB), ("lab/gain.txt", "1"):
        (scripts.directory / path).write_text(text)
    assert run() == ("[1, 2] [False, False]", "")
    (folder / "1").write_text("3")
    assert run(workers=1) == ("[1, 3] [True, False]", "runs/only on the cluster/1 has changed")
    (scripts.directory / "lab/gain.txt").write_text("2")
    assert run(workers=1) == ("[2, 6] [False, False]", "lab/gain.txt has changed")
    assert run(offset=1, workers=1)[0] == "[3, 7] [False, False]"
    assert run() == ("[2, 6] [True, True]", "")


@on_login_node
def test_what_any_rank_has_read_counts(cluster):
    def read():
        (slurmfun.current().dir / str(rank := slurmfun.current().rank)).touch()
        with open(f"input-{rank}") as file:
            return file.read()

    found = []
    for texts in "aa", "aa", "ab":
        for rank, text in enumerate(texts):
            Path(f"input-{rank}").write_text(text)
        call = cluster.options(cache=True, launch="srun", ntasks=2).submit(read)
        found.append(("".join(call.by_rank()), call.cached, sorted(os.listdir(call.download()))))
    assert found == [(texts, hit, ["0", "1"]) for texts, hit in [("aa", False), ("aa", True), ("ab", False)]]
