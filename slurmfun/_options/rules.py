"""Applying the rules that `keywords.py` gives for slurmfun's own options, so that no option is silently ignored."""

import json

from slurmfun._errors import OptionError
from slurmfun._options.keywords import RULES, Rules
from slurmfun._options.layers import Layer
from slurmfun._options.resources import learned_options

_NO_RULES = Rules()


def stored_in(part: str) -> list[str]:
    """The options that a run keeps in this part of its settings."""
    return [name for name, rules in RULES.items() if rules.stored_in == part]


def with_dependents_unset(layer: Layer) -> Layer:
    """The layer, in which unsetting an option also unsets those that have no meaning without it."""
    unset = {name for name, value in layer.items() if value is None}
    return {name: None for name, rules in RULES.items() if rules.needs in unset} | layer


def check_needs(given: Layer, in_force: Layer) -> None:
    """Refuse a given option if another, without which it has no meaning, is not in force."""
    for name, rules in RULES.items():
        if rules.needs and _is_on(name, given) and not _is_on(rules.needs, in_force):
            raise OptionError(f"{name} has no meaning without {rules.needs}=")


def check_exclusions(in_force: Layer) -> None:
    """Refuse two options that cannot work together."""
    for name, rules in RULES.items():
        for other, reason in rules.excludes.items():
            if _is_on(name, in_force) and _is_on(other, in_force):
                first = _with_value(name, in_force).removesuffix("=")
                raise OptionError(f"{first} cannot go with {_with_value(other, in_force)}, {reason}")


def check_for_executor(options: Layer) -> None:
    for name, rules in RULES.items():
        if rules.not_for_executor and _is_on(name, options):
            raise OptionError(
                f"an executor cannot have {name}: {rules.not_for_executor}. {name}=None unsets a default."
            )
    refuse_auto(options, "an executor, whose calls may each have another function")
    check_needs(options, options)
    check_exclusions(options)


def refuse_auto(options: Layer, what: str) -> None:
    for name in learned_options(options):
        raise OptionError(f'{name}="auto" is learned by map, sweep and submit. Give an amount for {what}.')


def check_for_resubmit(given: Layer) -> None:
    for name, rules in RULES.items():
        if rules.not_for_resubmit and name in given:
            raise OptionError(f"resubmit cannot change {name}; {rules.not_for_resubmit}")


def check_for_script(given: Layer) -> None:
    for name, rules in RULES.items():
        if not rules.for_scripts and name in given:
            raise OptionError(f"{name} is for functions, and has no meaning for a batch script")


def _is_on(name: str, options: Layer) -> bool:
    value, harmless = options.get(name), RULES.get(name, _NO_RULES).harmless
    is_harmless = type(value) is type(harmless) and value == harmless  # Zero is equal to False, but it is a value.
    return value is not None and not is_harmless


def _with_value(name: str, options: Layer) -> str:
    """An option as a message names it. Its value is shown if another one would have been harmless."""
    if RULES.get(name, _NO_RULES).harmless is False:
        return f"{name}="
    value = options[name]
    return f"{name}={json.dumps(value) if isinstance(value, str) else value}"
