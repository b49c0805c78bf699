"""The real `slurmfun` command, in each of the three places."""

import csv
import io
import json
import os
import pty
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import pytest
import work
from support import ROOT, eventually, locally, on_login_node, on_slurm, over_ssh

COMMAND = Path(sys.executable).with_name("slurmfun")
slow = pytest.mark.slow


class Shell:
    def __init__(self):
        self.started = []

    def start(self, *words, stdin=subprocess.DEVNULL):
        pipes = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        environment = os.environ | {"FORCE_COLOR": "1"}
        self.started.append(subprocess.Popen([COMMAND, *map(str, words)], env=environment, text=True, **pipes))
        return self.started[-1]

    def finish(self, process, code=0):
        out, err = process.communicate(timeout=200)
        assert process.returncode == code, out + err
        assert "\x1b" not in out + err
        return subprocess.CompletedProcess(process.args, code, out, err)

    def __call__(self, *words, code=0):
        return self.finish(self.start(*words), code).stdout

    def json(self, *words, code=0):
        return json.loads(self(*words, "--json", code=code))

    def error(self, *words):
        done = self.finish(self.start(*words), 2)
        assert (done.stdout, done.stderr.count("\n")) == ("", 1), done.stderr
        return done.stderr


@pytest.fixture
def shell():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # After `pytest &`, children would ignore Ctrl-C.
    yield (shell := Shell())
    for process in shell.started:
        process.kill()
        process.wait()


@pytest.fixture
def cli(shell, place, home):
    """The command, with a default profile for the place."""
    lines = ['default = "here"', "[profiles.here]", f'workdir = "{place.workdir}"']
    if place.kind == "local":
        lines.append("local = true")
    if place.kind == "ssh":
        lines += [f'host = "{place.slurm.host}"', "[profiles.here.ssh]"]
        lines += [f"{key} = {json.dumps(value or '')}" for key, value in place.slurm.ssh.items()]
    (home / ".config/slurmfun").mkdir(parents=True)
    (home / ".config/slurmfun/config.toml").write_text("\n".join(lines))
    return shell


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
        "      [/b]odd 1",
    ]
    assert cli("logs", "2024", 2) == "[red]log of 2\\x1b]0;title\\x07\n"
    failed = cli("logs", entry["id"], "--failed")
    assert [x for x in range(4) if f"call {x} <==\n[red]log of {x}" in failed] == [1, 3]
    rows = list(csv.DictReader(io.StringIO(cli("stats", "2024", "--csv"))))
    assert [(row["state"], row["mem"]) for row in rows] == [("finished", "209715200"), ("failed", "209715200")] * 2
    assert all(row["started"] for row in rows)
    assert files_of(place.workdir) == before


@slow
@locally
def test_more_ways_to_look(cli, cluster, tmp_path):
    run = cluster.map(work.fail_on_odd, range(2), name="[bold]x\x1b[2J").wait()
    assert cli("ls").endswith("  [bold]x\\x1b[2J\n")
    [failure] = cli.json("status", run.id)["failures"]
    assert (failure["count"], failure["example"], failure["calls"]) == (1, "odd: 1", [1])
    assert cli("logs", run.id, 1, "--tail", 1) == "ValueError: odd: 1\n"
    assert "Slowest calls: " in cli("stats", run.id, "--plot", "jobs.png")
    assert (tmp_path / "jobs.png").read_bytes().startswith(b"\x89PNG")
    assert [row["call"] for row in cli.json("stats", run.id)] == [0, 1]
    assert "has no call 2" in cli.error("logs", run.id, 2)
    assert "No such file" in cli.error("stats", run.id, "--plot", "missing/jobs.png")


@slow
@locally
def test_a_slip_is_one_line_and_exit_code_2(cli):
    assert "`slurmfun ls` lists" in cli.error("status", "nothing")
    assert "has no profile 'other'" in cli.error("ls", "--profile", "other")
    assert 'write "16M" for megabytes' in cli.error("resubmit", "nothing", "--mem", 16)
    assert "has no unit" in cli.error("clean", "--older-than", 30)
    assert "name a run or a job id" in cli.error("cancel")
    assert cli.json("ls", "--workdir", "elsewhere") == []


@slow
@locally
def test_a_million_cancelled_calls_are_one_cause(cli, cluster):
    run = cluster.map(abs, range(1_000_000), workers=1, setup="sleep 200").submitted()
    assert cli("cancel", run.id) == f"{run.id}: cancelled 1,000,000 calls\n"
    assert "  1,000,000 x cancelled (calls 0, 1, 2, 3, 4, ...)" in cli("status", run.id)
    assert run.wait().state == "cancelled"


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
@locally
@pytest.mark.parametrize(("answer", "code", "left"), [(b"\n", 1, 1), (b"y\n", 0, 0)])
def test_clean_asks_on_a_terminal(cli, place, scripts, answer, code, left):
    scripts.run("cluster.map(abs, [1]).wait()", place=place)
    keyboard, terminal = pty.openpty()
    os.write(keyboard, answer)
    assert "Delete 1 run" in cli.finish(cli.start("clean", "--older-than", "0s", stdin=terminal), code).stderr
    os.close(keyboard)
    os.close(terminal)
    assert len(cli.json("ls")) == left


@slow
@locally
def test_a_run_is_as_old_as_its_last_activity(cli, place, scripts):
    scripts.run("cluster.map(abs, [1]).wait()", place=place)
    [manifest], long_ago = place.workdir.glob("*/manifest.json"), time.time() - 40 * 86400
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"created": long_ago}))
    assert cli.json("clean", "--older-than", "30d", "--yes") == []
    for path in manifest.parent.rglob("*"):
        os.utime(path, (long_ago, long_ago), follow_symlinks=False)
    assert len(cli.json("clean", "--older-than", "30d", "--yes")) == 1


@slow
def test_doctor_passes_and_leaves_no_run(cli, place):
    findings = {finding["check"]: finding for finding in cli.json("doctor")}
    slurm_checks = ["Slurm", "accounting", "limits"] if place.slurm else []
    assert list(findings) == ["connection", *slurm_checks, "Python", "test job"]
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
def test_doctor_misses_slurm_on_a_laptop(shell, without_slurm):
    assert "failed   Slurm: there is no sbatch on PATH" in shell("doctor", code=1)


@slow
def test_version(shell):
    assert (
        shell("--version") == f"slurmfun {tomllib.loads((ROOT / 'pyproject.toml').read_text())['project']['version']}\n"
    )
