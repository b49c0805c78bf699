import pytest

from slurmfun._errors import OptionError
from slurmfun._options import from_drmaa, normalize, resources_of, to_flags


def flags_for(specification):
    return " ".join(to_flags(resources_of(normalize(from_drmaa(specification)))))


@pytest.mark.parametrize(
    "specification",
    [
        "",
        "--account=a --acctg-freq=task=5 --comment=c --constraint=fast --contiguous --exclusive",
        "--exclude=n2 --gres=gpu:1 --licenses=matlab:1 --mincpus=2 --no-kill --no-requeue --nodelist=n1",
        "--nodes=1-2 --ntasks=2 --ntasks-per-node=1 --partition=p --qos=q --requeue --reservation=r",
    ],
)
def test_what_sbatch_still_spells_the_same(specification):
    assert flags_for(specification) == specification


@pytest.mark.parametrize(
    ("specification", "flags"),
    [
        ("-A a -Cfast -J j -n 2", "--account=a --constraint=fast --job-name=j --ntasks=2"),
        ("-p p -w n1 -x n2 -s", "--partition=p --nodelist=n1 --exclude=n2 --oversubscribe"),
        ("--job_name=j --share", "--job-name=j --oversubscribe"),
        ("-t 1:30", "--time=01:30:00"),
        ("--time_limit=48:00", "--time=2-00:00:00"),
        ("--time=30", "--time=00:30:00"),
        ("--time=1:02:03", "--time=01:02:03"),
        ("--time=1-2:30", "--time=1-02:30:00"),
        ("--nodes=2=4", "--nodes=2-4"),
        ("-N 2=4", "--nodes=2-4"),
        ("--mem=100 --mem-per-cpu=1G", "--mem-per-cpu=1024M"),
        ("--mem=2000 --mem-per-cpu=1G", "--mem=2000M"),
        ("\r\n  --mail-type=begin,End \r\n\r\n--QOS q\r\n", "--mail-type=BEGIN,END --qos=q"),
    ],
)
def test_the_dialect(specification, flags):
    assert flags_for(specification) == flags


def test_the_result_reads_like_keywords_a_person_would_write():
    assert from_drmaa("-N 2 --mem=500 -t 1:30") == {"nodes": 2, "mem": "500M", "time": "01:30:00"}


@pytest.mark.parametrize(
    ("specification", "message"),
    [
        ("--gpus=1", "--gpus is not supported"),
        ("-c 2", "-c is not supported"),
        ("--partition", "--partition needs a value"),
        ("-A -p main", "-A needs a value"),
        ("--time=soon", "time='soon' is not a duration"),
        ("--mail-type=often", "OFTEN"),
        ("--exclusive --share", "exclude each other"),
        ("main", "'main' where a flag should be"),
    ],
)
def test_a_mistake_is_named(specification, message):
    with pytest.raises(OptionError, match=message):
        from_drmaa(specification)
