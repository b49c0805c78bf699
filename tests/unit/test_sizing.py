"""The rule by which jobs size themselves, and what it is told of a site."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT

from slurmfun._core import sizing
from slurmfun._core.sizing import Figure, Needs
from slurmfun._jobs.slurm import changes, limits, qos_limits

sizes = st.floats(0, 1e307) | st.integers(0, 5).map(float)
figures = st.lists(st.builds(Figure, sizes, st.floats(0, 1e7), st.booleans()), max_size=30)


@settings(derandomize=True, max_examples=200)
@given(own=figures, earlier=figures, size=sizes, option=st.sampled_from(["mem", "time"]))
def test_a_request_covers_each_of_a_few_figures_and_rises_with_the_size(own, earlier, size, option):
    needs = Needs(option, own, earlier)
    assert all(needs.of(each.size, 0).request >= each.amount for each in own)
    assert Needs(option, own, []).of(2 * size, 0).request >= Needs(option, own, []).of(size, 0).request


def test_one_outlier_among_many_does_not_raise_the_others():
    usual = [Figure(0, 1000)] * 400
    assert Needs("mem", [*usual, Figure(0, 9000)], []).of(0, 0).request < 1100
    assert Needs("mem", [*usual[:100], Figure(0, 9000)], []).of(0, 0).request > 9000


def test_the_quickest_calls_alone_lower_nothing():
    needs = Needs("mem", [Figure(0, 20)] * 10, [])
    assert [sizing.first_request(needs.of(0, running), 4096) for running in (50, 10)] == [None, 100]


def test_sizes_fall_into_a_few_classes_with_the_largest_first():
    sizes = [random.Random(index).lognormvariate(0, 3) for index in range(1000)]
    classes = sizing.classes(range(1000), sizes)
    assert (len(classes), sizes.index(max(sizes)) in classes[0]) == (8, True)
    assert sorted(index for each in classes for index in each) == list(range(1000))


def test_the_replay_learns_a_made_up_trace(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from benchmarks import replay

    chance = random.Random(0)
    rows = [f"w,t,{chance.uniform(900, 1000)},{chance.uniform(50, 100)}" for _ in range(600)]
    (trace := tmp_path / "trace.csv").write_text("\n".join(["workflow,task_type,peak_mem_mib,runtime_s", *rows]))
    first, second, default, best = (each.used / each.reserved for each in replay.replay(replay.read(trace)).values())
    assert default < first < 0.85 < second < best


@pytest.mark.parametrize(
    ("fields", "most", "defaults"),
    [
        ("MaxTime=UNLIMITED DefaultTime=NONE MaxMemPerNode=UNLIMITED", {"mem": 64000}, {"mem_per_cpu": 500}),
        (
            "MaxTime=02:00:00 DefMemPerNode=900 MaxMemPerNode=2000",
            {"mem": 2000, "time": 7200},
            {"mem": 900, "time": 7200},
        ),
        ("DefaultTime=00:10:00 MaxMemPerCPU=1000", {"mem": 16000}, {"mem_per_cpu": 500, "time": 600}),
    ],
)
def test_a_partition_is_read_with_the_clusters_settings_behind_it(fields, most, defaults):
    nodes, config = "banner\na|8000|8\na|64000|16\nb|512000|64\n", {"DefMemPerCPU": "500"}
    partition = limits.parse_partition(f"PartitionName=a {fields}", nodes, config)
    assert (partition.most, partition.defaults) == (most, defaults)


def test_the_limits_of_a_qos_are_read():
    records = "QOS Records\n\nQOS=normal(1)\n MaxWallPJ= MaxTRESPJ=\nQOS=brief(2)\n MaxWallPJ=30\n MaxTRESPN=mem=4G\n"
    assert qos_limits.most_under(records, ["N/A", "normal"]) == {}
    assert qos_limits.most_under(records, ["N/A", "brief"]) == {"mem": 4096, "time": 1800}


@pytest.mark.parametrize(
    ("before", "after", "fields"),
    [
        ({"mem_per_cpu": 500, "time": 60}, {"mem": 900, "time": 60}, ["MinMemoryNode=900"]),
        ({"qos": "a"}, {"qos": "b", "time": 90}, ["QOS=b", "TimeLimit=00:01:30"]),
        ({"qos": "a"}, {}, None),
        ({}, {"gpus": "1"}, None),
    ],
)
def test_only_some_changes_can_be_made_in_place(before, after, fields):
    assert changes.fields_for(before, after) == fields
