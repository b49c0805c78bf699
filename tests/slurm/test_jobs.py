"""Jobs that are not functions, options in other dialects, and asking when a job would start."""

import os
import re
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from support import eventually, locally, on_login_node, on_slurm

import slurmfun
from slurmfun import State


@pytest.fixture
def script(tmp_path):
    def write(text, name="my job.sh"):
        (tmp_path / name).write_bytes(f"#!/bin/bash\n{text}\n".encode("utf-8-sig" if "\r" in text else "utf-8"))
        return tmp_path / name

    return write


@on_slurm
def test_a_script_gets_its_arguments_and_keeps_its_directives(place, script, tmp_path):
    text = "#SBATCH --time=3 --comment=own\r\n#SBATCH -o out-%x-%j.txt\r\n"
    text += "printf '[%s]' \"$@\" $NOTE; echo; srun true; sleep 2"
    job = place.cluster.sbatch(
        script(text), "", "two words", "$(x)", 4, "--mem=1", nodes=2, ntasks=2, partition="short", chdir=tmp_path,
        job_id_file="id", env={"NOTE": "set"},
    )  # fmt: skip
    job_id = job.id
    assert Path("id").read_text() == f"{job_id}\n"
    assert (job.wait().state, job.slurm_state, job.nodes) == (State.finished, "COMPLETED", "n[1-2]")
    assert (
        job.log() == (tmp_path / f"out-my job.sh-{job.id}.txt").read_text() == "[][two words][$(x)][4][--mem=1][set]\n"
    )
    assert (job.stats.exit_code, job.stats.max_rss > 0, job.stats.elapsed >= timedelta(seconds=2)) == (0, True, True)
    shown = place.slurm.show(job.id)
    assert (shown["TimeLimit"], shown["Comment"], shown["Partition"]) == ("00:03:00", "own", "short")


@on_slurm
def test_a_script_that_cannot_be_submitted(cluster, script):
    with pytest.raises(slurmfun.SubmitError, match="Invalid partition"):
        cluster.sbatch(script("true"), partition="nope").wait()
    with pytest.raises(slurmfun.SubmitError, match=r"absent\.sh does not exist"):
        cluster.sbatch("absent.sh").submitted()
    with pytest.raises(slurmfun.OptionError, match="retries is for functions"):
        cluster.sbatch(script("true"), retries=1)


@locally
def test_scripts_and_ids_need_slurm(cluster, script):
    for start in (lambda: cluster.sbatch(script("true")), lambda: cluster.wait_for_jobs([1])):
        with pytest.raises(slurmfun.OptionError, match="needs Slurm"):
            start()


@on_slurm
def test_wait_for_jobs_takes_jobs_tasks_arrays_and_unknown_ids(place, script, tmp_path, caplog):
    def sbatch(*flags):
        return place.slurm("sbatch", "--parsable", f"--chdir={tmp_path}", *flags)

    plain, array = (
        sbatch("--wrap=echo fine"),
        sbatch("--array=0-2", "--wrap=echo task $SLURM_ARRAY_TASK_ID; exit $SLURM_ARRAY_TASK_ID"),
    )
    own = place.cluster.sbatch(script("#SBATCH --array=1-2\ntrue"), chdir=tmp_path)
    carrier = place.cluster.map(abs, [1]).submitted().jobs[0]
    jobs = place.cluster.wait_for_jobs([int(plain), array, f" {array}_0 ", own, carrier, 9_999_999])
    assert [job.state.value for job in jobs] == ["finished", "failed", "finished", "finished", "finished", "unknown"]
    assert [job.log() for job in jobs] == ["fine\n", "task 1\n", "task 0\n", "", "", ""]
    assert (jobs[1].id, jobs[1].stats.exit_code, jobs[5].stats) == (array, 1, slurmfun.JobStats())
    failure = f"job {array}_2 on {place.slurm.show(f'{array}_2')['NodeList']} exited with code 2"
    assert f"{failure}\nIts log is {tmp_path}/slurm-{array}_2.out, which ends:\n  | task 2" in caplog.text
    assert "job 9999999 is unknown" in caplog.text
    raw_id = place.slurm.show(f"{array}_1")["JobId"]
    assert place.cluster.job(raw_id).wait().log() == "task 1\n"


@on_login_node
def test_drmaa_options_reach_slurm(place):
    native = (
        "--time=1:30 -A root -p main --qos=normal -J drmaa --comment=note -C fast --nodes=1=2 -n 2 --mincpus=2 "
        "--ntasks-per-node=2 --mem=300 --mem-per-cpu=100 --licenses=matlab:1 --mail-type=End,fail -w n1 -x n2 "
        "--no-requeue --contiguous"
    )
    run = place.cluster.map(abs, [1], hold=True, launch="once", **slurmfun.from_drmaa(native)).submitted()
    shown = place.slurm.show(run.jobs[0].id)
    expected = {
        "TimeLimit": "01:30:00",
        "Account": "root",
        "Partition": "main",
        "QOS": "normal",
        "JobName": "drmaa",
        "Comment": "note",
        "Features": "fast",
        "NumNodes": "1-2",
        "NumTasks": "2",
        "MinCPUsNode": "2",
        "MinMemoryNode": "300M",
        "Licenses": "matlab:1",
        "MailType": "END,FAIL",
        "ReqNodeList": "n1",
        "ExcNodeList": "n2",
        "Requeue": "0",
        "Contiguous": "1",
    }
    assert {key: shown[key] for key in expected} == expected


def test_drmaa_options_that_need_a_cluster_set_up_for_them(own_slurm, stage):
    slurm = own_slurm("PartitionName=shared Nodes=n[1-2] OverSubscribe=YES")
    slurm("scontrol", "create", "Reservation=r", "StartTime=now+3days", "Duration=60", "Users=root", "Nodes=n1")

    def submit(native, **options):
        return slurmfun.map(stage.hold, [1], **slurmfun.from_drmaa(native), **options).submitted()

    for native, key, value in (
        ("-p shared", "OverSubscribe", "OK"),
        ("-p shared --exclusive", "OverSubscribe", "NO"),
        ("-p shared --share", "OverSubscribe", "YES"),
        ("-p shared -s", "OverSubscribe", "YES"),
        ("--requeue", "Requeue", "1"),
        ("--time_limit=2:00", "TimeLimit", "02:00:00"),
        ("--reservation=r", "Reservation", "r"),
        ("--gres=scratch:2", "TresPerNode", "scratch:2"),
    ):
        shown = slurm.show(submit(native, hold=True).jobs[0].id)[key]
        assert re.sub("^gres[:/]", "", shown) == value  # The prefix depends on the release of Slurm.

    # scontrol shows neither of these, so they are seen by what Slurm does.
    with pytest.raises(slurmfun.SubmitError, match="Invalid accounting frequency"):
        submit("--acctg-freq=task=5")
    run = submit("--nodes=2 --no-kill --no-requeue", launch="once")
    eventually(lambda: stage.runs(0))
    slurm("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=test")
    assert [slurm.show(run.jobs[0].id)[key] for key in ("JobState", "NodeList")] == ["RUNNING", "n1"]


@on_slurm
def test_an_estimate_says_when_and_where_in_any_time_zone(place, monkeypatch):
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    time.tzset()
    try:
        estimate = place.cluster.estimate(partition="urgent", nodes=2, ntasks=4, time="2m")
    finally:
        monkeypatch.undo()
        time.tzset()
    assert (estimate.runnable, estimate.cpus, estimate.nodes, estimate.partition) == (True, 4, "n[1-2]", "urgent")
    assert (estimate.reason, estimate.options["time"], estimate.start.utcoffset()) == (None, "2m", timedelta(hours=9))
    assert abs(estimate.start - datetime.now(UTC)) < timedelta(hours=2)


@on_slurm
def test_an_estimate_says_why_not_and_what_would_fit(cluster):
    cases = [
        ({"mem": "1T"}, "node configuration is not available; the largest node in main has 8000M"),
        ({"cpus": 64}, "the largest node in main has 8 CPUs"),
        (
            {"partition": "nope"},
            "Invalid partition name specified; nope is not a partition with nodes, as these are: main",
        ),
        ({"constraint": "gpu"}, "Invalid feature specification; no node in main has gpu (features there: fast)"),
        ({"nodelist": "n1", "exclude": "n1"}, "n1 is both required and excluded"),
        ({"nodelist": "n7"}, "n7 is not available in main"),
        ({"nodes": 3}, "a job in main can have at most 2 nodes"),
        ({"partition": "short", "time": "1h"}, "the longest time in short is 5m"),
        ({"reservation": "nope"}, "Requested reservation is invalid"),
    ]
    for options, words in cases:
        estimate = cluster.estimate(**options)
        assert (estimate.runnable, estimate.start, estimate.options) == (False, None, options)
        assert words in estimate.reason


def test_estimates_and_preferences_on_a_busy_cluster(own_slurm, stage):
    slurm = own_slurm()

    def cpus():
        return int(os.environ["SLURM_CPUS_ON_NODE"])

    preferring = slurmfun.options(exclusive="prefer", mem="100M")
    assert preferring.submit(cpus).result() == 8
    assert slurm("squeue", "--noheader", "--states=PD") == ""
    busy = [slurmfun.map(stage.wait, [0], nodelist=node, cpus=7, time="30m") for node in ("n1", "n2")]
    eventually(lambda: all(run.state == State.running for run in busy))
    assert preferring.submit(cpus).result() == 1

    alternatives = [{"cpus": 99}, {"cpus": 8}, {"cpus": 8, "partition": "urgent"}]
    later, best = slurmfun.estimate(cpus=8), slurmfun.earliest(alternatives)
    assert later.start > datetime.now(UTC) + timedelta(minutes=20)
    assert (best.options, len(best.preempts), later.preempts) == (alternatives[2], 1, ())
    assert not slurmfun.earliest([{"cpus": 99}, {"mem": "1T"}]).runnable

    [job] = slurmfun.map(abs, [1], cpus=8, poll_interval=0.5).submitted().jobs
    assert eventually(lambda: job.expected_start) > datetime.now(UTC) + timedelta(minutes=20)
    eventually(lambda: job.reason == "Resources")  # The backfill scheduler gives the time, and the main one the reason.
    assert (job.state, busy[0].jobs[0].expected_start) == (State.queued, None)

    slurm("scontrol", "create", "PartitionName=hollow")
    slurm(
        "scontrol",
        "create",
        "reservation",
        "Reservation=theirs",
        "StartTime=now+3days",
        "Duration=1",
        "Accounts=-root",
        "Nodes=n1",
    )
    slurm("scontrol", "update", "NodeName=n2", "State=DRAIN", "Reason=test")
    assert "hollow" in slurmfun.estimate(partition="hollow").reason
    assert "reservation" in slurmfun.estimate(reservation="theirs").reason
    assert "n2 is not available in main" in slurmfun.estimate(nodelist="n2").reason


@on_login_node
def test_a_failure_quotes_the_error_file_or_names_the_missing_folder(cluster, script, tmp_path, caplog):
    split = script("#SBATCH --output=%j.out --error=%j.err\necho begun; echo corrupt >&2; exit 1")
    jobs = [cluster.sbatch(split, chdir=tmp_path), cluster.sbatch(split, chdir=tmp_path, error="absent/job.err")]
    _, nowhere = cluster.wait_for_jobs(jobs)
    assert f"  | begun\nIts error file is {tmp_path}/{jobs[0].id}.err, which ends:\n  | corrupt" in caplog.text
    if not (tmp_path / "absent").exists():  # From 23.02 on, Slurm makes it.
        with pytest.raises(slurmfun.SetupError, match=f"the folder {tmp_path}/absent does not exist"):
            cluster.wait_for_jobs([nowhere], stop_on_error=True)
