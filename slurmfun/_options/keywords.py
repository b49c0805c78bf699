"""Every keyword, listed once: its annotation gives type checkers the type, and us its converter and rules."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from os import PathLike
from types import ModuleType
from typing import Annotated, Any, Literal, TypedDict

from slurmfun._options import units, values
from slurmfun._options.retry import Retry

_Path = str | PathLike[str]
_Duration = str | timedelta | Literal[0]
_PerCall = Callable[..., Mapping[str, Any] | None] | Sequence[Mapping[str, Any]]
_Shipped = _Path | ModuleType

_Text = Annotated[str | int | PathLike[str] | Sequence[str] | None, values.text]
_Setting = Annotated[str | Sequence[str] | None, values.setting]
_Verbatim = Annotated[_Path | None, values.verbatim]
_Line = Annotated[_Path | None, values.line]
_Boolean = Annotated[bool | None, values.boolean]
_Flag = Annotated[bool | None, values.flag]
_FlagOrText = Annotated[bool | int | str | Sequence[str] | None, values.flag_or_text]
_Count = Annotated[int | None, values.at_least(1)]
_CountFromZero = Annotated[int | None, values.at_least(0)]
_Gpus = Annotated[int | str | Sequence[str] | None, values.gpus]
_Memory = Annotated[str | Literal[0] | None, units.parse_size]
_TimeLimit = Annotated[_Duration | None, units.parse_time_limit]


class _SbatchOptions(TypedDict, total=False):
    """sbatch's long options from Slurm 20.11 to 26.05, less those in REFUSED."""

    account: _Text
    acctg_freq: _Text
    batch: _Text
    bb: _Verbatim
    bbf: _Verbatim
    begin: _Text
    chdir: _Line
    cluster: _Text
    cluster_constraint: _Text
    clusters: _Text
    comment: _Verbatim
    consolidate_segments: _Flag
    constraint: _Text
    container: _Verbatim
    container_id: _Text
    contiguous: _Flag
    core_spec: _CountFromZero
    cores_per_socket: _Count
    cpu_freq: _Text
    cpus: _Count
    cpus_per_gpu: _Count
    cpus_per_task: _Count
    deadline: _Text
    delay_boot: Annotated[_Duration | None, values.delay]
    dependency: _Text
    distribution: _Setting
    error: _Verbatim
    exclude: _Text
    exclusive: Annotated[bool | Literal["user", "mcs", "topo", "prefer"] | None, values.exclusive]
    export: _Text
    export_file: _Verbatim
    external: _Flag
    extra: _Verbatim
    extra_node_info: _Text
    get_user_env: _FlagOrText
    gid: _Text
    gpu_bind: _Setting
    gpu_freq: _Text
    gpus: _Gpus
    gpus_per_node: _Gpus
    gpus_per_socket: _Gpus
    gpus_per_task: _Gpus
    gres: _Setting
    gres_flags: _Text
    hint: _Setting
    hold: _Flag
    ignore_pbs: _Flag
    input: _Verbatim
    job_name: _Line
    kill_on_invalid_dep: Annotated[bool | Literal["yes", "no"] | None, values.switch("yes", "no")]
    licenses: _Text
    mail_type: Annotated[str | Sequence[str] | None, values.mail_types]
    mail_user: _Text
    mcs_label: _Text
    mem: Annotated[str | Literal[0] | None, units.size_or_auto]
    mem_bind: _Setting
    mem_per_cpu: _Memory
    mem_per_gpu: _Memory
    mem_update: _Text
    mincpus: _Count
    network: _Text
    nice: _FlagOrText
    no_kill: _FlagOrText
    no_requeue: _Flag
    nodefile: _Verbatim
    nodelist: _Text
    nodes: Annotated[int | str | None, values.nodes]
    ntasks: _Count
    ntasks_per_core: _Count
    ntasks_per_gpu: _Count
    ntasks_per_node: _Count
    ntasks_per_socket: _Count
    ntasks_per_tres: _Count
    oom_kill_step: _FlagOrText
    open_mode: Annotated[Literal["append", "truncate"] | None, values.one_of("append", "truncate")]
    output: _Verbatim
    overcommit: _Flag
    oversubscribe: _Flag
    partition: _Text
    power: _Text
    prefer: _Text
    priority: _Text
    profile: _Text
    propagate: _FlagOrText
    qos: _Text
    reboot: _Flag
    requeue: Annotated[bool | Literal["expedite"] | None, values.requeue]
    reservation: _Text
    resources: _Text
    resv_ports: _FlagOrText
    runtime: _Text
    segment: _Count
    signal: _Text
    sockets_per_node: _Count
    spread_job: _Flag
    spread_segments: _Flag
    stepmgr: _Flag
    switches: _Text
    tasks_per_node: _Count
    thread_spec: _CountFromZero
    threads_per_core: _Count
    time: Annotated[_Duration | None, units.time_limit_or_auto]
    time_min: _TimeLimit
    tmp: Annotated[str | Literal[0] | None, values.disk_size]
    tres_bind: _Text
    tres_per_task: _Text
    uid: _Text
    use_min_nodes: _Flag
    verbose: _Flag
    wait_all_nodes: Annotated[bool | int | None, values.switch("1", "0")]
    wckey: _Text


@dataclass(frozen=True)
class Rules:
    """All that is to be known about one of slurmfun's own options, apart from its type. `rules.py` applies it."""

    # The class in `_format/settings.py` that has a field of the option's name, if a run must remember the option.
    stored_in: Literal["Policy", "Environment"] | None = None
    needs: str = ""  # The option without which it has no meaning.
    excludes: Mapping[str, str] = field(default_factory=dict)  # The options that it cannot go with, and why.
    harmless: object = False  # With this value it needs and excludes nothing, and an executor takes it.
    for_scripts: bool = False  # Whether `sbatch` takes it.
    # Where one of these is given, the option is refused with that advice.
    not_for_resubmit: str = ""
    not_for_executor: str = ""
    not_for_hydra: str = ""


_START_A_NEW_RUN = "for another value, start a new run with map"
_NEEDS_OWN_JOBS = "since it needs a job for each call; use max_running="
_DOES_THAT_ITSELF = "since it sends its own signal and requeues the job"


class _OwnOptions(TypedDict, total=False):
    """Each has its type, the converter that checks its value, and its rules."""

    sbatch: str | Sequence[str] | None  # Has no converter: it is expanded into other options.

    # How calls are given to jobs.
    per_call: Annotated[
        _PerCall | None,
        values.per_call,
        Rules(
            excludes={"workers": "since it needs a job for each call. Use one map for each set of resources."},
            not_for_resubmit="resubmit each kind of call with its own options",
            not_for_executor="make an executor for each kind of call",
        ),
    ]
    size: Annotated[
        Callable[..., float] | None,
        values.size,
        Rules(
            excludes={"workers": "since a worker has the same memory for all of its calls. Use max_running="},
            not_for_resubmit=_START_A_NEW_RUN,
            not_for_executor="its jobs do not learn their sizes",
        ),
    ]
    workers: Annotated[_Count, Rules("Policy")]
    slots: Annotated[
        int | Literal["auto"] | Mapping[str, float | str] | None,
        values.slots,
        Rules(
            "Policy",
            excludes={
                "per_call": "since its calls share their jobs. Use one map for each set of resources.",
                "launch": "since it starts its own processes on all of a job's nodes",
            },
        ),
    ]
    chunksize: Annotated[_Count, Rules("Policy", needs="workers")]
    idle: Annotated[_Duration | None, units.parse_duration, Rules("Policy", needs="workers")]
    max_running: Annotated[_Count, Rules("Policy")]
    launch: Annotated[
        Literal["srun", "once"] | None,
        values.one_of("srun", "once"),
        Rules("Policy", excludes={"workers": _NEEDS_OWN_JOBS}, harmless="once"),
    ]
    after: Annotated[Any, values.one_or_many, Rules(not_for_resubmit=_START_A_NEW_RUN)]

    # What happens when calls fail, or run out of time.
    stop_on_error: Annotated[
        _Boolean,
        Rules(
            "Policy",
            not_for_executor="its futures are independent; call shutdown(cancel_futures=True) when one fails",
        ),
    ]
    retries: Annotated[int | Retry | None, values.retries, Rules("Policy")]
    time_per_call: Annotated[str | timedelta | None, values.time_per_call, Rules("Policy")]
    checkpoint: Annotated[
        str | timedelta | None,
        values.checkpoint,
        Rules(
            "Policy",
            excludes={"signal": _DOES_THAT_ITSELF, "no_requeue": _DOES_THAT_ITSELF},
        ),
    ]
    max_continues: Annotated[_CountFromZero, Rules("Policy", needs="checkpoint")]

    # How the run is kept and found.
    name: Annotated[str | None, values.line, Rules(for_scripts=True, not_for_resubmit=_START_A_NEW_RUN)]
    if_exists: Annotated[
        Literal["error", "attach", "new"] | None,
        values.one_of("error", "attach", "new"),
        Rules(needs="name", harmless="new", not_for_resubmit=_START_A_NEW_RUN),
    ]
    workdir: Annotated[_Path | None, values.workdir, Rules(for_scripts=True, not_for_resubmit=_START_A_NEW_RUN)]
    keep: Annotated[_Boolean, Rules(harmless=True, not_for_resubmit=_START_A_NEW_RUN)]
    mirror: Annotated[_Boolean, Rules("Policy")]
    cache: Annotated[
        bool | str | None,
        values.cache,
        Rules(
            "Policy",
            excludes={"keep": "which deletes the results that later runs would reuse"},
            not_for_resubmit=_START_A_NEW_RUN,
            not_for_executor="use map, sweep or Cluster.submit, whose runs are kept",
            not_for_hydra="Hydra gives each task a new output directory, which a stored result would leave empty",
        ),
    ]

    # How a job starts.
    python: Annotated[_Path | Sequence[_Path] | None, values.command, Rules("Environment")]
    packages: Annotated[_Path | Sequence[_Path] | None, values.packages, Rules("Environment")]
    setup: Annotated[str | Sequence[str] | None, values.shell_lines, Rules("Environment")]
    env: Annotated[Mapping[str, _Path | int] | None, values.environment, Rules("Environment", for_scripts=True)]
    ship: Annotated[bool | _Shipped | Sequence[_Shipped] | None, values.shipment, Rules("Environment")]
    initializer: Annotated[Callable[..., object] | None, values.function, Rules()]
    initargs: Annotated[Sequence[Any] | None, values.arguments, Rules(needs="initializer", harmless=[])]

    # How the run is followed.
    unattended: Annotated[bool | Mapping[str, Any] | None, values.unattended, Rules("Policy")]
    progress: Annotated[_Boolean, Rules()]
    poll_interval: Annotated[float | str | timedelta | None, values.interval, Rules("Policy", for_scripts=True)]
    fs_timeout: Annotated[_Duration | None, units.parse_duration, Rules("Policy")]


class Options(_SbatchOptions, _OwnOptions, total=False):
    """The keywords of `map`, `sweep`, `submit`, `executor` and `options`. None unsets a default.

    Every long option of sbatch is one, with underscores, as in `mem="4G", time="2h", cpus=4, gpus=1, partition="gpu"`.
    Sizes and times need a unit, and `mem="auto"` and `time="auto"` are learned. The others are slurmfun's own:

        sbatch         More flags, as a string, a list or a block of #SBATCH lines.
        per_call       A function of a call's arguments, or a list of dicts, that gives each call its own resources.
        size           A function of a call's arguments that gives a number, with which "auto" sizes grow.
        workers        Share the calls among this many jobs. By default each call has a job.
        slots          Run several calls at once on each node: a count, "auto", or a dict of "cpus", "gpus" and "mem".
        chunksize      How many calls a worker claims at a time.
        idle           How long an executor's worker waits for a call before it leaves. The default is "1m".
        max_running    The most jobs that may run at once.
        stop_on_error  At the first final failure, cancel the rest.
        retries        A count or a `Retry`, for calls whose jobs fail.
        time_per_call  Stop a call that runs for longer than this. Its job goes on.
        launch         For several tasks or nodes: "srun" runs the call on every rank, and "once" runs it once.
        checkpoint     Warn the call this long before its time limit, so that it can save and raise `Continue`.
        max_continues  How often it may do so. The default is 10.
        name           What `attach` finds the run by. The default is the function's name.
        if_exists      "error", "attach" or "new", for when an unfinished run has that name.
        workdir        Where runs are stored. The nodes must see it. The default is ~/.slurmfun.
        cache          True, or a label, reuses the results of the same calls in earlier runs.
        after          Runs, calls, jobs or job ids that must have succeeded first.
        unattended     True lets a small job carry the run on when this process has gone.
        mirror         Over SSH, False keeps no copy of the results on this machine.
        keep           False deletes the run once every result has been fetched.
        python         The command that starts Python in a job.
        packages       "auto", a list of requirements or a file of them, from which the jobs' environment is built.
        setup          Shell lines to run before Python, such as "module load cuda".
        env            Extra environment variables.
        ship           More modules or folders to carry along. False carries none.
        initializer    A function that runs once in each job.
        initargs       A tuple of its arguments.
        progress       True or False forces the live display on or off.
        poll_interval  The seconds between queries to Slurm. By default they adapt.
        fs_timeout     How long a written file may stay invisible on the shared disk. The default is "2m".
    """


SBATCH_OPTIONS: frozenset[str] = _SbatchOptions.__optional_keys__
OWN_OPTIONS: frozenset[str] = _OwnOptions.__optional_keys__
CONVERTERS: dict[str, values.Converter] = {
    name: annotation.__metadata__[0] for name, annotation in Options.__annotations__.items() if name != "sbatch"
}
RULES: dict[str, Rules] = {
    name: annotation.__metadata__[1] for name, annotation in _OwnOptions.__annotations__.items() if name != "sbatch"
}

ALIASES = {"cpus": "cpus_per_task", "cluster": "clusters", "tasks_per_node": "ntasks_per_node"}

MEMORY_OPTIONS = ("mem", "mem_per_cpu", "mem_per_gpu")

# A job can have only one of each group.
EXCLUSIVE_GROUPS = (MEMORY_OPTIONS, ("exclusive", "oversubscribe"), ("requeue", "no_requeue"))

_ASK_IN_A_SHELL = "it submits nothing. Run sbatch in a shell for that"
REFUSED = {
    "timeout": "for a limit on each call give time_per_call=, and for one on each job give time=",
    "array": "slurmfun makes the arrays. Map over the indices, and limit them with max_running",
    "wrap": "slurmfun writes the job's script. Put shell lines in setup, or submit a script with sbatch()",
    "wait": "it would block the submission. Call wait() or result() on what you get back",
    "parsable": "slurmfun reads sbatch's output itself. The job's id is job.id",
    "quiet": "it would hide the job's id. For less output, pass progress=False",
    "test_only": "it submits nothing. Call estimate() with the same options",
    "autocomplete": _ASK_IN_A_SHELL,
    "help": _ASK_IN_A_SHELL,
    "usage": _ASK_IN_A_SHELL,
    "version": _ASK_IN_A_SHELL,
}
