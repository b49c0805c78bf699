"""What a report says of the resources that jobs asked for and used."""

import csv
import io
import re

import pandas as pd
import pytest
import work
from support import on_login_node


@pytest.mark.slow
def test_a_report_compares_the_request_with_the_use(cluster):
    run = cluster.map(work.hog, [150, 20], [1.5, 0], mem="1G", time="1h", cpus=2).wait()
    report = run.stats()
    table = pd.DataFrame(report.rows())
    assert list(table["job"]) == [job.id for job in run.jobs]
    assert table[["call", "calls_run", "state", "mem", "time_limit", "cpus", "exit_code"]].values.tolist() == [
        [call, 1, "finished", 1 << 30, 3600, 2, 0] for call in (0, 1)
    ]
    assert 150 << 20 < table["max_rss"][0] < 250 << 20
    assert (table["ended"] >= table["started"]).all()
    text = str(report)
    advised = int(re.search(r'asked for 1G, peak \d+M: use mem="(\d+)M"', text)[1]) << 20
    assert 1.2 <= advised / table["max_rss"].max() < 1.3
    assert re.search(r'asked for 1h, longest \S+: use time="\d+m"', text)
    assert re.search(r"asked for 2 CPUs, the busiest job used \S+: use cpus=1", text)
    assert re.search(r"Slowest calls: 0 \(\S+\), 1 \(", text)


@on_login_node
def test_a_job_that_ran_out_of_memory_is_told_to_ask_for_more(cluster):
    report = cluster.map(work.hog, [150], [60], mem="100M").wait().stats()
    advised = re.search(r'1 job ran out of memory with 100M: try mem="(\d+)M"', str(report))
    assert int(advised[1]) >= 200
    assert "use time" not in str(report)
    assert "out of memory" in [bars.get_label() for bars in report.plot().axes[0].collections]


@on_login_node
def test_what_is_not_known_is_none(cluster):
    report = cluster.map(abs, [1], hold=True).submitted().stats()
    [row] = report.rows()
    assert row["state"] == "queued"
    assert {row[name] for name in ("started", "elapsed", "queue_wait", "cpu_time", "max_rss", "exit_code")} == {None}
    assert "still under way" in str(report)
    assert "Next time" not in str(report)
    assert next(csv.DictReader(io.StringIO(report.csv())))["max_rss"] == ""
    assert [bars.get_label() for bars in report.plot().axes[0].collections] == ["waiting"]
