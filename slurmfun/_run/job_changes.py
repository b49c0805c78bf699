"""Asking the scheduler what it allows a run's jobs, and to change those that wait. Its answers become observations."""

from slurmfun._core.run import start_conditions
from slurmfun._core.run.limits import Question
from slurmfun._core.run.model import Answer, Change, Submission
from slurmfun._core.run.observations import ChangeReplied, LimitsRead
from slurmfun._format.status import Refusal
from slurmfun._jobs.site import Site
from slurmfun._log import logger
from slurmfun._loop import Background
from slurmfun._options import one_node_for_gpus
from slurmfun._run.replica import Replica


class JobChanges:
    def __init__(self, site: Site, replica: Replica, commands: Background) -> None:
        self._site = site
        self._replica = replica
        self._commands = commands
        self._awaiting_limits: set[Question] = set()
        self._changing: set[Submission] = set()

    def forget(self) -> None:
        """The commands that were under way have been cancelled."""
        self._awaiting_limits.clear()
        self._changing.clear()

    def read_limits(self, question: Question) -> None:
        async def read() -> None:
            try:
                resources = await self._site.with_full_paths(one_node_for_gpus(dict(question), None))
                limits = await self._site.keep_trying(lambda: self._site.scheduler.limits(resources))
                self._replica.observe(LimitsRead(question, limits))
            finally:
                self._awaiting_limits.discard(question)

        if question not in self._awaiting_limits:
            self._awaiting_limits.add(question)
            self._commands.start(read())

    def change(self, changes: list[Change]) -> None:
        """The arrays that get the same change share one command."""
        alike: dict[str, list[Change]] = {}
        for change in (each for each in changes if each.submission not in self._changing):
            self._changing.add(change.submission)
            alike.setdefault(
                str((change.submission.cluster, change.before, change.after, change.is_needed)), []
            ).append(change)
        for group in alike.values():
            self._commands.start(self._change(group))

    async def _change(self, changes: list[Change]) -> None:
        first, answers = changes[0], []
        cluster, jobs = first.submission.cluster, [(job.id, it.submission.owner) for it in changes for job in it.jobs]

        async def command(ids: list[str]) -> None:
            answers.append(await self._site.scheduler.change(cluster, ids, first.before, first.after))

        try:
            await self._site.change(cluster, jobs, command, only_waiting=True)
            answer = Answer.MADE if all(answers) else await self._about_replacing(first)
        finally:
            self._changing.difference_update(change.submission for change in changes)
        for change in changes:
            self._replica.observe(ChangeReplied(change, answer))

    async def _about_replacing(self, change: Change) -> Answer:
        """No job is given up until Slurm has said that it would take another."""
        site, state = self._site, self._replica.state
        if not change.is_needed:
            return Answer.NOT_IN_PLACE
        wanted = await site.with_full_paths(start_conditions.resources_for(state, change.submission, change.resources))
        refusal = await site.keep_trying(lambda: site.scheduler.refusal(wanted))
        if refusal and refusal.kind is not Refusal.FULL:
            words = "run %s: its waiting jobs stay as they are, since Slurm would neither change nor replace them: %s"
            logger.warning(words, state.manifest["id"], refusal)
            return Answer.REFUSED
        return Answer.NOT_IN_PLACE
