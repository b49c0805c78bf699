"""What calls cost in disk, memory, file operations and lines of output does not grow where it need not."""

import re
import tracemalloc

import numpy
import pytest
import work
from support import eventually, locally, on_login_node

import slurmfun

SIZE = 1 << 20


def stored(place):
    return sum(path.stat().st_size for path in place.workdir.glob("*/arguments"))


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
def test_a_large_argument_is_stored_once_and_each_call_has_its_own_copy(place, cluster, through):
    data = bytearray(SIZE)
    run = through(cluster, work.spoil, [(data, position) for position in range(20)])
    assert run.result() == [0] * 20
    assert SIZE < stored(place) < 1.1 * SIZE
    assert (run.calls[7].arguments(), run.calls[7].run_here()) == ((data, 7), 0)


@locally
@pytest.mark.parametrize("through", [through_map, through_executor])
def test_an_array_that_changes_between_calls_is_captured_each_time(place, cluster, through):
    changing, text, constant = numpy.zeros(SIZE // 8), "x" * SIZE, numpy.arange(SIZE // 8)

    def rows():
        for step in range(12):
            changing[SIZE // 16] = step // 4
            yield "!" * step, changing, {"text": text, "constant": constant}

    run = through(cluster, lambda name, a, b: (len(name), a.sum(), len(b["text"]), b["constant"][-1]), rows())
    assert run.result() == [(step, step // 4, SIZE, SIZE // 8 - 1) for step in range(12)]
    assert 5 * SIZE < stored(place) < 5.1 * SIZE


@locally
def test_a_long_text_is_stored_once_and_rows_do_not_copy_it_without_end(place, cluster):
    text = "x" * SIZE
    few, many = (cluster.map(lambda text, n: len(text) + n, [text] * n, range(n), workers=1).wait() for n in (3, 300))
    assert stored(place) < 2.1 * SIZE
    assert [row["text"] for row in few.rows()] == [text] * 3
    last = many.rows()[-1]
    assert (last["n"], last["result"], len(last["text"]) < 1000) == (299, SIZE + 299, True)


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


@on_login_node
def test_a_loop_of_submits_is_sent_whole_with_one_hint_and_one_line_at_exit(place, scripts, wrap):
    wrap("sbatch", "sleep 0.2")
    code = """
        slurmfun._workspace.shutdown._SENDING_SECONDS = 3  # Sending all takes longer than this.
        for x in range(100):
            cluster.options(begin="now+1hour").submit(work.square, x)
    """
    lines = scripts.run(code, place=place).stderr.splitlines()
    rows = place.slurm("squeue", "--noheader", "--format=%i %o").splitlines()
    jobs = [row.split()[0] for row in rows if str(place.workdir) in row]
    place.slurm("scancel", *jobs)
    assert len(jobs) == 100
    [hint, last] = lines
    assert "map(" in hint
    assert re.search(r"still running.*The same goes for 99 earlier runs", last)
