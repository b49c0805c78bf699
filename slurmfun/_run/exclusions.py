"""Keeping a run's jobs from its bad nodes, as far as that leaves them somewhere to run."""

import asyncio

from slurmfun._core.run.model import Submission
from slurmfun._core.run.state import START_CONDITIONS
from slurmfun._jobs.site import Site
from slurmfun._log import logger
from slurmfun._options import Resources


class Exclusions:
    def __init__(self, site: Site, run: str) -> None:
        self._site = site
        self._run = run
        self._warned: set[str] = set()
        self._updating = asyncio.Lock()  # The latest update must be the last to reach Slurm.

    async def add(self, resources: Resources, bad_nodes: tuple[str, ...]) -> Resources:
        """These resources, with as many of the bad nodes in `exclude` as Slurm says that the job can do without."""
        if self._is_users_choice(resources):
            return resources
        if not bad_nodes or await self._can_run(_without(resources, bad_nodes)):
            nodes = bad_nodes
        else:
            nodes = ()
            for node in bad_nodes if len(bad_nodes) > 1 else ():
                if await self._can_run(_without(resources, (*nodes, node))):
                    nodes = (*nodes, node)
        self._warn(nodes)
        return _without(resources, nodes)

    async def update(self, submission: Submission, resources: Resources, bad_nodes: tuple[str, ...]) -> None:
        """Do the same for the jobs of an array that have not started."""
        site, cluster, array = self._site, submission.cluster, submission.array
        async with self._updating:
            if not self._is_users_choice(resources):
                nodes = str((await self.add(await site.with_full_paths(resources), bad_nodes)).get("exclude", ""))
                await site.change(
                    cluster, [(array, submission.owner)], lambda _: site.scheduler.exclude(cluster, array, nodes)
                )

    def _is_users_choice(self, resources: Resources) -> bool:
        """An `exclude` with a slash is the path of a file, to which no name can be added."""
        names_nodes = "nodelist" in resources or "nodefile" in resources
        return self._site.is_local or names_nodes or "/" in str(resources.get("exclude", ""))

    async def _can_run(self, resources: Resources) -> bool:
        question = {name: value for name, value in resources.items() if name not in START_CONDITIONS}
        return (await self._site.keep_trying(lambda: self._site.scheduler.estimate(question, {}))).runnable

    def _warn(self, nodes: tuple[str, ...]) -> None:
        for node in (node for node in nodes if node not in self._warned):
            self._warned.add(node)
            logger.warning(
                "run %s: its jobs keep dying on node %s, so later ones avoid it; "
                "if they work elsewhere, report the node",
                self._run,
                node,
            )


def _without(resources: Resources, nodes: tuple[str, ...]) -> Resources:
    own = [str(resources["exclude"])] if resources.get("exclude") else []
    return resources | {"exclude": ",".join([*own, *nodes])} if nodes else resources
