"""What calls need on the cluster besides their own run: an environment, and copies of files."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from slurmfun._program.file_sets import Upload
    from slurmfun._provision.packages.requirements import Requirements


class Prerequisites(NamedTuple):
    packages: Requirements | None = None  # None if there are none, or if the run has them already.
    files: Mapping[str, Upload] = MappingProxyType({})  # By name.
    keeps_old_files: bool = True  # Whether a resubmission runs on the uploaded content of a file that has changed.


NOTHING = Prerequisites()
