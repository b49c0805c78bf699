"""Sweeps, tables of calls, and naming a call by its arguments."""

import array
import collections
import csv
import dataclasses
import functools
import io
import itertools
import os

import numpy
import pandas
import pytest
from omegaconf import OmegaConf
from world import eventually, with_and_without_ssh

import slurmfun
from slurmfun import OptionError


def keywords(**given):
    return given


def train(rate, seed, epochs=1):
    return rate * seed * epochs


@with_and_without_ssh
@pytest.mark.parametrize("options", [{}, {"workers": 2}])
def test_a_grid_gives_a_table_here_and_after_attach(cluster, cli, caplog, options):
    def train(rate, seed, epochs=1):
        slurmfun.current().report(epoch=epochs)
        if seed == 3:
            raise ValueError("diverged")
        return {"loss": rate * seed}

    run = cluster.sweep(train, {"rate": [0.5, 2], "seed": range(2, 4), "epochs": 7}, **options).wait()
    rows = run.rows()
    assert list(rows[0]) == [
        *("index", "rate", "seed", "epochs", "state", "result", "result.loss", "error"),
        *("elapsed", "max_rss", "job", "node", "cached", "progress.epoch"),
    ]
    table = pandas.DataFrame(rows)
    assert table[["rate", "seed", "state"]].values.tolist() == [
        [0.5, 2, "finished"],
        [0.5, 3, "failed"],
        [2, 2, "finished"],
        [2, 3, "failed"],
    ]
    assert table["result.loss"].dropna().tolist() == [1, 4]
    assert table["progress.epoch"].tolist() == [7] * 4
    assert rows[1]["error"] == "ValueError: diverged"
    assert [row["job"] for row in rows] == [call.job.id for call in run.calls]

    name = "train(rate=0.5, seed=3, epochs=7)"
    with pytest.raises(ValueError, match="diverged") as raised:
        run.calls[1].result()
    assert name in "\n".join(raised.value.__notes__)
    assert name in caplog.text
    assert name in cli("status", run.id)
    assert name in cli("calls", run.id, "--failed")
    assert "seed=2" not in cli("calls", run.id, "--failed")
    assert [(row["index"], row["rate"]) for row in cli.json("calls", run.id, "--failed")] == [(1, 0.5), (3, 2)]
    listed = list(csv.DictReader(io.StringIO(cli("calls", run.id, "--csv"))))
    assert [(row["seed"], row["error"]) for row in listed[:2]] == [("2", ""), ("3", "ValueError: diverged")]


@with_and_without_ssh
def test_rows_do_not_wait_and_another_process_gets_them_too(world, cluster, stage):
    def step(x):
        slurmfun.current().report(begun=x)
        return stage.wait(x) if x else x

    run = cluster.map(step, [0, 1], name="steps")
    eventually(lambda: run.calls[0].done() and run.calls[1].progress and run.calls[1].state == "running")
    expected = [(0, "finished", 0, 0), (1, "running", None, 1)]
    assert [(row["x"], row["state"], row["result"], row["progress.begun"]) for row in run.rows()] == expected
    with world.script():
        rows = cluster.attach("steps").rows()
    assert [(row["x"], row["state"], row["result"], row["progress.begun"]) for row in rows] == expected


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({"a": (1, 2), "b": "xy", "c": {"d": [1]}}, [{"a": a, "b": "xy", "c": {"d": [1]}} for a in (1, 2)]),
        ({"a": numpy.array([1, 2]), "b": [[]]}, [{"a": 1, "b": []}, {"a": 2, "b": []}]),
        ([{"a": [1, 2]}, {"b": 3}], [{"a": [1, 2]}, {"b": 3}]),
        (pandas.DataFrame({"a": [1, 2], "b": [0.5, 1.0]}), [{"a": 1, "b": 0.5}, {"a": 2, "b": 1.0}]),
        ({}, [{}]),
        ([], []),
    ],
)
def test_the_forms_of_parameters(cluster, parameters, expected):
    assert cluster.sweep(keywords, parameters, workers=1).result() == expected


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ({"rat": [1], "seed": [1]}, "train takes no keyword 'rat'. Did you mean 'rate'?"),
        ({"rate": [1], "seed": [1], "mem": "4G"}, r"write sweep\(fn, parameters, mem=...\)"),
        ({"rate": [1]}, "needs the argument 'seed'"),
        ({"rate": [], "seed": [1]}, "rate has no values"),
        ({"rate": {1, 2}, "seed": [1]}, "rate is a set.*write a list"),
        ({"rate": itertools.count(), "seed": [1]}, "rate is a count.*write a list"),
        ({"rate": range(10**20), "seed": range(10**9)}, "combinations .* of rate x .* of seed"),
        ([{"rate": 1, "seed": 1}, {"rate": 1, "sed": 1}], "row 1 .* no keyword 'sed'"),
        ([(1, 2)], "row 0"),
        ("rate", "not a str"),
    ],
)
def test_bad_parameters_are_named_and_start_nothing(cluster, parameters, words):
    with pytest.raises(OptionError, match=words):
        cluster.sweep(train, parameters)
    assert cluster.runs() == []


def test_columns_keep_apart_and_positional_arguments_get_their_names(cluster):
    def step(scale, state, *rest):
        return state * scale

    [row] = cluster.map(functools.partial(step, 2), [3], ["r"]).wait().rows()
    assert (row["argument.state"], row["state"], row["rest[0]"], row["result"]) == (3, "finished", "r", 6)


def test_the_command_unpickles_nothing_and_no_description_has_the_environment(cluster, cli, tmp_path):
    @dataclasses.dataclass
    class Trap:
        depth: int

        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    run = cluster.sweep(keywords, {"trap": Trap(2), "data": numpy.zeros((50, 3)), "variables": os.environ}).wait()
    (tmp_path / "unpickled").unlink()
    assert "keywords(trap=Trap(depth=2), data=array(50x3 float64), variables=os.environ)" in cli("calls", run.id)
    assert not (tmp_path / "unpickled").exists()


def test_any_sequence_gives_its_values_and_text_and_records_are_one(cluster):
    config = OmegaConf.create({"low": 2, "depth": ["${low}", 4]})
    many = [config.depth, collections.deque([2, 4]), numpy.array([2, 4]), pandas.Series([2, 4], index=[7, 8])]
    many += [pandas.Index([2, 4]), pandas.array([2, 4]), array.array("i", [2, 4]), range(2, 5, 2)]
    one = ["24", b"24", bytearray(b"24"), {2: 4}, config, numpy.eye(2), numpy.float64(2)]
    runs = [cluster.sweep(lambda depth: str(depth), {"depth": each}, workers=1) for each in many + one]
    assert [run.result() for run in runs] == [["2", "4"]] * len(many) + [[str(each)] for each in one]


def test_a_named_index_is_a_parameter_if_the_function_has_it(cluster):
    frame = pandas.DataFrame({"rate": [1, 2], "seed": [3, 4], "epochs": [5, 6], "label": ["a", "b"]})
    assert cluster.sweep(train, frame.set_index(["label", "epochs"]), workers=1).result() == [15, 48]
    with pytest.raises(OptionError, match=r"'label'.*reset_index"):
        cluster.sweep(keywords, frame.set_index("label"))


def test_a_container_of_unknown_meaning_is_refused_by_name(cluster):
    class Shelf:
        __len__, __iter__, __getitem__ = [2].__len__, [2].__iter__, [2].__getitem__

    for value in (Shelf(), slurmfun.State):
        with pytest.raises(OptionError, match=r"depth is a .* one value or as many"):
            cluster.sweep(keywords, {"depth": value})


def test_starmap_over_dicts_passes_their_keys_and_warns(cluster, caplog):
    assert cluster.starmap(max, [{"a": 2, "b": 1}]).result() == ["b"]
    assert "use sweep(fn, dicts)" in caplog.text


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ((numpy.sum, [1, 2]), (numpy.sum, [1, 3]), "other arguments"),
        ((numpy.sum, [1, 2]), (numpy.sum, [1, 2, 3]), "2 calls where this map has 3"),
        ((numpy.sum, [numpy.zeros(99)]), (numpy.sum, [numpy.ones(99)]), "other arguments"),
        ((lambda x: x + 1, [1]), (lambda x: x + 2, [1]), "another function"),
        ((functools.partial(max, 2), [1]), (functools.partial(max, 3), [1]), "another function"),
    ],
)
def test_attaching_to_the_run_of_another_map_is_refused(cluster, first, second, words):
    old = cluster.map(*first, name="sums").wait()
    assert cluster.map(*first, name="sums", if_exists="attach", mem="1G").wait().id == old.id
    with pytest.raises(slurmfun.RunExistsError, match=rf"{words}.*attach\(.*cache=True"):
        cluster.map(*second, name="sums", if_exists="attach").result()
    assert len(cluster.runs()) == 1


def test_a_stage_attaches_only_if_its_inputs_are_the_same(cluster, stage):
    def start(name, x, stage):
        first = cluster.map(abs, [x], name=name, if_exists="attach")
        return cluster.map(str, first if stage == "column" else [first.calls[0]], name=stage, if_exists="attach").wait()

    for stage in ("column", "calls"):
        assert start("one", 1, stage).id == start("one", 1, stage).id
        with pytest.raises(slurmfun.RunExistsError, match="other arguments"):
            start("two", 2, stage)
