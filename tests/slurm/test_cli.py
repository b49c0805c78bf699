"""The real `slurmfun` command, in each of the three places."""

import csv
import io
import re
import signal
from pathlib import Path

import pytest
from support import eventually, locally, on_login_node, on_slurm, over_ssh

slow = pytest.mark.slow


def files_of(directory):
    return {path: path.lstat().st_mtime_ns for path in directory.rglob("*")}


@slow
def test_looking_needs_no_user_code_and_changes_nothing(cli, place, scripts, tmp_path):
    (tmp_path / "fit.py").write_text(
        "class Odd(Exception): pass\n"
        "def fit(x):\n"
        "    print(f'[red]log of {x}\\x1b]0;title\\x07')\n"
        "    if x % 2: raise Odd(f'[/b]odd {x}')\n"
    )
    scripts.run("import fit; cluster.map(fit.fit, range(4), name='2024', mem='200M').wait()", place=place)
    (tmp_path / "fit.py").write_text("raise SystemExit('imported')")
    before = files_of(place.workdir)

    [entry] = cli.json("ls")
    assert (entry["name"], entry["state"], entry["calls"], entry["counts"]["failed"]) == ("2024", "failed", 4, 2)
    assert entry["size"] == sum(path.lstat().st_size for path in Path(entry["path"]).rglob("*") if not path.is_dir())
    assert cli("ls").splitlines()[1].split()[:4] == [entry["id"], "failed", "2/4", "2"]
    assert cli("status", "2024").splitlines()[1:] == [
        "4 calls: 2 finished, 2 failed",
        "  2 x Odd at fit.py:4 (calls 1, 3)",
        "      fit(x=1): [/b]odd 1",
        "      fit(x=3)",
    ]
    assert cli("logs", "2024", 2) == "[red]log of 2\\x1b]0;title\\x07\n"
    failed = cli("logs", entry["id"], "--failed")
    assert [x for x in range(4) if f"call {x} <==\n[red]log of {x}" in failed] == [1, 3]
    assert "==> fit(x=1), job " in failed
    rows = list(csv.DictReader(io.StringIO(cli("stats", "2024", "--csv"))))
    assert [(row["state"], row["mem"]) for row in rows] == [("finished", "209715200"), ("failed", "209715200")] * 2
    assert all(row["started"] for row in rows)
    assert files_of(place.workdir) == before


@slow
def test_resubmit_asks_which_code_and_runs_only_what_failed(cli, place, scripts, tmp_path):
    (tmp_path / "fit.py").write_text("def fit(x): return 1 / x")
    scripts.run("import fit; cluster.map(fit.fit, range(2)).wait()", place=place)
    (tmp_path / "fit.py").write_text("def fit(x): return 'mended'")
    assert "fit.py changed after this run was submitted. Say --code current" in cli.error("resubmit", "fit")
    assert "resubmitted 1 call" in cli("resubmit", "fit", "--code", "current", "--mem", "123M")
    assert [row["mem"] for row in cli.json("stats", "fit")][2:] == [123 << 20]
    assert "2 calls: 2 finished" in cli("wait", "fit")
    assert place.cluster.attach("fit").result() == ["mended", 1.0]


@on_login_node
def test_only_wait_makes_the_retries_of_a_run_without_a_driver(cli, place, scripts, stage):
    code = f"""
        stage = work.Stage({str(stage.path)!r})
        cluster.map(lambda x: stage.wait(stage.enter()) > 1 or work.die(), [0], retries=1, name="flaky").submitted()
    """
    scripts.run(code, place=place)
    stage.open()
    assert "Nothing is driving this run" in cli("status", "flaky", "--watch", code=3)
    assert stage.runs(0) == 1
    assert "1 call: 1 finished" in cli("wait", "flaky")
    assert stage.runs(0) == 2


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
def test_ending_a_wait_leaves_the_jobs_and_cancel_stops_them(cli, place, scripts):
    scripts.run("cluster.map(abs, range(2), hold=True, name='held').submitted().cancel()", place=place)
    waiting = cli.start("resubmit", "held", "--wait")
    id = waiting.stdout.readline().partition(":")[0]
    waiting.send_signal(signal.SIGINT)
    cli.finish(waiting, 130)
    assert "2 waiting: JobHeldUser" in cli("wait", "held", "--timeout", "0.1s", code=3)
    assert len(place.slurm.queued(id)) == 2
    assert cli("cancel", "held") == f"{id}: cancelled 2 calls\n"
    assert place.slurm.queued(id) == []
    assert cli("cancel", "held") == f"{id}: already ended (cancelled)\n"


def test_cancel_takes_single_calls_and_checks_every_target_first(cli, place, cluster, stage):
    run = cluster.map(stage.hold, range(3)).submitted()
    assert f"slurmfun cancel {run.id} --call 0" in cli.error("cancel", run.id, 0)
    assert "has no call 3" in cli.error("cancel", run.id, "--call", 1, "--call", 3)
    assert "has no call 3" in cli.error("cancel", run.id, "--call", "0-3")
    for text in ("2-1", "", "-1", "two"):
        assert "rising ranges" in cli.error("cancel", run.id, f"--call={text}")
    assert "exactly one run" in cli.error("cancel", run.id, 60000000, "--call", 1)
    assert ("needs Slurm" if place.kind == "local" else "no job 60000000") in cli.error("cancel", run.id, 60000000)
    assert cli("cancel", run.id, "--call", 2) == f"{run.id}: call 2 is cancelled\n"
    eventually(run.calls[2].done)
    stage.open()
    assert [call.state for call in run.wait().calls] == ["finished", "finished", "cancelled"]
    said = cli("cancel", run.id, "--call", "0 - 1, 0")
    assert said == f"{run.id}: call 0 had already finished\n{run.id}: call 1 had already finished\n"


@locally
def test_a_repair_is_explained_from_the_error_to_the_log(cli, cluster, stage, caplog):
    def fit(x):
        if stage.enter(x) == 1:
            raise ValueError("All fits have failed. " * 50 + "C must be positive.")

    run = cluster.map(fit, [0], name="CV fits").wait()
    assert re.search(r"All fits .* \.\.\. .*C must be positive\.$", run.rows()[0]["error"])
    assert f"did you mean {run.id}?" in cli.error("status", "cv FITS")
    assert [entry["id"] for entry in cli.json("ls", "--name", "cv-fits*")] == [run.id]
    assert run.resubmit(code="current").result() == [None]
    assert "none of its modules has changed" in caplog.text
    assert "call 0 has since finished" in cli.finish(cli.start("logs", run.id, 0)).stderr


@on_slurm
def test_a_number_beside_a_run_means_a_job_only_if_that_is_in_the_queue(cli, place, cluster):
    ended, live = (place.slurm("sbatch", "--parsable", "--hold", "--wrap=true") for _ in range(2))
    place.slurm("scancel", ended)
    run = cluster.map(abs, range(int(live) + 1), workers=1, hold=True).submitted()
    assert f"--call {ended}" in cli.error("cancel", run.id, live, ended)
    assert (place.slurm.show(live)["JobState"], len(place.slurm.queued(run.id))) == ("PENDING", 1)
    assert f"job {live}: cancelled" in cli("cancel", run.id, live)


@on_slurm
def test_jobs_by_id_and_by_file(cli, place, tmp_path):
    good, bad, held = (
        place.slurm("sbatch", "--parsable", *flags)
        for flags in (["--wrap=true"], ["--wrap=exit 3"], ["--hold", "--wrap=true"])
    )
    (tmp_path / "job.id").write_text(f"{held}\n")
    assert cli("cancel", "--job-id-file", "job.id") == f"job {held}: cancelled\n"
    assert place.slurm.show(held)["JobState"] == "CANCELLED"
    assert cli("wait", good, bad, code=1) == f"job {good}: finished\njob {bad}: failed (FAILED)\n"
    assert cli("cancel", "--job", good) == f"job {good}: already ended (finished)\n"
    assert "Slurm has no job 60000000" in cli.error("cancel", 60000000)


@on_slurm
def test_estimate(cli):
    answer = cli.json("estimate", "--cpus", 2, "--partition", "short", "--time", "1m")
    assert (answer["runnable"], answer["cpus"], answer["partition"]) == (True, 2, "short")
    assert "the largest node in main has 8000M" in cli("estimate", "--mem", "1T", code=1)


@slow
def test_clean_takes_only_old_runs_that_have_ended(cli, place, cluster, scripts, stage):
    scripts.run("cluster.map(abs, [1], name='done').wait().stats()", place=place)
    live = cluster.map(stage.hold, [1]).submitted()
    assert cli("clean", "--older-than", "30d") == "Deleted 0 runs (0B).\n"
    assert [entry["name"] for entry in cli.json("clean", "--older-than", "0s", "--dry-run")] == ["done"]
    assert "--yes deletes 1 run" in cli.error("clean", "--older-than", "0s", "--json")
    assert "Deleted 1 run" in cli("clean", "--older-than", "0s", "--yes")
    assert [path.name for path in place.workdir.glob("[!.]*")] == [live.id]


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
