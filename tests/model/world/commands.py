"""Slurm's commands, as far as slurmfun uses them. Each gives its exit code, its output and its errors."""

import os
import re

from slurmfun._options import parse_slurm_time
from world import worker
from world.jobs import Array

_USER = "me"
_FLAGS = {"MinMemoryNode": "mem", "Partition": "partition", "QOS": "qos", "Account": "account"}
_POLICY = "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"


def run(slurm, argv, environment, cwd, *, is_foreign):
    name, *words = argv
    flags = {}
    while words and words[0].startswith("--"):
        flag, _, value = words.pop(0)[2:].partition("=")
        flags[flag] = value
    if name == "sbatch":
        return _sbatch(slurm, flags, words, environment, cwd, is_foreign)
    if name == "sinfo":  # It gives the size of the nodes, and nothing with which to explain an estimate.
        return 0, "".join(f"{name}|{slurm.node_megabytes}|8\n" for name in slurm.partitions if "exact" in flags), ""
    if name in ("squeue", "sacct"):
        return (_squeue if name == "squeue" else _sacct)(slurm, flags)

    def named(text):
        jobs = _named(slurm, text)
        if not is_foreign and any(job.array.is_foreign and not job.is_over for job in jobs):
            slurm.trespasses.append(" ".join(argv))
        return jobs

    assert name in ("scancel", "scontrol"), f"the model has no {name}"
    if words[0] != "show":
        slurm.world.note(" ".join(argv))
    return _scancel(slurm, words, named) if name == "scancel" else _scontrol(slurm, words, named, is_foreign)


def _indices(text):
    spans = re.findall(r"(\d+)-?(\d*)", text)
    return [index for first, last in spans for index in range(int(first), int(last or first) + 1)]


def _named(slurm, text):
    """The jobs that `7`, `7_1` or `7_[1-3]` stands for."""
    array, _, tasks = text.partition("_")
    indices = set(_indices(tasks))
    if tasks:
        return [job for job in slurm.jobs() if job.array.id == array and job.index in indices]
    return [job for job in slurm.jobs() if array in (job.array.id, job.raw_id)]


def _sbatch(slurm, flags, words, environment, cwd, is_foreign):
    def refuse(reason, first_line=""):
        return 1, "", f"{first_line}sbatch: error: Batch job submission failed: {reason}\n"

    if "test-only" in flags:
        return _test_only(slurm, Array("", flags, "", "", environment, cwd))
    tasks, _, throttle = flags.get("array", "").partition("%")
    indices = _indices(tasks) or [None]
    try:
        with open(words[0]) as file:
            array = Array("", flags, words[0], file.read(), environment, cwd, None, is_foreign, int(throttle or 0))
    except FileNotFoundError:
        return 1, "", f"sbatch: error: Unable to open file {words[0]}\n"
    if not worker.runs_slurmfun(array.text):
        program = slurm.programs.get(os.path.basename(array.script), lambda *_: 0)
        array.program = lambda: program(*words[1:])
    if tasks and (indices[-1] >= slurm.max_array_size or len(indices) > (slurm.max_array_tasks or len(indices))):
        return refuse("Invalid job array specification")
    if flags.get("partition", "main") in slurm.drained_partitions:
        return refuse("Required partition not available (inactive or drain)")
    if too_large := _too_large(slurm, array):
        return refuse(*too_large)
    if not slurm.has_room_for(flags, len(indices)):
        slurm.follow_ups_without_room += [slurm.clock.now] if array.name == "slurmfun-follow-up" else []
        return refuse(_POLICY, "sbatch: error: QOSMaxSubmitJobPerUserLimit\n")
    return 0, f"{slurm.add(array, indices)}\n", ""


def _too_large(slurm, array):
    """Slurm's reason, and the line before it. Each of the job's partitions must allow it."""
    partitions, seconds = slurm.partitions_of(array.flags), parse_slurm_time(array.flags.get("time", "0"))
    if array.mem > slurm.node_megabytes:
        first_line = "sbatch: error: Memory specification can not be satisfied\n"
        return "Requested node configuration is not available", first_line
    if any(array.mem > int(each.get("MaxMemPerNode", array.mem)) for each in partitions) and "mem" in array.flags:
        return "Memory required by task is not available", ""
    if any(seconds > parse_slurm_time(each["MaxTime"]) for each in partitions):
        return "Requested time limit is invalid (missing or exceeds some limit)", ""
    return None


def _test_only(slurm, array):
    """It knows only whether some node could take the job, and not when."""
    if too_large := _too_large(slurm, array):
        return 1, "", f"allocation failure: {too_large[0]}\n"
    if not slurm.has_room_for(array.flags, 1):
        return 1, "", f"sbatch: error: QOSMaxSubmitJobPerUserLimit\nallocation failure: {_POLICY}\n"
    if not (nodes := slurm.nodes_for(array)):
        return 1, "", "allocation failure: Requested node configuration is not available\n"
    where = f"using {array.cpus} processors on nodes {min(nodes)} in partition main"
    return 0, "", f"sbatch: Job 1 to start at {int(slurm.clock.time())} {where}\n"


def _stamp(time):
    return "N/A" if time is None else int(time)


def _resources(job):
    return f"cpu={job.array.cpus},mem={job.mem}M,node=1"


def _squeue(slurm, flags):
    fields = [field.partition(":0") for field in flags["Format"].split(",")]
    wanted = flags["jobs"].split(",") if "jobs" in flags else None
    jobs = [job for job in slurm.jobs() if wanted is None or {job.id, job.array.id, job.raw_id}.intersection(wanted)]
    if wanted and len(wanted) == 1 and not jobs:
        return 1, "", "slurm_load_jobs error: Invalid job id specified\n"
    lines = []
    for job in (job for job in jobs if flags.get("states") == "all" or not job.is_over):
        row = {
            "ArrayJobID": job.array.id,
            "ArrayTaskID": "N/A" if job.index is None else job.index,
            "JobID": job.raw_id,
            "State": job.shown_state,
            "RestartCnt": job.restarts,
            "exit_code": job.code << 8 | job.signal,
            "SubmitTime": _stamp(job.submitted),
            "StartTime": _stamp(job.started or job.ended or (job.eligible if job.reason == "BeginTime" else None)),
            "EndTime": _stamp(job.ended),
            "PreemptTime": _stamp(job.ended if job.state == "PREEMPTED" else None),
            "TimeLimit": f"{job.time_limit // 3600}:{job.time_limit // 60 % 60:02}:00",
            "tres-alloc": _resources(job),
            "NodeList": job.node,
            "Reason": job.reason,
            "Name": job.array.name,
            "Command": job.array.script,
            "StdOut": job.log_path() if job.started else job.array.flags.get("output", ""),
            "StdErr": job.log_path() if job.started else job.array.flags.get("error", ""),
            "WorkDir": job.array.cwd,
            "UserName": _USER,
        }
        lines.append("".join(f"{row[name]}{suffix}" for name, _, suffix in fields) + "\n")
    return 0, "".join(lines), ""


def _sacct(slurm, flags):
    """It has a row for each start that has ended, also for those of an earlier job with the same id."""
    if not slurm.has_accounting:
        return 1, "", "Slurm accounting storage is disabled\n"
    wanted, lines = set(flags["jobs"].split(",")), []
    for job in (job for job in slurm.accounts if job.id in wanted or job.array.id in wanted):
        row = {
            "JobID": job.id,
            "JobIDRaw": job.raw_id,
            "State": job.state,
            "ExitCode": f"{job.code}:{job.signal}",
            "Submit": _stamp(job.submitted),
            "Start": _stamp(job.started),
            "End": _stamp(job.ended),
            "ElapsedRaw": int(job.ended - (job.started or job.ended)),
            "AllocTRES": _resources(job),
            "TimelimitRaw": job.time_limit // 60,
            "NodeList": job.node or "None assigned",
            "JobName": job.array.name,
            "WorkDir": job.array.cwd,
        }
        step = row | {"JobID": f"{job.id}.batch", "JobName": "batch", "MaxRSS": job.peak << 20}
        step["State"] = "CANCELLED" if job.signal and job.state != "OUT_OF_MEMORY" else job.state
        for each in [row, step] if job.started else [row]:
            lines.append(flags["delimiter"].join(str(each.get(name, "")) for name in flags["format"].split(",")) + "\n")
    return 0, "".join(lines), ""


def _scancel(slurm, words, named):
    for word in words:
        for job in named(word):
            if "_" in word and job.state == "PENDING" and not job.restarts and len(job.array.jobs) > 1:
                job.array.jobs.remove(job)  # A task that has not started leaves no trace.
                slurm.note_change(f"job {job.id} vanishes")
            else:
                job.cancel()
    return 0, "", ""


def _scontrol(slurm, words, named, is_foreign):
    if words == ["show", "config"]:
        config = {"ClusterName": "model", "MaxArraySize": slurm.max_array_size, "SLURM_VERSION": "22.05.8"}
        config |= {"MinJobAge": f"{slurm.min_job_age} sec", "SchedulerParameters": "(null)", "DefMemPerCPU": 500}
        if slurm.max_array_tasks:
            config["SchedulerParameters"] = f"max_array_tasks={slurm.max_array_tasks}"
        return 0, "".join(f"{name} = {value}\n" for name, value in config.items()), ""
    if words == ["show", "partition"]:
        about = ({"PartitionName": name} | slurm.partitions_of({"partition": name})[0] for name in slurm.partitions)
        return 0, "".join(" ".join(map("=".join, each.items())) + "\n" for each in about), ""
    if words[0] == "show":  # The model's QOS have no limits that can be read.
        return 0, "", ""
    action, *rest = words
    changes = dict(word.split("=", 1) for word in rest) if action == "update" else {"JobId": rest[0]}
    if not (jobs := [job for id in re.findall(r"\d+(?:_\[.*?\]|_\d+)?", changes.pop("JobId")) for job in named(id)]):
        return 1, "", "Invalid job id specified\n"
    if action == "requeue" and not all(job.array.may_requeue for job in jobs):
        return 1, "", "Requested operation is presently disabled\n"
    if {"StartTime", "Dependency"} & changes.keys() and any(job.state != "PENDING" for job in jobs):
        return 1, "", "Job is no longer pending execution\n"
    is_raised = any(parse_slurm_time(changes.get("TimeLimit", "0")) > job.time_limit for job in jobs)
    if is_raised and not (is_foreign or slurm.lets_time_be_raised):
        return 1, "", "Access/permission denied\n"
    late = [job for job in jobs if job.state != "PENDING" and _FLAGS.keys() & changes.keys()]
    for job in jobs:
        if action == "requeue":
            job.requeue()
        elif action in ("hold", "release"):
            job.is_held = action == "hold"
        else:
            assert action == "update", f"the model has no scontrol {action}"
        for name, value in changes.items():
            _update(slurm, job, name, value)
    slurm.schedule_soon()
    return int(bool(late)), "", "".join(f"{job.id}: Job is no longer pending execution\n" for job in late)


def _update(slurm, job, name, value):
    if name == "StartTime":
        job.eligible = slurm.time_of(value)
    elif name == "TimeLimit":
        job.set_time_limit(parse_slurm_time(value))
    elif name in _FLAGS:
        job.changed |= {_FLAGS[name]: value} if job.state == "PENDING" else {}
    elif name == "ArrayTaskThrottle":
        job.array.throttle = int(value)
    else:
        job.array.flags[{"Dependency": "dependency", "ExcNodeList": "exclude"}[name]] = value
