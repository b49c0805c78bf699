"""What calls cost in disk and lines of output does not grow where it need not."""

import re
import time

import numpy
import pytest
import work

SIZE = 1 << 20


def stored(world):
    return sum(path.stat().st_size for path in world.workdir.glob("*/arguments"))


def through_map(cluster, fn, rows):
    return cluster.starmap(fn, rows, workers=1).wait()


def through_executor(cluster, fn, rows):
    with cluster.executor(workers=1, keep=True) as executor:
        for number, row in enumerate(rows):
            future = executor.submit(fn, *row)
            if number % 3 == 0:  # Some calls go out alone, and some together.
                future.result()
    return future.call.run


@pytest.mark.parametrize("through", [through_map, through_executor])
def test_a_large_argument_is_stored_once_and_each_call_has_its_own_copy(world, cluster, through):
    data = bytearray(SIZE)
    run = through(cluster, work.spoil, [(data, position) for position in range(20)])
    assert run.result() == [0] * 20
    assert SIZE < stored(world) < 1.1 * SIZE
    assert (run.calls[7].arguments(), run.calls[7].run_here()) == ((data, 7), 0)


@pytest.mark.parametrize("through", [through_map, through_executor])
def test_an_array_that_changes_between_calls_is_captured_each_time(world, cluster, through):
    changing, text, constant = numpy.zeros(SIZE // 8), "x" * SIZE, numpy.arange(SIZE // 8)

    def rows():
        for step in range(12):
            changing[SIZE // 16] = step // 4
            yield "!" * step, changing, {"text": text, "constant": constant}

    run = through(cluster, lambda name, a, b: (len(name), a.sum(), len(b["text"]), b["constant"][-1]), rows())
    assert run.result() == [(step, step // 4, SIZE, SIZE // 8 - 1) for step in range(12)]
    assert 5 * SIZE < stored(world) < 5.1 * SIZE


def test_a_long_text_is_stored_once_and_rows_do_not_copy_it_without_end(world, cluster):
    text = "x" * SIZE
    few, many = (cluster.map(lambda text, n: len(text) + n, [text] * n, range(n), workers=1).wait() for n in (3, 300))
    assert stored(world) < 2.1 * SIZE
    assert [row["text"] for row in few.rows()] == [text] * 3
    last = many.rows()[-1]
    assert (last["n"], last["result"], len(last["text"]) < 1000) == (299, SIZE + 299, True)


def test_a_loop_of_submits_is_sent_whole_with_one_hint_and_one_line_at_exit(world, cluster, slurm, monkeypatch):
    monkeypatch.setattr("slurmfun._workspace.shutdown._SENDING_SECONDS", 0.3)  # Sending all takes longer than this.
    slurm.wrap("sbatch", lambda argv, real: time.sleep(0.01) or real())
    with world.script() as script:
        for x in range(100):
            cluster.options(begin="now+1hour").submit(work.square, x)
    assert len(slurm.live()) == 100
    [hint, last] = script.said.splitlines()
    assert "map(" in hint
    assert re.search(r"still running.*The same goes for 99 earlier runs", last)
