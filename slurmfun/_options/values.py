"""One converter for each kind of value: it returns the canonical form, or says what is wrong.

A converter gets the value and the option's name. It never gets None, and returns None to unset the option.
"""

import math
import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from numbers import Integral, Real
from types import ModuleType

from slurmfun._errors import OptionError
from slurmfun._options.retry import Retry, RetryPolicy
from slurmfun._options.units import format_slurm_time, parse_duration, parse_size, parse_time_limit

Converter = Callable[[object, str], object]

_LONGEST_SIGNAL_LEAD = 65535  # Slurm keeps --signal's lead in 16 bits.
_MAIL_TYPES = (
    *("NONE", "BEGIN", "END", "FAIL", "REQUEUE", "ALL", "INVALID_DEPEND", "STAGE_OUT", "ARRAY_TASKS"),
    *("TIME_LIMIT", "TIME_LIMIT_90", "TIME_LIMIT_80", "TIME_LIMIT_50"),
)


# Text


def verbatim(value: object, option: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | os.PathLike | Integral):
        raise OptionError(f"{option}={value!r} must be text, not {type(value).__name__}.")
    result = os.fsdecode(value) if isinstance(value, os.PathLike) else f"{value}"
    if "\0" in result:
        raise OptionError(f"{option} contains a NUL character, which no command can be given. Remove it.")
    return result


def text(value: object, option: str) -> str:
    """Words for Slurm, which takes a space around a comma for part of a name."""
    joined = ",".join(verbatim(item, option) for item in _items(value))
    return ",".join(word.strip() for word in joined.split(","))


def setting(value: object, option: str) -> str:
    result = text(value, option)
    if result.lower() in ("help", "list"):
        raise OptionError(f"{option}={value!r} makes sbatch print help and submit nothing. Ask in a shell.")
    return result


def line(value: object, option: str) -> str:
    result = verbatim(value, option)
    if "\n" in result or "\r" in result:
        raise OptionError(f"{option}={result!r} contains a newline. Keep it to one line.")
    if not result.strip():
        raise OptionError(f"{option} is blank. Give it a value, or None for the default.")
    return result


def workdir(value: object, option: str) -> str:
    result = line(value, option)
    if "\\" in result:
        raise OptionError(
            f"{option}={result!r} contains a backslash, which Slurm drops from a log's path. "
            "Choose a directory without one."
        )
    return result


def one_of(*choices: str) -> Callable[[object, str], str]:
    def convert(value: object, option: str) -> str:
        if isinstance(value, str) and (word := value.strip().lower()) in choices:
            return word
        raise OptionError(f"{option}={value!r} must be one of {', '.join(map(repr, choices))}.")

    return convert


def mail_types(value: object, option: str) -> str:
    result = text(value, option).upper()
    for word in result.split(","):
        # sbatch passes over a misspelt type in silence, as long as another is right.
        if word not in _MAIL_TYPES:
            raise OptionError(f"{option} has no type {word!r}. Choose from {', '.join(_MAIL_TYPES)}.")
    return result


# Switches


def boolean(value: object, option: str) -> bool:
    if not isinstance(value, bool):
        raise OptionError(f"{option}={value!r} must be True or False.")
    return value


def cache(value: object, option: str) -> bool | str:
    if isinstance(value, bool):
        return value
    if not isinstance(value, str):
        raise OptionError(f'{option}={value!r} must be True, False, or a label such as "v2".')
    if (label := line(value, option).strip()).lower() in ("true", "false", "yes", "no", "on", "off", "none"):
        raise OptionError(
            f"{option}={value!r} is text, so it would be a label, under which edits to the code are not noticed. "
            'Write True or False without quotes, or a label such as "v2".'
        )
    return label


def flag(value: object, option: str) -> bool | None:
    return boolean(value, option) or None


def flag_or_text(value: object, option: str) -> bool | str | None:
    return flag(value, option) if isinstance(value, bool) else text(value, option)


def exclusive(value: object, option: str) -> bool | str | None:
    if isinstance(value, bool):
        return flag(value, option)
    try:
        return one_of("user", "mcs", "topo", "prefer")(value, option)
    except OptionError as error:
        raise OptionError(f"{error} For whole nodes, give True.") from None


def requeue(value: object, option: str) -> bool | str:
    return value if isinstance(value, bool) else one_of("expedite")(value, option)


def switch(on: str, off: str) -> Converter:
    """For options that sbatch wants a word for, even to say yes."""

    def convert(value: object, option: str) -> str:
        if isinstance(value, bool):
            return on if value else off
        return one_of(on, off)(text(value, option), option)

    return convert


# Numbers


def at_least(minimum: int) -> Callable[[object, str], int]:
    def convert(value: object, option: str) -> int:
        digits = str(value).strip() if isinstance(value, str | Integral) else ""
        if not re.fullmatch(r"\d{1,18}", digits) or int(digits) < minimum:
            raise OptionError(f"{option}={value!r} must be a whole number, {minimum} or more.")
        return int(digits)

    return convert


def gpus(value: object, option: str) -> int | str:
    if isinstance(value, Real):
        return at_least(0)(value, option)
    result = text(value, option)
    return int(result) if result.isdecimal() else result


def nodes(value: object, option: str) -> int | str:
    spec = "-".join(part.strip() for part in value.split("-")) if isinstance(value, str) else ""
    if not spec or spec.isdecimal():
        return at_least(1)(value, option)
    if match := re.fullmatch(r"(\d+)-(\d+)", spec):
        fewest, most = int(match[1]), int(match[2])
        if 1 <= fewest <= most:
            return fewest if fewest == most else f"{fewest}-{most}"
    elif re.fullmatch(r"\d[\d:,-]*\d", spec):  # The sizes to choose from, since Slurm 23.02: "2,4", "2-8:2".
        return spec
    raise OptionError(f'{option}={value!r} must be a count, or a range such as "2-4". Names go in nodelist.')


def disk_size(value: object, option: str) -> str:
    return f"{parse_size(value, option)}M"


def delay(value: object, option: str) -> str:
    return format_slurm_time(math.ceil(parse_duration(value, option)))


def checkpoint(value: object, option: str) -> int | None:
    if value is False:
        return None
    seconds = parse_time_limit(value, option)
    if not 1 <= seconds <= _LONGEST_SIGNAL_LEAD:
        raise OptionError(
            f"{option}={value!r} must be from 1 to {_LONGEST_SIGNAL_LEAD} seconds (18 hours), "
            "the earliest that Slurm can warn a job. None turns it off."
        )
    return seconds


def time_per_call(value: object, option: str) -> float:
    if not 0 < (seconds := parse_duration(value, option)) < math.inf:
        raise OptionError(f'{option}={value!r} must be a time above zero, such as "10m". None turns the limit off.')
    return seconds


def slots(value: object, option: str) -> int | str | dict[str, float]:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    if isinstance(value, Mapping) and value:
        converters = {"cpus": at_least(1), "gpus": _gpus_of_slot, "mem": _memory_of_slot}
        given = {str(key).strip().lower(): each for key, each in value.items() if each is not None}
        for key in given.keys() - converters.keys():
            raise OptionError(f'{option} has the key {key!r}. A slot can have "cpus", "gpus" and "mem".')
        return {key: converters[key](each, f'{option}["{key}"]') for key, each in given.items()} or "auto"
    try:
        return at_least(1)(None if isinstance(value, bool) else value, option)
    except OptionError:
        raise OptionError(
            f'{option}={value!r} must be a count, "auto", or what each slot has, such as {{"cpus": 4, "mem": "8G"}}.'
        ) from None


def _gpus_of_slot(value: object, option: str) -> float:
    try:
        number = float(Fraction(str(value).strip()).limit_denominator(1000))
    except (ValueError, ZeroDivisionError):
        number = -1
    if number < 0 or (number > 1 and not number.is_integer()):
        raise OptionError(f"{option}={value!r} must be a whole number, or a fraction of one GPU such as 0.5.")
    return int(number) if number.is_integer() else number


def _memory_of_slot(value: object, option: str) -> float:
    if not (size := parse_size(value, option)):
        raise OptionError(f'{option}={value!r} must be a size above zero, such as "8G". Leave it out for no limit.')
    return size


def interval(value: object, option: str) -> float:
    """This one is documented in seconds, so a bare number is no guess."""
    try:
        seconds = float(str(value))
    except ValueError:
        seconds = parse_duration(value, option)
    if not 0 < seconds < math.inf:
        raise OptionError(f"{option}={value!r} must be a number of seconds above zero.")
    return seconds


def retries(value: object, option: str) -> RetryPolicy:
    if isinstance(value, Retry):
        return value.policy()
    if isinstance(value, bool) or not isinstance(value, Integral | str):
        raise OptionError(f"{option}={value!r} must be a count, or a slurmfun.Retry.")
    return Retry(at_least(0)(value, option)).policy()


# The job's surroundings


def command(value: object, option: str) -> str:
    """Shell text. A string is that already; a path or a list of words is quoted."""
    if isinstance(value, str):
        return line(value.strip(), option)
    words = [verbatim(word, option) for word in _items(value)]
    # Only the far side knows its home directory, so a leading ~/ stays outside the quotes.
    quoted = ("~/" + shlex.quote(word[2:]) if word.startswith("~/") else shlex.quote(word) for word in words)
    return line(" ".join(quoted), option)


def with_env(command: str) -> str:
    """The `python` option as a command that `exec` and `srun` take, even if it starts with VARIABLE=value.

    `env` takes every word with an equals sign for a variable, so it starts a path that has one through a shell.
    """
    words = re.findall(r"""(?:"[^"]*"|'[^']*'|\S)+""", command)
    program = next((word for word in words if not re.match(r"""['"]?(\w+=|-)""", word)), "")
    if "=" in program:
        command = command.replace(program, f"""/bin/sh -c 'exec "$@"' sh {program}""", 1)
    return f"/usr/bin/env {command}"


def shell_lines(value: object, option: str) -> str:
    script = "\n".join(verbatim(item, option).rstrip("\r\n") for item in _items(value))
    return re.sub(r"\r\n?", "\n", script).strip("\n")


def environment(value: object, option: str) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise OptionError(f'{option} must be a dict such as {{"OMP_NUM_THREADS": "1"}}.')
    for name in value:
        if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
            raise OptionError(
                f"{option} has the name {name!r}. A variable's name is made of letters, digits and "
                "underscores, and does not start with a digit."
            )
    return {name: verbatim(content, f"{option}[{name!r}]") for name, content in value.items()}


def shipment(value: object, option: str) -> list[str] | bool:
    if isinstance(value, bool):
        return [] if value else False
    return [item.__name__ if isinstance(item, ModuleType) else line(item, option) for item in _items(value)]


def packages(value: object, option: str) -> str | list[str]:
    """The path of a file, or the lines of one. "auto" is such a line."""
    if isinstance(value, str | os.PathLike):
        return [value.strip()] if isinstance(value, str) and value.strip().lower() == "auto" else line(value, option)
    if not isinstance(value, list | tuple | set | frozenset) or not all(
        isinstance(x, str | os.PathLike) for x in value
    ):
        raise OptionError(f'{option} takes a list of requirements, the path of a file or "auto", not {value!r}')
    return [os.path.abspath(item) if isinstance(item, os.PathLike) else item for item in value]


def function(value: object, option: str) -> object:
    if not callable(value):
        raise OptionError(f"{option} must be a function, not a {type(value).__name__}. Its arguments go in initargs.")
    return value


def size(value: object, option: str) -> object:
    if not callable(value):
        raise OptionError(
            f"{option} must be a function of a call's arguments that gives a number, such as os.path.getsize, not "
            f"{value!r:.80}. For an amount of memory, give mem=."
        )
    return value


def arguments(value: object, option: str) -> list[object]:
    if not isinstance(value, tuple | list):
        raise OptionError(f"{option} must be a tuple, not a {type(value).__name__}. For one argument, write (value,).")
    return list(value)


def unattended(value: object, option: str) -> bool | dict[str, object]:
    if not isinstance(value, bool | Mapping):
        raise OptionError(f'{option}={value!r} must be True, False, or Slurm options such as {{"partition": "short"}}.')
    return value if isinstance(value, bool) else dict(value) or True


def one_or_many(value: object, option: str) -> list[object]:
    return list(value) if isinstance(value, list | tuple | set | frozenset | Iterator) else [value]


def per_call(value: object, option: str) -> object:
    is_sequence = isinstance(value, Sequence) and not isinstance(value, str)
    if callable(value) or (is_sequence and all(isinstance(item, Mapping) for item in _items(value))):
        return value
    raise OptionError(
        f"{option} must be a function of a call's arguments that returns options, or a list with one dict "
        'of options for each call, such as [{"mem": "4G"}, {}].'
    )


def _items(value: object) -> Sequence[object]:
    return value if isinstance(value, Sequence) and not isinstance(value, str | bytes) else [value]
