"""Runs that go on without their driver. No test here drives a run before it has seen that run end."""

import json
import signal

import pytest
import work
from ssh_support import Proxy
from support import eventually, locally, on_login_node, on_slurm

import slurmfun
from slurmfun import OptionError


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
def test_memory_is_retried_and_a_dead_worker_is_replaced(place, scripts, stage):
    code = f"""
        stage = work.Stage({str(stage.path)!r})
        cluster = cluster.options(unattended=True, retries=slurmfun.Retry(1, mem=6))
        first = cluster.map(work.hog, [400], mem="150M")
        second = cluster.map(lambda x: os._exit(1) if stage.enter() == 1 else x, first, workers=1)
        cluster.map(str, second, name="last")
    """
    scripts.run(code, place=place)
    assert results_once_complete(place.cluster, place.slurm, place.workdir) == ["400"]
    assert [len(run.jobs) for run in place.cluster.runs()] == [2, 2, 1]


def test_a_submit_limit_leaves_room_for_the_follow_up(own_slurm, scripts, stage, home):
    slurm = own_slurm()
    scripts.run("    cluster = slurmfun.Cluster()" + stages(stage, calls=9, qos="tight"))
    assert len(slurm("squeue", "--noheader", "--array").splitlines()) == 5
    stage.open()
    assert results_once_complete(slurmfun, slurm, home / ".slurmfun") == [str(x * x) for x in range(9)]
    assert stage.counts(9) == [1] * 9


def test_a_follow_up_makes_way_if_only_one_job_fits(own_slurm, caplog):
    slurm = own_slurm()
    slurm("sbatch", "--qos=tight", "--hold", "--array=0-3", "--wrap=true")
    assert slurmfun.map(abs, [-1], qos="tight", unattended=True).result() == [1]
    assert "that one makes way" in caplog.text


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


@pytest.mark.parametrize("place", ["ssh"], indirect=True)
def test_it_takes_over_when_the_connection_is_cut_for_good(place, scripts, stage, tmp_path):
    slurm, proxy = place.slurm, Proxy(place.slurm.facts["ssh_port"])
    ssh = slurm.ssh | {"port": proxy.port, "known_hosts": None}
    cluster = f"    cluster = slurmfun.Cluster({slurm.host!r}, ssh={ssh}, workdir={str(place.workdir)!r})"
    driver = scripts.start(cluster + stages(stage) + "    last.wait()")
    eventually(lambda: stage.runs(0) and len(list(place.workdir.glob("*/follow-up"))) == 3)
    proxy.stop()
    stage.open()
    let_time_pass(slurm, *follow_ups(slurm, place.workdir))
    assert results_once_complete(place.cluster, slurm, place.workdir) == ["0", "1"]
    assert driver.poll() is None


@on_login_node
@pytest.mark.parametrize("ending", ["result", "cancel", "command"])
def test_none_is_left_after_the_end(place, scripts, stage, cli, ending):
    if ending == "command":
        scripts.run(f"cluster.map(work.Stage({str(stage.path)!r}).hold, [1], unattended=True)", place=place)
    else:
        run = place.cluster.map(stage.hold, [1], unattended=True).submitted()
    eventually(lambda: stage.runs(0))
    assert len(follow_ups(place.slurm, place.workdir)) == 1
    {"result": stage.open, "cancel": lambda: run.cancel(), "command": lambda: cli("cancel", "hold")}[ending]()
    eventually(lambda: not follow_ups(place.slurm, place.workdir) and not list(place.workdir.glob(".follow-ups/*")))
    assert follow_ups(place.slurm, place.workdir, "COMPLETED") == []


@on_login_node
@pytest.mark.parametrize("job_is_recorded", [True, False])
def test_a_process_that_attaches_takes_the_chain_over(place, scripts, stage, job_is_recorded):
    scripts.run(stages(stage), place=place)
    [file], [old] = place.workdir.glob(".follow-ups/*/chain.json"), follow_ups(place.slurm, place.workdir)
    if not job_is_recorded:  # This is what a driver leaves when it is killed just after its sbatch.
        file.write_text(json.dumps(json.loads(file.read_text()) | {"job": ""}))
    last = place.cluster.attach("last")
    eventually(lambda: len(jobs := follow_ups(place.slurm, place.workdir)) == 1 and jobs != [old])
    stage.open()
    assert last.result() == ["0", "1"]
    eventually(lambda: not follow_ups(place.slurm, place.workdir))
    assert follow_ups(place.slurm, place.workdir, "COMPLETED") == []


@on_login_node
def test_a_lost_follow_up_is_replaced_a_few_times(place, stage, caplog):
    run = place.cluster.map(stage.hold, [1], unattended=True).submitted()
    for _ in range(3):
        place.slurm("scancel", *eventually(lambda: follow_ups(place.slurm, place.workdir)))
    eventually(lambda: "after 3 such losses no more are queued" in caplog.text)
    assert caplog.text.count("has ended as CANCELLED, so another takes its place") == 2
    stage.open()
    assert run.result() == [1]


@on_login_node
def test_a_loss_with_no_driver_is_reported_and_does_no_harm(place, scripts, stage, cli, caplog):
    scripts.run(stages(stage), place=place)
    [job] = follow_ups(place.slurm, place.workdir)
    place.slurm("scancel", job)
    assert f"its follow-up job {job} has been lost" in cli("status", "last")
    stage.open()
    assert place.cluster.attach("last").result() == ["0", "1"]
    assert "was not being carried on" in caplog.text


@on_login_node
def test_a_refusal_is_reported_and_does_no_harm(cluster, caplog):
    assert cluster.map(abs, [-1], unattended={"partition": "nowhere"}).result() == [1]
    assert "Slurm refused the follow-up job" in caplog.text


@on_login_node
def test_follow_ups_that_die_are_not_queued_without_end(place, scripts, stage, cli):
    scripts.run(stages(stage), place=place)
    [file], [job] = place.workdir.glob(".follow-ups/*/chain.json"), follow_ups(place.slurm, place.workdir)
    file.write_text(json.dumps(json.loads(file.read_text()) | {"rounds": 8}))
    place.slurm("scontrol", "update", f"JobId={job}", "Dependency=", "StartTime=now")
    eventually(lambda: not follow_ups(place.slurm, place.workdir))
    assert "8 follow-up jobs in a row died or saw no progress" in cli("status", "last")
    place.cluster.attach("hold").cancel()


@on_login_node
def test_a_site_that_forbids_changing_a_job(place, scripts, stage, wrap):
    wrap("scontrol", '[[ $1 = update ]] && { echo "Access/permission denied" >&2; exit 1; }')
    scripts.run(stages(stage), place=place)
    stage.open()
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


@locally
@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("yes", "must be True, False, or Slurm options"),
        ({"partion": "a"}, "'partition'"),
        ({"workers": 2}, "not workers"),
    ],
)
def test_bad_values(cluster, value, words):
    with pytest.raises(OptionError, match=words):
        cluster.map(abs, [1], unattended=value)


@on_login_node
def test_other_options_are_tried_after_a_refusal_and_other_variables_are_warned_of(place, stage, caplog, monkeypatch):
    first = place.cluster.map(stage.hold, [0], unattended={"partition": "nowhere"})
    eventually(lambda: "Slurm refused the follow-up job" in caplog.text)
    monkeypatch.setenv("DATASET", "other")
    second = place.cluster.map(stage.hold, [1], unattended=True)
    eventually(lambda: follow_ups(place.slurm, place.workdir))
    assert f"DATASET changed after run {first.id} was started" in caplog.text
    stage.open()
    assert (first.result(), second.result()) == ([0], [1])
