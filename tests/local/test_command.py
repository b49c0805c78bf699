"""The real `slurmfun` command, where the place makes no difference."""

import json
import os
import pty
import time
import tomllib

import pytest
import work
from support import ROOT, locally

pytestmark = pytest.mark.slow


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


@locally
def test_a_slip_is_one_line_and_exit_code_2(cli):
    assert "`slurmfun ls` lists" in cli.error("status", "nothing")
    assert "has no profile 'other'" in cli.error("ls", "--profile", "other")
    assert 'write "16M" for megabytes' in cli.error("resubmit", "nothing", "--mem", 16)
    assert "has no unit" in cli.error("clean", "--older-than", 30)
    assert "name a run or a job id" in cli.error("cancel")
    assert cli.json("ls", "--workdir", "elsewhere") == []


@locally
def test_a_million_cancelled_calls_are_one_cause(cli, cluster):
    run = cluster.map(abs, range(1_000_000), workers=1, setup="sleep 200").submitted()
    assert cli("cancel", run.id) == f"{run.id}: cancelled 1,000,000 calls\n"
    assert "  1,000,000 x cancelled (calls 0, 1, 2, 3, 4, ...)" in cli("status", run.id)
    assert run.wait().state == "cancelled"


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


@locally
def test_a_run_is_as_old_as_its_last_activity(cli, place, scripts):
    scripts.run("cluster.map(abs, [1]).wait()", place=place)
    [manifest], long_ago = place.workdir.glob("*/manifest.json"), time.time() - 40 * 86400
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"created": long_ago}))
    assert cli.json("clean", "--older-than", "30d", "--yes") == []
    for path in manifest.parent.rglob("*"):
        os.utime(path, (long_ago, long_ago), follow_symlinks=False)
    assert len(cli.json("clean", "--older-than", "30d", "--yes")) == 1


def test_doctor_misses_slurm_on_a_laptop(shell, without_slurm):
    assert "failed   Slurm: there is no sbatch on PATH" in shell("doctor", code=1)


def test_version(shell):
    assert (
        shell("--version") == f"slurmfun {tomllib.loads((ROOT / 'pyproject.toml').read_text())['project']['version']}\n"
    )


@locally
def test_ls_filters(cli, place, scripts):
    scripts.run(
        "for name, x in ('old', 0), ('Fit [a]', 1), ('fit b', 0), ('plot', 1):\n"
        "    cluster.map(work.fail_on_odd, [x], name=name).wait()",
        place=place,
    )
    [manifest] = place.workdir.glob("old-*/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"created": time.time() - 3 * 86400}))

    def names(*flags):
        return [entry["name"] for entry in cli.json("ls", *flags)]

    assert names("--state", " FAILED,running") == ["Fit [a]", "plot"]
    assert (names("--name", "fit*"), names("--name", "fit [a]")) == (["Fit [a]", "fit b"], ["Fit [a]"])
    assert (names("--older-than", "2d"), names("--newer-than", "2d", "-n", 9)) == (
        ["old"],
        ["Fit [a]", "fit b", "plot"],
    )
    assert (names("--limit", 2), names("--limit", 1, "--state", "finished")) == (["fit b", "plot"], ["fit b"])
    assert "--state takes queued, " in cli.error("ls", "--state", "done")


@locally
def test_rm_deletes_all_that_it_is_given_or_nothing(cli, cluster, stage):
    first, second, other = (cluster.map(abs, [1], name=name).wait() for name in ("twin", "twin", "other"))
    needed = cluster.map(abs, [1]).wait()
    later = cluster.map(stage.hold, needed).submitted()
    refused = {"twin": "2 runs are named", later.id: "under way", needed.id: "needs the results", "x": "no run"}
    for name, words in refused.items():
        assert words in cli.error("rm", "other", name)
    assert cli("rm", first.id, "other", other.id) == f"{first.id}: deleted\n{other.id}: deleted\n"
    assert [entry["id"] for entry in cli.json("ls")] == [second.id, needed.id, later.id]
    stage.open()
    assert later.result() == [1]
