"""What calls need on the cluster besides their own run: an environment, and copies of files."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from slurmfun._program.local_files import FileTree
    from slurmfun._provision.requirements import Requirements


class Prerequisites(NamedTuple):
    packages: Requirements | None = None  # None if there are none, or if the run has them already.
    files: Mapping[str, FileTree] = MappingProxyType({})  # By key.


NOTHING = Prerequisites()
