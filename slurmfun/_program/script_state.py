"""What a job is told about the script, besides the function: its other names, and the settings of its process.

Code can reach a name that it does not mention, as `pickle.load` and `typing.get_type_hints` do. So every class,
function and import of the script travels too, each in a pickle of its own, with the small data that it uses.
"""

import functools
import json
import os
import pickle
import re
import sys
import sysconfig
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from slurmfun._errors import RELAUNCH_ADVICE, SlurmfunError
from slurmfun._format.layout import SCRIPT_VARIABLE
from slurmfun._program import definitions, lazy_annotations, ownership, process_settings, reductions, values, versions
from slurmfun._program.definitions import Part
from slurmfun._program.packing import Packer, Pass
from slurmfun._program.script_loader import ScriptLoader

MAX_NAME_BYTES = 1 << 20
_MAX_BYTES = 16 << 20
_SECRET_NAME = re.compile(r"(?i)passw|secret|credential|(^|_)(token|key|auth|pass)$")
_SHORTEST_SECRET = 12
_MENTION = "To send it, mention it by name in the function."


def script() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def is_users_script() -> bool:
    """It is not when the program is a tool such as pytest, which has imported the user's code as a module."""
    file = script().get("__file__")
    return not isinstance(file, str) or _is_users_file(file)


@functools.cache
def _is_users_file(file: str) -> bool:
    folder = os.path.dirname(os.path.abspath(file))
    return not ownership.is_installed(folder) and folder != sysconfig.get_path("scripts")


def refuse_second_copy() -> None:
    """A script that its own call has started again would submit that call again, and so on without end."""
    if SCRIPT_VARIABLE in os.environ and script().get("__file__") and type(sys.modules["__main__"]) is ModuleType:
        command = json.loads(os.environ[SCRIPT_VARIABLE])
        if command == [os.path.basename(sys.argv[0]), *sys.argv[1:]]:
            raise SlurmfunError(RELAUNCH_ADVICE)


def users_names() -> dict[str, Any]:
    """The script's names, without those that Python or IPython have put there."""
    names = script().copy() if is_users_script() else {}
    hidden = getattr(names["get_ipython"](), "user_ns_hidden", {}) if "get_ipython" in names else {}
    return {
        name: value
        for name, value in names.items()
        if type(name) is str and name[:2] != "__" and not (name in hidden and hidden[name] is value)
    }


def names_in_annotations(definition: Any) -> list[str]:
    """The script's names that `typing.get_type_hints` would look up for this class or function."""
    is_class = isinstance(definition, type) and not lazy_annotations.ARE_LAZY
    annotations = vars(definition).get("__annotations__", {}) if is_class else lazy_annotations.of(definition)
    if definition.__module__ != "__main__" or not isinstance(annotations, dict):
        return []
    texts = (each if type(each) is str else " ".join(repr(each).split("'")[1::2]) for each in annotations.values())
    return [name for name in dict.fromkeys(re.findall(r"\w+", " ".join(texts))) if name in script()]


class OtherNames:
    """The script's names, each pickled by itself. With `all_data`, that includes data which nothing mentions."""

    def __init__(self, *, all_data: bool) -> None:
        self.pickles: dict[str, bytes] = {}
        self._names = names = users_names()
        self.left_behind = dict.fromkeys(names, f"the function does not mention it. {_MENTION}")
        self._tried: dict[str, object] = {}
        data = {id(value): name for name, value in names.items() if not _is_code(value) and not _is_constant(value)}
        secrets = [os.fsencode(text) for text in os.environ.values() if len(text) >= _SHORTEST_SECRET]
        secrets = [secret for secret in secrets if not secret.startswith(b"/")]
        waiting = [name for name, value in names.items() if all_data or _is_code(value)]
        room = _MAX_BYTES
        for name in waiting:
            if name in self._tried or name not in names:
                continue
            self._tried[name] = value = names[name]
            packer = _NamePacker(data, value, min(room, MAX_NAME_BYTES))
            try:
                pickled = b"".join(packer.pack(value))
            except Exception as error:
                self.left_behind[name] = f"it cannot be pickled: {error}"
                if isinstance(error, _TooLargeError):
                    self.left_behind[name] = f"it is large, and the function does not mention it. {_MENTION}"
                continue
            is_data = not _is_code(value)
            if (is_data and _SECRET_NAME.search(name)) or (
                (is_data or packer.has_definitions) and any(secret in pickled for secret in secrets)
            ):
                self.left_behind[name] = f"it may hold a secret, and the function does not mention it. {_MENTION}"
                continue
            self.pickles[name], room = pickled, room - len(pickled)
            del self.left_behind[name]
            waiting += packer.needs

    def is_current(self) -> bool:
        """Whether no name that travels has been added or given another value since."""
        now = script()
        is_same = all(now.get(name) is value for name, value in self._tried.items())
        return is_same and users_names().keys() == self._names.keys()


class StatePickler:
    """An executor keeps one for a while, since going through the script for each call would be slow."""

    def __init__(self) -> None:
        self._names: OtherNames | None = None
        self._latest: tuple[OtherNames, object, bytes] | None = None

    def names(self, *, all_data: bool) -> OtherNames:
        if all_data:
            return OtherNames(all_data=True)
        if self._names is None or not self._names.is_current():
            self._names = OtherNames(all_data=False)
        return self._names

    def pack(self, names: OtherNames) -> bytes:
        is_users = is_users_script()
        settings = process_settings.capture(with_arguments=is_users and "__file__" in script())
        if self._latest is None or self._latest[:2] != (names, settings):
            attributes = {name: script()[name] for name in ("__file__", "__package__", "__doc__") if name in script()}
            state = {
                "names": names.pickles,
                "left_behind": names.left_behind,
                "attributes": attributes if is_users else {},
                "settings": settings,
                "versions": versions.of_installed(),
            }
            self._latest = names, settings, pickle.dumps(state)
        return self._latest[2]


def _is_code(value: object) -> bool:
    cls = type(value)
    kinds = (type, FunctionType, ModuleType, type(len), reductions.CACHED_FUNCTION, functools.partial)
    return issubclass(cls, kinds) or cls.__module__ == "typing" or cls.__name__ in ("GenericAlias", "UnionType")


def _is_constant(value: object) -> bool:
    return type(value) in values.NUMBERS or type(value) in (str, bytes, object) or value is tuple()  # noqa: C408


class _TooLargeError(Exception):
    pass


class _NamePacker(Packer):
    """Pickles one name's value. Whatever else of the script it needs is referred to by name."""

    def __init__(self, data: dict[int, str], own: object, limit: int) -> None:
        super().__init__()
        self.needs: list[str] = []
        self.has_definitions = False
        self._data, self._own, self._limit = data, own, limit

    def writer(self, pieces: list[Any]) -> Any:
        def write(piece: Any) -> None:
            pieces.append(piece)
            if sum(memoryview(each).nbytes for each in pieces) > self._limit:
                raise _TooLargeError

        return write

    def new_pass(self, cls: Any = Pass, *arguments: object) -> Any:
        latest = cls(self, *arguments)

        def name_for(obj: object) -> str | None:
            if (name := self._data.get(id(obj))) is None or obj is self._own or reductions.is_member(obj):
                return None
            self.needs.append(name)
            latest.note_instance(object)
            return name

        latest.persistent_id = name_for
        return latest

    def key_of(self, function: FunctionType) -> str | None:
        return values.key_for(function)

    def parts(self, definition: Any) -> list[Part]:
        self.has_definitions = True
        return [*super().parts(definition), *self._require(names_in_annotations(definition))]

    def global_parts(self, function: FunctionType) -> Iterator[Part]:
        if function.__globals__ is not script():
            return super().global_parts(function)
        return iter(self._require(list(definitions.globals_of(function))))

    def _require(self, names: list[str]) -> list[Part]:
        self.needs += names
        return [Part(ScriptLoader.require, (sys.intern(name),), None) for name in names]
