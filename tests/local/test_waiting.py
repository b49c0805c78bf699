"""Waits that are interrupted, cancelled or shared."""

import asyncio
import itertools

import pytest
import work
from support import locally


@locally
@pytest.mark.parametrize(
    "wait",
    [
        "cluster.submit(stage.hold, 1).result()",
        "asyncio.run(cluster.submit(stage.hold, 1).result_async())",
        "with cluster.executor() as pool: pool.submit(stage.hold, 1)",
    ],
)
def test_ctrl_c_ends_a_wait_even_if_the_signal_lands_on_another_thread(place, scripts, stage, wait):
    code = f"""
        import asyncio, signal, threading
        stage = work.Stage({str(stage.path)!r})
        def interrupt():
            while not stage.runs(0):
                time.sleep(0.05)
            signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        threading.Thread(target=interrupt).start()
        {wait}
    """
    assert "KeyboardInterrupt" in scripts.start(code, place=place).communicate(timeout=90)[1]
    assert stage.runs(0) == 1


@locally
def test_one_run_serves_several_event_loops_and_threads(cluster):
    async def collect():
        return await asyncio.gather(run.result_async(), asyncio.to_thread(run.result), run.calls[1])

    run = cluster.map(work.square, [2, 3])
    assert asyncio.run(collect()) == asyncio.run(collect()) == [[4, 9], [4, 9], 9]


@locally
def test_shutdown_still_waits_after_an_interrupted_one(place, scripts, stage):
    code = f"""
        import signal, threading, traceback
        stage, pool = work.Stage({str(stage.path)!r}), cluster.executor()
        future = pool.submit(stage.hold, 7)
        def interrupt():
            while not stage.runs(0):
                time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGINT)
        try:
            threading.Thread(target=interrupt).start()
            pool.shutdown()
        except KeyboardInterrupt as error:
            print(traceback.extract_tb(error.__traceback__)[0].line, future.done())
            stage.open()
        pool.shutdown()
        print(future.result(timeout=0))
    """
    assert scripts.run(code, place=place).stdout == "pool.shutdown() False\n7\n"


@locally
@pytest.mark.quick
async def test_keep_false_does_not_lose_results_to_a_cancelled_wait(cluster):
    run = cluster.map(abs, range(5), keep=False, workers=1).wait()
    for steps in itertools.count():
        waiting = asyncio.ensure_future(run)
        await asyncio.sleep(steps / 5000)
        if not waiting.cancel():
            break
    assert steps > 0, "no wait was cancelled"
    assert waiting.result() == [0, 1, 2, 3, 4]
