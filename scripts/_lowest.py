"""Prints pip constraints that hold each of slurmfun's dependencies at the lowest version that pyproject.toml allows."""

import re
import sys
import tomllib
from pathlib import Path

# Users do not install these, so they promise no versions.
DEVELOPER_EXTRAS = ("test", "test-frameworks", "benchmark")


def pin(requirement: str) -> str:
    """Turns `rich>=13.7,<20` into `rich==13.7`. An environment marker is kept."""
    versions, semicolon, marker = requirement.partition(";")
    found = re.match(r"([\w.-]+).*>=\s*([\w.]+)", versions)
    if not found:
        sys.exit(f"The dependency {requirement!r} has no lowest version. Give it one with >= in pyproject.toml.")
    return f"{found[1]}=={found[2]}{semicolon}{marker}"


def main() -> None:
    project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
    requirements = project["dependencies"]
    for extra, its_requirements in project["optional-dependencies"].items():
        if extra not in DEVELOPER_EXTRAS:
            requirements += its_requirements
    print(*map(pin, requirements), sep="\n")


if __name__ == "__main__":
    main()
