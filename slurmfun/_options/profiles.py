"""Named clusters and their default options, from the user's config file."""

import builtins
import datetime
import os
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from slurmfun._errors import OptionError
from slurmfun._options import values
from slurmfun._options.layers import Layer, normalize
from slurmfun._options.retry import Retry, RetryPolicy


@dataclass(frozen=True)
class Profile:
    name: str | None = None
    host: str | None = None
    local: bool = False
    ssh: str | dict[str, Any] | None = None
    options: Layer = field(default_factory=dict)


def load_profile(name: str | None = None) -> Profile:
    """The named profile, else SLURMFUN_PROFILE's, else the file's default, else an empty one."""
    path = _config_path()
    default, tables = _read_config(path)
    chosen_by = ""
    if name is None and (name := os.environ.get("SLURMFUN_PROFILE", "").strip() or None):
        chosen_by = ", which SLURMFUN_PROFILE names"
    elif name is None:
        name, chosen_by = default, ", which 'default' names"

    if name is None:
        profile = Profile()
    elif name in tables:
        profile = _profile(name, tables[name], f"{path}: profiles.{name}")
    else:
        advice = f"It has {', '.join(map(repr, tables))}." if tables else f"Add a [profiles.{name}] table."
        raise OptionError(f"{path} has no profile {name!r}{chosen_by}. {advice}")

    if workdir := os.environ.get("SLURMFUN_WORKDIR", "").strip():
        profile.options["workdir"] = values.workdir(workdir, "SLURMFUN_WORKDIR")
    return profile


def profile_for(name: str | None, host: str | None, local: bool | None = None) -> Profile:
    """The profile for a place that a flag or a config may have chosen too."""
    profile = load_profile(name)
    if host in (None, profile.host) and local in (None, profile.local):
        return profile
    kept = profile if name else Profile()  # The default one describes some other place, but a named one is meant.
    return replace(kept, host=host, local=bool(local), ssh=kept.ssh if host else None)


def _config_path() -> Path:
    base = os.environ.get("XDG_CONFIG_HOME", "")
    # The XDG specification says to ignore a relative path.
    return Path(base if os.path.isabs(base) else os.path.expanduser("~/.config"), "slurmfun", "config.toml")


def _read_config(path: Path) -> tuple[str | None, dict[str, Any]]:
    if not os.path.exists(path):
        return None, {}

    import tomllib

    try:
        config = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise OptionError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise OptionError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise OptionError(f'{path} is not valid TOML: {error}. Text needs quotes: mem = "4G".') from None

    default, tables = config.pop("default", None), config.pop("profiles", {})
    if config:
        raise OptionError(
            f"{path}: unknown key {next(iter(config))!r}. The top level has only 'default'; "
            "options go under [profiles.NAME]."
        )
    if not isinstance(default, str | None):
        raise OptionError(f"{path}: default must be a profile's name in quotes, not {default!r}.")
    if not isinstance(tables, dict):
        raise OptionError(f"{path}: profiles must be tables, each headed [profiles.NAME].")
    for name, table in tables.items():
        if not isinstance(table, dict):
            raise OptionError(f"{path}: profiles.{name} is in no profile. Put it under [profiles.NAME].")
    return default, tables


def _profile(name: str, table: dict[str, Any], where: str) -> Profile:
    settings: dict[str, Any] = {}
    keywords: dict[str, object] = {}
    for key, value in table.items():
        try:
            if key in _SETTINGS and (key != "retries" or isinstance(value, dict)):
                settings[key] = _SETTINGS[key](value, key)
            else:
                # TOML reads an unquoted 02:00:00 as a time of day.
                keywords[key] = value.isoformat() if isinstance(value, datetime.time) else value
                normalize({key: keywords[key]})  # Alone first, so that a mistake is pinned on its key.
        except OptionError as error:
            raise OptionError(f"{where}.{key}: {error}") from None

    if settings.get("local") and "host" in settings:
        raise OptionError(f"{where}: local = true and host exclude each other. Keep one.")
    if "ssh" in settings and "host" not in settings:
        raise OptionError(f'{where}.ssh: there is no host to connect to. Add host = "me@login.example.org".')
    try:
        options = normalize(keywords)
    except OptionError as error:
        raise OptionError(f"{where}: {error}") from None
    if "retries" in settings:
        options["retries"] = settings.pop("retries")
    return Profile(name, options=options, **settings)


def _host(value: object, key: str) -> str:
    return values.line(value, key).strip()


def _ssh(value: object, key: str) -> object:
    if not isinstance(value, str | dict):
        raise OptionError(f'{key} must be a command such as "ssh", or a table of asyncssh options.')
    return value if isinstance(value, dict) else values.line(value, key)


def _retry_table(table: Any, key: str) -> RetryPolicy:
    known = [each.name for each in fields(Retry)]
    if unknown := [name for name in table if name not in known]:
        raise OptionError(f"unknown key {unknown[0]!r}. The keys of {key} are {', '.join(known)}.")
    if "times" not in table:
        raise OptionError(f"say how often, as in {key} = {{ times = 2, mem = 2 }}.")
    policy = Retry(**{**table, "on": ()}).policy()
    policy["on"] = [_class_name(name) for name in values.text(table.get("on", []), "on").split(",") if name]
    return policy


def _class_name(name: str) -> str:
    """A file can only name a class, and its module need not be importable here."""
    if "." in name:
        return name
    cls = getattr(builtins, name, None)
    if isinstance(cls, type) and issubclass(cls, Exception):
        return f"builtins.{cls.__qualname__}"
    raise OptionError(f'{name!r} is not a built-in exception. Give its module too: "mypackage.{name}".')


# What a profile has beyond the keywords, or spells in its own way.
_SETTINGS: dict[str, values.Converter] = {
    "host": _host,
    "local": values.boolean,
    "ssh": _ssh,
    "retries": _retry_table,
}
