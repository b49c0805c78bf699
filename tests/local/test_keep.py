"""With `keep=False` a run goes once the caller has all of its results, and never from under a caller."""

import pytest
from support import eventually, locally

pytestmark = locally

LARGE = 3 << 20  # Each such result is fetched by itself.


@pytest.mark.parametrize(
    "fetch_all",
    [
        list,
        lambda run: run.result(),
        lambda run: [call.result() for call in run.calls],
        lambda run: [call.result() for call in run.as_completed()],
    ],
)
def test_a_loop_gets_every_result_although_the_last_was_fetched_before(cluster, fetch_all):
    run = cluster.map(bytes, [LARGE] * 3, keep=False, workers=1)
    assert len(run.calls[-1].result()) == LARGE
    assert (list(map(len, fetch_all(run))), run.path.exists()) == ([LARGE] * 3, False)


async def test_an_async_loop_does_so_too(cluster):
    run = cluster.map(bytes, [LARGE] * 3, keep=False, workers=1)
    await run.calls[-1]
    assert [len(value) async for value in run] == [LARGE] * 3
    eventually(lambda: not run.path.exists())


def test_a_loop_that_is_under_way_keeps_the_run_from_another_reader(cluster):
    run = cluster.map(bytes, [LARGE] * 3, keep=False, workers=1)
    next(slow := iter(run))
    assert (len(run.result()), run.path.exists()) == (3, True)
    assert (len(list(slow)), run.path.exists()) == (2, False)


@pytest.mark.parametrize("fetch", [list, lambda run: run.result()])
def test_an_empty_run_goes_too(cluster, fetch):
    run = cluster.map(abs, [], keep=False).submitted()
    assert (run.path.exists(), fetch(run), run.path.exists()) == (True, [], False)


@pytest.mark.parametrize("fetch", ["run.result()", "list(run)", "[run.calls[0].result()]"])
def test_results_survive_a_ctrl_c_during_the_deletion(place, scripts, fetch):
    code = f"""
        import asyncio, signal
        from slurmfun._run.results.storage import Storage
        remove = Storage.remove
        async def remove_and_interrupt(self, known_stages):
            await remove(self, known_stages)
            os.kill(os.getpid(), signal.SIGINT)
            await asyncio.sleep(1)
            return True
        Storage.remove = remove_and_interrupt
        run = cluster.map(abs, [-7], keep=False)
        try:
            {fetch}
        except KeyboardInterrupt:
            print(run.path.exists(), {fetch})
    """
    assert scripts.run(code, place=place).stdout == "False [7]\n"
