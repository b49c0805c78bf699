"""Attaching after a real process has died, or Slurm has forgotten. The rest is in `tests/model/behaviour`."""

import signal

import pytest
import work
from support import eventually, on_login_node, over_ssh

import slurmfun
from slurmfun import State


@on_login_node
def test_the_jobs_of_a_driver_that_is_killed_in_sbatch_are_found_in_the_queue(place, scripts, stage, wrap):
    # The wrapper's parent is the helper, and the helper's is the driver.
    wrap("sbatch", """$real --hold "$@"; kill -9 $(cut -d' ' -f4 /proc/$PPID/stat); exit""")
    driver = scripts.start(f"cluster.map(work.Stage({str(stage.path)!r}).count, range(2)).result()", place=place)
    assert driver.wait() == -signal.SIGKILL
    run = place.cluster.attach("count").submitted()
    place.slurm("scontrol", "release", ",".join(job.id for job in run.jobs))
    assert (run.result(), stage.counts(2), len(wrap.calls("sbatch"))) == ([0, 1], [1, 1], 1)


def test_attach_works_after_slurm_has_forgotten_the_jobs(own_slurm, scripts, stage):
    slurm = own_slurm("MinJobAge=2")
    fates = f"""
        stage = work.Stage({str(stage.path)!r})
        fate = lambda x: [str, work.die, lambda: work.hog(400, 60), lambda: 1 / 0][stage.hold(x)]()
        slurmfun.map(fate, range(4), name="old", mem="150M", fs_timeout="2s")
    """
    scripts.run(fates)
    stage.open()
    eventually(lambda: not slurm("squeue", "--noheader", "--states=all"), 150)
    [seen] = slurmfun.runs()
    assert [call.state for call in seen.calls] == [State.finished, *[State.failed] * 3]
    run = slurmfun.attach("old")
    fine, killed, too_large, raised = run.result(return_exceptions=True)
    assert (fine, type(killed), type(too_large)) == ("", slurmfun.CrashError, slurmfun.OutOfMemoryError)
    assert type(raised) is ZeroDivisionError
    assert "SIGKILL" in str(killed)
    assert run.jobs[0].wait().state == State.finished


@over_ssh
def test_a_driver_that_gives_up_lets_another_take_over(place):
    run = place.cluster.map(work.fail_on_odd, [1]).wait()
    with pytest.raises(slurmfun.SetupError):
        run.resubmit(python="/no/python").wait()
    eventually(lambda: not (place.workdir / run.id / "lease").exists(), 60)  # It would last for 90 s.
    assert place.new_cluster().attach(run.id).resubmit(fn=abs).result() == [1]
