"""Scripts for large libraries reuse their results, and notice what those libraries read in compiled code."""

from pathlib import Path

from support import locally

pytestmark = locally

KERNELS = """
import numba
@numba.njit
def cube(x): return x ** 3
"""

SCRIPT = """
    import numba, polars
    from kernels import cube
    from loguru import logger
    @numba.njit
    def square(x): return x * x
    def compiled(x):
        logger.info("begun")
        return square(x) + cube(x)
    def lazy(frame):
        return frame.collect().item()
    def saved(x):
        import torch
        torch.optim.SGD([torch.zeros(1, requires_grad=True)])
        step = torch.compile(lambda tensor: tensor * len(os.path.join(os.fspath("a"))), backend="eager")
        torch.save([step(torch.tensor(x)), time.time()], f"{x}.pt")
        return int(torch.load(f"{x}.pt")[0] * polars.read_csv(f"gain{x}.csv").item())
    maps = [(compiled, [2]), (lazy, [polars.scan_csv("gain1.csv")]), (saved, [1])]
    runs = [cluster.map(*each, cache=True) for each in maps]
    print([(run.result()[0], run.calls[0].cached) for run in runs])
    assert sum(path.stat().st_size for path in runs[2].path.glob("dependencies/*")) < 10_000
"""


TRACED = """
    import polars, torch
    def gain(tensor): return tensor * int(os.environ.get("GAIN", "0")) * len(os.path.join("a"))
    def traced(x): return int(torch.compile(gain, backend="eager", fullgraph=True)(torch.tensor(x)))
    def matched(pattern): return polars.read_csv(pattern).item()
    maps = [(traced, [1, 2]), (matched, ["data/?.csv", "data/[01].csv"])]
    runs = [cluster.map(*each, cache=True, workers=1) for each in maps]
    print([(run.result(), sum(call.cached for call in run.calls)) for run in runs])
"""


def test_what_is_read_while_code_is_traced_and_what_a_pattern_matches_count(place, scripts, monkeypatch):
    Path("data").mkdir()
    printed = []
    for gain in 1, 1, 2:
        monkeypatch.setenv("GAIN", str(gain))
        Path("data/0.csv").write_text(f"gain\n{gain}\n")
        printed.append(scripts.run(TRACED, place=place).stdout.strip())
    assert printed == ["[([1, 2], 0), ([1, 1], 0)]", "[([1, 2], 2), ([1, 1], 2)]", "[([2, 4], 0), ([2, 2], 0)]"]


def test_results_are_reused_until_a_file_changes(place, scripts):
    (scripts.directory / "kernels.py").write_text(KERNELS)
    printed = []
    for gain in 1, 2, 2:
        Path("gain1.csv").write_text(f"gain\n{gain}\n")
        printed.append(scripts.run(SCRIPT, place=place).stdout.strip())
    assert printed == [
        "[(12, False), (1, False), (1, False)]",
        "[(12, True), (2, False), (2, False)]",
        "[(12, True), (2, True), (2, True)]",
    ]
