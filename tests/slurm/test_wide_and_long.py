"""Calls on several ranks, and calls that save their state and go on."""

import os
import socket
import time

import pytest
import work
from support import eventually, locally, on_login_node, on_slurm

import slurmfun
from slurmfun import Continue, State, current

TWO_NODES = {"nodes": 2, "ntasks_per_node": 2, "launch": "srun", "mem": "200M"}


@on_slurm
def test_every_rank_runs_and_they_can_meet(cluster):
    def meet(x):
        rank, local, size, port = (
            int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT")
        )
        master = socket.gethostbyname(os.environ["MASTER_ADDR"]), port
        if rank == 0:
            with socket.create_server(master) as server:
                return x + sum(server.accept()[0].recv(1)[0] for _ in range(size - 1))
        while (link := socket.socket()).connect_ex(master):
            time.sleep(0.05)
        link.sendall(bytes([rank]))
        return os.environ["SLURMD_NODENAME"], local, current().rank, current().size

    call = cluster.options(**TWO_NODES).submit(meet, 100)
    assert call.result() == 106
    assert call.by_rank() == [106, ("n1", 1, 1, 4), ("n2", 0, 2, 4), ("n2", 1, 3, 4)]
    assert (call.job.wait().state, call.job.nodes) == (State.finished, "n[1-2]")


@on_login_node
def test_launch_once_runs_the_call_once(cluster, stage):
    call = cluster.options(**TWO_NODES | {"launch": "once"}).submit(lambda: (stage.enter(), os.environ["SLURM_NTASKS"]))
    assert call.by_rank() == [(1, "4")]


@on_slurm
@pytest.mark.parametrize("failure", [ZeroDivisionError, slurmfun.CrashError, slurmfun.OutOfMemoryError])
def test_one_failed_rank_stops_the_others_and_is_what_is_raised(cluster, stage, failure):
    def step():
        rank = current().rank
        if current().attempt > 1 or rank == 0:
            return rank
        if rank != 2:
            stage.enter("waiting")
            try:
                return stage.wait()
            finally:
                stage.enter("was not stopped")
        while stage.runs("waiting") < 2:
            time.sleep(0.05)
        if failure is slurmfun.OutOfMemoryError:
            return work.hog(500, 60)
        return 1 / 0 if failure is ZeroDivisionError else work.die()

    call = cluster.options(**TWO_NODES).submit(step)
    assert type(call.exception()) is failure
    assert call.job.wait().state == State.failed
    assert (stage.runs("waiting"), stage.runs("was not stopped")) == (2, 0)
    assert call.run.resubmit().calls[0].by_rank() == [0, 1, 2, 3]


def counting_to(target, stage):
    """A call that gets one step further in each attempt."""

    def count(x):
        saved = current().dir / f"rank-{current().rank}"
        reached = int(saved.read_text()) + 1 if saved.exists() else 1
        stage.enter(f"rank-{current().rank}")
        saved.write_text(str(reached))
        if reached < target:
            raise Continue
        return reached, current().attempt

    return count


@locally
def test_continue_runs_a_local_call_again_up_to_max_continues(cluster, stage):
    options = {"checkpoint": "10s", "time": "5m", "max_continues": 1}
    fits, endless = (cluster.map(counting_to(target, stage), [0], **options) for target in (2, 9))
    assert fits.result() == [(2, 2)]
    with pytest.raises(slurmfun.TimeLimitError, match="max_continues=1"):
        endless.result()
    assert stage.runs("rank-0") == 4


@on_login_node
def test_the_warning_comes_and_the_call_goes_on_with_no_driver(place, scripts, stage):
    code = f"""
        stage = work.Stage({str(stage.path)!r})
        def train(x):
            now = slurmfun.current()
            if (now.dir / "state").exists():
                return stage.enter("resumed") and (now.dir / "state").read_text()
            while not now.stopping:
                time.sleep(0.1)
            (now.dir / "state").write_text("saved")
            raise slurmfun.Continue
        cluster.map(train, [0], time="2m", checkpoint="110s")
    """
    scripts.run(code, place=place)
    eventually(lambda: stage.runs("resumed"), 150)
    run = place.cluster.attach("train")
    assert (run.result(), len(run.jobs)) == (["saved"], 1)


@on_login_node
def test_continue_on_one_rank_waits_for_the_others_to_save(cluster, stage):
    def step():
        now = current()
        if now.attempt > 1:
            return (now.dir / str(now.rank)).exists()
        while now.rank and not now.stopping:
            time.sleep(0.05)
        time.sleep(now.rank / 2)
        (now.dir / str(now.rank)).touch()
        raise Continue

    assert cluster.options(**TWO_NODES, checkpoint="10s", time="5m").submit(step).by_rank() == [True] * 4


@on_login_node
def test_the_driver_continues_a_call_where_jobs_cannot_requeue(cluster, stage, wrap):
    wrap("scontrol", '[ "$1" = requeue ] && exit 1')
    run = cluster.map(counting_to(2, stage), [0], checkpoint="10s")
    assert (run.result(), len(run.jobs)) == ([(2, 2)], 2)


@on_login_node
def test_a_cancelled_checkpointing_job_stays_cancelled(place, stage):
    def step():
        stage.enter()
        while not current().stopping:
            time.sleep(0.05)
        raise Continue

    call = place.cluster.options(checkpoint="10s").submit(step)
    eventually(lambda: stage.runs(0))
    place.slurm("scancel", call.job.id)
    assert isinstance(call.exception(), slurmfun.JobCancelledError)
    assert (place.slurm.queued(call.run), stage.runs(0)) == ([], 1)


@on_login_node
def test_without_checkpoint_no_signal_is_asked_for_or_handled(cluster, wrap):
    def handlers():
        import signal

        return [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1)]

    wrap("sbatch")
    assert cluster.options(time="1m").submit(handlers).result() == [0, 0]
    flags = {word.partition("=")[0] for word in wrap.calls("sbatch")[0].split()[:-1]}
    assert flags == {
        "--parsable",
        "--job-name",
        "--time",
        "--array",
        "--output",
        "--error",
        "--open-mode",
        "--ignore-pbs",
    }
