"""Every file in examples/, run as a user would on the real Slurm."""

import ast
import contextlib
import http.client
import json
import math
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ROOT, eventually

EXAMPLES = ROOT / "examples"


def run_example(name, *arguments):
    done = subprocess.run([sys.executable, EXAMPLES / name, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.fixture
def sbatch_calls(slurm, wrap):
    wrap("sbatch")
    return lambda: len(wrap.calls("sbatch"))


def check_picture(path):
    from matplotlib.image import imread

    picture = imread(path)
    assert picture.shape == (720, 960, 3)
    inside = picture.sum(axis=2) == 0
    assert inside.sum() * (3.2 / 960) ** 2 == pytest.approx(1.53, abs=0.03)  # A little over the set's area.
    assert (picture[1:] == picture[:0:-1]).all()  # Symmetric only if the tiles are in order.
    assert inside[360].sum() == inside.sum(axis=1).max()


def test_every_example_has_a_test():
    names = [path.stem for path in EXAMPLES.glob("*.py")]
    assert "mandelbrot" in names
    assert [name for name in names if f"test_{name}" not in globals()] == []


@pytest.mark.parametrize("ranks", ["1", "2"])
def test_lightning_training(slurm, ranks):
    pytest.importorskip(
        "lightning", reason="PyTorch is too large for the test extra; pip install lightning to run this"
    )
    [line] = run_example("lightning_training.py", ranks)
    assert ast.literal_eval(line)["slope"] == pytest.approx(3, abs=0.1)


def test_mandelbrot(sbatch_calls, tmp_path, home):
    assert run_example("mandelbrot.py") == [f"Wrote {tmp_path}/mandelbrot.png from 12 tiles"]
    check_picture(tmp_path / "mandelbrot.png")
    assert (sbatch_calls(), list(home.glob(".slurmfun/[!.]*"))) == (1, [])


@pytest.mark.slow
def test_mandelbrot_without_slurm(without_slurm, tmp_path):
    run_example("mandelbrot.py")
    check_picture(tmp_path / "mandelbrot.png")


def test_mandelbrot_async(sbatch_calls, tmp_path):
    *arrivals, last = run_example("mandelbrot_async.py")
    assert sorted(int(line.split()[1]) for line in arrivals) == list(range(12))
    assert (last, sbatch_calls()) == (f"Wrote {tmp_path}/mandelbrot.png from 12 tiles", 1)
    check_picture(tmp_path / "mandelbrot.png")


def test_recovery(sbatch_calls):
    assert run_example("recovery.py") == [
        "Call 0 failed: ZeroDivisionError('division by zero')",
        "Results: [inf, 1.0, 0.5, 0.25]",
        "Attempts: [2, 1, 2, 1]",
    ]
    assert sbatch_calls() == 3


def test_growing_sweep(sbatch_calls):
    assert run_example("growing_sweep.py") == [
        "0 of 4 were reused. The best rate is 0.01.",
        "4 of 6 were reused. The best rate is 0.1.",
    ]
    assert [line[:6] for line in run_example("growing_sweep.py")] == ["4 of 4", "6 of 6"]
    assert sbatch_calls() == 2


def test_pipeline(sbatch_calls):
    assert run_example("pipeline.py") == ["Estimates: [0, 1, 2, 3, 4] Total: 10"]


@contextlib.contextmanager
def web_service():
    def get(path):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("GET", path)
        with connection.getresponse() as response:
            return response.status, json.load(response)

    with subprocess.Popen([sys.executable, EXAMPLES / "web_service.py"], stdout=subprocess.PIPE, text=True) as service:
        try:
            port = int(service.stdout.readline().rpartition(":")[2])
            yield service, get
        finally:
            service.kill()


def test_web_service(sbatch_calls, slurm):
    """It answers many clients, and keeps its workers over a restart."""
    with web_service() as (service, get), ThreadPoolExecutor(16) as clients:
        answers = list(clients.map(get, (f"/factors/{number}" for number in range(2, 300))))
        assert [(status, math.prod(body["factors"])) for status, body in answers] == [(200, n) for n in range(2, 300)]
        assert get("/factors/1") == (400, {"error": "1 has no prime factors"})
        assert get("/") == (404, {"error": "try /factors/360"})
    submitted = sbatch_calls()
    assert 1 <= submitted <= 2
    with web_service() as (service, get):
        status, body = get("/factors/600851475143")
        assert (status, body["factors"], sbatch_calls()) == (200, [71, 839, 1471, 6857], submitted)
        service.send_signal(signal.SIGINT)
        assert service.wait() == 0
    eventually(lambda: slurm.show(body["job"])["JobState"] not in ("RUNNING", "COMPLETING"))
    assert slurm.show(body["job"])["ExitCode"] in ("0:0", "81:0")  # The second is for the worker whose call has raised.
