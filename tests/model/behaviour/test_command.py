"""How the `slurmfun` command lists, shows and deletes runs, and what it says of a slip."""

import json
import os
import time

import work


def test_more_ways_to_look(cluster, cli, tmp_path):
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


def test_a_slip_is_one_line_and_exit_code_2(cli):
    assert "`slurmfun ls` lists" in cli.error("status", "nothing")
    assert "has no profile 'other'" in cli.error("ls", "--profile", "other")
    assert 'write "16M" for megabytes' in cli.error("resubmit", "nothing", "--mem", 16)
    assert "has no unit" in cli.error("clean", "--older-than", 30)
    assert "name a run or a job id" in cli.error("cancel")
    assert cli.json("ls", "--workdir", "elsewhere") == []


def test_a_run_is_as_old_as_its_last_activity(world, cluster, cli):
    with world.script():
        cluster.map(abs, [1]).wait()
    [manifest], long_ago = world.workdir.glob("*/manifest.json"), time.time() - 40 * 86400
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"created": long_ago}))
    assert cli.json("clean", "--older-than", "30d", "--yes") == []
    for path in manifest.parent.rglob("*"):
        os.utime(path, (long_ago, long_ago), follow_symlinks=False)
    assert len(cli.json("clean", "--older-than", "30d", "--yes")) == 1


def test_ls_filters(world, cluster, cli):
    with world.script():
        for name, x in ("old", 0), ("Fit [a]", 1), ("fit b", 0), ("plot", 1):
            cluster.map(work.fail_on_odd, [x], name=name).wait()
    [manifest] = world.workdir.glob("old-*/manifest.json")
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


def test_rm_deletes_all_that_it_is_given_or_nothing(cluster, stage, cli):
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
