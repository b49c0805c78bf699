"""The batch script that starts a worker. Slurm and the local scheduler run the same one."""

import re
import shlex
from typing import NamedTuple

from slurmfun._format.layout import ALLOCATION_VARIABLE, EXIT_BROKEN, STEP_VARIABLE, Layout
from slurmfun._format.settings import Environment, Settings
from slurmfun._options import with_env
from slurmfun._worker.context import CONTINUING, TERMINATED, WARNED

WARNING_SIGNAL = "USR1"

# Bash, or this script, would refuse or change a variable with one of these names, so only Python is given it.
_SHELLS_OWN = re.compile(
    r"BASH(OPTS|PID|_\w+)|E?UID|PPID|GROUPS|S?RANDOM|(EPOCH)?SECONDS|EPOCHREALTIME|LINENO|HISTCMD|FUNCNAME|DIRSTACK"
    r"|PIPESTATUS|SHELLOPTS|SHLVL|OPTIND|(OLD)?PWD|IFS|_|slurmfun_\w+"
)

# The local scheduler passes the job's id as an argument. With both streams on one descriptor, its
# offset tells where each call's output begins. PATH is kept for the script's own commands, as `env` may replace it.
_IDENTITY = """\
slurmfun_job=${1:-${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}}
slurmfun_restart=${SLURM_RESTART_COUNT:-0}
slurmfun_local=$#
slurmfun_path=$PATH
set --
exec 2>&1"""

# $HOSTNAME may be the login node's. The port is below the range that Linux hands out to outgoing connections.
_MASTER_ADDRESS = "export MASTER_ADDR=$(uname -n) MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))"

# The listener is given the directory to make, and the job's id. A grace time may have begun before it was listening.
_LISTENER = """\
trap 'mkdir -p "$0"; exit 0' TERM
read -r preempted started < <(SLURM_TIME_FORMAT=%s squeue --noheader --jobs="$1" --Format=PreemptTime,StartTime)
[[ $preempted$started =~ ^[0-9]+$ ]] && ((preempted >= started)) && kill $$
sleep 2147483647 &
wait"""

# When a preempted job's grace time begins, Slurm signals only its steps, so one is started to listen. It is started
# again if it fails, as it does when the signal comes too early. Before 22.05 it would keep the call's own steps from
# starting.
_LISTEN_IN_A_STEP = f"""\
if [[ $slurmfun_local = 0 && $(srun --version 2>&1) =~ \\ ([0-9]+)\\. ]] && ((BASH_REMATCH[1] >= 22)); then
    (
        trap 'kill $!; exit' TERM
        for pause in 1 2 4 8 16; do
            srun --overlap --nodes=1 --ntasks=1 --mpi=none --export=ALL --job-name=slurmfun-listener \\
                /bin/bash -c {shlex.quote(_LISTENER)} "$slurmfun_signals/{TERMINATED}" "$slurmfun_job" &
            wait $! && exit
            sleep $pause &
            wait $!
        done
    ) </dev/null &>/dev/null &
    trap "kill $! 2>/dev/null" EXIT
    disown
fi"""

# One task on each node gets all that the job has there. For that, srun must not see what was asked for each task.
# A step is not always given all of the job's GPUs, so they are asked for wherever each node must have as many.
_STEP_ON_EACH_NODE = f"""\
slurmfun_step=()
if ((! slurmfun_local && SLURM_JOB_NUM_NODES > 1)) || [[ ${{{ALLOCATION_VARIABLE}:-}} ]]; then
    slurmfun_srun=$(PATH=$PATH:$slurmfun_path type -P srun)
    slurmfun_step=("$slurmfun_srun" --nodes=$SLURM_JOB_NUM_NODES --ntasks=$SLURM_JOB_NUM_NODES --ntasks-per-node=1
        --kill-on-bad-exit=1 --wait=0 --mpi=none --cpu-bind=none --export=ALL
        ${{{ALLOCATION_VARIABLE}:+--overlap --job-name="$slurmfun_job ${{0#"${{0%/*/*/*}}"}}"}})
    slurmfun_gpus=${{SLURM_GPUS_PER_TASK:-0}}
    slurmfun_gpus=${{SLURM_GPUS:-$((${{slurmfun_gpus##*:}} * ${{SLURM_NTASKS:-0}}))}}
    slurmfun_gpus=${{slurmfun_gpus##*:}}
    slurmfun_even=$((${{SLURM_GPUS_ON_NODE:-0}} * SLURM_JOB_NUM_NODES))
    if ((slurmfun_even && (! slurmfun_gpus || slurmfun_gpus == slurmfun_even))); then
        slurmfun_step+=(--gpus-per-node=$SLURM_GPUS_ON_NODE)
        unset SLURM_GPUS SLURM_GPUS_PER_SOCKET
    fi
    unset SLURM_CPUS_PER_TASK SRUN_CPUS_PER_TASK SLURM_CPUS_PER_GPU SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK \\
        SLURM_GPU_BIND SLURM_TRES_BIND SLURM_HINT SLURM_EXACT ${{!SLURM_NTASKS_PER_*}} ${{!SLURM_CPU_BIND*}}
    unset {ALLOCATION_VARIABLE}
    export {STEP_VARIABLE}=1
fi"""

_ACTIVATE = """\
if [[ ! -x $VIRTUAL_ENV/bin/python ]]; then
    echo "slurmfun: the environment $VIRTUAL_ENV is gone, or this node lacks the interpreter that it was built from"
    exit {exit_code}
fi
export VIRTUAL_ENV PATH=$VIRTUAL_ENV/bin:$PATH"""

# Any Python can parse this, so a wrong one says so instead of failing obscurely. It takes the current directory off
# the path, where a file could stand in for a module of the standard library.
_BOOT = """\
import sys
found = "%d.%d" % sys.version_info[:2]
if found != {version!r}:
    sys.stderr.write("slurmfun: the job has Python %s, but the function was pickled by Python {version}\\n" % found)
    sys.exit({exit_code})
package = sys.argv.pop(1)
sys.path[:] = [package] + list(filter(None, sys.path)) + [package + "/spares"]
from {module} import main
main()"""


class Python(NamedTuple):
    """How a script starts Python."""

    environment: Environment
    version: str
    bundle: str  # The path of the zip file with slurmfun.


def quote(text: str) -> str:
    """sbatch refuses a script that has a carriage return at the end of a line, so those are spelt out."""
    return shlex.quote(text).replace("\r", "'$'\\r''")


def render(layout: Layout, submission: int, settings: Settings, directory: str, cpus: object) -> str:
    policy, function = settings.policy, settings.program.function
    python = Python(settings.environment, function.python_version, f"{layout.packages}/{function.package}")
    find_built = f"IFS= read -r VIRTUAL_ENV < {quote(layout.uses(settings.environment.name()))}"
    preparation, command = _start_python(python, find_built, "slurmfun._worker.main", layout.root, str(submission))
    command += ' "$slurmfun_job" "$slurmfun_restart"'
    # The command comes first: sbatch looks for #SBATCH lines only until then.
    lines = ["#!/bin/bash", _IDENTITY]
    if policy.checkpoint:
        lines.append(_relay_signals(layout))
    if policy.checkpoint and policy.launch != "srun":  # Workers that srun has started hear the signal themselves.
        is_one_node = "((${SLURM_JOB_NUM_NODES:-1} == 1)) && " if policy.slots else ""
        lines.append(is_one_node + _LISTEN_IN_A_STEP)
    # Slurm itself would quietly start in /tmp instead, and the call's files would land there.
    message = quote(f"slurmfun: the node cannot enter {directory}; name another directory with chdir=")
    lines.append(f"cd {quote(directory)} || {{ printf '%s\\n' {message}; exit {EXIT_BROKEN}; }}")
    if policy.launch == "srun":
        lines.append(_MASTER_ADDRESS)
        # Slurm 22.05 and 23.02 do not pass the job's CPUs on to srun.
        share = f" --cpus-per-task={quote(str(cpus))}" if cpus else ""
        command = f'"$(PATH=$PATH:$slurmfun_path type -P srun)" --kill-on-bad-exit=1 --export=ALL{share} {command}'
    lines += preparation
    if policy.slots:
        lines.append(_STEP_ON_EACH_NODE)
        command = f'${{slurmfun_step[@]+"${{slurmfun_step[@]}}"}} {command}'
    lines.append(_run_and_requeue(command) if policy.checkpoint else f"exec {command}")
    return "\n".join(lines) + "\n"


def render_follow_up(python: Python, built: str, folder: str, directory: str) -> str:
    """`built` is the path of the environment, if it is one that slurmfun has built."""
    module = "slurmfun._workspace.follow_up.job"
    preparation, command = _start_python(python, f"VIRTUAL_ENV={quote(built)}", module, folder)
    return "\n".join(["#!/bin/bash", f"cd {quote(directory)}", *preparation, f"exec {command}\n"])


def _start_python(python: Python, find_built: str, module: str, *arguments: str) -> tuple[list[str], str]:
    """The lines that set up the environment, and the command that then runs the module's `main`.

    `find_built` is the line that sets VIRTUAL_ENV to the environment of `packages=`.
    """
    environment = python.environment
    boot = _BOOT.format(version=python.version, exit_code=EXIT_BROKEN, module=module)
    # Without `-u`, what compiled code prints would stay in a buffer, to be lost in a crash or go to a later call.
    words = " ".join(map(quote, ["-u", "-c", boot, python.bundle, *arguments]))
    variables = {name: f"{name}={quote(value)}" for name, value in environment.env.items()}
    interpreter = '"$VIRTUAL_ENV/bin/python"' if environment.packages else environment.python
    command = " ".join([*(variables.pop(name) for name in environment.env if _SHELLS_OWN.fullmatch(name)), interpreter])
    lines = [f"export {assignment}" for assignment in variables.values()]
    lines += ["set -e", environment.setup, "set +e"] if environment.setup else []
    if environment.packages:
        lines += [find_built, _ACTIVATE.format(exit_code=EXIT_BROKEN)]
    return lines, f"{with_env(command)} {words}"


def _relay_signals(layout: Layout) -> str:
    return f"""\
slurmfun_signals={quote(layout.signals(""))}$slurmfun_job.$slurmfun_restart
trap 'PATH=$slurmfun_path mkdir -p "$slurmfun_signals/{WARNED}"' {WARNING_SIGNAL}
trap 'slurmfun_ending=1; PATH=$slurmfun_path mkdir -p "$slurmfun_signals/{TERMINATED}"' TERM
mkdir -p "$slurmfun_signals\""""


def _run_and_requeue(command: str) -> str:
    # A trapped signal ends `wait` early. After SIGTERM, Slurm has already decided the job's fate.
    # If the requeue fails, the driver finds the call's `Continue` in the journal and submits it again.
    return f"""\
{command} &
slurmfun_pid=$!
while kill -0 $slurmfun_pid 2>/dev/null; do wait $slurmfun_pid; done
wait $slurmfun_pid
slurmfun_code=$?
if [[ $slurmfun_code$slurmfun_local${{slurmfun_ending:-}} = 00 && -e $slurmfun_signals/{CONTINUING} ]]; then
    PATH=$PATH:$slurmfun_path scontrol requeue "$slurmfun_job"
fi
exit $slurmfun_code"""
