"""Capturing what `packages=` asks for. It has two steps, since the user's modules are collected between them."""

import dataclasses
import re
import shlex
from collections.abc import Collection, Iterable
from types import CodeType

from slurmfun._errors import OptionError
from slurmfun._format.settings import Environment
from slurmfun._modules.module_files import imported_by, top_level
from slurmfun._provision import distributions, requirements


class Packages:
    def __init__(self, option: str | list[str], code: Collection[CodeType], imported: Collection[str]) -> None:
        """`imported` are the modules that the pickles name."""
        self.requirements = requirements.read(option)
        self._imported = top_level([*imported, *(name for each in code for name in imported_by(each))])

    def with_local_projects(self, environment: Environment) -> Environment:
        if len(shlex.split(environment.python)) > 1 or re.match(r"\w+=", environment.python):
            raise OptionError(
                f"with packages=, python= must be just the name or the path of an interpreter, and not "
                f"{environment.python!r}. Variables go in env=. A container has to bring its own packages."
            )
        if environment.ship is False:
            return environment
        paths = [*environment.ship, *distributions.code_to_ship(self.requirements, self._imported)]
        return dataclasses.replace(environment, ship=list(dict.fromkeys(paths)))

    def complete(self, environment: Environment, sources: Iterable[bytes]) -> Environment:
        """`sources` are those of the user's modules."""
        if self.requirements.is_auto:
            distributions.add_imported(self.requirements, self._imported, sources)
        return dataclasses.replace(environment, packages=self.requirements.digest())
