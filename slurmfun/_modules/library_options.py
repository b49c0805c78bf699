"""The global options of libraries: reading those that differ from their defaults, and setting them.

Each function here gets the library's module, which is never imported for this.
"""

from __future__ import annotations

import contextlib
import sys
import warnings
from types import ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Values = dict[str, Any]
    ValuesByLibrary = dict[str, Values]  # By the name of the library's module.


class Library:
    def __init__(
        self, read: Callable[[Any], Values], defaults: Callable[[Any], Values], write: Callable[[Any, str, Any], object]
    ) -> None:
        """An option that `defaults` does not name has the default None."""
        self.read, self.defaults, self.write = read, defaults, write
        self.set_by_imports: set[str] = set()


_NUMPY = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn", "precision": 8, "threshold": 1000}
_NUMPY |= {"edgeitems": 3, "linewidth": 75, "suppress": False, "nanstr": "nan", "infstr": "inf", "sign": "-"}
_NUMPY |= {"floatmode": "maxprec", "legacy": False}


def _read_numpy(numpy: Any) -> Values:
    return {**numpy.geterr(), "call": numpy.geterrcall(), **numpy.get_printoptions()}


def _write_numpy(numpy: Any, name: str, value: Any) -> None:
    if name == "call":
        numpy.seterrcall(value)
    elif name in numpy.geterr():
        numpy.seterr(**{name: value})
    else:  # Each call resets the formatter, so all are given.
        numpy.set_printoptions(**numpy.get_printoptions() | {name: value})


def _read_pandas(pandas: Any) -> Values:
    config, found = pandas._config.config, {}  # noqa: SLF001
    for name in config._registered_options:  # `get_option` would search them all for each name.
        found[name] = config._global_config
        for part in name.split("."):
            found[name] = found[name][part]
    return found


def _pandas_defaults(pandas: Any) -> Values:
    return {name: option.defval for name, option in pandas._config.config._registered_options.items()}  # noqa: SLF001


_TORCH = {"dtype": "float32", "device": "cpu", "matmul": "highest", "deterministic": (False, False), "gradients": True}
_TORCH |= {"anomalies": False, "cudnn.enabled": True, "cudnn.benchmark": False, "cudnn.deterministic": False}
_TORCH |= {"cudnn.allow_tf32": True, "print": {"precision": 4, "threshold": 1000, "edgeitems": 3, "linewidth": 80}}


def _read_torch(torch: Any) -> Values:
    warns_only, printing = torch.is_deterministic_algorithms_warn_only_enabled(), vars(torch._tensor_str.PRINT_OPTS)
    found = {
        "dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "device": str(getattr(sys.modules.get("torch.utils._device"), "CURRENT_DEVICE", None) or "cpu"),
        "deterministic": (torch.are_deterministic_algorithms_enabled(), warns_only),
        "gradients": torch.is_grad_enabled(),
        "anomalies": torch.is_anomaly_enabled(),
        "print": _TORCH["print"] | {name: value for name, value in printing.items() if value is not None},  # type: ignore[operator]
    }
    with contextlib.suppress(RuntimeError):  # It refuses to tell once the newer `fp32_precision` has been assigned.
        found |= {name: getattr(torch.backends.cudnn, name[6:]) for name in _TORCH if name.startswith("cudnn.")}
        found["matmul"] = torch.get_float32_matmul_precision()
    return found


def _write_torch(torch: Any, name: str, value: Any) -> None:
    match name:
        case "dtype":
            torch.set_default_dtype(getattr(torch, value))
        case "device":
            torch.set_default_device(None if value == "cpu" else value)
        case "matmul":
            torch.set_float32_matmul_precision(value)
        case "deterministic":
            torch.use_deterministic_algorithms(value[0], warn_only=value[1])
        case "gradients":
            torch.set_grad_enabled(value)
        case "anomalies":
            torch.set_anomaly_enabled(value)
        case "print":
            torch.set_printoptions(**value)
        case _:
            setattr(torch.backends.cudnn, name.removeprefix("cudnn."), value)


# JAX does not keep its defaults. These are the options that bear on values; the others describe the machine.
_JAX: Values = {"enable_x64": False, "default_matmul_precision": None, "default_prng_impl": "threefry2x32"}
_JAX |= {"threefry_partitionable": True, "random_seed_offset": 0, "high_dynamic_range_gumbel": False}
_JAX |= {"numpy_rank_promotion": "allow", "numpy_dtype_promotion": "standard", "legacy_prng_key": "allow"}
_JAX |= {"debug_nans": False, "debug_infs": False, "debug_key_reuse": False, "disable_jit": False}
_JAX |= {"enable_custom_prng": False, "softmax_custom_jvp": False, "num_cpu_devices": -1}


def _read_jax(jax: Any) -> Values:
    holders = jax.config._value_holders
    found = {name: holders[f"jax_{name}"].value for name in _JAX if f"jax_{name}" in holders}
    return {name: getattr(value, "value", value) for name, value in found.items()}  # Some are members of enums.


def _read_matplotlib(matplotlib: Any) -> Values:
    """A job has no screen, so it chooses its own backend."""
    return {name: value for name, value in dict.items(matplotlib.rcParams) if name not in ("backend", "interactive")}


def _read_polars(polars: Any) -> Values:
    """Its other options are environment variables."""
    return {name: value for name, value in polars.Config.state().items() if name.startswith("set_")}


_POLARS = {"set_fmt_float": "mixed", "set_thousands_separator": "", "set_decimal_separator": "."}
_POLARS |= {"set_trim_decimal_zeros": False}  # type: ignore[dict-item]
_MPMATH = {"prec": 53, "pretty": False, "trap_complex": False}
_LOCALE = dict.fromkeys(("LC_COLLATE", "LC_TIME", "LC_MONETARY", "LC_NUMERIC"), "C")

LIBRARIES = {
    "numpy": Library(_read_numpy, lambda _: _NUMPY, _write_numpy),
    "pandas": Library(_read_pandas, _pandas_defaults, lambda pandas, name, value: pandas.set_option(name, value)),
    "torch": Library(_read_torch, lambda _: _TORCH, _write_torch),
    "jax": Library(_read_jax, lambda _: _JAX, lambda jax, name, value: jax.config.update(f"jax_{name}", value)),
    "sklearn": Library(
        lambda sklearn: sklearn.get_config(),
        lambda sklearn: sklearn._config._global_config,  # noqa: SLF001
        lambda sklearn, name, value: sklearn.set_config(**{name: value}),
    ),
    "matplotlib": Library(
        _read_matplotlib,
        lambda matplotlib: dict(dict.items(matplotlib.rcParamsDefault)),
        lambda matplotlib, name, value: matplotlib.rcParams.update({name: value}),
    ),
    "scipy.special": Library(
        lambda special: special.geterr(),
        lambda special: dict.fromkeys(special.geterr(), "ignore") | {"memory": "raise"},
        lambda special, name, value: special.seterr(**{name: value}),
    ),
    "polars": Library(_read_polars, lambda _: _POLARS, lambda polars, name, value: getattr(polars.Config, name)(value)),
    "mpmath": Library(
        lambda mpmath: {name: getattr(mpmath.mp, name) for name in _MPMATH},
        lambda _: _MPMATH,
        lambda mpmath, name, value: setattr(mpmath.mp, name, value),
    ),
    "_csv": Library(
        lambda csv: {"field_size_limit": csv.field_size_limit()},
        lambda _: {"field_size_limit": 128 << 10},
        lambda csv, _, value: csv.field_size_limit(value),
    ),
    "calendar": Library(
        lambda calendar: {"firstweekday": calendar.firstweekday()},
        lambda _: {"firstweekday": 0},
        lambda calendar, _, value: calendar.setfirstweekday(value),
    ),
    "_locale": Library(
        lambda locale: {name: locale.setlocale(getattr(locale, name)) for name in _LOCALE},
        lambda _: _LOCALE,
        lambda locale, name, value: locale.setlocale(getattr(locale, name), value),
    ),
}


def read_all() -> ValuesByLibrary:
    """The options of the libraries that have been imported."""
    modules = {name: sys.modules.get(name) for name in LIBRARIES}
    return {
        name: LIBRARIES[name].read(module)
        for name, module in modules.items()
        if isinstance(module, ModuleType) and not getattr(module.__spec__, "_initializing", False)
    }


def changed() -> ValuesByLibrary:
    """The options that a job must be told of.

    Those that one of the user's modules has set on import are always among them, as the script may have set them back.
    """
    options = {}
    for name, values in read_all().items():
        library = LIBRARIES[name]
        defaults = library.defaults(sys.modules[name])
        found = {
            option: value
            for option, value in values.items()
            if option in library.set_by_imports or not _is_equal(value, defaults.get(option))
        }
        if found:
            options[name] = found
    return options


def note_effects(before: ValuesByLibrary) -> None:
    """One of the user's modules has been imported since `before`."""
    for name, values in changed().items():
        LIBRARIES[name].set_by_imports |= values.keys() - before.get(name, {}).keys()


def write(name: str, values: Values) -> Values:
    """Set some options of a library that has been imported. This gives the values that they had."""
    library, module = LIBRARIES[name], sys.modules[name]
    earlier = library.read(module)
    for option, value in values.items():
        if option in earlier and not _is_equal(value, earlier[option]):
            with warnings.catch_warnings(action="ignore"):  # The script has been told of a deprecated option.
                library.write(module, option, value)
    return {option: earlier[option] for option in values.keys() & earlier.keys()}


def _is_equal(value: object, other: object) -> bool:
    try:
        return value is other or bool(value == other)
    except ValueError:  # An array has no one answer.
        return False
