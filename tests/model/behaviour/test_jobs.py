"""Jobs that are not functions."""

import time
from pathlib import Path

import pytest
from world import eventually, this_job

import slurmfun
from slurmfun import State


@pytest.fixture
def script(slurm, tmp_path):
    """Writes a script whose job calls a function, which gives the exit code."""

    def write(program=lambda: 0):
        path = tmp_path / f"job {len(slurm.programs)}.sh"
        path.write_text("#!/bin/bash\n")
        slurm.programs[path.name] = program
        return path

    return write


def test_a_job_is_cancelled_from_its_id_file(world, cluster, script, stage):
    job = world.run_async(cluster.sbatch(script(stage.wait), job_id_file="id").submitted_async())
    Path("id").write_bytes(f" {job.id}\r\n\r\n".encode())
    with world.script():
        cluster.job(Path("id")).cancel()
    assert job.wait().state == State.cancelled


def test_a_job_is_cancelled_while_sbatch_is_still_running(world, cluster, slurm, script, stage):
    async def wait():
        return await job

    slurm.wrap("sbatch", lambda argv, real: stage.wait() or real())
    job = cluster.sbatch(script(lambda: time.sleep(200)))
    eventually(lambda: slurm.calls("sbatch"))
    job.cancel()
    stage.open()
    assert world.run_async(wait()).state == State.cancelled


@pytest.mark.parametrize(
    ("id", "words"),
    [(Path("empty"), "is empty"), (Path("absent"), "No such file"), ("id", "pass a Path"), (2**31, "too large")],
)
def test_what_is_no_id_is_refused(cluster, id, words):
    Path("empty").write_text("\n")
    Path("id").write_text("7\n")
    with pytest.raises(slurmfun.OptionError, match=words):
        cluster.job(id)


def test_a_script_whose_reply_is_lost_is_found(cluster, slurm, script):
    slurm.lose_sbatch_replies()
    assert cluster.sbatch(script(lambda: print("once"))).wait().log() == "once\n"
    assert len(slurm.calls("sbatch")) == 1


def test_wait_for_jobs_can_stop_at_the_first_failure(cluster, slurm, script, stage):
    commands = [script(stage.wait)], [script(lambda: print("broke") or 4)], ["--array=0-3", "--hold", script()]
    ids = [slurm("sbatch", "--parsable", *words) for words in commands]
    with pytest.raises(slurmfun.CrashError, match="exited with code 4") as raised:
        cluster.wait_for_jobs(ids, stop_on_error=True)
    assert (raised.value.job.id, raised.value.log_tail, len(slurm.calls("scancel"))) == (ids[1], "broke\n", 1)
    assert [job.state for job in cluster.wait_for_jobs(ids)] == [State.cancelled, State.failed, State.cancelled]


def test_wait_for_jobs_stops_too_at_a_refusal_or_a_failure_without_a_log(cluster, script, tmp_path):
    (tmp_path / "folder").mkdir()
    for options, error in (({"mem": "1T"}, slurmfun.SubmitError), ({"output": "folder"}, slurmfun.JobError)):
        other = cluster.sbatch(script(), hold=True).submitted()
        with pytest.raises(error):
            cluster.wait_for_jobs([other, cluster.sbatch(script(), **options)], stop_on_error=True)
        assert other.wait().state == State.cancelled


def test_an_array_is_judged_whole_when_slurm_has_forgotten_part_of_it(cluster, slurm, script, stage):
    array = slurm("sbatch", "--parsable", "--array=0-1", script(lambda: stage.wait(0) if this_job().index else 3))
    eventually(lambda: [job.id for job in slurm.jobs()] == [f"{array}_1"])
    stage.open()
    [job] = cluster.wait_for_jobs([array])
    assert (job.state, job.stats.exit_code) == (State.failed, 3)
