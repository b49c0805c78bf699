"""What must be true of a run's state after every step, worked out the slow way."""

from collections import Counter
from itertools import pairwise

from slurmfun import State
from slurmfun._core.run.job_snapshot import JobSnapshot
from slurmfun._core.run.outcomes import Returned


def check(process):
    state = process.state
    outcomes = [state.calls.outcomes[index] for index in range(state.calls.outcomes.size)]
    a_call_that_has_not_ended_is_in_exactly_one_batch(state, outcomes)
    what_needs_attention_is_listed(state)
    stretches = [outcome for _, outcome in state.calls.outcomes.spans(range(len(outcomes)))]
    assert all(left is not right for left, right in pairwise(stretches)), "equal neighbours make fetching slow"
    the_snapshot_is_up_to_date(state, process.replica.snapshot(), outcomes)
    for index, outcome in enumerate(outcomes):
        assert not isinstance(outcome, Returned) or index in process.world.ever_stored, "a success was made up"


def a_call_that_has_not_ended_is_in_exactly_one_batch(state, outcomes):
    held = sorted(index for batch in state.batches for index in [*batch.pending, *batch.to_retry])
    assert held == [index for index, outcome in enumerate(outcomes) if outcome is None]
    for batch in state.batches:
        assert list(batch.ready) == (list(batch.pending - batch.sent) if batch.opened else [])
        assert batch.opened or not batch.sent


def what_needs_attention_is_listed(state):
    def batches(condition):
        return {batch.id for batch in state.batches if condition(batch)}

    calls = state.calls
    assert calls.active.keys() == batches(lambda batch: batch.pending or batch.to_retry)
    assert calls.waiting.keys() == batches(lambda batch: batch.pending and not batch.opened)
    assert calls.ready.keys() == batches(lambda batch: batch.ready)
    assert calls.to_retry.keys() == batches(lambda batch: batch.to_retry)
    live = {job for job in state.jobs.values() if job.ended is None}
    assert set(state.jobs.live.values()) == live
    assert {id: each.live for id, each in state.jobs.live_submissions.items()} == Counter(
        job.submission.id for job in live
    )
    assert {job for job in live if job.status.over} <= state.jobs.to_judge
    assert state.jobs.to_cancel == {job for job in live if job.dismissed}
    for pool in state.pools:
        assert set(pool.live.values()) == {job for job in live if job.submission.pool is pool}
        assert pool.active.keys() == {id for id, batch in calls.active.items() if batch.pool is pool}


def the_snapshot_is_up_to_date(state, snapshot, outcomes):
    assert snapshot.jobs == {number: JobSnapshot.of(job) for number, job in state.jobs.items()}
    assert [snapshot.outcomes[index] for index in range(snapshot.size)] == outcomes
    states = [snapshot.call_state(index) for index in range(snapshot.size)]
    assert +Counter(snapshot.counts) == Counter(states)
    assert list(snapshot.failed) == [at for at, each in enumerate(states) if each in (State.failed, State.cancelled)]
    assert {index for calls in snapshot.endings for index in calls} >= {at for at, end in enumerate(outcomes) if end}
