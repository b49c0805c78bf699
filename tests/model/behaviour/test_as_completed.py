"""`slurmfun.as_completed` with timeouts, bad input, and calls that never start."""

import threading

import pytest
import work

import slurmfun


def test_a_timeout_ends_only_the_wait(world, cluster, stage):
    async def main():
        run = cluster.map(stage.hold, [1, 2], workers=1, keep=False)
        with pytest.raises(slurmfun.WaitTimeoutError):
            await anext(aiter(slurmfun.as_completed([run], timeout=0.1)))
        stage.open()
        assert [await call async for call in slurmfun.as_completed(run)] == [1, 2]

    world.run_async(main())


def test_nothing_to_wait_for_and_bad_input(cluster):
    assert list(slurmfun.as_completed([])) == list(slurmfun.as_completed([cluster.map(work.square, [])])) == []
    with pytest.raises(slurmfun.OptionError, match="not a str"):
        slurmfun.as_completed(["a run's id"])


def test_the_calls_of_a_run_that_was_never_stored_come_too(cluster, tmp_path):
    (tmp_path / "file").touch()
    run = cluster.map(work.square, [1, 2], workdir=tmp_path / "file" / "runs")
    calls = list(slurmfun.as_completed([run]))
    assert calls == list(run.calls)
    with pytest.raises(slurmfun.SubmitError):
        calls[0].result()


def test_a_future_that_could_not_be_sent_does_not_keep_the_others_back(cluster):
    with cluster.executor(workers=1) as executor:
        ended = iter(slurmfun.as_completed([executor.submit(print, threading.Lock()), executor.submit(work.square, 2)]))
        assert next(ended).result() == 4
        with pytest.raises(slurmfun.SerializationError):
            next(ended)
