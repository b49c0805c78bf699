"""sbatch's own flags, rewritten as the keywords that mean the same."""

import re
from collections.abc import Iterable

from slurmfun._errors import OptionError
from slurmfun._options import units, values
from slurmfun._options.flags import Pair, read_flags
from slurmfun._options.keywords import ALIASES, CONVERTERS, OWN_OPTIONS, REFUSED, SBATCH_OPTIONS

SHORT_FLAGS = {
    "-A": "account",
    "-a": "array",
    "-B": "extra_node_info",
    "-b": "begin",
    "-C": "constraint",
    "-c": "cpus_per_task",
    "-D": "chdir",
    "-d": "dependency",
    "-e": "error",
    "-F": "nodefile",
    "-G": "gpus",
    "-H": "hold",
    "-h": "help",
    "-i": "input",
    "-J": "job_name",
    "-k": "no_kill",
    "-L": "licenses",
    "-M": "clusters",
    "-m": "distribution",
    "-N": "nodes",
    "-n": "ntasks",
    "-O": "overcommit",
    "-o": "output",
    "-p": "partition",
    "-Q": "quiet",
    "-q": "qos",
    "-S": "core_spec",
    "-s": "oversubscribe",
    "-t": "time",
    "-V": "version",
    "-v": "verbose",
    "-W": "wait",
    "-w": "nodelist",
    "-x": "exclude",
}
_LONG_NAMES = (SBATCH_OPTIONS | REFUSED.keys()) - {"cpus"}
_RENAMED = {"share": "--oversubscribe", "workdir": "--chdir", "time_limit": "--time"}


def from_sbatch(source: object) -> dict[str, object]:
    return as_keywords(read_flags(source, "sbatch", _keyword_for))


def as_keywords(pairs: Iterable[Pair]) -> dict[str, object]:
    """Spell out the units that sbatch assumes, and treat a repeated flag as it does."""
    keywords: dict[str, object] = {}
    for keyword, value in pairs:
        if keyword == "mail_type" and keyword in keywords:
            value = f"{keywords[keyword]},{value}"
        elif keyword in ("requeue", "no_requeue"):
            keywords.pop("no_requeue" if keyword == "requeue" else "requeue", None)
        keywords[keyword] = _with_unit(keyword, value) if isinstance(value, str) else value
    return keywords


def _with_unit(keyword: str, value: str) -> str:
    converter = CONVERTERS.get(keyword)
    if converter in (units.parse_size, units.size_or_auto, values.disk_size) and value.strip().isdecimal():
        return f"{value.strip()}M"
    if converter in (units.parse_time_limit, units.time_limit_or_auto, values.delay):
        seconds = units.parse_slurm_time(value)
        return value if seconds is None else units.format_slurm_time(seconds)
    return value


def _keyword_for(spelling: str) -> str:
    keyword = _long_keyword(spelling) if spelling.startswith("--") else SHORT_FLAGS.get(spelling)
    if keyword is None:
        raise OptionError(f"sbatch has no flag {spelling}. A long flag starts with two dashes.")
    if keyword in REFUSED:
        raise OptionError(f"{spelling} cannot be used: {REFUSED[keyword]}.")
    return ALIASES.get(keyword, keyword)


def _long_keyword(spelling: str) -> str:
    name = spelling[2:].lower().replace("-", "_")
    if name in _LONG_NAMES:
        return name
    if name in _RENAMED:
        raise OptionError(f"sbatch has no {spelling} today. Write {_RENAMED[name]}.")

    # sbatch takes any unambiguous beginning of a name, so --arr is --array.
    completions = sorted({ALIASES.get(known, known) for known in _LONG_NAMES if known.startswith(name)})
    if len(completions) == 1:
        return completions[0]
    if completions:
        choices = ", ".join("--" + known.replace("_", "-") for known in completions)
        raise OptionError(f"{spelling} is ambiguous. Write one of {choices}.")

    # A site's own flag. It keeps its dashes if a keyword would lose its spelling, or be taken for ours.
    return name if re.fullmatch(r"[a-z0-9-]+", spelling) and name not in OWN_OPTIONS else spelling
