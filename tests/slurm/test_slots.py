"""Slots as real processes, on real nodes and in allocations. What is decided about them is tested in the model."""

import ctypes
import mmap
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import work
from support import eventually, locally, on_login_node, on_slurm

import slurmfun
from slurmfun import State


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def children_of(pid):
    return set(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))


def noted_pids(stage):
    eventually((stage.path / "pids").exists)
    return list(map(int, (stage.path / "pids").read_text().split()))


def test_a_crash_a_hang_and_too_much_memory_each_cost_one_call(cluster, stage):
    def misbehave(x):
        stage.enter()
        if x == 10:
            ctypes.string_at(0)
        if x == 11:
            stage.leave_processes()
            ctypes.PyDLL(None).sleep(600)  # This keeps the interpreter's lock.
        if x == 12:
            subprocess.run([sys.executable, "-c", "import time; x = b'x' * (300 << 20); time.sleep(600)"])
        return x

    run = cluster.map(misbehave, range(40), cpus=2, mem="900M", slots={"mem": "150M"}, time_per_call="5s")
    crash, hang, memory = (call.exception() for call in run.wait().failed)
    assert (type(crash), "SIGSEGV" in str(crash), "in misbehave" in crash.log_tail) == (slurmfun.CrashError, True, True)
    assert (type(hang), "stopped at test_slots.py:" in str(hang)) == (slurmfun.TimeLimitError, True)
    assert (type(memory), run.rows()[12]["max_rss"] > 150 << 20) == (slurmfun.OutOfMemoryError, True)
    assert (stage.counts(40), len(run.jobs), any(map(is_alive, noted_pids(stage)[1:]))) == ([1] * 40, 1, False)


@pytest.mark.parametrize("victim", ["parent", "slot", "sentinel and then parent"])
def test_no_process_is_left_whichever_is_killed(cluster, stage, victim):
    def linger(_):
        return stage.enter() > 1 or stage.leave_processes() or stage.wait()

    run = cluster.map(linger, [0], slots=1, retries=int(victim == "slot"))
    parent, slot, *others = noted_pids(stage)
    if "sentinel" in victim:
        [sentinel] = children_of(parent) - {slot}
        os.kill(sentinel, signal.SIGKILL)
        eventually(lambda: children_of(parent) - {slot, sentinel})
    os.kill(slot if victim == "slot" else parent, signal.SIGKILL)
    eventually(lambda: not any(map(is_alive, [slot, *others])))
    assert run.result() == [True]


@on_login_node
def test_one_step_gives_each_slot_of_each_node_its_own_share(cluster, stage):
    def share(_):
        stage.meet(4)
        return tuple(map(os.getenv, ["SLURMD_NODENAME", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "SLURM_STEP_ID"]))

    options = {
        "nodes": 2,
        "gpus_per_node": 2,
        "ntasks_per_node": 2,
        "cpus": 2,
        "mem": "400M",
        "env": {"OMP_NUM_THREADS": ""},
    }
    run = cluster.map(share, range(4), slots="auto", **options)
    assert sorted(run.result()) == [(node, gpu, "2", "0") for node in ("n1", "n2") for gpu in "01"]
    assert [job["slots"] for job in run.stats().rows()] == [4]


@locally
@pytest.mark.parametrize(
    ("slots", "shares"),
    [
        ("auto", ["MIG-a", "MIG-b", "MIG-c", "MIG-d"]),
        (2, ["MIG-a,MIG-b", "MIG-c,MIG-d"]),
        ({"gpus": 2}, ["MIG-a,MIG-b", "MIG-c,MIG-d"]),
        ({"gpus": 0.5}, [f"MIG-{name}" for name in "aabbccdd"]),
    ],
)
def test_gpus_keep_their_names(cluster, stage, monkeypatch, slots, shares):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-a,MIG-b,MIG-c,MIG-d")
    run = cluster.map(
        lambda _: stage.meet(len(shares)) or os.getenv("CUDA_VISIBLE_DEVICES"), shares, gpus=4, slots=slots
    )
    assert sorted(run.result()) == shares


@locally
def test_slots_that_have_the_whole_machine_are_bound_to_their_own_cpus(cluster, stage):
    cpus = sorted(os.sched_getaffinity(0))
    run = cluster.map(lambda _: stage.meet(len(cpus)) or sorted(os.sched_getaffinity(0)), cpus, slots="auto")
    assert sorted(run.result()) == [[cpu] for cpu in cpus]


@on_login_node
def test_a_thread_count_for_the_whole_job_is_lowered_for_a_slot(cluster, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    monkeypatch.setenv("MKL_NUM_THREADS", "1")
    names, env = ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], {"OPENBLAS_NUM_THREADS": "3"}
    assert cluster.map(os.getenv, names, cpus=4, slots=2, env=env).result() == ["2", "1", "3"]


@pytest.mark.parametrize("options", [{"workers": 1}, {"slots": 2, "cpus": 2}])
def test_a_call_has_its_own_output_and_its_own_peak(cluster, options):
    def talk(megabytes):
        index = slurmfun.current().index
        print("Python", index)
        ctypes.CDLL(None).printf(b"C %d, ", index)
        os.system(f"echo child {index} > /dev/stderr")
        sys.stdout.write("no end")
        return work.hog(megabytes, 0)

    run = cluster.map(talk, [1, 120, 1, 1, 60], mem="400M", **options).wait()
    assert [call.log() for call in run.calls] == [f"Python {i}\nC {i}, child {i}\nno end" for i in range(5)]
    peaks = [row["max_rss"] >> 20 for row in run.rows()]
    assert [round((peak - min(peaks)) / 60) for peak in peaks] == [0, 2, 0, 0, 1]


@locally
@pytest.mark.parametrize(
    "deed",
    ["os.close(1); os.close(2)", "sys.stdout.close()", "sys.stdout = object()", "os.dup2(os.open(os.devnull, 1), 1)"],
)
def test_what_a_call_does_to_its_output_ends_with_it(cluster, deed):
    def talk(x):
        time.sleep(0.002)
        return exec(deed, {"os": os, "sys": sys}) if x == 1 else print(x)

    run = cluster.map(talk, range(4), slots=1)
    assert (run.result(), [call.log() for call in run.calls]) == ([None] * 4, ["0\n", "", "2\n", "3\n"])


@locally
@pytest.mark.parametrize("ending", [int, sys.exit])
def test_a_forked_child_that_comes_back_does_not_lift_the_time_limit(cluster, ending):
    run = cluster.map(lambda _: time.sleep(600) if os.fork() else ending(0), [0], slots=1, time_per_call="1s")
    assert type(run.calls[0].exception()) is slurmfun.TimeLimitError


@locally
@pytest.mark.parametrize("options", [{"workers": 1}, {"slots": 1}])
@pytest.mark.parametrize("fate", ["os.abort()", "time.sleep(600)"])
def test_a_process_that_fails_between_two_calls_costs_neither(cluster, options, fate):
    class Bomb:
        def __reduce__(self):
            return int, (7,)

        def __del__(self):
            exec(fate, {"os": os, "time": time})

    limits = {"time_per_call": "1s", "fs_timeout": "1s", "chunksize": 20}
    assert cluster.map(lambda x: Bomb() if x == 7 else x, range(20), **limits, **options).result() == list(range(20))


@locally
@pytest.mark.parametrize(("left", "runs"), [("garbage", 1), ("a global", 2), ("a daemon", 2)])
def test_what_earlier_calls_have_left_does_not_fail_a_call(cluster, stage, left, runs):
    def need(x):
        stage.enter()
        if x:
            return work.hog(120 * x, 1)
        if left == "a daemon":
            code = "import time; x = b'x' * (120 << 20); print(flush=True); time.sleep(600)"
            return len(os.popen(f'setsid {sys.executable} -c "{code}" &').readline())
        cycle = [b"x" * (120 << 20)]
        cycle.append(cycle)
        sys.kept = cycle if left == "a global" else None
        return 1

    *fitting, too_large = cluster.map(need, range(3), cpus=1, slots={"mem": "200M"}).result(return_exceptions=True)
    assert (fitting, type(too_large), stage.counts(3)) == ([1, 120], slurmfun.OutOfMemoryError, [1, runs, 1])


@locally
@pytest.mark.parametrize("options", [{"workers": 1}, {"slots": 1}])
def test_a_call_that_crashes_has_its_own_peak_too(cluster, options):
    run = cluster.map(lambda size: work.hog(size, 0) < 100 and os.abort(), [180, 60], **options).wait()
    first, crashed = (row["max_rss"] >> 20 for row in run.rows())
    assert (len(run.failed), round((first - crashed) / 60)) == (1, 2)


@locally
def test_each_page_of_a_calls_memory_counts_once(cluster):
    def hold(kind):
        if kind == "mapped":
            shared = mmap.mmap(-1, 300 << 20)
            for _ in range(300):
                shared.write(bytes(1 << 20))
            return time.sleep(30)
        ballast, until = b"x" * (140 << 20), time.monotonic() + 3
        while time.monotonic() < until:
            if kind == "subprocess":
                subprocess.run(["true"], env={"PATH": "/none:" * 2000 + os.defpath})  # The search prolongs its vfork.
            else:
                with multiprocessing.get_context("fork").Pool(4) as pool:
                    pool.map(abs, range(4))
        return len(ballast) >> 20

    run = cluster.map(hold, ["subprocess", "pool", "mapped"], cpus=1, slots={"mem": "220M"})
    *fitting, too_large = run.result(return_exceptions=True)
    assert (fitting, type(too_large)) == ([140, 140], slurmfun.OutOfMemoryError)


@locally
def test_advice_is_about_the_memory_of_a_slot_where_that_is_given(cluster):
    report = str(cluster.map(work.hog, [1, 150], [0, 0], mem="1G", cpus=2, slots={"mem": "500M"}).wait().stats())
    assert 190 <= int(re.search(r'use slots=\{"mem": "(\d+)M"', report)[1]) <= 240
    assert "use mem=" not in report


@locally
def test_results_of_all_sizes_outlive_the_crash_of_their_slot(cluster):
    sizes = [*[1] * 300, *[100_000] * 40, 5_000_000, 1, -1, 1]
    run = cluster.map(lambda size: bytes(size) if size > 0 else work.die(), sizes, slots=1, chunksize=1000)
    results = run.result(return_exceptions=True)
    assert [-1 if isinstance(each, slurmfun.CrashError) else len(each) for each in results] == sizes


@locally
def test_a_slot_that_dies_while_it_hands_over_a_large_result_leaves_the_journal_sound(cluster):
    def large(x):
        if x:
            return x
        write = os.write

        def write_only_a_part(file, data):
            written = write(file, data[: 2 << 20])
            return written if written == len(data) else work.die()

        os.write = write_only_a_part
        return bytes(8 << 20)

    crash, *others = cluster.map(large, range(3), slots=1).result(return_exceptions=True)
    assert (type(crash), others) == (slurmfun.CrashError, [1, 2])


@locally
def test_a_kill_that_the_kernel_has_counted_is_a_lack_of_memory(cluster, tmp_path):
    (tmp_path / "cgroup").write_text("0::/job_7/step_batch\n")
    (counter := tmp_path / "job_7/memory.events").parent.mkdir()
    counter.write_text("oom_kill 0\n")
    # The parent runs none of the user's code, so only Python's own start can point it to the stand-in.
    (tmp_path / "sitecustomize.py").write_text(
        "import builtins, os\n"
        f"here = '{tmp_path}'\n"
        "moved = lambda p: p.replace('/proc/self/cgroup', here + '/cgroup').replace('/sys/fs/cgroup', here)\n"
        "def wrap(f): return lambda p, *a, **k: f(moved(p) if isinstance(p, str) else p, *a, **k)\n"
        "builtins.open, os.access = wrap(builtins.open), wrap(os.access)\n"
    )

    def die(x):
        counter.write_text("oom_kill 1\n")
        return x if x == 2 else work.die()

    run = cluster.map(die, range(3), slots=1, env={"PYTHONPATH": str(tmp_path)})
    assert list(map(type, run.result(return_exceptions=True))) == [slurmfun.OutOfMemoryError, slurmfun.CrashError, int]


@on_login_node
def test_slurms_kill_for_memory_blames_the_heaviest_call(cluster, stage):
    def need(x):
        if stage.enter() == 1:
            work.hog(600 if x == 1 else 20, 60)
        return x

    results = cluster.map(need, range(3), cpus=3, mem="400M", slots=3).result(return_exceptions=True)
    assert (results[::2], type(results[1])) == ([0, 2], slurmfun.OutOfMemoryError)


@on_login_node
def test_a_signal_for_the_batch_script_reaches_the_calls(cluster, slurm, stage):
    def wait_for_signal(_):
        signal.signal(signal.SIGUSR2, lambda *_: stage.enter("signal"))
        stage.enter("ready")
        while stage.runs("signal") < 2:
            time.sleep(0.05)

    run = cluster.map(wait_for_signal, range(2), cpus=2, slots=2)
    eventually(lambda: stage.runs("ready") == 2)
    slurm("scancel", "--batch", "--signal=USR2", run.jobs[0].id)
    assert (run.result(), stage.runs("signal")) == ([None, None], 2)


@on_login_node
def test_calls_on_several_nodes_save_when_they_are_warned_and_go_on(cluster, slurm, stage):
    def train(_):
        stage.enter("began")
        while slurmfun.current().attempt == 1:
            if slurmfun.current().stopping:
                raise slurmfun.Continue
            time.sleep(0.05)
        return slurmfun.current().attempt

    run = cluster.map(train, range(4), nodes=2, cpus=2, slots=2, checkpoint="1m", mem="200M")
    eventually(lambda: stage.runs("began") == 4)
    slurm("scancel", "--batch", "--signal=USR1", run.jobs[0].id)
    assert (run.result(), len(run.jobs)) == ([2] * 4, 1)


@on_slurm
def test_an_executor_serves_calls_in_slots(cluster, stage):
    with cluster.executor(slots=2, cpus=2) as executor:
        futures = [executor.submit(lambda: stage.meet(2) or os.getpid()) for _ in range(2)]
    assert len({future.result() for future in futures}) == 2


def test_a_site_of_whole_nodes_without_arrays(own_slurm, stage, caplog):
    slurm = own_slurm("MaxArraySize=0", accounting=False)
    slurm("scontrol", "update", "PartitionName=main", "OverSubscribe=EXCLUSIVE")
    run = slurmfun.map(lambda _: stage.meet(16) or slurmfun.current().job_id, range(16), workers=2, slots="auto")
    assert len(set(run.result())) == 2
    assert "slots=" not in caplog.text
    report = slurmfun.map(time.sleep, [1], cpus=1).wait().stats()
    assert '8 CPUs where it asked for 1, and it runs one call at a time. slots="auto"' in caplog.text
    assert ('slots="auto"' in str(report), "use cpus=" in str(report), "use mem=" in str(report)) == (
        True,
        False,
        False,
    )


IN_ALLOCATION = """
    import fcntl
    def alone(folder, _):
        # A node has two CPUs here, so one of its two locks must be free.
        for name in "ab":
            with open(f"{folder}/{os.environ['SLURMD_NODENAME']}{name}", "a") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    continue
                time.sleep(0.2)
                return os.environ["SLURM_JOB_ID"], os.environ["SLURMD_NODENAME"], time.time()
    cluster = slurmfun.Cluster.allocation(workdir="runs")
    runs = [cluster.map(alone, [os.getcwd()] * 40, range(40)) for _ in range(2)]
    first, second = (run.result() for run in runs)
    assert {each[:2] for each in first + second} == {(os.environ["SLURM_JOB_ID"], node) for node in ("n1", "n2")}
    first, second = ([each[2] for each in results] for results in (first, second))
    assert min(second) < max(first) and min(first) < max(second)
    assert cluster.map(len, runs[0]).result() == [3] * 40
"""


@pytest.mark.parametrize("command", ["salloc", "sbatch"])
def test_runs_share_all_the_nodes_of_an_allocation(slurm, scripts, command):
    resources = ["--nodes=2", "--ntasks-per-node=2", "--mem=500M"]
    if command == "sbatch":
        script = f'sbatch --wait {" ".join(resources)} --output=out --wrap "$*" || ! cat out >&2'
        scripts.run(IN_ALLOCATION, prefix=["sh", "-c", script, "sh"])
    else:
        scripts.run(IN_ALLOCATION, prefix=["salloc", "--quiet", *resources])
    assert [job.state for run in slurmfun.Cluster(workdir="runs").runs() for job in run.jobs] == [State.finished] * 3


@pytest.mark.parametrize("goes_on_in", ["jobs", "an allocation"])
def test_what_an_allocation_has_left_undone_is_finished_elsewhere(slurm, scripts, stage, goes_on_in):
    salloc = ["salloc", "--quiet", "--nodes=2", "--mem=300M"]
    code = f"""
        stage = work.Stage({str(stage.path)!r})
        print(os.environ["SLURM_JOB_ID"], os.getpid())
        call = lambda x: stage.count(x) if x < 4 else stage.hold(x)
        slurmfun.Cluster.allocation(workdir="runs").map(call, range(9), name="cut").result()
    """
    allocation, driver = scripts.start(code, prefix=salloc).stdout.readline().split()
    eventually(lambda: stage.runs(4) and stage.runs(5))
    os.kill(int(driver), signal.SIGKILL)
    slurm("scancel", allocation)
    eventually(lambda: not slurm("squeue", "--noheader", f"--jobs={allocation}", check=False))
    stage.open()
    cluster = "slurmfun.Cluster" + ".allocation" * (goes_on_in != "jobs")
    code = f"""
        run = {cluster}(workdir="runs").attach("cut").resubmit()
        print(run.result(), len(run.jobs[-1].id) > 9)  # A worker in an allocation has a long, made-up id.
    """
    done = scripts.run(code, prefix=[] if goes_on_in == "jobs" else salloc)
    assert (done.stdout, stage.counts(4)) == (f"{list(range(9))} {goes_on_in != 'jobs'}\n", [1] * 4)
