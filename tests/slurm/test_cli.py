"""The real `slurmfun` command, in each of the three places."""

import signal

import pytest
from support import eventually, locally, on_slurm, over_ssh

slow = pytest.mark.slow


@locally
def test_resubmit_asks_which_code(cli, place, scripts, tmp_path):
    (tmp_path / "fit.py").write_text("def fit(x): return 1 / x")
    scripts.run("import fit; cluster.map(fit.fit, range(2)).wait()", place=place)
    (tmp_path / "fit.py").write_text("def fit(x): return 'mended'")
    assert "fit.py changed after this run was submitted. Say --code current" in cli.error("resubmit", "fit")
    assert "2 calls: 2 finished" in cli("resubmit", "fit", "--code", "current", "--wait")
    assert place.cluster.attach("fit").result() == ["mended", 1.0]


@locally
def test_resubmit_warns_of_a_changed_module_in_the_words_of_the_command(cli, place, scripts, tmp_path):
    (tmp_path / "nets.py").write_text("SIZE = 1")
    scripts.run("cluster.map(int, ['nets.SIZE'], name='named').wait()", place=place)
    (tmp_path / "nets.py").write_text("SIZE = 2")
    assert "--code original would keep it" in cli.finish(cli.start("resubmit", "named", "--wait"), 1).stderr


@slow
def test_watch_and_follow_end_with_the_run(cli, cluster, stage):
    run = cluster.map(lambda x: (print("before"), stage.hold(x), print("after"), 1 / x), [0])
    eventually(lambda: stage.runs(0))
    watch, follow = cli.start("status", run.id, "--watch"), cli.start("logs", run.id, 0, "--follow")
    assert (watch.stdout.readline(), follow.stdout.readline()) == (f"{run.id}: running\n", "before\n")
    stage.open()
    assert "1 x ZeroDivisionError" in cli.finish(watch, 1).stdout
    assert cli.finish(follow).stdout.startswith("after\nTraceback")


@on_slurm
def test_ending_a_wait_leaves_the_jobs_and_cancel_stops_them(cli, place):
    place.cluster.map(abs, range(2), hold=True, name="held").submitted().cancel()
    place.cluster.attach("held").wait().stats()
    waiting = cli.start("resubmit", "held", "--wait")
    id = waiting.stdout.readline().partition(":")[0]
    waiting.send_signal(signal.SIGINT)
    cli.finish(waiting, 130)
    assert len(place.slurm.queued(id)) == 2
    assert cli("cancel", "held") == f"{id}: cancelled 2 calls\n"
    assert place.slurm.queued(id) == []


@on_slurm
def test_estimate(cli):
    answer = cli.json("estimate", "--cpus", 2, "--partition", "short", "--time", "1m")
    assert (answer["runnable"], answer["cpus"], answer["partition"]) == (True, 2, "short")
    assert "the largest node in main has 8000M" in cli("estimate", "--mem", "1T", code=1)


@slow
def test_doctor_passes_and_leaves_no_run(cli, place):
    findings = {finding["check"]: finding for finding in cli.json("doctor")}
    slurm_checks = ["Slurm", "accounting", "limits"] if place.slurm else []
    assert list(findings) == [
        "connection",
        *slurm_checks,
        "work directory",
        "Python",
        "packages",
        "test job",
        *["unattended runs"] * bool(place.slurm),
    ]
    assert {finding["result"] for finding in findings.values()} == {"ok"}
    assert not place.slurm or findings["limits"]["detail"] == "1,001 tasks in an array"
    assert list(place.workdir.glob("[!.]*")) == []


@over_ssh
def test_doctor_says_what_to_do(cli, place):
    far = ["--host", place.slurm.host, "--profile", "here"]
    assert "Give --python or --setup" in cli("doctor", *far, "--python", "/no/python", code=1)
    assert "the --partition, --account or --qos" in cli("doctor", "--partition", "nowhere", code=1)
    assert "a longer --timeout" in cli("doctor", "--sbatch=--hold", "--timeout", "1s", code=1)
    assert list(place.workdir.glob("[!.]*")) == []


@slow
def test_a_run_is_listed_and_cleaned(cli, place):
    run = place.cluster.map(abs, [1]).wait()
    run.stats()
    assert [(entry["id"], entry["state"]) for entry in cli.json("ls")] == [(run.id, "finished")]
    assert "Deleted 1 run" in cli("clean", "--older-than", "0s", "--yes")
    assert list(place.workdir.glob("[!.]*")) == []


@on_slurm
def test_a_job_that_belongs_to_no_run_is_cancelled_by_its_id(cli, place):
    held = place.slurm("sbatch", "--parsable", "--hold", "--wrap=true")
    assert cli("cancel", held) == f"job {held}: cancelled\n"
    assert place.slurm.show(held)["JobState"] == "CANCELLED"
