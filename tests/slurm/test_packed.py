"""Many short calls on a few jobs: `workers=N`."""

import os
import time

import pytest
import work


def test_many_calls_share_a_few_jobs_and_files(place):
    run = place.cluster.map(work.square, range(50_000), workers=3)
    assert run.result() == [x * x for x in range(50_000)]
    assert len(run.jobs) == 3
    own = [path for path in (place.workdir / run.id).rglob("*") if "/code/" not in str(path)]
    assert 0 < len(own) < 250
    completed = list(run.as_completed())
    assert sorted(call.index for call in completed) == list(range(50_000))
    assert all(call.result() == call.index**2 for call in completed)
    assert run.calls[49_999].arguments() == (49_999,)


def test_each_call_has_its_own_exception_duration_and_output(cluster):
    def chatty(x):
        print(f"out {x}", end=" ")
        os.write(2, f"err {x}\n".encode())
        time.sleep(0.2 * (x == 3))
        return work.fail_on_odd(x)

    run = cluster.map(chatty, range(6), workers=1, chunksize=6).wait()
    assert [str(call.exception()) for call in run.failed] == ["odd: 1", "odd: 3", "odd: 5"]
    [note] = run.calls[3].exception().__notes__
    assert (
        [f"out {x}" in note for x in range(6)] == [f"err {x}" in note for x in range(6)] == [x == 3 for x in range(6)]
    )
    assert run.calls[3].elapsed.total_seconds() >= 0.2
    assert all(call.elapsed is not None and call.job == run.jobs[0] for call in run.calls)


@pytest.mark.slow
def test_iterating_needs_memory_for_only_a_few_results(place, scripts):
    code = """
        assert sum(len(blob) for blob in cluster.map(bytes, [10 << 20] * 50, workers=2, keep=False)) == 500 << 20
        print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
    """
    assert int(scripts.run(code, place=place).stdout) < 200 << 10
