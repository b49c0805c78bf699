"""What handles do where it takes local jobs, another process, or Slurm's own dependencies."""

import sys

import pytest
import work
from support import eventually, locally, on_login_node

import slurmfun


@on_login_node
def test_a_resubmission_never_goes_to_an_unexpected_scheduler_in_silence(place, wrap, caplog):
    local = slurmfun.Cluster.local(workdir=place.workdir)
    place.cluster.map(work.fail_on_odd, [1], name="slurm").wait()
    local.map(work.fail_on_odd, [1], name="local").wait()
    wrap("sbatch")
    for run in (local.attach("slurm"), local.runs()[0]):
        with pytest.raises(slurmfun.OptionError, match="started on Slurm"):
            run.resubmit(fn=abs)
    assert place.cluster.attach("local").resubmit(fn=abs).result() == [1]
    assert ("started in local processes" in caplog.text, wrap.calls("sbatch")) == (True, [])


def test_each_call_waits_for_its_own_task_of_an_aftercorr_dependency(own_slurm, stage, slurm):
    slurm = own_slurm()
    before = slurm("sbatch", "--parsable", "--hold", "--array=0-7", "--output=/dev/null", "--wrap=true")
    run = slurmfun.map(stage.count, range(8), qos="tight", dependency=f"aftercorr:{before}", poll_interval=0.5)
    slurm("scontrol", "release", f"{before}_[0-2,6]")
    assert [run.calls[index].result() for index in (0, 1, 2, 6)] == [0, 1, 2, 6]
    eventually(lambda: [job.reason for job in run.jobs].count("Dependency") == 4)
    assert (stage.counts(8), len({job.id.partition("_")[0] for job in run.jobs}) > 1) == (
        [1, 1, 1, 0, 0, 0, 1, 0],
        True,
    )
    slurm("scontrol", "release", f"{before}_[3-5,7]")
    assert run.result() == list(range(8))


@on_login_node
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_of_multiprocessing_sends_its_work_before_it_ends(place, scripts, method):
    code = f"""
        import multiprocessing
        def start():
            cluster.map(abs, [-7], name="mapped")
            cluster.executor().submit(abs, -8).add_done_callback(lambda future: print(future.result()))
        if __name__ == "__main__":
            (child := multiprocessing.get_context({method!r}).Process(target=start)).start()
            child.join()
    """
    assert scripts.run(code, place=place).stdout == "8\n"
    [run] = place.cluster.runs()
    assert (run.name, len(run.jobs), run.result()) == ("mapped", 1, [7])


@locally
def test_per_call_may_be_any_sequence_and_the_interpreters_path_may_hold_an_equals_sign(cluster, tmp_path):
    (tmp_path / "v=1").symlink_to(sys.prefix)
    python = tmp_path / "v=1/bin/python"
    assert (
        cluster.map(lambda x: sys.executable, [0, 1], per_call=({"mem": "200M"}, {}), python=python).result()
        == [str(python)] * 2
    )
    with_variable = cluster.options(python=f"GREETING='a b' {python} -B")
    assert with_variable.submit(lambda: __import__("os").environ["GREETING"]).result() == "a b"
