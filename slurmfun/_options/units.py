"""Durations and sizes, read and written. A unit is never guessed."""

import math
import re
from datetime import timedelta
from numbers import Real

from slurmfun._errors import OptionError

_SECONDS_IN = {
    spelling: seconds
    for seconds, spellings in {
        0.001: ("ms",),
        1: ("s", "sec", "secs", "second", "seconds"),
        60: ("m", "min", "mins", "minute", "minutes"),
        3600: ("h", "hr", "hrs", "hour", "hours"),
        86400: ("d", "day", "days"),
        604800: ("w", "week", "weeks"),
    }.items()
    for spelling in spellings
}
_SIZE_UNITS = "BKMGTP"
AUTO = "auto"  # As the value of `mem` or `time`, this means that the run learns it.
_NO_LIMIT = ("unlimited", "infinite", "-1")

_NUMBER = r"(?:\d{1,18}(?:\.\d*)?|\.\d+)"
_DURATION_PART = rf"({_NUMBER})\s*([a-z]+)\s*"
_SLURM_TIME = r"(?:(\d{1,9})-)?(\d{1,9}(?::\d{1,9}){0,2})"


def parse_slurm_time(text: str) -> int | None:
    """Seconds for M, M:S, H:M:S, D-H, D-H:M or D-H:M:S; None for words such as UNLIMITED."""
    match = re.fullmatch(_SLURM_TIME, text.strip())
    if not match:
        return None
    days, fields = match[1], [int(field) for field in match[2].split(":")]
    if days is None and len(fields) < 3:
        fields.insert(0, 0)
    hours, minutes, seconds = [*fields, 0, 0][:3]
    return ((int(days or 0) * 24 + hours) * 60 + minutes) * 60 + seconds


def format_slurm_time(seconds: int) -> str:
    """[D-]HH:MM:SS, which has only one reading."""
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    clock = f"{hours:02}:{minutes:02}:{seconds:02}"
    return f"{days}-{clock}" if days else clock


def parse_duration(value: object, option: str) -> float:
    """Seconds for a timedelta, "1h30m", "30d", or those of Slurm's forms that have one reading."""
    if isinstance(value, timedelta):
        if value < timedelta(0):
            raise OptionError(f"{option}={value!r} is negative.")
        return value.total_seconds()

    text = _as_text(value)
    if re.fullmatch(_NUMBER, text):
        if float(text) == 0:
            return 0.0
        raise OptionError(f'{option}={value!r} has no unit: write "{text}m" for minutes or "{text}s" for seconds.')
    if (seconds := parse_slurm_time(text)) is not None:
        if seconds and re.fullmatch(r"\d+:\d+", text):
            large, small = map(int, text.split(":"))
            raise OptionError(
                f'{option}={value!r} has two readings: write "{large}h{small}m" for hours and minutes, '
                f'or "{large}m{small}s" for minutes and seconds, which is what sbatch would read.'
            )
        return float(seconds)
    if re.fullmatch(f"(?:{_DURATION_PART})+", text):
        parts = re.findall(_DURATION_PART, text)
        if all(unit in _SECONDS_IN for _, unit in parts):
            # Rounded, so that "1.1h" is not a hair over 66 minutes.
            return round(sum(float(number) * _SECONDS_IN[unit] for number, unit in parts), 6)
    raise OptionError(
        f'{option}={value!r} is not a duration. Write it like "90s", "1h30m", "2d" or "02:00:00", or give a timedelta.'
    )


def parse_time_limit(value: object, option: str) -> int:
    """Whole seconds, with 0 for no limit as in sbatch."""
    if isinstance(value, str) and _as_text(value) in _NO_LIMIT:
        return 0
    return math.ceil(parse_duration(value, option))


def parse_size(value: object, option: str) -> int:
    """MiB, rounded up, for "4G", "1.5G", "4 GiB" or "4gb". As in Slurm, every unit is a power of 1024."""
    text = _as_text(value)
    if re.fullmatch(_NUMBER, text):
        if float(text) == 0:
            return 0
        raise OptionError(f'{option}={value!r} has no unit: write "{text}M" for megabytes or "{text}G" for gigabytes.')
    match = re.fullmatch(rf"({_NUMBER})\s*(b|[kmgtp](?:i?b|i)?)", text)
    if not match:
        raise OptionError(f'{option}={value!r} is not a size. Write it like "500M", "1.5G" or "4 GiB".')
    power = _SIZE_UNITS.index(match[2][0].upper()) - _SIZE_UNITS.index("M")
    return math.ceil(float(match[1]) * 1024.0**power)


def size_or_auto(value: object, option: str) -> int | str:
    return AUTO if _as_text(value) == AUTO else parse_size(value, option)


def time_limit_or_auto(value: object, option: str) -> int | str:
    return AUTO if _as_text(value) == AUTO else parse_time_limit(value, option)


def format_duration(seconds: float) -> str:
    """At most two units, such as "0.3s", "45s", "1h30m" or "2d3h"."""
    if seconds < 10:
        two_digits = float(f"{max(0.0, seconds):.2g}")
        return f"{two_digits:.6f}".rstrip("0").rstrip(".") + "s"
    for large, small in ("dh", "hm", "ms"):
        # The next unit down decides, so that 59m59.7s becomes "1h" and not "60m".
        if round(seconds) >= _SECONDS_IN[large] - (30 if large == "d" else 0):
            whole, rest = divmod(round(seconds / _SECONDS_IN[small]), _SECONDS_IN[large] // _SECONDS_IN[small])
            return f"{whole:.0f}{large}{rest:.0f}{small}" if rest else f"{whole:.0f}{large}"
    return f"{round(seconds)}s"


def format_size(n_bytes: float) -> str:
    """Such as "512K", "500M" or "1.2G"."""
    amount, power = max(0.0, n_bytes), 0
    while round(amount) >= 1024 and power < len(_SIZE_UNITS) - 1:
        amount, power = amount / 1024, power + 1
    digits = f"{amount:.1f}".removesuffix(".0") if amount < 100 and power else f"{amount:.0f}"
    return digits + _SIZE_UNITS[power]


def _as_text(value: object) -> str:
    """Whatever is neither text nor a number becomes "", which no form matches."""
    return str(value).strip().lower() if isinstance(value, str | Real) else ""
