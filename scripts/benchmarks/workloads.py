"""Every workload, with its sizes and its targets. `shrink` divides the sizes."""

from benchmarks.model import OURS, Row, Target, Trial, Workload

_LINEAR = Target("10 x a tenth", times=10, of="a tenth")


def groups(shrink: int) -> dict[str, dict[str, Workload]]:
    def size(full: int) -> int:
        return max(1, full // shrink)

    return {
        "races": {
            "one": _one_call(),
            "jobs": _job_each(size(200)),
            "packed": _packed(size(100_000), size(20_000)),
            "million": _million(size(1_000_000)),
            "sleeps": _sleeps(size(400), 80 / shrink),
        },
        "nodes": {
            "whole-nodes": _whole_nodes(size(320)),
            "large-nodes": _large_nodes(size(20), 10),
            "many-results": _large_nodes(size(150), 0.2),
            "hundred-nodes": _hundred_nodes(size(100)),
            "idle-node": _idle_worker(max(3, size(20)), is_large=True),
        },
        "sizes": {"learned-memory": _learned_memory(size(48))},
        "warm": {
            "round-trip": _round_trip(max(2, size(1000))),
            "after-a-pause": _round_trip(max(2, size(10)), pause=5),
            "burst": _burst(size(20_000)),
            "idle-worker": _idle_worker(max(3, size(20))),
            "requests": _requests(size(100_000)),
            "submit-loop": _submit_loop(size(1000)),
        },
        "overheads": {
            "commands": _commands(size(200)),
            "commands-packed": _commands(size(100_000), jobs=4),
            "reports": _reports(size(1_000_000)),
            "idle": _idle(size(10_000), max(2, size(60))),
            "import": _import(),
            "stall": _stall(size(50)),
            "stall-packed": _stall(size(1_000_000), jobs=4),
        },
        "cache": {
            "all-cached": _all_cached(size(10_000), size(1000)),
            "own-files": _own_files(size(10_000)),
            "large-file": _large_file(2 * 10**9),
            "first-time": _first_time(size(100_000)),
            "record-size": _record_size(),
            "fingerprint": _fingerprint(size(10**9)),
        },
        "pipelines": {
            "hand-over": _hand_over(max(2, size(8))),
            "large-values": _large_values(size(2 * 10**9)),
            "two-stages": _two_stages(size(100_000)),
            "uneven-stages": _uneven_stages(size(60), 30 / shrink),
        },
        "ssh": {
            "latency": _latency(size(200)),
            "download": _download(size(500_000_000)),
            "upload": _upload(size(2 * 10**9)),
            "second-map": _second_map("numpy"),
            "second-map-torch": _second_map("torch"),
        },
        "scale": {
            "submit-limit": _submit_limit(size(2000), size(1500)),
            "many-runs": _many_runs(size(100)),
            "ten-million": _ten_million(size(1_000_000)),
            "service": _service(size(400)),
            "streaming": _streaming(200, size(50_000_000)),
        },
    }


def _time(*targets: Target) -> Row:
    return Row("seconds", "time", "s", targets)


def _memory(*targets: Target) -> Row:
    return Row("megabytes", "driver's peak memory", "MB", targets)


def _trivial(calls: int, jobs: int | None, *peers: str) -> dict[str, Trial]:
    return {name: Trial("races.trivial", contender=name, calls=calls, jobs=jobs) for name in (OURS, *peers)}


def _times_submitit(factor: float) -> Target:
    return Target(f"{factor} x submitit", times=factor, of="submitit")


def _short_race(title: str, trials: dict[str, Trial], rows: list[Row]) -> Workload:
    return Workload(title, trials, rows, repeats=15, uses_means=True)


def _one_call() -> Workload:
    return _short_race("1 trivial call", _trivial(1, None, "submitit", "dask"), [_time(_times_submitit(0.7))])


def _job_each(calls: int) -> Workload:
    trials = _trivial(calls, None, "submitit") | {
        "bare Slurm": Trial("races.bare_slurm", contender="bare", calls=calls)
    }
    row = _time(_times_submitit(0.4), Target("1.4 x bare Slurm", times=1.4, of="bare Slurm"))
    return Workload(f"{calls:,} trivial calls, a job each", trials, [row])


def _packed(calls: int, dask_calls: int) -> Workload:
    dask = f"dask on {dask_calls:,}"
    trials = _trivial(calls, 4, "submitit") | {dask: Trial("races.trivial", contender="dask", calls=dask_calls, jobs=4)}
    rate = Target("100 x dask's rate", times=calls / dask_calls / 100, of=dask)
    return _short_race(f"{calls:,} trivial calls, 4 jobs", trials, [_time(_times_submitit(0.65), rate)])


def _million(calls: int) -> Workload:
    rows = [_time(_times_submitit(1.3)), _memory(Target("300 MB", 300))]
    return _short_race(f"{calls:,} trivial calls, 4 jobs", _trivial(calls, 4, "submitit"), rows)


def _sleeps(calls: int, total: float) -> Workload:
    trials = {
        name: Trial("races.sleeps", contender=name, calls=calls, jobs=8, total_seconds=total)
        for name in (OURS, "submitit", "dask")
    }
    target = Target(f"1.2 x the ideal {total / 8:g} s", 1.2 * total / 8)
    return Workload(f"{calls:,} log-normal sleeps, longest first, {total:g} s in all, 8 jobs", trials, [_time(target)])


def _whole_nodes(calls: int) -> Workload:
    trials = {name: Trial("nodes.sleeps", contender=name, calls=calls, seconds=0.5) for name in (OURS, "dask")}
    row = _time(Target(f"1.25 x the ideal {calls / 32:g} s", 1.25 * calls / 32))
    return Workload(f"{calls:,} sleeps of 0.5 s, two whole nodes of 8 cores", trials, [row], 5, uses_means=True)


def _large_nodes(calls_per_slot: int, seconds: float) -> Workload:
    trials = {OURS: Trial("nodes.busy", calls_per_slot=calls_per_slot, seconds=seconds)}
    rows = [
        Row("idle", "idle slots", "%", (Target("5%", 5),) if seconds >= 10 else ()),
        Row("cpu", "driver's CPU", "%"),
    ]
    return Workload(f"{256 * calls_per_slot:,} sleeps of {seconds:g} s, two nodes of 128 slots", trials, rows, 1)


def _hundred_nodes(calls_per_slot: int) -> Workload:
    trials = {OURS: Trial("nodes.simulated", nodes=100, slots=128, calls_per_slot=calls_per_slot, seconds=10)}
    title = f"Simulated: {12_800 * calls_per_slot:,} calls of 5 to 15 s, 100 nodes of 128 slots"
    return Workload(title, trials, [Row("idle", "idle slots", "%", (Target("5%", 5),))], 1)


def _learned_memory(calls: int) -> Workload:
    rows = []
    for run in ("first", "second"):
        rows += [Row(run, f"share used in the {run} run", "%"), Row(f"{run} kills", "jobs killed", "")]
    title = f'{calls} calls of 600 to 700 MB with mem="auto", four at once, where the default is 500M'
    return Workload(title, {OURS: Trial("sizes.twice", calls=calls)}, rows, repeats=1)


def _round_trip(calls: int, pause: float = 0) -> Workload:
    trials = {name: Trial("warm.round_trip", contender=name, calls=calls, pause=pause) for name in (OURS, "dask")}
    targets = () if pause else (Target("2 x dask", times=2, of="dask"),)
    title = f"{calls:,} round trips to a warm worker" + (f", each after {pause:g} s without a call" if pause else "")
    return Workload(title, trials, [Row("mean", "mean", "ms", targets), Row("median", "median", "ms")])


def _burst(calls: int) -> Workload:
    trials = {name: Trial("warm.burst", contender=name, calls=calls, jobs=4) for name in (OURS, "dask")}
    target = Target("10 x dask's rate", times=0.1, of="dask")
    return Workload(f"{calls:,} calls of `submit` on 4 warm workers", trials, [_time(target)])


def _idle_worker(seconds: int, *, is_large: bool = False) -> Workload:
    row = Row("calls", "file system calls a second", "", (Target("5", 5),))
    trials = {OURS: Trial("warm.idle_worker", seconds=seconds, is_large=is_large)}
    return Workload("An idle node of 128 slots" if is_large else "An idle worker", trials, [row], repeats=1)


def _requests(requests: int) -> Workload:
    rows = []
    for name, caption, unit in [("megabytes", "memory", "MB"), ("files", "files", ""), ("disk", "disk", "MB")]:
        rows.append(Row(f"first {name}", f"{caption} at most, in the first tenth", unit))
        rows.append(Row(name, "in the last tenth, as a multiple of that", "", (Target("1.1", 1.1),)))
    trials = {OURS: Trial("warm.service", requests=requests, clients=50)}
    return Workload(f"A service answers {requests:,} requests of 50 clients", trials, rows, repeats=1)


def _submit_loop(calls: int) -> Workload:
    rows = [Row("cpu", "CPU of the driver's own process for each", "ms", (Target("20 ms", 20),))]
    rows.append(Row("lines", "lines printed", "", (Target("2", 2),)))
    trials = {OURS: Trial("warm.loop_of_submits", calls=calls)}
    return Workload(f"A loop of {calls:,} `slurmfun.submit`", trials, rows, repeats=1)


def _shape(calls: int, jobs: int | None) -> str:
    return f"{calls:,} trivial calls, {f'{jobs} jobs' if jobs else 'a job each'}"


def _commands(calls: int, jobs: int | None = None) -> Workload:
    rows = [Row("all", "Slurm commands", ""), *(Row(name, f"of which {name}", "") for name in ("sbatch", "squeue"))]
    return Workload(_shape(calls, jobs), {OURS: Trial("overheads.commands", calls=calls, jobs=jobs)}, rows, repeats=1)


def _reports(count: int) -> Workload:
    rows = [Row("seconds", "time in the call", "s", (Target("2 s", 2),)), Row("bytes", "bytes left on the disk", "")]
    return Workload(f"{count:,} reports from one call", {OURS: Trial("overheads.reports", count=count)}, rows)


def _idle(jobs: int, seconds: int) -> Workload:
    rows = [
        Row("all", "CPU of the driver, its helper and their Slurm commands", "%", (Target("2% of a core", 2),)),
        Row("own", "of which the driver's own process", "%"),
    ]
    trial = Trial("overheads.idle_cpu", jobs=jobs, seconds=seconds)
    return Workload(f"{jobs:,} jobs wait, in the {seconds} s after their submission", {OURS: trial}, rows, repeats=1)


def _import() -> Workload:
    rows = [Row("import", "time", "ms", (Target("50 ms", 50),)), Row("first use", "then loading `slurmfun.map`", "ms")]
    return Workload("`import slurmfun`", {OURS: Trial("importing.import_time")}, rows, repeats=9)


def _stall(calls: int, jobs: int | None = None) -> Workload:
    rows = [Row("stall", "longest stall of the awaiting loop", "ms", (Target("50 ms", 50),))]
    rows.append(Row("machine", "longest stall of an idle process beside it", "ms"))
    return Workload(_shape(calls, jobs), {OURS: Trial("overheads.loop_stall", calls=calls, jobs=jobs)}, rows)


def _all_cached(calls: int, runs: int) -> Workload:
    trials = {
        label: Trial("caching.all_cached", contender=contender, calls=max(10, calls), other_runs=other_runs)
        for label, contender, other_runs in [
            (OURS, OURS, runs),
            ("no other runs", OURS, 0),
            ("joblib.Memory", "joblib", 0),
        ]
    }
    return Workload(f"A sweep of {calls:,} cached calls, beside {runs:,} other runs", trials, [_time(Target("2 s", 2))])


def _own_files(calls: int) -> Workload:
    rows = [_time(Target("2 s", 2)), Row("first", "time of the run that computed them", "s")]
    trials = {OURS: Trial("caching.own_files", calls=calls)}
    return Workload(f"{calls:,} cached calls that each read a small file of their own", trials, rows)


def _large_file(size: int) -> Workload:
    rows = [_time(), Row("read", "read by the driver and its helper", "MB", (Target("100 MB", 100),))]
    trials = {OURS: Trial("caching.large_file", size=size)}
    return Workload(f"100 cached calls that read one unchanged file of {size / 1e9:g} GB", trials, rows)


def _first_time(calls: int) -> Workload:
    trials = {
        label: Trial("caching.first_time", calls=calls, cache=cache)
        for label, cache in [(OURS, True), ("no cache", False)]
    }
    # That is 1.2 times what it was before jobs recorded anything, when the fingerprints alone made it 1.37.
    row = _time(Target("1.6 x no cache", times=1.6, of="no cache"))
    return _short_race(f"{calls:,} trivial calls with cache=True, the first time", trials, [row])


def _record_size() -> Workload:
    rows = [
        Row("size", "a call's record", "kB", (Target("10 kB", 10),)),
        Row("files", "files that four jobs share", ""),
    ]
    return Workload("A call that imports PyTorch", {OURS: Trial("caching.record_size")}, rows)


def _fingerprint(size: int) -> Workload:
    trials = {name: Trial("caching.shared_array", contender=name, size=size, calls=100) for name in (OURS, "sha256")}
    target = Target("2 x its SHA-256", times=2, of="sha256")
    return Workload(f"The fingerprints of 100 calls that share an array of {size / 1e9:g} GB", trials, [_time(target)])


def _hand_over(calls: int) -> Workload:
    row = Row("seconds", "longest time from an input's return to its call's submission", "s", (Target("2 s", 2),))
    return Workload(f"Two stages of {calls} calls", {OURS: Trial("pipelines.hand_over", calls=calls)}, [row])


def _large_values(size: int) -> Workload:
    trials = {OURS: Trial("pipelines.large_values", size=size), "4 bytes": Trial("pipelines.large_values", size=4)}
    row = _memory(Target("50 MB more", plus=50, of="4 bytes"))
    return Workload(f"{size / 1e9:g} GB from one stage to the next", trials, [row])


def _two_stages(calls: int) -> Workload:
    trials = {label: Trial("pipelines.packed", stages=n, calls=calls) for label, n in ((OURS, 2), ("one stage", 1))}
    return Workload(f"Two stages of {_shape(calls, 4)}", trials, [_time(Target("3 x one", times=3, of="one stage"))])


def _uneven_stages(calls: int, seconds: float) -> Workload:
    peers = ("dask", "three maps in turn")
    trials = {
        name: Trial("pipelines.uneven", contender=name, calls=calls, jobs=12, seconds_a_stage=seconds)
        for name in (OURS, *peers)
    }
    title = f"Three stages of {calls} log-normal sleeps, {seconds:g} s a stage, 12 jobs"
    return Workload(title, trials, [_time(*(Target(name, of=name) for name in peers))])


def _latency(calls: int) -> Workload:
    trials = {OURS: Trial("remote.far_away", calls=calls, round_trip=0.1), "login node": _trivial(calls, None)[OURS]}
    target = Target("login node + 3 s", plus=3, of="login node")
    return Workload(f"{_shape(calls, None)}, over SSH with a 100 ms round trip", trials, [_time(target)])


def _download(size: int) -> Workload:
    trials = {OURS: Trial("remote.large_result", size=size), "scp": Trial("remote.scp", size=size)}
    row = Row("seconds", "time from the function's return", "s", (Target("2 x scp", times=2, of="scp"),))
    return Workload(f"A {size / 1e6:g} MB result over SSH", trials, [row])


def _upload(size: int) -> Workload:
    sizes = {OURS: (OURS, size), "scp": ("scp", size), "4 bytes": (OURS, 4)}
    trials = {label: Trial("remote.upload", contender=name, size=its) for label, (name, its) in sizes.items()}
    rows = [_time(Target("2 x scp", times=2, of="scp")), _memory(Target("100 MB more", plus=100, of="4 bytes"))]
    return Workload(f"Uploading a File of {size / 1e9:g} GB", trials, rows)


def _second_map(library: str) -> Workload:
    options = {OURS: "auto", "without": None}
    trials = {label: Trial("remote.second_map", packages=each, library=library) for label, each in options.items()}
    rows = [Row("first", "the first is submitted after", "s")]
    rows.append(Row("seconds", "the second", "s", (Target("0.3 s more", plus=0.3, of="without"),)))
    return Workload(f'Two scripts map with {library} and `packages="auto"`, over SSH', trials, rows, repeats=5)


def _submit_limit(tenth: int, limit: int) -> Workload:
    sizes = {OURS: 10 * tenth, "a tenth": tenth}
    trials = {label: Trial("scale.under_submit_limit", calls=calls, limit=limit) for label, calls in sizes.items()}
    title = f"{_shape(10 * tenth, None)}, MaxArraySize=1001, at most {limit:,} submitted"
    cpu = Row("cpu", "CPU of the driver and its helper", "s", (_LINEAR,))
    return Workload(title, trials, [_time(_LINEAR), cpu, _memory(_LINEAR)], repeats=1)


def _many_runs(runs: int) -> Workload:
    trials = {OURS: Trial("scale.runs_at_once", runs=runs), "as one run": _trivial(2 * runs, None)[OURS]}
    return Workload(f"{runs:,} runs of 2 jobs, awaited at once", trials, [_time(), _memory()], repeats=1)


def _ten_million(tenth: int) -> Workload:
    trials = _trivial(10 * tenth, 4) | {"a tenth": _trivial(tenth, 4)[OURS]}
    return Workload(_shape(10 * tenth, 4), trials, [_time(_LINEAR), _memory(_LINEAR)], repeats=1)


def _service(maps: int) -> Workload:
    rows = [
        Row("megabytes", "growth in memory", "MB", (Target("5 MB", 5),)),
        *(Row(name, f"growth in {name}", "", (Target("none"),)) for name in ("threads", "descriptors")),
    ]
    trials = {OURS: Trial("scale.service", maps=maps, at_once=4)}
    return Workload(f"A warm service runs {maps:,} more maps of 1,000 calls", trials, rows, repeats=1)


def _streaming(calls: int, size: int) -> Workload:
    rows = [_time(), _memory(Target("100 MB + 8 results", 100 + 8 * size / 1e6))]
    trials = {OURS: Trial("scale.streaming", calls=calls, size=size)}
    return Workload(f"Iterating over {calls} results of {size / 1e6:g} MB", trials, rows, repeats=1)
