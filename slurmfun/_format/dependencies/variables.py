"""The states of environment variables. A value may be a secret, so its state is a salted digest.

What counts is the value that a job is submitted with, since that is all that a later run knows before its jobs start.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Mapping

# Slurm and slurmfun set these for each job, whatever it is submitted with.
OF_THE_JOB = re.compile(
    r"(SLURM[_D]|SLURMFUN_|SBATCH_|SRUN_|SALLOC_|PMIX?_)\w*|(CUDA|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
    r"|ZE_AFFINITY_MASK|TMPDIR|HOSTNAME"
)
# These differ from one login or terminal to the next. They count only if the user's code asks for one by its name.
OF_THE_SESSION = re.compile(
    r"_|(OLD)?PWD|PATH|SHLVL|PS\d|COLUMNS|LINES|(COLOR)?TERM|TERMCAP|(WAYLAND_)?DISPLAY|XAUTHORITY|WINDOW(ID)?|STY"
    r"|TMUX(_PANE)?|KRB5CCNAME|GIT_ASKPASS|BROWSER|UV_RUN_RECURSION_DEPTH|TEMP|TMP|TERM_(PROGRAM|SESSION)\w*"
    r"|(SSH|XDG_SESSION|XDG_RUNTIME|DBUS|VSCODE|JPY|JUPYTERHUB|PYDEVD|PYTEST|GPG|BASH_FUNC|_+LMOD)_.*|_ModuleTable.*"
)
UNSET = ""


def values_for_job(inherited: Mapping[str, str], env: Mapping[str, str], settings: str) -> dict[str, str]:
    """`settings` is the text of `setup=` and `export=`. A variable that it names may get its value from there."""
    values = {**inherited, **env}
    for name in re.findall(r"(?<![\w/.-])[A-Za-z_]\w*", settings):
        values[name] = f"{values.get(name)}\0{settings}"
    return {name: value for name, value in values.items() if not OF_THE_JOB.fullmatch(name)}


def state_of(name: str, values: Mapping[str, str], salt: str) -> str:
    return f"{salt}:{_digest([salt, name, values[name]])}" if name in values else UNSET


def has_state(name: str, state: str, values: Mapping[str, str]) -> bool:
    return state_of(name, values, state.partition(":")[0]) == state


def listed(names: Iterable[str]) -> list[str]:
    """Those that count for code which goes through all variables."""
    return sorted(name for name in names if not OF_THE_SESSION.fullmatch(name))


def _digest(texts: list[str]) -> str:
    return hashlib.sha256(ascii(texts).encode()).hexdigest()[:16]
