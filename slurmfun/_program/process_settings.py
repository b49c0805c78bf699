"""The settings of the driver's process that a job takes over."""

from __future__ import annotations

import builtins
import contextlib
import functools
import pickle
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from slurmfun._modules import import_hook, library_options, ownership
from slurmfun._program.script_loader import load_apart

_DEFAULT_RECURSION_LIMIT = 1000
_DECIMAL_FIELDS = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")


def capture() -> dict[str, Any]:
    """They are plain data, and a job imports only the modules whose settings have been changed."""
    settings: dict[str, Any] = {"int_digits": sys.get_int_max_str_digits(), "logging": _capture_logging()}
    settings["recursion_limit"] = sys.getrecursionlimit()
    settings["warnings"] = _capture_filters(tuple(warnings.filters))  # type: ignore[arg-type]
    if decimal := sys.modules.get("decimal"):
        settings["decimal"] = now if (now := _decimal_fields(decimal.getcontext())) != _DEFAULT_DECIMAL else None
    return settings


def _decimal_fields(context: Any) -> tuple[Any, ...]:
    traps = tuple(sorted(signal.__name__ for signal, is_set in context.traps.items() if is_set))
    return *(getattr(context, name) for name in _DECIMAL_FIELDS), traps


_DEFAULT_DECIMAL = 28, "ROUND_HALF_EVEN", -999999, 999999, 1, 0, ("DivisionByZero", "InvalidOperation", "Overflow")


def apply(settings: dict[str, Any]) -> None:
    """These come before the function is loaded, since its modules may depend on them."""
    sys.set_int_max_str_digits(settings.get("int_digits", sys.get_int_max_str_digits()))
    sys.setrecursionlimit(max(settings.get("recursion_limit", _DEFAULT_RECURSION_LIMIT), sys.getrecursionlimit()))
    sys.argv[:] = settings.get("argv", sys.argv)
    if settings.get("decimal") or "decimal" in sys.modules:
        import decimal

        *fields, traps = settings.get("decimal") or _DEFAULT_DECIMAL
        keywords: dict[str, Any] = dict(zip(_DECIMAL_FIELDS, fields, strict=True))
        decimal.setcontext(decimal.Context(**keywords, traps=[getattr(decimal, name) for name in traps]))


class OptionSetter:
    """Gives libraries the driver's options, each as soon as it is imported."""

    def __init__(self) -> None:
        self._wanted: dict[str, dict[str, bytes]] = {}
        self._set: dict[str, dict[str, bytes]] = {}
        self._originals: dict[str, dict[str, Any]] = {}

    def use(self, wanted: dict[str, dict[str, bytes]]) -> None:
        """Only what differs from the last time is set, so what an initializer has set stays."""
        self._wanted = wanted
        for library in wanted.keys() | self._set.keys():
            import_hook.when_imported(library, functools.partial(self._update, library))

    @contextlib.contextmanager
    def for_a_while(self, other: dict[str, dict[str, bytes]]) -> Iterator[None]:
        """Afterwards all options are as they were, also those that the call or the initializer has set."""
        wanted, values = self._wanted, library_options.read_all()
        try:
            self.use(other)
            yield
        finally:
            self.use(wanted)
            for library in values:
                library_options.write(library, values[library])

    def _update(self, library: str) -> None:
        wanted, earlier = self._wanted.get(library, {}), self._set.get(library, {})
        originals = self._originals.setdefault(library, {})
        values = {name: originals.pop(name) for name in originals.keys() - wanted.keys()}
        values |= {name: load_apart(data) for name, data in wanted.items() if data != earlier.get(name)}
        self._set[library] = wanted
        for name, value in library_options.write(library, values).items() if values else ():
            if name in wanted:
                originals.setdefault(name, value)


_DEFAULT_FILTERS = [("default", "DeprecationWarning", "__main__")]
_DEFAULT_FILTERS += [
    ("ignore", f"{each}Warning", "") for each in ("Deprecation", "PendingDeprecation", "Import", "Resource")
]


@functools.lru_cache(maxsize=1)
def _capture_filters(filters: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    """The filters that are not Python's own. A category goes by its name, so the job need not import its library."""
    found = []
    for action, message, category, module, line in filters:
        text, place = (getattr(each, "pattern", each) or "" for each in (message, module))
        for each in category if isinstance(category, tuple) else [category]:
            if text or line or (action, each.__name__, place) not in _DEFAULT_FILTERS:
                found.append((action, text, (each.__module__, each.__qualname__), place, line))
    return found


class _Category(type):
    """The class of a stand-in for a category of warnings, which matches by name."""

    def __subclasscheck__(cls, other: type) -> bool:
        return any((each.__module__, each.__qualname__) == (cls.__module__, cls.__name__) for each in other.__mro__)


def apply_filters(settings: dict[str, Any], earlier: list[Any]) -> list[Any]:
    """Put the driver's filters of warnings in front, in place of the `earlier` ones that this has given."""
    filters = []
    for action, text, (home, name), place, line in settings.get("warnings", ()):
        category = getattr(builtins, name) if home == "builtins" else _Category(name, (Warning,), {"__module__": home})
        filters.append(
            (action, re.compile(text, re.I) if text else None, category, re.compile(place) if place else None, line)
        )
    warnings.filters[:] = [*filters, *(each for each in warnings.filters if not any(each is old for old in earlier))]  # type: ignore[index]
    warnings._filters_mutated()  # type: ignore[attr-defined]
    return filters


def _capture_logging() -> dict[str, Any] | None:
    import logging

    named = {name: each for name, each in logging.root.manager.loggerDict.copy().items() if name != "slurmfun"}
    loggers = {}
    for name, logger in {"": logging.root, **named}.items():
        if isinstance(logger, logging.Logger) and (logger.level or logger.handlers or logger.disabled or not name):
            # A library that wants a handler adds it again when the job imports it.
            top = name.partition(".")[0]
            handler = None if top in sys.modules and not ownership.is_users(top) else _capture_handler(logger)
            if logger.level or handler or logger.disabled or not name:
                loggers[name] = logger.level, logger.propagate or not handler, logger.disabled, handler
    is_default = loggers == {"": (logging.WARNING, True, False, None)} and not logging.root.manager.disable
    return None if is_default else {"loggers": loggers, "disabled_up_to": logging.root.manager.disable}


def _capture_handler(logger: Any) -> tuple[int, bytes] | None:
    """The job's log takes the place of the logger's handlers, with the format of the one that lets most through."""
    from slurmfun._program.pickling.packing import Packer

    handlers = [each for each in logger.handlers if type(each).__name__ != "NullHandler"]
    if not handlers:
        return None
    handler = min(handlers, key=lambda each: each.level)
    with contextlib.suppress(Exception):
        return handler.level, b"".join(Packer().pack((handler.formatter, handler.filters)))
    return handler.level, b""


def apply_logging(settings: dict[str, Any]) -> None:
    """This comes after the function is loaded, since a module may set levels or add handlers as it is imported."""
    if not (stored := settings.get("logging")):
        return
    import logging

    logging.disable(stored["disabled_up_to"])
    for name, (level, propagates, is_disabled, handler) in stored["loggers"].items():
        logger = logging.getLogger(name)
        logger.setLevel(level)
        logger.disabled = is_disabled
        logger.handlers = [each for each in logger.handlers if each.name != __name__]
        if handler and all(isinstance(each, logging.NullHandler) for each in logger.handlers):
            logger.propagate = propagates
            logger.addHandler(stream := logging.StreamHandler())
            stream.name = __name__
            stream.setLevel(handler[0])
            with contextlib.suppress(Exception):  # The formatter may need a library that the job lacks.
                stream.formatter, stream.filters = pickle.loads(handler[1])
