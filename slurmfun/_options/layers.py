"""A layer is one checked set of options: a profile's, a cluster's or a map's. Later layers win."""

from collections.abc import Mapping
from typing import Any

from slurmfun._errors import OptionError
from slurmfun._options.keywords import ALIASES, CONVERTERS, EXCLUSIVE_GROUPS, REFUSED
from slurmfun._options.sbatch import from_sbatch

Layer = dict[str, Any]

# Other tools' words for our options, which spelling alone would not find.
_SYNONYMS = {
    "cores": "cpus",
    "max_workers": "workers",
    "mem_gb": "mem",
    "memory": "mem",
    "n_jobs": "workers",
    "queue": "partition",
    "share": "oversubscribe",
    "time_limit": "time",
    "timeout_min": "time",
    "walltime": "time",
}
_MISSPELLING = 0.75  # From this likeness on, a keyword is taken for a slip, and no other advice is given.


def normalize(options: Mapping[str, object]) -> Layer:
    """Check keywords and make them canonical. A layer is not input: its bare numbers would be refused."""
    for keyword in options:
        _check_keyword(keyword)
    keywords = dict(options)
    flags = keywords.pop("sbatch", None)
    layer = {} if flags is None else _convert(from_sbatch(flags))
    _overlay(layer, _convert(keywords))
    return layer


def merge(*layers: Layer) -> Layer:
    """The options in force, with no None left among them."""
    merged: Layer = {}
    for layer in layers:
        _overlay(merged, layer)
    return {key: value for key, value in merged.items() if value is not None}


def with_implied(options: Layer) -> Layer:
    """The options in force, with those that follow from them: `slots` means one worker, unless more are named."""
    return options | {"workers": 1} if options.get("slots") and not options.get("workers") else options


def _overlay(base: Layer, layer: Layer) -> None:
    for group in EXCLUSIVE_GROUPS:
        if any(layer.get(key) is not None for key in group):
            for key in group:
                base.pop(key, None)
    if "requeue" in layer:  # requeue=None must undo requeue=False as well.
        base.pop("no_requeue", None)
    for key, value in layer.items():
        base[key] = {**(base.get(key) or {}), **value} if key == "env" and value is not None else value


def _convert(keywords: Mapping[str, object]) -> Layer:
    layer: Layer = {}
    written_as: dict[str, str] = {}
    for keyword, value in keywords.items():
        if value is not None and keyword in CONVERTERS:  # A site's own flag has no converter.
            value = CONVERTERS[keyword](value, keyword)
        key = ALIASES.get(keyword, keyword)
        if key == "requeue" and value is False:
            key, value = "no_requeue", True
        if layer.get(key) is None:
            layer[key], written_as[key] = value, keyword
        elif value not in (None, layer[key]):
            raise OptionError(f"{written_as[key]} and {keyword} are one option, with two values. Keep one.")

    for group in EXCLUSIVE_GROUPS:
        given = [written_as[key] for key in group if layer.get(key) is not None]
        if len(given) > 1:
            raise OptionError(f"{' and '.join(given)} exclude each other. Keep one.")
    return layer


def _check_keyword(keyword: object) -> None:
    if keyword in CONVERTERS or keyword == "sbatch":
        return
    if keyword in REFUSED:
        raise OptionError(f"{keyword} cannot be used: {REFUSED[str(keyword)]}.")

    import difflib  # Only a mistake pays for it.

    name = str(keyword).strip(" -").lower().replace("-", "_").removeprefix("slurm_")
    nearest = difflib.get_close_matches(name, [*CONVERTERS, *_SYNONYMS, "sbatch"], n=1)
    advice = (
        f"If it is an argument of your function, pass functools.partial(fn, {name}=...). If it is a flag that only "
        "your site's sbatch has, put it in sbatch=."
    )
    if nearest:
        suggestion = f"Did you mean {_SYNONYMS.get(nearest[0], nearest[0])!r}?"
        is_misspelling = difflib.SequenceMatcher(None, name, nearest[0]).ratio() >= _MISSPELLING
        advice = suggestion if is_misspelling else f"{suggestion} {advice}"
    raise OptionError(f"Unknown option {keyword!r}. {advice}")
