"""What is refused at once, before any job is run."""

import itertools
import threading

import pytest
import work
from support import locally

import slurmfun


@locally
@pytest.mark.parametrize(
    ("start", "error", "words"),
    [
        (lambda c: c.map(abs, [1], memm="1G"), slurmfun.OptionError, "Did you mean 'mem'"),
        (lambda c: c.map(abs, [1], time=30), slurmfun.OptionError, "30m"),
        (lambda c: c.map(max, [1, 2], [1]), ValueError, "unequal lengths"),
        (lambda c: c.map(max, iter([1, 2]), [1]), ValueError, "shorter"),
        (lambda c: c.map(abs), slurmfun.OptionError, "at least one iterable"),
        (lambda c: c.map([1], abs), slurmfun.OptionError, "the function comes first"),
        (lambda c: c.starmap(abs, [1]), slurmfun.OptionError, "tuples of arguments"),
        (lambda c: c.map(pow, [1], exp=2), slurmfun.OptionError, "functools.partial"),
        (
            lambda c: c.map((lambda guard: lambda x: guard)(threading.Lock()), [1]),
            slurmfun.SerializationError,
            "'guard', a lock",
        ),
        (lambda c: c.map([1], [1]), slurmfun.OptionError, "must be a function"),
        (
            lambda c: c.map(max, [1, 2], [1, threading.Lock()]),
            slurmfun.SerializationError,
            "argument 1 of call 1, a lock",
        ),
        (lambda c: c.submit(dict, key=threading.Lock()), slurmfun.SerializationError, "argument 'key' of call 0"),
        (lambda c: c.map(threading.Lock().acquire, [1]), slurmfun.SerializationError, "the function"),
        (lambda c: c.submit(work.square, 1, mem="1G"), slurmfun.OptionError, r"options\(mem="),
        (lambda c: c.map(abs, itertools.count(), workers=2), slurmfun.OptionError, "endless"),
        (lambda c: c.map(max, [1], itertools.repeat(1)), slurmfun.OptionError, "partial"),
        (lambda c: c.map(abs, iter(int, 1)), slurmfun.OptionError, "endless or too long.*100,000 calls; with workers"),
        (lambda c: c.map(abs, range(10**7 + 1), workers=2), slurmfun.OptionError, "10,000,000"),
        (lambda c: c.map(abs, range(10**30), workers=2), slurmfun.OptionError, "10,000,000"),
        (lambda c: c.map(abs, [1], output="x.log"), slurmfun.OptionError, "logs go in the run directory"),
        (lambda c: c.map(abs, [1], per_call=[{}, {}]), slurmfun.OptionError, "2 entries for 1 calls"),
        (lambda c: c.map(abs, [1], per_call=[{"retries": 1}]), slurmfun.OptionError, "call 0: retries is the whole"),
        (lambda c: c.map(abs, [1], if_exists="attach"), slurmfun.OptionError, "without name="),
        (lambda c: c.map(abs, [1], workdir="a\\b"), slurmfun.OptionError, "workdir"),
        (lambda c: c.map(abs, [1], name="a\nb"), slurmfun.OptionError, "name"),
    ],
)
def test_bad_input_is_refused_before_anything_is_stored(place, start, error, words):
    with pytest.raises(error, match=words):
        start(place.cluster)
    assert place.cluster.runs() == []


@locally
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"chunksize": 2}, "without workers="),
        ({"max_continues": 2}, "without checkpoint="),
        ({"nodes": 2}, 'launch="srun".*launch="once"'),
        ({"sbatch": "--ntasks-per-node=4"}, "ntasks_per_node=4"),
        ({"per_call": [{"ntasks": 2}]}, "several tasks"),
        ({"checkpoint": "2m", "time": "1m"}, "shorter lead"),
        ({"checkpoint": "2m", "per_call": [{"time": "2m"}]}, "shorter lead"),
        ({"checkpoint": "2m", "requeue": False}, "checkpoint cannot go with no_requeue"),
        ({"checkpoint": "2m", "signal": "USR2@60"}, "checkpoint cannot go with signal"),
        ({"checkpoint": "2m", "per_call": [{"signal": "USR2@60"}]}, "checkpoint cannot go with signal"),
        ({"idle": 0}, "idle has no meaning without workers="),
        ({"initargs": (1,)}, "initargs has no meaning without initializer="),
        ({"launch": "srun", "workers": 2}, 'launch="srun" cannot go with workers=, since'),
        ({"per_call": [{}], "workers": 2}, "per_call cannot go with workers=, since"),
        ({"cache": True, "keep": False}, "cache cannot go with keep=False, which"),
        ({"dependency": "afterok:1"}, "needs Slurm"),
    ],
)
def test_an_option_that_would_have_no_effect_is_refused(cluster, options, words):
    with pytest.raises(slurmfun.OptionError, match=words):
        cluster.map(abs, [1], **options)


@locally
@pytest.mark.parametrize("options", [{"per_call": [{}]}, {"stop_on_error": True}, {"if_exists": "error"}])
def test_options_that_make_no_sense_are_refused(cluster, options):
    with pytest.raises(slurmfun.OptionError, match=f"cannot have {next(iter(options))}"):
        cluster.executor(**options)


@locally
@pytest.mark.parametrize("options", [{"chunksize": 2}, {"idle": "1m"}, {"if_exists": "attach"}, {"initargs": (1,)}])
def test_an_executor_refuses_an_option_without_the_one_that_it_needs(cluster, options):
    with pytest.raises(slurmfun.OptionError, match=f"{next(iter(options))} has no meaning without"):
        cluster.executor(**options)


@locally
def test_a_data_folder_does_not_go_by_accident(cluster, tmp_path):
    (data := tmp_path / "data").mkdir()
    with open(data / "scan.nii", "wb") as file:
        file.truncate(51 << 20)
    with pytest.raises(slurmfun.OptionError, match=r"50 MiB at .*scan\.nii"):
        cluster.map(abs, [1], ship=[data])
    with pytest.raises(slurmfun.OptionError, match="absent does not exist"):
        cluster.map(abs, [1], ship=["absent"])
