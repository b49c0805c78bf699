"""How Slurm's signals reach a call, and how its verdict is known. `tests/model/behaviour` has what follows from it."""

import asyncio
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import work
from support import eventually, locally, on_login_node

import slurmfun
from slurmfun import Continue, Retry, State, current

RANKS = {"ntasks": 2, "launch": "srun", "mem": "200M"}
SHAPES = {"alone": {}, "worker": {"workers": 1}, "checkpoint": {"checkpoint": "10s"}, "ranks": RANKS}
URGENT = ["sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true"]


def trainer(stage):
    """A call that turns SIGTERM into an exception in its first attempt, as training libraries do."""

    def train(label, kind=RuntimeError):
        def leave(*_):
            raise kind("told to stop")

        if current().attempt == 1:
            signal.signal(signal.SIGTERM, leave)
            stage.enter(label)
            stage.wait()
        return "trained"

    return train


def start_each_shape(cluster, stage, **options):
    runs = {label: cluster.map(trainer(stage), [label], **shape | options) for label, shape in SHAPES.items()}
    eventually(lambda: [stage.runs(label) for label in SHAPES] == [1, 1, 1, 2])
    return runs


def assert_caused_by_the_handler(runs, kind):
    errors = {label: run.calls[0].exception() for label, run in runs.items()}
    assert {label: type(error) for label, error in errors.items()} == dict.fromkeys(runs, kind)
    # srun answers its own SIGTERM by killing the ranks, which may not get to store anything.
    for error in (error for label, error in errors.items() if label != "ranks"):
        assert (type(error.__cause__), str(error.__cause__)) == (RuntimeError, "told to stop")
        assert "in leave" in str(error.__cause__.__cause__)


def save_when_warned(stage):
    def step(label):
        now = current()
        saved = now.dir / str(now.rank)
        if saved.exists():
            return saved.read_text()
        stage.enter(label)
        while not now.stopping:
            time.sleep(0.05)
        time.sleep(0.5)
        saved.write_text("saved")
        raise Continue

    return step


def test_preemption_and_a_failed_node_outrank_the_exception_and_give_time_to_save(own_slurm, stage):
    slurm, cluster = own_slurm(), slurmfun.Cluster(poll_interval=1)
    saving = cluster.options(checkpoint="10s", max_continues=0)
    alone = saving.submit(save_when_warned(stage), "saves")
    ranked = saving.options(**RANKS, nodes=2).submit(save_when_warned(stage), "ranks save")
    ended = cluster.map(trainer(stage), ["ended"], no_requeue=True)
    requeued = start_each_shape(cluster, stage)
    eventually(lambda: [stage.runs(label) for label in ("saves", "ranks save", "ended")] == [1, 2, 1])
    slurm(*URGENT)
    assert_caused_by_the_handler({"ended": ended}, slurmfun.PreemptedError)
    lost = cluster.map(trainer(stage), ["lost"], nodelist="n1", no_requeue=True)
    assert [run.result() for run in requeued.values()] == [["trained"]] * 4
    assert "told to stop" in requeued["alone"].jobs[0].log()
    assert (alone.result(), ranked.by_rank()) == ("saved", ["saved"] * 2)
    eventually(lambda: stage.runs("lost"))
    slurm("scontrol", "update", "NodeName=n1", "State=DOWN", "Reason=broken")
    with pytest.raises(slurmfun.NodeFailureError, match=r"on n1 lost its node"):
        lost.result()


@on_login_node
def test_the_time_limit_is_the_error(place, stage):
    runs = start_each_shape(place.cluster, stage, time="2m")
    unaware = place.cluster.options(time="2m").submit(stage.hold, 0)
    eventually(lambda: stage.runs(0))
    for job in (unaware.job, *(run.jobs[0] for run in runs.values())):
        place.slurm("scontrol", "update", f"JobId={job.id}", "EndTime=now+2")  # A limit is at least a minute.
    assert_caused_by_the_handler(runs, slurmfun.TimeLimitError)
    assert (type(unaware.exception()), unaware.job.slurm_state) == (slurmfun.TimeLimitError, "TIMEOUT")


@locally
def test_a_local_time_limit_outranks_the_exception_and_is_noticed_through_asyncio(cluster, stage):
    async def serve():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
        await asyncio.sleep(600)

    cluster = cluster.options(time="4s")
    calls = [cluster.map(trainer(stage), ["x"], [SystemExit], workers=workers).calls[0] for workers in (None, 1)]
    errors = [call.exception() for call in (*calls, cluster.submit(serve))]
    assert {type(error) for error in errors} == {slurmfun.TimeLimitError}
    assert [error.__cause__.type_name for error in errors] == ["SystemExit", "SystemExit", "CancelledError"]


@on_login_node
def test_scancel_outranks_the_exception_and_is_not_retried_as_one(place, stage):
    runs = start_each_shape(place.cluster, stage, retries=Retry(1, on=RuntimeError))
    place.slurm("scancel", *(run.jobs[0].id for run in runs.values()))
    assert_caused_by_the_handler(runs, slurmfun.JobCancelledError)


@on_login_node
def test_the_signal_is_noticed_through_a_child_process_and_through_asyncio(place, stage):
    def load_batches():
        stage.enter("child")
        stage.wait()

    def with_a_loader():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        loader = multiprocessing.get_context("fork").Process(
            target=lambda: (signal.signal(signal.SIGTERM, signal.SIG_DFL), load_batches())
        )
        loader.start()
        loader.join()
        raise ValueError("there are no more batches")

    async def with_asyncio():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, (stopped := asyncio.Event()).set)
        stage.enter("asyncio")
        await stopped.wait()
        raise ValueError("there are no more requests")

    calls = [place.cluster.submit(function) for function in (with_a_loader, with_asyncio)]
    eventually(lambda: stage.runs("child") and stage.runs("asyncio"))
    place.slurm("scancel", *(call.job.id for call in calls))
    errors = [call.exception() for call in calls]
    assert [(type(error), type(error.__cause__)) for error in errors] == [(slurmfun.JobCancelledError, ValueError)] * 2


@on_login_node
def test_a_ranks_ordinary_exception_needs_no_word_from_slurm_and_stays_the_calls_own(place, stage, wrap):
    def fail(_):
        threading.Thread(target=stage.wait).start()  # This keeps the job running.
        raise ValueError("a mistake")

    wrap("squeue", "exit 1")
    run = place.cluster.map(fail, [0], **RANKS)
    assert type(run.calls[0].exception()) is ValueError
    assert place.slurm.show(run.jobs[0].id)["JobState"] == "RUNNING"
    place.slurm("scancel", run.jobs[0].id)
    wrap("squeue")
    assert run.jobs[0].wait().state == State.cancelled
    assert type(place.new_cluster().attach(run.id).calls[0].exception()) is ValueError


@locally
def test_a_sigterm_that_is_not_the_end_of_the_job_ends_the_worker_but_leaves_the_exception(cluster):
    def step(x):
        if x:
            signal.signal(signal.SIGTERM, lambda *_: 1 / 0)
            work.die(signal.SIGTERM)
        return x

    run = cluster.map(step, [1, 0], workers=1, chunksize=2)
    assert ([type(each) for each in run.result(return_exceptions=True)], len(run.jobs)) == ([ZeroDivisionError, int], 2)


@on_login_node
def test_a_ranks_child_that_is_killed_for_memory_is_a_lack_of_memory(cluster, wrap):
    """Only cgroups give this state, so the real answers are reworded."""
    for command in ("squeue", "sacct"):
        wrap(command, '$real "$@" | sed s/FAILED/OUT_OF_MEMORY/; exit')
    error = cluster.options(**RANKS).submit(subprocess.check_call, ["sh", "-c", "kill -KILL $$"]).exception()
    assert (type(error), type(error.__cause__)) == (slurmfun.OutOfMemoryError, subprocess.CalledProcessError)


@on_login_node
def test_a_rank_that_loses_its_peer_does_not_hide_why(cluster, stage, wrap):
    def step():
        if current().rank:
            stage.wait()
        raise ConnectionResetError

    own = cluster.options(**RANKS).submit(step)
    assert type(own.exception()) is ConnectionResetError
    # The first answer is that of a database which the job's end has not reached.
    wrap("sacct", r"""((call > 1)) && $real "$@" | sed -E '/^[0-9_]+\.0/s/FAILED|CANCELLED/OUT_OF_MEMORY/'; exit 0""")
    error = cluster.options(**RANKS).submit(step).exception()
    assert (type(error), type(error.__cause__)) == (slurmfun.OutOfMemoryError, ConnectionResetError)


def test_a_grace_time_is_used_for_saving_and_is_known_for_a_preemption(own_slurm, stage, wrap, tmp_path):
    slurm = own_slurm("PartitionName=main Nodes=n[1-2] Default=YES DefaultTime=60 GraceTime=600")
    if slurm("srun", "--version").split()[1] < "22":
        pytest.skip("before Slurm 22.05 a step that listens would keep the call's own steps from starting")
    trouble = f"""
        [[ $* = *slurmfun-listener* ]] && case $SLURM_JOB_NAME in
            late) until [[ -e {tmp_path}/preempted ]]; do sleep 0.1; done ;;
            failing) mkdir {tmp_path}/failed && exit 1 ;;
        esac
    """
    wrap("srun", trouble)

    def saves():
        if current().attempt > 1:
            return "resumed"
        subprocess.run(["srun", "true"], check=True)
        stage.enter("saves")
        while not current().stopping:
            time.sleep(0.05)
        raise Continue

    cluster = slurmfun.Cluster(poll_interval=1)
    saving = cluster.options(checkpoint="10s", max_continues=0, setup="sleep 1 & wait")
    calls = [saving.options(job_name=kind).submit(saves) for kind in ("punctual", "late", "failing")]
    ranked = cluster.options(**RANKS, no_requeue=True).submit(stage.hold, 0)
    eventually(lambda: stage.runs("saves") == 3 and stage.runs(0) == 2)
    slurm(*URGENT)
    assert type(ranked.exception()) is slurmfun.PreemptedError
    (tmp_path / "preempted").touch()
    assert [call.result(120) for call in calls] == ["resumed"] * 3
    assert (tmp_path / "failed").exists()


@on_login_node
def test_a_checkpointing_call_can_end_its_own_child(cluster, stage):
    def step():
        child = multiprocessing.get_context("fork").Process(target=lambda: (stage.enter("child"), stage.wait()))
        child.start()
        while not stage.runs("child"):
            time.sleep(0.05)
        child.terminate()
        child.join(60)
        sys.exit(f"{child.exitcode} {current().stopping}")

    assert cluster.options(checkpoint="10s").submit(step).exception().text == "-15 False"


def test_a_preemption_in_the_grace_time_is_known_after_the_queue_has_forgotten(own_slurm, scripts, stage):
    slurm = own_slurm("PartitionName=main Nodes=n[1-2] Default=YES DefaultTime=60 GraceTime=600", "MinJobAge=2")
    code = f"""
        import signal, subprocess
        stage = work.Stage({str(stage.path)!r})
        def train():
            signal.signal(signal.SIGTERM, lambda *_: 1 / 0)
            stage.enter("ranks")
            stage.wait()
        def start_a_step():
            step = f"import work; s = work.Stage({{str(stage.path)!r}}); s.enter('step'); s.wait()"
            subprocess.run(["srun", sys.executable, "-c", step], check=True, cwd={os.path.dirname(work.__file__)!r})
        slurmfun.options(name="ranks", no_requeue=True, **{RANKS}).submit(train).run.submitted()
        slurmfun.options(name="step", no_requeue=True).submit(start_a_step).run.submitted()
    """
    scripts.run(code)
    eventually(lambda: (stage.runs("ranks"), stage.runs("step")) == (2, 1))
    slurm(*URGENT)
    eventually(lambda: not slurm("squeue", "--noheader", "--states=all", "--name=ranks,step"))
    errors = [slurmfun.attach(name).calls[0].exception() for name in ("ranks", "step")]
    assert [type(error) for error in errors] == [slurmfun.PreemptedError] * 2
    assert [type(error.__cause__) for error in errors] == [ZeroDivisionError, subprocess.CalledProcessError]


@on_login_node
def test_a_rank_that_crashes_outranks_the_exception_of_its_peer(cluster, stage):
    def step():
        if current().attempt > 1:
            return "trained"
        own = work.Stage(stage.path / current().job_id)
        if current().rank:
            own.wait()
            work.die(signal.SIGSEGV)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        own.open()
        raise ConnectionResetError

    plain, retried = (cluster.options(**RANKS, retries=retries).submit(step) for retries in (0, 1))
    error = plain.exception()
    assert (type(error), type(error.__cause__)) == (slurmfun.CrashError, ConnectionResetError)
    assert retried.result() == "trained"


@on_login_node
def test_a_thread_that_is_left_running_does_not_turn_a_false_alarm_into_a_time_limit(cluster, stage):
    def step():
        threading.Thread(target=stage.wait).start()
        raise ValueError("the solver was killed")

    assert type(cluster.options(time="1m").submit(step).exception()) is ValueError
