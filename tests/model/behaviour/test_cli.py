"""What the `slurmfun` command does and says about runs and jobs."""

import csv
import importlib
import io
import re
import sys
from pathlib import Path

import work
from world import eventually


def files_of(directory):
    return {path: path.lstat().st_mtime_ns for path in directory.rglob("*")}


def test_looking_needs_no_user_code_and_changes_nothing(world, cluster, cli, monkeypatch, tmp_path):
    (tmp_path / "fit.py").write_text(
        "class Odd(Exception): pass\n"
        "def fit(x):\n"
        "    print(f'[red]log of {x}\\x1b]0;title\\x07')\n"
        "    if x % 2: raise Odd(f'[/b]odd {x}')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with world.script():
        cluster.map(importlib.import_module("fit").fit, range(4), name="2024", mem="200M").wait().stats()
    del sys.modules["fit"]
    (tmp_path / "fit.py").write_text("raise SystemExit('imported')")
    before = files_of(world.workdir)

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
    assert files_of(world.workdir) == before


def test_only_wait_makes_the_retries_of_a_run_without_a_driver(world, cluster, stage, cli):
    with world.script():
        cluster.map(lambda x: stage.wait(stage.enter()) > 1 or work.die(), [0], retries=1, name="flaky").submitted()
    stage.open()
    assert "Nothing is driving this run" in cli("status", "flaky", "--watch", code=3)
    assert stage.runs(0) == 1
    assert "1 call: 1 finished" in cli("wait", "flaky")
    assert stage.runs(0) == 2


def test_a_wait_that_times_out_leaves_the_jobs_and_cancel_stops_them(world, cluster, slurm, cli):
    with world.script():
        id = cluster.map(abs, range(2), hold=True, name="held").submitted().id
        cluster.attach(id).cancel()
    assert cli("resubmit", "held").startswith(f"{id}: resubmitted 2 calls")
    assert "2 waiting: JobHeldUser" in cli("wait", "held", "--timeout", "10s", code=3)
    assert len(slurm.queued(id)) == 2
    assert cli("cancel", "held") == f"{id}: cancelled 2 calls\n"
    assert slurm.queued(id) == []
    assert cli("cancel", "held") == f"{id}: already ended (cancelled)\n"


def test_cancel_takes_single_calls_and_checks_every_target_first(cluster, stage, cli):
    run = cluster.map(stage.hold, range(3)).submitted()
    assert f"slurmfun cancel {run.id} --call 0" in cli.error("cancel", run.id, 0)
    assert "has no call 3" in cli.error("cancel", run.id, "--call", 1, "--call", 3)
    assert "has no call 3" in cli.error("cancel", run.id, "--call", "0-3")
    for text in ("2-1", "", "-1", "two"):
        assert "rising ranges" in cli.error("cancel", run.id, f"--call={text}")
    assert "exactly one run" in cli.error("cancel", run.id, 60000000, "--call", 1)
    assert "no job 60000000" in cli.error("cancel", run.id, 60000000)
    assert cli("cancel", run.id, "--call", 2) == f"{run.id}: call 2 is cancelled\n"
    eventually(run.calls[2].done)
    stage.open()
    assert [call.state for call in run.wait().calls] == ["finished", "finished", "cancelled"]
    said = cli("cancel", run.id, "--call", "0 - 1, 0")
    assert said == f"{run.id}: call 0 had already finished\n{run.id}: call 1 had already finished\n"


def test_a_repair_is_explained_from_the_error_to_the_log(cluster, stage, cli, caplog):
    def fit(x):
        if stage.enter(x) == 1:
            raise ValueError("All fits have failed. " * 50 + "C must be positive.")

    run = cluster.map(fit, [0], name="CV fits").wait()
    assert re.search(r"All fits .* \.\.\. .*C must be positive\.$", run.rows()[0]["error"])
    assert f"did you mean {run.id}?" in cli.error("status", "cv FITS")
    assert [entry["id"] for entry in cli.json("ls", "--name", "cv-fits*")] == [run.id]
    assert run.resubmit(code="current").result() == [None]
    assert "none of its modules has changed" in caplog.text
    assert "call 0 has since finished" in cli.run("logs", run.id, 0).stderr


def test_a_number_beside_a_run_means_a_job_only_if_that_is_in_the_queue(cluster, slurm, cli):
    ended, live = (slurm.add_foreign_jobs() for _ in range(2))
    slurm("scancel", ended)
    run = cluster.map(abs, range(int(live) + 1), workers=1, hold=True).submitted()
    assert f"--call {ended}" in cli.error("cancel", run.id, live, ended)
    assert (slurm.job(live).state, len(slurm.queued(run.id))) == ("PENDING", 1)
    assert f"job {live}: cancelled" in cli("cancel", run.id, live)


def test_jobs_by_id_and_by_file(slurm, cli, tmp_path):
    slurm.programs["bad.sh"] = lambda: 3
    (tmp_path / "bad.sh").write_text("#!/bin/sh\n")
    good, held = slurm.add_foreign_jobs(seconds=5), slurm.add_foreign_jobs()
    bad = slurm("sbatch", "--parsable", tmp_path / "bad.sh")
    (tmp_path / "job.id").write_text(f"{held}\n")
    assert cli("cancel", "--job-id-file", "job.id") == f"job {held}: cancelled\n"
    assert slurm.job(held).state == "CANCELLED"
    assert cli("wait", good, bad, code=1) == f"job {good}: finished\njob {bad}: failed (FAILED)\n"
    assert cli("cancel", "--job", good) == f"job {good}: already ended (finished)\n"
    assert "Slurm has no job 60000000" in cli.error("cancel", 60000000)


def test_clean_takes_only_old_runs_that_have_ended(world, cluster, stage, cli):
    with world.script():
        cluster.map(abs, [1], name="done").wait().stats()
    live = cluster.map(stage.hold, [1]).submitted()
    assert cli("clean", "--older-than", "30d") == "Deleted 0 runs (0B).\n"
    assert [entry["name"] for entry in cli.json("clean", "--older-than", "0s", "--dry-run")] == ["done"]
    assert "--yes deletes 1 run" in cli.error("clean", "--older-than", "0s", "--json")
    assert "Deleted 1 run" in cli("clean", "--older-than", "0s", "--yes")
    assert [path.name for path in world.workdir.glob("[!.]*")] == [live.id]


def test_resubmit_runs_only_what_failed_with_the_resources_that_it_is_given(world, cluster, stage, cli):
    with world.script():
        cluster.map(lambda x: 1 / (stage.enter() + x - 1), range(2), name="fit").wait()
    assert "resubmitted 1 call" in cli("resubmit", "fit", "--mem", "123M")
    assert [row["mem"] for row in cli.json("stats", "fit")][2:] == [123 << 20]
    assert "2 calls: 2 finished" in cli("wait", "fit")
    assert (cluster.attach("fit").result(), stage.counts(2)) == ([1, 1], [2, 1])
