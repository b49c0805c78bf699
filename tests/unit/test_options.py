import json
import shlex
from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from slurmfun._errors import OptionError
from slurmfun._format.settings import Environment, Policy
from slurmfun._options import (
    OWN_OPTIONS,
    Options,
    Retry,
    count_gpus,
    format_duration,
    format_size,
    merge,
    normalize,
    parse_duration,
    parse_size,
    parse_slurm_time,
    resources_of,
    rules,
    to_flags,
)
from slurmfun._options.keywords import RULES
from slurmfun._submit import settings


def layer(**options):
    return normalize(options)


@pytest.mark.parametrize(
    ("seconds", "spellings"),
    [
        (5400, ["1h30m", " 1H 30M\r\n", "1.5h", "90 minutes", "01:30:00", "0-1:30", timedelta(minutes=90)]),
        (129600, ["1-12", "1-12:00", "1-12:00:00", "36:00:00", "1d12h"]),
        (3960, ["1.1h"]),
        (1, ["0.2s"]),
        (0, [0, "0", "0:00", "UNLIMITED", "infinite", "-1"]),
    ],
)
def test_times(seconds, spellings):
    assert [layer(time=each) for each in spellings] == [{"time": seconds}] * len(spellings)


@pytest.mark.parametrize(
    ("mib", "spellings"),
    [(4096, ["4G", "4gb", " 4 GiB ", "4Gi", "4096M"]), (1536, ["1.5G"]), (1, ["1K"]), (0, [0, "0", "0G"])],
)
def test_sizes(mib, spellings):
    assert [layer(mem=each) for each in spellings] == [{"mem": mib}] * len(spellings)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("30", 1800), ("1:30", 90), ("1:02:03", 3723), ("2-1", 176400), ("UNLIMITED", None), ("", None)],
)
def test_slurms_own_times(text, seconds):
    assert parse_slurm_time(text) == seconds


def test_formats():
    durations = {0: "0s", 0.3: "0.3s", 45: "45s", 59.7: "1m", 3599.7: "1h", 5400: "1h30m", 183600: "2d3h"}
    sizes = {0: "0B", 512 << 10: "512K", 500 << 20: "500M", 1.2 * 2**30: "1.2G", 2**30 - 1: "1G"}
    assert {seconds: format_duration(seconds) for seconds in durations} == durations
    assert {n_bytes: format_size(n_bytes) for n_bytes in sizes} == sizes


@hypothesis_settings(derandomize=True)
@given(st.floats(0, 1e9))
def test_a_formatted_duration_parses_back(seconds):
    assert parse_duration(format_duration(seconds), "time") == pytest.approx(seconds, rel=0.05, abs=1e-6)


@hypothesis_settings(derandomize=True)
@given(st.integers(0, 2**60))
def test_a_formatted_size_parses_back(n_bytes):
    assert parse_size(format_size(n_bytes), "mem") == pytest.approx(n_bytes / 2**20, rel=0.06, abs=1.1)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"cpus": "4"}, {"cpus_per_task": 4}),
        ({"cpus": None}, {"cpus_per_task": None}),
        ({"nodes": "2 - 4", "gpus": "2"}, {"nodes": "2-4", "gpus": 2}),
        ({"nodes": "2", "gpus": "a100:2"}, {"nodes": 2, "gpus": "a100:2"}),
        ({"partition": ["a", "b"], "exclude": "n1, n2 "}, {"partition": "a,b", "exclude": "n1,n2"}),
        ({"chdir": Path("/a b"), "comment": " a, b"}, {"chdir": "/a b", "comment": " a, b"}),
        ({"hold": True, "exclusive": False, "nice": 0}, {"hold": True, "exclusive": None, "nice": "0"}),
        ({"exclusive": "Prefer", "requeue": False}, {"exclusive": "prefer", "no_requeue": True}),
        ({"kill_on_invalid_dep": False, "tmp": "1G"}, {"kill_on_invalid_dep": "no", "tmp": "1024M"}),
        ({"launch": " SRUN", "keep": False}, {"launch": "srun", "keep": False}),
        ({"checkpoint": "2m", "poll_interval": 0.5}, {"checkpoint": 120, "poll_interval": 0.5}),
        ({"fs_timeout": "2m", "poll_interval": "1m"}, {"fs_timeout": 120.0, "poll_interval": 60.0}),
        ({"python": "apptainer exec ~/x.sif python\n"}, {"python": "apptainer exec ~/x.sif python"}),
        ({"python": Path("~/my env/python")}, {"python": "~/'my env/python'"}),
        ({"python": ["env", "A=$b", "python"]}, {"python": "env 'A=$b' python"}),
        ({"setup": "\r\na\r\nb\r\n"}, {"setup": "a\nb"}),
        ({"setup": ["a\r\n", "b"]}, {"setup": "a\nb"}),
        ({"env": {"N": 1, "P": Path("/p")}}, {"env": {"N": "1", "P": "/p"}}),
        ({"ship": True}, {"ship": []}),
        ({"ship": False}, {"ship": False}),
        ({"ship": [Path("lib"), json]}, {"ship": ["lib", "json"]}),
        ({"per_call": [{"mem": "1G"}]}, {"per_call": [{"mem": "1G"}]}),
    ],
)
def test_canonical_values(options, expected):
    assert json.loads(json.dumps(normalize(options))) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": 30}, '"30m" for minutes or "30s" for seconds'),
        ({"time": "1:30"}, '"1h30m" for hours.*"1m30s" for minutes'),
        ({"time": "1h30"}, "not a duration"),
        ({"time": timedelta(seconds=-1)}, "negative"),
        ({"mem": "16"}, '"16M" for megabytes or "16G" for gigabytes'),
        ({"mem": "1,5G"}, "not a size"),
        ({"mem": False}, "not a size"),
        ({"fs_timeout": 30}, "fs_timeout=30 has no unit"),
        ({"checkpoint": "19h"}, "65535"),
        ({"poll_interval": float("nan")}, "above zero"),
        ({"partiton": "a"}, "Did you mean 'partition'"),
        ({"memory": "1G"}, "Did you mean 'mem'"),
        ({"zzz": 1}, "functools.partial"),
        ({"array": "0-3"}, "max_running"),
        ({"test_only": True}, "estimate"),
        ({"gres": "help"}, "submit nothing"),
        ({"cpus": 1, "cpus_per_task": 2}, "one option"),
        ({"mem": "1G", "mem_per_cpu": "1G"}, "mem and mem_per_cpu exclude"),
        ({"workers": 0}, "1 or more"),
        ({"cpus": True}, "whole number"),
        ({"nodes": "4-2"}, "range"),
        ({"nodes": "n1"}, "nodelist"),
        ({"hold": "no"}, "True or False"),
        ({"exclusive": "yes"}, "one of"),
        ({"mail_type": "end,fial"}, "FIAL"),
        ({"comment": "a\0"}, "comment contains a NUL"),
        ({"env": {"A": "\0"}}, "NUL"),
        ({"env": {"A B": "1"}}, "'A B'"),
        ({"name": " "}, "name is blank"),
        ({"job_name": "a\nb"}, "job_name.*newline"),
        ({"workdir": "a\\b"}, "workdir.*backslash"),
        ({"per_call": {"mem": "1G"}}, "one dict"),
        ({"retries": 1.5}, "Retry"),
        ({"sbatch": "--array=0-3"}, "--array cannot be used"),
        ({"sbatch": "--arr 0-3"}, "--arr cannot be used"),
        ({"sbatch": "-HW"}, "-W cannot be used"),
        ({"sbatch": "--cpus=2"}, "--cpus-per-gpu, --cpus-per-task"),
        ({"sbatch": "--share"}, "--oversubscribe"),
        ({"sbatch": "-p --mem=1G"}, "-p needs a value"),
        ({"sbatch": "-p=gpu"}, "no '='"),
        ({"sbatch": "-Z"}, "no flag -Z"),
        ({"sbatch": "--hold=yes"}, "takes no value"),
        ({"sbatch": "--comment='a"}, "no closing quotation"),
        ({"sbatch": "#SBATCH --x11\nmodule load python"}, "'module'.*setup"),
        ({"sbatch": "#sbatch --mem=1G"}, "capitals"),
        ({"sbatch": {"mem": "1G"}}, "string or a list"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(OptionError, match=message):
        normalize(options)


@hypothesis_settings(derandomize=True)
@given(
    st.sampled_from(sorted(Options.__annotations__.keys() - {"initargs"})),  # Those are pickled.
    st.recursive(st.text() | st.text("-=#'\\ 01:ahmpG\n") | st.integers() | st.floats() | st.booleans(), st.lists),
)
def test_any_value_is_made_storable_or_refused(keyword, value):
    try:
        result = normalize({keyword: value})
    except OptionError:
        return
    assert json.loads(json.dumps(result, allow_nan=False)) == result


@pytest.mark.parametrize(
    "flags",
    [
        "--partition=gpu --mem=4G --time=1:30 --comment='a b' --hold",
        'sbatch -pgpu --mem 4096 \\\n  -Ht 1:30 --comment "a b"  # it\'s fine',
        "--part gpu --MEM=1G --mem=4g --time=90s --comment=a\\ b -H",
        ["-p", "gpu", "--mem 4G", "#SBATCH -t 1:30", "", "--comment=a b", "-H"],
        "\ufeff#!/bin/sh\r\n\r\n  #SBATCH -p gpu # Bob's\r\n##SBATCH -N 9\r\n# SBATCH -N 8\r\n"
        "#SBATCH\t--mem=4G#why\r\n#SBATCH -t 1:30 -H\r\n#SBATCH --comment='a b'\r\n",
    ],
)
def test_flags_as_people_paste_them(flags):
    assert layer(sbatch=flags) == layer(partition="gpu", mem="4G", time="90s", comment="a b", hold=True)


def test_flags_mean_what_they_mean_to_sbatch():
    assert layer(sbatch="-t 30 --tmp=16 --comment=a#b") == {"time": 1800, "tmp": "16M", "comment": "a#b"}
    assert layer(sbatch="--mail-type=begin --mail-type=end") == {"mail_type": "BEGIN,END"}
    assert layer(sbatch="--requeue --no-requeue -t -1") == {"no_requeue": True, "time": 0}


def test_keywords_win_over_flags():
    options = layer(sbatch="--mem-per-cpu=1G -c 2 -p a -H", mem="2G", cpus=4, hold=False)
    assert merge(options) == {"mem": 2048, "cpus_per_task": 4, "partition": "a"}


def test_a_sites_own_flags_pass_through_and_never_become_ours():
    options = layer(sbatch="--x11 --gpu-mode shared --my_Flag=1 --python=3.9")
    assert not options.keys() & OWN_OPTIONS
    assert to_flags(resources_of(options)) == ["--x11", "--gpu-mode=shared", "--my_Flag=1", "--python=3.9"]


def test_help_explains_each_of_our_own_options():
    assert {line.split()[0] for line in Options.__doc__.split("own:")[1].strip().splitlines()} == OWN_OPTIONS


def test_merge():
    base = layer(mem="1G", exclusive=True, requeue=False, qos="a", env={"A": "1", "B": "1"})
    top = layer(mem_per_cpu="2G", oversubscribe=True, requeue=None, qos=None, env={"B": "2"})
    assert merge(base, top) == {"mem_per_cpu": 2048, "oversubscribe": True, "env": {"A": "1", "B": "2"}}
    assert merge(base, layer(mem_per_cpu=None))["mem"] == 1024
    assert base["env"] == {"A": "1", "B": "1"}


def test_flags_are_exact_and_read_back():
    options = layer(mem="4G", time="1d1s", time_min=0, cpus=1, hold=True, comment="-a 'b'", workers=3, qos=None)
    flags = to_flags(resources_of(options))
    assert flags == shlex.split(
        "--mem=4096M --time=1-00:00:01 --time-min=0 --cpus-per-task=1 --hold \"--comment=-a 'b'\""
    )
    assert layer(sbatch=flags) == resources_of(options)
    assert to_flags({"exclusive": "prefer"}) == []


def test_retry_policy():
    retry = Retry(2, mem=2, max_mem="1G", max_time="1h", on=iter([OSError, json.JSONDecodeError]))
    assert layer(retries=retry)["retries"] == {
        "times": 2,
        "mem": 2.0,
        "time": 1.0,
        "max_mem": 1024,
        "max_time": 3600,
        "on": ["builtins.OSError", "json.decoder.JSONDecodeError"],
    }
    assert layer(retries=3)["retries"] == Retry(3).policy()
    assert Retry(1, on=OSError) == Retry(1, on=[OSError])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"times": -1}, "0 or more"),
        ({"mem": "8G"}, "max_mem"),
        ({"time": 0.5}, "at least 1"),
        ({"max_mem": 8}, "no unit"),
        ({"on": "OSError"}, "not 'OSError'"),
        ({"on": KeyboardInterrupt}, "subclasses of Exception"),
    ],
)
def test_a_wrong_retry_is_refused_at_once(fields, message):
    with pytest.raises(OptionError, match=message):
        Retry(**{"times": 1, **fields})


@pytest.mark.parametrize(
    ("options", "gpus"),
    [
        ({"gres": "scratch:2", "gpus": 0}, 0),
        ({"gpus": ["a100:2", "v100:1"]}, 3),
        ({"gres": "gpu,gpumem:8"}, 1),
        ({"gres": "gpu:a100:2", "nodes": "3-4"}, 6),
        ({"gpus_per_task": 2, "nodes": 2, "ntasks_per_node": 4}, 16),
    ],
)
def test_gpus_are_counted_however_they_are_asked_for(options, gpus):
    assert count_gpus(resources_of(layer(**options))) == gpus


def test_the_rules_name_real_options_and_every_field_of_the_stored_settings():
    named = {other for each in RULES.values() for other in (each.needs, *each.excludes) if other}
    assert named <= Options.__annotations__.keys()
    assert set(rules.stored_in("Policy")) == vars(Policy()).keys()
    assert {"cwd", "inherited", "asked", *rules.stored_in("Environment")} == vars(Environment("", "")).keys()


def test_unsetting_an_option_unsets_those_that_need_it():
    stored = Policy(workers=2, chunksize=5, idle=0, max_running=3)
    _, policy = settings.override(Environment("", ""), stored, {"workers": None}, remote=False)
    assert policy == Policy(max_running=3)
