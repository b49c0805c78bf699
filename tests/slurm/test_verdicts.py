"""Slurm's verdict on a job outranks the exception that the end of the job has caused in its call."""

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
from support import eventually, locally, on_login_node, on_slurm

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


def test_preemption_runs_the_call_again_or_is_its_error(own_slurm, stage, tmp_path):
    slurm, cluster = own_slurm(), slurmfun.Cluster(poll_interval=1)
    requeued = start_each_shape(cluster, stage)
    other = type(stage)(tmp_path / "other")
    ended = {
        label: cluster.map(trainer(other), [label], no_requeue=True, **SHAPES[label]) for label in ("alone", "worker")
    }
    retried = cluster.map(trainer(other), ["retried"], [SystemExit], no_requeue=True, retries=1)
    eventually(lambda: all(other.runs(label) for label in ("alone", "worker", "retried")))
    slurm(*URGENT)
    assert_caused_by_the_handler(ended, slurmfun.PreemptedError)
    assert [run.result() for run in (*requeued.values(), retried)] == [["trained"]] * 5
    assert "told to stop" in requeued["alone"].jobs[0].log()


def test_a_failed_node_outranks_the_exception(own_slurm, stage):
    slurm = own_slurm()
    run = slurmfun.map(trainer(stage), ["alone"], nodelist="n1", no_requeue=True, poll_interval=1)
    eventually(lambda: stage.runs("alone"))
    slurm("scontrol", "update", "NodeName=n1", "State=DOWN", "Reason=broken")
    with pytest.raises(slurmfun.NodeFailureError, match=r"on n1 lost its node"):
        run.result()


@on_login_node
def test_the_time_limit_is_the_error_and_is_retried(cluster, stage, tmp_path):
    retried = cluster.map(trainer(type(stage)(tmp_path / "other")), ["x"], time="1m", retries=Retry(1, time=2))
    assert_caused_by_the_handler(start_each_shape(cluster, stage, time="1m"), slurmfun.TimeLimitError)
    assert (retried.result(), len(retried.jobs)) == (["trained"], 2)


@locally
@pytest.mark.parametrize("workers", [None, 1])
def test_a_local_time_limit_outranks_the_exception(cluster, stage, workers):
    error = cluster.map(trainer(stage), ["x"], [SystemExit], time="4s", workers=workers).calls[0].exception()
    assert (type(error), error.__cause__.type_name) == (slurmfun.TimeLimitError, "SystemExit")


@on_slurm
def test_scancel_outranks_the_exception_and_is_not_retried_as_one(place, stage):
    runs = start_each_shape(place.cluster, stage, retries=Retry(1, on=RuntimeError))
    place.slurm("scancel", *(run.jobs[0].id for run in runs.values()))
    assert_caused_by_the_handler(runs, slurmfun.JobCancelledError)


@on_login_node
def test_a_requeue_and_a_verdict_need_no_driver(place, scripts, stage):
    code = f"""
        import signal
        stage = work.Stage({str(stage.path)!r})
        def train(label):
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
            return stage.enter(label) > 1 or stage.wait()
        for name, workers in (("alone", None), ("worker", 1), ("cancelled", None)):
            print(cluster.map(train, [name], name=name, workers=workers).submitted().jobs[0].id)
    """
    alone, worker, cancelled = scripts.run(code, place=place).stdout.split()
    eventually(lambda: all(stage.runs(label) for label in ("alone", "worker", "cancelled")))
    place.slurm("scontrol", "requeue", f"{alone},{worker}")
    place.slurm("scancel", cancelled)
    eventually(lambda: stage.runs("alone") == stage.runs("worker") == 2)
    assert [place.cluster.attach(name).result() for name in ("alone", "worker")] == [[True], [True]]
    error = place.cluster.attach("cancelled").calls[0].exception()
    assert (type(error), error.__cause__.type_name) == (slurmfun.JobCancelledError, "SystemExit")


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
@pytest.mark.parametrize("shape", ["alone", "worker", "ranks"])
def test_an_ordinary_exception_needs_no_word_from_slurm_and_stays_the_calls_own(place, stage, wrap, shape):
    def fail(_):
        threading.Thread(target=stage.wait).start()  # This keeps the job running.
        raise ValueError("a mistake")

    wrap("squeue", "exit 1")
    run = place.cluster.map(fail, [0], **SHAPES[shape])
    assert type(run.calls[0].exception()) is ValueError
    assert place.slurm.show(run.jobs[0].id)["JobState"] == "RUNNING"
    place.slurm("scancel", run.jobs[0].id)
    wrap("squeue")
    assert run.jobs[0].wait().state == State.cancelled
    assert type(place.new_cluster().attach(run.id).calls[0].exception()) is ValueError


@pytest.mark.parametrize("workers", [None, 1])
def test_an_exception_is_the_calls_own_if_slurm_has_not_ended_the_job(cluster, stage, workers):
    def step(x):
        if stage.enter() <= x:
            signal.signal(signal.SIGTERM, lambda *_: 1 / 0)
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(60)
        return x

    run = cluster.map(
        step, [0, 1, 2, 0], workers=workers, chunksize=workers and 4, retries=Retry(1, on=ArithmeticError)
    )
    results = run.result(return_exceptions=True)
    assert ([type(each) for each in results], stage.counts(4)) == ([int, int, ZeroDivisionError, int], [1, 2, 2, 1])
    assert sum(row["calls_run"] for row in run.stats().rows()) == 6


def align(_):
    if int(os.environ["SLURM_MEM_PER_NODE"]) < 400:
        subprocess.run(["sh", "-c", "kill -KILL $$"], check=True)
    return "aligned"


@on_login_node
@pytest.mark.parametrize("shape", list(SHAPES))
def test_a_child_that_is_killed_for_memory_is_a_lack_of_memory(cluster, wrap, shape):
    """Only cgroups give this state, so the real answers are reworded."""
    for command in ("squeue", "sacct"):
        wrap(command, '$real "$@" | sed s/FAILED/OUT_OF_MEMORY/; exit')
    options = SHAPES[shape] | {"mem": "200M"}
    plain, retried = cluster.map(align, [0], **options), cluster.map(align, [0], retries=Retry(1, mem=2), **options)
    error = plain.calls[0].exception()
    assert (type(error), type(error.__cause__)) == (slurmfun.OutOfMemoryError, subprocess.CalledProcessError)
    assert retried.result() == ["aligned"]


@on_login_node
def test_children_that_are_killed_for_other_reasons_cost_one_worker_at_most(cluster):
    run = cluster.map(align, range(6), workers=1, mem="200M")
    assert [type(error) for error in run.result(return_exceptions=True)] == [subprocess.CalledProcessError] * 6
    assert len(run.jobs) == 2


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


@on_login_node
def test_a_kept_result_has_its_warning_wherever_the_run_is_shown(place, scripts, stage, wrap, cli):
    for command in ("squeue", "sacct"):
        wrap(command, '$real "$@" | sed s/COMPLETED/OUT_OF_MEMORY/; exit')
    code = f"""
        import threading
        stage = work.Stage({str(stage.path)!r})
        run = cluster.map(lambda x: threading.Thread(target=stage.wait).start() or x, [7], name="align", mem="300M")
        assert run.result() == [7]
        print(run.id)
    """
    first = scripts.run(code, place=place)
    stage.open()
    eventually(lambda: not place.slurm.queued(first.stdout.strip()))
    warning = "is kept, but Slurm says that it ran out of memory"
    assert warning not in first.stderr
    eventually(lambda: warning in cli("status", "align"))
    assert 'try mem="600M"' in (stats := cli("stats", "align"))
    assert warning in stats
    for _ in range(2):  # The second time, the ledger has the job's end.
        assert scripts.run("assert cluster.attach('align').result() == [7]", place=place).stderr.count(warning) == 1
    run = place.cluster.attach("align")
    shown = [cli("ls"), cli("wait", "align"), *cli.json("status", "align")["warnings"], repr(run), run._repr_html_()]
    assert [warning in text for text in shown] == [True] * 5
    assert (run.state, run.stats().rows()[0]["cause"]) == (State.finished, "out of memory")


@pytest.mark.parametrize("listener", ["on time", "late", "failing once"])
def test_a_grace_time_is_used_for_saving_and_is_known_for_a_preemption(own_slurm, stage, wrap, tmp_path, listener):
    slurm = own_slurm("PartitionName=main Nodes=n[1-2] Default=YES DefaultTime=60 GraceTime=600")
    if slurm("srun", "--version").split()[1] < "22":
        pytest.skip("before Slurm 22.05 a step that listens would keep the call's own steps from starting")
    trouble = {
        "on time": "true",
        "late": f"until [[ -e {tmp_path}/preempted ]]; do sleep 0.1; done",
        "failing once": f"mkdir {tmp_path}/failed && exit 1",
    }
    wrap("srun", f"if [[ $* = *slurmfun-listener* ]]; then {trouble[listener]}; fi")

    def saves():
        if current().attempt > 1:
            return "resumed"
        subprocess.run(["srun", "true"], check=True)
        stage.enter("saves")
        while not current().stopping:
            time.sleep(0.05)
        raise Continue

    cluster = slurmfun.Cluster(poll_interval=1)
    saving = cluster.options(checkpoint="10s", max_continues=0, setup="sleep 1 & wait").submit(saves)
    ranked = cluster.options(**RANKS, no_requeue=True).submit(stage.hold, 0)
    eventually(lambda: stage.runs("saves") and stage.runs(0) == 2)
    slurm(*URGENT)
    assert type(ranked.exception()) is slurmfun.PreemptedError
    (tmp_path / "preempted").touch()
    assert saving.result(120) == "resumed"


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
        if current().rank:
            stage.wait()
            work.die(signal.SIGSEGV)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        stage.open()
        raise ConnectionResetError

    error = cluster.options(**RANKS).submit(step).exception()
    assert (type(error), type(error.__cause__)) == (slurmfun.CrashError, ConnectionResetError)
    assert cluster.options(**RANKS, retries=1).submit(step).result() == "trained"


@locally
def test_a_local_time_limit_is_noticed_through_asyncio(cluster):
    async def serve():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
        await asyncio.sleep(600)

    error = cluster.options(time="4s").submit(serve).exception()
    assert (type(error), error.__cause__.type_name) == (slurmfun.TimeLimitError, "CancelledError")


@on_login_node
def test_a_thread_that_is_left_running_does_not_turn_a_false_alarm_into_a_time_limit(cluster, stage):
    def step():
        threading.Thread(target=stage.wait).start()
        raise ValueError("the solver was killed")

    assert type(cluster.options(time="1m").submit(step).exception()) is ValueError
