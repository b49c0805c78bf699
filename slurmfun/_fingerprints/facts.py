"""The code and the data that a function or class reaches, as a flat list of named facts.

Helpers are followed, and their facts join the list. So the data is the same however the code is divided into
functions, which is what a label needs, and a miss can be explained by the name of the fact that has changed.
"""

import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterable
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from slurmfun._fingerprints.contents import Importable, keywords
from slurmfun._fingerprints.sources import ModuleDigests, module_in
from slurmfun._modules import library_options, module_files, ownership, places
from slurmfun._modules.reach import Reach
from slurmfun._modules.uses import Uses, of_code
from slurmfun._program import script
from slurmfun._program.loader import Loader
from slurmfun._program.pickling import definitions, reductions
from slurmfun._program.surroundings import library_setup, module_changes

# These attributes of a class hold addresses or line numbers, or fill up as it is used. They follow from the others.
_DERIVED = {
    *("__firstlineno__", "__static_attributes__", "__slotnames__", "__signature__", "_value2member_map_"),
    *("__pydantic_core_schema__", "__pydantic_validator__", "__pydantic_serializer__"),
    *("__pydantic_parent_namespace__", "__pydantic_setattr_handlers__"),
}
_FUNCTIONS_IN = {
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    functools.cached_property: ("func",),
    ownership.CACHED_FUNCTION: ("__wrapped__",),
}


class Fact(NamedTuple):
    """Our own names are stored as their `repr`, since a plain string may be taken to name a module of the user's."""

    value: object
    is_code: bool


def is_code(obj: object) -> bool:
    """Whether this is taken apart here, and not as data."""
    if isinstance(obj, ModuleType):
        return reductions.is_importable(obj)
    return type(obj) in (FunctionType, Importable) or isinstance(obj, type)


def qualified_name(obj: Any) -> str:
    if isinstance(obj, ModuleType | Importable):
        return obj.__name__ if isinstance(obj, ModuleType) else ".".join(obj)
    named = obj if isinstance(getattr(obj, "__qualname__", None), str) else type(obj)
    return f"{getattr(named, '__module__', '')}.{named.__qualname__}"


class FactList:
    """The facts of some code. `digest_if_possible` is for values that need not be pickled, and so may be anything."""

    def __init__(
        self, sources: ModuleDigests, digest_if_possible: Callable[[object], object], listing: set[str]
    ) -> None:
        """`listing` has the kinds of the script's names that an enclosing FactList is going through."""
        self._listing = listing
        self._sources = sources
        self._digest_if_possible = digest_if_possible
        self.local_code: set[str] = set()  # The facts that are the code of functions made inside others.
        self._facts: dict[str, Fact] = {}
        self._uses = Uses()
        self._followed: dict[int, str] = {}  # The name under which each function or class was first reached.
        self._globals: set[str] = set()
        self._needs_all_names = False

    def add_imports(self, names: Iterable[str]) -> None:
        self._uses.imported.update(names)

    def facts(self, *, with_surroundings: bool = False) -> dict[str, Fact]:
        (reached := Reach()).add(module_in(path) for path in self._sources.digests(self._uses) if path.endswith(".py"))
        self.add_imports(name for record in reached.records() for name in record.changed_by)
        files = self._sources.digests(self._uses)
        if with_surroundings:
            self._add_surroundings()
        self._add_changes(reached)
        if self._needs_all_names or "__main__" in self._uses.imported:
            self._add_names("all", lambda value: not script.is_handle(value))
        elif self._uses.unpickles or "__subclasses__" in self._uses.words:
            self._add_names("classes", lambda value: isinstance(value, type))
        if self._uses.reads_command_line and "__file__" in ownership.script():
            self.add_data("sys.argv", sys.argv[1:])
        facts = {f"the file {path}" if path in self._facts else path: Fact(each, True) for path, each in files.items()}
        return facts | self._facts

    def _add_names(self, kind: str, is_wanted: Callable[[object], bool]) -> None:
        """Those of the script. One of them may ask for the same again, which would take exponential time."""
        if {kind, "all"} & self._listing:
            return
        self._listing.add(kind)
        for name, value in script.users_names().items():
            if name not in self._globals and is_wanted(value):
                self._facts[name] = Fact(self._digest_if_possible(value), is_code(value))
        self._listing.remove(kind)

    def _add_surroundings(self) -> None:
        """What the script has done to libraries travels to the job, and so it counts."""
        for library, values in library_options.changed().items():
            if library != "matplotlib" or library in module_files.top_level(self._uses.imported):
                self.add_data(f"an option of {library}", keywords(values))
        classes = [each for each in script.users_names().values() if id(each) in self._followed]
        libraries = module_files.top_level(sys.modules.copy())  # An argument may lead to any of them.
        for description, action in library_setup.actions(libraries, classes).items():
            self.add_data(description, self._digest_if_possible(action))

    def _add_changes(self, reached: Reach) -> None:
        for (place, key), value in module_changes.travelling(reached.changes()).items():
            is_cache = type(value) is ownership.CACHED_FUNCTION
            self.add_data(places.label_of((*place.path, key)), reductions.cached_results(value) if is_cache else value)

    def add_data(self, name: str, value: object) -> None:
        self._add(name, Fact(value, is_code=False))

    def add_code(self, name: str, value: object) -> None:
        self._add(name, Fact(value, is_code=True))

    def _add(self, name: str, fact: Fact) -> None:
        """Names can repeat, as when the function has the name of a global that it reads."""
        names = itertools.chain([name], (f"{name} ({number})" for number in itertools.count(2)))
        self._facts[next(each for each in names if each not in self._facts)] = fact

    def follow(self, name: str, obj: Any) -> None:
        """Add the facts of something that can be called, or of a module."""
        cls = type(obj)
        if id(obj) in self._followed:
            self.add_code(f"what {name} stands for", self._followed[id(obj)])
        elif cls is functools.partial:
            self.add_data(f"what the partial of {name} holds", (obj.args, keywords(obj.keywords)))
            self.follow(name, obj.func)
        elif cls is MethodType:
            self.add_data(f"the object that {name} belongs to", obj.__self__)
            self.follow(name, obj.__func__)
        elif cls in _FUNCTIONS_IN:
            self.add_code(f"the decorator of {name}", cls.__name__)
            if cls is ownership.CACHED_FUNCTION and (results := reductions.cached_results(obj)):
                self.add_data(f"what {name} has cached", results)
            for attribute in _FUNCTIONS_IN[cls]:
                if function := getattr(obj, attribute):
                    self.follow(f"{name}.{attribute}" if cls is property else name, function)
        elif not is_code(obj):
            self.add_data(name, obj)
        elif definitions.is_definition(obj):
            self._followed[id(obj)] = name
            (self._follow_function if cls is FunctionType else self._follow_class)(name, obj)
        else:
            self._follow_import(name, obj)

    def _follow_import(self, name: str, obj: Any) -> None:
        module = (
            obj.__name__ if isinstance(obj, ModuleType) else obj.module if type(obj) is Importable else obj.__module__
        )
        self.add_code(name, repr(qualified_name(obj)))
        self._uses.update(Uses({str(module)}, {qualified_name(obj).rpartition(".")[2]}))
        if type(obj) is FunctionType and ownership.is_users(module):
            inner = inspect.unwrap(obj)
            if any(defaults := (getattr(inner, "__defaults__", None), getattr(inner, "__kwdefaults__", None))):
                self.add_data(f"a default of {name}", self._digest_if_possible(defaults))

    def _follow_variable(self, name: str, variable: str, value: Any) -> None:
        """A function under its own name is a helper. Under another, as in `activation = relu`, it is a choice."""
        can_be_helper = is_code(value) or type(value) in _FUNCTIONS_IN or inspect.isbuiltin(value)
        if not can_be_helper:
            self.add_data(name, value)
        elif isinstance(value, ModuleType) or variable in (getattr(value, "__name__", variable), "__class__"):
            is_library_function = inspect.isbuiltin(value) and isinstance(value.__self__, ModuleType)
            (self.add_code if is_library_function else self.follow)(name, value)
        else:
            self.add_data(name, value)

    def _follow_function(self, name: str, function: FunctionType) -> None:
        code = function.__code__
        # A lambda has no name by which a label could tell it from the next one.
        add = self.add_data if code.co_name == "<lambda>" else self.add_code
        add(name, (code, repr((qualified_name(function), function.__name__)), function.__doc__))
        self.local_code.update([name] if "<locals>" in function.__qualname__ else [])
        variables = dict(zip(map(id, function.__closure__ or ()), code.co_freevars, strict=True))
        for _, (owner, *attribute), value in definitions.function_parts(function):
            if type(owner) is CellType:
                self._follow_variable(f"{variables[id(owner)]} in {name}", variables[id(owner)], value)
            elif attribute in (["__defaults__"], ["__kwdefaults__"]):
                self.add_data(f"a default of {name}", value)
            else:
                add = self.add_code if attribute else self.add_data
                add(f"{name}.{attribute[0]}" if attribute else f"an attribute of {name}", value)
        self._follow_annotations(name, function)
        self._follow_globals(name, function)
        self._uses.update(of_code(code, str(function.__globals__.get("__package__") or "")))
        self._uses.imported.update(module.__name__ for module in definitions.submodules(function))
        self._needs_all_names |= script.looks_up_names(function)

    def _follow_globals(self, name: str, function: FunctionType) -> None:
        module = definitions.module_of(function.__globals__)
        if module and module != "__main__" and not definitions.is_sent_by_value(module):
            return self._uses.imported.add(module)
        for variable, value in definitions.globals_of(function).items():
            if module != "__main__":
                self._follow_variable(f"{variable} in {name}", variable, value)
            elif variable not in self._globals:
                self._globals.add(variable)
                if self._followed.get(id(value)) == variable:
                    continue
                if variable in self._sources.chosen_names:
                    self.add_data(variable, value)
                else:
                    self._follow_variable(variable, variable, value)
        return None

    def _follow_class(self, name: str, cls: type) -> None:
        self.add_code(name, repr((qualified_name(cls), cls.__name__)))
        for number, base in enumerate((type(cls), *cls.__bases__)):
            is_own = definitions.is_definition(base) and id(base) not in self._followed
            self.follow(base.__name__ if is_own else f"base {number} of {name}", base)
            self.add_code(f"the bases of {name}", repr(qualified_name(base)))
        for method, (_, *attribute), value in definitions.class_parts(cls):
            variable = attribute[0] if method is Loader.set_class_attribute else "__subclasses__"
            if variable in _DERIVED or _varies_by_process(cls, variable, value):
                continue
            if variable.startswith("__") and not (type(value) is FunctionType or type(value) in _FUNCTIONS_IN):
                is_data = variable in ("__pydantic_fields__", "__private_attributes__")  # They have the defaults.
                (self.add_data if is_data else self.add_code)(f"{name}.{variable}", value)
            else:
                self._follow_variable(f"{name}.{variable}", variable, value)
        self._follow_annotations(name, cls)

    def _follow_annotations(self, name: str, definition: Any) -> None:
        if variables := script.names_in_annotations(definition):
            values = {variable: ownership.script()[variable] for variable in variables}
            types = {variable: value for variable, value in values.items() if _may_be_a_type(value)}
            self.add_code(f"an annotation of {name}", keywords(types))


def _may_be_a_type(value: object) -> bool:
    return is_code(value) or type(value).__module__ in ("typing", "types")


def _varies_by_process(cls: type, name: str, value: Any) -> bool:
    """A dataclass's own docstring may show addresses, and the `__hash__` of attrs has a string's hash in it."""
    if name == "__annotations_cache__":  # From Python 3.14 on, a class gets this once its annotations are asked for.
        return not value or bool(vars(cls).get("__annotate_func__"))
    if name == "__hash__":
        return type(value) is FunctionType and value.__code__.co_filename.startswith("<attrs")
    return name == "__doc__" and "__dataclass_fields__" in vars(cls) and str(value).startswith(f"{cls.__name__}(")
