"""Every keyword, listed once: its annotation gives type checkers the type, and us the converter."""

from collections.abc import Callable, Mapping, Sequence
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
    mem: _Memory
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
    time: _TimeLimit
    time_min: _TimeLimit
    tmp: Annotated[str | Literal[0] | None, values.disk_size]
    tres_bind: _Text
    tres_per_task: _Text
    uid: _Text
    use_min_nodes: _Flag
    verbose: _Flag
    wait_all_nodes: Annotated[bool | int | None, values.switch("1", "0")]
    wckey: _Text


class _OwnOptions(TypedDict, total=False):
    sbatch: str | Sequence[str] | None  # Has no converter: it is expanded into other options.
    per_call: Annotated[_PerCall | None, values.per_call]
    workers: _Count
    chunksize: _Count
    idle: Annotated[_Duration | None, units.parse_duration]
    max_running: _Count
    stop_on_error: _Boolean
    retries: Annotated[int | Retry | None, values.retries]
    launch: Annotated[Literal["srun", "once"] | None, values.one_of("srun", "once")]
    checkpoint: Annotated[str | timedelta | None, values.checkpoint]
    max_continues: _CountFromZero
    if_exists: Annotated[Literal["error", "attach", "new"] | None, values.one_of("error", "attach", "new")]
    name: Annotated[str | None, values.line]
    workdir: Annotated[_Path | None, values.workdir]
    keep: _Boolean
    mirror: _Boolean
    unattended: Annotated[bool | Mapping[str, Any] | None, values.unattended]
    after: Annotated[Any, values.one_or_many]
    cache: Annotated[bool | str | None, values.cache]
    initializer: Annotated[Callable[..., object] | None, values.function]
    initargs: Annotated[Sequence[Any] | None, values.arguments]
    python: Annotated[_Path | Sequence[_Path] | None, values.command]
    packages: Annotated[_Path | Sequence[_Path] | None, values.packages]
    setup: Annotated[str | Sequence[str] | None, values.shell_lines]
    env: Annotated[Mapping[str, _Path | int] | None, values.environment]
    ship: Annotated[bool | _Shipped | Sequence[_Shipped] | None, values.shipment]
    progress: _Boolean
    poll_interval: Annotated[float | str | timedelta | None, values.interval]
    fs_timeout: Annotated[_Duration | None, units.parse_duration]


class Options(_SbatchOptions, _OwnOptions, total=False):
    """The keywords of `map`, `sweep`, `submit`, `executor` and `options`. None unsets a default.

    Every long option of sbatch is one, with underscores, as in `mem="4G", time="2h", cpus=4, gpus=1, partition="gpu"`.
    Sizes and times need a unit. The others are slurmfun's own:

        sbatch         More flags, as a string, a list or a block of #SBATCH lines.
        per_call       A function of a call's arguments, or a list of dicts, that gives each call its own resources.
        workers        Share the calls among this many jobs. By default each call has a job.
        chunksize      How many calls a worker claims at a time.
        idle           How long an executor's worker waits for a call before it leaves. The default is "1m".
        max_running    The most jobs that may run at once.
        stop_on_error  At the first final failure, cancel the rest.
        retries        A count or a `Retry`, for calls whose jobs fail.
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

ALIASES = {"cpus": "cpus_per_task", "cluster": "clusters", "tasks_per_node": "ntasks_per_node"}

# A job can have only one of each group.
EXCLUSIVE_GROUPS = (("mem", "mem_per_cpu", "mem_per_gpu"), ("exclusive", "oversubscribe"), ("requeue", "no_requeue"))

_ASK_IN_A_SHELL = "it submits nothing. Run sbatch in a shell for that"
REFUSED = {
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
