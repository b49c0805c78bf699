"""slurm-drmaa's native specification: an older dialect of sbatch's flags."""

import re
from typing import cast

from slurmfun._errors import OptionError
from slurmfun._options.flags import Pair, read_flags
from slurmfun._options.keywords import Options
from slurmfun._options.layers import normalize
from slurmfun._options.sbatch import SHORT_FLAGS, as_keywords
from slurmfun._options.units import parse_size

_SHORT_FLAGS = ("-A", "-C", "-J", "-N", "-n", "-p", "-s", "-t", "-w", "-x")
_SAME_IN_SBATCH = (
    *("account", "acctg_freq", "comment", "constraint", "contiguous", "exclude", "exclusive", "gres"),
    *("job_name", "licenses", "mail_type", "mem", "mem_per_cpu", "mincpus", "no_kill", "no_requeue"),
    *("nodelist", "nodes", "ntasks", "ntasks_per_node", "partition", "qos", "requeue", "reservation", "time"),
)
_LONG_NAMES = {name: name for name in _SAME_IN_SBATCH} | {"share": "oversubscribe", "time_limit": "time"}


def from_drmaa(text: str) -> Options:
    """Keywords for a DRMAA native specification: `map(fn, xs, **from_drmaa("-p long -t 1:30"))`.

    In this dialect "1:30" is an hour and a half, where sbatch would read 90 seconds.
    """
    pairs = read_flags(text, "The DRMAA specification", _keyword_for)
    keywords = as_keywords(_as_sbatch_means_it(*pair) for pair in pairs)
    if "mem" in keywords and "mem_per_cpu" in keywords:
        del keywords[min("mem_per_cpu", "mem", key=lambda key: parse_size(keywords[key], key))]
    # Times and sizes stay text, since their canonical numbers have no unit.
    checked = normalize(keywords)
    with_units = {key: keywords[key] for key in ("time", "mem", "mem_per_cpu") if key in keywords}
    return cast(Options, checked | with_units)


def _as_sbatch_means_it(keyword: str, value: str | bool) -> Pair:
    if isinstance(value, str):
        if keyword == "time" and re.fullmatch(r"\d+:\d+", value.strip()):
            return keyword, f"{value.strip()}:00"
        if keyword == "nodes":
            return keyword, value.replace("=", "-")
    return keyword, value


def _keyword_for(spelling: str) -> str:
    if spelling in _SHORT_FLAGS:
        return SHORT_FLAGS[spelling]
    if keyword := _LONG_NAMES.get(spelling[2:].lower().replace("-", "_")):
        return keyword
    raise OptionError(f"{spelling} is not supported in a DRMAA specification. If sbatch knows it, pass it in sbatch=.")
