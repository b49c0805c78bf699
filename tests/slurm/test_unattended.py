"""Real follow-up jobs. The model has the decisions about them.

No test here drives a run before it has seen that run end.
"""

import signal

import work
from support import eventually, locally, on_login_node, on_slurm

import slurmfun


def follow_ups(slurm, workdir, states="PD,R,CG"):
    rows = slurm("squeue", "--noheader", f"--states={states}", "--name=slurmfun-follow-up", "--format=%i %o")
    return [row.split()[0] for row in rows.splitlines() if f" {workdir}/" in row]


def let_time_pass(slurm, job):
    slurm("scontrol", "update", f"JobId={job}", "StartTime=now")


def results_once_complete(cluster, slurm, workdir):
    eventually(lambda: not follow_ups(slurm, workdir), 240)
    runs = {run.name: run for run in cluster.runs()}
    assert [run.state for run in runs.values()] == ["finished"] * len(runs)
    assert list(workdir.glob(".follow-ups/*")) == []
    return runs["last"].result()


STAGES = """
    stage = work.Stage({path!r})
    cluster = cluster.options(unattended=True, **{options})
    first = cluster.map(stage.hold, range({calls}))
    second = cluster.map(work.square, first, workers=2)
    last = cluster.map(str, second, name="last")
"""


def stages(stage, calls=2, **options):
    return STAGES.format(path=str(stage.path), calls=calls, options=options)


@on_slurm
def test_three_stages_finish_after_the_script_has_left(place, scripts, stage, cli):
    said = scripts.run(stages(stage), place=place).stderr
    [job] = follow_ups(place.slurm, place.workdir)
    assert said.count(f"goes on unattended, with follow-up job {job}") == 3
    assert f"follow-up job {job} will carry it on" in cli("status", "last")
    assert place.slurm.show(job)["Dependency"].startswith("afterany:")
    stage.open()
    assert results_once_complete(place.cluster, place.slurm, place.workdir) == ["0", "1"]


@on_login_node
def test_it_is_put_off_while_the_driver_lives_and_takes_over_when_that_is_killed(place, scripts, stage):
    hurry = (
        "    from slurmfun._workspace.follow_up import keeper\n    keeper._POSTPONE_EVERY = keeper._CHECK_EVERY = 0.5"
    )
    driver = scripts.start(hurry + stages(stage) + "    last.wait()", place=place)
    eventually(lambda: stage.runs(0) and len(place.cluster.runs()) == 3)
    [job] = follow_ups(place.slurm, place.workdir)
    first = place.slurm.show(job)
    assert (first["JobState"], first["NumCPUs"], first["TimeLimit"]) == ("PENDING", "1", "00:05:00")
    eventually(lambda: place.slurm.show(job)["EligibleTime"] > first["EligibleTime"])
    eventually(lambda: len(list(place.workdir.glob("*/follow-up"))) == 3)
    driver.send_signal(signal.SIGKILL)
    driver.wait()
    stage.open()
    let_time_pass(place.slurm, job)
    assert results_once_complete(place.cluster, place.slurm, place.workdir) == ["0", "1"]


@on_login_node
def test_nodes_without_sbatch_are_reported_by_the_first_job_and_by_doctor(cluster, stage, caplog, cli):
    run = cluster.map(stage.hold, [1], unattended=True, setup="PATH=/nowhere")
    eventually(lambda: "a job found no sbatch on n" in caplog.text)
    assert "unattended= will not work there" in cli("status", run.id)
    stage.open()
    assert run.result() == [1]
    assert cli.json("doctor", "--setup", "PATH=/nowhere")[-1]["result"] == "warning"


@locally
def test_local_processes_say_what_becomes_of_them(cluster, caplog):
    assert cluster.map(work.square, [2], unattended=True).result() == [4]
    assert "unattended= has no effect on local jobs" in caplog.text


def test_a_follow_up_job_heeds_the_sites_prolog_qos_and_rule_on_requeues(own_slurm, scripts, tmp_path):
    """The prolog sets a variable unless it is set, and the follow-up job must not pass its own value on."""
    prolog = tmp_path / "prolog"
    prolog.write_text('#!/bin/sh\ntest -n "$THREADS" || echo "export THREADS=$SLURM_CPUS_PER_TASK"\n')
    prolog.chmod(0o755)
    slurm = own_slurm(f"TaskProlog={prolog}", "JobRequeue=0")
    slurm("sacctmgr", "-i", "modify", "qos", "brief", "set", "MinTRESPerJob=gres/gpu=1")
    code = """
        cluster = slurmfun.Cluster(cpus=4, unattended=True)
        cluster.map(lambda _: os.environ["THREADS"], cluster.map(time.sleep, [2]), name="last")
    """
    scripts.run(code)
    [job] = follow_ups(slurm, workdir := tmp_path / "home/.slurmfun")
    assert slurm.show(job)["Requeue"] == "1"
    assert results_once_complete(slurmfun, slurm, workdir) == ["4"]
    for unattended, limit in (True, "more than 2 minutes"), ({"time": "2m"}, "less than gres/gpu=1"):
        code = f"slurmfun.map(time.sleep, [60], qos='brief', time='1m', gpus=1, unattended={unattended})"
        assert f"the QOS brief starts no job that asks for {limit}" in scripts.run(code).stderr
