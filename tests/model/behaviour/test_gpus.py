"""What the report says about GPUs."""

import time

import pytest

from slurmfun import Continue, current
from slurmfun._jobs.slurm.parsers import ACCOUNT_FORMAT, SEPARATOR


def add_gpu_figures(argv, real):
    """From 23.02 on, Slurm has these in the row of a step."""
    code, out, err = real()
    rows = [dict(zip(ACCOUNT_FORMAT.split(","), line.split(SEPARATOR), strict=True)) for line in out.splitlines()]
    for row in rows:
        row["AllocTRES"] += ",gres/gpu=2"
        if row["JobName"] == "batch":
            row["TRESUsageInMax"] = "gres/gpumem=1536M,gres/gpuutil=150,cpu=00:00:01"
    return code, "".join(f"{SEPARATOR.join(row.values())}\n" for row in rows), err


def test_the_report_has_gpu_hours_over_all_starts_and_what_the_site_measures(cluster, slurm):
    def train(_):
        time.sleep(40 if current().attempt == 1 else 20)
        if current().attempt == 1:
            raise Continue

    assert "GPU" not in str(cluster.map(abs, [0]).wait().stats())
    slurm.wrap("sacct", add_gpu_figures)
    report = cluster.map(train, [0], gpus=2, checkpoint="10s").wait().stats()
    [row] = report.rows()
    assert (row["gpus"], row["gpu_mem"], row["gpu_util"]) == (2, 1536 << 20, 150)
    assert (row["elapsed"], row["gpu_hours"] * 3600) == pytest.approx((20, 2 * 60), abs=2)
    lines = {line.split("  ")[0]: line.split() for line in str(report).splitlines()}
    assert (lines["GPUs"][1:], lines["GPU memory"][2:]) == (["2", "1.5", "1.5", "75%"], ["1.5G", "1.5G"])
    assert f"GPU hours: {row['gpu_hours']:.4f}" in str(report)
