"""The options that go to sbatch, and their flags."""

from slurmfun._options import units
from slurmfun._options.keywords import CONVERTERS, OWN_OPTIONS
from slurmfun._options.layers import Layer

Resources = dict[str, str | int | bool]


def resources_of(layer: Layer) -> Resources:
    return {key: value for key, value in layer.items() if key not in OWN_OPTIONS and value is not None}


def to_flags(resources: Resources) -> list[str]:
    """One argument for each option. exclusive="prefer" shares, unless the caller has settled it as True."""
    return [
        _flag(key, value)
        for key, value in resources.items()
        if value is not False and (key, value) != ("exclusive", "prefer")
    ]


def _flag(key: str, value: str | int | bool) -> str:
    flag = key if key.startswith("--") else "--" + key.replace("_", "-")
    if value is True:
        return flag
    if isinstance(value, int) and value:
        if CONVERTERS.get(key) is units.parse_size:
            return f"{flag}={value}M"
        if CONVERTERS.get(key) is units.parse_time_limit:
            return f"{flag}={units.format_slurm_time(value)}"
    return f"{flag}={value}"
