"""`slurmfun.as_completed` gives the calls of any runs as they end."""

import work
from support import on_login_node

import slurmfun


@on_login_node
def test_runs_calls_and_futures_come_once_each_as_they_end(cluster, stage):
    slow = cluster.submit(stage.hold, "slow")
    run, other = cluster.map(work.fail_on_odd, [2, 3], workers=1), cluster.map(work.square, [4, 5], workers=1)
    with cluster.executor(workers=1) as executor:
        ended = iter(slurmfun.as_completed([slow, run, run.calls[0], other.calls[1], executor.submit(work.square, 6)]))
        first = [next(ended) for _ in range(4)]
    assert sorted(repr(call.exception() or call.result()) for call in first) == [
        "2",
        "25",
        "36",
        "ValueError('odd: 3')",
    ]
    stage.open()
    assert list(ended) == [slow]
