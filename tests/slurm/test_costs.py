"""What calls cost in memory does not grow where it need not."""

import tracemalloc

from support import eventually, locally

import slurmfun


@locally
def test_many_cancelled_calls_share_their_error(cluster, stage):
    run = cluster.map(stage.hold, range(200_000), workers=1)
    eventually(lambda: run.calls[0].state == "running")
    run.cancel()
    run.wait()
    tracemalloc.start()
    errors = run.result(return_exceptions=True)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (len(errors), set(map(type, errors))) == (200_000, {slurmfun.JobCancelledError})
    assert peak < 4 * 8 * 200_000
    assert (errors[0].job, errors[1].job) == (run.jobs[0], None)
    assert "calls 1 to 199999" in errors[5].__notes__[0]
    assert "This is call 5 " in run.calls[5].exception().__notes__[0]
