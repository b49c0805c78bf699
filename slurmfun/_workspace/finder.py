"""How the parts of a coordinator get at other runs."""

from typing import Protocol

from slurmfun._run.open_run import OpenRun


class Finder(Protocol):
    """`Workspace` is the only one. A path is on the same cluster as the run that it is `beside`."""

    async def open_at(self, root: str, beside: OpenRun) -> OpenRun:
        """Raises RunNotFoundError if there is no run there. The view may have nothing in it yet."""

    def known_at(self, root: str, beside: OpenRun) -> OpenRun | None:
        """The run at this path, if this process has it open. That takes no I/O."""

    def ids_with_requests(self) -> set[str]:
        """The runs of which this process has asked something, through any Cluster, that has yet to be served."""
