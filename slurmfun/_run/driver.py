"""Carrying out what `decide` asks for. Each decision is stored in the ledger before anything is done about it."""

from collections.abc import Callable, Sequence

from slurmfun._core.run import actions, decide
from slurmfun._core.run.dispatch import Circumstances
from slurmfun._core.run.observations import Done, HistoryRead, HistoryWritten, SbatchReplied, WritesTried
from slurmfun._core.run.state import RunState
from slurmfun._format.events import Event, Submitted
from slurmfun._format.status import SbatchReply
from slurmfun._run import histories
from slurmfun._run.arrays import Arrays
from slurmfun._run.replica import Replica

Decider = Callable[[RunState, Circumstances], list[actions.Action]]


class Driver:
    def __init__(self, replica: Replica, arrays: Arrays, on_entry: Callable[[Sequence[Event]], None]) -> None:
        self._replica = replica
        self._arrays = arrays
        self._on_entry = on_entry
        self._ours: set[int] = set()  # The submissions for which this driver, and no other, may run sbatch.
        self._write_error: OSError | None = None

    async def act(self, decider: Decider, *, may_submit: bool = True) -> OSError | None:
        """Decide and act until there is nothing more to do for now. Gives the reason if a write has failed."""
        replica, again, self._write_error = self._replica, True, None
        await self.commit([])
        while again:
            context = (await self._arrays.context())._replace(can_write=not self._write_error, may_submit=may_submit)
            state, again = replica.state, False
            for action in decider(state, context):
                try:
                    # The other actions were chosen for the state as it was, so they wait for the next decision.
                    again = again or await self._perform(action)
                except OSError as error:
                    self._write_error = error
                    again = context.can_write or replica.state is not state
        replica.observe(WritesTried(str(self._write_error) if self._write_error else None))
        return self._write_error

    async def record_figures(self) -> None:
        if decide.should_remember(self._replica.state):
            await histories.write(self._replica.directory, self._replica.state)
            self._replica.observe(HistoryWritten())

    async def record_results(self) -> None:
        """Where results lie goes into the ledger with any other entry. This gives it one of its own if need be."""
        while not self._write_error and decide.should_record(self._replica.state):
            await self.commit([], record=True)

    async def commit(self, events: Sequence[Event], *, record: bool = False) -> bool:
        """False if another process has added an entry first, so that the decision must be made again."""
        submits = any(isinstance(event, Submitted) for event in events)
        try:
            if not await (self._replica.append(events) if events or record else self._replica.write_backlog()):
                return False
        except OSError as error:
            # A full disk must not keep a failure from the user, nor a cancellation from Slurm. Only sbatch has to wait.
            self._write_error = error
            self._replica.apply_without_writing([] if submits else events)
        else:
            if submits:
                self._ours.add(self._replica.state.submissions[-1].id)
        self._on_entry(events)
        return True

    async def _perform(self, action: actions.Action) -> bool:
        """True if the action has changed what the next decision would be."""
        match action:
            case actions.AppendEntry(events):
                await self.commit(events)
                return True
            case actions.ReadLogs():
                await self._replica.read_logs(action)
                return True
            case actions.FenceSlices():
                return await self._replica.fence(action)
            case actions.WriteBatches(batches, pools):
                await self._replica.directory.write_batches(batches, pools)
            case actions.ClaimStarts():
                await self._replica.claim_starts(action)
                return True
            case actions.ReadHistory():
                self._replica.observe(HistoryRead(await histories.read(self._replica.directory, self._replica.state)))
                return True
            case actions.ReadLimits(question):
                self._arrays.changes.read_limits(question)
            case actions.ChangeJobs(changes):
                self._arrays.changes.change(changes)
            case actions.CancelJobs(jobs):
                self._arrays.cancel(jobs)
            case actions.Throttle(submission):
                self._arrays.throttle(submission)
            case actions.ExcludeNodes(submission, nodes):
                self._arrays.exclude(submission, nodes)
            case actions.Submit(submission, nodes) if submission.id in self._ours:
                try:
                    if self._write_error:
                        raise self._write_error
                    await self._arrays.submit(submission, nodes)
                except OSError:
                    self._replica.observe(SbatchReplied(submission.id, SbatchReply()))  # It is withdrawn, for now.
                    raise
                self._ours.remove(submission.id)
            case actions.Submit(submission):
                self._arrays.recover(submission)
                return False  # Its bad nodes, if there are new ones, are excluded once it has an array.
        self._replica.observe(Done(action))
        return False
